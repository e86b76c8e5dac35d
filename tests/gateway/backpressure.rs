//! An upstream's own rejections set an admission limit, and do not open the circuit breaker.

use std::collections::VecDeque;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Response};
use socket2::SockRef;

use crate::failover::start_switchable_upstream;
use crate::http2;
use crate::support::{
    ConfigBuilder, Gateway, MockUpstream, RawConnection, allocate_address, build_response,
    wait_until, wait_until_async,
};

const CAPACITY: u32 = 4;
const SERVICE_TIME: Duration = Duration::from_millis(300);

/// Counts the busy workers of an upstream that rejects requests above [`CAPACITY`].
#[derive(Default)]
struct WorkerPool {
    busy_count: AtomicU32,
}

impl WorkerPool {
    fn try_acquire(&self) -> bool {
        let increment = |count| (count < CAPACITY).then_some(count + 1);
        self.busy_count.try_update(Relaxed, Relaxed, increment).is_ok()
    }

    /// Blocks for [`SERVICE_TIME`], and then releases a worker.
    fn process_request(&self) {
        std::thread::sleep(SERVICE_TIME);
        self.busy_count.fetch_sub(1, Relaxed);
    }
}

/// Starts an upstream that serves one request per connection, and calls `process_request` for it.
/// It resets a new connection without reading from it unless `should_accept` returns true.
fn start_resetting_upstream(
    should_accept: impl Fn() -> bool + Send + 'static,
    process_request: impl Fn() + Clone + Send + 'static,
) -> SocketAddr {
    let listener = TcpListener::bind(allocate_address()).unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        while let Ok((stream, _)) = listener.accept() {
            if !should_accept() {
                SockRef::from(&stream).set_linger(Some(Duration::ZERO)).unwrap();
                continue;
            }
            let process_request = process_request.clone();
            std::thread::spawn(move || {
                let mut connection = RawConnection::from_transport(stream);
                connection.read_head();
                process_request();
                connection.send_bytes(build_response(200, &["Connection: close"], ""));
            });
        }
    });
    address
}

/// The part of a response that has the gRPC status of a rejection.
#[derive(Clone, Copy, PartialEq)]
enum StatusLocation {
    Headers,
    Trailers,
}

/// Starts a gRPC upstream that responds with `RESOURCE_EXHAUSTED` above [`CAPACITY`].
async fn start_grpc_upstream(location: StatusLocation) -> SocketAddr {
    let listener = tokio::net::TcpListener::bind(allocate_address()).await.unwrap();
    let address = listener.local_addr().unwrap();
    let pool = Arc::new(WorkerPool::default());
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            stream.set_nodelay(true).unwrap();
            let pool = pool.clone();
            tokio::spawn(async move {
                let mut connection = h2::server::handshake(stream).await.unwrap();
                while let Some(Ok((_, responder))) = connection.accept().await {
                    tokio::spawn(respond_to_grpc_call(pool.clone(), responder, location));
                }
            });
        }
    });
    address
}

async fn respond_to_grpc_call(
    pool: Arc<WorkerPool>,
    mut responder: h2::server::SendResponse<Bytes>,
    location: StatusLocation,
) -> Result<(), h2::Error> {
    let is_accepted = pool.try_acquire();
    let code: u16 = if is_accepted { 0 } else { 8 };
    let grpc_status = HeaderMap::from_iter([("grpc-status".parse().unwrap(), code.into())]);
    let mut response = Response::new(());
    if is_accepted {
        _ = tokio::task::spawn_blocking(move || pool.process_request()).await;
    } else if location == StatusLocation::Headers {
        *response.headers_mut() = grpc_status;
        return responder.send_response(response, true).map(drop);
    }
    responder.send_response(response, false)?.send_trailers(grpc_status)
}

fn start_gateway_without_breaker(address: SocketAddr) -> Gateway {
    ConfigBuilder::new(&address).upstream("breaker.enabled = false").start()
}

fn is_limit_near_capacity(gateway: &Gateway) -> bool {
    gateway.get_metric("limit", "") <= f64::from(CAPACITY + 2)
}

/// Each poll sends one request, so that arrivals are steady and exceed the capacity.
fn send_requests_until_limited(gateway: &Gateway) {
    let mut clients = VecDeque::new();
    wait_until("the limit is near the capacity", || {
        let mut client = gateway.connect();
        client.send_request_head("GET /", &[]);
        clients.push_front(client);
        clients.truncate(200);
        is_limit_near_capacity(gateway)
    });
}

#[test]
fn status_503_sets_a_limit_near_the_capacity() {
    let pool = WorkerPool::default();
    let upstream = MockUpstream::new(move |_| {
        if !pool.try_acquire() {
            return build_response(503, &[], "");
        }
        pool.process_request();
        build_response(200, &[], "")
    });
    send_requests_until_limited(&start_gateway_without_breaker(upstream.address));
}

#[test]
fn reset_at_accept_sets_a_limit_near_the_capacity() {
    let pool = Arc::new(WorkerPool::default());
    let acceptor_pool = pool.clone();
    let address = start_resetting_upstream(
        move || acceptor_pool.try_acquire(),
        move || pool.process_request(),
    );
    send_requests_until_limited(&start_gateway_without_breaker(address));
}

#[tokio::test]
async fn grpc_resource_exhausted_sets_a_limit_near_the_capacity() {
    for location in [StatusLocation::Headers, StatusLocation::Trailers] {
        let gateway = start_gateway_without_breaker(start_grpc_upstream(location).await);
        let client = http2::connect_http2(&gateway).await;
        let mut call_count = 0;
        wait_until_async("the limit is near the capacity", async || {
            // Rejections of one caller would be that caller's quota.
            call_count += 1;
            let caller = format!("caller-{call_count}");
            let headers = [http2::GRPC_HEADERS[0], http2::GRPC_HEADERS[1], ("x-api-key", &caller)];
            let request = http2::build_request("/Shop/Buy", &headers);
            let client = client.clone();
            tokio::spawn(async move {
                let mut body = http2::send_request(&client, request).await?.into_body();
                http2::read_body(&mut body).await?;
                body.trailers().await
            });
            is_limit_near_capacity(&gateway)
        })
        .await;
    }
}

#[test]
fn status_503_after_a_success_does_not_open_the_breaker() {
    let (upstream, status) = start_switchable_upstream(200);
    let gateway = ConfigBuilder::new(&upstream).upstream("breaker.min_requests = 10").start();
    assert_eq!(gateway.get("/").get_status(), 200);
    status.store(503, Relaxed);
    for _ in 0..30 {
        gateway.get("/");
    }
    assert_eq!(upstream.count_requests(), 31);
}

#[test]
fn reset_at_accept_after_a_success_does_not_open_the_breaker() {
    let connection_count = AtomicU32::new(0);
    let address =
        start_resetting_upstream(move || connection_count.fetch_add(1, Relaxed) == 0, || {});
    let gateway = ConfigBuilder::new(&address).upstream("breaker.min_requests = 10").start();
    assert_eq!(gateway.get("/").get_status(), 200);
    for index in 0..100 {
        assert_eq!(gateway.get("/").get_status(), 502, "request {index}");
    }
}

#[tokio::test]
async fn refused_http2_stream_after_a_success_does_not_open_the_breaker() {
    let listener = tokio::net::TcpListener::bind(allocate_address()).await.unwrap();
    let gateway = ConfigBuilder::new(&listener.local_addr().unwrap())
        .upstream("protocol = 'http2'\nbreaker.min_requests = 10")
        .start();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            stream.set_nodelay(true).unwrap();
            tokio::spawn(async move {
                let mut connection = h2::server::handshake(stream).await.unwrap();
                while let Some(Ok((request, mut responder))) = connection.accept().await {
                    if request.headers().contains_key("x-refuse") {
                        responder.send_reset(h2::Reason::REFUSED_STREAM);
                    } else {
                        responder.send_response(Response::new(()), true).unwrap();
                    }
                }
            });
        }
    });
    let client = http2::connect_http2(&gateway).await;
    let fetch_status = async |headers: &[(&str, &str)]| {
        http2::send_request(&client, http2::build_request("/", headers)).await.unwrap().status()
    };
    assert_eq!(fetch_status(&[]).await, 200);
    for index in 0..30 {
        assert_eq!(fetch_status(&[("x-refuse", "1")]).await, 502, "request {index}");
    }
}
