//! Maps a `Location` or a `Refresh` that names the upstream's own address to the public URL.

use http::{HeaderValue, Response, header};

use super::RequestContext;
use crate::config::{HostRewrite, path};
use crate::runtime_config::{PathRewrite, ProxyAction};
use crate::upstream::Endpoint;

#[inline]
pub(super) fn rewrite_redirects<B>(
    response: &mut Response<B>,
    context: &RequestContext,
    action: &ProxyAction,
    endpoint: &Endpoint,
) {
    if response.headers().is_empty() || !action.rewrites_location {
        return;
    }
    let map_url = |url: &str| map_to_public_url(url, context, action, endpoint);
    if matches!(response.status().as_u16(), 201 | 300..400)
        && let Some(location) = response.headers_mut().get_mut(header::LOCATION)
    {
        rewrite_value(location, map_url);
    }
    if let Some(refresh) = response.headers_mut().get_mut(header::REFRESH) {
        rewrite_value(refresh, |text| {
            let [prefix, url, suffix] = split_refresh(text)?;
            Some([prefix, &map_url(url)?, suffix].concat())
        });
    }
}

/// Leaves `value` unchanged if `rewrite` returns `None`.
fn rewrite_value(value: &mut HeaderValue, rewrite: impl Fn(&str) -> Option<String>) {
    let text = str::from_utf8(value.as_bytes()).ok().and_then(rewrite);
    if let Some(rewritten) = text.and_then(|text| text.try_into().ok()) {
        *value = rewritten;
    }
}

/// Splits a value such as `5; url='http://a/b'` into its URL and the text on both sides. The HTML
/// standard makes `url=` and the quotes optional.
fn split_refresh(text: &str) -> Option<[&str; 3]> {
    let after_delay =
        text.trim_start_matches(|letter: char| letter.is_ascii_digit() || letter == '.');
    let mut rest = after_delay.trim_start_matches([';', ',', ' ', '\t']);
    if rest.get(..3)?.eq_ignore_ascii_case("url") {
        rest = rest[3..].trim_start().strip_prefix('=')?.trim_start();
    }
    let mut url = rest;
    if let Some(quote @ ('"' | '\'')) = rest.chars().next() {
        rest = &rest[1..];
        url = rest.split(quote).next()?;
    }
    Some([&text[..text.len() - rest.len()], url, &rest[url.len()..]])
}

/// Returns `None` unless `url` has the address of `endpoint`, or the host that was sent to it.
fn map_to_public_url(
    url: &str,
    context: &RequestContext,
    action: &ProxyAction,
    endpoint: &Endpoint,
) -> Option<String> {
    let target = endpoint.target();
    let scheme = if target.tls.is_some() { "https" } else { "http" };
    let sent_host = match &action.host_rewrite {
        HostRewrite::Fixed(authority) => Some(authority.as_str()),
        _ => None,
    };
    let mut internal_authorities = sent_host.into_iter().chain([target.authority.as_str()]);
    let rest = internal_authorities.find_map(|authority| strip_origin(url, scheme, authority))?;
    let values = context.get_values();
    if values.get_authority().is_empty() {
        return None;
    }
    let public_path = restore_prefix(rest, context.head.uri.path(), action);
    Some(format!("{}://{}{public_path}", values.get_scheme(), values.get_authority()))
}

/// Returns what follows the origin, if `url` has that origin.
fn strip_origin<'a>(url: &'a str, scheme: &str, authority: &str) -> Option<&'a str> {
    let (url_scheme, rest) = url.split_once("://")?;
    let (url_authority, rest) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    let default_port = if scheme == "https" { ":443" } else { ":80" };
    let [actual, expected] =
        [url_authority, authority].map(|text| text.trim_end_matches(default_port));
    (url_scheme.eq_ignore_ascii_case(scheme) && actual.eq_ignore_ascii_case(expected))
        .then_some(rest)
}

/// Returns what follows `prefix`, if `path` begins with its whole segments.
fn strip_segments<'a>(path: &'a str, prefix: &str) -> Option<&'a str> {
    path.strip_prefix(prefix).filter(|rest| rest.is_empty() || rest.starts_with(['/', '?', '#']))
}

/// Undoes `strip_prefix`, or the `rewrite` of a prefix.
fn restore_prefix(upstream_path: &str, request_path: &str, action: &ProxyAction) -> String {
    let (public_prefix, _) = path::split_after_segments(request_path, action.prefix_segment_count);
    let rest = match &action.path_rewrite {
        Some(PathRewrite::Prefix { replacement, .. }) => strip_segments(upstream_path, replacement),
        // An upstream that reads `X-Forwarded-Prefix` has already added it.
        None if action.strip_prefix && strip_segments(upstream_path, public_prefix).is_none() => {
            Some(upstream_path)
        }
        _ => None,
    };
    rest.map_or(upstream_path.into(), |rest| [public_prefix, rest].concat())
}
