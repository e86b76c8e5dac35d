//! The HTTP/1.1 exchange with an endpoint. It runs in the caller's task.

use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http::{HeaderMap, Method, Response, StatusCode, header};
use http_body::Frame;

use super::Http1Connection;
use super::framing::{DecodedFrame, Framing};
use super::request_writer::RequestWriter;
use super::response_head::{ResponseHead, parse_response_head};
use crate::incoming_body::BodyKind;
use crate::metered_buffer::{MeteredBuffer, ReserveRead};
use crate::read_buffer::ReadBuffer;
use crate::{
    Error, HeaderFilter, IncomingBody, InterimSink, MAX_INTERIM_RESPONSES, Pool, RequestBody,
    RequestHead, Upgraded,
};

/// Writes a request while it waits for the response head, which may arrive at any time.
pub(crate) struct Exchange<'a> {
    /// `None` after the response has been returned.
    writer: Option<RequestWriter>,
    read_buffer: ReadBuffer,
    pool: &'a Rc<Pool>,
    is_head_request: bool,
    request_headers: &'a HeaderMap,
    decoded_headers: Option<&'a dyn HeaderFilter>,
    interim_response_count: u8,
    interim_sink: Option<&'a dyn InterimSink>,
}

impl<'a> Exchange<'a> {
    #[inline]
    pub(crate) fn new(
        connection: Http1Connection,
        head: &RequestHead<'a>,
        authority: &str,
        body: Option<RequestBody>,
        pool: &'a Rc<Pool>,
    ) -> Self {
        Self {
            writer: Some(RequestWriter::new(connection, head, authority, body)),
            read_buffer: ReadBuffer::new(),
            pool,
            is_head_request: head.method == Method::HEAD,
            request_headers: head.headers,
            decoded_headers: head.decoded_response_headers,
            interim_response_count: 0,
            interim_sink: head.on_interim_response,
        }
    }

    fn poll_final_response(&mut self, cx: &mut Context<'_>) -> Poll<Result<ResponseHead, Error>> {
        let writer = self.writer.as_mut().expect("polled after completion");
        loop {
            writer.write_available(cx)?;
            if let Some(response) = parse_response_head(
                &mut self.read_buffer.bytes,
                self.is_head_request,
                self.decoded_headers,
            )? {
                let status = response.parts.status;
                if !status.is_informational() || status == StatusCode::SWITCHING_PROTOCOLS {
                    return Poll::Ready(Ok(response));
                }
                if status == StatusCode::CONTINUE {
                    writer.on_continue();
                } else if let Some(sink) = self.interim_sink {
                    sink.send_interim(status, &response.parts.headers);
                }
                self.interim_response_count += 1;
                if self.interim_response_count > MAX_INTERIM_RESPONSES {
                    return Poll::Ready(Err(Error::MalformedResponse(
                        "more than 32 interim responses",
                    )));
                }
                continue;
            }
            let read_result = ready!(self.read_buffer.poll_fill(&mut writer.connection.stream, cx));
            if matches!(read_result, Ok(1..)) {
                continue;
            }
            let received_nothing =
                self.read_buffer.bytes.is_empty() && self.interim_response_count == 0;
            return Poll::Ready(Err(match read_result {
                _ if !writer.has_written() => Error::Unsent,
                _ if received_nothing && writer.connection.idle_since.is_some() => {
                    Error::StaleConnection
                }
                Ok(_) => Error::unexpected_eof(),
                Err(error) => Error::ConnectionLost(error.into()),
            }));
        }
    }

    fn build_body(&mut self, response: &ResponseHead) -> Result<BodyKind, Error> {
        let mut writer = self.writer.take().expect("polled after completion");
        if response.parts.status == StatusCode::SWITCHING_PROTOCOLS {
            if !self.request_headers.contains_key(header::UPGRADE) || !writer.is_done() {
                return Err(Error::MalformedResponse("101 without a completed upgrade request"));
            }
            let stream = writer.connection.stream;
            let read_ahead = self.read_buffer.bytes.split().freeze();
            return Ok(BodyKind::Upgraded(Box::new(Upgraded { stream, read_ahead })));
        }
        writer.on_response(response.parts.status);
        match response.framing {
            Framing::Length(length) if length <= self.read_buffer.bytes.len() as u64 => {
                let body = self.read_buffer.bytes.split_to(length as usize).freeze();
                let is_unsafe = response.may_have_stray_body && self.pool.is_shared();
                if is_unsafe && writer.is_done() {
                    self.pool.prepare_close(&writer.connection);
                }
                let is_reusable =
                    response.keep_alive && !is_unsafe && self.read_buffer.bytes.is_empty();
                writer.finish(is_reusable.then_some(self.pool));
                self.read_buffer.recycle_if_empty();
                Ok(BodyKind::Buffered(body))
            }
            framing => Ok(BodyKind::Http1Response(Box::new(BodyReader {
                writer: Some(writer),
                read_buffer: MeteredBuffer::new(std::mem::replace(
                    &mut self.read_buffer,
                    ReadBuffer::new(),
                )),
                framing,
                pool: response.keep_alive.then(|| self.pool.clone()),
            }))),
        }
    }
}

impl Future for Exchange<'_> {
    type Output = Result<Response<IncomingBody>, Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let response = ready!(self.poll_final_response(cx))?;
        let body_kind = self.build_body(&response)?;
        Poll::Ready(Ok(Response::from_parts(response.parts, IncomingBody(body_kind))))
    }
}

/// Reads the response body after the head. The request body may still be in progress.
pub(crate) struct BodyReader {
    /// `None` after the end of the body.
    writer: Option<RequestWriter>,
    read_buffer: MeteredBuffer,
    framing: Framing,
    /// The pool to which the connection is returned, or `None` if it cannot be reused.
    pool: Option<Rc<Pool>>,
}

impl BodyReader {
    pub(crate) fn remaining_bytes(&self) -> Option<u64> {
        self.framing.get_remaining_bytes()
    }

    pub(crate) fn poll_frame(
        &mut self,
        cx: &mut Context<'_>,
        reserve: ReserveRead<'_>,
    ) -> Poll<Result<Option<Frame<Bytes>>, Error>> {
        let Some(writer) = &mut self.writer else { return Poll::Ready(Ok(None)) };
        writer.write_available(cx)?;
        let frame = loop {
            match self.framing.decode_frame(self.read_buffer.get_bytes())? {
                DecodedFrame::Data(data) => {
                    break Some(Frame::data(self.read_buffer.attach_reservation(data)));
                }
                DecodedFrame::End(trailers) => break trailers.map(Frame::trailers),
                DecodedFrame::Incomplete => {}
            }
            let stream = &mut writer.connection.stream;
            let remaining_bytes = self.framing.get_remaining_bytes();
            let read_result =
                ready!(self.read_buffer.poll_fill(stream, cx, remaining_bytes, reserve));
            match read_result.map_err(|error| Error::ConnectionLost(error.into()))? {
                0 if self.framing == Framing::UntilClose => self.framing = Framing::Length(0),
                0 => return Poll::Ready(Err(Error::unexpected_eof())),
                _ => {}
            }
        };
        // A body of known length is not polled again after its last byte.
        if let Some(writer) = self.writer.take_if(|_| self.framing == Framing::Length(0)) {
            writer.finish(self.pool.as_ref().filter(|_| self.read_buffer.get_bytes().is_empty()));
            self.read_buffer.finish();
        }
        Poll::Ready(Ok(frame))
    }
}
