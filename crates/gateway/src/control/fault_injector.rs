//! Holds the active faults and the results of recent drills, in memory only.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;
pub(crate) use seawall_api::DrillResult;
use seawall_api::{DrillStatus, FaultStatus, InjectFaultResponse};
use tokio::time::{Instant, sleep};

use super::fault_spec::FaultSpec;
use super::fault_spec::{build_request_error, resolve_fault};
use crate::control::override_manager::AdminError;
use crate::faults::{ActiveFaults, Fault};
use crate::state::shared_state::SharedState;
use crate::util::events::{Event, EventLog};

const MAX_FAULTS: usize = 64;
const MAX_RESULTS: usize = 50;
const MAX_TEXT_BYTES: usize = 1000;

/// The maximum delay before an expired lease, or a reload that disables drills, removes a fault.
const EXPIRY_CHECK_INTERVAL: Duration = Duration::from_millis(100);

struct ActiveFault {
    spec: FaultSpec,
    fault: Fault,
    expires_at: Instant,
}

#[derive(Default)]
struct InjectorState {
    active_faults: Vec<ActiveFault>,
    /// Invariant: while any fault is active, exactly one expiry task is running.
    has_expiry_task: bool,
    results: VecDeque<DrillResult>,
}

pub(crate) struct FaultInjector {
    shared: Arc<SharedState>,
    events: Arc<EventLog>,
    state: Mutex<InjectorState>,
}

impl FaultInjector {
    pub(crate) fn new(shared: Arc<SharedState>, events: Arc<EventLog>) -> Arc<Self> {
        Arc::new(Self { shared, events, state: Mutex::default() })
    }

    /// Injects or renews a fault. The response lists its targets, and whether it was already
    /// active.
    pub(crate) fn inject_fault(
        self: &Arc<Self>,
        spec: FaultSpec,
    ) -> Result<InjectFaultResponse, AdminError> {
        let fault = resolve_fault(&spec, &self.shared.get_runtime_config())?;
        let mut state = self.state.lock();
        let existing_index =
            state.active_faults.iter().position(|active| active.spec.id == spec.id);
        let addresses =
            fault.targets.endpoints.iter().chain(&fault.targets.nodes).map(String::as_str);
        let targets: Vec<_> = addresses
            .chain(fault.targets.includes_redis.then_some("redis"))
            .map(String::from)
            .collect();
        let response =
            InjectFaultResponse { resolved_targets: targets, is_renewal: existing_index.is_some() };
        if spec.dry_run {
            return Ok(response);
        }
        let active = ActiveFault { expires_at: Instant::now() + spec.lease_ttl.0, spec, fault };
        match existing_index {
            Some(index) => state.active_faults[index] = active,
            None if state.active_faults.len() == MAX_FAULTS => {
                return Err(build_request_error(
                    format!("{MAX_FAULTS} faults are already active"),
                    "remove some",
                ));
            }
            None => {
                self.events.publish([Event::warning("drill", "", "injected", &active.spec)]);
                state.active_faults.push(active);
            }
        }
        self.apply_faults(&state.active_faults);
        if !std::mem::replace(&mut state.has_expiry_task, true) {
            tokio::spawn(self.clone().remove_expired_periodically());
        }
        Ok(response)
    }

    /// Removes the fault with `id`, and returns whether it was active.
    pub(crate) fn remove_fault(&self, id: &str) -> bool {
        self.remove_faults(&mut self.state.lock(), "lifted", |active| active.spec.id.0 == id)
    }

    async fn remove_expired_periodically(self: Arc<Self>) {
        loop {
            sleep(EXPIRY_CHECK_INTERVAL).await;
            let is_allowed = self.shared.get_runtime_config().config.drills;
            let mut state = self.state.lock();
            self.remove_faults(&mut state, "expired", |active| {
                !is_allowed || active.expires_at <= Instant::now()
            });
            if state.active_faults.is_empty() {
                state.has_expiry_task = false;
                return;
            }
        }
    }

    /// Returns whether `should_remove` matched any fault. Each is published as `event_name`.
    fn remove_faults(
        &self,
        state: &mut InjectorState,
        event_name: &'static str,
        should_remove: impl Fn(&ActiveFault) -> bool,
    ) -> bool {
        let removed: Vec<_> =
            state.active_faults.extract_if(.., |active| should_remove(active)).collect();
        self.apply_faults(&state.active_faults);
        let build_event = |active: &ActiveFault| {
            Event::info("drill", "", event_name, format_args!("{event_name}: {}", active.spec))
        };
        self.events.publish(removed.iter().map(build_event));
        !removed.is_empty()
    }

    /// Distributes `active_faults` to the upstreams, dependency nodes, Redis clients and workers.
    fn apply_faults(&self, active_faults: &[ActiveFault]) {
        let faults = active_faults.iter().map(|active| active.fault.clone());
        let faults = ActiveFaults((!active_faults.is_empty()).then(|| faults.collect()));
        let snapshot = self.shared.get_snapshot();
        for upstream in &snapshot.runtime_config.upstreams {
            *upstream.state.faults.lock() = faults.clone();
        }
        for node in
            snapshot.runtime_config.dependencies.iter().flat_map(|dependency| dependency.nodes())
        {
            node.set_fault(faults.find_effect(|targets| targets.nodes.contains(&node.to_string())));
        }
        for redis in &self.shared.stores.redis_clients {
            redis.set_fault(faults.find_effect(|targets| targets.includes_redis));
        }
        if snapshot.faults != faults {
            self.shared.publish(|snapshot| snapshot.faults = faults);
        }
    }

    pub(crate) fn record_result(&self, result: DrillResult) -> Result<(), AdminError> {
        if result.name.len().max(result.summary.len()) > MAX_TEXT_BYTES {
            let message = format!("`name` or `summary` is over {MAX_TEXT_BYTES} bytes");
            return Err(build_request_error(message, "shorten it"));
        }
        let results = &mut self.state.lock().results;
        results.push_front(result);
        results.truncate(MAX_RESULTS);
        Ok(())
    }

    /// Returns the active faults and the drill results, newest result first.
    pub(crate) fn get_status(&self) -> DrillStatus {
        let state = self.state.lock();
        let faults = state.active_faults.iter().map(|active| {
            let expires_at =
                Timestamp::now() + active.expires_at.saturating_duration_since(Instant::now());
            FaultStatus { description: active.spec.to_string(), expires_at }
        });
        DrillStatus { results: state.results.clone().into(), faults: faults.collect() }
    }
}
