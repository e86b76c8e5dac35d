//! Tests of `seawall demo`. Its traffic surge needs most of two CPU cores, so these tests have
//! their own target: cargo runs one target at a time.

use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::sync::Mutex;

use seawall_test_support::{Browser, ChildGuard, build_seawall_command, capture_stdout};

/// Serializes the tests of this target.
static SURGE_TEST_LOCK: Mutex<()> = Mutex::new(());

#[test]
fn demo_serves_more_requests_and_sessions_with_the_gateway_than_without() {
    let _surge_lock = SURGE_TEST_LOCK.lock();
    let result: serde_json::Value =
        capture_stdout(build_seawall_command().args(["demo", "--json"])).parse().unwrap();
    let get_count = |run: &str, key: &str| result[run]["during"][key].as_u64().unwrap();
    assert_eq!(get_count("with", "sent") + get_count("with", "skipped"), 6 * 4200);
    assert!(
        get_count("with", "served") > get_count("without", "served")
            && get_count("with", "sessions_completed") > get_count("without", "sessions_completed")
            && get_count("with", "refused") > 0,
        "{result}"
    );
}

/// Starts `seawall demo --stay`, and opens its dashboard.
fn start_interactive_demo() -> (ChildGuard, Browser) {
    let mut demo =
        ChildGuard::spawn(build_seawall_command().args(["demo", "--stay"]).stdout(Stdio::piped()));
    let link = BufReader::new(demo.child.stdout.take().unwrap()).lines().nth(1).unwrap().unwrap();
    (demo, Browser::open_url(&link))
}

#[test]
fn demo_scraper_is_shown_as_dominant_and_can_be_denied() {
    let _surge_lock = SURGE_TEST_LOCK.lock();
    let (_demo, mut browser) = start_interactive_demo();
    browser.press_button("Start a scraper");
    browser.wait_for_text("dominant");
    browser.press_button("Deny 203.0.113.66?");
    browser.submit_text("scraper");
    browser.wait_for_text("Done:");
}

#[test]
fn demo_buttons_inject_faults_that_the_status_summary_reports() {
    let _surge_lock = SURGE_TEST_LOCK.lock();
    let (_demo, mut browser) = start_interactive_demo();
    browser.press_button("Kill an instance");
    browser.wait_for_text("shop has 1 of 3 endpoints out.");
    browser.press_button("Slow the database");
    browser.wait_for_text("shop is slower than its baseline.");
    browser.wait_for_text("critical routes first");
}
