//! Parses and validates an HTTP/1 request head.

use std::fmt::Write;
use std::mem::MaybeUninit;

use bytes::{Buf, BytesMut};
use http::request::Parts;
use http::{Method, Request, Uri, Version, header};

use super::ResponseOptions;
use super::framing::{ChunkedState, Framing};
use super::head::{
    FramingHeaders, HeadCopy, MAX_HEADER_COUNT, SyntaxError, check_head_length, check_parse_status,
};
use crate::headers;

/// Clients such as curl send these unescaped, and [`Uri`] rejects them.
const UNESCAPED_CHARACTERS: [char; 4] = ['"', '<', '>', '`'];

const INVALID_REQUEST_LINE: SyntaxError = SyntaxError::Malformed("invalid request line");

/// A request extension: the target as it was received, if the request's [`Uri`] has an escaped form.
#[derive(Clone, Debug)]
pub struct RawTarget(pub Box<str>);

/// A request that is rejected without being processed. Its connection cannot be used again.
#[derive(Debug)]
pub struct InvalidRequest {
    /// The method, target and version. The first two are `-` if they could not be parsed.
    pub head: Parts,
    /// The cause.
    pub error: SyntaxError,
}

impl InvalidRequest {
    fn new(parsed: &httparse::Request<'_, '_>, error: SyntaxError) -> Box<Self> {
        let (mut head, ()) = Request::new(()).into_parts();
        head.method = parsed.method.unwrap_or("-").parse().unwrap_or_default();
        head.uri = parsed.path.and_then(|path| path.parse().ok()).unwrap_or(Uri::from_static("-"));
        head.version = get_version(parsed);
        Box::new(Self { head, error })
    }
}

pub(super) struct ParsedRequestHead {
    pub(super) parts: Parts,
    pub(super) framing: Framing,
    pub(super) expects_continue: bool,
    pub(super) options: ResponseOptions,
}

/// Parses a request head and removes it from the front of `input`. Returns `None` if it is
/// incomplete.
#[inline]
pub(super) fn parse_request_head(
    input: &mut BytesMut,
) -> Result<Option<ParsedRequestHead>, Box<InvalidRequest>> {
    let mut raw_headers = [const { MaybeUninit::uninit() }; MAX_HEADER_COUNT];
    let mut parsed = httparse::Request::new(&mut []);
    let parse_result = parsed.parse_with_uninit_headers(input, &mut raw_headers);
    let to_invalid_request = |error| InvalidRequest::new(&parsed, error);
    let Some(length) = check_parse_status(parse_result, input.len()).map_err(to_invalid_request)?
    else {
        return Ok(None);
    };
    let request_head = build_request_head(&parsed, &input[..length]).map_err(to_invalid_request)?;
    input.advance(length);
    Ok(Some(request_head))
}

#[inline]
fn build_request_head(
    parsed: &httparse::Request<'_, '_>,
    raw_head: &[u8],
) -> Result<ParsedRequestHead, SyntaxError> {
    check_head_length(raw_head)?;
    let head_copy = HeadCopy::new(raw_head);
    let (method, target) = parsed.method.zip(parsed.path).ok_or(INVALID_REQUEST_LINE)?;
    let (mut parts, ()) = Request::new(()).into_parts();
    parts.method = Method::from_bytes(method.as_bytes()).or(Err(INVALID_REQUEST_LINE))?;
    parts.version = get_version(parsed);
    parts.uri = match Uri::from_maybe_shared(head_copy.slice(target.as_bytes())) {
        Ok(uri) => uri,
        Err(_) => {
            let target = target.split('#').next().unwrap_or_default();
            parts.extensions.insert(RawTarget(target.into()));
            escape_target(target).ok_or(INVALID_REQUEST_LINE)?
        }
    };

    let mut declared = FramingHeaders::default();
    let mut expects_continue = false;
    let mut accepts_trailers = false;
    parts.headers = head_copy.build_headers(parsed.headers, |name, value| {
        let lists_token =
            |token: &[u8]| headers::split_list(value).any(|item| item.eq_ignore_ascii_case(token));
        match *name {
            header::EXPECT => expects_continue |= lists_token(b"100-continue"),
            header::TE => accepts_trailers |= lists_token(b"trailers"),
            _ => {}
        }
        declared.record_header(name.as_ref(), value)
    })?;

    let is_http10 = parts.version == Version::HTTP_10;
    declared.check_framing(is_http10)?;
    let framing = match declared.is_chunked {
        true => Framing::Chunked(ChunkedState::Size),
        false => Framing::Length(declared.content_length.unwrap_or(0)),
    };
    let options = ResponseOptions {
        is_http10,
        is_head_request: parts.method == Method::HEAD,
        keep_alive: declared.is_keep_alive(is_http10),
        accepts_trailers,
    };
    Ok(ParsedRequestHead { parts, framing, expects_continue, options })
}

fn get_version(parsed: &httparse::Request<'_, '_>) -> Version {
    if parsed.version == Some(0) { Version::HTTP_10 } else { Version::HTTP_11 }
}

/// Percent-encodes the [`UNESCAPED_CHARACTERS`] of a target in origin form.
#[cold]
fn escape_target(target: &str) -> Option<Uri> {
    let mut escaped = String::new();
    for character in target.chars() {
        if UNESCAPED_CHARACTERS.contains(&character) {
            write!(escaped, "%{:02X}", u32::from(character)).ok()?;
        } else {
            escaped.push(character);
        }
    }
    escaped.parse().ok().filter(|_| target.starts_with('/'))
}
