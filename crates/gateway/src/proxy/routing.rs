//! The stages up to the choice of a route: the redirect to HTTPS, and CORS preflights.

use bytes::Bytes;
use http::request::Parts;
use http::{Method, Response, StatusCode, header};
use seawall_policy::refusal::Refusal;

use crate::config::host::split_port;
use crate::runtime_config::{CorsPolicy, RuntimeConfig, build_redirect};
use crate::util::request_head::get_target;
use crate::util::template::RequestValues;

/// Returns the redirect for a request that has arrived over plain HTTP, if the config asks for it.
pub(crate) fn redirect_to_https(
    runtime_config: &RuntimeConfig,
    values: RequestValues<'_>,
) -> Option<Response<Bytes>> {
    let redirect = runtime_config.https_redirect.as_ref()?;
    let (host, _) = split_port(values.get_authority());
    let target = get_target(values.head);
    if values.get_scheme() == "https" || host.is_empty() || !target.starts_with('/') {
        return None;
    }
    // Only 308 preserves the method, and some old clients do not know it.
    let status = match values.head.method {
        Method::GET | Method::HEAD => StatusCode::MOVED_PERMANENTLY,
        _ => StatusCode::PERMANENT_REDIRECT,
    };
    let location = format!("https://{host}{}{target}", redirect.port_suffix).try_into().ok()?;
    Some(build_redirect(status, location))
}

pub(crate) struct RouteMatch<'a> {
    pub index: usize,
    /// Set if the request is a preflight that the gateway responds to.
    pub preflight_policy: Option<&'a CorsPolicy>,
}

/// A preflight belongs to the route of the request that it announces, if that has a CORS policy.
#[inline]
pub(crate) fn match_route<'a>(
    runtime_config: &'a RuntimeConfig,
    head: &Parts,
) -> Result<RouteMatch<'a>, Refusal> {
    if head.method == Method::OPTIONS
        && runtime_config.has_cors
        && head.headers.contains_key(header::ORIGIN)
        && let Some(method) = head.headers.get(header::ACCESS_CONTROL_REQUEST_METHOD)
        && let Ok(method) = Method::from_bytes(method.as_bytes())
        && let Ok(index) = runtime_config.router.match_preflight(head, &method)
        && let Some(policy) = &runtime_config.routes[index].cors
    {
        return Ok(RouteMatch { index, preflight_policy: Some(policy) });
    }
    Ok(RouteMatch { index: runtime_config.router.match_request(head)?, preflight_policy: None })
}

pub(super) fn build_preflight_response(policy: &CorsPolicy, head: &Parts) -> Response<Bytes> {
    let mut response = Response::new(Bytes::new());
    *response.status_mut() = StatusCode::NO_CONTENT;
    policy.add_preflight_headers(&head.headers, response.headers_mut());
    response
}
