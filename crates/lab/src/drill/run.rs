//! Validates a drill against its gateways, runs it and computes its result.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Context;
use seawall_policy::drill::{Timeline, is_steady};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::context::{
    DrillContext, DrillState, FAULT_LEASE_TTL, FaultProgress, GatewayEndpoint, send_with_timeout,
};
use super::fault::FaultKind;
use super::metric::DrillMetric;
use super::status_poller::{AdminApi, GatewaySnapshot, resolve_targets, send_test_alert};
use super::traffic::DrillTraffic;
use super::{DrillResult, DrillSpec, SAMPLE_INTERVAL, TimelineEvent, history};

/// After the last fault, traffic must be healthy for this long.
const STABILITY_WINDOW: Duration = Duration::from_secs(2);

/// Lets the requests that are in flight at the end reach their own timeouts.
const STOP_GRACE_PERIOD: Duration = Duration::from_secs(30);

/// A drill whose targets are selected and validated by every gateway. No fault is injected yet.
pub struct PreparedDrill<G> {
    drill: DrillSpec,
    gateways: Vec<G>,
    faults: Vec<FaultProgress>,
    run_id: String,
    /// `None` unless targets were selected at random.
    seed: Option<u32>,
}

impl<G: AdminApi> PreparedDrill<G> {
    /// Selects and validates the targets. `gateways` has one client for each entry of
    /// [`DrillSpec::gateway_configs`], in that order. `seed` overrides the drill file's seed.
    pub async fn new(
        drill: DrillSpec,
        gateways: Vec<G>,
        seed: Option<u32>,
    ) -> anyhow::Result<Self> {
        let run_id = format!("{:016x}", fastrand::u64(..));
        let seed = seed.or(drill.seed).unwrap_or_else(|| fastrand::u32(..));
        let mut rng = fastrand::Rng::with_seed(seed.into());
        let mut is_randomized = false;
        let mut faults = Vec::new();
        for (fault_index, mut fault) in drill.faults.iter().cloned().enumerate() {
            is_randomized |= fault.select_targets(&mut rng);
            let request =
                fault.build_request(&format!("{run_id}-{fault_index}"), &run_id, FAULT_LEASE_TTL);
            let mut pending_ejections = BTreeSet::new();
            for (gateway_index, (gateway, config_path)) in
                gateways.iter().zip(&drill.gateway_configs).enumerate()
            {
                let addresses = resolve_targets(gateway, request.clone())
                    .await
                    .with_context(|| config_path.display().to_string())?;
                for address in addresses {
                    pending_ejections.insert(GatewayEndpoint { gateway_index, address });
                }
            }
            if let FaultKind::Host(host_fault) = &fault.kind {
                host_fault.validate(drill.get_base_directory())?;
            }
            faults.push(FaultProgress {
                fault,
                request,
                pending_ejections,
                start_offset: None,
                end_offset: None,
                ejection_offset: None,
            });
        }
        Ok(Self { drill, gateways, faults, run_id, seed: is_randomized.then_some(seed) })
    }

    /// Returns the actions that `run` would perform, one per line.
    pub fn describe_plan(&self) -> Vec<String> {
        let drill = &self.drill;
        let urls = drill.traffic.iter().filter_map(|scenario| scenario.url.as_ref());
        let mut lines: Vec<_> = urls.map(|url| format!("send traffic to {url}")).collect();
        if let Some(writes) = &drill.writes {
            lines.push(format!("write {}/s to {}", writes.get_rate(), writes.url));
        }
        if let Some(seed) = self.seed {
            lines.push(format!("select targets with seed {seed}"));
        }
        for FaultProgress { fault, pending_ejections: endpoints, .. } in &self.faults {
            let mut line = format!(
                "at {:?}, for {:?}: {fault}",
                drill.steady + fault.start_offset,
                fault.duration
            );
            let addresses: BTreeSet<_> =
                endpoints.iter().map(|endpoint| endpoint.address.as_str()).collect();
            if !addresses.is_empty() {
                _ = write!(line, " (hits {})", Vec::from_iter(addresses).join(", "));
            }
            lines.push(line);
        }
        let threshold = DrillMetric::Availability.format_value(drill.abort.availability);
        lines.push(format!("abort below {threshold} over {:?}", drill.abort.window));
        for (metric, bound) in &drill.require {
            lines.push(format!("require {metric} {}", metric.format_bound(*bound)));
        }
        for (metric, value) in &drill.predict {
            lines.push(format!("predict {metric} {}", metric.format_value(*value)));
        }
        lines
    }

    /// Runs the drill and saves its result. Aborts if `interrupt` resolves, and calls `on_event`
    /// for each timeline event. Requires a `LocalRuntime`. An error means no fault was injected.
    pub async fn run(
        self,
        interrupt: impl Future<Output = ()>,
        on_event: impl Fn(&TimelineEvent) + 'static,
    ) -> anyhow::Result<DrillResult> {
        let Self { drill, gateways, faults, run_id, seed } = self;
        let mut baseline_snapshots = Vec::new();
        let mut receiver_count = 0;
        for (gateway, config_path) in gateways.iter().zip(&drill.gateway_configs) {
            receiver_count += send_test_alert(gateway)
                .await
                .with_context(|| config_path.display().to_string())?;
            baseline_snapshots.push(GatewaySnapshot::fetch(gateway).await?);
        }
        let mut traffic = DrillTraffic::start(&drill, &run_id).await?;
        let state = DrillState {
            faults,
            latest_snapshots: baseline_snapshots.iter().cloned().map(Some).collect(),
            baseline_snapshots,
            ..DrillState::default()
        };
        let context = Rc::new(DrillContext {
            gateways,
            base_directory: drill.get_base_directory().into(),
            started_at: traffic.started_at,
            state: state.into(),
            stop_sender: watch::Sender::new(false),
            on_event: Box::new(on_event),
        });
        if receiver_count > 0 {
            context.record_event("all alert receivers are reachable".into());
        }
        let mut poll_tasks = JoinSet::new();
        let mut fault_tasks = JoinSet::new();
        for gateway_index in 0..context.gateways.len() {
            poll_tasks.spawn_local(context.clone().poll_gateway(gateway_index));
        }
        let mut interrupt = pin!(interrupt);
        let was_interrupted = tokio::select! {
            () = run_phases(&drill, &context, &mut traffic, &mut fault_tasks) => false,
            () = &mut interrupt => true,
        };
        if was_interrupted {
            context.abort("interrupted".into());
        }
        let was_aborted = context.stop_sender.send_replace(true);
        traffic.stop(if was_aborted { Duration::ZERO } else { STOP_GRACE_PERIOD });
        fault_tasks.join_all().await;
        traffic.finish().await;
        drop(poll_tasks);

        let mut measured = compute_metrics(&context.state.borrow(), &traffic.timeline);
        let max_fault_duration =
            drill.faults.iter().map(|fault| fault.duration).max().unwrap_or_default();
        if let Some(&recovery_seconds) = measured.get(&DrillMetric::Recovery)
            && recovery_seconds > 0.0
            && recovery_seconds >= max_fault_duration.saturating_sub(SAMPLE_INTERVAL).as_secs_f64()
        {
            context.record_event("traffic recovered only once the fault was undone".into());
        }
        if !was_aborted && let Some(verifier) = &traffic.write_verifier {
            tokio::select! {
                verification = verifier.verify_records() => {
                    let acknowledged_count = verification.acknowledged_count;
                    let found_count = acknowledged_count - verification.lost_count;
                    context.record_event(format!(
                        "read back {found_count} of {acknowledged_count} acknowledged writes"
                    ));
                    if acknowledged_count > 0 {
                        measured.insert(DrillMetric::LostWrites, verification.lost_count as f64);
                    }
                }
                () = &mut interrupt => context.abort("interrupted".into()),
            }
        }
        let result =
            DrillResult::new(&drill, seed, measured, &traffic.timeline, &context.state.borrow());
        if let Err(error) = history::save_result(&drill, &result) {
            context.record_event(format!("cannot save the result: {error:#}"));
        }
        let DrillResult { name, passed, finished, summary, .. } = &result;
        let record = seawall_api::DrillResult {
            name: name.clone(),
            passed: *passed,
            finished_at: finished.parse().expect("`finished` is a formatted timestamp"),
            summary: summary.clone(),
        };
        for (gateway_index, gateway) in context.gateways.iter().enumerate() {
            if send_with_timeout(gateway, &record).await.is_err() {
                context.record_event(format!(
                    "{} did not record the result",
                    context.format_gateway_name(gateway_index)
                ));
            }
        }
        Ok(result)
    }
}

/// Runs the three phases: steady state, fault injection and recovery.
async fn run_phases<G: AdminApi>(
    drill: &DrillSpec,
    context: &Rc<DrillContext<G>>,
    traffic: &mut DrillTraffic,
    fault_tasks: &mut JoinSet<()>,
) {
    let format_percent = |ratio| DrillMetric::Availability.format_value(ratio);
    while traffic.timeline.get_end_offset() < drill.steady && traffic.collect_bucket().await {}
    let required_availability = drill.require.get(&DrillMetric::Availability).copied();
    let baseline_availability = traffic.timeline.record_steady_state().unwrap_or(0.0);
    if !is_steady(baseline_availability, required_availability) {
        return context.abort(format!(
            "no steady state: availability is {}, so no fault was injected",
            format_percent(baseline_availability)
        ));
    }
    context.record_event(format!(
        "steady state: availability is {}",
        format_percent(baseline_availability)
    ));
    let steady_state_end = Instant::now();
    let fault_phase_offset = traffic.timeline.get_end_offset();
    for fault_index in 0..drill.faults.len() {
        fault_tasks.spawn_local(context.clone().run_fault(fault_index, steady_state_end));
    }
    let mut faults_ended_at = None;
    while traffic.collect_bucket().await && !*context.stop_sender.borrow() {
        let timeline = &traffic.timeline;
        let abort = &drill.abort;
        let window_start = timeline
            .get_end_offset()
            .checked_sub(abort.window)
            .filter(|start| *start >= fault_phase_offset);
        let recent_availability = window_start.and_then(|start| timeline.get_availability(start));
        while fault_tasks.try_join_next().is_some() {}
        if !fault_tasks.is_empty() {
            if let Some(availability) = recent_availability
                && availability < abort.availability
            {
                return context.abort(format!(
                    "aborted: availability was {} over {:?}",
                    format_percent(availability),
                    abort.window
                ));
            }
            continue;
        }
        let elapsed = faults_ended_at.get_or_insert_with(Instant::now).elapsed();
        let is_restored = context.state.borrow().restored_offset.is_some();
        if elapsed >= STABILITY_WINDOW && is_restored && timeline.is_healthy_for(STABILITY_WINDOW) {
            return context.record_event("steady state restored".into());
        }
        if elapsed >= drill.settle.max(STABILITY_WINDOW) {
            return context
                .record_event(format!("not fully recovered within settle={:?}", drill.settle));
        }
    }
}

fn compute_metrics(state: &DrillState, timeline: &Timeline) -> BTreeMap<DrillMetric, f64> {
    let start_offsets: Vec<_> =
        state.faults.iter().filter_map(|progress| progress.start_offset).collect();
    let Some(&first_start) = start_offsets.iter().min() else { return BTreeMap::new() };
    let ejection_delays: Option<Vec<_>> = state
        .faults
        .iter()
        .filter(|progress| !progress.fault.targets.is_empty())
        .map(|progress| progress.ejection_offset?.checked_sub(progress.start_offset?))
        .collect();
    let last_end = state.faults.iter().filter_map(|progress| progress.end_offset).max();
    let return_delay =
        state.restored_offset.zip(last_end).map(|(restored, end)| restored.saturating_sub(end));
    let durations = [
        (
            DrillMetric::Alert,
            state.first_alert_offset.map(|offset| offset.saturating_sub(first_start)),
        ),
        (DrillMetric::Eject, ejection_delays.and_then(|delays| delays.into_iter().max())),
        (DrillMetric::Recovery, timeline.get_recovery_time(&start_offsets)),
        (DrillMetric::Return, return_delay),
    ];
    let mut metrics: BTreeMap<DrillMetric, f64> = durations
        .into_iter()
        .filter_map(|(metric, duration)| Some((metric, duration?.as_secs_f64())))
        .collect();
    if let Some(availability) = timeline.get_availability(first_start) {
        metrics.insert(DrillMetric::Availability, availability);
    }
    metrics
}
