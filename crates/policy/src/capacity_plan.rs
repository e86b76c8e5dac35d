//! Capacity planning: derives machine counts and thresholds from the measured capacity of one
//! machine. Rates are in requests per second.

/// Multiplier on the peak rate, for uneven balancing, deploys and an underestimated peak.
pub const HEADROOM_FACTOR: f64 = 1.5;
/// The utilization at which to scale out: well below capacity, as machines take minutes to start.
pub const SCALE_OUT_PERCENT: f64 = 70.0;
/// The utilization at which to rate limit: above [`SCALE_OUT_PERCENT`], so that scaling comes
/// first.
pub const RATE_LIMIT_PERCENT: f64 = 80.0;
/// The maximum utilization of a dependency. Its pool fixes its capacity, so it needs less margin.
pub const DEPENDENCY_PERCENT: f64 = 90.0;

/// The size and thresholds of the tier that receives external requests.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CapacityPlan {
    /// The machines needed for the peak rate, including headroom.
    pub machine_count: u64,
    /// The machines to run in each zone.
    pub machines_per_zone: u64,
    /// The total that leaves `machine_count` machines after the loss of any one zone.
    pub total_with_failover: u64,
    /// The rate per machine at which to scale out.
    pub scale_out_rate: f64,
    /// The rate limit per machine.
    pub rate_limit: f64,
}

impl CapacityPlan {
    /// Plans for `peak_rate` with machines that each sustain `knee_rate`. One zone has no failover.
    pub fn new(peak_rate: f64, knee_rate: f64, zone_count: u64) -> Self {
        let machine_count = (peak_rate * HEADROOM_FACTOR / knee_rate).ceil() as u64;
        let zone_count = zone_count.max(1);
        let machines_per_zone = machine_count.div_ceil((zone_count - 1).max(1));
        Self {
            machine_count,
            machines_per_zone,
            total_with_failover: machines_per_zone.saturating_mul(zone_count),
            scale_out_rate: knee_rate * SCALE_OUT_PERCENT / 100.0,
            rate_limit: knee_rate * RATE_LIMIT_PERCENT / 100.0,
        }
    }
}

/// A dependency that all machines share, so that scaling out does not raise its capacity.
#[derive(Clone, Copy, Debug)]
pub struct SharedDependency {
    /// Calls per second: the connection count times the throughput of one connection.
    pub capacity: f64,
    /// The mean number of calls that one request makes.
    pub calls_per_request: f64,
}

impl SharedDependency {
    /// The calls per second to allow.
    pub fn get_call_limit(&self) -> f64 {
        self.capacity * DEPENDENCY_PERCENT / 100.0
    }

    /// The request rate at which the call limit is reached. `None` if requests never call it.
    pub fn get_request_limit(&self) -> Option<f64> {
        (self.calls_per_request > 0.0).then(|| self.get_call_limit() / self.calls_per_request)
    }
}
