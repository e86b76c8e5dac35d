//! State shared by a running drill's tasks, which inject the faults and poll the gateways.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Context;
use seawall_api::{Command, InjectFaultRequest, RemoveFaultRequest};
use serde::Serialize;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::fault::{Fault, FaultKind, HostFault};
use super::result::TimelineEvent;
use super::status_poller::{AdminApi, GatewaySnapshot, send_command};
use super::{SAMPLE_INTERVAL, wait_for_flag};

/// If the drill is killed, its gateway faults expire within this time. Also the API timeout.
pub(super) const FAULT_LEASE_TTL: Duration = Duration::from_secs(3);
const LEASE_RENEWAL_INTERVAL: Duration = Duration::from_millis(500);

/// Bounds the timeline, which a flapping endpoint would otherwise grow without limit.
const MAX_EVENT_COUNT: usize = 2000;

/// An endpoint or node in one gateway's rotation.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct GatewayEndpoint {
    pub gateway_index: usize,
    pub address: String,
}

/// A fault and its state transitions. Offsets are relative to the start of the drill.
pub(super) struct FaultProgress {
    pub fault: Fault,
    pub request: InjectFaultRequest,
    /// Affected endpoints that are not ejected yet.
    pub pending_ejections: BTreeSet<GatewayEndpoint>,
    pub start_offset: Option<Duration>,
    pub end_offset: Option<Duration>,
    pub ejection_offset: Option<Duration>,
}

#[derive(Default)]
pub(super) struct DrillState {
    pub events: Vec<TimelineEvent>,
    pub errors: Vec<String>,
    pub faults: Vec<FaultProgress>,
    /// Snapshot of each gateway in the steady state.
    pub baseline_snapshots: Vec<GatewaySnapshot>,
    /// Latest snapshot of each gateway, or `None` if it did not respond.
    pub latest_snapshots: Vec<Option<GatewaySnapshot>>,
    pub first_alert_offset: Option<Duration>,
    /// Offset since which all endpoints that were in rotation at baseline are in rotation again.
    pub restored_offset: Option<Duration>,
}

pub(super) struct DrillContext<G> {
    pub gateways: Vec<G>,
    pub base_directory: PathBuf,
    pub started_at: Instant,
    pub state: RefCell<DrillState>,
    /// Set to end the faults early.
    pub stop_sender: watch::Sender<bool>,
    pub on_event: Box<dyn Fn(&TimelineEvent)>,
}

impl<G: AdminApi> DrillContext<G> {
    pub(super) fn record_event(&self, text: String) {
        let event = TimelineEvent { seconds: self.started_at.elapsed().as_secs_f64(), text };
        let events = &mut self.state.borrow_mut().events;
        if events.len() < MAX_EVENT_COUNT {
            (self.on_event)(&event);
            events.push(event);
        }
    }

    /// Marks the drill as failed and ends its faults.
    pub(super) fn abort(&self, reason: String) {
        self.state.borrow_mut().errors.push(reason.clone());
        self.record_event(reason);
        self.stop_sender.send_replace(true);
    }

    pub(super) fn format_gateway_name(&self, gateway_index: usize) -> String {
        if self.gateways.len() == 1 {
            "the gateway".into()
        } else {
            format!("gateway {}", gateway_index + 1)
        }
    }

    /// Polls one gateway and records its state changes, until the future is dropped.
    pub(super) async fn poll_gateway(self: Rc<Self>, gateway_index: usize) {
        let name = self.format_gateway_name(gateway_index);
        let mut previous = self.state.borrow().baseline_snapshots[gateway_index].clone();
        loop {
            sleep(SAMPLE_INTERVAL).await;
            let result =
                timeout(FAULT_LEASE_TTL, GatewaySnapshot::fetch(&self.gateways[gateway_index]))
                    .await;
            let snapshot = result.ok().and_then(Result::ok);
            let was_responsive = self.record_snapshot(gateway_index, snapshot.clone());
            let Some(snapshot) = snapshot else {
                if was_responsive {
                    self.record_event(format!("{name} is not responding"));
                }
                continue;
            };
            for address in snapshot.unavailable.difference(&previous.unavailable) {
                self.record_event(format!("{name} ejected {address}"));
            }
            for address in previous.unavailable.difference(&snapshot.unavailable) {
                self.record_event(format!("{name} restored {address}"));
            }
            for alert in snapshot.alerts.difference(&previous.alerts) {
                self.record_event(format!("{name} raised {}", alert.description.trim_end()));
                let state = &mut *self.state.borrow_mut();
                if state.faults.iter().any(|progress| progress.start_offset.is_some()) {
                    state.first_alert_offset.get_or_insert(self.started_at.elapsed());
                }
            }
            previous = snapshot;
        }
    }

    /// Returns whether the gateway responded to the previous poll.
    fn record_snapshot(&self, gateway_index: usize, snapshot: Option<GatewaySnapshot>) -> bool {
        let offset = self.started_at.elapsed();
        let state = &mut *self.state.borrow_mut();
        let is_ejected = |endpoint: &GatewayEndpoint| {
            endpoint.gateway_index == gateway_index
                && snapshot
                    .as_ref()
                    .is_some_and(|current| current.unavailable.contains(&endpoint.address))
        };
        for progress in &mut state.faults {
            if progress.start_offset.is_some() && !progress.pending_ejections.is_empty() {
                progress.pending_ejections.retain(|endpoint| !is_ejected(endpoint));
                progress.ejection_offset = progress.pending_ejections.is_empty().then_some(offset);
            }
        }
        let was_responsive =
            std::mem::replace(&mut state.latest_snapshots[gateway_index], snapshot).is_some();
        let is_restored = state.latest_snapshots.iter().zip(&state.baseline_snapshots).all(
            |(latest, baseline)| {
                latest
                    .as_ref()
                    .is_some_and(|latest| latest.unavailable.is_subset(&baseline.unavailable))
            },
        );
        state.restored_offset = is_restored.then(|| state.restored_offset.unwrap_or(offset));
        was_responsive
    }

    /// Injects a fault at its offset from `steady_state_end`, and undoes it after its duration.
    pub(super) async fn run_fault(self: Rc<Self>, fault_index: usize, steady_state_end: Instant) {
        let fault = self.state.borrow().faults[fault_index].fault.clone();
        if !self.wait_until(steady_state_end + fault.start_offset).await {
            return;
        }
        self.state.borrow_mut().faults[fault_index].start_offset = Some(self.started_at.elapsed());
        self.record_event(format!("fault: {fault}"));
        let end = Instant::now() + fault.duration;
        let result = match &fault.kind {
            FaultKind::Host(host_fault) => {
                self.run_host_fault(host_fault, fault.duration, end).await
            }
            FaultKind::Gateway { .. } => {
                let request = self.state.borrow().faults[fault_index].request.clone();
                let mut tasks = JoinSet::new();
                for gateway_index in 0..self.gateways.len() {
                    tasks.spawn_local(self.clone().run_gateway_fault(
                        gateway_index,
                        request.clone(),
                        end,
                    ));
                }
                tasks.join_all().await;
                Ok(())
            }
        };
        self.state.borrow_mut().faults[fault_index].end_offset = Some(self.started_at.elapsed());
        match result {
            Ok(()) => self.record_event(format!("undone: {fault}")),
            Err(error) => self.abort(format!("{fault}: {error:#}")),
        }
    }

    /// Returns `false` if the drill is stopped before `deadline`.
    async fn wait_until(&self, deadline: Instant) -> bool {
        tokio::select! {
            biased;
            () = wait_for_flag(self.stop_sender.subscribe()) => false,
            () = sleep_until(deadline) => true,
        }
    }

    async fn run_host_fault(
        &self,
        fault: &HostFault,
        duration: Duration,
        end: Instant,
    ) -> anyhow::Result<()> {
        let mut guard = fault.inject(&self.base_directory, duration)?;
        let injection_result = guard.wait_until_active().await;
        if injection_result.is_ok() {
            self.wait_until(end).await;
        }
        guard.undo().await.and(injection_result)
    }

    /// Injects a fault and renews its lease until `end`. Only the first request must succeed,
    /// because the gateway itself may be the target of another fault.
    async fn run_gateway_fault(
        self: Rc<Self>,
        gateway_index: usize,
        request: InjectFaultRequest,
        end: Instant,
    ) {
        let gateway = &self.gateways[gateway_index];
        let name = self.format_gateway_name(gateway_index);
        if let Err(error) = send_with_timeout(gateway, &request).await {
            self.abort(format!("{name} did not accept the fault: {error:#}"));
        }
        while self.wait_until(end.min(Instant::now() + LEASE_RENEWAL_INTERVAL)).await
            && Instant::now() < end
        {
            let renewal = send_with_timeout(gateway, &request).await;
            if renewal.is_ok_and(|response| !response.is_renewal) {
                self.record_event(format!("{name} had lost the fault, so it was injected again"));
            }
        }
        if send_with_timeout(gateway, &RemoveFaultRequest { id: request.id }).await.is_err() {
            self.record_event(format!(
                "{name} is not responding, so its fault ends when the lease expires"
            ));
        }
    }
}

pub(super) async fn send_with_timeout<C: Command + Serialize>(
    gateway: &impl AdminApi,
    command: &C,
) -> anyhow::Result<C::Response> {
    timeout(FAULT_LEASE_TTL, send_command(gateway, command))
        .await
        .with_context(|| format!("no response within timeout={FAULT_LEASE_TTL:?}"))?
}
