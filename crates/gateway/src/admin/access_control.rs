//! Access control for the admin port.
//!
//! A page on another site can make a browser send requests here (CSRF), and can point its own DNS
//! name at this host to read the responses (DNS rebinding). So `Host` must be a name that no third
//! party can register, and cross-origin requests are rejected. `/api` also needs a bearer token.

use std::net::IpAddr;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use http::{HeaderMap, StatusCode, header};

use super::{AdminContext, ApiTokens, api};
use crate::config::HostPattern;
use crate::config::host::normalize_host;

/// Suffixes under which no public DNS name can be registered.
const PRIVATE_DOMAINS: [&str; 4] = [".localhost", ".local", ".internal", ".svc"];

pub(super) async fn authorize_request(
    State(admin): AdminContext,
    request: Request,
    next: Next,
) -> Response {
    let headers = request.headers();
    let host = get_header_text(headers, header::HOST);
    if host.is_some_and(|host| {
        !is_allowed_host(host, &admin.shared.get_runtime_config().config.admin_hosts)
    }) {
        let message = "the admin port does not allow this Host header; add it to `admin_hosts`\n";
        return (StatusCode::FORBIDDEN, message).into_response();
    }
    let origin_authority = get_header_text(headers, header::ORIGIN)
        .map(|origin| origin.split_once("://").map_or("", |(_, authority)| authority));
    if origin_authority.is_some() && origin_authority != host {
        let message = "the admin port rejects cross-origin requests: Origin differs from Host\n";
        return (StatusCode::FORBIDDEN, message).into_response();
    }
    let path = request.uri().path();
    if path.starts_with("/api") && !has_token(headers, &admin.tokens.admin) {
        if !has_token(headers, &admin.tokens.read) {
            let message = "send `Authorization: Bearer` with the token in the state directory's admin-token\n";
            return (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Bearer")], message)
                .into_response();
        }
        if !api::READ_TOKEN_PATHS.contains(&path) {
            let message = "this operation requires the token in admin-token\n";
            return (StatusCode::FORBIDDEN, message).into_response();
        }
    }
    next.run(request).await
}

/// A value that is not visible ASCII becomes `"."`, which is neither an allowed host nor a token.
fn get_header_text(headers: &HeaderMap, name: header::HeaderName) -> Option<&str> {
    headers.get(name).map(|value| value.to_str().unwrap_or("."))
}

fn is_allowed_host(authority: &str, allowed_hosts: &[HostPattern]) -> bool {
    let host = normalize_host(authority);
    let is_allowed = |name: &str| {
        PRIVATE_DOMAINS.contains(&name)
            || allowed_hosts.iter().any(|pattern| pattern.as_lookup_key() == name)
    };
    // This tests `authority`, not `host`: a single label with a trailing dot is a public top-level
    // domain.
    !authority.contains('.')
        || host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
        || HostPattern::list_lookup_keys(&host).any(is_allowed)
}

pub(super) fn has_any_token(headers: &HeaderMap, tokens: &ApiTokens) -> bool {
    has_token(headers, &tokens.admin) || has_token(headers, &tokens.read)
}

fn has_token(headers: &HeaderMap, expected_token: &str) -> bool {
    let credentials =
        get_header_text(headers, header::AUTHORIZATION).and_then(|value| value.split_once(' '));
    credentials.is_some_and(|(scheme, token)| {
        scheme.eq_ignore_ascii_case("bearer") && constant_time_eq(token, expected_token)
    })
}

/// Compares in constant time, so that timing does not reveal the first differing byte.
pub(super) fn constant_time_eq(left: &str, right: &str) -> bool {
    aws_lc_rs::constant_time::verify_slices_are_equal(left.as_bytes(), right.as_bytes()).is_ok()
}
