//! The syntax that request heads and response heads have in common.

use std::cell::RefCell;

use bytes::Bytes;
use http::header::{HeaderMap, HeaderName, HeaderValue};

use crate::{Error, MAX_HEAD_BYTES, headers};

pub(super) const MAX_HEADER_COUNT: usize = 256;

/// Enough header maps for the requests of one batch of flushes.
const MAX_RECYCLED_COUNT: usize = 256;
/// A map with a higher capacity is not recycled, which bounds the memory of all.
const MAX_RECYCLED_CAPACITY: usize = 48;

thread_local! {
    static RECYCLED_HEADERS: RefCell<Vec<HeaderMap>> = const { RefCell::new(Vec::new()) };
}

/// Stores an unused header map, so that another message of this thread reuses its allocation.
#[inline]
pub fn recycle_headers(mut headers: HeaderMap) {
    if headers.capacity() == 0 {
        return;
    }
    headers.clear();
    RECYCLED_HEADERS.with_borrow_mut(|maps| {
        if maps.len() < MAX_RECYCLED_COUNT && headers.capacity() <= MAX_RECYCLED_CAPACITY {
            maps.push(headers);
        }
    });
}

/// Returns an empty header map, reusing a recycled one if there is one.
pub fn take_recycled_headers() -> HeaderMap {
    RECYCLED_HEADERS.with_borrow_mut(Vec::pop).unwrap_or_default()
}

/// The reason why a message cannot be parsed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SyntaxError {
    /// It violates the grammar.
    #[error("{0}")]
    Malformed(&'static str),
    /// Its headers do not determine one length of the body.
    #[error("{0}")]
    AmbiguousFraming(&'static str),
    /// Its head or its trailers exceed the size limit or the header count limit.
    #[error("the header section is over the limit of 64 KiB or 256 headers")]
    TooLarge,
}

impl From<SyntaxError> for Error {
    fn from(error: SyntaxError) -> Self {
        match error {
            SyntaxError::Malformed(cause) | SyntaxError::AmbiguousFraming(cause) => {
                Self::MalformedResponse(cause)
            }
            SyntaxError::TooLarge => Self::HeadTooLarge,
        }
    }
}

pub(super) const INVALID_HEADER: SyntaxError =
    SyntaxError::Malformed("invalid header name or value");

/// Converts an httparse result. Returns `None` if the input is partial and `buffered_bytes` is
/// still below the size limit.
pub(super) fn check_parse_status<T>(
    parse_result: httparse::Result<T>,
    buffered_bytes: usize,
) -> Result<Option<T>, SyntaxError> {
    match parse_result {
        Ok(httparse::Status::Complete(parsed)) => Ok(Some(parsed)),
        Ok(httparse::Status::Partial) if buffered_bytes < MAX_HEAD_BYTES => Ok(None),
        Ok(_) | Err(httparse::Error::TooManyHeaders) => Err(SyntaxError::TooLarge),
        Err(httparse::Error::Version | httparse::Error::Status) => {
            Err(SyntaxError::Malformed("missing HTTP/1 status line"))
        }
        Err(_) => Err(INVALID_HEADER),
    }
}

pub(super) fn check_head_length(raw_head: &[u8]) -> Result<(), SyntaxError> {
    if raw_head.len() > MAX_HEAD_BYTES { Err(SyntaxError::TooLarge) } else { Ok(()) }
}

/// One copy of a head, which all of its values share. That frees the read buffer for other messages.
pub(super) struct HeadCopy<'a> {
    source: &'a [u8],
    copy: Bytes,
}

impl<'a> HeadCopy<'a> {
    pub(super) fn new(source: &'a [u8]) -> Self {
        Self { source, copy: Bytes::copy_from_slice(source) }
    }

    /// `part` must be a subslice of the source.
    pub(super) fn slice(&self, part: &[u8]) -> Bytes {
        let start = part.as_ptr().addr() - self.source.as_ptr().addr();
        self.copy.slice(start..start + part.len())
    }

    /// Builds the map of the headers for which `should_keep` holds, with space for one more.
    #[inline]
    pub(super) fn build_headers(
        &self,
        raw_headers: &[httparse::Header<'_>],
        mut should_keep: impl FnMut(&HeaderName, &[u8]) -> Result<bool, SyntaxError>,
    ) -> Result<HeaderMap, SyntaxError> {
        let mut headers = take_recycled_headers();
        headers.reserve(raw_headers.len() + 1);
        for raw_header in raw_headers {
            let name =
                HeaderName::from_bytes(raw_header.name.as_bytes()).or(Err(INVALID_HEADER))?;
            if should_keep(&name, raw_header.value)? {
                let value = HeaderValue::from_maybe_shared(self.slice(raw_header.value));
                headers.append(name, value.or(Err(INVALID_HEADER))?);
            }
        }
        Ok(headers)
    }
}

/// The framing and the connection options that a message's headers declare.
#[derive(Default)]
pub(super) struct FramingHeaders {
    pub(super) content_length: Option<u64>,
    pub(super) is_chunked: bool,
    has_close: bool,
    has_keep_alive: bool,
    /// Whether `Connection` has an option other than those two.
    pub(super) lists_header_names: bool,
}

impl FramingHeaders {
    /// Records one header, whose name is in lower case. Returns `false` if it has no information beyond what was recorded.
    #[inline]
    pub(super) fn record_header(&mut self, name: &[u8], value: &[u8]) -> Result<bool, SyntaxError> {
        // Guards compile to word comparisons, and byte string patterns to one branch per byte.
        match name {
            _ if name == b"content-length" => {
                let length = headers::parse_decimal(value)
                    .filter(|&length| length <= i64::MAX as u64)
                    .ok_or(SyntaxError::AmbiguousFraming("invalid Content-Length"))?;
                match self.content_length.replace(length) {
                    Some(previous) if previous != length => {
                        Err(SyntaxError::AmbiguousFraming("conflicting Content-Length values"))
                    }
                    previous => Ok(previous.is_none()),
                }
            }
            _ if name == b"transfer-encoding" => {
                // A proxy that reframes a body could not forward another coding.
                if self.is_chunked || !value.eq_ignore_ascii_case(b"chunked") {
                    let cause = "Transfer-Encoding is not exactly `chunked`";
                    return Err(SyntaxError::AmbiguousFraming(cause));
                }
                self.is_chunked = true;
                Ok(false)
            }
            _ if name == b"connection" => {
                for option in headers::split_list(value) {
                    let is_close = option.eq_ignore_ascii_case(b"close");
                    let is_keep_alive = option.eq_ignore_ascii_case(b"keep-alive");
                    self.has_close |= is_close;
                    self.has_keep_alive |= is_keep_alive;
                    self.lists_header_names |= !is_close && !is_keep_alive;
                }
                Ok(self.lists_header_names)
            }
            _ => Ok(true),
        }
    }

    /// Fails unless all recipients would agree on the framing (RFC 9112, 6.1).
    pub(super) fn check_framing(&self, is_http10: bool) -> Result<(), SyntaxError> {
        let cause = match self.content_length {
            _ if !self.is_chunked => return Ok(()),
            Some(_) => "both Transfer-Encoding and Content-Length are set",
            None if is_http10 => "chunked encoding in HTTP/1.0",
            None => return Ok(()),
        };
        Err(SyntaxError::AmbiguousFraming(cause))
    }

    pub(super) fn is_keep_alive(&self, is_http10: bool) -> bool {
        !self.has_close && (!is_http10 || self.has_keep_alive)
    }
}

#[inline(always)]
pub(super) fn write_header(output: &mut Vec<u8>, name: &str, value: &[u8]) {
    output.extend_from_slice(name.as_bytes());
    write_header_value(output, value);
}

/// Writes the part of a line that follows the name.
#[inline(always)]
pub(super) fn write_header_value(output: &mut Vec<u8>, value: &[u8]) {
    output.extend_from_slice(b": ");
    output.extend_from_slice(value);
    output.extend_from_slice(b"\r\n");
}

pub(super) fn write_content_length(output: &mut Vec<u8>, length: u64) {
    write_header(output, "content-length", itoa::Buffer::new().format(length).as_bytes());
}
