//! Partitions a quota among the gateways that enforce it.

use super::Quota;

/// The ratio of a quota that all gateways together may hold in leases. Tokens that are leased early
/// and consumed late can exceed the limit by at most this.
const MAX_LEASED_RATIO: f64 = 0.01;

/// All leases together hold at most this many seconds of refill, so tokens that one gateway leaves
/// unused are soon replaced. Low-rate quotas therefore lease nothing and are exact.
const MAX_LEASED_SECS: f64 = 0.1;

/// The ratio of a quota that is split evenly, so that a previously idle gateway can still serve.
const EVEN_SPLIT_RATIO: f64 = 0.1;

/// One gateway's part of a quota that several gateways enforce.
#[derive(Clone, Copy, Debug)]
pub struct QuotaPartition {
    gateway_count: f64,
    ratio: f64,
}

impl QuotaPartition {
    /// The partition of a gateway that enforces the quota by itself.
    pub const WHOLE: Self = Self { gateway_count: 1.0, ratio: 1.0 };

    /// Computes the partition from the recent demand at this gateway and at all `gateway_count`
    /// gateways. The ratios of all gateways sum to one.
    pub fn new(gateway_count: u32, local_demand: f64, total_demand: f64) -> Self {
        let gateway_count = f64::from(gateway_count.max(1));
        let demand_ratio = if total_demand > 0.0 {
            (local_demand / total_demand).min(1.0)
        } else {
            1.0 / gateway_count
        };
        Self {
            gateway_count,
            ratio: demand_ratio + EVEN_SPLIT_RATIO * (1.0 / gateway_count - demand_ratio),
        }
    }

    /// The maximum tokens that this gateway may lease for one key. A leaky bucket's tokens are
    /// valid at one instant only, so they cannot be leased.
    pub(super) fn get_max_lease_tokens(&self, quota: &Quota) -> u32 {
        let total_tokens =
            (quota.capacity(1.0) * MAX_LEASED_RATIO).min(quota.rate() * MAX_LEASED_SECS);
        if quota.is_paced() { 0 } else { (total_tokens / self.gateway_count) as u32 }
    }

    pub(super) fn get_local_tokens(&self, tokens: f64) -> u32 {
        (tokens * self.ratio).ceil() as u32
    }

    /// The charge for `cost` in a local decision, assuming that the other gateways consume in
    /// proportion. However small the ratio, an unused quota admits one request.
    pub(super) fn scale_cost(&self, quota: &Quota, cost: u32) -> f64 {
        let cost = f64::from(cost);
        let scaled_cost = cost / self.ratio;
        scaled_cost.min(quota.capacity(scaled_cost)).max(cost)
    }
}
