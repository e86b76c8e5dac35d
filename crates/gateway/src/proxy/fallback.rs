//! Fallbacks, for a route that is switched off or whose upstream cannot serve a request.

use std::sync::Arc;

use http::{HeaderName, HeaderValue, Response};
use seawall_policy::fallback::FallbackRequest;
use seawall_policy::hash;
use seawall_policy::pressure::DegradationLevel;

use super::route::ProxyRoute;
use super::upstream_stages::fetch_upstream;
use super::{ProxyResult, RequestContext, ResponseBody, cache, defer, forbid_storing, require};
use crate::runtime_config::{Backend, Fallback, RequestOutcome};
use crate::state::overrides::RuntimeOverrides;
use crate::util::clock;
use seawall_policy::refusal::Refusal;

const DEGRADED_HEADER: HeaderName = HeaderName::from_static("seawall-degraded");

/// Refuses the request if an operator override or resource pressure disables the route for
/// `caller`.
pub(super) fn check_switches(
    route: &ProxyRoute,
    overrides: &RuntimeOverrides,
    pressure: &DegradationLevel,
    caller: u64,
) -> Result<(), Refusal> {
    let route_name = route.get_name();
    let includes_caller = |ratio: f64| ratio > 0.0 && hash::is_sampled(caller, route_name, ratio);
    require(
        !overrides.degraded_ratios.get(route_name).is_some_and(|&ratio| includes_caller(ratio)),
        Refusal::SwitchedOff,
    )?;
    require(
        !includes_caller(pressure.get_degraded_ratio(route.get_action().priority)),
        Refusal::UnderPressure,
    )
}

/// The label of the failure in `result`, if it is eligible for a fallback.
pub(super) fn get_fallback_reason(
    context: &RequestContext,
    result: &ProxyResult,
) -> Option<&'static str> {
    match result {
        Ok(response) => {
            context.is_upstream_error(response).then_some(RequestOutcome::UpstreamError.label())
        }
        Err(refusal) => refusal.falls_back().then_some(refusal.label()),
    }
}

/// Tries the route's eligible fallbacks in order, and returns the first result.
pub(super) async fn run_fallbacks(
    context: &mut RequestContext,
    route: &ProxyRoute,
    backend: &Arc<Backend>,
    reason: &'static str,
) -> Option<ProxyResult> {
    let proxy_action = route.get_action();
    context.accepts_encoded_headers = false;
    let is_write = !context.head.method.is_safe();
    for fallback in &proxy_action.fallbacks {
        let request = FallbackRequest {
            is_write,
            may_have_side_effect: context.state.may_have_side_effect(),
            is_replayable: context.request_body.as_ref().is_none_or(|body| body.is_replayable()),
        };
        let fallback_kind = fallback.get_kind();
        if !fallback_kind.is_eligible(request) {
            continue;
        }
        context.now = clock::now();
        let response = match fallback {
            Fallback::Stale(max_stale) => {
                cache::serve_stale_response(context, route, backend, *max_stale).await
            }
            Fallback::Respond(direct_response) => {
                Some(direct_response.to_response().map(Into::into))
            }
            Fallback::Upstream(fallback_backend) => {
                let result = fetch_upstream(context, route, fallback_backend).await;
                // The client must see the result of a write that may have run.
                match result {
                    Err(_) if is_write && context.state.may_have_side_effect() => {
                        return Some(result);
                    }
                    result => result
                        .ok()
                        .filter(|response| is_write || !context.is_upstream_error(response)),
                }
            }
            Fallback::Defer => match defer::spool_write(context, route).await {
                Err(refusal) if !refusal.falls_back() => return Some(Err(refusal)),
                Err(refusal) if std::ptr::eq(fallback, proxy_action.fallbacks.last()?) => {
                    return Some(Err(refusal));
                }
                result => result.ok(),
            },
        };
        if let Some(response) = response {
            return Some(Ok(mark_degraded(context, response, fallback_kind.label(), reason)));
        }
    }
    None
}

pub(super) fn mark_degraded(
    context: &mut RequestContext,
    mut response: Response<ResponseBody>,
    fallback_kind: &str,
    reason: &str,
) -> Response<ResponseBody> {
    forbid_storing(response.headers_mut());
    if let Ok(value) = HeaderValue::try_from(format!("{fallback_kind}; reason={reason}")) {
        response.headers_mut().insert(DEGRADED_HEADER, value);
    }
    context.state.response_headers.retain(|(name, _)| name != http::header::RETRY_AFTER);
    context.state.outcome.set(RequestOutcome::Degraded);
    response
}
