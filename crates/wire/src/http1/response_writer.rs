//! Writes an HTTP/1 response to a client.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use http::response::Parts;
use http::{HeaderMap, HeaderName, Response, StatusCode, header};
use http_body::Body;
use tokio::io::AsyncWrite;

use super::framing::BodyEncoding;
use super::head::{recycle_headers, write_content_length, write_header};
use super::response_head::{ReasonPhrase, can_have_body};
use crate::{BoxError, BufferedStream, EncodedHeaders, headers};

/// The capacity that is reserved for a head, which is enough for most.
const HEAD_CAPACITY: usize = 512;
/// A body up to this length is included in that reservation.
const MAX_RESERVED_BODY_BYTES: u64 = 16 * 1024;

/// The properties of a request that the form of its response depends on. The default ends the
/// connection.
#[derive(Clone, Copy, Debug, Default)]
pub struct ResponseOptions {
    /// Whether the client speaks HTTP/1.0.
    pub is_http10: bool,
    /// Whether the method is HEAD.
    pub is_head_request: bool,
    /// Whether the connection may be used for another request.
    pub keep_alive: bool,
    /// Whether the request has `TE: trailers`.
    pub accepts_trailers: bool,
}

/// Writes one response. It does not flush the stream.
pub struct ResponseWriter<B> {
    /// `None` after its last frame.
    body: Option<B>,
    encoding: BodyEncoding,
    /// The part of the current frame that the stream has not accepted.
    unwritten_data: Bytes,
    options: ResponseOptions,
}

impl<B: Body<Data = Bytes, Error: Into<BoxError>> + Unpin> ResponseWriter<B> {
    /// Buffers the head in `stream`. The framing headers and `Connection` are generated, and
    /// `Connection: close` in the response ends the connection.
    #[inline]
    pub fn new(
        stream: &BufferedStream,
        response: Response<B>,
        mut options: ResponseOptions,
    ) -> Self {
        let (head, body) = response.into_parts();
        let length = body.size_hint().exact();
        let encoded = head.extensions.get::<EncodedHeaders>();
        let encoding =
            stream.append(|output| write_head(output, &head, encoded, length, &mut options));
        if let Some(capacity) = encoded.map(|encoded| encoded.lines.capacity()) {
            EncodedHeaders::recycle(head.extensions, capacity);
        }
        recycle_headers(head.headers);
        let body = (!encoding.is_complete()).then_some(body);
        Self { body, encoding, unwritten_data: Bytes::new(), options }
    }

    /// Whether the head allows another request on the connection.
    pub fn is_keep_alive(&self) -> bool {
        self.options.keep_alive
    }

    /// Whether the end of the connection marks the end of the body.
    pub fn is_close_delimited(&self) -> bool {
        self.encoding == BodyEncoding::UntilClose
    }

    /// The body, if the head has declared a length for it. The caller may then send all of it on
    /// the stream in place of [`Self::poll_write`].
    pub fn get_sized_body(&mut self) -> Option<&mut B> {
        self.body.as_mut().filter(|_| matches!(self.encoding, BodyEncoding::Length(_)))
    }

    /// Writes the body. After an error, the connection must be closed.
    #[inline]
    pub fn poll_write(
        &mut self,
        stream: &mut BufferedStream,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), BoxError>> {
        loop {
            while !self.unwritten_data.is_empty() {
                let written = ready!(Pin::new(&mut *stream).poll_write(cx, &self.unwritten_data))?;
                self.unwritten_data.advance(written);
                if self.unwritten_data.is_empty() {
                    // An empty slice would keep its allocation.
                    self.unwritten_data = Bytes::new();
                    stream.append(|output| self.encoding.finish_data(output));
                }
            }
            let Some(body) = self.body.as_mut().filter(|_| !self.encoding.is_complete()) else {
                return Poll::Ready(Ok(()));
            };
            let frame = ready!(Pin::new(body).poll_frame(cx)).transpose().map_err(Into::into)?;
            match frame.map(|frame| frame.into_data()) {
                Some(Ok(data)) => {
                    stream.append(|output| self.encoding.begin_data(output, data.len()))?;
                    self.unwritten_data = data;
                }
                end => {
                    let trailers = (end.as_ref())
                        .and_then(|end| end.as_ref().err()?.trailers_ref())
                        .filter(|_| self.options.accepts_trailers);
                    let fields = trailers.into_iter().flatten();
                    let fields = fields.filter(|(name, _)| is_allowed_in_trailers(name));
                    stream.append(|output| self.encoding.finish_body(output, fields))?;
                    self.body = None;
                }
            }
        }
    }
}

/// Sends an interim response at once. It is discarded if the client is not reading.
pub fn send_interim_response(stream: &BufferedStream, status: StatusCode, headers: &HeaderMap) {
    let mut output = Vec::new();
    write_status_line(&mut output, status, None, false);
    for (name, value) in headers {
        write_header(&mut output, name.as_str(), value.as_bytes());
    }
    output.extend_from_slice(b"\r\n");
    stream.try_send(&output);
}

/// Clears `options.keep_alive` if the connection must end after this response.
fn write_head(
    output: &mut Vec<u8>,
    head: &Parts,
    encoded: Option<&EncodedHeaders>,
    body_length: Option<u64>,
    options: &mut ResponseOptions,
) -> BodyEncoding {
    output.reserve(HEAD_CAPACITY + body_length.unwrap_or(0).min(MAX_RESERVED_BODY_BYTES) as usize);
    let has_other_extension = head.extensions.len() > usize::from(encoded.is_some());
    let reason = has_other_extension.then(|| head.extensions.get()).flatten();
    write_status_line(output, head.status, reason, options.is_http10);
    let is_upgrade = head.status == StatusCode::SWITCHING_PROTOCOLS;
    let parse_declared_length =
        || headers::parse_decimal(head.headers.get(header::CONTENT_LENGTH)?.as_bytes());
    let length = match can_have_body(head.status) {
        true if options.is_head_request => parse_declared_length(),
        true => body_length.or_else(parse_declared_length),
        false if head.status == StatusCode::NOT_MODIFIED => parse_declared_length(),
        false => None,
    };
    let mut unwritten_length = length;
    let mut has_date = false;
    if let Some(encoded) = encoded {
        output.extend_from_slice(&encoded.lines);
        has_date = encoded.has_date;
        unwritten_length.take_if(|_| encoded.has_length);
    }
    for (name, value) in &head.headers {
        match *name {
            header::CONTENT_LENGTH => {
                unwritten_length.take().inspect(|&length| write_content_length(output, length));
            }
            header::CONNECTION if !is_upgrade => {
                options.keep_alive &= !headers::split_list(value.as_bytes())
                    .any(|option| option.eq_ignore_ascii_case(b"close"));
            }
            header::TRANSFER_ENCODING => {}
            _ => {
                has_date |= name == header::DATE;
                write_header(output, name.as_str(), value.as_bytes());
            }
        }
    }
    if !has_date {
        write_header(output, "date", headers::get_current_date().as_bytes());
    }

    unwritten_length.inspect(|&length| write_content_length(output, length));
    let encoding = if options.is_head_request || !can_have_body(head.status) {
        BodyEncoding::Length(0)
    } else if let Some(length) = length {
        BodyEncoding::Length(length)
    } else if options.is_http10 {
        options.keep_alive = false;
        BodyEncoding::UntilClose
    } else {
        write_header(output, "transfer-encoding", b"chunked");
        BodyEncoding::Chunked
    };
    match (options.keep_alive, options.is_http10) {
        _ if is_upgrade => options.keep_alive = false,
        (true, true) => write_header(output, "connection", b"keep-alive"),
        (false, false) => write_header(output, "connection", b"close"),
        _ => {}
    }
    output.extend_from_slice(b"\r\n");
    encoding
}

fn write_status_line(
    output: &mut Vec<u8>,
    status: StatusCode,
    reason: Option<&ReasonPhrase>,
    is_http10: bool,
) {
    output.extend_from_slice(if is_http10 { b"HTTP/1.0 " } else { b"HTTP/1.1 " });
    output.extend_from_slice(status.as_str().as_bytes());
    output.push(b' ');
    let reason = reason.map(|reason| &*reason.0).or_else(|| status.canonical_reason());
    output.extend_from_slice(reason.unwrap_or_default().as_bytes());
    output.extend_from_slice(b"\r\n");
}

/// A client may merge trailers into the headers, after it has acted on them (RFC 9110, 6.5.1).
fn is_allowed_in_trailers(name: &HeaderName) -> bool {
    !headers::is_hop_by_hop(name)
        && !matches!(name.as_str(), "content-length" | "content-type" | "content-encoding")
        && !matches!(name.as_str(), "content-range" | "cache-control" | "set-cookie" | "trailer")
}
