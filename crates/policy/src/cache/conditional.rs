//! Conditional and range requests, evaluated against a stored response.

use std::ops::Range;

use http::{HeaderMap, HeaderName, StatusCode, header};

use super::{Credentials, iter_list_items, parse_date_header, parse_digits};

/// The response that a request gets from a stored response.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ConditionalResult {
    /// The complete stored response.
    Full,
    /// 304 Not Modified.
    NotModified,
    /// 206 Partial Content, with this byte range of the body.
    Partial(Range<usize>),
    /// 416 Range Not Satisfiable.
    Unsatisfiable,
}

/// Evaluates the preconditions and `Range` of `request` against a stored response with a body of
/// `body_length` bytes (RFC 9110, 13.2.2). `If-Match` and `If-Unmodified-Since` apply only to the
/// origin.
pub fn evaluate_preconditions(
    request: &HeaderMap,
    status: StatusCode,
    stored: &HeaderMap,
    body_length: usize,
) -> ConditionalResult {
    if !status.is_success() {
        ConditionalResult::Full
    } else if is_not_modified(request, stored) {
        ConditionalResult::NotModified
    } else if status == StatusCode::OK && matches_if_range(request, stored) {
        request
            .get(header::RANGE)
            .and_then(|value| parse_range(value.as_bytes(), body_length))
            .unwrap_or(ConditionalResult::Full)
    } else {
        ConditionalResult::Full
    }
}

fn strip_weak_prefix(tag: &[u8]) -> &[u8] {
    tag.strip_prefix(b"W/").unwrap_or(tag)
}

fn get_opaque_tag(response: &HeaderMap) -> Option<&[u8]> {
    response.get(header::ETAG).map(|tag| strip_weak_prefix(tag.as_bytes()))
}

fn is_not_modified(request: &HeaderMap, stored: &HeaderMap) -> bool {
    if request.contains_key(header::IF_NONE_MATCH) {
        let stored_value = get_opaque_tag(stored);
        return iter_list_items(request, &header::IF_NONE_MATCH)
            .any(|tag| tag == b"*" || Some(strip_weak_prefix(tag)) == stored_value);
    }
    parse_date_header(request, &header::IF_MODIFIED_SINCE).is_some_and(|request_value| {
        let stored_value = parse_date_header(stored, &header::LAST_MODIFIED)
            .or_else(|| parse_date_header(stored, &header::DATE));
        stored_value.is_some_and(|stored_value| stored_value <= request_value)
    })
}

/// Ranges of two versions must never be combined, so only a strong validator matches.
fn matches_if_range(request: &HeaderMap, stored: &HeaderMap) -> bool {
    let Some(request_value) = request.get(header::IF_RANGE) else { return true };
    if request_value.as_bytes().starts_with(b"\"") {
        return stored.get(header::ETAG) == Some(request_value);
    }
    let last_modified = parse_date_header(stored, &header::LAST_MODIFIED);
    last_modified.is_some()
        && last_modified == parse_date_header(request, &header::IF_RANGE)
        && last_modified < parse_date_header(stored, &header::DATE)
}

/// Parses a single byte range. `None` for multiple or invalid ranges, which get the full response.
fn parse_range(value: &[u8], body_length: usize) -> Option<ConditionalResult> {
    let (_, spec) =
        value.split_at_checked(6).filter(|(unit, _)| unit.eq_ignore_ascii_case(b"bytes="))?;
    let mut bounds = spec.trim_ascii().splitn(2, |&byte| byte == b'-');
    let parse_position =
        |digits| parse_digits(digits).map(|value| usize::try_from(value).unwrap_or(usize::MAX));
    let range = match (bounds.next()?, bounds.next()?) {
        (b"", _) if body_length == 0 => return None,
        (b"", suffix) => body_length.saturating_sub(parse_position(suffix)?)..body_length,
        (first, b"") => parse_position(first)?..body_length,
        (first, last) => {
            let first = parse_position(first)?;
            let last = parse_position(last)?;
            (first <= last).then_some(first..last.saturating_add(1).min(body_length))?
        }
    };
    Some(if range.is_empty() {
        ConditionalResult::Unsatisfiable
    } else {
        ConditionalResult::Partial(range)
    })
}

/// Whether a 304 refers to the stored response and not to another version (RFC 9111, 4.3.4).
pub fn validates_stored_response(stored: &HeaderMap, not_modified: &HeaderMap) -> bool {
    let tags = get_opaque_tag(stored).zip(get_opaque_tag(not_modified));
    tags.is_none_or(|(stored_tag, new_tag)| stored_tag == new_tag)
}

/// Whether `status` shows that the stored resource no longer exists. With `credentials` it does
/// not, because an origin may hide a resource from one caller with the same status.
pub fn invalidates_stored_response(status: StatusCode, credentials: Credentials) -> bool {
    matches!(status.as_u16(), 404 | 410) && credentials == Credentials::None
}

/// The headers of a stored response after a 304 for it (RFC 9111, 3.2). Headers that describe the
/// stored body are preserved, and the previous `Age` and `Date` are removed.
pub fn merge_not_modified_headers(stored: &HeaderMap, not_modified: &HeaderMap) -> HeaderMap {
    let describes_body = |name: &HeaderName| {
        matches!(*name, header::CONTENT_LENGTH | header::CONTENT_ENCODING | header::CONTENT_RANGE)
    };
    let retained = stored.iter().filter(|(name, _)| {
        describes_body(name)
            || !not_modified.contains_key(*name) && !matches!(**name, header::AGE | header::DATE)
    });
    let updated = not_modified.iter().filter(|(name, _)| !describes_body(name));
    retained.chain(updated).map(|(name, value)| (name.clone(), value.clone())).collect()
}
