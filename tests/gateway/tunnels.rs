//! Tunnels created by an HTTP `Upgrade`.

use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::support::{
    CertificateAuthority, ConfigBuilder, Gateway, GatewayFixture, MockUpstream, RawConnection,
    build_response,
};

const UPGRADE_HEADERS: [&str; 2] = ["Connection: keep-alive, Upgrade", "Upgrade: websocket"];
const UPGRADE_RESPONSE_HEAD: &str =
    "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n";

/// Starts an upstream that sends `hi` in the same packet as its 101 response, then echoes its
/// input. It never responds to `/hang`.
pub(crate) fn start_tunnel_upstream() -> MockUpstream {
    MockUpstream::with_handler(|connection, head, _| {
        match (head.get_target(), head.get_header("upgrade")) {
            ("/hang", _) => connection.wait_for_close(),
            (_, None) => connection.send_bytes(build_response(200, &[], "plain")),
            _ => {
                connection.send_bytes(format!("{UPGRADE_RESPONSE_HEAD}hi"));
                while connection.read_bytes(1).is_some_and(|byte| connection.send_bytes(byte)) {}
                false
            }
        }
    })
}

pub(crate) fn open_tunnel(mut client: RawConnection, path: &str) -> RawConnection {
    let response = client.send_request(&format!("GET {path}"), &UPGRADE_HEADERS);
    assert_eq!((response.get_status(), response.get_header("upgrade")), (101, Some("websocket")));
    assert_eq!(
        (response.get_header("connection"), client.read_bytes(2)),
        (Some("upgrade"), Some(b"hi".into()))
    );
    client
}

pub(crate) fn is_tunnel_alive(tunnel: &mut RawConnection) -> bool {
    tunnel.send_bytes("ping") && tunnel.read_bytes(4) == Some(b"ping".into())
}

#[test]
fn tunnel_outlasts_the_request_timeout_and_closes_when_idle() {
    let upstream = start_tunnel_upstream();
    let gateway = ConfigBuilder::new(&upstream)
        .upstream("timeout = '1s'\nidle_timeout = '2s'\nconcurrency = 2")
        .start();
    let mut tunnel = open_tunnel(gateway.connect(), "/");
    let opened_at = Instant::now();
    assert_eq!(gateway.send_request("GET /hang", &UPGRADE_HEADERS).get_refusal(), (504, "timeout"));
    while opened_at.elapsed() < Duration::from_millis(2500) {
        assert!(is_tunnel_alive(&mut tunnel));
        std::thread::sleep(Duration::from_millis(50));
    }
    assert!(tunnel.wait_for_close());
}

#[test]
fn bytes_sent_with_the_handshake_are_not_lost() {
    let upstream = start_tunnel_upstream();
    let gateway = Gateway::start_with_upstream(&upstream);
    let mut client = gateway.connect();
    client.send_bytes(format!(
        "GET / HTTP/1.1\r\nHost: a\r\n{}\r\n\r\nearly",
        UPGRADE_HEADERS.join("\r\n")
    ));
    assert_eq!(
        (client.read_response().get_status(), client.read_bytes(7)),
        (101, Some(b"hiearly".into()))
    );
}

#[test]
fn h2c_upgrade_opens_no_tunnel() {
    let upstream = start_tunnel_upstream();
    let response = Gateway::start_with_upstream(&upstream)
        .send_request("GET /", &["Connection: Upgrade, HTTP2-Settings", "Upgrade: h2c"]);
    assert_eq!(response.get_body_text(), "plain");
}

#[test]
fn tunnel_delivers_what_precedes_a_close_without_close_notify() {
    const TUNNEL_COUNT: usize = 5;
    let (sender, receiver) = std::sync::mpsc::channel();
    let upstream = MockUpstream::with_handler(move |connection, _, _| {
        connection.send_bytes(format!("{UPGRADE_RESPONSE_HEAD}hi"));
        sender.send(connection.read_bytes(7)).is_err()
    });
    let fixture = GatewayFixture::new();
    let pki = CertificateAuthority::new();
    pki.write_certificate(&fixture.resolve_path("site"), "site.test");
    let tls_config = format!(
        "listen = {{ address = '{}', tls = true }}\ncertificate = [{{ cert = 'site.pem', key = 'site.key' }}]",
        fixture.address
    );
    let gateway = fixture.start(&ConfigBuilder::new(&upstream).global(&tls_config).build());
    for _ in 0..TUNNEL_COUNT {
        let mut tunnel = open_tunnel(pki.connect_tls(gateway.address, "site.test").0, "/");
        // The gateway must find the data and the close in one poll.
        gateway.send_signal(Signal::STOP);
        tunnel.send_bytes("goodbye");
        drop(tunnel);
        gateway.send_signal(Signal::CONT);
        assert_eq!(receiver.recv().unwrap().as_deref(), Some(&b"goodbye"[..]));
    }
}
