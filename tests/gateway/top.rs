//! The top callers and request classes in the API, `ctl` and the dashboard, and the warning about
//! a load balancer that is not a trusted proxy.

use std::time::Duration;

use serde_json::{Value, json};

use crate::bodies::CHUNKED_RESPONSE_HEAD;
use crate::degrade::{run_ctl, run_ctl_json};
use crate::support::{Browser, ConfigBuilder, Gateway, MockUpstream, wait_until};

const TRUSTED_PROXIES: &str = "trusted_proxies = '127.0.0.0/8'";
const SCRAPER_ADDRESS: &str = "203.0.113.66";

/// Sends a GET request for `path` on behalf of `address`, and returns the status.
fn send_from(gateway: &Gateway, address: &str, path: &str, headers: &[&str]) -> u16 {
    let forwarded_for = format!("X-Forwarded-For: {address}");
    gateway
        .send_request(&format!("GET {path}"), &[headers, &[&forwarded_for]].concat())
        .get_status()
}

/// Waits until `/api/top` has counted `request_count` requests, and returns it.
#[track_caller]
fn wait_for_top(gateway: &Gateway, request_count: u64) -> Value {
    let mut top = Value::Null;
    wait_until(&format!("/api/top has {request_count} requests"), || {
        top = gateway.call_api_json("GET /api/top");
        top["total"]["requests"] == request_count
    });
    top
}

#[track_caller]
fn find_row<'a>(rows: &'a Value, field: &str, expected: &str) -> &'a Value {
    let row = rows.as_array().unwrap().iter().find(|row| row[field] == expected);
    row.unwrap_or_else(|| panic!("no row has {field}={expected}: {rows}"))
}

#[test]
fn top_names_a_dominant_caller_hides_secrets_and_prints_a_working_deny_command() {
    let upstream = MockUpstream::with_status(200);
    let gateway =
        ConfigBuilder::new(&upstream).global(TRUSTED_PROXIES).route("name = 'web'").start();
    assert_eq!(run_ctl(&gateway, "top").trim(), "No requests in the last minute.");
    for index in 1..=20 {
        send_from(&gateway, &format!("192.0.2.{index}"), &format!("/items/{index}"), &[]);
    }
    for _ in 0..100 {
        send_from(&gateway, SCRAPER_ADDRESS, "/reset/mysecret", &["X-Api-Key: mysecret"]);
    }
    let top = wait_for_top(&gateway, 120);
    assert_eq!(top["addresses"][0]["caller"], SCRAPER_ADDRESS);
    assert_eq!(top["addresses"][0]["requests"], 100);
    assert_eq!(top["keys"][0]["requests"], 100);
    assert_eq!(top["classes"][0]["requests"], 100);
    assert_eq!(find_row(&top["classes"], "class", "GET /items/*")["route"], "web");
    assert_eq!(run_ctl_json(&gateway, "top"), top);
    assert_eq!(gateway.call_api_json("GET /api/status")["top"], top);

    let top_text = run_ctl(&gateway, "top");
    let status_text = run_ctl(&gateway, "status");
    let key_hash = top["keys"][0]["caller"].as_str().unwrap();
    assert!(key_hash.len() == 8 && top_text.contains(key_hash), "{top_text}");
    assert!(top_text.contains("GET /items/* (route web)"), "{top_text}");
    let expected_line =
        format!("Dominant caller: address {SCRAPER_ADDRESS}, with 83.3% of requests");
    assert!(status_text.contains(&expected_line), "{status_text}");
    assert!(status_text.starts_with("All is well."), "{status_text}");
    assert!(!format!("{top}{top_text}{status_text}").contains("mysecret"));

    run_ctl(&gateway, top_text.split_once("seawall ctl ").unwrap().1.trim());
    assert_eq!(send_from(&gateway, SCRAPER_ADDRESS, "/", &[]), 403);
    assert_eq!(send_from(&gateway, "192.0.2.1", "/", &[]), 200);
    let top = wait_for_top(&gateway, 122);
    assert_eq!([&top["addresses"][0]["rejections"], &top["total"]["rejections"]], [1, 1]);
}

#[test]
fn service_time_includes_the_body_and_a_shed_request_with_a_fallback_is_a_rejection() {
    const CHUNK_INTERVAL: Duration = Duration::from_millis(50);
    let upstream = MockUpstream::with_handler(|connection, head, _| {
        connection.send_bytes(CHUNKED_RESPONSE_HEAD);
        if head.get_target() == "/hold" {
            return connection.wait_for_close();
        }
        for _ in 0..8 {
            std::thread::sleep(CHUNK_INTERVAL);
            connection.send_bytes("1\r\nx\r\n");
        }
        connection.send_bytes("0\r\n\r\n")
    });
    let gateway = ConfigBuilder::new(&upstream)
        .global(TRUSTED_PROXIES)
        .upstream("concurrency = 1")
        .route("fallback = { body = 'later' }")
        .start();
    send_from(&gateway, "192.0.2.1", "/", &[]);
    let mut permit_holder = gateway.connect();
    permit_holder.send_request_head("GET /hold", &[]);
    wait_until("the permit is held", || upstream.count_requests() == 2);
    assert_eq!(send_from(&gateway, "192.0.2.2", "/", &[]), 200);

    let top = wait_for_top(&gateway, 2);
    let served = find_row(&top["addresses"], "caller", "192.0.2.1");
    let min_service_time = 5 * CHUNK_INTERVAL;
    assert!(
        served["service_time_ms"].as_f64() > Some(min_service_time.as_millis() as f64),
        "{top}"
    );
    assert_eq!(served["rejections"], 0);
    let shed = find_row(&top["addresses"], "caller", "192.0.2.2");
    assert!(shed["service_time_ms"] == 0.0 && shed["rejections"] == 1, "{top}");
}

#[test]
fn dashboard_shows_a_class_as_text_and_denies_an_ipv6_range() {
    let upstream = MockUpstream::with_status(200);
    let gateway = ConfigBuilder::new(&upstream).global(TRUSTED_PROXIES).start();
    for index in 1..=8 {
        send_from(&gateway, &format!("2001:db8::{index}"), "/&lt;b", &[]);
        send_from(&gateway, &format!("192.0.2.{index}"), "/&lt;b", &[]);
    }
    let mut browser = Browser::open_url(run_ctl(&gateway, "open").trim());
    let metrics = json!({ "width": 360, "height": 700, "deviceScaleFactor": 1, "mobile": false });
    browser.call_method("Emulation.setDeviceMetricsOverride", metrics);
    browser.wait_for_text("GET /&lt;b");
    assert_eq!(browser.evaluate_script("document.documentElement.scrollWidth <= innerWidth"), true);
    browser.press_button("Deny 2001:db8::/64?");
    browser.submit_text("scraper");
    browser.wait_for_text("Done:");
    assert_eq!(send_from(&gateway, "2001:db8::ffff", "/", &[]), 403);
    assert_eq!(send_from(&gateway, "2001:db8:0:1::1", "/", &[]), 200);
}

#[test]
fn status_reports_an_untrusted_load_balancer_until_it_is_trusted() {
    let upstream = MockUpstream::with_status(200);
    let config = ConfigBuilder::new(&upstream);
    for header in ["X-Forwarded-For: 192.0.2.1", "Forwarded: for=192.0.2.1"] {
        let gateway = config.start();
        let send_requests = |headers: &[&str]| {
            for _ in 0..30 {
                gateway.send_request("GET /", headers);
            }
        };
        send_requests(&[]);
        send_requests(&[header]);
        assert_eq!(wait_for_top(&gateway, 60)["untrusted_proxies"], json!([]));
        send_requests(&[header]);
        let top = wait_for_top(&gateway, 90);
        let peer_address = top["addresses"][0]["caller"].as_str().unwrap();
        assert_eq!(top["untrusted_proxies"], json!([peer_address]));
        let status_text = run_ctl(&gateway, "status");
        let issue = status_text.lines().next().unwrap();
        assert!(
            issue.contains(peer_address) && status_text.contains("`trusted_proxies`"),
            "{status_text}"
        );
        assert!(!run_ctl(&gateway, "top").contains(&format!("deny {peer_address}")));

        gateway.reload_config(&config.clone().global(TRUSTED_PROXIES).build());
        assert!(run_ctl(&gateway, "status").starts_with("All is well."));
        send_requests(&[header]);
        wait_for_top(&gateway, 120);
    }
}
