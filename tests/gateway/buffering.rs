//! The buffering of request and response bodies, and its budget.

use std::io::Read;

use crate::bodies::generate_body;
use crate::interop::start_gunicorn;
use crate::support::{
    ConfigBuilder, Gateway, GatewayFixture, HttpMessage, MockUpstream, RawConnection,
    build_response, build_seawall_command, wait_until,
};

fn start_upload(
    gateway: &Gateway,
    headers: &[&str],
    body: &[u8],
    sent_bytes: usize,
) -> RawConnection {
    let mut client = gateway.connect();
    let length = format!("Content-Length: {}", body.len());
    client.send_request_head("POST /echo", &[headers, &[&length]].concat());
    client.send_bytes(&body[..sent_bytes]);
    client
}

fn start_chunked_upload(gateway: &Gateway, first_chunk: &[u8]) -> RawConnection {
    let mut client = gateway.connect();
    client.send_request_head("POST /echo", &["Transfer-Encoding: chunked"]);
    send_chunk(&mut client, first_chunk);
    client
}

/// An empty `chunk` ends the body.
fn send_chunk(client: &mut RawConnection, chunk: &[u8]) {
    client.send_bytes([format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat());
}

fn send_chunked_upload(gateway: &Gateway, body: &[u8]) -> HttpMessage {
    let mut client = start_chunked_upload(gateway, body);
    send_chunk(&mut client, &[]);
    client.read_response()
}

/// One client's share is 128 KiB of memory and 512 KiB of disk.
const SMALL_BUFFERS: &str = "buffers = { memory = '1MiB', disk = '2MiB' }";

fn start_without_disk(upstream: &MockUpstream, global_keys: &str) -> Gateway {
    let fixture = GatewayFixture::new();
    fixture.write_config(&ConfigBuilder::new(upstream).global(global_keys).build());
    fixture.start_with_command(
        build_seawall_command().args(["run", "-c", "seawall.toml"]).env("TMPDIR", "/nonexistent"),
    )
}

fn wait_for_buffered_bytes(gateway: &Gateway, min_bytes: usize) {
    wait_until("the uploads are buffered", || get_buffered_bytes(gateway, "") >= min_bytes);
}

fn get_buffered_bytes(gateway: &Gateway, medium: &str) -> usize {
    gateway.get_metric("buffered_bytes", medium) as usize
}

#[test]
fn slow_clients_hold_no_worker_of_gunicorn() {
    let (_app, address) = start_gunicorn("--workers");
    let gateway = Gateway::start_with_upstream(&address);
    let body = generate_body(200_000);
    let uploads: Vec<_> = (0..25).map(|_| start_upload(&gateway, &[], &body, 100_000)).collect();
    let start_download = |_| {
        let mut client = gateway.connect();
        client.send_request_head("GET /download", &[]);
        let head = client.read_head().unwrap();
        (client, head)
    };
    let downloads: Vec<_> = (0..25).map(start_download).collect();

    for _ in 0..50 {
        assert_eq!(gateway.get("/").get_status(), 200);
    }

    for (mut client, head) in downloads {
        assert_eq!(client.read_body(head).body.len(), 8 << 20);
    }
    for mut client in uploads {
        client.send_bytes(&body[100_000..]);
        assert!(client.read_response().get_body_text().contains(r#""length": 200000"#));
    }
    gateway.wait_for_metric("buffered_bytes", "", 0.0);
}

#[test]
fn chunked_upload_arrives_with_a_length_and_can_be_resent() {
    let failing = MockUpstream::with_status(503);
    let upstream = MockUpstream::start_echo();
    let gateway = ConfigBuilder::with_endpoints(&[&failing, &upstream])
        .global("buffers.memory = '1MiB'")
        .upstream("balance = 'round-robin'")
        .start();
    for length in [0, 5, 70_000, 3_000_000, 3_000_001] {
        let body = generate_body(length);
        let mut client = gateway.connect();
        client.send_request_head("PUT /", &["Transfer-Encoding: chunked"]);
        for chunk in body.chunks(40_001).chain([&[][..]]) {
            send_chunk(&mut client, chunk);
        }
        assert!(client.read_response().body == body, "{length}");
        assert_eq!(
            upstream.get_last_request().get_header("content-length"),
            Some(&*length.to_string())
        );
    }
    assert!(failing.count_requests() > 0);
}

#[test]
fn one_client_takes_only_its_share_and_every_upload_finishes() {
    let upstream = MockUpstream::start_echo();
    let gateway = ConfigBuilder::new(&upstream)
        .global("buffers = { memory = '1MiB', disk = '2MiB' }\ntrusted_proxies = '127.0.0.0/8'")
        .start();
    let body = generate_body(300_000);
    let uploads: Vec<_> = (0..12).map(|_| start_upload(&gateway, &[], &body, 100_000)).collect();
    wait_until("the client has used up its share", || upstream.count_requests() == 1);
    assert!(get_buffered_bytes(&gateway, "memory") <= 128 << 10);
    assert!(get_buffered_bytes(&gateway, "disk") <= 512 << 10);

    let mut other_client =
        start_upload(&gateway, &["X-Forwarded-For: 10.0.0.1"], &body, body.len());
    assert!(other_client.read_response().body == body);
    assert_eq!(upstream.count_requests(), 2);

    std::thread::scope(|scope| {
        for mut client in uploads {
            let body = &body;
            scope.spawn(move || {
                client.send_bytes(&body[100_000..]);
                assert!(client.read_response().body == *body);
            });
        }
    });
    gateway.wait_for_metric("buffered_bytes", "", 0.0);
}

#[test]
fn bodies_are_streamed_when_the_temporary_file_fails() {
    let upstream = MockUpstream::start_echo();
    let gateway = start_without_disk(&upstream, SMALL_BUFFERS);
    let body = generate_body(9_000_000);
    assert!(start_upload(&gateway, &[], &body, body.len()).read_response().body == body);
    gateway.wait_for_log("cannot buffer in /nonexistent");
}

#[test]
fn chunked_upload_waits_for_space_that_another_request_holds_and_is_never_streamed() {
    let upstream = MockUpstream::start_echo();
    let start_with_disk =
        |upstream: &MockUpstream, keys: &str| ConfigBuilder::new(upstream).global(keys).start();
    let keys = format!("{SMALL_BUFFERS}\nclients.stall_timeout = '2s'");
    for (gateway, held_bytes) in [
        (start_with_disk(&upstream, &keys), 560_000),
        (start_without_disk(&upstream, &keys), 60_000),
    ] {
        assert_eq!(gateway.get("/").get_status(), 200);
        let request_count = upstream.count_requests();
        let mut holder = start_chunked_upload(&gateway, &generate_body(held_bytes));
        wait_for_buffered_bytes(&gateway, held_bytes);
        // With a full segment, the holder would wait for space too, and be dropped as deadlocked.
        send_chunk(&mut holder, b"x");
        wait_for_buffered_bytes(&gateway, held_bytes + 1);
        let body = generate_body(if held_bytes > 100_000 { 200_000 } else { 70_000 });
        let response = std::thread::scope(|scope| {
            let upload = scope.spawn(|| send_chunked_upload(&gateway, &body));
            wait_until("the upload has a response", || {
                send_chunk(&mut holder, b"x");
                upload.is_finished()
            });
            upload.join().unwrap()
        });
        assert_eq!(response.get_refusal(), (503, "buffer_full"));
        assert_eq!(upstream.count_requests(), request_count);

        let mut waiter = start_chunked_upload(&gateway, &body);
        send_chunk(&mut waiter, &[]);
        drop(holder);
        assert!(waiter.read_response().body == body);
        assert!(upstream.get_last_request().get_header("content-length").is_some());
    }
}

#[test]
fn chunked_uploads_that_block_each_other_do_not_wait_for_the_timeout() {
    let upstream = MockUpstream::start_echo();
    let keys = format!("{SMALL_BUFFERS}\nclients.stall_timeout = '1h'");
    let gateway = ConfigBuilder::new(&upstream).global(&keys).start();
    let body = generate_body(500_000);
    let (first_part, second_part) = body.split_at(170_000);
    let uploads = [(); 3].map(|()| start_chunked_upload(&gateway, first_part));
    wait_for_buffered_bytes(&gateway, 3 * first_part.len());
    let responses = std::thread::scope(|scope| {
        let threads = uploads.map(|mut client| {
            scope.spawn(move || {
                send_chunk(&mut client, second_part);
                send_chunk(&mut client, &[]);
                client.read_response()
            })
        });
        threads.map(|thread| thread.join().unwrap())
    });
    let (served, rejected): (Vec<_>, Vec<_>) =
        responses.iter().partition(|response| response.body == body);
    assert!(!served.is_empty());
    assert!(rejected.iter().all(|response| response.get_refusal() == (503, "buffer_full")));
    assert_eq!(upstream.count_requests(), served.len());
    assert_eq!(upstream.get_last_request().get_header("content-length"), Some("500000"));
    gateway.wait_for_metric("buffered_bytes", "", 0.0);
}

#[test]
fn chunked_upload_that_can_never_fit_is_streamed_once_the_upstream_has_responded() {
    let upstream = MockUpstream::start_echo();
    for (gateway, length) in [
        (ConfigBuilder::new(&upstream).global(SMALL_BUFFERS).start(), 700_000),
        (start_without_disk(&upstream, SMALL_BUFFERS), 200_000),
    ] {
        let body = generate_body(length);
        assert_eq!(send_chunked_upload(&gateway, &body).get_refusal(), (411, "length_required"));
        assert_eq!(gateway.get("/").get_status(), 200);
        gateway.reload_config(&ConfigBuilder::new(&upstream).global(SMALL_BUFFERS).build());
        assert!(send_chunked_upload(&gateway, &body).body == body);
        assert_eq!(upstream.get_last_request().get_header("transfer-encoding"), Some("chunked"));
    }
    assert_eq!(upstream.count_requests(), 4);
}

#[test]
fn chunked_upload_that_can_never_fit_gets_411_if_an_endpoint_is_gunicorn() {
    let (_app, address) = start_gunicorn("--workers");
    let other_endpoint = MockUpstream::start_echo();
    let gateway = ConfigBuilder::with_endpoints(&[&address, &other_endpoint])
        .global(SMALL_BUFFERS)
        .upstream("balance = 'round-robin'")
        .start();
    wait_until("both endpoints have responded", || {
        gateway.get("/").get_header("server") == Some("gunicorn")
            && other_endpoint.count_requests() > 0
    });
    let body = generate_body(700_000);
    let response = send_chunked_upload(&gateway, &body);
    assert_eq!(response.get_refusal(), (411, "length_required"));
    for expected in ["WSGI", "Content-Length", "buffers.disk", "buffering = 'off'"] {
        assert!(response.get_body_text().contains(expected), "{response:?}");
    }
    assert_eq!(start_upload(&gateway, &[], &body, body.len()).read_response().get_status(), 200);
    assert_eq!(send_chunked_upload(&gateway, &body[..500_000]).get_status(), 200);
}

#[test]
fn slow_reader_gets_every_byte_and_then_the_truncation() {
    let body = generate_body(20_000_000);
    let response = build_response(200, &[], &body);
    let upstream = MockUpstream::with_handler(move |connection, _, _| {
        connection.send_bytes(&response[..response.len() - 1]);
        false
    });
    let gateway = ConfigBuilder::new(&upstream).global("buffers.memory = '8MiB'").start();
    let mut client = gateway.connect();
    client.send_request_head("GET /", &[]);
    client.read_head().unwrap();
    gateway.wait_for_metric("requests_total", "service_error", 1.0);
    assert!(get_buffered_bytes(&gateway, "disk") > 0);
    let mut received = Vec::new();
    client.reader.read_to_end(&mut received).unwrap();
    assert!(received == body[..body.len() - 1]);
}

#[test]
fn stalled_readers_of_cache_fills_keep_no_more_than_the_budgets() {
    let response = build_response(200, &["Cache-Control: max-age=60"], vec![0; 7 << 20]);
    let upstream =
        MockUpstream::with_handler(move |connection, _, _| connection.send_bytes(&response));
    let gateway = ConfigBuilder::new(&upstream)
        .global("cache.memory = '64MiB'\nbuffers.memory = '32MiB'")
        .route("cache = {}")
        .start();
    let baseline_bytes = gateway.read_resident_bytes();
    let start_download = |index| {
        let mut client = gateway.connect();
        client.send_request_head(&format!("GET /{index}"), &[]);
        client.read_head().unwrap();
        client
    };
    let _clients: Vec<_> = (0..60).map(start_download).collect();
    gateway.wait_for_metric("requests_total", "served", 60.0);
    wait_until("the freed memory is returned", || {
        gateway.read_resident_bytes() < baseline_bytes + (180 << 20)
    });
}

#[test]
fn max_body_gives_413_before_the_upstream_sees_anything() {
    let upstream = MockUpstream::start_echo();
    let routes =
        "[[route]]\npath = '/large'\nupstream = 'app'\nmax_body = '1KiB'\nbuffering = 'off'";
    let gateway =
        ConfigBuilder::new(&upstream).global("clients.max_body = '10B'").route(routes).start();
    let send_chunked = |path: &str, length: usize| {
        let mut client = gateway.connect();
        client.send_request_head(&format!("POST {path}"), &["Transfer-Encoding: chunked"]);
        client.send_bytes(format!("{length:x}\r\n{}\r\n0\r\n\r\n", "x".repeat(length)));
        client.read_response().get_status()
    };
    let mut client = start_upload(&gateway, &["Expect: 100-continue"], &[0; 11], 0);
    assert_eq!(client.read_response().get_refusal(), (413, "body_too_large"));
    assert_eq!(send_chunked("/", 11), 413);
    assert_eq!(upstream.count_requests(), 0);
    assert_eq!(
        [send_chunked("/", 10), send_chunked("/large", 1024), send_chunked("/large", 1025)],
        [200, 200, 413]
    );
}

#[test]
fn stalled_uploads_hold_no_memory_outside_the_budget() {
    const CLIENT_COUNT: usize = 200;
    const SENT_BYTES: usize = 1 << 20;
    let upstream = MockUpstream::start_echo();
    let gateway = ConfigBuilder::new(&upstream).global("buffers.memory = '8MiB'").start();
    let initial_bytes = gateway.read_resident_bytes();
    let start_upload = |_| {
        let mut client = gateway.connect();
        client.send_request_head("POST /", &["Content-Length: 2000000"]);
        client.send_bytes(vec![0; SENT_BYTES]);
        client
    };
    let _clients: Vec<_> = (0..CLIENT_COUNT).map(start_upload).collect();
    wait_for_buffered_bytes(&gateway, CLIENT_COUNT * SENT_BYTES);
    wait_until("the read buffers are released", || {
        gateway.read_resident_bytes().saturating_sub(initial_bytes) < 24 << 20
    });
}

#[test]
fn stalled_readers_hold_little_memory_outside_the_budget() {
    const CLIENT_COUNT: usize = 100;
    const BUDGET_BYTES: usize = 4 << 20;
    const MAX_CONNECTION_BYTES: usize = 128 << 10;
    let body = generate_body(16 << 20);
    let response = build_response(200, &[], &body);
    let upstream =
        MockUpstream::with_handler(move |connection, _, _| connection.send_bytes(&response));
    for buffering in ["", "buffering = 'off'"] {
        let gateway = ConfigBuilder::new(&upstream)
            .global("buffers = { memory = '4MiB', disk = '2MiB' }")
            .route(buffering)
            .start();
        assert!(gateway.get("/").body == body);
        let initial_bytes = gateway.read_resident_bytes();
        let start_download = |_| {
            let mut client = gateway.connect();
            client.send_request_head("GET /", &[]);
            let head = client.read_head().unwrap();
            (client, head)
        };
        let mut downloads: Vec<_> = (0..CLIENT_COUNT).map(start_download).collect();
        wait_for_buffered_bytes(&gateway, BUDGET_BYTES / 2);
        assert!(gateway.get("/").body == body);
        wait_until("the resident memory is within the budget", || {
            let added_bytes = gateway.read_resident_bytes().saturating_sub(initial_bytes);
            added_bytes < BUDGET_BYTES + CLIENT_COUNT * MAX_CONNECTION_BYTES
        });
        assert!(get_buffered_bytes(&gateway, "memory") <= BUDGET_BYTES);

        for (mut client, head) in [downloads.remove(0), downloads.pop().unwrap()] {
            assert!(client.read_body(head).body == body);
        }
        drop(downloads);
        gateway.wait_for_metric("buffered_bytes", "", 0.0);
    }
}
