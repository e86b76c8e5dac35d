//! The compression of responses.

use std::io::Read;

use crate::support::{ConfigBuilder, Gateway, Latch, MockUpstream, build_response, wait_until};

const CODINGS: [&str; 3] = ["gzip", "br", "zstd"];

fn create_decoder<'a>(coding: &str, input: &'a [u8]) -> Box<dyn Read + 'a> {
    match coding {
        "gzip" => Box::new(flate2::read::GzDecoder::new(input)),
        "br" => Box::new(brotli::Decompressor::new(input, 4096)),
        _ => Box::new(zstd::Decoder::new(input).unwrap()),
    }
}

fn generate_text(line_count: usize) -> String {
    (0..line_count).map(|index| format!("<li>item {index}</li>\n")).collect()
}

/// Responds to `/LINE_COUNT` with the header that the request has in `X-Reply`.
fn start_gateway(route: &str) -> (Gateway, MockUpstream) {
    let upstream = MockUpstream::new(|request| {
        let extra_header = request.get_header("x-reply").unwrap_or("Content-Type: text/html");
        let headers = [
            extra_header,
            "Content-Type: text/html",
            "ETag: \"v1\"",
            "Vary: X-Reply",
            "Cache-Control: max-age=60",
        ];
        build_response(200, &headers, generate_text(request.get_target()[1..].parse().unwrap()))
    });
    (ConfigBuilder::new(&upstream).global("compression = true").route(route).start(), upstream)
}

#[test]
fn each_coding_decodes_to_the_original_with_and_without_the_cache() {
    for route in ["", "cache = {}"] {
        let (gateway, upstream) = start_gateway(route);
        for line_count in [50, 60_000] {
            for coding in CODINGS.repeat(3) {
                let send_request = || {
                    gateway.send_request(
                        &format!("GET /{line_count}"),
                        &[&format!("Accept-Encoding: {coding}")],
                    )
                };
                let mut response = send_request();
                // On a busy machine, the gateway backs off for a moment.
                wait_until("the response is compressed", || {
                    if response.get_header("content-encoding").is_none() {
                        response = send_request();
                    }
                    response.get_header("content-encoding") == Some(coding)
                });
                let text = std::io::read_to_string(create_decoder(coding, &response.body)).unwrap();
                assert!(text == generate_text(line_count));
                assert!(response.body.len() < text.len() / 3);
                assert_eq!(response.get_header("etag"), Some("W/\"v1\""));
                assert_eq!(response.get_header_values("vary"), ["X-Reply", "Accept-Encoding"]);
            }
        }
        assert_eq!(upstream.count_requests() == 2, !route.is_empty());
    }
}

#[test]
fn cached_response_is_compressed_once() {
    let (gateway, _upstream) = start_gateway("cache = {}");
    let send_request = |headers: &[&str]| {
        gateway.send_request("GET /60000", &[headers, &["Accept-Encoding: gzip"]].concat())
    };
    // Only a stored result of this size has a length.
    wait_until("the compressed body is stored", || {
        let response = send_request(&[]);
        response.get_header("content-encoding").is_some()
            && response.get_header("content-length").is_some()
    });
    let not_modified = send_request(&["If-None-Match: W/\"v1\""]);
    assert_eq!(
        (not_modified.get_status(), not_modified.get_header("etag")),
        (304, Some("W/\"v1\""))
    );
    assert_eq!(send_request(&["Range: bytes=0-3"]).get_body_text(), "<li>");
}

#[test]
fn some_responses_are_left_alone() {
    let (gateway, _upstream) = start_gateway("");
    for (line_count, header) in [
        (2, "Accept: */*"),
        (50, "X-Reply: Content-Type: image/png"),
        (50, "X-Reply: Cache-Control: no-transform"),
        (50, "X-Reply: Content-Encoding: custom"),
        (50, "Accept-Encoding: gzip;q=0"),
    ] {
        let response =
            gateway.send_request(&format!("GET /{line_count}"), &["Accept-Encoding: gzip", header]);
        assert_eq!(
            (response.get_body_text(), response.get_header("etag")),
            (generate_text(line_count), Some("\"v1\""))
        );
    }
}

#[test]
fn event_is_decodable_before_its_stream_ends() {
    let latch = Latch::default();
    let upstream_latch = latch.clone();
    let upstream = MockUpstream::with_handler(move |connection, _, _| {
        connection
            .send_bytes("HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n\r\ndata: 1\n\n");
        upstream_latch.wait();
        false
    });
    let gateway = ConfigBuilder::new(&upstream).route("compression = true").start();
    for coding in CODINGS {
        let mut client = gateway.connect();
        wait_until("the stream is compressed", || {
            client = gateway.connect();
            client.send_request_head("GET /", &[&format!("Accept-Encoding: {coding}")]);
            client.read_head().unwrap().get_header("content-encoding") == Some(coding)
        });
        let mut received = Vec::new();
        let mut event = [0; 9];
        while create_decoder(coding, &received).read_exact(&mut event).is_err() {
            received.extend(client.read_chunk().unwrap());
        }
        assert_eq!(&event, b"data: 1\n\n");
    }
    latch.open();
}
