//! The overrides that apply to one upstream.

use std::collections::HashSet;

use seawall_api::OverrideAction;

use crate::config::EndpointConfig;

/// The active overrides of one upstream.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct UpstreamOverrides {
    pub observe: bool,
    pub drained_endpoints: HashSet<String>,
    pub drained_zones: HashSet<String>,
}

impl UpstreamOverrides {
    /// Returns the action that drains `address`, to which the endpoint with `settings` resolves.
    pub(super) fn find_drain(
        &self,
        settings: &EndpointConfig,
        address: &str,
    ) -> Option<OverrideAction> {
        if let Some(zone) = &settings.zone
            && self.drained_zones.contains(&zone.0)
        {
            return Some(OverrideAction::new("drain-zone", &zone.0));
        }
        let drained = &self.drained_endpoints;
        let target =
            drained.get(address).or(drained.get(&settings.address.host_address.to_string()))?;
        Some(OverrideAction::new("drain", target))
    }
}
