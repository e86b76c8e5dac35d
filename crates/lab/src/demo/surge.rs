//! The demo's open-loop load: a baseline rate, a surge, and the baseline rate again.

use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::Duration;

use serde::Serialize;
use tokio::sync::mpsc;
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{Instant, sleep_until};

use super::visitors::{CHECKOUT_PATH, RequestOutcome, RequestSample, SESSION_PATHS, Visitors};

/// Requests per second before and after the surge.
pub const BASELINE_RATE: u32 = 280;
/// Requests per second during the surge.
pub const SURGE_RATE: u32 = 15 * BASELINE_RATE;

/// A request that is later than this shows that the machine lacks CPU. The full surge would then
/// saturate the clients or the gateway, and not the upstream.
const MAX_SEND_DELAY: Duration = Duration::from_millis(10);
/// So for this long, requests are skipped to keep their rate near [`REDUCED_RATE`].
const REDUCED_RATE_DURATION: Duration = Duration::from_millis(500);
/// In requests per second. It is still twice the upstream's capacity.
const REDUCED_RATE: u32 = 3 * BASELINE_RATE;

/// Request rate in each second of the run.
const RATE_SCHEDULE: [u32; 10] = {
    let base = BASELINE_RATE;
    let peak = SURGE_RATE;
    [base, base, peak, peak, peak, peak, peak, peak, base, base]
};

/// Outcomes of the requests that were sent in one period.
#[derive(Clone, Default, Serialize)]
pub struct SurgeStats {
    /// Duration of the period.
    pub seconds: u32,
    /// Number of requests sent.
    pub sent: u32,
    /// Number of scheduled requests that were not sent, because the machine lacked CPU.
    pub skipped: u32,
    /// Number of 2xx responses within the client timeout.
    pub served: u32,
    /// Number of other responses within the client timeout.
    pub refused: u32,
    /// Number of requests with no response within the client timeout.
    pub lost: u32,
    /// Number of checkout requests sent.
    pub checkouts_sent: u32,
    /// Number of checkout requests served.
    pub checkouts_served: u32,
    /// Number of sessions whose last request was served.
    pub sessions_completed: u32,
    /// Number of sessions that failed after their first request was served.
    pub sessions_interrupted: u32,
    #[serde(skip)]
    latencies: Vec<Duration>,
}

/// Statistics of each phase of a run.
#[derive(Default, Serialize)]
pub struct SurgeSummary {
    /// Requests sent before the surge.
    pub before: SurgeStats,
    /// Requests sent during the surge.
    pub during: SurgeStats,
    /// Requests sent after the surge.
    pub after: SurgeStats,
}

/// The requests of one second.
struct RequestBatch {
    rate: u32,
    tasks: Vec<JoinHandle<RequestSample>>,
}

impl SurgeStats {
    fn record_sample(&mut self, sample: &RequestSample) {
        let is_checkout = SESSION_PATHS[sample.step_index] == CHECKOUT_PATH;
        let is_last_step = sample.step_index == SESSION_PATHS.len() - 1;
        let is_served = matches!(sample.outcome, RequestOutcome::Served { .. });
        self.sessions_completed += u32::from(is_served && is_last_step);
        self.sessions_interrupted += u32::from(!is_served && sample.step_index > 0);
        self.sent += 1;
        self.checkouts_sent += u32::from(is_checkout);
        match sample.outcome {
            RequestOutcome::Served { latency } => {
                self.served += 1;
                self.checkouts_served += u32::from(is_checkout);
                self.latencies.push(latency);
            }
            RequestOutcome::Refused => self.refused += 1,
            RequestOutcome::NoResponse => self.lost += 1,
        }
    }

    /// Returns the median latency of the served requests, or `None` if there are none.
    pub fn compute_median_latency(&self) -> Option<Duration> {
        let mut sorted = self.latencies.clone();
        sorted.sort_unstable();
        sorted.get(sorted.len() / 2).copied()
    }
}

/// Sends the surge to `address`, open-loop. Calls `on_second` with the statistics of each second
/// once its last request has finished.
pub async fn run_surge(
    address: SocketAddr,
    mut on_second: impl FnMut(&SurgeStats) -> io::Result<()>,
) -> io::Result<SurgeSummary> {
    let (sender, mut receiver) = mpsc::channel(RATE_SCHEDULE.len());
    spawn_local(send_batches(Visitors::new(address), sender));
    let mut summary = SurgeSummary::default();
    while let Some(batch) = receiver.recv().await {
        let phase_stats = match batch.rate {
            SURGE_RATE => &mut summary.during,
            _ if summary.during.seconds == 0 => &mut summary.before,
            _ => &mut summary.after,
        };
        let mut batch_stats = SurgeStats { seconds: 1, ..SurgeStats::default() };
        phase_stats.seconds += 1;
        phase_stats.skipped += batch.rate - batch.tasks.len() as u32;
        for task in batch.tasks {
            if let Ok(sample) = task.await {
                batch_stats.record_sample(&sample);
                phase_stats.record_sample(&sample);
            }
        }
        on_second(&batch_stats)?;
    }
    Ok(summary)
}

async fn send_batches(visitors: Rc<Visitors>, sender: mpsc::Sender<RequestBatch>) {
    let start = Instant::now();
    let mut reduced_until = start;
    for (batch_offset, rate) in (0..).map(Duration::from_secs).zip(RATE_SCHEDULE) {
        let mut offsets: Vec<_> =
            (0..rate).map(|_| Duration::from_secs_f64(fastrand::f64())).collect();
        offsets.sort_unstable();
        let mut tasks = Vec::new();
        for scheduled_at in offsets.into_iter().map(|offset| start + batch_offset + offset) {
            if scheduled_at > Instant::now() {
                sleep_until(scheduled_at).await;
            }
            if scheduled_at.elapsed() > MAX_SEND_DELAY {
                reduced_until = Instant::now() + REDUCED_RATE_DURATION;
            }
            if scheduled_at >= reduced_until || fastrand::u32(..rate) < REDUCED_RATE {
                tasks.push(spawn_local(visitors.clone().send_next_request(scheduled_at)));
            }
        }
        let _ = sender.send(RequestBatch { rate, tasks }).await;
    }
}
