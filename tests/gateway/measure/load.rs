//! `seawall load`: flags, latency and request accounting, protocols and redaction.

use std::process::Stdio;
use std::sync::{Mutex, OnceLock};
use std::thread::sleep;
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use super::{CommandResult, WorkingDirectory, get_counts};
use crate::support::{
    CertificateAuthority, Gateway, MockUpstream, allocate_address, build_response, wait_until,
};

#[test]
fn wrk_flags_are_accepted_in_short_and_long_form() {
    for flags in [
        "-t2 -c3 -d1s -HHost:shop -T30",
        "--threads 2 --connections=3 --duration 1 --header Host:shop --timeout 1m --latency",
    ] {
        let upstream = MockUpstream::with_status(404);
        let report =
            WorkingDirectory::new().run_json(&format!("load {flags} http://{upstream}/a?b"));
        assert_eq!(
            get_counts(&report, ["planned", "requests", "sent"]),
            [upstream.count_requests(); 3]
        );
        assert_eq!(
            (&report["status"]["404"], upstream.count_connections()),
            (&report["requests"], 3)
        );
        assert_eq!(
            (
                upstream.get_last_request().get_target(),
                upstream.get_last_request().get_header("host")
            ),
            ("/a?b", Some("shop"))
        );
    }
    let CommandResult { exit_code, text } =
        WorkingDirectory::new().run_command(&format!("load -s post.lua {}", allocate_address()));
    assert!(exit_code == 2 && text.contains("--scenario"), "{text}");
}

#[test]
fn latency_during_a_stall_is_corrected_for_coordinated_omission() {
    let first_request_at = OnceLock::new();
    let upstream = MockUpstream::new(move |_| {
        sleep(
            Duration::from_secs(1)
                .saturating_sub(first_request_at.get_or_init(Instant::now).elapsed()),
        );
        build_response(200, &[], "")
    });
    let report = WorkingDirectory::new().run_json(&format!("load -R100 -d2s -c4 -T30 {upstream}"));
    assert_eq!(get_counts(&report, ["planned", "requests"]), [200, 200]);
    for (statistic, min_ms) in [("p75", 450.0), ("p99", 900.0), ("mean", 225.0)] {
        assert!(report["latency_ms"][statistic].as_f64() > Some(min_ms), "{report}");
    }
}

#[test]
fn unsent_requests_are_counted_exactly_and_cause_a_warning() {
    let upstream = MockUpstream::new(|_| {
        sleep(Duration::from_millis(400));
        build_response(200, &[], "")
    });
    let report = WorkingDirectory::new().run_json(&format!("load -R0.1k -d1s -c2 -T30 {upstream}"));
    let [planned, completed, failed, never_sent, sent] =
        get_counts(&report, ["planned", "requests", "failed", "never_sent", "sent"]);
    assert_eq!(
        [planned, completed + failed + never_sent, sent],
        [100, 100, upstream.count_requests()]
    );
    assert!(never_sent > 80 && report["warnings"].to_string().contains("never sent"), "{report}");
}

#[test]
fn the_reported_rate_is_the_throughput_not_the_offered_load() {
    let worker_lock = Mutex::new(());
    let upstream = MockUpstream::new(move |_| {
        let _guard = worker_lock.lock().unwrap();
        sleep(Duration::from_millis(50));
        build_response(200, &[], "")
    });
    let report =
        WorkingDirectory::new().run_json(&format!("load -R100 -d200ms -c20 -T30 {upstream}"));
    assert!(report["requests"] == 20 && report["rate"].as_f64() < Some(30.0), "{report}");
}

#[test]
fn timeouts_count_in_the_percentiles() {
    let (upstream, _latch) = MockUpstream::start_with_latch();
    let report =
        WorkingDirectory::new().run_json(&format!("load -R20 -d500ms -T200ms {upstream}/hold"));
    assert_eq!(get_counts(&report, ["requests", "timeouts", "errors"]), [0, 10, 0]);
    assert!(report["latency_ms"]["p50"].as_f64() >= Some(200.0));
}

#[test]
fn sigint_prints_a_partial_report_even_if_the_target_hangs() {
    let (upstream, _latch) = MockUpstream::start_with_latch();
    let directory = WorkingDirectory::new();
    let mut command =
        directory.build_command(&format!("load -c3 -d1m -T1m --json {upstream}/hold"));
    let process = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    wait_until("three requests are in flight", || upstream.count_requests() == 3);
    kill_process(Pid::from_child(&process), Signal::INT).unwrap();
    let output = process.wait_with_output().unwrap();
    let report: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert!(output.status.success() && output.stderr.is_empty() && report["interrupted"] == true);
    assert_eq!(report["error_kinds"]["interrupted"], 3);
}

#[test]
fn load_supports_http2_and_verifies_certificates() {
    let authority = CertificateAuthority::new();
    let directory = WorkingDirectory::new();
    let upstream = authority.start_tls_upstream("other.example", false);
    let CommandResult { exit_code, text } =
        directory.run_command(&format!("load -R10 -d100ms -T30 https://{upstream}"));
    assert!(exit_code == 1 && text.contains("tls ×1"), "{text}");
    assert_eq!(
        directory.run_json(&format!("load -R10 -d100ms -T30 -k https://{upstream}"))["requests"],
        1
    );

    let gateway = Gateway::start("access_log = {}\n[[route]]\nrespond = {}");
    let report =
        directory.run_json(&format!("load -R50 -d100ms -T30 --http2 {}", gateway.format_url("/")));
    assert_eq!(report["status"]["200"], 5);
    wait_until("the access log contains an HTTP/2 request", || {
        gateway.read_file("stdout").contains("HTTP/2.0")
    });
}

#[test]
fn reports_and_errors_contain_no_secrets() {
    let directory = WorkingDirectory::with_file("s.toml", "\nheaders = 'Authorization: hush'");
    let unused_address = allocate_address();
    for (flags, expected_code, expected_text) in [
        (format!("-d100ms http://{unused_address}/?token=hush"), 1, "could not connect"),
        (format!("http://me:hush@{unused_address}/"), 2, "Authorization"),
        (format!("-H hush {unused_address}"), 2, "Name: value"),
        (format!("--scenario s.toml {unused_address}"), 1, "s.toml:2: expected headers"),
    ] {
        let CommandResult { exit_code, text } = directory.run_command(&format!("load {flags}"));
        assert!(
            exit_code == expected_code && text.contains(expected_text) && !text.contains("hush"),
            "{text}"
        );
    }
}
