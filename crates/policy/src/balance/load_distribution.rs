//! Load distribution: divides the traffic between locality tiers, and within each tier by weight.

use std::hash::Hash;

use super::alias_table::AliasTable;
use super::endpoint::LocalityTier;
use super::{Balancer, BalancerEvent, RoutingMode};
use crate::Time;

/// The maximum traffic ratio of a tier while nearly all requests fail. The rest goes to the next
/// tier, whose results show whether the fault is in the endpoints or in the requests.
const MASS_FAILURE_TIER_RATIO: f32 = 0.5;

/// Sums over the endpoints of a tier.
#[derive(Clone, Copy, Default)]
struct TierWeights {
    /// The configured weight.
    total: f32,
    /// The weight, scaled by each endpoint's health score.
    healthy: f32,
    /// The weight, scaled by each endpoint's slow start factor.
    effective: f32,
    max_health_score: f32,
}

impl<E: Clone + Eq + Hash> Balancer<E> {
    pub(super) fn update_distribution(&mut self, now: Time) {
        let mut tiers = [TierWeights::default(); 3];
        for endpoint in &mut self.endpoints {
            let weight = endpoint.get_weight() as f32;
            let health_score = endpoint.health.get_health_score(now, &self.options);
            endpoint.traffic_ratio = weight * endpoint.health.get_weight_factor(now, &self.options);
            let tier = &mut tiers[endpoint.tier as usize];
            tier.total += weight;
            tier.healthy += weight * health_score;
            tier.effective += endpoint.traffic_ratio;
            tier.max_health_score = tier.max_health_score.max(health_score);
        }

        let mode = if tiers.iter().any(|tier| tier.effective > 0.0) {
            self.distribute_to_healthy(now, tiers)
        } else {
            self.distribute_to_unhealthy()
        };
        if std::mem::replace(&mut self.mode, mode) != mode {
            self.events.push(BalancerEvent::ModeChanged(mode));
        }
        self.alias_table =
            AliasTable::new(self.endpoints.iter().map(|endpoint| endpoint.traffic_ratio));
        self.can_eject_outlier =
            self.is_below_ejection_cap(tiers[LocalityTier::Standby as usize].effective > 0.0);
        self.queue_due_probes(now);
        self.exclude_lagging_from_reads();
    }

    fn exclude_lagging_from_reads(&mut self) {
        let has_fresh_endpoint = self.endpoints.iter().any(|endpoint| {
            !endpoint.is_lagging && (endpoint.traffic_ratio > 0.0 || endpoint.is_responsive())
        });
        for endpoint in &mut self.endpoints {
            endpoint.is_excluded_from_reads = endpoint.is_lagging && has_fresh_endpoint;
        }
    }

    /// Whether the ejection cap would hold after one more ejection. The cap protects the active
    /// endpoints from each other's load, so it is waived while a standby can take that load.
    fn is_below_ejection_cap(&self, has_healthy_standby: bool) -> bool {
        let ejected_count =
            self.endpoints.iter().filter(|endpoint| !endpoint.health.is_healthy()).count();
        let max_ratio = self.options.max_ejected_ratio;
        (ejected_count + 1) as f64 <= max_ratio * self.endpoints.len() as f64
            || (has_healthy_standby && max_ratio > 0.0)
    }

    fn distribute_to_healthy(&mut self, now: Time, tiers: [TierWeights; 3]) -> RoutingMode {
        let [local, remote, standby] = tiers;
        let max_tier_ratio =
            if self.upstream_stats.is_mass_failure(now) { MASS_FAILURE_TIER_RATIO } else { 1.0 };
        // The local tier keeps its healthy ratio, and never less than it would get without a zone
        // preference.
        let local_ratio = if local.effective > 0.0 {
            let unbiased_ratio = local.effective / (local.effective + remote.effective);
            (local.healthy / local.total).min(max_tier_ratio).max(unbiased_ratio)
        } else {
            0.0
        };
        let active_ratio = if standby.effective > 0.0 {
            local.max_health_score.max(remote.max_health_score).min(max_tier_ratio)
        } else {
            1.0
        };
        let tier_ratios =
            [active_ratio * local_ratio, active_ratio * (1.0 - local_ratio), 1.0 - active_ratio];

        for endpoint in &mut self.endpoints {
            let tier = endpoint.tier as usize;
            if endpoint.traffic_ratio > 0.0 {
                endpoint.traffic_ratio *= tier_ratios[tier] / tiers[tier].effective;
            }
            if endpoint.traffic_ratio == 0.0 {
                // A window that gets no more results would be compared with ever newer results of
                // the other endpoints.
                endpoint.stats.outlier_windows = Default::default();
            }
        }
        match tier_ratios.map(|ratio| ratio > 0.0) {
            [_, _, true] => RoutingMode::Standby,
            [_, true, _] if local.total > 0.0 => RoutingMode::ZoneSpillover,
            _ => RoutingMode::Normal,
        }
    }

    /// Distributes the traffic over the responsive endpoints, or over all if none is responsive.
    fn distribute_to_unhealthy(&mut self) -> RoutingMode {
        let has_responsive = self.endpoints.iter().any(|endpoint| endpoint.is_responsive());
        for endpoint in &mut self.endpoints {
            if endpoint.is_responsive() || !has_responsive {
                endpoint.traffic_ratio = endpoint.get_weight() as f32;
            }
        }
        let total: f32 = self.endpoints.iter().map(|endpoint| endpoint.traffic_ratio).sum();
        for endpoint in &mut self.endpoints {
            endpoint.traffic_ratio /= total;
        }
        if self.endpoints.is_empty() { RoutingMode::Normal } else { RoutingMode::AllUnhealthy }
    }

    /// Lists the ejected endpoints that are due for a probe. Standbys are probed only when needed.
    fn queue_due_probes(&mut self, now: Time) {
        let needs_standby = matches!(self.mode, RoutingMode::Standby | RoutingMode::AllUnhealthy);
        for (is_write, due_indexes) in
            [false, true].into_iter().zip(&mut self.probe_limiter.due_endpoints)
        {
            due_indexes.clear();
            due_indexes.extend((0..self.endpoints.len()).filter(|&index| {
                let endpoint = &self.endpoints[index];
                endpoint.health.is_probe_due(now, is_write)
                    && (needs_standby || endpoint.tier != LocalityTier::Standby)
            }));
        }
    }
}
