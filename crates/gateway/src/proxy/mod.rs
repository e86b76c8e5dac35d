//! The request path: the stages between a downstream request and its response.

pub(crate) mod access_log;
mod attempt_span;
pub(crate) mod backend_selection;
pub(crate) mod body_copy;
mod body_monitor;
mod breaker_permit;
pub(crate) mod cache;
pub(crate) mod caller;
mod compression;
mod conditional;
mod connection_selection;
mod context;
mod deadline;
mod dedupe;
mod defer;
mod downstream_body;
mod downstream_request;
mod error_page;
mod fallback;
mod forward_auth;
pub(crate) mod header_sanitizer;
mod jwt;
mod location;
mod rate_limit;
mod read_ahead;
mod refusal;
mod request_body;
mod request_class;
mod request_stats;
mod response_body;
mod response_headers;
mod response_permits;
mod route;
pub(crate) mod routing;
pub(crate) mod static_files;
mod streaming_body;
pub(crate) mod subrequest;
mod trailers;
mod upstream_body;
mod upstream_head;
mod upstream_request;
mod upstream_stages;
mod waiting_room;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Request, Response, header};
use seawall_wire::{IncomingBody, RawTarget};

use cache::CacheLookup;
pub(crate) use context::RequestContext;
pub(crate) use defer::deliver_deferred_writes;
pub(crate) use downstream_body::DownstreamBody;
use downstream_request::DownstreamRequest;
use forward_auth::AuthDecision;
pub(crate) use refusal::RefusalExt;
use request_body::ReplayBody;
pub(crate) use response_body::ResponseBody;
use route::ProxyRoute;
use seawall_policy::http_semantics::round_up_seconds;
use seawall_policy::refusal::Refusal;
use upstream_stages::fetch_upstream;
use waiting_room::RoomDecision;

use crate::downstream::connection_state::ActiveRequestGuard;
use crate::downstream::interim::InterimSender;
use crate::runtime_config::{RouteAction, RuntimeConfig, build_redirect};
use crate::util::future::pin_in_place;

type ProxyResult = Result<Response<ResponseBody>, Refusal>;

/// Handles one request. A client disconnect drops the future, which releases all of its permits.
pub(crate) async fn handle_request(
    request: Request<IncomingBody>,
    request_guard: ActiveRequestGuard,
    interim_sender: InterimSender,
) -> Response<DownstreamBody> {
    let connection = request_guard.get_connection().clone();
    let mut downstream = DownstreamRequest::new(request, &connection, interim_sender);
    let worker_context = downstream.context.worker_context.clone();
    let result = run_stages(&mut downstream.context, &worker_context.runtime_config).await;
    downstream.finish(result, request_guard)
}

/// Counts and logs a request that is too invalid to process, and returns its response.
pub(crate) fn reject_request(
    head: http::request::Parts,
    refusal: Refusal,
    request_guard: ActiveRequestGuard,
) -> Response<DownstreamBody> {
    let connection = request_guard.get_connection().clone();
    let request = Request::from_parts(head, IncomingBody::default());
    DownstreamRequest::new(request, &connection, InterimSender::Disabled)
        .finish(Err(refusal), request_guard)
}

/// Runs every stage in order. Rarely used stages are boxed, so that they do not enlarge the future
/// of a request that skips them.
async fn run_stages(context: &mut RequestContext, runtime_config: &RuntimeConfig) -> ProxyResult {
    context.info.sanitize_head(&mut context.head, &context.peer, runtime_config)?;
    // The certificate authority is not in an allow list.
    if let Some(key_authorization) =
        runtime_config.acme.find_http_challenge(context.head.uri.path())
    {
        return Ok(Response::new(Bytes::from(key_authorization).into()));
    }
    let address = context.info.client_address;
    require(
        runtime_config.ip_filter.allows_address(address)
            && !context.worker_context.overrides.denied_addresses.contains(address),
        Refusal::Denied,
    )?;
    if let Some(redirect) = routing::redirect_to_https(runtime_config, context.get_values()) {
        return Ok(redirect.map(Into::into));
    }
    if context.head.uri.path().starts_with(defer::STATUS_PATH) {
        return Box::pin(defer::serve_status(context)).await;
    }

    let route_match = routing::match_route(runtime_config, &context.head)?;
    let route_index = route_match.index;
    let route = &runtime_config.routes[route_index];
    context.route_index = Some(route_index);
    context.accepts_encoded_headers &= route.cors.is_none() && !route.compresses_responses;
    context.update_caller();
    require(route.ip_filter.allows_address(address), Refusal::Denied)?;
    if let Some(policy) = route_match.preflight_policy {
        return Ok(routing::build_preflight_response(policy, &context.head).map(Into::into));
    }
    if let Some((max_bytes, body)) = route.max_body_bytes.zip(context.request_body.as_ref()) {
        body.limit_length(max_bytes)?;
    }
    if let Some(verifier) = &runtime_config.jwt_verifier {
        jwt::verify_token(context, verifier, route.requires_jwt).await?;
        context.update_caller();
    }

    if !route.rate_limits.is_empty() {
        rate_limit::acquire_tokens(context, &route.rate_limits, route.cost).await?;
    }
    if let Some(auth) = &route.forward_auth {
        if let AuthDecision::Deny(response) =
            pin_in_place(|| forward_auth::check_request(context, auth)).await?
        {
            return Ok(response);
        }
        context.update_caller();
        rate_limit::acquire_tokens(context, &auth.rate_limits, route.cost).await?;
    }
    if let Some(room) = &route.waiting_room {
        match Box::pin(waiting_room::check_admission(context, room)).await {
            RoomDecision::Admit => {}
            RoomDecision::Wait(response) => return Ok(response),
            RoomDecision::Reject(refusal) => return Err(refusal),
        }
    }

    let proxy_route = match &route.action {
        RouteAction::Respond(direct_response) => {
            return Ok(direct_response.to_response().map(Into::into));
        }
        RouteAction::Redirect(redirect) => {
            let location = redirect.build_location(context.get_values())?;
            return Ok(build_redirect(redirect.status, location).map(Into::into));
        }
        RouteAction::StaticFiles(settings) => return static_files::serve_file(context, settings),
        RouteAction::Proxy(_) if !upstream_head::decrement_max_forwards(&mut context.head) => {
            return Ok(Response::new(Bytes::new().into()));
        }
        RouteAction::Proxy(_) => {
            ProxyRoute::new(&context.worker_context, route_index).ok_or(Refusal::NoRoute)?
        }
    };
    let proxy_action = proxy_route.get_action();
    if let Some(settings) = &proxy_action.dedupe
        && dedupe::is_keyed_write(context, settings)
    {
        return Box::pin(dedupe::run_once(context, &proxy_route, settings)).await;
    }
    if context.request_body.is_some() && proxy_action.buffers_bodies && !context.info.is_grpc {
        pin_in_place(|| ReplayBody::buffer_to_end(context, &proxy_route)).await?;
    }
    proxy_request(context, &proxy_route).await
}

/// Runs the stages from backend selection onward. A write with an idempotency key runs them in a
/// separate task.
async fn proxy_request(context: &mut RequestContext, route: &ProxyRoute) -> ProxyResult {
    let proxy_action = route.get_action();
    let (backend, mut canary_sample) =
        backend_selection::select_backend(context, &proxy_action.backends)?;
    let switch_result = fallback::check_switches(
        route,
        &context.worker_context.overrides,
        &context.worker_context.pressure,
        context.caller_hash,
    );
    if defer::must_queue_behind_pending(context, proxy_action) {
        if let Some(canary_sample) = &mut canary_sample {
            canary_sample.ignore();
        }
        let accepted_response = Box::pin(defer::spool_write(context, route)).await?;
        return Ok(fallback::mark_degraded(
            context,
            accepted_response,
            "deferred",
            "earlier_writes",
        ));
    }
    // The key of a raw target is that of its escaped form, to which an upstream may respond
    // differently.
    let cached_route =
        route.to_cached().filter(|_| context.head.extensions.get::<RawTarget>().is_none());
    let must_invalidate =
        !context.head.method.is_safe() && context.worker_context.runtime_config.has_cache;
    context.accepts_encoded_headers &= !must_invalidate;
    let mut result = match (switch_result, &cached_route) {
        (Err(refusal), _) => Err(refusal),
        (Ok(()), None) => fetch_upstream(context, route, backend).await,
        (Ok(()), Some(cached_route)) => match cache::lookup_l1(context, cached_route, backend) {
            CacheLookup::Hit(response) => {
                if let Some(canary_sample) = &mut canary_sample {
                    canary_sample.ignore();
                }
                return Ok(response);
            }
            CacheLookup::Miss(miss) => {
                context.accepts_encoded_headers = false;
                Box::pin(cache::handle_miss(context, cached_route, backend, miss)).await
            }
        },
    };
    if let Some(mut canary_sample) = canary_sample {
        canary_sample.finish(context, &result);
    }
    if !proxy_action.fallbacks.is_empty()
        && let Some(reason) = fallback::get_fallback_reason(context, &result)
        && let Some(degraded) =
            Box::pin(fallback::run_fallbacks(context, route, backend, reason)).await
    {
        result = degraded;
    }
    if !context.head.method.is_safe() {
        backend_selection::record_write_time(context, &proxy_action.backends);
    }
    if must_invalidate {
        Box::pin(cache::invalidate_after_write(context, result.as_ref().ok())).await;
    }
    result
}

fn require(condition: bool, refusal: Refusal) -> Result<(), Refusal> {
    if condition { Ok(()) } else { Err(refusal) }
}

/// Prevents downstream caches from storing a substitute response in place of the upstream's.
fn forbid_storing(headers: &mut HeaderMap) {
    for name in ["cdn-cache-control", "surrogate-control", "expires", "etag", "last-modified"] {
        headers.remove(name);
    }
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
}
