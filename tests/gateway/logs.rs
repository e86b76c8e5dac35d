//! Access log formats, rotation and backpressure.

use std::process::Command;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::{
    ConfigBuilder, Gateway, GatewayFixture, MockUpstream, allocate_address, capture_stdout,
    wait_until,
};

fn wait_for_lines(gateway: &Gateway, file: &str, line_count: usize) -> Vec<String> {
    wait_until("the lines are written", || {
        gateway.read_file(file).matches('\n').count() >= line_count
    });
    gateway.read_file(file).lines().map(String::from).collect()
}

const UNESCAPED_USER_AGENT: &str = "User-Agent: a\"b\\c\té";

#[test]
fn json_format_records_the_outcome_and_escapes_client_input() {
    let upstream = MockUpstream::with_name("hello");
    let gateway = ConfigBuilder::with_endpoints(&[&upstream, &allocate_address()])
        .global("workers = 1\naccess_log.path = 'access.log'")
        .upstream("balance = 'round-robin'")
        .route("path = '/a'")
        .start();
    let traceparent = "traceparent: 00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    for _ in 0..3 {
        gateway.send_request(
            "GET /a?page=2&Api_Key=hush&x",
            &[UNESCAPED_USER_AGENT, traceparent, "Authorization: hush"],
        );
    }
    gateway.get("/b");
    let lines: Vec<Value> = wait_for_lines(&gateway, "access.log", 4)
        .iter()
        .map(|line| line.parse().unwrap())
        .collect();
    let expected = json!({
        "client": "127.0.0.1", "method": "GET", "path": "/a?page=2&Api_Key=hidden&x", "status": 200,
        "bytes": 5, "outcome": "served", "route": "/a", "endpoint": upstream.to_string(),
        "user_agent": "a\"b\\c\té", "trace_id": "0af7651916cd43dd8448eb211c80319c",
    });
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(&lines[0][key], value);
    }
    assert!(lines.iter().any(|line| line["retried"] == "unsent"));
    assert_eq!(lines[3]["outcome"], "no_route");
    assert!(!gateway.read_file("access.log").contains("hush"));
}

#[test]
fn combined_format_matches_apache_and_the_file_can_be_rotated() {
    let upstream = MockUpstream::with_name("hello");
    let gateway = ConfigBuilder::new(&upstream)
        .global("access_log = { path = 'access.log', format = 'combined' }")
        .route("path = '/a'")
        .start();
    gateway.send_request("GET /a", &[UNESCAPED_USER_AGENT, "Referer: http://a/?token=1"]);
    let line = wait_for_lines(&gateway, "access.log", 1).remove(0);
    let expected_suffix =
        r#" +0000] "GET /a HTTP/1.1" 200 5 "http://a/?token=hidden" "a\x22b\x5Cc\x09\xC3\xA9""#;
    assert!(line.starts_with("127.0.0.1 - - [") && line.ends_with(expected_suffix), "{line}");

    std::fs::rename(gateway.resolve_path("access.log"), gateway.resolve_path("access.log.1"))
        .unwrap();
    gateway.run_and_wait_for_log("reopened", || gateway.send_signal(Signal::USR1));
    gateway.get("/b");
    assert!(wait_for_lines(&gateway, "access.log", 1)[0].ends_with(" outcome=no_route"));
}

#[test]
fn buffered_lines_are_flushed_before_exit() {
    let mut gateway = Gateway::start("access_log = {}\n[[route]]\nrespond = {}");
    gateway.get("/last");
    gateway.send_signal(Signal::INT);
    assert!(gateway.wait_for_exit().success() && gateway.read_file("stdout").contains("/last"));
}

#[test]
fn blocked_log_file_does_not_block_requests_and_dropped_lines_are_counted() {
    let fixture = GatewayFixture::new();
    capture_stdout(Command::new("mkfifo").arg(fixture.resolve_path("stuck")));
    let _unread_fifo = std::fs::File::options()
        .read(true)
        .write(true)
        .open(fixture.resolve_path("stuck"))
        .unwrap();
    let gateway = fixture.start("access_log.path = 'stuck'\n[[route]]\nrespond = {}");
    let mut client = gateway.connect();
    let request_line = format!("GET /{}", "a".repeat(8000));
    wait_until("lines are dropped", || {
        for _ in 0..200 {
            assert_eq!(client.send_request(&request_line, &[]).get_status(), 200);
        }
        gateway.get_metric("access_log_dropped_total", "") > 0.0
    });
}
