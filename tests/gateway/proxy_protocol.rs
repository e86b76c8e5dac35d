//! The PROXY protocol, by which a load balancer passes on the client's address.

use crate::support::{ConfigBuilder, Gateway, GatewayFixture, MockUpstream};

fn start_with_proxy_protocol(upstream: &MockUpstream, trusted_proxies: &str) -> Gateway {
    let fixture = GatewayFixture::new();
    let global_keys = format!(
        "listen = {{ address = '{}', proxy_protocol = true }}\ntrusted_proxies = '{trusted_proxies}'",
        fixture.address
    );
    fixture.start(&ConfigBuilder::new(upstream).global(&global_keys).build())
}

#[test]
fn proxy_protocol_v1_and_v2_set_the_client_address_under_any_fragmentation() {
    let upstream = MockUpstream::start_echo();
    let gateway = start_with_proxy_protocol(&upstream, "127.0.0.1");
    let build_v2_header = |payload: &[u8]| [b"\r\n\r\n\0\r\nQUIT\n", payload].concat();
    for (header, expected_address) in [
        (b"PROXY TCP4 198.51.100.7 192.0.2.1 5000 80\r\n".to_vec(), "198.51.100.7"),
        (b"PROXY TCP6 2001:db8::7 2001:db8::1 5000 80\r\n".to_vec(), "2001:db8::7"),
        (b"PROXY UNKNOWN\r\n".to_vec(), "127.0.0.1"),
        (
            build_v2_header(&[0x21, 0x11, 0, 12, 198, 51, 100, 8, 192, 0, 2, 1, 1, 2, 0, 80]),
            "198.51.100.8",
        ),
        (build_v2_header(&[0x20, 0, 0, 0]), "127.0.0.1"),
    ] {
        let bytes = [&header[..], b"GET / HTTP/1.1\r\nHost: a\r\n\r\n"].concat();
        for fragment_size in [1, bytes.len()] {
            let mut connection = gateway.connect();
            for fragment in bytes.chunks(fragment_size) {
                connection.send_bytes(fragment);
                std::thread::yield_now();
            }
            assert_eq!(connection.read_response().get_status(), 200);
            assert_eq!(
                upstream.get_last_request().get_header("x-forwarded-for"),
                Some(expected_address)
            );
        }
    }
}

#[test]
fn proxy_protocol_v2_tells_whether_the_client_uses_tls() {
    let upstream = MockUpstream::start_echo();
    let gateway = start_with_proxy_protocol(&upstream, "127.0.0.1");
    for (client_flags, expected_scheme) in [(1, "https"), (0, "http")] {
        let addresses = [0x21, 0x11, 0, 20, 198, 51, 100, 8, 192, 0, 2, 1, 1, 2, 0, 80];
        let ssl_field = [0x20, 0, 5, client_flags, 0, 0, 0, 0];
        let mut connection = gateway.connect();
        connection.send_bytes([&b"\r\n\r\n\0\r\nQUIT\n"[..], &addresses, &ssl_field].concat());
        connection.send_request("GET /", &[]);
        let request = upstream.get_last_request();
        assert_eq!(request.get_header("x-forwarded-proto"), Some(expected_scheme));
    }
}

#[test]
fn proxy_protocol_header_is_required_and_accepted_only_from_trusted_proxies() {
    let upstream = MockUpstream::start_echo();
    for (trusted_proxies, header) in
        [("127.0.0.1", ""), ("10.0.0.1", "PROXY TCP4 10.0.0.1 10.0.0.2 1 2\r\n")]
    {
        let gateway = start_with_proxy_protocol(&upstream, trusted_proxies);
        let mut connection = gateway.connect();
        connection.send_bytes(format!("{header}GET / HTTP/1.1\r\nHost: a\r\n\r\n"));
        assert!(connection.wait_for_close());
    }
    assert_eq!(upstream.count_requests(), 0);
}
