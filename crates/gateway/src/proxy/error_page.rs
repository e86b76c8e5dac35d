//! The HTML pages that a browser gets in place of a JSON problem body.

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, Response, StatusCode, header};
use seawall_policy::refusal::Refusal;
use seawall_wire::headers::{iter_list_items, parse_decimal};

use super::{RefusalExt, RequestContext, ResponseBody};

/// A reload comes no sooner, so that the page can be read, and a crowd does not multiply the load.
const MIN_RELOAD_SECONDS: u64 = 3;
/// A visitor does not wait for longer.
const MAX_RELOAD_SECONDS: u64 = 300;
/// The range of the delay when the response has no `Retry-After`.
const DEFAULT_RELOAD_SECONDS: std::ops::RangeInclusive<u64> = 5..=15;

pub(super) const HTML_CONTENT_TYPE: HeaderValue =
    HeaderValue::from_static("text/html; charset=utf-8");

/// Whether the first media type that a request accepts is HTML, as in a browser's navigation. Some
/// API clients list HTML after JSON.
pub(super) fn prefers_html(request: &HeaderMap) -> bool {
    let mut media_types = iter_list_items(request, header::ACCEPT);
    media_types.next().is_some_and(|media_type| media_type.starts_with(b"text/html"))
}

pub(super) fn build_error_page(
    refusal: Refusal,
    context: &RequestContext,
) -> Response<ResponseBody> {
    let mut response = refusal.into_response(false);
    let status = response.status();
    let reload_seconds = choose_reload_seconds(status, context);
    let headers = response.headers_mut();
    headers.insert(header::CONTENT_TYPE, HTML_CONTENT_TYPE);
    let page = match context.worker_context.runtime_config.error_pages.find_page(status) {
        Some(page) => {
            headers.extend(reload_seconds.map(|seconds| (header::REFRESH, seconds.into())));
            page.clone()
        }
        None => Bytes::from(render_error_page(refusal, reload_seconds, context)),
    };
    *response.body_mut() = page.into();
    response
}

/// Only a GET is repeated, and only if a later attempt can succeed.
fn choose_reload_seconds(status: StatusCode, context: &RequestContext) -> Option<u64> {
    if context.head.method != Method::GET || !matches!(status.as_u16(), 429 | 502..=504) {
        return None;
    }
    let mut added_headers = context.state.response_headers.iter();
    let retry_after = added_headers.find(|(name, _)| name == header::RETRY_AFTER);
    let seconds = retry_after.and_then(|(_, value)| parse_decimal(value.as_bytes()));
    let seconds = seconds
        .unwrap_or_else(|| context.worker_context.rng.borrow_mut().u64(DEFAULT_RELOAD_SECONDS));
    Some(seconds.max(MIN_RELOAD_SECONDS)).filter(|&seconds| seconds <= MAX_RELOAD_SECONDS)
}

fn describe_refusal(refusal: Refusal) -> (&'static str, &'static str) {
    match (refusal, refusal.status().as_u16()) {
        (
            Refusal::Overloaded
            | Refusal::RouteFull
            | Refusal::UnderPressure
            | Refusal::UpstreamLimited
            | Refusal::RoomFull,
            _,
        ) => (
            "We are very busy right now",
            "More people are visiting than this site can serve at once.",
        ),
        (_, 401 | 403) => ("You do not have access", "This page is not available to you."),
        (_, 404) => ("Page not found", "There is nothing at this address."),
        (_, 413) => ("This upload is too large", "Go back, and choose a smaller file."),
        (_, 429) => (
            "Too many requests",
            "You have sent more requests than this site allows in a short time.",
        ),
        (_, 504) => ("This is taking too long", "The site did not respond in time."),
        (_, 500..) => ("This page is temporarily unavailable", "The problem is on our side."),
        _ => ("This request cannot be processed", refusal.detail()),
    }
}

fn render_error_page(
    refusal: Refusal,
    reload_seconds: Option<u64>,
    context: &RequestContext,
) -> String {
    let (title, explanation) = describe_refusal(refusal);
    let status = refusal.status().as_u16();
    let may_have_run = context.state.may_have_side_effect() || refusal == Refusal::OutcomeUnknown;
    let next_step = match reload_seconds {
        Some(seconds) => format!("This page will try again by itself in {seconds} seconds."),
        None if !matches!(status, 429 | 500..) => String::new(),
        None if context.head.method.is_safe() => "Please try again later.".into(),
        None if may_have_run => {
            "What you sent may have been processed. Check before you send it again.".into()
        }
        None => "What you sent was not processed. You can safely send it again in a moment.".into(),
    };
    let head_markup =
        reload_seconds.map(|seconds| format!(r#"<meta http-equiv="refresh" content="{seconds}">"#));
    // A client may choose its request id.
    let request_id: String = (context.info.request_id.as_bytes().iter())
        .map(|&byte| if byte.is_ascii_alphanumeric() { char::from(byte) } else { '-' })
        .collect();
    let label = refusal.label();
    let body = format!(
        "<p>{explanation}</p>\n<p>{next_step}</p>\n<small>Error {status}, {label}<br>Request {request_id}</small>"
    );
    render_page(title, &head_markup.unwrap_or_default(), &body)
}

/// The layout of all built-in pages. No argument is escaped.
pub(super) fn render_page(title: &str, head_markup: &str, body_markup: &str) -> String {
    format!(
        r#"<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<link rel="icon" href="data:,">
{head_markup}
<title>{title}</title>
<style>
body {{ font: 1.1rem/1.5 system-ui, sans-serif; max-width: 34rem; margin: 18vh auto 0; padding: 0 1.5rem }}
h1 {{ font-size: 1.75rem; line-height: 1.2 }}
small {{ display: block; margin-top: 2.5rem; opacity: .7; overflow-wrap: anywhere }}
</style>
<h1>{title}</h1>
{body_markup}
"#
    )
}
