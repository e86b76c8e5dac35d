//! HTTP/2 with Node.js and nginx as peers.

use std::net::SocketAddr;
use std::process::Command;

use crate::support::{
    ChildGuard, ConfigBuilder, GatewayFixture, Nginx, allocate_address, capture_stdout,
    run_concurrently, wait_until,
};

fn build_node_command(mode: &str, address: SocketAddr) -> Command {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/gateway/interop/http2_peer.mjs");
    let mut command = Command::new("node");
    command.args([script, mode, &address.ip().to_string(), &address.port().to_string()]);
    command
}

#[test]
fn node_streams_survive_a_low_stream_limit_cancellations_and_small_messages() {
    let address = allocate_address();
    let _server = ChildGuard::spawn_server(&mut build_node_command("serve", address), address);
    let gateway = ConfigBuilder::new(&address)
        .upstream("protocol = 'http2'\nconcurrency = 1000")
        .route("buffering = 'off'")
        .start();
    let output = capture_stdout(&mut build_node_command("call", gateway.address));
    assert_eq!(output, "open 100\n</a.css> 60000\n");
}

#[test]
fn writes_run_once_when_nginx_ends_each_connection_after_a_few_requests() {
    const CLIENT_COUNT: usize = 8;
    const REQUEST_COUNT: usize = 25;
    let address = allocate_address();
    let config = format!(
        "server {{ listen {address} http2; keepalive_requests 10; access_log log; return 200; }}"
    );
    let nginx = Nginx::start(GatewayFixture::new(), address, &config);
    let gateway = ConfigBuilder::new(&address).upstream("protocol = 'http2'").start();
    run_concurrently(CLIENT_COUNT, |_| {
        let mut client = gateway.connect();
        for _ in 0..REQUEST_COUNT {
            assert_eq!(client.send_request_with_body("POST /", &[], b"order").get_status(), 200);
        }
    });
    wait_until("nginx has logged each write once", || {
        nginx.fixture.read_file("log").lines().count() == CLIENT_COUNT * REQUEST_COUNT
    });
}
