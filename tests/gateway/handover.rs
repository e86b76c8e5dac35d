//! Learned limits, path templates and endpoint health across a binary upgrade.

use crate::admission::establish_baseline;
use crate::support::{ConfigBuilder, Gateway, MockUpstream, build_response, wait_until};

#[test]
fn baseline_latency_survives_an_upgrade() {
    let upstream = MockUpstream::with_name("app");
    let mut gateway = Gateway::start_with_upstream(&upstream);
    establish_baseline(&gateway);
    gateway.upgrade_binary();
    assert!(gateway.find_metric("base_latency_seconds", "") > Some(0.0));
    assert!(!gateway.read_log().contains("skipping"));
}

#[test]
fn path_templates_survive_an_upgrade() {
    let upstream = MockUpstream::new(|request| {
        build_response(if request.get_target().ends_with("/broken") { 500 } else { 200 }, &[], "")
    });
    let mut gateway = ConfigBuilder::new(&upstream)
        .upstream("breaker = { min_requests = 2, failures = '50%' }")
        .start();
    for index in 0..40 {
        let caller_header = format!("X-Api-Key: caller-{index}");
        gateway.send_request(&format!("GET /articles/slug-{index}"), &[&caller_header]);
    }
    gateway.upgrade_binary();
    gateway.wait_for_exit();
    for _ in 0..4 {
        gateway.get("/articles/broken");
    }
    // Without the templates, the class of one caller's path is `GET /{hidden}/{hidden}`.
    gateway.wait_for_log("requests failed (GET /articles/*)");
    assert!(!gateway.read_log().contains("skipping"));
}

#[test]
fn ejection_survives_an_upgrade() {
    let healthy = MockUpstream::with_name("healthy");
    let failing = MockUpstream::with_status(500);
    let mut gateway = ConfigBuilder::with_endpoints(&[&healthy, &failing]).start();
    wait_until("the failing endpoint is ejected", || {
        gateway.get("/");
        gateway.get_metric("endpoint_up", &failing.to_string()) == 0.0
    });
    gateway.upgrade_binary();
    let states =
        [&healthy, &failing].map(|mock| gateway.get_metric("endpoint_up", &mock.to_string()));
    assert_eq!(states, [1.0, 0.0]);
}
