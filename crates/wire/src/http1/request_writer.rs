//! Writes an HTTP/1.1 request, for as long as the endpoint accepts it.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes};
use http::{HeaderMap, StatusCode, header};
use tokio::io::AsyncWrite;
use tokio::time::Instant;

use super::Http1Connection;
use super::framing::BodyEncoding;
use super::head::{SyntaxError, write_content_length, write_header};
use crate::{DeadlineTimer, Error, Pool, RequestBody, RequestHead};

/// Body data below this size is copied, so that it shares one write with the head and with adjacent
/// frames.
const MAX_COALESCE_BYTES: usize = 16 * 1024;

const HEAD_CAPACITY: usize = 1024;

/// How long a body waits for `100 Continue`, which an endpoint may never send.
const CONTINUE_TIMEOUT: Duration = Duration::from_millis(250);

/// How long the request body may continue after the complete response has arrived.
const REMAINING_BODY_TIMEOUT: Duration = Duration::from_secs(300);

pub(super) struct RequestWriter {
    pub(super) connection: Http1Connection,
    /// The encoded body frames that have not been passed to the stream.
    output: Vec<u8>,
    /// The number of bytes of `output` that have been written.
    written_bytes: usize,
    /// The stream's `completed_sends` before this request.
    initial_send_count: u64,
    has_response: bool,
    state: WriterState,
    body: Option<Box<BodyEncoder>>,
}

#[derive(Clone, Copy, PartialEq)]
enum WriterState {
    Sending,
    Done,
    /// Part of the request was never sent, so the connection cannot be reused.
    Stopped,
}

struct BodyEncoder {
    /// `None` after its last frame.
    source: Option<RequestBody>,
    encoding: BodyEncoding,
    /// Data that is too large to copy. It is written after `output`.
    large_data: Bytes,
    /// Whether the framing after the current data has yet to be written.
    is_in_data: bool,
    continue_timer: Option<DeadlineTimer>,
}

impl RequestWriter {
    pub(super) fn new(
        connection: Http1Connection,
        head: &RequestHead<'_>,
        authority: &str,
        source: Option<RequestBody>,
    ) -> Self {
        let body = source.map(|source| {
            let expects_continue = head.headers.contains_key(header::EXPECT);
            Box::new(BodyEncoder {
                encoding: (source.size_hint().exact())
                    .map_or(BodyEncoding::Chunked, BodyEncoding::Length),
                source: Some(source),
                large_data: Bytes::new(),
                is_in_data: false,
                continue_timer: expects_continue
                    .then(|| DeadlineTimer::new(Instant::now() + CONTINUE_TIMEOUT)),
            })
        });
        connection.stream.append(|output| write_head(output, head, authority, body.as_deref()));
        let initial_send_count = connection.stream.progress().completed_sends;
        Self {
            connection,
            output: Vec::new(),
            written_bytes: 0,
            initial_send_count,
            has_response: false,
            state: WriterState::Sending,
            body,
        }
    }

    pub(super) fn has_written(&self) -> bool {
        self.connection.stream.progress().completed_sends > self.initial_send_count
    }

    pub(super) fn is_done(&self) -> bool {
        self.state == WriterState::Done
    }

    /// Starts sending a body that was waiting for `100 Continue`.
    pub(super) fn on_continue(&mut self) {
        if let Some(body) = &mut self.body {
            body.continue_timer = None;
        }
    }

    /// Handles the final response. If `status` is not 2xx, the remaining body is not sent (RFC
    /// 9112, 9.5).
    pub(super) fn on_response(&mut self, status: StatusCode) {
        self.on_continue();
        self.has_response = true;
        if self.state == WriterState::Sending && !status.is_success() {
            self.stop_sending();
        }
    }

    fn stop_sending(&mut self) {
        self.state = WriterState::Stopped;
        self.body = None;
    }

    /// Writes as much as possible without blocking, and registers the task for a wake-up.
    ///
    /// A failed write is not an error: the endpoint may have responded before it closed, and the
    /// next read reports the outcome.
    pub(super) fn write_available(&mut self, cx: &mut Context<'_>) -> Result<(), Error> {
        while self.state == WriterState::Sending {
            let fill_status = match &mut self.body {
                Some(body) => body.fill_output(&mut self.output, cx)?,
                None => FillStatus::End,
            };
            match (self.poll_drain(cx, fill_status), fill_status) {
                (Poll::Ready(Err(_)), _) => self.stop_sending(),
                (Poll::Ready(Ok(())), FillStatus::End) => self.state = WriterState::Done,
                (Poll::Ready(Ok(())), FillStatus::Full) => {}
                _ => break,
            }
        }
        Ok(())
    }

    fn poll_drain(
        &mut self,
        cx: &mut Context<'_>,
        fill_status: FillStatus,
    ) -> Poll<io::Result<()>> {
        let mut stream = Pin::new(&mut self.connection.stream);
        let output = &mut self.output;
        loop {
            let buffered = &output[self.written_bytes..];
            let large_data =
                self.body.as_mut().map(|body| &mut body.large_data).filter(|data| !data.is_empty());
            let byte_count = ready!(match &large_data {
                None if buffered.is_empty() => break,
                None => stream.as_mut().poll_write(cx, buffered),
                Some(large_data) => {
                    let slices = [IoSlice::new(buffered), IoSlice::new(large_data)];
                    stream.as_mut().poll_write_vectored(cx, &slices)
                }
            })?;
            self.written_bytes += byte_count.min(buffered.len());
            if let Some(large_data) = large_data {
                large_data.advance(byte_count.saturating_sub(buffered.len()));
            }
        }
        match fill_status {
            FillStatus::End => *output = Vec::new(),
            _ => output.clear(),
        }
        self.written_bytes = 0;
        match fill_status {
            // The response wakes the task, so the flush does not have to.
            FillStatus::End if !self.has_response => stream.poll_flush_deferred(cx),
            _ => stream.poll_flush(cx),
        }
    }

    /// Ends the exchange after the complete response. The connection is returned to `pool` if the
    /// complete request was sent.
    pub(super) fn finish(mut self, pool: Option<&Rc<Pool>>) {
        match (self.state, pool) {
            (WriterState::Done, Some(pool)) => pool.release_connection(self.connection),
            // An endpoint that sent an early 2xx still expects the remaining body.
            (WriterState::Sending, _) => {
                let remaining_write = poll_fn(move |cx| match self.write_available(cx) {
                    Ok(()) if self.state == WriterState::Sending => Poll::Pending,
                    _ => Poll::Ready(()),
                });
                tokio::task::spawn_local(tokio::time::timeout(
                    REMAINING_BODY_TIMEOUT,
                    remaining_write,
                ));
            }
            _ => {}
        }
    }
}

#[derive(Clone, Copy)]
enum FillStatus {
    /// The buffered data must be written before more frames are encoded.
    Full,
    Pending,
    End,
}

impl BodyEncoder {
    /// Encodes all frames that are ready into `output`.
    fn fill_output(
        &mut self,
        output: &mut Vec<u8>,
        cx: &mut Context<'_>,
    ) -> Result<FillStatus, Error> {
        if self.continue_timer.as_mut().is_some_and(|timer| timer.poll_expired(cx).is_pending()) {
            return Ok(FillStatus::Pending);
        }
        while self.large_data.is_empty() && output.len() < MAX_COALESCE_BYTES {
            if std::mem::take(&mut self.is_in_data) {
                self.encoding.finish_data(output);
            }
            let Some(source) = &mut self.source else { break };
            let Poll::Ready(frame) = source.as_mut().poll_frame(cx) else {
                return Ok(FillStatus::Pending);
            };
            let frame = frame.transpose().map_err(Error::RequestBody)?;
            let result = match frame.map(|frame| frame.into_data()) {
                Some(Ok(data)) => self.encode_data(output, data),
                Some(Err(frame)) => self.encode_end(output, frame.trailers_ref()),
                None => self.encode_end(output, None),
            };
            result.map_err(|error| Error::RequestBody(error.into()))?;
        }
        Ok(if self.source.is_some() { FillStatus::Full } else { FillStatus::End })
    }

    fn encode_data(&mut self, output: &mut Vec<u8>, data: Bytes) -> Result<(), SyntaxError> {
        self.encoding.begin_data(output, data.len())?;
        self.source.take_if(|_| self.encoding.is_complete());
        self.is_in_data = !data.is_empty();
        if data.len() < MAX_COALESCE_BYTES {
            output.extend_from_slice(&data);
        } else {
            self.large_data = data;
        }
        Ok(())
    }

    fn encode_end(
        &mut self,
        output: &mut Vec<u8>,
        trailers: Option<&HeaderMap>,
    ) -> Result<(), SyntaxError> {
        self.source = None;
        self.encoding.finish_body(output, trailers.into_iter().flatten())
    }
}

fn write_head(
    output: &mut Vec<u8>,
    head: &RequestHead<'_>,
    authority: &str,
    body: Option<&BodyEncoder>,
) {
    output.reserve(HEAD_CAPACITY);
    output.extend_from_slice(head.method.as_str().as_bytes());
    output.push(b' ');
    output.extend_from_slice(head.path.as_bytes());
    if let Some(query) = head.query {
        output.push(b'?');
        output.extend_from_slice(query.as_bytes());
    }
    output.extend_from_slice(b" HTTP/1.1\r\n");
    write_header(output, "host", head.host.unwrap_or(authority).as_bytes());
    let has_content_length = write_headers(output, head.headers);
    for (name, value) in head.extra_headers {
        write_header(output, name, value);
    }
    match body.map(|body| body.encoding) {
        Some(BodyEncoding::Length(length)) => write_content_length(output, length),
        Some(_) => write_header(output, "transfer-encoding", b"chunked"),
        // Some servers respond 411 to these methods without `Content-Length` (RFC 9110, 8.6).
        None if has_content_length || matches!(head.method.as_str(), "POST" | "PUT" | "PATCH") => {
            write_header(output, "content-length", b"0");
        }
        None => {}
    }
    output.extend_from_slice(b"\r\n");
}

/// Writes `headers`, except `Host` and the framing headers, which the exchange generates. Returns
/// whether they contained `Content-Length`.
fn write_headers(output: &mut Vec<u8>, headers: &HeaderMap) -> bool {
    let mut has_content_length = false;
    for (name, value) in headers {
        match *name {
            header::CONTENT_LENGTH => has_content_length = true,
            header::HOST | header::TRANSFER_ENCODING => {}
            // RFC 9112, 7.4.
            header::TE => {
                write_header(output, "te", value.as_bytes());
                write_header(output, "connection", b"te");
            }
            _ => write_header(output, name.as_str(), value.as_bytes()),
        }
    }
    has_content_length
}
