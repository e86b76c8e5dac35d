//! The stages that protect one upstream: rate limits, circuit breaker, bulkhead and admission.

use http::Version;
use seawall_policy::admission;
use seawall_store::admission::AcquireError;
use seawall_wire::{DeadlineTimer, Protocol};

use super::breaker_permit::BreakerPermit;
use super::deadline::Deadline;
use super::request_body::ReplayBody;
use super::route::ProxyRoute;
use super::upstream_head::select_protocol;
use super::upstream_request::{AdmissionPermits, UpstreamRequest};
use super::{ProxyResult, RequestContext, backend_selection, rate_limit, request_class, require};
use crate::runtime_config::Backend;
use seawall_policy::refusal::Refusal;

/// Sends the request to `backend`, if its rate limits, circuit breaker and admission control allow.
pub(super) async fn fetch_upstream(
    context: &mut RequestContext,
    route: &ProxyRoute,
    backend: &Backend,
) -> ProxyResult {
    let proxy_action = route.get_action();
    require(!proxy_action.is_dependency_down(backend), Refusal::DependencyDown)?;
    let upstream = &backend.upstream;
    if let Some(request_body) = &context.request_body {
        request_body.check_length_requirement(upstream)?;
    }
    let shard_hash = backend_selection::compute_shard_hash(
        &context.head,
        context.info.client_address,
        upstream,
    )?;
    let rewrite = proxy_action.path_rewrite.as_ref();
    let rewritten_target = rewrite.map(|rewrite| rewrite.apply(&context.head)).transpose()?;
    if context.head.version == Version::HTTP_2
        && context
            .request_body
            .as_ref()
            .is_some_and(|body| !body.is_buffered() && body.is_replayable())
        && select_protocol(context, upstream) == Protocol::Http1
    {
        Box::pin(ReplayBody::detect_trailers(context, route)).await?;
    }
    let deadline = Deadline::new(context, proxy_action, upstream);
    if !upstream.rate_limits.is_empty() {
        let result =
            Box::pin(rate_limit::acquire_tokens(context, &upstream.rate_limits, proxy_action.cost))
                .await;
        result.or(Err(Refusal::UpstreamLimited))?;
    }
    let class = request_class::classify_request(context, route);
    context.state.class = Some(class);
    let breaker_permit = BreakerPermit::try_acquire(context, backend, class)?;

    let mut permits = AdmissionPermits::default();
    let mut now = context.now;
    context.state.queued_at.get_or_insert(now);
    let request = admission::Request {
        priority: context.info.priority.unwrap_or(proxy_action.priority),
        class,
        caller: admission::Caller::new(context.info.client_address, context.get_caller_key_hash()),
    };
    if let Some(bulkhead) = &proxy_action.bulkhead {
        let permit = bulkhead
            .controller
            .acquire(&mut now, request, deadline.expires_at(), DeadlineTimer::new)
            .await
            .inspect_err(|error| record_rejection(context, *error));
        permits.route = Some(permit.or(Err(Refusal::RouteFull))?);
    }
    let permit = upstream
        .state
        .admission
        .acquire(&mut now, request, deadline.expires_at(), DeadlineTimer::new)
        .await
        .inspect_err(|error| record_rejection(context, *error));
    permits.upstream = Some(permit.or(Err(Refusal::Overloaded))?);
    context.state.admitted_at.get_or_insert(now);

    UpstreamRequest {
        context,
        route,
        upstream,
        rewritten_target: rewritten_target.as_deref(),
        shard_hash,
        class,
        permits,
        breaker_permit,
        deadline,
        now,
        attempt_span: None,
    }
    .run()
    .await
}

fn record_rejection(context: &mut RequestContext, error: AcquireError) {
    if let Some(rejection) = error.get_rejection() {
        context.set_retry_after(rejection.retry_after);
        context.state.shed_standing = Some(rejection.standing);
    }
}
