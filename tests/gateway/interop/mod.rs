//! Interoperability: real servers and clients must behave the same with and without the proxy.

mod health;
mod http2_peers;

use std::net::SocketAddr;
use std::process::{Command, Stdio};

use crate::bodies::generate_body;
use crate::support::{
    Browser, ChildGuard, ConfigBuilder, Gateway, GatewayFixture, MockUpstream, ProcessGroupGuard,
    allocate_address, build_curl_command, build_response, capture_stdout, configure_process_group,
    wait_until,
};

/// Returns a command for Debian's Python, which has the packages that `scripts/test` installs.
pub(crate) fn build_python_command() -> Command {
    let mut command = Command::new("/usr/bin/python3");
    command.arg("-B").current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/gateway/interop"));
    command
}

/// Returns the head lines and the body that curl prints, without per-hop and per-request headers.
fn fetch_with_curl(address: SocketAddr, arguments: &[&str], path: &str) -> Vec<String> {
    let response = capture_stdout(
        build_curl_command()
            .args(["-i", "-H", "Host: site.test"])
            .args(arguments)
            .arg(format!("http://{address}{path}")),
    );
    let (head, body) = response
        .trim_start_matches("HTTP/1.1 100 Continue\r\n\r\n")
        .split_once("\r\n\r\n")
        .unwrap();
    let ignored_headers = ["date:", "connection:", "x-request-id:", "transfer-encoding:"];
    let mut lines: Vec<_> = head["HTTP/1.x ".len()..].lines().map(str::to_lowercase).collect();
    lines.retain(|line| !ignored_headers.iter().any(|name| line.starts_with(name)));
    // Only the order of fields with the same name is significant (RFC 9110, 5.3).
    lines[1..].sort_by_key(|line| line.split(':').next().map(str::to_owned));
    lines.push(body.into());
    lines
}

#[test]
fn python_http_server_responses_are_unchanged_by_the_proxy() {
    let site = GatewayFixture::new();
    let address = allocate_address();
    std::fs::create_dir(site.resolve_path("directory")).unwrap();
    std::fs::write(site.resolve_path("directory/a b.bin"), generate_body(2_000_000)).unwrap();
    let mut server = build_python_command();
    server.args([
        "-m",
        "http.server",
        "-b",
        &address.ip().to_string(),
        &address.port().to_string(),
        "-d",
    ]);
    let _server = ChildGuard::spawn_server(
        server.arg(site.resolve_path("")).stdout(Stdio::null()).stderr(Stdio::null()),
        address,
    );
    let gateway = Gateway::start_with_upstream(&address);
    for (arguments, path) in [
        (&[][..], "/"),
        (&[], "/directory"),
        (&[], "/directory/a%20b.bin"),
        (&["-I"], "/directory/a%20b.bin"),
        (&["-z", "Jan 1 2037"], "/directory/a%20b.bin"),
        (&[], "/missing"),
        (&["-X", "DELETE"], "/"),
    ] {
        assert!(
            fetch_with_curl(gateway.address, arguments, path)
                == fetch_with_curl(address, arguments, path),
            "{arguments:?} {path}"
        );
    }
}

pub(crate) fn start_gunicorn(concurrency_flag: &str) -> (ProcessGroupGuard, SocketAddr) {
    let address = allocate_address();
    let mut command = build_python_command();
    command.args([
        "-m",
        "gunicorn",
        concurrency_flag,
        "4",
        "-b",
        &address.to_string(),
        "app:application",
    ]);
    (
        ProcessGroupGuard {
            leader: ChildGuard::spawn_server(configure_process_group(&mut command), address),
        },
        address,
    )
}

#[test]
fn gunicorn_responses_are_unchanged_by_the_proxy() {
    let (_app, address) = start_gunicorn("--threads");
    let fixture = GatewayFixture::new();
    let gateway = Gateway::start_with_upstream(&address);
    let upload_path = fixture.resolve_path("upload");
    std::fs::write(&upload_path, generate_body(2_000_000)).unwrap();
    let upload_path = upload_path.to_str().unwrap();
    for (arguments, path) in [
        (&[][..], "/login"),
        (&["-b", "session=1; theme=dark"], "/echo/caf%C3%A9?a=1&a=%20"),
        (&["-d", "name=x"], "/echo"),
        (&["-T", upload_path], "/echo"),
        (&["-T", upload_path, "-H", "Transfer-Encoding: chunked"], "/echo"),
        (&[], "/events"),
    ] {
        assert_eq!(
            fetch_with_curl(gateway.address, arguments, path),
            fetch_with_curl(address, arguments, path)
        );
    }
}

#[test]
fn chromium_logs_in_posts_and_uses_events_and_a_websocket() {
    let (_app, app_address) = start_gunicorn("--threads");
    let websocket_address = allocate_address();
    let _websocket_server = ChildGuard::spawn_server(
        build_python_command()
            .args(["websocket.py", &websocket_address.to_string()])
            .stderr(Stdio::null()),
        websocket_address,
    );
    let report_receiver = MockUpstream::new(|_| build_response(204, &[], ""));
    let extra_routes = format!(
        "[[route]]\npath = '/socket'\nupstream = 'sockets'\n[upstream.sockets]\nendpoints = '{websocket_address}'
         [[route]]\npath = '/report'\nupstream = 'reports'\n[upstream.reports]\nendpoints = '{report_receiver}'"
    );
    let gateway = ConfigBuilder::new(&app_address).route(&extra_routes).start();
    let _browser = Browser::open_url(&gateway.format_url("/login"));
    wait_until("the page sends its report", || report_receiver.count_requests() == 1);
    assert_eq!(
        report_receiver.get_last_request().get_target(),
        "/report?cookies=session=1;theme=dark&posted=300000&events=0,1,2&socket=hello,200000"
    );
}

#[test]
fn nghttp_gets_many_streams_on_one_cleartext_connection() {
    let upstream = MockUpstream::with_name("hello\n");
    let gateway = Gateway::start_with_upstream(&upstream);
    assert_eq!(
        capture_stdout(Command::new("nghttp").args(["-m", "50", &gateway.format_url("/")])),
        "hello\n".repeat(50)
    );
}

#[test]
fn grpc_is_proxied_without_grpc_specific_config() {
    let address = allocate_address();
    let _server = ChildGuard::spawn_server(
        build_python_command().args(["grpc_peer.py", "serve", &address.to_string()]),
        address,
    );
    let unreachable_route = format!(
        "[[route]]\npath = '/test.Gone'\nupstream = 'gone'\n[upstream.gone]\nendpoints = '{}'",
        allocate_address()
    );
    let gateway = ConfigBuilder::new(&address).route(&unreachable_route).start();
    let client_output = capture_stdout(build_python_command().args([
        "grpc_peer.py",
        "call",
        &gateway.address.to_string(),
    ]));
    assert_eq!(
        client_output,
        "unary 3000000 done\nchat A B C\nNOT_FOUND no such thing\nUNAVAILABLE The upstream could not be reached. The request was not sent.\n"
    );
}
