//! The counters that an admission controller keeps for each request class.

use std::time::Duration;

use crate::request_class::RequestClass;

/// One class's activity since the previous sample, and its current load.
#[derive(Clone, Copy, Debug, Default)]
pub struct ClassSample {
    /// The class.
    pub class: RequestClass,
    /// What its requests did.
    pub activity: Activity,
    /// The number of its requests that hold a permit, apart from idle streams.
    pub in_flight: u32,
    /// The number of its requests that wait for one.
    pub queued: u32,
}

/// Request counts and latency moments. They are floats, so that a baseline can decay.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Activity {
    /// The requests that reached admission control.
    pub arrived: f64,
    /// The requests that were shed, or that left the queue without a permit.
    pub rejected: f64,
    /// The responses that are neither a server error nor a 429.
    pub succeeded: f64,
    /// The responses with status 429.
    pub throttled: f64,
    /// The server errors and connection failures.
    pub failed: f64,
    /// The requests that exceeded the upstream's timeout.
    pub timed_out: f64,
    /// The requests whose client waited for a second or more, and disconnected with no response.
    pub abandoned: f64,
    /// The responses that have begun, and continue as streams.
    pub streamed: f64,
    /// The responses whose client disconnected after their body had paused for a second or more.
    pub stalled: f64,
    latency_count: f64,
    /// The sums of `log2(seconds)` and of its square. Logarithms tame a heavy tail.
    log_sum: f64,
    log_square_sum: f64,
}

/// The distribution of `log2(seconds)` over some responses.
#[derive(Clone, Copy)]
pub(super) struct LogLatency {
    pub count: f64,
    pub mean: f64,
    pub deviation: f64,
}

impl LogLatency {
    /// The geometric mean, in seconds.
    pub(super) fn get_typical_seconds(self) -> f64 {
        self.mean.exp2()
    }

    /// A latency that almost no response exceeds, in seconds.
    pub(super) fn get_max_seconds(self) -> f64 {
        (self.mean + (3.0 * self.deviation).max(2.0)).exp2()
    }
}

impl Activity {
    /// Records the latency of one successful response.
    #[inline]
    pub fn record_latency(&mut self, latency: Duration) {
        // The bits of a float approximate its logarithm to within 3%, and cost no library call.
        const MANTISSA_SCALE: f64 = (1 << 23) as f64;
        const EXPONENT_BIAS: f64 = 127.0 - 0.043;
        let seconds = latency.as_secs_f32().max(1e-6);
        let logarithm = f64::from(seconds.to_bits()) / MANTISSA_SCALE - EXPONENT_BIAS;
        self.latency_count += 1.0;
        self.log_sum += logarithm;
        self.log_square_sum += logarithm * logarithm;
    }

    pub(super) fn add_weighted(&mut self, other: &Self, weight: f64) {
        self.arrived += weight * other.arrived;
        self.rejected += weight * other.rejected;
        self.succeeded += weight * other.succeeded;
        self.throttled += weight * other.throttled;
        self.failed += weight * other.failed;
        self.timed_out += weight * other.timed_out;
        self.abandoned += weight * other.abandoned;
        self.streamed += weight * other.streamed;
        self.stalled += weight * other.stalled;
        self.latency_count += weight * other.latency_count;
        self.log_sum += weight * other.log_sum;
        self.log_square_sum += weight * other.log_square_sum;
    }

    pub(super) fn has_response(&self) -> bool {
        self.succeeded + self.throttled + self.failed > 0.0 || self.streamed > 0.0
    }

    /// `None` for fewer than `min_count` latency samples.
    pub(super) fn get_latency(&self, min_count: f64) -> Option<LogLatency> {
        let count = self.latency_count;
        let mean = self.log_sum / count;
        let deviation = (self.log_square_sum / count - mean * mean).max(0.0).sqrt();
        (count >= min_count).then_some(LogLatency { count, mean, deviation })
    }
}

/// The activity in a period.
#[derive(Clone, Copy, Default)]
pub(super) struct Period {
    pub activity: Activity,
    pub seconds: f64,
}

impl Period {
    pub(super) fn add(&mut self, other: &Self) {
        self.activity.add_weighted(&other.activity, 1.0);
        self.seconds += other.seconds;
    }

    /// Adds `other` to an exponentially weighted sum with a time constant of `memory`.
    pub(super) fn add_with_decay(&mut self, other: &Self, memory: Duration) {
        let loss = (other.seconds / memory.as_secs_f64()).min(1.0);
        let previous = self.activity;
        self.activity.add_weighted(&previous, -loss);
        self.seconds *= 1.0 - loss;
        self.add(other);
    }

    /// The activity per second. It is zero for an empty period.
    pub(super) fn get_rates(&self) -> Activity {
        let mut rates = Activity::default();
        if self.seconds > 0.0 {
            rates.add_weighted(&self.activity, self.seconds.recip());
        }
        rates
    }
}
