//! Subrequests: requests that the gateway sends through its own routes.

use std::rc::Rc;

use http::{HeaderMap, HeaderValue, Request, StatusCode, header};
use http_body_util::BodyExt;
use seawall_policy::admission::Priority;

use super::request_body::ReplayBody;
use super::route::ProxyRoute;
use super::{RequestContext, proxy_request};
use crate::downstream::peer::Peer;
use crate::jobs::SubrequestError;
use crate::runtime_config::RequestOutcome;
use crate::state::worker_context::WorkerContext;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SubrequestKind {
    Request,
    /// Fills the cache at low priority.
    Warm,
    /// Like `Warm`, but also replaces a fresh entry.
    Refresh,
}

/// Runs `request`, drains the response body and returns the status. Client policies, such as rate
/// limits and IP filters, are skipped. The stages that protect the upstream apply.
pub(crate) async fn run_subrequest(
    worker_context: Rc<WorkerContext>,
    request: Request<String>,
    kind: SubrequestKind,
) -> Result<StatusCode, SubrequestError> {
    let (mut head, body) = request.into_parts();
    if head.uri.host().is_none() {
        head.headers.entry(header::HOST).or_insert(HeaderValue::from_static("localhost"));
    }
    if !body.is_empty() || !head.method.is_safe() {
        head.headers.insert(header::CONTENT_LENGTH, body.len().into());
    }
    let route_index = worker_context
        .runtime_config
        .router
        .match_request(&head)
        .map_err(SubrequestError::Refused)?;
    let route_name = &worker_context.runtime_config.routes[route_index].name;
    let route = ProxyRoute::new(&worker_context, route_index)
        .ok_or_else(|| SubrequestError::NoUpstream { route_name: route_name.clone() })?;
    if kind != SubrequestKind::Request && route.get_action().cache.is_none() {
        return Err(SubrequestError::NoCache { route_name: route_name.clone() });
    }
    let mut context = RequestContext::new(
        worker_context.clone(),
        Peer::new_loopback(head.uri.scheme_str() == Some("https")),
        head,
    );
    context.route_index = Some(route_index);
    context.request_body = ReplayBody::from_buffered(body.as_bytes(), HeaderMap::new());
    context.inspect_trusted_head();
    context.info.priority = (kind != SubrequestKind::Request).then_some(Priority::Low);
    context.info.force_refresh = kind == SubrequestKind::Refresh;
    let mut response =
        proxy_request(&mut context, &route).await.map_err(SubrequestError::Refused)?;
    while let Some(frame) = response.frame().await {
        frame.map_err(|error| SubrequestError::TruncatedBody(error.into()))?;
    }
    if context.state.outcome.get() == RequestOutcome::Degraded
        && response.status() != StatusCode::ACCEPTED
    {
        return Err(SubrequestError::Degraded);
    }
    Ok(response.status())
}
