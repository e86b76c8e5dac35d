//! Early hints (status 103) from an upstream.

use crate::support::{ConfigBuilder, Gateway, Latch, MockUpstream, build_response};

#[test]
fn early_hints_reach_an_http_1_1_client_before_the_final_response() {
    let latch = Latch::default();
    let final_response_latch = latch.clone();
    let upstream = MockUpstream::with_handler(move |connection, _, _| {
        connection
            .send_bytes("HTTP/1.1 103 Early Hints\r\nLink: </a.css>\r\nKeep-Alive: max=1\r\n\r\n");
        final_response_latch.wait();
        connection.send_bytes(build_response(200, &["Cache-Control: max-age=60"], "page"))
    });
    let gateways = ["", "cache = {}"]
        .map(|route_keys| ConfigBuilder::new(&upstream).route(route_keys).start());
    let mut clients = gateways.each_ref().map(Gateway::connect);
    for client in &mut clients {
        let hints = client.send_request("GET /", &[]);
        assert_eq!(
            (hints.get_status(), &hints.headers[..]),
            (103, &[("link".into(), "</a.css>".into())][..])
        );
    }
    latch.open();
    for client in &mut clients {
        assert_eq!(client.read_response().get_body_text(), "page");
    }
    let hit = clients[1].send_request("GET /", &[]);
    assert_eq!((hit.get_status(), hit.get_header("link")), (200, None));
    assert_eq!(gateways[0].send_raw_request("GET / HTTP/1.0\r\n\r\n").get_status(), 200);
}

#[test]
fn early_hints_obey_header_removal_and_are_not_sent_to_another_proxy() {
    let upstream = MockUpstream::with_handler(|connection, _, _| {
        connection.send_bytes("HTTP/1.1 103 Early Hints\r\nLink: </a>\r\nX-Internal: 1\r\n\r\n");
        connection.send_bytes(build_response(200, &[], ""))
    });
    let config = ConfigBuilder::new(&upstream).route("response_headers.remove = 'x-internal'");
    let gateway = config.start();
    let hints = gateway.get("/");
    assert_eq!((hints.get_status(), hints.get_header("x-internal")), (103, None));
    assert_eq!(gateway.send_request("GET /", &["X-Forwarded-For: ::1"]).get_status(), 200);

    let gateway = config.global("clients.interim_responses = false").start();
    assert_eq!(gateway.get("/").get_status(), 200);
}
