//! Serves the streams of an HTTP/2 connection, each in a task of its own.

use std::cell::RefCell;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use h2::Reason;
use h2::server::{Builder, Connection, SendResponse};
use http::{Request, Response, header};
use http_body::Body;
use seawall_policy::refusal::Refusal;
use seawall_wire::{
    DATA_FRAME_BUDGET, Http2Io, Http2Receiver, IncomingBody, MAX_HEAD_BYTES, headers,
    prepare_http2_headers, send_http2_body,
};
use tokio::time::timeout;

use super::connection::{CloseReason, ConnectionDriver};
use super::connection_timer::TimeoutPhase;
use crate::downstream::connection_state::{ActiveRequestGuard, ConnectionState};
use crate::downstream::interim::InterimSender;
use crate::downstream::queued_chunk::{QueuedChunk, StreamProgress};
use crate::proxy::{self, DownstreamBody};
use crate::util::future::pin_in_place;

const MAX_STREAMS: u32 = 256;

/// The bound on the data that h2 queues for one response.
const MAX_SEND_BUFFER_BYTES: usize = 256 * 1024;
const STREAM_WINDOW_BYTES: u32 = 512 * 1024;
/// Several stream windows, so that one stalled upload does not block the others.
const CONNECTION_WINDOW_BYTES: u32 = 4 * 1024 * 1024;

/// A client that cancels more streams than this within one batch of input is flooding
/// (CVE-2023-44487). After a pause of the gateway, an ordinary one may have cancelled hundreds.
const MAX_UNACCEPTED_RESETS: usize = 4 * MAX_STREAMS as usize;
/// h2 closes a connection after this many refused or malformed streams in its whole lifetime.
const MAX_STREAM_ERRORS: usize = 16_384;

/// How long the client has to read an early response, before its upload is reset.
const LINGER_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_DISCARDED_BYTES: usize = 4 * 1024 * 1024;

impl ConnectionDriver {
    pub(super) async fn serve_http2(&mut self) {
        let connection = self.connection.clone();
        let receiver = Rc::<Http2Receiver>::default();
        let mut handshake = Builder::new()
            .max_concurrent_streams(MAX_STREAMS)
            .max_header_list_size(MAX_HEAD_BYTES as u32)
            .max_send_buffer_size(MAX_SEND_BUFFER_BYTES)
            .initial_window_size(STREAM_WINDOW_BYTES)
            .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
            .max_pending_accept_reset_streams(MAX_UNACCEPTED_RESETS)
            .max_local_error_reset_streams(Some(MAX_STREAM_ERRORS))
            .data_frame_budget(DATA_FRAME_BUDGET)
            .handshake(receiver.wrap_stream(connection.stream.clone()));
        let Ok(Ok(mut server)) = self.drive(|cx, _| Pin::new(&mut handshake).poll(cx)).await else {
            return;
        };
        // The handshake may have consumed the signal to close.
        self.is_closing = false;
        let mut step = |cx: &mut Context<'_>, should_close| {
            if should_close {
                server.graceful_shutdown();
            }
            let poll = poll_streams(&mut server, &receiver, &connection, cx);
            receiver.finish_poll(cx);
            poll
        };
        let mut result = self.drive(&mut step).await;
        if matches!(result, Err(CloseReason::TimedOut(TimeoutPhase::Idle(_)))) && !self.is_closing {
            // A GOAWAY tells the client which of its requests are safe to retry.
            self.is_closing = true;
            result = self.drive(|cx, _| step(cx, true)).await;
        }
        drop(server);
        if matches!(result, Ok(()) | Err(CloseReason::TimedOut(TimeoutPhase::Idle(_)))) {
            self.close().await;
        }
    }
}

/// Spawns a task for each new stream. Ready once the connection has ended.
fn poll_streams(
    server: &mut Connection<Http2Io, QueuedChunk>,
    receiver: &Http2Receiver,
    connection: &Rc<ConnectionState>,
    cx: &mut Context<'_>,
) -> Poll<()> {
    while let Some(Ok((request, responder))) = ready!(server.poll_accept(cx)) {
        let (head, stream) = request.into_parts();
        let body = receiver.wrap_body(stream, &head.headers);
        let request = Request::from_parts(head, body);
        let request_guard = connection.begin_request();
        // Boxed, because spawning copies a future several times.
        tokio::task::spawn_local(pin_in_place(|| serve_stream(request, responder, request_guard)));
    }
    Poll::Ready(())
}

async fn serve_stream(
    request: Request<IncomingBody>,
    mut responder: SendResponse<QueuedChunk>,
    request_guard: ActiveRequestGuard,
) {
    if is_malformed(&request) {
        proxy::reject_request(request.into_parts().0, Refusal::MalformedRequest, request_guard);
        return responder.send_reset(Reason::PROTOCOL_ERROR);
    }
    let connection = request_guard.get_connection().clone();
    let mut upload = request.body().get_upload_handle();
    let responder = Rc::new(RefCell::new(responder));
    let response = {
        let interim_sender = InterimSender::Http2(Rc::downgrade(&responder));
        let mut handler = pin!(proxy::handle_request(request, request_guard, interim_sender));
        poll_fn(|cx| {
            let is_reset = responder.borrow_mut().poll_reset(cx).is_ready();
            if is_reset { Poll::Ready(None) } else { handler.as_mut().poll(cx).map(Some) }
        })
        .await
    };
    if let Some((response, responder)) = response.zip(Rc::into_inner(responder)) {
        upload.take_if(|_| !response.body().is_buffered());
        // An error means that the client has reset the stream, or has disconnected.
        let result = send_response(response, responder.into_inner(), &connection).await;
        if let Some(upload) = upload.filter(|_| result.is_ok()) {
            let _ =
                Box::pin(timeout(LINGER_TIMEOUT, upload.discard_body(MAX_DISCARDED_BYTES))).await;
        }
    }
}

/// The checks of RFC 9113, 8.2.1 and 8.3.1 that h2 leaves to its user.
fn is_malformed(request: &Request<IncomingBody>) -> bool {
    let default_port: &[u8] =
        if request.uri().scheme_str() == Some("https") { b":443" } else { b":80" };
    let normalize =
        |host: &[u8]| host.strip_suffix(default_port).unwrap_or(host).to_ascii_lowercase();
    let authority = request.uri().authority().map(|authority| authority.as_str().as_bytes());
    let is_other_authority =
        |host: &[u8]| authority.is_some_and(|authority| normalize(host) != normalize(authority));
    authority.is_some_and(|authority| authority.contains(&b'@'))
        || request.headers().iter().any(|(name, value)| {
            let value = value.as_bytes();
            value.trim_ascii().len() != value.len()
                || name == header::HOST && is_other_authority(value)
        })
}

async fn send_response(
    response: Response<DownstreamBody>,
    mut responder: SendResponse<QueuedChunk>,
    connection: &Rc<ConnectionState>,
) -> Result<(), h2::Error> {
    let (mut head, mut body) = response.into_parts();
    prepare_http2_headers(&mut head.headers, body.size_hint().exact());
    head.headers.entry(header::DATE).or_insert_with(headers::get_current_date);
    let is_empty = body.is_end_stream();
    let mut stream = responder.send_response(Response::from_parts(head, ()), is_empty)?;
    if is_empty {
        return Ok(());
    }
    if body.is_buffered() {
        let wrap_data = |data| QueuedChunk::new(data, connection, None);
        return send_http2_body(&mut stream, &mut body, wrap_data).await;
    }
    let progress = StreamProgress::default();
    let wrap_data = |data| QueuedChunk::new(data, connection, Some(progress.clone()));
    let stall_timeout = connection.worker.get_context().runtime_config.config.clients.stall_timeout;
    tokio::select! {
        biased;
        result = send_http2_body(&mut stream, &mut body, wrap_data) => return result,
        () = progress.wait_for_stall(stall_timeout.0) => {}
    }
    stream.send_reset(Reason::CANCEL);
    Ok(())
}
