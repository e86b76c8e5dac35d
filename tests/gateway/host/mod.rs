//! The gateway and its host: full and hung disks, clock steps, and the service manager.

mod clock;
mod full_disk;
mod hung_io;
mod notify;

use std::net::SocketAddr;
use std::process::Command;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::Value;

use crate::support::{
    Gateway, GatewayFixture, HttpMessage, MockUpstream, RawConnection, build_response,
    build_seawall_command, capture_stdout,
};

/// Starts a gateway with `faults.c` preloaded.
fn start_with_faults(fixture: GatewayFixture, config: &str) -> Gateway {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/gateway/host/faults.c");
    let library = fixture.resolve_path("faults.so");
    capture_stdout(Command::new("cc").args(["-shared", "-fPIC", source, "-o"]).arg(&library));
    fixture.write_config(config);
    fixture.start_with_command(
        build_seawall_command().args(["run", "-c", "seawall.toml"]).env("LD_PRELOAD", library),
    )
}

fn set_fault(fixture: &GatewayFixture, name: &str) {
    std::fs::write(fixture.resolve_path(name), "").unwrap();
}

fn clear_fault(fixture: &GatewayFixture, name: &str) {
    std::fs::remove_file(fixture.resolve_path(name)).unwrap();
}

fn post_order(gateway: &Gateway, body: &str) -> HttpMessage {
    gateway.connect().send_request_with_body("POST /", &[], body.as_bytes())
}

/// Starts an upstream at `address`. Also returns the non-empty request bodies that it records.
fn start_recorder(address: SocketAddr) -> (MockUpstream, Arc<Mutex<Vec<String>>>) {
    let bodies = Arc::<Mutex<Vec<String>>>::default();
    let handler_bodies = bodies.clone();
    let respond = move |request: &HttpMessage| {
        if !request.body.is_empty() {
            handler_bodies.lock().push(request.get_body_text());
        }
        build_response(200, &[], "")
    };
    (
        MockUpstream::start_at(
            address,
            RawConnection::from_transport,
            MockUpstream::build_handler(respond),
        ),
        bodies,
    )
}

fn parse_json(response: &HttpMessage) -> Value {
    serde_json::from_slice(&response.body).unwrap()
}
