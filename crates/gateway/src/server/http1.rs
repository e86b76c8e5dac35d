//! Serves the requests of an HTTP/1 connection, one after another.

use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use http::request::Parts;
use http::{Request, Response, Uri};
use seawall_policy::refusal::Refusal;
use seawall_wire::{
    InvalidRequest, ReceivedRequest, RequestReader, ResponseOptions, ResponseWriter, Socket,
    SyntaxError,
};

use super::connection::{CloseReason, ConnectionDriver};
use super::connection_timer::TimeoutPhase;
use crate::downstream::connection_state::ConnectionState;
use crate::downstream::interim::InterimSender;
use crate::proxy::{self, DownstreamBody};
use crate::util::future::pin_in_place;

impl ConnectionDriver {
    pub(super) async fn serve_http1(&mut self) {
        let connection = self.connection.clone();
        let reader = RequestReader::new(connection.stream.clone());
        let close_reason = {
            let mut requests = pin!(serve_requests(&connection, &reader));
            self.drive(|cx, _| requests.as_mut().poll(cx)).await.unwrap_or_else(|reason| reason)
        };
        let must_linger = reader.has_unread_input() || connection.worker.is_draining();
        if matches!(close_reason, CloseReason::Finished)
            && !must_linger
            && connection.tunnel.borrow().is_none()
            && connection.stream.try_flush_and_shutdown()
        {
            return connection.finish_close_delimited_response();
        }
        Box::pin(self.finish_http1(close_reason, reader)).await;
    }

    async fn finish_http1(&mut self, close_reason: CloseReason, reader: RequestReader) {
        let connection = self.connection.clone();
        if matches!(close_reason, CloseReason::TimedOut(TimeoutPhase::ReadingHead(_)))
            && reader.has_partial_head()
        {
            let (mut head, ()) = Request::new(()).into_parts();
            head.method = "-".parse().unwrap_or_default();
            head.uri = Uri::from_static("-");
            let mut rejection = pin!(reject_request(&connection, head, Refusal::SlowClient));
            let _ = self.drive(|cx, _| rejection.as_mut().poll(cx)).await;
        }
        let tunnel = connection.tunnel.take().map(|tunnel| (tunnel, reader.take_read_ahead()));
        drop(reader);
        match (close_reason, tunnel) {
            (CloseReason::Finished, Some((tunnel, read_ahead))) => {
                if self.flush().await {
                    tunnel.relay(&connection, read_ahead).await;
                }
            }
            (CloseReason::TimedOut(TimeoutPhase::WriteStalled(_)), _) => {
                connection.stream.with_socket(Socket::enable_reset_on_close);
            }
            (CloseReason::Finished | CloseReason::TimedOut(_), _) => self.close().await,
            (CloseReason::Broken, _) => drop(self.flush().await),
        }
    }
}

async fn serve_requests(connection: &Rc<ConnectionState>, reader: &RequestReader) -> CloseReason {
    loop {
        // Boxed, so that an idle connection does not reserve memory for a request.
        let exchange = poll_fn(|cx| {
            let next = ready!(poll_next_request(connection, reader, cx));
            Poll::Ready(
                next.map(|received| pin_in_place(|| serve_request(connection, reader, received))),
            )
        });
        let mut exchange = match exchange.await {
            Ok(exchange) => exchange,
            Err(None) => return CloseReason::Finished,
            Err(Some(invalid)) => return Box::pin(reject_invalid(connection, invalid)).await,
        };
        // This comes first, because an overloaded gateway must not process the requests of clients
        // that have already disconnected.
        let result = poll_fn(|cx| match reader.poll_disconnect(cx) {
            Poll::Ready(()) => Poll::Ready(None),
            Poll::Pending => exchange.as_mut().poll(cx),
        });
        let Some(keep_alive) = result.await else { return CloseReason::Broken };
        drop(exchange);
        let is_reusable = poll_fn(|cx| reader.poll_body_end(cx, keep_alive)).await;
        if !(keep_alive && is_reusable) {
            return CloseReason::Finished;
        }
        // One read can hold hundreds of pipelined requests, which must not starve other connections.
        tokio::task::coop::consume_budget().await;
    }
}

/// The error is `None` if the connection ends without another request.
#[inline]
fn poll_next_request(
    connection: &ConnectionState,
    reader: &RequestReader,
    cx: &mut Context<'_>,
) -> Poll<Result<ReceivedRequest, Option<Box<InvalidRequest>>>> {
    // A client that pipelines requests must also read their responses.
    ready!(connection.stream.poll_capacity(cx)).or(Err(None))?;
    let next = reader.poll_request(cx);
    connection.has_partial_head.set(reader.has_partial_head());
    if next.is_pending() && !reader.has_partial_head() && connection.worker.is_closing() {
        return Poll::Ready(Err(None));
    }
    Poll::Ready(ready!(next)?.ok_or(None))
}

/// Returns whether the connection stays open, or `None` if the response is incomplete.
async fn serve_request(
    connection: &Rc<ConnectionState>,
    reader: &RequestReader,
    ReceivedRequest { request, mut options }: ReceivedRequest,
) -> Option<bool> {
    let request_guard = connection.begin_request();
    let interim_sender = match options.is_http10 {
        true => InterimSender::Disabled,
        false => InterimSender::for_http1(connection),
    };
    let response = proxy::handle_request(request, request_guard, interim_sender).await;
    connection.unanswered_request.set(None);
    options.keep_alive &= reader.can_be_reused();
    write_response(connection, response, options).await
}

#[inline]
fn write_response(
    connection: &ConnectionState,
    response: Response<DownstreamBody>,
    options: ResponseOptions,
) -> impl Future<Output = Option<bool>> {
    let mut stream = connection.stream.clone();
    let mut writer = ResponseWriter::new(&stream, response, options);
    if writer.is_close_delimited() {
        connection.begin_close_delimited_response();
    }
    poll_fn(move |cx| {
        let result = ready!(match writer
            .get_sized_body()
            .and_then(|body| body.poll_send_file(&stream, cx))
        {
            Some(poll) => poll.map_err(Into::into),
            None => writer.poll_write(&mut stream, cx),
        });
        Poll::Ready(result.ok().map(|()| writer.is_keep_alive()))
    })
}

async fn reject_invalid(
    connection: &Rc<ConnectionState>,
    invalid: Box<InvalidRequest>,
) -> CloseReason {
    let refusal = match invalid.error {
        SyntaxError::Malformed(_) => Refusal::MalformedRequest,
        SyntaxError::AmbiguousFraming(_) => Refusal::AmbiguousFraming,
        SyntaxError::TooLarge => Refusal::HeadTooLarge,
    };
    reject_request(connection, invalid.head, refusal).await;
    CloseReason::Finished
}

/// Sends the last response of the connection.
async fn reject_request(connection: &Rc<ConnectionState>, head: Parts, refusal: Refusal) {
    let options = ResponseOptions {
        is_head_request: head.method == http::Method::HEAD,
        ..ResponseOptions::default()
    };
    let response = proxy::reject_request(head, refusal, connection.begin_request());
    write_response(connection, response, options).await;
}
