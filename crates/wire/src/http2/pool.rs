//! One thread's HTTP/2 connections to one endpoint, and the exchange on one of their streams.

use std::cell::RefCell;
use std::future::poll_fn;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use h2::client::{ResponseFuture, SendRequest};
use h2::{RecvStream, SendStream};
use http::{HeaderName, HeaderValue, Request, Response, Uri, header};
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::Instant;

use super::connection::{Http2Connection, SharedState};
use super::{prepare_http2_headers, send_http2_body};
use crate::incoming_body::BodyKind;
use crate::{
    ConnectTarget, Error, IncomingBody, InterimSink, MAX_INTERIM_RESPONSES, Protocol, RequestBody,
    RequestHead,
};

/// If a connection opens within this time, the endpoint is running. Its silent ones are then lost.
const MAX_RESPONSIVE_CONNECT_TIME: Duration = Duration::from_secs(1);

const EXTRA_VALUES_CAPACITY: usize = 128;

/// Counts one stream against its connection's limit. Dropping it cancels the request body.
pub(super) struct StreamGuard {
    connection: Rc<SharedState>,
    upload_task: Option<JoinHandle<()>>,
}

impl StreamGuard {
    fn new(connection: &Rc<SharedState>) -> Self {
        connection.stream_count.update(|count| count + 1);
        Self { connection: connection.clone(), upload_task: None }
    }

    /// Lets the request body continue after the guard is dropped.
    pub(super) fn detach_upload(&mut self) {
        self.upload_task = None;
    }

    /// Sends the part of `body` that is ready, and spawns a task for the rest.
    fn start_upload(&mut self, mut stream: SendStream<Bytes>, mut body: RequestBody) {
        let mut upload = Box::pin(async move {
            // The response reports a failure of the stream.
            let _ = send_http2_body(&mut stream, &mut body, |data| data).await;
        });
        if upload.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending() {
            self.upload_task = Some(spawn_local(upload));
        }
    }
}

impl Drop for StreamGuard {
    fn drop(&mut self) {
        self.connection.stream_count.update(|count| count - 1);
        if let Some(task) = &self.upload_task {
            task.abort();
        }
    }
}

/// A reservation of one stream on a connection.
struct StreamPermit {
    sender: SendRequest<Bytes>,
    guard: StreamGuard,
}

impl StreamPermit {
    fn new(connection: &mut Http2Connection, now: Instant) -> Self {
        connection.last_used = now;
        connection.state.unanswered_since.update(|since| since.or(Some(now)));
        Self { sender: connection.sender.clone(), guard: StreamGuard::new(&connection.state) }
    }
}

#[derive(Default)]
pub(crate) struct Http2Pool {
    connections: RefCell<Vec<Http2Connection>>,
    /// Held while connecting, so that a burst of requests shares one new connection. The value is
    /// the time of the last connect timeout, which also fails the requests that waited for it.
    connect_lock: tokio::sync::Mutex<Option<Instant>>,
}

impl Http2Pool {
    pub(crate) async fn send(
        &self,
        target: &ConnectTarget,
        head: &RequestHead<'_>,
        body: Option<RequestBody>,
        now: Instant,
    ) -> Result<Response<IncomingBody>, Error> {
        let body = body.filter(|body| !body.is_end_stream());
        let body_length = body.as_ref().and_then(|body| body.size_hint().exact());
        let StreamPermit { mut sender, mut guard } = match self.try_reserve_stream(now, false) {
            Some(permit) => permit,
            None => Box::pin(self.wait_for_stream(target)).await?,
        };
        let request = build_request(target, head, body_length)
            .map_err(|error| Error::RequestBody(error.into()))?;
        let result = match sender.send_request(request, body.is_none()) {
            Ok((mut response, send_stream)) => {
                drop(sender);
                match body {
                    Some(body) => guard.start_upload(send_stream, body),
                    None => drop(send_stream),
                }
                receive_response(&mut response, head.on_interim_response).await
            }
            Err(_) => Err(Error::Unsent),
        };
        if result.as_ref().is_err_and(Error::is_unsent) {
            let mut connections = self.connections.borrow_mut();
            connections.retain(|connection| !Rc::ptr_eq(&connection.state, &guard.connection));
        }
        Ok(wrap_response(result?, guard))
    }

    /// Removes connections that are closed or have been idle for `max_idle`. Returns whether any
    /// remain.
    pub(crate) fn evict_idle(&self, now: Instant, max_idle: Duration) -> bool {
        let mut connections = self.connections.borrow_mut();
        connections.retain_mut(|connection| {
            connection.is_open()
                && (connection.state.stream_count.get() > 0
                    || now - connection.last_used < max_idle)
        });
        !connections.is_empty()
    }

    fn try_reserve_stream(&self, now: Instant, may_be_silent: bool) -> Option<StreamPermit> {
        self.connections.borrow_mut().iter_mut().find_map(|connection| {
            let is_usable = connection.has_free_stream()
                && (may_be_silent || !connection.is_silent(now))
                && connection.is_open();
            is_usable.then(|| StreamPermit::new(connection, now))
        })
    }

    async fn wait_for_stream(&self, target: &ConnectTarget) -> Result<StreamPermit, Error> {
        match self.open_connection(target).await {
            // The whole endpoint is silent, so it may only be paused.
            Err(Error::ConnectTimeout) => {
                self.try_reserve_stream(Instant::now(), true).ok_or(Error::ConnectTimeout)
            }
            result => result,
        }
    }

    async fn open_connection(&self, target: &ConnectTarget) -> Result<StreamPermit, Error> {
        let started_at = Instant::now();
        let mut last_timeout_at = self.connect_lock.lock().await;
        if let Some(permit) = self.try_reserve_stream(Instant::now(), false) {
            return Ok(permit);
        }
        if last_timeout_at.is_some_and(|timeout_at| timeout_at > started_at) {
            return Err(Error::ConnectTimeout);
        }
        let connect_started_at = Instant::now();
        let open = async { Http2Connection::open(target.connect(Protocol::Http2).await?).await };
        let result = tokio::time::timeout(target.connect_timeout, open).await;
        let mut connection = result.unwrap_or(Err(Error::ConnectTimeout)).inspect_err(|error| {
            *last_timeout_at = matches!(error, Error::ConnectTimeout).then(Instant::now);
        })?;
        let now = Instant::now();
        let permit = StreamPermit::new(&mut connection, now);
        let mut connections = self.connections.borrow_mut();
        // After a pause of the endpoint, the other connections may be about to receive as well.
        if now - connect_started_at < MAX_RESPONSIVE_CONNECT_TIME {
            let silent = connections.extract_if(.., |connection| connection.is_silent(now));
            silent.for_each(Http2Connection::abort);
        }
        connections.push(connection);
        Ok(permit)
    }
}

fn build_request(
    target: &ConnectTarget,
    head: &RequestHead<'_>,
    body_length: Option<u64>,
) -> http::Result<Request<()>> {
    let mut request = Request::new(());
    *request.method_mut() = head.method.clone();
    *request.uri_mut() = Uri::builder()
        .scheme(if target.tls.is_some() { "https" } else { "http" })
        .authority(head.host.unwrap_or(&target.authority))
        .path_and_query(match head.query {
            Some(query) => [head.path, "?", query].concat(),
            None => head.path.to_owned(),
        })
        .build()?;
    let headers = request.headers_mut();
    headers.reserve(head.headers.len() + head.extra_headers.len() + 1);
    for (name, value) in head.headers.iter().filter(|&(name, _)| name != header::HOST) {
        headers.append(name, value.clone());
    }
    // The values share one allocation.
    let mut values = BytesMut::with_capacity(EXTRA_VALUES_CAPACITY);
    for (_, value) in head.extra_headers {
        values.extend_from_slice(value);
    }
    let mut values = values.freeze();
    for &(name, value) in head.extra_headers {
        let mut value = HeaderValue::from_maybe_shared(values.split_to(value.len()))?;
        // An id never repeats, so this keeps it from evicting other headers from the HPACK table.
        value.set_sensitive(name == "x-request-id");
        headers.append(HeaderName::from_static(name), value);
    }
    prepare_http2_headers(headers, body_length);
    Ok(request)
}

async fn receive_response(
    response: &mut ResponseFuture,
    interim_sink: Option<&dyn InterimSink>,
) -> Result<Response<RecvStream>, Error> {
    for _ in 0..=MAX_INTERIM_RESPONSES {
        let Some(interim) = poll_fn(|cx| response.poll_informational(cx)).await else {
            return response.await.map_err(classify_error);
        };
        let interim = interim.map_err(classify_error)?;
        if let Some(sink) = interim_sink.filter(|_| interim.status().as_u16() > 101) {
            sink.send_interim(interim.status(), interim.headers());
        }
    }
    Err(Error::MalformedResponse("more than 32 interim responses"))
}

fn wrap_response(response: Response<RecvStream>, mut guard: StreamGuard) -> Response<IncomingBody> {
    let (mut head, mut stream) = response.into_parts();
    // HTTP/2 forbids the other hop-by-hop headers.
    head.headers.remove(header::PROXY_AUTHENTICATE);
    // A small body arrives in one frame, together with the head.
    let data = match stream.poll_data(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(Some(Ok(data))) => data,
        _ => Bytes::new(),
    };
    if stream.is_end_stream() {
        let _ = stream.flow_control().release_capacity(data.len());
        guard.detach_upload();
        return Response::from_parts(head, data.into());
    }
    let mut body = guard.connection.receiver.register_body(stream, &head.headers);
    if !data.is_empty() {
        body.unread(data);
    }
    body.stream_guard = Some(Box::new(guard));
    Response::from_parts(head, IncomingBody(BodyKind::Http2(body)))
}

/// A refused stream, or one beyond a GOAWAY's last, was not processed (RFC 9113, 8.7). h2 reports a
/// peer's GOAWAY only to those streams.
fn classify_error(error: h2::Error) -> Error {
    match error.reason() {
        Some(h2::Reason::REFUSED_STREAM) if error.is_remote() => Error::Unsent,
        _ if error.is_remote() && error.is_go_away() => Error::Unsent,
        // A stream whose request body fails is reset, and reports only that.
        _ if error.is_reset() && !error.is_remote() && !error.is_library() => {
            Error::RequestBody(error.into())
        }
        _ => Error::ConnectionLost(error.into()),
    }
}
