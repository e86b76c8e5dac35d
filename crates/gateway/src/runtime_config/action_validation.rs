//! Validation of override actions, for both the config's plans and the admin API.

use crate::config::{ActionKind, Algorithm, IpNetwork, OverrideAction, ResourceName, suggest_name};
use crate::rate_limit::QuotaTier;
use crate::runtime_config::RuntimeConfig;

/// An override action that cannot be applied.
#[derive(Debug, thiserror::Error)]
#[error("{message}; {help}")]
pub(crate) struct InvalidAction {
    pub message: String,
    /// How to correct the action.
    pub help: String,
}

impl InvalidAction {
    fn new(message: impl Into<String>, help: impl Into<String>) -> Self {
        Self { message: message.into(), help: help.into() }
    }
}

/// Checks that the target of `action` exists, and that its parameters suit its type.
pub(crate) fn validate_action(
    action: &OverrideAction,
    runtime_config: &RuntimeConfig,
) -> Result<(), InvalidAction> {
    let OverrideAction { action: kind, target, share, rate, burst } = action;
    let takes_share = matches!(kind, ActionKind::Degrade | ActionKind::Switch | ActionKind::Canary);
    let has_quota = rate.is_some() || burst.is_some();
    if (share.is_some() && !takes_share) || (has_quota && *kind != ActionKind::Limit) {
        let message = format!("`{kind}` does not take this value");
        return Err(InvalidAction::new(message, "give it only a target"));
    }
    match kind {
        ActionKind::Degrade => {
            let names = runtime_config.iter_proxy_routes().map(|(route, _)| &*route.name);
            validate_target(target, "route", names)
        }
        ActionKind::Observe => {
            let names = runtime_config.upstreams.iter().map(|upstream| &*upstream.name);
            validate_target(target, "upstream", names)
        }
        ActionKind::Plan => {
            validate_target(target, "plan", runtime_config.config.plan.keys().map(|name| &*name.0))
        }
        ActionKind::Switch => target.parse::<ResourceName>().map(drop).map_err(|help| {
            InvalidAction::new(format!("`{}` is not a valid name", target.escape_debug()), help)
        }),
        ActionKind::Deny => target.parse::<IpNetwork>().map(drop).map_err(|help| {
            InvalidAction::new(format!("`{}` is not an IP address", target.escape_debug()), help)
        }),
        ActionKind::Canary if share.is_none() => {
            Err(InvalidAction::new("`canary` needs a share", "give one, such as 10%"))
        }
        ActionKind::Canary => {
            let canary_routes = runtime_config
                .iter_proxy_routes()
                .filter(|(_, proxy)| proxy.backends.rollout.is_some());
            validate_target(target, "canary route", canary_routes.map(|(route, _)| &*route.name))
        }
        ActionKind::Limit => validate_limit_action(action, runtime_config),
        ActionKind::Drain => {
            let upstreams = runtime_config.upstreams.iter();
            let addresses: Vec<_> =
                upstreams.flat_map(|upstream| upstream.list_endpoint_addresses()).collect();
            validate_target(target, "endpoint", addresses.iter().map(String::as_str))
        }
        ActionKind::DrainZone => {
            let upstreams = runtime_config.upstreams.iter();
            let zones: Vec<_> = upstreams.flat_map(|upstream| upstream.list_zone_names()).collect();
            validate_target(target, "zone", zones.iter().map(String::as_str))
        }
    }
}

/// Checks that `target` is one of `names`. `noun` says what the names are, in the singular.
fn validate_target<'a>(
    target: &str,
    noun: &str,
    names: impl Iterator<Item = &'a str>,
) -> Result<(), InvalidAction> {
    let names: Vec<_> = names.collect();
    if names.contains(&target) {
        return Ok(());
    }
    let message = format!("there is no {noun} `{}`", target.escape_debug());
    Err(InvalidAction::new(message, suggest_name(target, names.into_iter(), &format!("{noun}s"))))
}

fn validate_limit_action(
    action: &OverrideAction,
    runtime_config: &RuntimeConfig,
) -> Result<(), InvalidAction> {
    let target = &action.target;
    validate_target(target, "limit", runtime_config.rate_limits.iter().map(|limit| &*limit.name))?;
    let limit = runtime_config.rate_limits.iter().find(|limit| limit.name == *target);
    let Some((limit, rate)) = limit.zip(action.rate) else {
        return Err(InvalidAction::new("`limit` needs a rate", "give one, such as 100/s"));
    };
    if action.burst.is_some() && limit.settings.algorithm != Algorithm::TokenBucket {
        return Err(InvalidAction::new("only a token bucket has a burst", "omit the burst"));
    }
    let quota = QuotaTier::new(target, &limit.settings, rate, action.burst).quota;
    for route in &runtime_config.routes {
        let cost = f64::from(route.cost);
        let uses_limit = route.rate_limits.iter().any(|limit| limit.name == *target);
        if uses_limit && quota.capacity(cost) < cost {
            let message = format!(
                "the requests of route `{}` cost {cost}, more than this could ever admit",
                route.name
            );
            return Err(InvalidAction::new(message, "give a larger burst"));
        }
    }
    Ok(())
}

/// Checks that after a drain, every upstream would still have an endpoint for each request.
pub(crate) fn validate_drain(
    action: &OverrideAction,
    runtime_config: &RuntimeConfig,
) -> Result<(), InvalidAction> {
    let is_zone = action.action == ActionKind::DrainZone;
    if !is_zone && action.action != ActionKind::Drain {
        return Ok(());
    }
    let target = &action.target;
    for upstream in &runtime_config.upstreams {
        let valid_targets =
            if is_zone { upstream.list_zone_names() } else { upstream.list_endpoint_addresses() };
        if !valid_targets.contains(target) {
            continue;
        }
        let mut overrides = upstream.state.overrides.lock().clone();
        let drained =
            if is_zone { &mut overrides.drained_zones } else { &mut overrides.drained_endpoints };
        drained.insert(target.clone());
        if upstream.list_undrained_members(&overrides).is_none() {
            let message = format!("upstream `{}` cannot do without `{target}`", upstream.name);
            let help = "a strict shard and the last endpoint cannot be drained; \
                        degrade their routes instead";
            return Err(InvalidAction::new(message, help));
        }
    }
    Ok(())
}
