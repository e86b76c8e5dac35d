//! HTTP/1 body framing and streaming.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use crate::support::{
    ConfigBuilder, Gateway, Latch, MockUpstream, RawConnection, build_response, wait_until,
};

pub(crate) const CHUNKED_RESPONSE_HEAD: &str =
    "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n";

pub(crate) fn generate_body(length: usize) -> Vec<u8> {
    (0..length).map(|index| (index % 251) as u8).collect()
}

#[test]
fn bodies_of_every_size_arrive_intact_on_one_connection() {
    let upstream = MockUpstream::start_echo();
    let gateway = Gateway::start_with_upstream(&upstream);
    let mut client = gateway.connect();
    for length in [0, 1, 8191, 8192, 16_384, 20_481, 65_537, 5_000_000, 2] {
        assert!(
            client.send_request_with_body("PUT /", &[], &generate_body(length)).body
                == generate_body(length),
            "{length}"
        );
    }
    assert_eq!(upstream.count_connections(), 1);
}

#[test]
fn bodies_stream_in_full_duplex_and_keep_their_trailers() {
    let upstream = MockUpstream::with_handler(|connection, _, _| {
        connection
            .send_bytes("HTTP/1.1 200 OK\r\nTrailer: x-sum\r\nTransfer-Encoding: chunked\r\n\r\n");
        while let Some(chunk) = connection.read_chunk().filter(|chunk| !chunk.is_empty()) {
            connection.send_bytes(
                [format!("{:x}\r\n", chunk.len()).as_bytes(), &chunk, b"\r\n"].concat(),
            );
        }
        let trailer = connection.read_bytes("x-sum: 7\r\n\r\n".len()).unwrap();
        connection.send_bytes([b"0\r\n", &trailer[..]].concat())
    });
    let gateway = ConfigBuilder::new(&upstream).route("buffering = 'off'").start();
    let mut client = gateway.connect();
    client.send_request_head("POST /", &["Transfer-Encoding: chunked", "TE: trailers"]);
    let head = client.read_head().unwrap();
    for payload in ["ping", "pong"] {
        client.send_bytes(format!("4\r\n{payload}\r\n"));
        assert_eq!(client.read_chunk().unwrap(), payload.as_bytes());
    }
    client.send_bytes("0\r\nX-Sum: 7\r\n\r\n");
    assert_eq!(client.read_body(head).get_header("x-sum"), Some("7"));
}

#[test]
fn event_stream_is_not_buffered_and_outlasts_the_request_timeout() {
    let event_latch = Latch::default();
    let close_latch = Latch::default();
    let upstream_event_latch = event_latch.clone();
    let upstream = MockUpstream::with_handler(move |connection, head, _| {
        if head.get_target() == "/events" {
            connection.send_bytes(
                "HTTP/1.1 200 OK\r\nContent-Type: text/event-stream; charset=utf-8\r\n\r\n",
            );
            upstream_event_latch.wait();
            connection.send_bytes("data: 1\n\n");
        }
        close_latch.wait();
        false
    });
    let gateway = ConfigBuilder::new(&upstream).upstream("timeout = '1s'").start();
    let mut client = gateway.connect();
    client.send_request_head("GET /events", &[]);
    assert_eq!(client.read_head().unwrap().get_status(), 200);
    assert_eq!(gateway.get("/silent").get_refusal(), (504, "timeout"));
    event_latch.open();
    assert_eq!(client.read_chunk().unwrap(), b"data: 1\n\n");
}

/// Waits until `byte_count` has stopped increasing, and returns its value.
fn wait_for_backpressure(byte_count: &AtomicUsize) -> usize {
    let mut previous_count = 0;
    wait_until("byte_count stops increasing", || {
        std::thread::sleep(Duration::from_millis(200));
        std::mem::replace(&mut previous_count, byte_count.load(Relaxed)) == previous_count
            && previous_count > 0
    });
    previous_count
}

const LARGE_BODY_BYTES: usize = 512 << 20;
const MAX_KERNEL_BUFFER_BYTES: usize = 96 << 20;

fn write_large_body(writer: &mut impl Write, byte_count: &AtomicUsize) {
    let block = vec![0; 1 << 20];
    while byte_count.load(Relaxed) < LARGE_BODY_BYTES && writer.write_all(&block).is_ok() {
        byte_count.fetch_add(block.len(), Relaxed);
    }
}

#[test]
fn slow_client_applies_backpressure_and_memory_stays_bounded() {
    let sent_bytes = Arc::new(AtomicUsize::new(0));
    let byte_count = sent_bytes.clone();
    let upstream = MockUpstream::with_handler(move |connection, _, _| {
        connection
            .send_bytes(format!("HTTP/1.1 200 OK\r\nContent-Length: {LARGE_BODY_BYTES}\r\n\r\n"));
        write_large_body(connection.reader.get_mut(), &byte_count);
        true
    });
    let gateway = ConfigBuilder::new(&upstream).route("buffering = 'off'").start();
    let mut client = gateway.connect();
    let baseline_bytes = gateway.read_resident_bytes();
    client.send_request_head("GET /", &[]);
    client.read_head().unwrap();
    assert!(wait_for_backpressure(&sent_bytes) < MAX_KERNEL_BUFFER_BYTES);
    let copied_bytes =
        std::io::copy(&mut client.reader.take(LARGE_BODY_BYTES as u64), &mut std::io::sink());
    assert_eq!(copied_bytes.unwrap(), LARGE_BODY_BYTES as u64);
    assert!(gateway.read_resident_bytes() < baseline_bytes + (24 << 20));
}

#[test]
fn slow_upstream_applies_backpressure_to_the_upload() {
    let latch = Latch::default();
    let sent_bytes = AtomicUsize::new(0);
    let upstream_latch = latch.clone();
    let upstream = MockUpstream::with_handler(move |_, _, _| {
        upstream_latch.wait();
        false
    });
    let gateway = ConfigBuilder::new(&upstream).route("buffering = 'off'").start();
    let mut client = gateway.connect();
    client.send_request_head("PUT /", &[&format!("Content-Length: {LARGE_BODY_BYTES}")]);
    std::thread::scope(|scope| {
        scope.spawn(|| write_large_body(client.reader.get_mut(), &sent_bytes));
        assert!(wait_for_backpressure(&sent_bytes) < MAX_KERNEL_BUFFER_BYTES);
        drop(gateway);
    });
    latch.open();
}

#[test]
fn expect_100_continue_gets_exactly_one_interim_response() {
    for upstream_sends_continue in [true, false] {
        let upstream = MockUpstream::with_handler(move |connection, head, _| {
            if upstream_sends_continue {
                connection.send_bytes("HTTP/1.1 100 Continue\r\n\r\n");
            }
            let request = connection.read_body(head);
            connection.send_bytes(build_response(200, &[], request.body))
        });
        let gateway = Gateway::start_with_upstream(&upstream);
        let mut client = gateway.connect();
        client.send_request_head("POST /", &["Expect: 100-continue", "Content-Length: 2048"]);
        assert_eq!(client.read_response().get_status(), 100);
        client.send_bytes(generate_body(2048));
        assert_eq!(client.read_response().body, generate_body(2048));
    }
}

#[test]
fn early_error_response_reaches_a_client_before_its_upload_ends() {
    let upstream = MockUpstream::with_handler(|connection, _, _| {
        connection.send_bytes(build_response(401, &[], "who?")) && connection.wait_for_close()
    });
    let gateway = ConfigBuilder::new(&upstream).route("buffering = 'off'").start();
    let mut waiting_client = gateway.connect();
    waiting_client.send_request_head("POST /", &["Expect: 100-continue", "Content-Length: 2048"]);
    let final_response = std::iter::repeat_with(|| waiting_client.read_response())
        .find(|response| response.get_status() != 100);
    assert_eq!(final_response.unwrap().get_body_text(), "who?");

    let mut sending_client = gateway.connect();
    sending_client.send_request_head("POST /", &["Content-Length: 2048"]);
    assert_eq!(sending_client.read_response().get_body_text(), "who?");
}

#[test]
fn upstream_that_responds_early_receives_the_complete_upload() {
    let received_bytes = Arc::new(AtomicUsize::new(0));
    let byte_count = received_bytes.clone();
    let upstream = MockUpstream::with_handler(move |connection, head, _| {
        connection.send_bytes(build_response(202, &[], ""));
        byte_count.store(connection.read_body(head).body.len(), Relaxed);
        true
    });
    let gateway = ConfigBuilder::new(&upstream).route("buffering = 'off'").start();
    let mut client = gateway.connect();
    client.send_request_head("POST /", &["Content-Length: 300000"]);
    assert_eq!(client.read_response().get_status(), 202);
    client.send_bytes(generate_body(300_000));
    wait_until("the upstream receives the complete body", || {
        received_bytes.load(Relaxed) == 300_000
    });
}

#[test]
fn bodiless_responses_get_no_body_or_framing_headers() {
    let upstream = MockUpstream::new(|request| match request.get_target() {
        "/length" => "HTTP/1.1 200 OK\r\nContent-Length: 1234\r\n\r\n".into(),
        "/chunked" => CHUNKED_RESPONSE_HEAD.into(),
        "/204" => "HTTP/1.1 204 No Content\r\n\r\n".into(),
        "/304" => "HTTP/1.1 304 Not Modified\r\nETag: \"a\"\r\n\r\n".into(),
        _ => build_response(200, &[], "intact"),
    });
    let gateway = Gateway::start_with_upstream(&upstream);
    let mut client = gateway.connect();
    assert_eq!(client.send_request("HEAD /length", &[]).get_header("content-length"), Some("1234"));
    assert_eq!(client.send_request("HEAD /chunked", &[]).get_header("content-length"), None);
    for request_line in ["GET /204", "GET /304"] {
        let response = client.send_request(request_line, &[]);
        assert_eq!(
            (response.get_header("content-length"), response.get_header("transfer-encoding")),
            (None, None)
        );
    }
    assert_eq!(
        (client.send_request("GET /", &[]).get_body_text(), upstream.count_connections()),
        ("intact".into(), 3)
    );
}

#[test]
fn a_late_body_after_a_bodiless_response_reaches_no_other_client() {
    const STRAY_BODY: &str = "HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\nforged";
    let length = format!("Content-Length: {}\r\n", STRAY_BODY.len());
    for (request_line, status, framing) in [
        ("HEAD /first", 200, length.as_str()),
        ("HEAD /first", 404, ""),
        ("GET /first", 304, &length),
        ("GET /first", 304, "Transfer-Encoding: chunked\r\n"),
        ("GET /first", 204, &length),
    ] {
        let response_head = format!("HTTP/1.1 {status} \r\n{framing}\r\n");
        let upstream = MockUpstream::with_handler(move |connection, head, _| {
            if head.get_target() != "/first" {
                return connection.send_bytes(build_response(200, &[], "intact"));
            }
            connection.send_bytes(&response_head);
            // The latest possible moment is after the next request.
            connection.read_head().is_some() && connection.send_bytes(STRAY_BODY)
        });
        let gateway = Gateway::start_with_upstream(&upstream);
        assert_eq!(gateway.send_request(request_line, &[]).get_status(), status);
        let body = gateway.send_request("GET /second", &[]).get_body_text();
        assert_eq!(body, "intact", "{request_line}, {status}, {framing}");
    }
}

#[test]
fn connections_are_reset_after_head_requests_only_if_those_are_frequent() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let gateway = ConfigBuilder::new(&listener.local_addr().unwrap()).start();
    let mut client = gateway.connect();
    let mut is_reset_after_head = || {
        client.send_request_head("HEAD /", &[]);
        let mut connection = RawConnection::from_transport(listener.accept().unwrap().0);
        connection.read_head().unwrap();
        connection.send_bytes("HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\n");
        client.read_head().unwrap();
        connection.reader.read(&mut [0]).is_err()
    };
    assert!(!(0..100).any(|_| is_reset_after_head()));
    wait_until("a connection is reset", is_reset_after_head);
}

/// Sends two chunks of a response, then closes the connection or, for `/stall`, stops sending.
pub(crate) fn start_truncating_upstream() -> MockUpstream {
    MockUpstream::with_handler(|connection, head, _| {
        connection.send_bytes(format!("{CHUNKED_RESPONSE_HEAD}1\r\na\r\n1\r\nb\r\n"));
        head.get_target() == "/stall" && connection.wait_for_close()
    })
}

#[test]
fn truncated_response_never_appears_complete() {
    let upstream = start_truncating_upstream();
    let gateway = ConfigBuilder::new(&upstream).upstream("idle_timeout = '200ms'").start();
    for path in ["/close", "/stall"] {
        let response = gateway.get(path);
        assert_eq!(
            (response.get_body_text(), response.is_complete),
            ("ab".into(), false),
            "{path}"
        );
        let mut http10_client = gateway.connect();
        http10_client.send_bytes(format!("GET {path} HTTP/1.0\r\n\r\n"));
        assert!(
            http10_client.read_head().is_none_or(|head| !http10_client.read_body(head).is_complete),
            "{path}"
        );
    }
    gateway.wait_for_log("cut short");
}

#[test]
fn http10_clients_get_unchunked_bodies() {
    let upstream = MockUpstream::new(|request| match request.get_target() {
        "/" => format!("{CHUNKED_RESPONSE_HEAD}2\r\nok\r\n0\r\n\r\n").into(),
        _ => build_response(200, &[], "ok"),
    });
    let gateway = Gateway::start_with_upstream(&upstream);
    for headers in ["", "Host: a\r\n", "Connection: keep-alive\r\n"] {
        let response = gateway.send_raw_request(format!("GET / HTTP/1.0\r\n{headers}\r\n"));
        assert_eq!(
            (response.get_body_text(), response.is_complete, response.get_header("connection")),
            ("ok".into(), true, None)
        );
        assert!(upstream.get_last_request().get_header("host").is_some());
    }
    let mut client = gateway.connect();
    for _ in 0..2 {
        client.send_bytes("GET /length HTTP/1.0\r\nConnection: keep-alive\r\n\r\n");
        assert_eq!(client.read_response().get_header("connection"), Some("keep-alive"));
    }
}

#[test]
fn request_with_ambiguous_framing_is_rejected() {
    let upstream = MockUpstream::start_echo();
    let gateway = Gateway::start_with_upstream(&upstream);
    for headers in [
        "Content-Length: 5\r\nTransfer-Encoding: chunked",
        "Transfer-Encoding: chunked\r\nContent-Length: 5",
        "Content-Length: 5\r\nContent-Length: 6",
        "Content-Length: +5",
        "Transfer-Encoding: gzip, chunked",
        "Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked",
        "Transfer-Encoding: chunked, identity",
        "Transfer-Encoding : chunked",
        "X: a\r\n Transfer-Encoding: chunked",
    ] {
        let mut client = gateway.connect();
        client.send_request("GET /first", &[]);
        client.send_bytes(format!("POST / HTTP/1.1\r\nHost: a\r\n{headers}\r\n\r\n0\r\n\r\nGET / HTTP/1.1\r\nHost: a\r\n\r\n"));
        assert_eq!(
            (client.read_response().get_status(), client.wait_for_close()),
            (400, true),
            "{headers}"
        );
    }
    assert!(upstream.get_requests().iter().all(|request| request.get_target() == "/first"));
    let malformed_request =
        "POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nabc\r\n0\r\n\r\n";
    assert_eq!(gateway.send_raw_request(malformed_request).get_refusal(), (400, "bad_body"));
}

#[test]
fn unread_body_is_discarded_and_never_parsed_as_a_request() {
    let gateway = Gateway::start("[[route]]\npath = '/a'\nrespond.body = 'ok'");
    let body = "GET /smuggled HTTP/1.1\r\nHost: a\r\n\r\n".repeat(1000);
    let mut client = gateway.connect();
    for (header, framed_body) in [
        (format!("Content-Length: {}", body.len()), body.clone()),
        ("Transfer-Encoding: chunked".into(), format!("{:x}\r\n{body}\r\n0\r\n\r\n", body.len())),
    ] {
        client.send_request_head("POST /a", &[&header]);
        assert_eq!(client.read_response().get_status(), 200);
        client.send_bytes(framed_body);
        assert_eq!(client.send_request("GET /a", &[]).get_status(), 200);
    }
    // This body may never be sent, and the next is not worth reading.
    for headers in
        [&["Content-Length: 5", "Expect: 100-continue"][..], &["Content-Length: 9000000"]]
    {
        let mut client = gateway.connect();
        client.send_request_head("POST /a", headers);
        assert_eq!(client.read_response().get_header("connection"), Some("close"));
    }
}

#[test]
fn pipelined_requests_get_responses_in_order() {
    let upstream = MockUpstream::new(|request| build_response(200, &[], request.get_target()));
    let gateway = Gateway::start_with_upstream(&upstream);
    let mut client = gateway.connect();
    client.send_bytes(
        (0..50)
            .map(|index| format!("GET /{index} HTTP/1.1\r\nHost: a\r\n\r\n"))
            .collect::<String>(),
    );
    for index in 0..50 {
        assert_eq!(client.read_response().get_body_text(), format!("/{index}"));
    }
}

#[test]
fn client_half_close_cancels_the_upstream_request() {
    let upstream_closed = Latch::default();
    let close_signal = upstream_closed.clone();
    let upstream = MockUpstream::with_handler(move |connection, _, _| {
        connection.wait_for_close();
        close_signal.open();
        false
    });
    let gateway = Gateway::start_with_upstream(&upstream);
    let socket = RawConnection::connect_tcp(gateway.address);
    RawConnection::from_transport(socket.try_clone().unwrap()).send_request_head("GET /", &[]);
    wait_until("the upstream receives the request", || upstream.count_requests() == 1);
    socket.shutdown(Shutdown::Write).unwrap();
    wait_until("the upstream connection closes", || upstream_closed.is_open());
    gateway.wait_for_metric("requests_total", "abandoned", 1.0);
}
