//! Request counters and latency histograms.

use std::collections::BTreeMap;
use std::time::Duration;

use hdrhistogram::Histogram;
use http::StatusCode;
use rustix::io::Errno;
use seawall_wire::Error;

/// Histogram precision: the relative error of a latency is at most 0.1%.
const SIGNIFICANT_DIGITS: u8 = 3;

/// Reason why a request received no response.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FailureKind {
    /// The attempt exceeded its timeout.
    Timeout,
    /// No connection could be established.
    Connect,
    /// The TLS handshake failed.
    Tls,
    /// The connection closed before the response was complete.
    Closed,
    /// The message was not valid HTTP.
    Malformed,
    /// The generator's host had no free file descriptor or port.
    NoSocket,
    /// The request was in flight when the run was cancelled.
    Interrupted,
}

impl FailureKind {
    pub(super) fn from_error(error: &Error) -> Self {
        match error {
            Error::Connect(cause) => match Errno::from_io_error(cause) {
                Some(Errno::MFILE | Errno::NFILE | Errno::ADDRNOTAVAIL) => Self::NoSocket,
                _ => Self::Connect,
            },
            Error::ConnectTimeout | Error::Unsent => Self::Connect,
            Error::Tls(_) => Self::Tls,
            Error::StaleConnection | Error::ConnectionLost(_) => Self::Closed,
            Error::MalformedResponse(_) | Error::HeadTooLarge | Error::RequestBody(_) => {
                Self::Malformed
            }
        }
    }

    pub(super) fn is_unsent(self) -> bool {
        matches!(self, Self::Connect | Self::Tls | Self::NoSocket)
    }

    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::Timeout => "timeout",
            Self::Connect => "connect",
            Self::Tls => "tls",
            Self::Closed => "closed",
            Self::Malformed => "malformed",
            Self::NoSocket => "no_socket",
            Self::Interrupted => "interrupted",
        }
    }
}

/// Statistics of one period. Each request is counted once, when its last attempt finishes.
#[derive(Clone)]
pub struct LoadStats {
    /// Number of responses per status code.
    pub status_counts: BTreeMap<u16, u64>,
    /// Number of requests without a response, per reason.
    pub failure_counts: BTreeMap<FailureKind, u64>,
    pub(super) started_count: u64,
    pub(super) retry_count: u64,
    /// Attempts that provably did not reach the target.
    pub(super) unsent_count: u64,
    /// Requests that arrived while all connections were in use.
    pub(super) queued_count: u64,
    pub(super) late_wakeup_count: u64,
    /// Responses that a closed loop received after the end of the run.
    pub(super) late_response_count: u64,
    /// Time of an open loop's latest response, relative to the start of the run.
    pub(super) last_response_offset: Duration,
    pub(super) first_error: Option<String>,
    /// Latencies of successful requests. Both histograms resize automatically.
    success_latencies_us: Histogram<u64>,
    /// Latencies of all other requests.
    error_latencies_us: Histogram<u64>,
}

impl Default for LoadStats {
    fn default() -> Self {
        let create_histogram =
            || Histogram::new(SIGNIFICANT_DIGITS).expect("SIGNIFICANT_DIGITS is at most 5");
        Self {
            status_counts: BTreeMap::new(),
            failure_counts: BTreeMap::new(),
            started_count: 0,
            retry_count: 0,
            unsent_count: 0,
            queued_count: 0,
            late_wakeup_count: 0,
            late_response_count: 0,
            last_response_offset: Duration::ZERO,
            first_error: None,
            success_latencies_us: create_histogram(),
            error_latencies_us: create_histogram(),
        }
    }
}

impl LoadStats {
    /// Returns the number of requests that received a response or failed.
    pub fn count_finished(&self) -> u64 {
        self.success_latencies_us.len() + self.error_latencies_us.len()
    }

    /// Returns the number of responses with a status below 400.
    pub fn count_successes(&self) -> u64 {
        self.success_latencies_us.len()
    }

    /// Returns the number of responses with a status below 400 that took at most `max_latency`.
    pub fn count_successes_within(&self, max_latency: Duration) -> u64 {
        self.success_latencies_us.count_between(0, to_micros(max_latency))
    }

    /// Returns the latency percentiles of all finished requests, including timeouts and errors.
    pub fn summarize_latency(&self) -> super::LatencySummary {
        super::LatencySummary::from_histogram(
            &(self.success_latencies_us.clone() + &self.error_latencies_us),
        )
    }

    /// Returns the time from the earliest possible response to the last response.
    pub(super) fn compute_response_window(&self) -> Duration {
        self.last_response_offset
            .saturating_sub(Duration::from_micros(self.success_latencies_us.min()))
    }

    pub(super) fn record_start(&mut self, was_queued: bool, is_late_wakeup: bool) {
        self.started_count += 1;
        self.queued_count += u64::from(was_queued);
        self.late_wakeup_count += u64::from(is_late_wakeup);
    }

    pub(super) fn record_result(
        &mut self,
        result: Result<StatusCode, FailureKind>,
        latency: Duration,
    ) {
        match result {
            Ok(status) => *self.status_counts.entry(status.as_u16()).or_default() += 1,
            Err(failure) => {
                *self.failure_counts.entry(failure).or_default() += 1;
                self.unsent_count += u64::from(failure.is_unsent());
            }
        }
        let is_success = result.is_ok_and(|status| status < StatusCode::BAD_REQUEST);
        let histogram =
            if is_success { &mut self.success_latencies_us } else { &mut self.error_latencies_us };
        *histogram += to_micros(latency);
    }

    pub(super) fn merge(&mut self, other: &Self) {
        for (status, count) in &other.status_counts {
            *self.status_counts.entry(*status).or_default() += count;
        }
        for (failure, count) in &other.failure_counts {
            *self.failure_counts.entry(*failure).or_default() += count;
        }
        self.started_count += other.started_count;
        self.retry_count += other.retry_count;
        self.unsent_count += other.unsent_count;
        self.queued_count += other.queued_count;
        self.late_wakeup_count += other.late_wakeup_count;
        self.late_response_count += other.late_response_count;
        self.last_response_offset = self.last_response_offset.max(other.last_response_offset);
        self.first_error = self.first_error.take().or_else(|| other.first_error.clone());
        self.success_latencies_us += &other.success_latencies_us;
        self.error_latencies_us += &other.error_latencies_us;
    }
}

fn to_micros(duration: Duration) -> u64 {
    duration.min(crate::units::MAX_DURATION).as_micros() as u64
}
