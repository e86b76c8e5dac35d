//! Coalesced requests stream the response body while its cache fill is in progress.

use super::coalescing::start_get_request;
use super::{build_cache_config, is_hit, start_caching_gateway};
use crate::support::redis::Deployment;
use crate::support::{
    ConfigBuilder, Gateway, HttpMessage, Latch, MockUpstream, RawConnection, start_fleet,
    wait_until,
};

const HALF_BODY_BYTES: usize = 1536 * 1024;

#[derive(Clone, Copy, PartialEq)]
enum Framing {
    Length,
    Chunked,
    /// The connection closes after the first half.
    Truncated,
}

fn build_body() -> Vec<u8> {
    (0..2 * HALF_BODY_BYTES).map(|index| (index % 251) as u8).collect()
}

/// Sends the first half of the body immediately, and the second when the latch opens.
fn start_slow_upstream(framing: Framing) -> (MockUpstream, Latch) {
    let latch = Latch::default();
    let handler_latch = latch.clone();
    let upstream = MockUpstream::with_handler(move |connection, request, _| {
        let body = build_body();
        let framing_header = match framing {
            Framing::Length => format!("Content-Length: {}", body.len()),
            _ => "Transfer-Encoding: chunked".into(),
        };
        let language = request.get_header("accept-language").unwrap_or("none");
        connection.send_bytes(format!(
            "HTTP/1.1 200 OK\r\nCache-Control: max-age=60\r\nVary: Accept-Language\r\n\
             Content-Language: {language}\r\nETag: \"1\"\r\n{framing_header}\r\n\r\n"
        ));
        let mut send = |data: &[u8]| match framing {
            Framing::Length => connection.send_bytes(data),
            _ => connection
                .send_bytes([format!("{:x}\r\n", data.len()).as_bytes(), data, b"\r\n"].concat()),
        };
        send(&body[..HALF_BODY_BYTES]);
        handler_latch.wait();
        framing != Framing::Truncated && send(&body[HALF_BODY_BYTES..]) && send(b"")
    });
    (upstream, latch)
}

/// A request whose response head has arrived.
struct OpenResponse {
    client: RawConnection,
    head: HttpMessage,
}

impl OpenResponse {
    fn send_request(gateway: &Gateway, headers: &[&str]) -> Self {
        let mut client = start_get_request(gateway, headers);
        let head = client.read_head().expect("expected a response head");
        Self { client, head }
    }

    fn read_body(mut self) -> HttpMessage {
        self.client.read_body(self.head)
    }
}

/// Reads the bodies in parallel, because the slowest reader limits an oversized body's rate.
fn read_bodies(responses: Vec<OpenResponse>) -> Vec<HttpMessage> {
    let spawn_reader = |response: OpenResponse| std::thread::spawn(|| response.read_body());
    let readers: Vec<_> = responses.into_iter().map(spawn_reader).collect();
    readers.into_iter().map(|reader| reader.join().unwrap()).collect()
}

#[test]
fn waiting_requests_get_the_head_and_the_first_bytes_before_the_fill_ends() {
    let (upstream, latch) = start_slow_upstream(Framing::Length);
    let gateway = start_caching_gateway(&upstream, "");
    let expected = build_body();
    let mut responses = [(); 10].map(|()| OpenResponse::send_request(&gateway, &[]));
    for response in &mut responses {
        assert!(
            response.client.read_bytes(HALF_BODY_BYTES).unwrap() == expected[..HALF_BODY_BYTES]
        );
    }
    assert_eq!(upstream.count_requests(), 1);
    latch.open();
    for response in &mut responses {
        assert!(
            response.client.read_bytes(HALF_BODY_BYTES).unwrap() == expected[HALF_BODY_BYTES..]
        );
    }
    wait_until("the response is stored", || is_hit(&gateway.get("/")));
    assert_eq!(upstream.count_requests(), 1);
}

#[test]
fn ranges_conditions_and_variants_apply_to_a_fill_in_progress() {
    let (upstream, latch) = start_slow_upstream(Framing::Length);
    let gateway = start_caching_gateway(&upstream, "");
    let expected = build_body();
    let leader = gateway.send_request("GET /", &["Range: bytes=10-19"]);
    assert_eq!((leader.get_status(), &leader.body[..]), (206, &expected[10..20]));
    assert_eq!(gateway.send_request("GET /", &["If-None-Match: \"1\""]).get_status(), 304);
    let suffix = OpenResponse::send_request(&gateway, &["Range: bytes=-5"]);
    let german = [(); 3].map(|()| OpenResponse::send_request(&gateway, &["Accept-Language: de"]));
    assert!(
        german.iter().all(|response| response.head.get_header("content-language") == Some("de"))
    );
    assert_eq!(upstream.count_requests(), 2);
    latch.open();
    assert_eq!(suffix.read_body().body, expected[expected.len() - 5..]);
}

#[test]
fn every_reader_gets_the_complete_body_when_it_exceeds_max_body() {
    let (upstream, latch) = start_slow_upstream(Framing::Chunked);
    let gateway = Gateway::start(&build_cache_config(&upstream, "cache.max_body = '2MiB'", ""));
    let mut responses: Vec<_> = (0..5).map(|_| OpenResponse::send_request(&gateway, &[])).collect();
    // The leader disconnects.
    responses.remove(0);
    latch.open();
    for response in read_bodies(responses) {
        assert!(response.is_complete && response.body == build_body());
    }
    assert_eq!(upstream.count_requests(), 1);
    assert!(!is_hit(&gateway.get("/")));
}

#[test]
fn a_truncated_fill_is_truncated_for_every_reader_and_not_stored() {
    let (upstream, latch) = start_slow_upstream(Framing::Truncated);
    let gateway = start_caching_gateway(&upstream, "");
    let responses = (0..3).map(|_| OpenResponse::send_request(&gateway, &[])).collect();
    latch.open();
    assert!(read_bodies(responses).iter().all(|response| !response.is_complete));
    assert!(!is_hit(&gateway.get("/")));
}

#[test]
fn each_gateway_of_a_fleet_makes_one_request_for_a_slow_body() {
    let (upstream, latch) = start_slow_upstream(Framing::Length);
    let redis = Deployment::start_standalone();
    let gateways = start_fleet::<2>(&redis, &build_cache_config(&upstream, "", ""));
    let mut clients: Vec<_> =
        (0..10).map(|index| start_get_request(&gateways[index % 2], &[])).collect();
    assert!(clients.iter_mut().all(|client| client.read_head().is_some()));
    assert_eq!(upstream.count_requests(), 2);
    latch.open();
}

#[test]
fn a_stalled_reader_of_an_oversized_body_does_not_block_the_others() {
    // Larger than the socket buffers of the stalled client.
    const CHUNK_COUNT: usize = 64;
    let latch = Latch::default();
    let body_latch = latch.clone();
    let upstream = MockUpstream::with_handler(move |connection, _, _| {
        connection.send_bytes(
            "HTTP/1.1 200 OK\r\nCache-Control: max-age=60\r\nTransfer-Encoding: chunked\r\n\r\n",
        );
        body_latch.wait();
        let chunk = [&b"100000\r\n"[..], &vec![0; 1 << 20], b"\r\n"].concat();
        (0..CHUNK_COUNT).all(|_| connection.send_bytes(&chunk))
            && connection.send_bytes("0\r\n\r\n")
    });
    let gateway = ConfigBuilder::new(&upstream).route("cache = {}\nbuffering = 'off'").start();
    let [stalled, active] = [(); 2].map(|()| OpenResponse::send_request(&gateway, &[]));
    latch.open();
    assert_eq!(read_bodies(vec![active])[0].body.len(), CHUNK_COUNT << 20);
    assert!(!read_bodies(vec![stalled])[0].is_complete);
    assert_eq!(upstream.count_requests(), 1);
}
