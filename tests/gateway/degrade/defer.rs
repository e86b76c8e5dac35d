//! Deferred writes: spooling, ordered delivery, dead-lettering and crash recovery.

use std::collections::HashSet;
use std::fmt::Display;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::Value;

use super::{get_degraded_header, run_ctl, run_ctl_json};
use crate::support::{
    ConfigBuilder, Gateway, GatewayFixture, HttpMessage, MockUpstream, RawConnection,
    allocate_address, build_response, wait_until,
};

/// A write that the upstream received.
#[derive(Debug, PartialEq)]
struct RecordedWrite {
    body: String,
    idempotency_key: String,
}

type WriteLog = Arc<Mutex<Vec<RecordedWrite>>>;

fn build_config(upstream: &dyn Display, global_keys: &str, route_keys: &str) -> String {
    ConfigBuilder::new(upstream)
        .global(global_keys)
        .route(&format!("name = 'orders'\nfallback = 'defer'\n{route_keys}"))
        .build()
}

fn post_body(gateway: &Gateway, body: &str) -> HttpMessage {
    gateway.connect().send_request_with_body("POST /", &[], body.as_bytes())
}

/// Starts an upstream that records each write. It responds with 201, unless the body is a status
/// code followed by `!`, such as `400!`.
fn start_recorder(address: std::net::SocketAddr) -> (MockUpstream, WriteLog) {
    let writes = WriteLog::default();
    let handler_writes = writes.clone();
    let respond = move |request: &HttpMessage| {
        let idempotency_key = request.get_header("idempotency-key").unwrap_or_default().to_owned();
        handler_writes
            .lock()
            .push(RecordedWrite { body: request.get_body_text(), idempotency_key });
        let status = request.get_body_text().strip_suffix('!').and_then(|code| code.parse().ok());
        build_response(status.unwrap_or(201), &[], "")
    };
    (
        MockUpstream::start_at(
            address,
            RawConnection::from_transport,
            MockUpstream::build_handler(respond),
        ),
        writes,
    )
}

fn get_bodies(writes: &WriteLog) -> Vec<String> {
    writes.lock().iter().map(|write| write.body.clone()).collect()
}

fn get_delivery_state(gateway: &Gateway, url: &str) -> String {
    let status: Value = serde_json::from_slice(&gateway.get(url).body).unwrap();
    status["state"].as_str().unwrap().into()
}

#[test]
fn a_deferred_write_keeps_its_trailers_and_gets_a_quoted_key() {
    let address = allocate_address();
    let gateway = Gateway::start(&build_config(&address, "", ""));
    let head = "POST / HTTP/1.1\r\nHost: test\r\nTransfer-Encoding: chunked\r\n\r\n";
    assert_eq!(
        gateway
            .send_raw_request(format!("{head}1\r\na\r\n0\r\nx-checksum: 7\r\n\r\n"))
            .get_status(),
        202
    );
    let (sender, receiver) = std::sync::mpsc::channel();
    let respond = move |request: &HttpMessage| {
        sender.send(request.clone()).unwrap();
        build_response(201, &[], "")
    };
    let _upstream = MockUpstream::start_at(
        address,
        RawConnection::from_transport,
        MockUpstream::build_handler(respond),
    );
    let request = receiver.recv_timeout(crate::support::TEST_TIMEOUT).unwrap();
    assert_eq!(
        (request.get_body_text().as_str(), request.get_header("x-checksum")),
        ("a", Some("7"))
    );
    let key = request.get_header("idempotency-key").unwrap();
    assert!(key.starts_with('"') && key.ends_with('"') && key.len() == 34, "{key}");
}

#[test]
fn deferred_writes_survive_a_crash_and_an_upgrade_and_are_delivered_in_order() {
    let address = allocate_address();
    let gateway = Gateway::start(&build_config(&address, "access_log.path = 'access.log'", ""));
    let first_response = post_body(&gateway, "a");
    assert_eq!(
        (first_response.get_status(), get_degraded_header(&first_response)),
        (202, "deferred; reason=unreachable")
    );
    let url = first_response.get_header("location").unwrap();
    // A crash during a delivery attempt would leave the write in doubt, so delivery is stopped.
    run_ctl(&gateway, "degrade orders");
    let mut status_request_count = 0;
    wait_until("no delivery attempt is in progress", || {
        status_request_count += 1;
        get_delivery_state(&gateway, url) == "waiting"
    });
    let wrong_url = format!("{}{}", &url[..url.len() - 1], if url.ends_with('0') { 1 } else { 0 });
    assert_eq!(gateway.get(&wrong_url).get_refusal(), (404, "unknown_id"));
    wait_until("the access log has a line for each request", || {
        gateway.read_file("access.log").lines().count() == 2 + status_request_count
    });
    assert!(!gateway.read_file("access.log").contains(&url[url.len() - 20..url.len() - 1]));
    assert_eq!(
        gateway.resolve_path("state/spool.redb").metadata().unwrap().permissions().mode() & 0o077,
        0
    );

    let mut gateway = gateway.crash().start(&build_config(&address, "", ""));
    run_ctl(&gateway, "restore orders");
    assert_eq!(post_body(&gateway, "b").get_status(), 202);
    gateway.upgrade_binary();
    assert_eq!(post_body(&gateway, "c").get_status(), 202);
    let (_upstream, writes) = start_recorder(address);
    assert!(post_body(&gateway, "d").get_status() < 300);
    wait_until("the upstream receives four writes", || writes.lock().len() == 4);
    assert_eq!(get_bodies(&writes), ["a", "b", "c", "d"]);
    let distinct_keys: HashSet<_> =
        writes.lock()[..3].iter().map(|write| write.idempotency_key.clone()).collect();
    assert_eq!(distinct_keys.len(), 3);
    assert_eq!(get_delivery_state(&gateway, url), "delivered");
    // Polling with writes could keep the spool non-empty: each queues behind the previous one.
    gateway.wait_for_metric("deferred_writes", "waiting", 0.0);
    assert_eq!(post_body(&gateway, "e").get_status(), 201);
}

#[test]
fn a_rejected_write_is_dead_lettered_until_it_is_retried_or_dropped() {
    let (upstream, writes) = start_recorder(allocate_address());
    let gateway = Gateway::start(&build_config(&upstream, "", ""));
    run_ctl(&gateway, "degrade orders");
    let responses = ["400!", "500!", "fine"].map(|body| post_body(&gateway, body));
    assert_eq!(upstream.count_requests(), 0);
    run_ctl(&gateway, "restore orders");
    let get_states = || {
        responses
            .each_ref()
            .map(|response| get_delivery_state(&gateway, response.get_header("location").unwrap()))
    };
    wait_until("every delivery was attempted", || {
        get_states() == ["rejected", "failed", "delivered"]
    });

    let listing = run_ctl_json(&gateway, "deferred");
    assert!(run_ctl(&gateway, "deferred").contains("POST /"));
    run_ctl(&gateway, &format!("deferred drop {}", listing["writes"][1]["number"]));
    run_ctl(&gateway, "deferred retry --all");
    wait_until("the rejected write is retried", || writes.lock().len() == 4);
    let writes = writes.lock();
    assert_eq!(writes[3], writes[0]);
}

#[test]
fn a_redirect_is_dead_lettered_unless_the_route_declares_it_a_success() {
    for (route_keys, expected) in [("", "rejected"), ("redirect_means_success = true", "delivered")]
    {
        let upstream = MockUpstream::new(|_| build_response(302, &["Location: /login"], ""));
        let gateway = Gateway::start(&build_config(&upstream, "", route_keys));
        run_ctl(&gateway, "degrade orders");
        let response = post_body(&gateway, "order");
        run_ctl(&gateway, "restore orders");
        gateway.wait_for_metric("deferred_writes", "waiting", 0.0);
        assert_eq!(
            get_delivery_state(&gateway, response.get_header("location").unwrap()),
            expected
        );
    }
}

#[test]
fn a_full_spool_or_disk_refuses_new_writes_and_loses_no_accepted_write() {
    for (global_keys, max_file_blocks) in [("defer.max_size = '1MiB'", "unlimited"), ("", "8000")] {
        let address = allocate_address();
        let fixture = GatewayFixture::new();
        let body = "x".repeat(200_000);
        fixture.write_config(&build_config(&address, global_keys, ""));
        let script =
            format!("trap '' XFSZ; ulimit -f {max_file_blocks}; exec $0 run -c seawall.toml");
        let gateway = fixture.start_with_command(Command::new("sh").args([
            "-c",
            &script,
            env!("CARGO_BIN_EXE_seawall"),
        ]));
        let accepted_count =
            (0..100).take_while(|_| post_body(&gateway, &body).get_status() == 202).count();
        assert!((1..100).contains(&accepted_count), "{accepted_count}");
        let refusal = post_body(&gateway, &body);
        assert!(matches!(refusal.get_refusal(), (503, "spool_full" | "not_deferred")));

        let (_upstream, writes) = start_recorder(address);
        wait_until("every accepted write is delivered", || {
            gateway.get_metric("deferred_writes", "waiting") == 0.0
        });
        assert_eq!(get_bodies(&writes), vec![body; accepted_count]);
    }
}

/// A write that got a 202 response, with its final delivery state.
struct AcceptedWrite {
    index: usize,
    state: String,
}

/// A write that the upstream received. Its body was its `index`.
#[derive(Debug, PartialEq)]
struct Delivery {
    index: usize,
    idempotency_key: String,
}

struct CrashLoopResult {
    accepted_writes: Vec<AcceptedWrite>,
    /// In arrival order.
    deliveries: Vec<Delivery>,
}

/// Kills the gateway 100 times, while one client sends writes and the delivery worker runs.
fn run_crash_loop(route_keys: &str, seed: u64) -> CrashLoopResult {
    let (upstream, writes) = start_recorder(allocate_address());
    let config = build_config(&upstream, "workers = 1", route_keys);
    let mut gateway = Gateway::start(&config);
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut status_urls = Vec::new();
    let mut indices = 0_usize..;
    let mut send_write = |connection: &mut RawConnection| {
        let index = indices.next().unwrap();
        let body = index.to_string();
        connection.send_request_head("POST /", &[&format!("Content-Length: {}", body.len())]);
        connection.send_bytes(body);
        let head = connection.read_head()?;
        let response = connection.read_body(head);
        if let Some(url) = response.get_header("location") {
            status_urls.push((index, url.to_owned()));
        }
        Some(())
    };
    for _ in 0..100 {
        // While this caller has a backlog, each of its later writes is deferred too.
        if gateway.get_metric("deferred_writes", "waiting") < 5.0 {
            gateway.call_api(
                "POST /api/set",
                &serde_json::json!({ "set": { "action": "degrade", "target": "orders" } }),
            );
            for _ in 0..40 {
                send_write(&mut gateway.connect()).unwrap();
            }
            gateway.call_api("POST /api/undo", &serde_json::json!({}));
        }
        let mut connection = gateway.connect();
        let crash_delay_us = rng.u64(0..20_000);
        let fixture = std::thread::scope(|scope| {
            scope.spawn(|| while send_write(&mut connection).is_some() {});
            // The crash time is the randomized input, so this sleep waits for no condition.
            std::thread::sleep(std::time::Duration::from_micros(crash_delay_us));
            gateway.crash()
        });
        gateway = fixture.start(&config);
    }
    wait_until("no write is waiting", || gateway.get_metric("deferred_writes", "waiting") == 0.0);
    let deliveries = writes
        .lock()
        .iter()
        .map(|write| Delivery {
            index: write.body.parse().unwrap(),
            idempotency_key: write.idempotency_key.clone(),
        })
        .collect();
    let accepted_writes = status_urls
        .into_iter()
        .map(|(index, url)| AcceptedWrite { index, state: get_delivery_state(&gateway, &url) })
        .collect();
    CrashLoopResult { accepted_writes, deliveries }
}

#[test]
fn across_crashes_each_write_is_delivered_once_in_order_or_is_in_doubt() {
    let CrashLoopResult { accepted_writes, deliveries } = run_crash_loop("", 1);
    assert!(
        deliveries.is_sorted_by(|previous, next| previous.index < next.index),
        "{deliveries:?}"
    );
    assert!(
        accepted_writes.iter().any(|write| write.state == "in_doubt"),
        "no crash interrupted a delivery"
    );
    for AcceptedWrite { index, state } in accepted_writes {
        let was_received =
            deliveries.binary_search_by_key(&index, |delivery| delivery.index).is_ok();
        assert!(
            state == "in_doubt" || (state == "delivered" && was_received),
            "index={index} state={state}"
        );
    }
}

#[test]
fn across_crashes_an_idempotent_upstream_receives_every_write_in_order_with_a_stable_key() {
    let CrashLoopResult { accepted_writes, mut deliveries } =
        run_crash_loop("honours_idempotency_key = true", 2);
    deliveries.dedup();
    assert!(
        deliveries.is_sorted_by(|previous, next| previous.index < next.index),
        "{deliveries:?}"
    );
    for AcceptedWrite { index, state } in accepted_writes {
        let was_received = deliveries.iter().any(|delivery| delivery.index == index);
        assert!(state == "delivered" && was_received, "index={index} state={state}");
    }
}
