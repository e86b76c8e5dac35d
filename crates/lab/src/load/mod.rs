//! The load generator. Worker threads send requests, and the caller's task collects statistics.
//!
//! With a rate or an access log, the load is open-loop: arrival times do not depend on responses,
//! and latency is measured from the scheduled time, which avoids coordinated omission. Otherwise
//! it is closed-loop: each connection sends its next request when it receives a response.

mod arrival_source;
mod client;
#[cfg_attr(not(target_os = "linux"), path = "pacer_portable.rs")]
mod pacer;
mod stats;
mod summary;
mod worker;

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, ensure};
use parking_lot::Mutex;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

pub use stats::{FailureKind, LoadStats};
pub use summary::{LatencySummary, LoadSummary};

use crate::replay::LogReader;
use crate::scenario::{RequestMix, RetryPolicy, Scenario};
use crate::{LoadTarget, units};
use arrival_source::ArrivalSource;
use worker::Worker;

/// Same as wrk's default.
const DEFAULT_CONNECTIONS: usize = 10;
/// Same as wrk's default.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(2);
/// Connection limit for traffic that models many independent clients. Connections open on demand.
pub const OPEN_LOOP_CONNECTIONS: usize = 4096;

/// Number of ports of one source address.
const MAX_CONNECTIONS: usize = 65_535;
const MAX_THREADS: usize = 256;

/// Parameters of a load run.
pub struct LoadConfig {
    /// Destination of all requests.
    pub target: LoadTarget,
    /// Rate and request mix. With no duration, stages or log, the run lasts until it is stopped.
    pub scenario: Scenario,
    /// Access log that replaces the scenario's rate and requests.
    pub replay: Option<LogReader>,
    /// Number of worker threads.
    pub thread_count: usize,
    /// Period at which [`LoadRun::next_interval`] returns statistics.
    pub report_interval: Duration,
}

/// Statistics of one reporting interval.
pub struct IntervalStats {
    /// End of the interval, relative to the start of the run.
    pub end_offset: Duration,
    /// Requests that finished since the previous interval.
    pub stats: LoadStats,
}

/// A load run in progress. Dropping it stops the run.
pub struct LoadRun {
    state: Arc<RunState>,
    worker_stats: Vec<Arc<Mutex<LoadStats>>>,
    /// Each worker returns its CPU utilization.
    workers: JoinSet<std::io::Result<f64>>,
    max_cpu_utilization: f64,
    worker_error: Option<std::io::Error>,
    report_interval: Duration,
    last_collected_at: Instant,
    total_stats: LoadStats,
}

/// Handle that stops a run early, from any thread.
#[derive(Clone)]
pub struct StopHandle {
    state: Arc<RunState>,
}

struct RunState {
    target: LoadTarget,
    request_mix: RequestMix,
    /// `None` in a closed loop.
    arrival_source: Option<ArrivalSource>,
    retry_policy: Option<RetryPolicy>,
    max_connections: usize,
    timeout: Duration,
    started_at: Instant,
    duration: Duration,
    stopped_at: OnceLock<Instant>,
    /// When in-flight requests are cancelled. `None` until the run is stopped.
    cancel_deadline: watch::Sender<Option<Instant>>,
}

impl StopHandle {
    /// Stops sending, and cancels the requests that are still in flight after `grace_period`.
    pub fn stop(&self, grace_period: Duration) {
        let now = Instant::now();
        self.state.stopped_at.get_or_init(|| now);
        let deadline = now + grace_period.min(units::MAX_DURATION);
        self.state.cancel_deadline.send_modify(|current| {
            *current = Some(current.map_or(deadline, |previous| previous.min(deadline)));
        });
    }
}

impl LoadConfig {
    /// Starts the worker threads. Must be called on a tokio runtime.
    pub fn start(self) -> anyhow::Result<LoadRun> {
        let Self { target, scenario, replay, thread_count, report_interval } = self;
        let max_connections = scenario.connections.unwrap_or(DEFAULT_CONNECTIONS);
        ensure!(
            (1..=MAX_CONNECTIONS).contains(&max_connections),
            "connections={max_connections} must be from 1 to {MAX_CONNECTIONS}"
        );
        raise_open_file_limit();
        let stages_duration = scenario.sum_stage_durations().filter(|_| scenario.rate.is_none());
        let duration_limits = [scenario.duration, stages_duration].into_iter().flatten();
        let state = Arc::new(RunState {
            request_mix: RequestMix::new(&scenario, &target.url),
            arrival_source: ArrivalSource::new(&scenario, replay)?,
            target,
            retry_policy: scenario.retry,
            max_connections,
            timeout: scenario.timeout.unwrap_or(DEFAULT_TIMEOUT),
            duration: duration_limits.fold(units::MAX_DURATION, Duration::min),
            started_at: Instant::now(),
            stopped_at: OnceLock::new(),
            cancel_deadline: watch::Sender::new(None),
        });
        let thread_count = thread_count.clamp(1, max_connections.min(MAX_THREADS));
        let mut worker_stats = Vec::new();
        let mut workers = JoinSet::new();
        for index in 0..thread_count {
            let state = state.clone();
            let stats = Arc::<Mutex<LoadStats>>::default();
            let connection_count = (max_connections + index) / thread_count;
            worker_stats.push(stats.clone());
            workers.spawn_blocking(move || Worker::run(state, stats, connection_count));
        }
        Ok(LoadRun {
            last_collected_at: state.started_at,
            state,
            worker_stats,
            workers,
            max_cpu_utilization: 0.0,
            worker_error: None,
            report_interval,
            total_stats: LoadStats::default(),
        })
    }
}

impl LoadRun {
    /// Returns a handle that stops this run.
    pub fn stop_handle(&self) -> StopHandle {
        StopHandle { state: self.state.clone() }
    }

    /// Waits for the next interval, or returns `None` after the last one, which may be shorter.
    /// Cancel safe.
    pub async fn next_interval(&mut self) -> Option<IntervalStats> {
        if self.is_finished() {
            return None;
        }
        while !self.is_finished() {
            tokio::select! {
                () = sleep_until(self.last_collected_at + self.report_interval) => break,
                Some(result) = self.workers.join_next() => {
                    match result.map_err(Into::into).flatten() {
                        Ok(utilization) => self.max_cpu_utilization = self.max_cpu_utilization.max(utilization),
                        Err(error) => self.worker_error = Some(error),
                    }
                }
            }
        }
        let mut stats = LoadStats::default();
        for worker_stats in &self.worker_stats {
            // Releases the lock first, so that merging histograms does not block the worker.
            let snapshot = std::mem::take(&mut *worker_stats.lock());
            stats.merge(&snapshot);
        }
        self.total_stats.merge(&stats);
        self.last_collected_at = Instant::now();
        Some(IntervalStats { end_offset: self.last_collected_at - self.state.started_at, stats })
    }

    /// Returns whether all workers have exited.
    pub fn is_finished(&self) -> bool {
        self.workers.is_empty()
    }

    /// Returns the sum of all intervals collected so far.
    pub fn total_stats(&self) -> &LoadStats {
        &self.total_stats
    }

    /// Waits for the end of the run and returns its summary.
    pub async fn finish(mut self) -> anyhow::Result<LoadSummary> {
        while self.next_interval().await.is_some() {}
        if let Some(error) = self.worker_error.take() {
            return Err(error).context("a load worker thread failed");
        }
        let ended_at = match self.state.stopped_at.get() {
            Some(stopped_at) => self.last_collected_at.min(*stopped_at),
            None => self.last_collected_at,
        };
        let send_duration = self.state.duration.min(ended_at - self.state.started_at);
        let planned_count = match &self.state.arrival_source {
            Some(arrival_source) => arrival_source.close(send_duration).await,
            None => self.total_stats.started_count,
        };
        Ok(LoadSummary::new(&self, send_duration, planned_count))
    }
}

impl Drop for LoadRun {
    fn drop(&mut self) {
        self.stop_handle().stop(Duration::ZERO);
    }
}

/// Ignores errors: connections that cannot be opened are reported as `no_socket` failures.
fn raise_open_file_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum });
}
