//! Decodes and encodes the framing of an HTTP/1.1 body.

use std::io::Write;

use bytes::{Buf, Bytes, BytesMut};
use http::{HeaderMap, HeaderName, HeaderValue};

use super::head::{
    INVALID_HEADER, MAX_HEADER_COUNT, SyntaxError, check_parse_status, write_header,
};

/// The maximum length of a chunk size line, including chunk extensions.
const MAX_CHUNK_SIZE_LINE_BYTES: usize = 4096;

/// How the remaining body is delimited. Every framing becomes `Length(0)` at the end of the body.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Framing {
    Length(u64),
    Chunked(ChunkedState),
    UntilClose,
}

/// The element that the chunked decoder expects next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ChunkedState {
    Size,
    Data(u64),
    LineEnd,
    Trailers,
}

pub(super) enum DecodedFrame {
    Data(Bytes),
    End(Option<HeaderMap>),
    Incomplete,
}

impl Framing {
    pub(super) fn get_remaining_bytes(self) -> Option<u64> {
        match self {
            Self::Length(remaining) => Some(remaining),
            _ => None,
        }
    }

    /// Decodes the next frame and removes its bytes from the front of `input`.
    pub(super) fn decode_frame(
        &mut self,
        input: &mut BytesMut,
    ) -> Result<DecodedFrame, SyntaxError> {
        loop {
            let state = match self {
                Self::Length(0) => return Ok(DecodedFrame::End(None)),
                _ if input.is_empty() => return Ok(DecodedFrame::Incomplete),
                Self::Length(remaining) => return Ok(take_data(input, remaining)),
                Self::UntilClose => return Ok(DecodedFrame::Data(input.split().freeze())),
                Self::Chunked(state) => state,
            };
            *state = match state {
                ChunkedState::Size => match parse_chunk_size(input)? {
                    None => return Ok(DecodedFrame::Incomplete),
                    Some(0) => ChunkedState::Trailers,
                    Some(size) => ChunkedState::Data(size),
                },
                ChunkedState::Data(0) => ChunkedState::LineEnd,
                ChunkedState::Data(remaining) => return Ok(take_data(input, remaining)),
                ChunkedState::LineEnd if input.len() < 2 => return Ok(DecodedFrame::Incomplete),
                ChunkedState::LineEnd if input.get_u16() == u16::from_be_bytes(*b"\r\n") => {
                    ChunkedState::Size
                }
                ChunkedState::LineEnd => {
                    return Err(SyntaxError::Malformed("chunk data exceeds the chunk size"));
                }
                ChunkedState::Trailers => {
                    let Some(trailers) = parse_trailers(input)? else {
                        return Ok(DecodedFrame::Incomplete);
                    };
                    *self = Self::Length(0);
                    return Ok(DecodedFrame::End(Some(trailers).filter(|map| !map.is_empty())));
                }
            };
        }
    }
}

fn take_data(input: &mut BytesMut, remaining: &mut u64) -> DecodedFrame {
    let byte_count = (*remaining).min(input.len() as u64);
    *remaining -= byte_count;
    DecodedFrame::Data(input.split_to(byte_count as usize).freeze())
}

fn parse_chunk_size(input: &mut BytesMut) -> Result<Option<u64>, SyntaxError> {
    const INVALID_CHUNK_SIZE: SyntaxError = SyntaxError::Malformed("invalid chunk size");
    let Some(line_end) =
        input.iter().take(MAX_CHUNK_SIZE_LINE_BYTES).position(|&byte| byte == b'\n')
    else {
        return if input.len() < MAX_CHUNK_SIZE_LINE_BYTES {
            Ok(None)
        } else {
            Err(INVALID_CHUNK_SIZE)
        };
    };
    // httparse would accept a missing size as zero, and a bare line feed as part of an extension.
    match httparse::parse_chunk_size(&input[..=line_end]) {
        Ok(httparse::Status::Complete((length, size))) if input[0].is_ascii_hexdigit() => {
            input.advance(length);
            Ok(Some(size))
        }
        _ => Err(INVALID_CHUNK_SIZE),
    }
}

fn parse_trailers(input: &mut BytesMut) -> Result<Option<HeaderMap>, SyntaxError> {
    let mut trailers = HeaderMap::new();
    if input.starts_with(b"\r\n") {
        input.advance(2);
        return Ok(Some(trailers));
    }
    let mut raw_headers = vec![httparse::EMPTY_HEADER; MAX_HEADER_COUNT];
    let parse_result = httparse::parse_headers(input, &mut raw_headers);
    let Some((length, raw_headers)) = check_parse_status(parse_result, input.len())? else {
        return Ok(None);
    };
    if !input[..length].ends_with(b"\r\n\r\n") {
        return Err(INVALID_HEADER);
    }
    for raw_header in raw_headers {
        let name = HeaderName::from_bytes(raw_header.name.as_bytes()).or(Err(INVALID_HEADER))?;
        trailers.append(name, HeaderValue::from_bytes(raw_header.value).or(Err(INVALID_HEADER))?);
    }
    input.advance(length);
    Ok(Some(trailers))
}

const LENGTH_MISMATCH: SyntaxError =
    SyntaxError::AmbiguousFraming("the body's length differs from the declared Content-Length");

/// How an outgoing body is delimited. The caller writes each frame's data itself, between
/// [`Self::begin_data`] and [`Self::finish_data`], so that large data need not be copied.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum BodyEncoding {
    /// The number of bytes that remain.
    Length(u64),
    Chunked,
    UntilClose,
}

impl BodyEncoding {
    /// Whether all bytes of the declared length have begun.
    pub(super) fn is_complete(self) -> bool {
        self == Self::Length(0)
    }

    pub(super) fn begin_data(
        &mut self,
        output: &mut Vec<u8>,
        length: usize,
    ) -> Result<(), SyntaxError> {
        match self {
            Self::Length(remaining) => {
                *remaining = remaining.checked_sub(length as u64).ok_or(LENGTH_MISMATCH)?;
            }
            // An empty chunk would end the body.
            Self::Chunked if length > 0 => _ = write!(output, "{length:x}\r\n"),
            Self::Chunked | Self::UntilClose => {}
        }
        Ok(())
    }

    /// Must not be called after empty data.
    pub(super) fn finish_data(self, output: &mut Vec<u8>) {
        if self == Self::Chunked {
            output.extend_from_slice(b"\r\n");
        }
    }

    pub(super) fn finish_body<'a>(
        self,
        output: &mut Vec<u8>,
        trailers: impl Iterator<Item = (&'a HeaderName, &'a HeaderValue)>,
    ) -> Result<(), SyntaxError> {
        match self {
            Self::Length(1..) => return Err(LENGTH_MISMATCH),
            Self::Length(0) | Self::UntilClose => {}
            Self::Chunked => {
                output.extend_from_slice(b"0\r\n");
                for (name, value) in trailers {
                    write_header(output, name.as_str(), value.as_bytes());
                }
                output.extend_from_slice(b"\r\n");
            }
        }
        Ok(())
    }
}
