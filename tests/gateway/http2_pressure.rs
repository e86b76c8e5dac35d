//! HTTP/2 connections under cancellations, small frames, stream limits and a silent peer.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use h2::RecvStream;
use h2::server::SendResponse;
use http::{Method, Request, Response};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Notify, watch};
use tokio::time::timeout;

use crate::http2::{build_request, connect_http2, read_body, send_request};
use crate::support::{
    ConfigBuilder, Gateway, MockUpstream, TEST_TIMEOUT, allocate_address, build_response,
    wait_until_async,
};

const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const SETTINGS: u8 = 4;
const GOAWAY: u8 = 7;
/// Lifts h2's own limit on small frames in the test's peers.
const UNLIMITED_BUDGET: usize = usize::MAX / 2;

fn encode_frame(kind: u8, flags: u8, stream_id: u32, payload: &[u8]) -> Vec<u8> {
    let length = (payload.len() as u32).to_be_bytes();
    [&length[1..], &[kind, flags], &stream_id.to_be_bytes(), payload].concat()
}

/// Sends `cancelled_count` requests that are reset at once, and then one more. Returns the type of
/// the frame that responds to it: `HEADERS`, or `GOAWAY`.
async fn request_after_cancellations(gateway: &Gateway, cancelled_count: u32) -> u8 {
    const END_STREAM_AND_HEADERS: u8 = 5;
    // In HPACK: GET, http, / and the authority.
    let encode_get =
        |id| encode_frame(HEADERS, END_STREAM_AND_HEADERS, id, b"\x82\x86\x84\x01\x01a");
    let mut bytes = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec();
    bytes.extend(encode_frame(SETTINGS, 0, 0, b""));
    let last_id = 2 * cancelled_count + 1;
    for id in (1..last_id).step_by(2) {
        bytes.extend(encode_get(id));
        bytes.extend(encode_frame(RST_STREAM, 0, id, &u32::from(h2::Reason::CANCEL).to_be_bytes()));
    }
    bytes.extend(encode_get(last_id));
    let mut stream = TcpStream::connect(gateway.address).await.unwrap();
    stream.write_all(&bytes).await.unwrap();
    loop {
        let mut header = [0; 9];
        timeout(TEST_TIMEOUT, stream.read_exact(&mut header)).await.unwrap().unwrap();
        let length = u32::from_be_bytes([0, header[0], header[1], header[2]]);
        stream.read_exact(&mut vec![0; length as usize]).await.unwrap();
        if header[3] == GOAWAY || header[5..] == last_id.to_be_bytes() {
            return header[3];
        }
    }
}

async fn start_upstream<F: Future<Output = ()> + Send + 'static>(
    max_streams: u32,
    handle_stream: impl Fn(Request<RecvStream>, SendResponse<Bytes>) -> F + Clone + Send + 'static,
) -> SocketAddr {
    let listener = TcpListener::bind(allocate_address()).await.unwrap();
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            let handle_stream = handle_stream.clone();
            tokio::spawn(async move {
                let mut builder = h2::server::Builder::new();
                builder.max_concurrent_streams(max_streams).data_frame_budget(UNLIMITED_BUDGET);
                let mut connection = builder.handshake(stream).await.unwrap();
                while let Some(Ok((request, responder))) = connection.accept().await {
                    tokio::spawn(handle_stream(request, responder));
                }
            });
        }
    });
    address
}

fn start_gateway(upstream_address: SocketAddr) -> Gateway {
    ConfigBuilder::new(&upstream_address)
        .upstream("protocol = 'http2'\nconcurrency = 1000")
        .route("buffering = 'off'")
        .start()
}

#[tokio::test]
async fn only_a_flood_of_cancellations_ends_a_connection() {
    let upstream = MockUpstream::start_echo();
    let gateway = Gateway::start_with_upstream(&upstream);
    assert_eq!(request_after_cancellations(&gateway, 300).await, HEADERS);
    assert_eq!(upstream.count_requests(), 1);
    assert_eq!(request_after_cancellations(&gateway, 5000).await, GOAWAY);
}

#[tokio::test]
async fn small_messages_to_a_stalled_reader_cause_backpressure_in_both_directions() {
    const MESSAGE_COUNT: usize = 20_000;
    let format_message = |index| Bytes::from(format!("{index:20}"));
    let expected: Vec<u8> = (0..MESSAGE_COUNT).flat_map(format_message).collect();
    let may_read = Arc::new(Notify::new());
    let upstream_may_read = may_read.clone();
    let upstream_address = start_upstream(100, move |mut request, mut responder| {
        let may_read = upstream_may_read.clone();
        async move {
            let is_upload = request.method() == Method::POST;
            let mut stream = responder.send_response(Response::new(()), !is_upload).unwrap();
            if is_upload {
                may_read.notified().await;
                for message in read_body(request.body_mut()).await.unwrap().chunks(20) {
                    stream.send_data(Bytes::copy_from_slice(message), false).unwrap();
                }
                stream.send_data(Bytes::new(), true).unwrap();
            }
        }
    })
    .await;
    let gateway = start_gateway(upstream_address);
    let socket = TcpStream::connect(gateway.address).await.unwrap();
    let mut builder = h2::client::Builder::new();
    builder.data_frame_budget(UNLIMITED_BUDGET).initial_connection_window_size(1 << 20);
    let (mut client, connection) = builder.handshake(socket).await.unwrap();
    tokio::spawn(connection);

    let request = Request::post("http://test/").body(()).unwrap();
    let (response, mut body) = client.send_request(request, false).unwrap();
    let mut response = response.await.unwrap();
    for index in 0..MESSAGE_COUNT {
        body.send_data(format_message(index), false).unwrap();
    }
    // The stream has capacity again once all messages have been written.
    body.reserve_capacity(1);
    while body.capacity() == 0 {
        std::future::poll_fn(|cx| body.poll_capacity(cx)).await.unwrap().unwrap();
    }
    body.send_data(Bytes::new(), true).unwrap();
    assert_eq!(send_request(&client, build_request("/", &[])).await.unwrap().status(), 200);

    may_read.notify_one();
    let first_data = response.body_mut().data().await.unwrap().unwrap();
    assert_eq!(send_request(&client, build_request("/", &[])).await.unwrap().status(), 200);
    response.body_mut().flow_control().release_capacity(first_data.len()).unwrap();
    let rest = read_body(response.body_mut()).await.unwrap();
    assert!([&first_data[..], &rest].concat() == expected);
}

#[tokio::test]
async fn long_streams_beyond_the_upstream_limit_all_start_on_a_cold_pool() {
    let upstream_address = start_upstream(32, async |_request, mut responder| {
        let mut stream = responder.send_response(Response::new(()), false).unwrap();
        let _ = std::future::poll_fn(|cx| stream.poll_reset(cx)).await;
    })
    .await;
    let gateway = start_gateway(upstream_address);
    let clients = [connect_http2(&gateway).await, connect_http2(&gateway).await];
    let mut requests = tokio::task::JoinSet::new();
    for client in clients.into_iter().cycle().take(300) {
        requests
            .spawn(async move { send_request(&client, build_request("/", &[])).await.unwrap() });
    }
    let responses = timeout(TEST_TIMEOUT, requests.join_all()).await.unwrap();
    assert!(responses.iter().all(|response| response.status() == 200));
}

#[tokio::test]
async fn write_that_is_refused_repeatedly_is_resent_and_runs_once() {
    let attempt_count = Arc::new(AtomicUsize::new(0));
    let counter = attempt_count.clone();
    let upstream_address = start_upstream(100, move |mut request, mut responder| {
        let previous_count = counter.fetch_add(1, Ordering::Relaxed);
        async move {
            if previous_count < 6 {
                return responder.send_reset(h2::Reason::REFUSED_STREAM);
            }
            let body = read_body(request.body_mut()).await.unwrap();
            let mut stream = responder.send_response(Response::new(()), false).unwrap();
            stream.send_data(body.into(), true).unwrap();
        }
    })
    .await;
    let gateway = start_gateway(upstream_address);
    let request = Request::post("http://test/").body(()).unwrap();
    let (response, mut body) = connect_http2(&gateway).await.send_request(request, false).unwrap();
    body.send_data("order".into(), true).unwrap();
    assert_eq!(read_body(response.await.unwrap().body_mut()).await.unwrap(), b"order");
    assert_eq!(attempt_count.load(Ordering::Relaxed), 7);
}

#[tokio::test]
async fn silent_upstream_connection_is_replaced() {
    let upstream_address = start_upstream(100, async |_, mut responder| {
        responder.send_response(Response::new(()), true).unwrap();
    })
    .await;
    // A relay whose connections stop forwarding, and stay open, when `silence` is sent.
    let relay = TcpListener::bind(allocate_address()).await.unwrap();
    let gateway = start_gateway(relay.local_addr().unwrap());
    let silence = watch::Sender::new(());
    let relay_silence = silence.clone();
    tokio::spawn(async move {
        while let Ok((mut inbound, _)) = relay.accept().await {
            let mut silence = relay_silence.subscribe();
            tokio::spawn(async move {
                let mut outbound = TcpStream::connect(upstream_address).await.unwrap();
                tokio::select! {
                    biased;
                    _ = silence.changed() => std::future::pending().await,
                    _ = tokio::io::copy_bidirectional(&mut inbound, &mut outbound) => {}
                }
            });
        }
    });
    let client = connect_http2(&gateway).await;
    assert_eq!(send_request(&client, build_request("/", &[])).await.unwrap().status(), 200);

    silence.send(()).unwrap();

    let send_until_served = async {
        let attempt_timeout = Duration::from_millis(500);
        loop {
            let attempt = timeout(attempt_timeout, send_request(&client, build_request("/", &[])));
            if attempt.await.is_ok_and(|response| response.unwrap().status() == 200) {
                return;
            }
        }
    };
    timeout(TEST_TIMEOUT, send_until_served).await.unwrap();
}

#[tokio::test]
async fn endless_interim_responses_are_an_error() {
    let upstream_address = start_upstream(100, async |_, mut responder| {
        for _ in 0..40 {
            responder
                .send_informational(Response::builder().status(103).body(()).unwrap())
                .unwrap();
        }
        let _ = std::future::poll_fn(|cx| responder.poll_reset(cx)).await;
    })
    .await;
    let gateway = start_gateway(upstream_address);
    let response = send_request(&connect_http2(&gateway).await, build_request("/", &[])).await;
    assert_eq!(response.unwrap().status(), 502);
}

#[tokio::test]
async fn stalled_stream_is_reset_without_its_connection() {
    let (holding_upstream, latch) = MockUpstream::start_with_latch();
    let large_upstream = MockUpstream::new(|_| build_response(200, &[], vec![0; 4 << 20]));
    let large_route = format!(
        "[[route]]\npath = '/large'\nupstream = 'large'\n[upstream.large]\nendpoints = '{large_upstream}'"
    );
    let gateway = ConfigBuilder::new(&holding_upstream)
        .global("clients.stall_timeout = '300ms'\naccess_log.path = 'log'")
        .route(&large_route)
        .start();
    let socket = TcpStream::connect(gateway.address).await.unwrap();
    let mut builder = h2::client::Builder::new();
    let (mut client, connection) =
        builder.initial_connection_window_size(1 << 20).handshake(socket).await.unwrap();
    tokio::spawn(connection);
    let (held_response, _) = client.send_request(build_request("/hold", &[]), true).unwrap();
    let mut stalled_response = send_request(&client, build_request("/large", &[])).await.unwrap();

    wait_until_async("the stalled request ends", async || {
        gateway.read_file("log").contains("/large")
    })
    .await;

    latch.open();
    assert_eq!(held_response.await.unwrap().status(), 200);
    assert!(read_body(stalled_response.body_mut()).await.unwrap_err().is_reset());
}

#[tokio::test]
async fn idle_timeout_waits_for_data_in_the_kernel() {
    const BODY_BYTES: usize = 600_000;
    let upstream = MockUpstream::new(|_| build_response(200, &[], vec![0; BODY_BYTES]));
    let gateway = ConfigBuilder::new(&upstream).global("clients.idle_timeout = '100ms'").start();
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.set_recv_buffer_size(8192).unwrap();
    let (mut reader, mut writer) = socket.connect(gateway.address).await.unwrap().into_split();
    // A link of 160 kB/s towards the client.
    let (client_end, link_end) = tokio::io::duplex(8192);
    let (mut link_reader, mut link_writer) = tokio::io::split(link_end);
    tokio::spawn(async move { tokio::io::copy(&mut link_reader, &mut writer).await });
    tokio::spawn(async move {
        let mut buffer = [0; 8192];
        let mut interval = tokio::time::interval(Duration::from_millis(50));
        while let Ok(length @ 1..) = reader.read(&mut buffer).await {
            let _ = link_writer.write_all(&buffer[..length]).await;
            interval.tick().await;
        }
        link_writer.shutdown().await
    });
    let mut builder = h2::client::Builder::new();
    builder.initial_window_size(700_000).initial_connection_window_size(700_000);
    let (client, connection) = builder.handshake(client_end).await.unwrap();
    tokio::spawn(connection);
    let mut response = send_request(&client, build_request("/", &[])).await.unwrap();
    assert_eq!(read_body(response.body_mut()).await.unwrap().len(), BODY_BYTES);
}
