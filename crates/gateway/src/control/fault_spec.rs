//! A fault as the admin API specifies it, and the resolution of its targets.

use std::time::Duration;

use seawall_api::{FaultAction, InjectFaultRequest};
use seawall_policy::drill::FaultEffect;

use crate::config::{NonZeroDuration, Ratio, ResourceName};
use crate::control::override_manager::AdminError;
use crate::faults::{Fault, FaultTargets};
use crate::runtime_config::RuntimeConfig;

/// Bounds the time for which a fault outlives a drill that has crashed.
const MAX_LEASE: Duration = Duration::from_mins(1);
/// Each target is compared with every endpoint, on the thread that also runs the health checks.
const MAX_TARGETS: usize = 256;

/// A request to inject a fault, with its scalars parsed.
pub(crate) type FaultSpec = InjectFaultRequest<ResourceName, NonZeroDuration, Ratio>;

pub(crate) fn build_request_error(message: impl Into<String>, help: &str) -> AdminError {
    AdminError::InvalidRequest { message: message.into(), help: help.into() }
}

/// Validates `spec`, and resolves its targets to addresses.
pub(crate) fn resolve_fault(
    spec: &FaultSpec,
    runtime_config: &RuntimeConfig,
) -> Result<Fault, AdminError> {
    if !runtime_config.config.drills {
        let help = "add `drills = true` to its config, and reload";
        return Err(build_request_error("this gateway does not allow drills", help));
    }
    if spec.lease_ttl.0 > MAX_LEASE {
        let message = format!("lease={} is over a minute", spec.lease_ttl);
        return Err(build_request_error(message, "request a shorter lease, and renew it"));
    }
    if spec.targets.len() > MAX_TARGETS {
        let message = format!("a fault has over {MAX_TARGETS} targets: {}", spec.targets.len());
        return Err(build_request_error(message, "name their zone or their upstream"));
    }
    let effect = match spec.action {
        FaultAction::Cut => FaultEffect::Refuse,
        FaultAction::Blackhole => FaultEffect::BlackHole,
        FaultAction::Delay(delay) => FaultEffect::Delay(delay.0),
        FaultAction::ErrorStatus(status @ 400..600) => FaultEffect::ErrorStatus(status),
        FaultAction::ErrorStatus(status) => {
            return Err(build_request_error(
                format!("status {status} is not an error"),
                "use 400 to 599",
            ));
        }
    };
    let mut targets = FaultTargets::default();
    for target in &spec.targets {
        let resolved = resolve_target(target, runtime_config)?;
        targets.endpoints.extend(resolved.endpoints);
        targets.nodes.extend(resolved.nodes);
        targets.includes_redis |= resolved.includes_redis;
    }
    let request_ratio = spec.request_ratio.map_or(1.0, |ratio| ratio.0);
    let header_value = spec.drill_header_value.clone().map(|mark| mark.0);
    let is_per_request = request_ratio < 1.0
        || header_value.is_some()
        || matches!(effect, FaultEffect::ErrorStatus(_));
    if is_per_request && (targets.includes_redis || !targets.nodes.is_empty()) {
        let message = "errors, shares and the drill's own requests apply to endpoints alone";
        return Err(build_request_error(
            message,
            "cut, black-hole or delay a node or Redis as a whole",
        ));
    }
    Ok(Fault { effect, targets, request_ratio, drill_header_value: header_value })
}

fn resolve_target(
    target: &str,
    runtime_config: &RuntimeConfig,
) -> Result<FaultTargets, AdminError> {
    let has_redis =
        runtime_config.config.redis.is_some() || runtime_config.config.cache.redis.is_some();
    let nodes = runtime_config.dependencies.iter().flat_map(|dependency| {
        let addresses = dependency.nodes().iter().map(ToString::to_string);
        addresses
            .filter(|address| dependency.name == target || address.eq_ignore_ascii_case(target))
    });
    let targets = FaultTargets {
        endpoints: runtime_config
            .upstreams
            .iter()
            .flat_map(|upstream| upstream.resolve_fault_target(target))
            .collect(),
        nodes: nodes.collect(),
        includes_redis: target == "redis" && has_redis,
    };
    if targets == FaultTargets::default() {
        let help = "name an endpoint's or a node's address, `zone:NAME`, an upstream, \
                   a dependency or `redis`";
        return Err(build_request_error(format!("the config has no {target:?}"), help));
    }
    Ok(targets)
}
