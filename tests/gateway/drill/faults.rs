//! The effect of each injected fault on the gateway.

use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::{configure_with_drills, count_active_faults, prepare_drill, run_drill};
use crate::support::redis::Deployment;
use crate::support::{
    ConfigBuilder, Gateway, HttpMessage, MockUpstream, RawConnection, allocate_address,
    start_fleet, wait_until,
};

/// Posts a fault with the ID `x`. `extra_keys` is null, or an object to merge into the request.
fn post_fault(
    gateway: &Gateway,
    effect: Value,
    target: impl ToString,
    extra_keys: Value,
) -> HttpMessage {
    let mut spec =
        json!({ "id": "x", "harm": effect, "targets": [target.to_string()], "lease": "1m" });
    spec.as_object_mut().unwrap().extend(extra_keys.as_object().cloned().unwrap_or_default());
    gateway.call_api("POST /api/faults", &spec)
}

#[track_caller]
fn inject_fault(gateway: &Gateway, effect: Value, target: impl ToString) {
    assert_eq!(post_fault(gateway, effect, target, Value::Null).get_status(), 200);
}

#[track_caller]
fn remove_fault(gateway: &Gateway) {
    assert!(
        gateway
            .call_api("POST /api/faults/lift", &json!({ "id": "x" }))
            .get_body_text()
            .contains("true")
    );
}

#[test]
fn nothing_is_injected_unless_the_config_allows_it() {
    let upstream = MockUpstream::with_name("a");
    let gateway = Gateway::start_with_upstream(&upstream);
    let refusal = post_fault(&gateway, json!("cut"), &upstream, Value::Null);
    assert!(refusal.get_status() == 400 && refusal.get_body_text().contains("drills = true"));
    let host_fault =
        "require.recovery = '1s'\nfault = [{ command = 'touch ran', undo = ':', for = '1s' }]";
    assert!(
        run_drill(&mut prepare_drill(&gateway, host_fault))["error"]
            .to_string()
            .contains("drills = true")
    );
    assert!(!gateway.resolve_path("ran").exists());
    assert_eq!(gateway.get("/").get_status(), 200);

    gateway.reload_config(&configure_with_drills(&[&upstream]).build());
    inject_fault(&gateway, json!({ "errors": 418 }), "app");
    assert_eq!(gateway.get("/").get_status(), 418);
    gateway.reload_config(&ConfigBuilder::new(&upstream).build());
    wait_until("the reload removes the fault", || gateway.get("/").get_status() == 200);
}

#[test]
fn an_invalid_fault_spec_is_rejected_with_the_reason() {
    let gateway = configure_with_drills(&[&MockUpstream::with_name("a")]).start();
    for (effect, target, extra_keys, expected_error) in [
        (json!("cut"), "zone:c", json!({}), "has no \"zone:c\""),
        (json!("cut"), "redis", json!({}), "has no \"redis\""),
        (json!("cut"), "app", json!({ "lease": "2m" }), "over a minute"),
        (json!({ "errors": 200 }), "app", json!({}), "400 to 599"),
    ] {
        assert!(
            post_fault(&gateway, effect, target, extra_keys)
                .get_body_text()
                .contains(expected_error),
            "{expected_error}"
        );
    }
    assert_eq!(count_active_faults(&gateway), 0);
}

#[test]
fn faults_blackhole_delay_or_fail_a_fraction_of_requests() {
    let upstream = MockUpstream::with_name("a");
    let gateway = configure_with_drills(&[&upstream]).upstream("timeout = '1s'").start();
    inject_fault(&gateway, json!("blackhole"), &upstream);
    assert_eq!((gateway.get("/").get_status(), upstream.count_requests()), (504, 0));

    inject_fault(&gateway, json!({ "delay": "100ms" }), &upstream);
    let start = Instant::now();
    assert_eq!(gateway.get("/").get_body_text(), "a");
    assert!(start.elapsed() >= Duration::from_millis(100));

    post_fault(
        &gateway,
        json!({ "errors": 418 }),
        "app",
        json!({ "mark": "mine", "share": "50%" }),
    );
    let mut client = gateway.connect();
    let mut count_errors = |header| {
        (0..200).filter(|_| client.send_request("GET /", &[header]).get_status() == 418).count()
    };
    assert!((50..150).contains(&count_errors("Seawall-Drill: mine")));
    assert_eq!(count_errors("Seawall-Drill: other"), 0);
}

#[test]
fn health_checks_detect_a_cut_fault_without_traffic() {
    let [first, second] = ["a", "b"].map(MockUpstream::with_name);
    let gateway =
        configure_with_drills(&[&first, &second]).upstream("health.every = '50ms'").start();
    let is_unhealthy = || {
        gateway.call_api_json("GET /api/status")["upstreams"].to_string().contains("failed_checks")
    };
    inject_fault(&gateway, json!("cut"), &first);
    wait_until("the endpoint is unhealthy", is_unhealthy);
    remove_fault(&gateway);
    wait_until("the endpoint is healthy", || !is_unhealthy());
}

#[test]
fn a_node_fault_affects_probes_and_open_sessions() {
    let node = MockUpstream::with_name("node");
    let port = allocate_address();
    let gateway = Gateway::start(&format!(
        "drills = true\n[dependency.db]\nnodes = ['tcp://{node}']\nevery = '50ms'\n\
         timeout = '500ms'\nprimary = '{port}'"
    ));
    let is_up = || gateway.call_api_json("GET /api/status")["dependencies"]["db"]["up"] == true;
    for effect in ["cut", "blackhole"] {
        let mut session = RawConnection::connect(port);
        inject_fault(&gateway, json!({ "delay": "100ms" }), "db");
        let start = Instant::now();
        assert_eq!(session.send_request("GET /", &[]).get_body_text(), "node");
        assert!(start.elapsed() >= Duration::from_millis(100));

        inject_fault(&gateway, json!(effect), &node);
        session.send_bytes("GET /late HTTP/1.1\r\nhost: a\r\n\r\n");
        wait_until("the dependency is down", || !is_up());
        assert!(node.get_requests().iter().all(|request| request.get_target() != "/late"));
        remove_fault(&gateway);
        wait_until("the dependency is up", is_up);
        // There was no failover to another node, so the session survives a blackhole fault.
        match effect {
            "cut" => assert!(session.wait_for_close()),
            _ => assert_eq!(session.read_response().get_body_text(), "node"),
        }
    }
}

#[test]
fn the_redis_client_detects_an_injected_outage() {
    let redis = Deployment::start_standalone();
    let upstream = MockUpstream::with_name("a");
    let [gateway] = start_fleet(&redis, &configure_with_drills(&[&upstream]).build());
    for effect in ["cut", "blackhole"] {
        inject_fault(&gateway, json!(effect), "redis");
        gateway.wait_for_metric("redis_up", "", 0.0);
        remove_fault(&gateway);
        gateway.wait_for_metric("redis_up", "", 1.0);
    }
}
