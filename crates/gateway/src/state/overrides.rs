//! Runtime overrides: changes that operators and resource pressure apply on top of the config.

use crate::upstream::overrides::UpstreamOverrides;
use std::collections::{BTreeMap, HashMap, HashSet};

use seawall_policy::overrides::{DEFAULT_RATIO, DisabledRatios, LatestValues};
use seawall_store::overrides;

use crate::config::{ActionKind, IpNetwork, OverrideAction};
use crate::rate_limit::{QuotaTier, RateLimit};
use crate::runtime_config::{IpRangeSet, RuntimeConfig};

pub(crate) type Override = overrides::Override<OverrideAction, jiff::Timestamp>;
pub(crate) type OverridePart = overrides::OverridePart<OverrideAction>;

/// The active overrides, merged into the form that the request path uses.
#[derive(Default)]
pub(crate) struct RuntimeOverrides {
    /// The ratio of callers for whom each route is degraded, by route name.
    pub degraded_ratios: HashMap<String, f64>,
    /// The ratio of callers for whom each feature switch is off, by switch name.
    pub switch_ratios: BTreeMap<String, f64>,
    pub denied_addresses: IpRangeSet,
    /// The tiers that replace the default tiers, by rate limit name.
    tiers: HashMap<String, QuotaTier>,
}

impl RuntimeOverrides {
    /// Merges `overrides`, and applies them to the upstreams and routes of `runtime_config`.
    ///
    /// An override whose target is not in the config has no effect.
    pub(crate) fn apply(
        runtime_config: &RuntimeConfig,
        overrides: &BTreeMap<String, Override>,
    ) -> Self {
        let mut degraded_ratios = DisabledRatios::default();
        let mut switch_ratios = DisabledRatios::default();
        let mut tiers = LatestValues::default();
        let mut drains = UpstreamOverrides::default();
        let mut denied_networks = Vec::new();
        let mut observed_upstreams = HashSet::new();
        let mut canary_ratios = LatestValues::default();
        let parts = overrides
            .values()
            .flat_map(|entry| entry.parts.iter().map(|part| (entry.created_at, part)));
        for (created_at, OverridePart { action, rollout_id: rollout }) in parts {
            let target = action.target.clone();
            let ratio = action.share.map_or(DEFAULT_RATIO, |ratio| ratio.0);
            match action.action {
                ActionKind::Degrade => degraded_ratios.insert(target, ratio),
                ActionKind::Switch => switch_ratios.insert(target, ratio),
                ActionKind::Limit => {
                    let limit =
                        runtime_config.rate_limits.iter().find(|limit| limit.name == target);
                    if let Some(limit) = limit
                        && let Some(rate) = action.rate
                    {
                        let tier = QuotaTier::new(&limit.name, &limit.settings, rate, action.burst);
                        tiers.insert(target, created_at, tier);
                    }
                }
                ActionKind::Observe => _ = observed_upstreams.insert(target),
                ActionKind::Deny => denied_networks.extend(target.parse::<IpNetwork>()),
                ActionKind::Drain => _ = drains.drained_endpoints.insert(target),
                ActionKind::DrainZone => _ = drains.drained_zones.insert(target),
                ActionKind::Canary => {
                    canary_ratios.insert((target, rollout.clone()), created_at, ratio)
                }
                ActionKind::Plan => {}
            }
        }
        let canary_ratios: HashMap<_, _> = canary_ratios.into_map();
        for upstream in &runtime_config.upstreams {
            let observe = observed_upstreams.contains(&upstream.name);
            upstream.apply_overrides(UpstreamOverrides { observe, ..drains.clone() });
        }
        for (route, proxy) in runtime_config.iter_proxy_routes() {
            proxy.activate();
            if let Some(rollout) = &proxy.backends.rollout {
                let key = (route.name.to_string(), Some(rollout.id.clone()));
                rollout.state.lock().canary.set_pinned_ratio(canary_ratios.get(&key).copied());
            }
        }
        Self {
            degraded_ratios: degraded_ratios.into_map(),
            switch_ratios: switch_ratios.into_map(),
            denied_addresses: denied_networks.into_iter().collect(),
            tiers: tiers.into_map(),
        }
    }

    /// Returns the tier that overrides the default tier of `limit`.
    pub(crate) fn get_tier(&self, limit: &RateLimit) -> Option<&QuotaTier> {
        self.tiers.get(&limit.name)
    }
}
