//! Parses and validates an HTTP/1.1 response head.

use std::mem::MaybeUninit;

use bytes::{Buf, BytesMut};
use http::response::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode, header};

use super::framing::{ChunkedState, Framing};
use super::head::{
    FramingHeaders, HeadCopy, INVALID_HEADER, MAX_HEADER_COUNT, SyntaxError, check_head_length,
    check_parse_status, write_header_value,
};
use crate::{EncodedHeaders, HeaderFilter, headers};

/// A response extension: the text after the status code, if it is not the canonical one.
#[derive(Clone)]
pub(super) struct ReasonPhrase(pub(super) Box<str>);

pub(super) struct ResponseHead {
    pub(super) parts: Parts,
    pub(super) framing: Framing,
    pub(super) keep_alive: bool,
    /// Whether the response has no body, but a faulty endpoint may send one. If it arrived after the
    /// connection was reused, it could not be told from the next response.
    pub(super) may_have_stray_body: bool,
}

/// Parses a response head and removes it from the front of `input`. Returns `None` if it is
/// incomplete.
#[inline]
pub(super) fn parse_response_head(
    input: &mut BytesMut,
    is_head_request: bool,
    decoded_headers: Option<&dyn HeaderFilter>,
) -> Result<Option<ResponseHead>, SyntaxError> {
    if input.is_empty() {
        return Ok(None);
    }
    let mut raw_headers = [const { MaybeUninit::uninit() }; MAX_HEADER_COUNT];
    let mut parsed = httparse::Response::new(&mut []);
    let parse_result = httparse::ParserConfig::default()
        // RFC 9112, 5.1: a proxy removes such whitespace from a response.
        .allow_spaces_after_header_name_in_responses(true)
        .parse_response_with_uninit_headers(&mut parsed, input, &mut raw_headers);
    let Some(length) = check_parse_status(parse_result, input.len())? else { return Ok(None) };
    let response_head =
        build_response_head(&parsed, &input[..length], is_head_request, decoded_headers)?;
    input.advance(length);
    Ok(Some(response_head))
}

fn build_response_head(
    parsed: &httparse::Response<'_, '_>,
    raw_head: &[u8],
    is_head_request: bool,
    decoded_headers: Option<&dyn HeaderFilter>,
) -> Result<ResponseHead, SyntaxError> {
    check_head_length(raw_head)?;
    let status = parsed.code.and_then(|code| StatusCode::from_u16(code).ok());
    let status = status.ok_or(SyntaxError::Malformed("status code is below 100"))?;
    let (mut parts, ()) = Response::new(()).into_parts();
    parts.status = status;
    let has_body = !is_head_request && can_have_body(status);
    let mut declared = FramingHeaders::default();
    let decoded_headers = decoded_headers.filter(|_| has_body);
    if let Some(filter) = decoded_headers {
        encode_headers(parsed.headers, filter, &mut parts, &mut declared)?;
    }
    if decoded_headers.is_none() || declared.lists_header_names {
        parts.extensions.clear();
        declared = FramingHeaders::default();
        parts.headers = decode_headers(parsed.headers, raw_head, status, &mut declared)?;
    }
    if let Some(reason) = parsed.reason.filter(|_| parsed.reason != status.canonical_reason()) {
        parts.extensions.insert(ReasonPhrase(reason.into()));
    }

    let is_http10 = parsed.version == Some(0);
    declared.check_framing(is_http10)?;
    let framing = match declared.content_length {
        _ if !has_body => Framing::Length(0),
        Some(length) => Framing::Length(length),
        None if declared.is_chunked => Framing::Chunked(ChunkedState::Size),
        None => Framing::UntilClose,
    };
    let declares_body = declared.is_chunked || declared.content_length > Some(0);
    let declares_forbidden_body = declares_body && status == StatusCode::NO_CONTENT;
    if declares_forbidden_body {
        parts.headers.remove(header::CONTENT_LENGTH);
    }
    let implies_body = can_have_body(status) && declared.content_length.is_none();
    let may_have_stray_body = !has_body && (declares_body || implies_body);
    let keep_alive = declared.is_keep_alive(is_http10)
        && framing != Framing::UntilClose
        && !declares_forbidden_body;
    Ok(ResponseHead { parts, framing, keep_alive, may_have_stray_body })
}

/// Returns the map of the end-to-end headers.
fn decode_headers(
    raw_headers: &[httparse::Header<'_>],
    raw_head: &[u8],
    status: StatusCode,
    declared: &mut FramingHeaders,
) -> Result<HeaderMap, SyntaxError> {
    let is_upgrade = status == StatusCode::SWITCHING_PROTOCOLS;
    let mut map = HeadCopy::new(raw_head).build_headers(raw_headers, |name, value| {
        Ok(declared.record_header(name.as_ref(), value)?
            && (!headers::is_hop_by_hop(name) || is_upgrade && name == header::UPGRADE))
    })?;
    if declared.lists_header_names && !is_upgrade {
        for raw_header in raw_headers {
            if raw_header.name.eq_ignore_ascii_case("connection") {
                headers::remove_connection_headers(&mut map, raw_header.value);
            }
        }
    }
    Ok(map)
}

/// Attaches the end-to-end headers to `parts` as [`EncodedHeaders`], except those that go to its
/// map. It does not remove those that `Connection` lists.
#[inline]
fn encode_headers(
    raw_headers: &[httparse::Header<'_>],
    filter: &dyn HeaderFilter,
    parts: &mut Parts,
    declared: &mut FramingHeaders,
) -> Result<(), SyntaxError> {
    let encoded = EncodedHeaders::attach_empty(&mut parts.extensions);
    for &httparse::Header { name, value } in raw_headers {
        let line_start = encoded.lines.len();
        encoded.lines.extend(name.bytes().map(|byte| byte.to_ascii_lowercase()));
        let name = &encoded.lines[line_start..];
        let is_end_to_end =
            declared.record_header(name, value)? && !headers::is_hop_by_hop_name(name);
        if is_end_to_end && !filter.should_decode(name, value) {
            encoded.has_date |= name == b"date";
            encoded.has_length |= name == b"content-length";
            write_header_value(&mut encoded.lines, value);
            continue;
        }
        if is_end_to_end {
            let name = HeaderName::from_lowercase(name).or(Err(INVALID_HEADER))?;
            parts.headers.append(name, HeaderValue::from_bytes(value).or(Err(INVALID_HEADER))?);
        }
        encoded.lines.truncate(line_start);
    }
    Ok(())
}

pub(super) fn can_have_body(status: StatusCode) -> bool {
    !matches!(status.as_u16(), 100..200 | 204 | 304)
}
