//! Searches for a service's knee: the highest request rate that meets a latency target.

mod gauges;
mod report;
mod result;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{bail, ensure};
use seawall_policy::capacity_plan::SCALE_OUT_PERCENT;
use seawall_policy::capacity_search::{
    CapacitySearch, LoadStep, SearchPhase, StepMeasurement, StepOutcome,
};
use tokio::time::{Instant, sleep, timeout_at};

pub use gauges::GaugeSources;
pub use result::{CapacityResult, DependencyLoad, LimitingFactor, StepResult};

use crate::LoadTarget;
use crate::load::{LoadConfig, LoadRun};
use crate::scenario::Scenario;
use crate::units::to_millis;

/// Bounds the delay until an overloaded service is detected.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(100);
/// Request timeout as a multiple of the p99 target, so that the service drains by a step's end.
const TIMEOUT_FACTOR: u32 = 4;
const MIN_TIMEOUT: Duration = Duration::from_secs(2);
/// A service is drained when a single request takes at most this multiple of its idle p99.
const DRAINED_LATENCY_FACTOR: f64 = 2.0;
/// After this timeout, the next step starts even if the service is not drained.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(15);
/// The maximum duration divided by this is reserved for the step at the scale-out threshold.
const RESERVED_TIME_DIVISOR: u32 = 10;
/// Reserved at the end for the last responses and the report.
const SHUTDOWN_MARGIN: Duration = Duration::from_millis(250);

/// Parameters of a capacity search.
pub struct CapacityTest {
    /// The service under test.
    pub target: LoadTarget,
    /// Defines the request mix. Its rates and retry policy are ignored.
    pub scenario: Scenario,
    /// Number of load generator threads.
    pub thread_count: usize,
    /// Target for the 99th percentile of latency.
    pub p99_target: Duration,
    /// Time limit of the whole search.
    pub max_duration: Duration,
    /// Highest rate to send, in requests per second. May be infinite.
    pub max_rate: f64,
    /// Metrics to sample in each step.
    pub gauge_sources: GaugeSources,
    /// Capacity in calls per second, by dependency name.
    pub dependency_capacities: BTreeMap<String, f64>,
}

/// Results so far. Stored outside the search future, so that they survive its cancellation.
struct SearchState {
    search: CapacitySearch,
    steps: Vec<StepResult>,
    at_target: Option<StepResult>,
}

impl CapacityTest {
    /// Searches until the search completes, `max_duration` elapses or `interrupt` resolves.
    /// Calls `on_step` after each step.
    pub async fn run(
        &self,
        interrupt: impl Future<Output = ()>,
        on_step: impl FnMut(&StepResult),
    ) -> anyhow::Result<CapacityResult> {
        let start = Instant::now();
        let deadline = start + self.max_duration.saturating_sub(SHUTDOWN_MARGIN);
        let search = CapacitySearch::new(self.max_rate);
        let mut state = SearchState { search, steps: Vec::new(), at_target: None };
        tokio::select! {
            result = timeout_at(deadline, self.run_search(&mut state, deadline, on_step)) => {
                result.unwrap_or(Ok(()))?
            }
            () = interrupt => {}
        }
        ensure!(
            !state.steps.is_empty(),
            "the search ended before its first step: raise --max-time from {:?}",
            self.max_duration
        );
        Ok(CapacityResult::new(self, state, start.elapsed()))
    }

    async fn run_search(
        &self,
        state: &mut SearchState,
        deadline: Instant,
        mut on_step: impl FnMut(&StepResult),
    ) -> anyhow::Result<()> {
        self.gauge_sources.validate().await?;
        self.send_warmup_request().await?;
        let search_deadline = deadline - self.max_duration / RESERVED_TIME_DIVISOR;
        let mut last_step_duration = Duration::ZERO;
        while let Some(step) = state.search.plan_next_step(search_deadline - Instant::now()) {
            let (result, measurement) = self.run_step(step).await?;
            let outcome = state.search.record_step(step, &measurement);
            on_step(&result);
            state.steps.push(result);
            last_step_duration = step.duration;
            if outcome != StepOutcome::Passed && step.phase != SearchPhase::Idle {
                let drained = self.wait_until_drained(state.steps[0].latency_ms.p99);
                timeout_at(Instant::now() + DRAIN_TIMEOUT, drained).await.unwrap_or(Ok(()))?;
            }
        }
        let rate = state.search.get_bounds().passed_rate * SCALE_OUT_PERCENT / 100.0;
        if rate > 0.0 {
            let duration = last_step_duration.min(deadline - Instant::now()) / 2;
            let step = LoadStep { phase: SearchPhase::Confirm, rate, duration };
            let (result, _) = self.run_step(step).await?;
            on_step(&result);
            state.at_target = Some(result);
        }
        Ok(())
    }

    fn get_request_timeout(&self) -> Duration {
        (self.p99_target * TIMEOUT_FACTOR).max(MIN_TIMEOUT)
    }

    fn start_load(&self, rate: f64, duration: Duration) -> anyhow::Result<LoadRun> {
        let mut scenario = self.scenario.with_constant_rate(rate, duration);
        scenario.timeout = Some(self.get_request_timeout());
        let config = LoadConfig {
            target: self.target.clone(),
            scenario,
            replay: None,
            thread_count: self.thread_count,
            report_interval: SAMPLE_INTERVAL,
        };
        config.start()
    }

    /// Excludes the first request, which is often slow, and fails if the target is unreachable.
    async fn send_warmup_request(&self) -> anyhow::Result<()> {
        let summary = self.start_load(1.0, SAMPLE_INTERVAL)?.finish().await?;
        match summary.first_error {
            Some(error) if summary.sent == 0 => bail!("{}: {error}", self.target.url),
            _ => Ok(()),
        }
    }

    /// Sends one request at a time until one succeeds with about the idle latency.
    async fn wait_until_drained(&self, idle_p99_ms: f64) -> anyhow::Result<()> {
        let threshold_ms = (idle_p99_ms * DRAINED_LATENCY_FACTOR)
            .max(to_millis(self.p99_target) / DRAINED_LATENCY_FACTOR);
        loop {
            let mut probe = self.start_load(1.0, SAMPLE_INTERVAL)?;
            while probe.next_interval().await.is_some() {}
            if probe.total_stats().count_successes() > 0
                && probe.total_stats().summarize_latency().max <= threshold_ms
            {
                return Ok(());
            }
        }
    }

    async fn run_step(&self, step: LoadStep) -> anyhow::Result<(StepResult, StepMeasurement)> {
        let start_sample = self.gauge_sources.take_sample().await;
        let mut run = self.start_load(step.rate, step.duration)?;
        let mut latency_trend = Vec::new();
        let mut midpoint_sample = None;
        let collect_intervals = async {
            while let Some(interval) = run.next_interval().await {
                if interval.stats.count_finished() > 0 {
                    latency_trend.push((
                        interval.end_offset,
                        from_millis(interval.stats.summarize_latency().p50),
                    ));
                }
                let missed_count = run.total_stats().count_finished()
                    - run.total_stats().count_successes_within(self.p99_target);
                if step.exceeds_miss_limit(missed_count) {
                    run.stop_handle().stop(self.get_request_timeout());
                }
            }
        };
        let sample_at_midpoint = async {
            sleep(step.duration / 2).await;
            midpoint_sample = Some(self.gauge_sources.take_sample().await);
            std::future::pending().await
        };
        tokio::select! {
            () = collect_intervals => {}
            () = sample_at_midpoint => {}
        }
        let within_target_count = run.total_stats().count_successes_within(self.p99_target);
        let summary = run.finish().await?;
        let end_sample = self.gauge_sources.take_sample().await;
        let measurement = StepMeasurement {
            scheduled_count: summary.planned,
            missed_count: summary.planned - within_target_count,
            median_latency: from_millis(summary.latency_ms.p50),
            latency_trend,
        };
        let result = StepResult {
            rate: step.rate,
            seconds: summary.seconds,
            goodput: step.rate * within_target_count as f64 / summary.planned.max(1) as f64,
            latency_ms: summary.latency_ms,
            failure_reason: result::describe_failure(
                step.evaluate(&measurement),
                &summary,
                to_millis(self.p99_target),
            ),
            generator_limited: summary.generator_limited,
            gauges: end_sample.compute_gauges(&start_sample, midpoint_sample.as_ref()),
            calls: end_sample.compute_calls_per_request(&start_sample, summary.sent),
        };
        Ok((result, measurement))
    }
}

fn from_millis(milliseconds: f64) -> Duration {
    Duration::from_secs_f64(milliseconds / 1e3)
}
