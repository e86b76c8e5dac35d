//! A mock HTTP/1 upstream that records requests and responds through a test's handler.

use std::fmt;
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use socket2::SockRef;

use super::{HttpMessage, Latch, RawConnection, allocate_address};

/// Serializes an HTTP/1.1 response, adding `Content-Length` to `headers`.
pub fn build_response(status: u16, headers: &[&str], body: impl AsRef<[u8]>) -> Vec<u8> {
    let headers: String = headers.iter().map(|header| format!("{header}\r\n")).collect();
    let head =
        format!("HTTP/1.1 {status} X\r\n{headers}Content-Length: {}\r\n\r\n", body.as_ref().len());
    [head.as_bytes(), body.as_ref()].concat()
}

/// Handles one request, given the connection, the request head, and the request's zero-based index
/// on that connection. Returns whether to keep the connection open.
type RequestHandler = dyn Fn(&mut RawConnection, HttpMessage, usize) -> bool + Send + Sync;

/// A mock upstream with one thread per connection. It displays as its address.
///
/// Dropping it closes the listener and every connection.
pub struct MockUpstream {
    /// The listen address.
    pub address: SocketAddr,
    listener: TcpListener,
    request_heads: Arc<Mutex<Vec<HttpMessage>>>,
    accepted_streams: Arc<Mutex<Vec<TcpStream>>>,
}

impl MockUpstream {
    /// Listens on `address`. Passes each accepted stream through `wrap_stream`, which may add TLS,
    /// and calls `handler` for each request.
    pub fn start_at(
        address: SocketAddr,
        wrap_stream: impl Fn(TcpStream) -> RawConnection + Send + 'static,
        handler: Arc<RequestHandler>,
    ) -> Self {
        let listener = TcpListener::bind(address).unwrap();
        SockRef::from(&listener).listen(4096).unwrap();
        let acceptor = listener.try_clone().unwrap();
        let address = listener.local_addr().unwrap();
        let upstream = Self {
            address,
            listener,
            request_heads: Arc::default(),
            accepted_streams: Arc::default(),
        };
        let request_heads = upstream.request_heads.clone();
        let accepted_streams = upstream.accepted_streams.clone();
        std::thread::spawn(move || {
            while let Ok((stream, _)) = acceptor.accept() {
                stream.set_nodelay(true).unwrap();
                accepted_streams.lock().unwrap().push(stream.try_clone().unwrap());
                let mut connection = wrap_stream(stream.try_clone().unwrap());
                let request_heads = request_heads.clone();
                let handler = handler.clone();
                std::thread::spawn(move || {
                    for request_index in 0.. {
                        let Some(head) = connection.read_head() else { break };
                        request_heads.lock().unwrap().push(head.clone());
                        if !handler(&mut connection, head, request_index) {
                            break;
                        }
                    }
                    let _ = stream.shutdown(Shutdown::Both);
                });
            }
        });
        upstream
    }

    /// Starts an upstream whose `handler` does its own I/O. It receives the connection, the request
    /// head and the request's index on the connection, and returns whether to keep that open.
    pub fn with_handler(
        handler: impl Fn(&mut RawConnection, HttpMessage, usize) -> bool + Send + Sync + 'static,
    ) -> Self {
        Self::start_at(allocate_address(), RawConnection::from_transport, Arc::new(handler))
    }

    /// Returns a handler that reads the complete request, then sends the result of `respond`.
    pub fn build_handler(
        respond: impl Fn(&HttpMessage) -> Vec<u8> + Send + Sync + 'static,
    ) -> Arc<RequestHandler> {
        Arc::new(move |connection, head, _| {
            let request = connection.read_body(head);
            request.is_complete && connection.send_bytes(respond(&request))
        })
    }

    /// Starts an upstream that sends the result of `respond` for each complete request.
    pub fn new(respond: impl Fn(&HttpMessage) -> Vec<u8> + Send + Sync + 'static) -> Self {
        Self::start_at(
            allocate_address(),
            RawConnection::from_transport,
            Self::build_handler(respond),
        )
    }

    /// Like [`Self::with_name`], but listens on `address`.
    pub fn with_name_at(address: SocketAddr, name: &'static str) -> Self {
        Self::start_at(
            address,
            RawConnection::from_transport,
            Self::build_handler(move |_| build_response(200, &[], name)),
        )
    }

    /// Starts an upstream that responds with status 200 and `name` as the body.
    pub fn with_name(name: &'static str) -> Self {
        Self::with_name_at(allocate_address(), name)
    }

    /// Starts an upstream that responds with `status` and an empty body.
    pub fn with_status(status: u16) -> Self {
        Self::new(move |_| build_response(status, &[], ""))
    }

    /// Starts an upstream that responds with status 200 and the request body.
    pub fn start_echo() -> Self {
        Self::new(|request| build_response(200, &[], &request.body))
    }

    /// Starts an upstream that blocks requests whose target starts with `/hold` until the returned
    /// latch opens. It responds to other requests immediately.
    pub fn start_with_latch() -> (Self, Latch) {
        let latch = Latch::default();
        let handler_latch = latch.clone();
        let respond = move |request: &HttpMessage| {
            if request.get_target().starts_with("/hold") {
                handler_latch.wait();
            }
            build_response(200, &[], "done")
        };
        (Self::new(respond), latch)
    }

    /// Returns the heads of all received requests, in arrival order.
    pub fn get_requests(&self) -> Vec<HttpMessage> {
        self.request_heads.lock().unwrap().clone()
    }

    /// Returns the number of request heads received.
    pub fn count_requests(&self) -> usize {
        self.request_heads.lock().unwrap().len()
    }

    /// Returns the head of the most recent request. Panics if there is none.
    pub fn get_last_request(&self) -> HttpMessage {
        self.request_heads.lock().unwrap().last().expect("expected at least one request").clone()
    }

    /// Returns the number of accepted connections, including closed ones.
    pub fn count_connections(&self) -> usize {
        self.accepted_streams.lock().unwrap().len()
    }

    /// Shuts down every accepted connection. The listener stays open.
    pub fn close_connections(&self) {
        for stream in self.accepted_streams.lock().unwrap().iter() {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }
}

impl fmt::Display for MockUpstream {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address.fmt(formatter)
    }
}

impl Drop for MockUpstream {
    fn drop(&mut self) {
        let _ = SockRef::from(&self.listener).shutdown(Shutdown::Both);
        self.close_connections();
    }
}
