//! The stage that asks an authentication service about a request.

use arrayvec::ArrayVec;
use bytes::Bytes;
use http::{HeaderMap, HeaderName, Method, Response, header};
use seawall_policy::Outcome;
use seawall_policy::balance::PickContext;
use seawall_policy::refusal::Refusal;
use seawall_wire::{DeadlineTimer, Error, RequestHead};

use super::header_sanitizer::{is_alias_of_any, remove_headers_where};
use super::{RequestContext, ResponseBody};
use crate::runtime_config::{ForwardAuth, RequestOutcome};
use crate::upstream::Endpoint;
use crate::util::clock;
use crate::util::request_head::{get_target, is_forwarding_header, starts_with_cgi_prefix};

/// Enough for a login page.
const MAX_RESPONSE_BYTES: usize = 256 * 1024;
/// The second attempt covers an endpoint that is down, or that has just closed an idle connection.
const MAX_ATTEMPT_COUNT: usize = 2;

pub(super) enum AuthDecision {
    Allow,
    /// The service's response, such as a redirect to its login page.
    Deny(Response<ResponseBody>),
}

/// Fails closed: without a 2xx response, the request goes no further.
pub(super) async fn check_request(
    context: &mut RequestContext,
    auth: &ForwardAuth,
) -> Result<AuthDecision, Refusal> {
    let result = tokio::select! {
        biased;
        result = fetch_decision(context, auth) => result,
        () = DeadlineTimer::new(clock::to_instant(context.now + auth.timeout)) => {
            Err(anyhow::anyhow!("no response within timeout={:?}", auth.timeout))
        }
    };
    context.now = clock::now();
    let response = result.map_err(|error| {
        auth.upstream.log_warning(format_args!("{error:#}"));
        Refusal::AuthUnavailable
    })?;
    if !response.status().is_success() {
        context.state.outcome.set(RequestOutcome::Refused(Refusal::AuthDenied));
        return Ok(AuthDecision::Deny(response.map(Into::into)));
    }
    remove_headers_where(&mut context.head.headers, |name| {
        is_alias_of_any(name, &auth.copied_headers)
    });
    for (name, value) in response.headers() {
        if auth.copied_headers.contains(name) {
            context.head.headers.append(name, value.clone());
            context.info.may_have_credentials = true;
        } else if name == header::SET_COOKIE {
            // The service has renewed the session.
            context.add_response_header(header::SET_COOKIE, value.clone());
            context.state.has_session_cookie = true;
            context.accepts_encoded_headers = false;
        }
    }
    seawall_wire::recycle_headers(response.into_parts().0.headers);
    Ok(AuthDecision::Allow)
}

/// Whether a client's header is about its body or its cache, or could pose as one that is added.
fn is_withheld(name: &HeaderName) -> bool {
    let text = name.as_str();
    matches!(
        text,
        "content-length" | "expect" | "range" | "te" | "upgrade" | "connection" | "trailer"
    ) || text.starts_with("if-")
        || starts_with_cgi_prefix(text, "x-original-")
        || is_forwarding_header(text) && text != "x-forwarded-for"
}

async fn fetch_decision(
    context: &RequestContext,
    auth: &ForwardAuth,
) -> anyhow::Result<Response<Bytes>> {
    let request = &context.head;
    let mut headers = None;
    if request.headers.keys().any(is_withheld) {
        remove_headers_where(headers.insert(request.headers.clone()), is_withheld);
    }
    if auth.url.authorization.is_some() {
        let headers: &mut HeaderMap = headers.get_or_insert_with(|| request.headers.clone());
        headers.extend(auth.url.authorization.clone().map(|value| (header::AUTHORIZATION, value)));
    }
    let values = context.get_values();
    let scheme = values.get_scheme();
    let authority = values.get_authority();
    let target = get_target(request);
    let url = [scheme, "://", authority, target].concat();
    let mut added = ArrayVec::<_, 8>::from_iter([
        ("x-forwarded-method", request.method.as_str().as_bytes()),
        ("x-forwarded-proto", scheme.as_bytes()),
        ("x-forwarded-host", authority.as_bytes()),
        ("x-forwarded-uri", target.as_bytes()),
        ("x-original-method", request.method.as_str().as_bytes()),
        ("x-original-url", url.as_bytes()),
        ("x-original-uri", target.as_bytes()),
    ]);
    if !context.info.present_headers.has_forwarded_for() {
        added.push(("x-forwarded-for", context.peer.address_text.as_bytes()));
    }
    let head = RequestHead {
        query: auth.url.target.query(),
        headers: headers.as_ref().unwrap_or(&request.headers),
        extra_headers: &added,
        ..RequestHead::new(&Method::GET, auth.url.target.path())
    };
    let mut tried_endpoints = Vec::new();
    let (head, body) = loop {
        match send_attempt(context, auth, &head, &mut tried_endpoints).await {
            Ok(response) => break response.into_parts(),
            Err(_) if tried_endpoints.len() < MAX_ATTEMPT_COUNT => {}
            Err(error) => return Err(error),
        }
    };
    anyhow::ensure!(!head.status.is_server_error(), "the response has status {}", head.status);
    let body = match body.try_into_bytes() {
        Ok(bytes) => bytes,
        Err(body) => Box::pin(body.read_to_bytes(MAX_RESPONSE_BYTES)).await?,
    };
    Ok(Response::from_parts(head, body))
}

/// After a failure, `tried_endpoints` has one more element. It is `None` if none was available.
async fn send_attempt(
    context: &RequestContext,
    auth: &ForwardAuth,
    head: &RequestHead<'_>,
    tried_endpoints: &mut Vec<Option<Endpoint>>,
) -> anyhow::Result<Response<seawall_wire::IncomingBody>> {
    let excluded: Vec<_> = tried_endpoints.iter().flatten().cloned().collect();
    let pick_endpoint = |tried_endpoints| {
        let pick_context = PickContext { tried_endpoints, ..PickContext::default() };
        context.pick_endpoint(context.now, &auth.upstream, pick_context)
    };
    let Some(mut in_flight) = pick_endpoint(&excluded).or_else(|| pick_endpoint(&[])) else {
        tried_endpoints.push(None);
        anyhow::bail!("its name has no address");
    };
    let pool = context.select_pool(&auth.upstream, in_flight.endpoint(), None);
    let result = pool.send(head, None, clock::to_instant(context.now)).await;
    let outcome = match &result {
        Ok(response) if !response.status().is_server_error() => Outcome::Success,
        Err(Error::StaleConnection) => Outcome::Ignored,
        _ => Outcome::Failure,
    };
    in_flight.finish(clock::now(), outcome, matches!(result, Err(Error::Connect(_))));
    if result.is_err() {
        pool.close_idle();
        tried_endpoints.push(Some(in_flight.endpoint().clone()));
    }
    Ok(result?)
}
