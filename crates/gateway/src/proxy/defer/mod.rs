//! Deferred writes: requests that are spooled to disk until their upstream recovers.

mod delivery;

use std::net::IpAddr;

use bytes::Bytes;
use http::{HeaderValue, Request, Response, StatusCode, header};
use seawall_store::spool::{self, EnqueueRequest, SpoolRecord};
use serde::{Deserialize, Serialize};
use serde_json::json;

pub(crate) use delivery::deliver_deferred_writes;

use super::ProxyResult;
use super::RequestContext;
use super::ResponseBody;
use super::backend_selection;
use super::dedupe;
use super::request_body::ReplayBody;
use super::require;
use super::route::ProxyRoute;
use crate::cache::stored_response;
use crate::downstream::peer::Peer;
use crate::runtime_config::{DeferLimits, ProxyAction};
use crate::state::worker_context::WorkerContext;
use crate::util::log;
use crate::util::request_key::VerifiedClaims;
use seawall_policy::refusal::Refusal;

pub(super) const STATUS_PATH: &str = "/.well-known/seawall/deferred/";

/// Carries the verified claims through the spool, since the token may expire there. It is
/// hop-by-hop, so no client's value reaches the spool.
const CLAIMS_HEADER: http::HeaderName = header::PROXY_AUTHORIZATION;

/// The spool's encoding of a request. A release that changes the layout adds a variant.
///
/// A request with trailers is followed by a list of them, which has the layout of `fields`.
#[derive(Serialize, Deserialize)]
enum SpooledRequest<'a> {
    V1 {
        method: &'a str,
        uri: &'a str,
        fields: Vec<(&'a str, &'a [u8])>,
        peer: IpAddr,
        is_tls: bool,
        client: IpAddr,
        id: &'a [u8],
        body: &'a [u8],
    },
}

/// There is one queue per upstream, so that the order of writes is preserved across routes.
fn get_queue_name<'a>(context: &RequestContext, proxy_action: &'a ProxyAction) -> &'a str {
    let backends = &proxy_action.backends;
    let backend = backend_selection::select_backend_by_request(
        &context.head,
        context.info.client_address,
        backends,
        context.now,
    );
    backend.or(backends.primary.as_ref()).map_or("", |backend| &backend.upstream.name)
}

/// Whether this write would overtake a spooled write of the same caller.
pub(super) fn must_queue_behind_pending(
    context: &RequestContext,
    proxy_action: &ProxyAction,
) -> bool {
    let spool = &context.worker_context.stores.spool;
    proxy_action.has_defer_fallback()
        && !context.head.method.is_safe()
        && !spool.is_idle()
        && spool.has_pending(
            get_queue_name(context, proxy_action),
            &crate::proxy::caller::identify_caller(context).to_bytes(),
        )
}

/// Spools the write, and responds with 202 once it is committed to disk.
pub(super) async fn spool_write(context: &mut RequestContext, route: &ProxyRoute) -> ProxyResult {
    let worker_context = context.worker_context.clone();
    let proxy_action = route.get_action();
    let DeferLimits { max_body_bytes, max_spool_bytes } = proxy_action.defer_limits;
    // A gRPC stream or a protocol upgrade cannot be completed asynchronously.
    require(
        !context.info.is_grpc && !context.head.headers.contains_key(header::UPGRADE),
        Refusal::NotDeferred,
    )?;
    let body = ReplayBody::read_to_end(context, route, max_body_bytes).await?;
    let mut headers = context.head.headers.clone();
    headers.entry(dedupe::IDEMPOTENCY_KEY).or_insert_with(|| dedupe::generate_key(&worker_context));
    if let Some(VerifiedClaims(claims)) = context.head.extensions.get() {
        headers.extend(
            HeaderValue::try_from(claims.to_string()).ok().map(|json| (CLAIMS_HEADER, json)),
        );
    }

    let method = context.head.method.as_str();
    let uri = &context.head.uri.to_string();
    let spooled = SpooledRequest::V1 {
        method,
        uri,
        fields: stored_response::to_header_pairs(&headers),
        peer: context.peer.address,
        is_tls: context.peer.is_tls,
        client: context.info.client_address,
        id: context.info.request_id.as_bytes(),
        body: &body.data,
    };
    let mut request = postcard::to_vec(&spooled).expect("serializing to a Vec cannot fail");
    if !body.trailers.is_empty() {
        let trailers = stored_response::to_header_pairs(&body.trailers);
        request.extend(postcard::to_vec(&trailers).expect("serializing to a Vec cannot fail"));
    }
    let target =
        log::line_formatter::redact_secrets(crate::util::request_head::get_target(&context.head));
    let write = EnqueueRequest {
        queue: get_queue_name(context, proxy_action),
        caller_key: &crate::proxy::caller::identify_caller(context).to_bytes(),
        caller_hash: context.caller_hash,
        route: route.get_name(),
        summary: format!("{method} {}", &target[..target.len().min(200)]),
        request,
    };
    match worker_context.stores.spool.enqueue(context.now, write, max_spool_bytes).await {
        Ok(record) => {
            context.state.mark_spooled();
            let mut response = build_status_response(&record, StatusCode::ACCEPTED);
            if let Ok(location) = HeaderValue::try_from(format_status_url(&record)) {
                response.headers_mut().insert(header::LOCATION, location);
            }
            Ok(response)
        }
        Err(error) => {
            worker_context
                .stores
                .warning_throttle
                .warn(format_args!("a write could not be deferred: {error}"));
            Err(match error {
                spool::SpoolError::Full => Refusal::SpoolFull,
                spool::SpoolError::CommitTimeout(_) => {
                    // It is delivered if the commit completes, so no other fallback may run it.
                    context.state.mark_spooled();
                    Refusal::Timeout
                }
                spool::SpoolError::Busy | spool::SpoolError::Disk(_) => Refusal::NotDeferred,
            })
        }
    }
}

fn format_status_url(record: &SpoolRecord) -> String {
    format!("{STATUS_PATH}{}-{:032x}", record.sequence_number, record.secret)
}

fn build_status_response(record: &SpoolRecord, status: StatusCode) -> Response<ResponseBody> {
    let status_url = format_status_url(record);
    let body =
        json!({ "state": record.state, "status": record.last_status, "status_url": status_url });
    let mut response = Response::new(Bytes::from(format!("{body}\n")).into());
    *response.status_mut() = status;
    response
        .headers_mut()
        .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    super::forbid_storing(response.headers_mut());
    response
}

/// Responds to a request for the status URL of a deferred write.
pub(super) async fn serve_status(context: &mut RequestContext) -> ProxyResult {
    let status_id = context.head.uri.path()[STATUS_PATH.len()..].split_once('-');
    let status_id = status_id.and_then(|(number, secret)| {
        number.parse().ok().zip(u128::from_str_radix(secret, 16).ok())
    });
    // The secret must not reach the access log.
    context.head.uri = http::Uri::from_static(STATUS_PATH);
    let (number, secret) = status_id.ok_or(Refusal::UnknownId)?;
    let record = context
        .worker_context
        .stores
        .spool
        .find_record(number, secret)
        .await
        .or(Err(Refusal::StoreUnavailable))?;
    Ok(build_status_response(&record.ok_or(Refusal::UnknownId)?, StatusCode::OK))
}

/// Rebuilds the context of a spooled request.
fn decode_request(
    worker_context: std::rc::Rc<WorkerContext>,
    bytes: &[u8],
) -> Option<RequestContext> {
    let (
        SpooledRequest::V1 { method, uri, fields: header_pairs, peer, is_tls, client, id, body },
        remainder,
    ) = postcard::take_from_bytes(bytes).ok()?;
    let trailers: Vec<_> =
        if remainder.is_empty() { Vec::new() } else { postcard::from_bytes(remainder).ok()? };
    let (mut head, ()) = Request::builder().method(method).uri(uri).body(()).ok()?.into_parts();
    head.headers = stored_response::parse_header_pairs(&header_pairs)?;
    if let Some(json) = head.headers.remove(CLAIMS_HEADER) {
        let claims = serde_json::from_slice(json.as_bytes()).ok()?;
        head.extensions.insert(VerifiedClaims(std::sync::Arc::new(claims)));
    }
    let mut context = RequestContext::new(worker_context, Peer::new(peer, is_tls), head);
    context.inspect_trusted_head();
    context.info.client_address = client;
    context.info.request_id = HeaderValue::from_bytes(id).ok()?;
    context.request_body =
        ReplayBody::from_buffered(body, stored_response::parse_header_pairs(&trailers)?);
    Some(context)
}
