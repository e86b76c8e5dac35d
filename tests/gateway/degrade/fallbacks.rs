//! Fallbacks: stale responses, secondary upstreams and direct responses.

use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};

use super::{get_degraded_header, run_ctl};
use crate::support::redis::Deployment;
use crate::support::{
    ConfigBuilder, MockUpstream, allocate_address, build_response, start_fleet, wait_until,
};

/// Starts an upstream that responds with the status code in the returned atomic, initially 200.
fn start_upstream_with_mutable_status(headers: &'static [&str]) -> (MockUpstream, Arc<AtomicU16>) {
    let status = Arc::new(AtomicU16::new(200));
    let handler_status = status.clone();
    (
        MockUpstream::new(move |_| {
            build_response(handler_status.load(Ordering::SeqCst), headers, "real")
        }),
        status,
    )
}

#[test]
fn fallbacks_are_tried_in_order_and_their_responses_are_not_cached() {
    let (primary, status) = start_upstream_with_mutable_status(&["Cache-Control: max-age=0"]);
    let (secondary, secondary_status) =
        start_upstream_with_mutable_status(&["Cache-Control: max-age=60"]);
    let global_keys = format!("[upstream.simple]\nendpoints = ['{secondary}']");
    let route =
        "cache = {}\nfallback = ['stale', { upstream = 'simple' }, { status = 200, body = '[]' }]";
    let gateway = ConfigBuilder::new(&primary).global(&global_keys).route(route).start();
    assert_eq!(get_degraded_header(&gateway.get("/seen")), "no");

    status.store(500, Ordering::SeqCst);
    assert_eq!(get_degraded_header(&gateway.get("/seen")), "stale; reason=service_error");
    let secondary_response = gateway.get("/new");
    assert_eq!(get_degraded_header(&secondary_response), "upstream; reason=service_error");
    assert_eq!(secondary_response.get_header("cache-control"), Some("no-store"));
    secondary_status.store(503, Ordering::SeqCst);
    let direct_response = gateway.get("/new");
    assert_eq!(
        (get_degraded_header(&direct_response), direct_response.get_body_text()),
        ("fixed; reason=service_error", "[]".into())
    );

    status.store(200, Ordering::SeqCst);
    assert_eq!(get_degraded_header(&gateway.get("/new")), "no");
}

#[test]
fn the_stale_fallback_never_serves_a_private_response() {
    let (upstream, status) = start_upstream_with_mutable_status(&[]);
    let gateway = ConfigBuilder::new(&upstream).route("fallback = 'stale'").start();
    gateway.get("/public");
    gateway.send_request("GET /mine", &["Cookie: session=a"]);
    gateway.send_request("GET /account", &["Authorization: Bearer a"]);
    status.store(500, Ordering::SeqCst);
    assert_eq!(
        ["/public", "/mine", "/account"].map(|path| gateway.get(path).get_status()),
        [200, 500, 500]
    );
}

#[test]
fn the_stale_fallback_survives_redis_data_loss_but_not_a_purge() {
    let (upstream, status) = start_upstream_with_mutable_status(&[]);
    let mut redis = Deployment::start_standalone();
    let route = "cache = { ttl = '1h', local = '1h' }\nfallback = 'stale'";
    let [gateway] = start_fleet(&redis, &ConfigBuilder::new(&upstream).route(route).build());
    wait_until("the response is stored", || {
        gateway.get("/").get_header("cache-status") == Some("seawall; hit")
    });
    status.store(500, Ordering::SeqCst);
    redis.servers[0].restart();
    wait_until("the entry is stale", || {
        gateway.get("/").get_header("cache-status") != Some("seawall; hit")
    });
    assert_eq!(get_degraded_header(&gateway.get("/")), "stale; reason=service_error");
    run_ctl(&gateway, "purge /");
    assert_eq!(gateway.get("/").get_status(), 500);
}

#[test]
fn a_rate_limit_applies_while_the_route_is_degraded() {
    let route = "name = 'web'\nlimits = 'quota'\nfallback = { status = 200 }";
    let gateway = ConfigBuilder::new(&allocate_address())
        .global("[limit.quota]\nrate = '2/h'")
        .route(route)
        .start();
    assert_eq!(get_degraded_header(&gateway.get("/")), "fixed; reason=unreachable");
    run_ctl(&gateway, "degrade web");
    assert_eq!(get_degraded_header(&gateway.get("/")), "fixed; reason=switched_off");
    assert_eq!(gateway.get("/").get_refusal(), (429, "rate_limited"));
}

#[test]
fn a_write_falls_back_only_if_unsent_and_never_to_a_direct_success_response() {
    let secondary = MockUpstream::start_echo();
    let disconnecting = MockUpstream::with_handler(|_, _, _| false);
    let global_keys = format!("[upstream.simple]\nendpoints = ['{secondary}']");
    let post_order = |primary: &dyn std::fmt::Display, fallback| {
        let gateway = ConfigBuilder::new(primary)
            .global(&global_keys)
            .route(&format!("fallback = {fallback}"))
            .start();
        gateway.connect().send_request_with_body("POST /", &[], b"order")
    };
    assert_eq!(
        post_order(&disconnecting, "[{ upstream = 'simple' }, 'defer']").get_refusal(),
        (502, "broken")
    );
    assert_eq!(
        post_order(&MockUpstream::with_status(500), "[{ upstream = 'simple' }, 'defer']")
            .get_status(),
        500
    );
    let response = post_order(&allocate_address(), "{ status = 200 }");
    let (_, refusal_label) = response.get_refusal();
    assert_eq!(refusal_label, "unreachable");
    assert_eq!(secondary.count_requests(), 0);
    assert_eq!(post_order(&allocate_address(), "{ upstream = 'simple' }").get_body_text(), "order");
}
