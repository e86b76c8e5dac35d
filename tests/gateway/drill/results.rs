//! Drill measurements, reports and spec validation.

use std::fs;

use seawall_lab::drill::DrillSummary;
use serde_json::json;

use super::{configure_with_drills, count_active_faults, prepare_drill, run_drill};
use crate::support::{ConfigBuilder, HttpMessage, MockUpstream, build_response};

fn is_for_odd_record(method: &str, request: &HttpMessage) -> bool {
    let path = request.start_line.split(' ').nth(1).unwrap();
    request.start_line.starts_with(method) && path.ends_with(['1', '3', '5', '7', '9'])
}

#[test]
fn a_passing_result_is_saved_sent_to_the_gateway_and_written_as_an_html_report() {
    let [first, second] = ["a", "b"].map(MockUpstream::with_name);
    let gateway = configure_with_drills(&[&first, &second]).start();
    let drill_keys = format!(
        "due = '30d'\nrequire = {{ availability = '99%', eject = '2s', return = '15s' }}\n\
         fault = [{{ cut = '{first}', for = '2s' }}]"
    );
    let mut command = prepare_drill(&gateway, &drill_keys);
    let read_summary = || DrillSummary::from_file(gateway.resolve_path("drill.toml")).unwrap();
    assert_eq!(
        (read_summary().targets, read_summary().is_overdue),
        (vec![first.to_string()], true)
    );

    let result = run_drill(command.arg("--report").arg(gateway.resolve_path("page.html")));
    assert_eq!(result["passed"], true, "{result}");
    gateway.wait_for_log(&format!("{first} ejected: connections to it fail"));
    assert!(!read_summary().is_overdue);
    let drill_status = gateway.call_api_json("GET /api/drills");
    assert_eq!(
        (&drill_status["drills"][0]["summary"], &drill_status["faults"]),
        (&result["summary"], &json!([]))
    );
    let report = gateway.read_file("page.html");
    assert!(
        report.contains("Passed: &lt;b&gt;drill") && report.contains(&format!("ejected {first}"))
    );

    let old_results = json!({ "version": 1, "last_passed": "2020-01-01T00:00:00Z" });
    fs::write(gateway.resolve_path("drill.results.json"), old_results.to_string()).unwrap();
    assert!(read_summary().is_overdue);
}

#[test]
fn an_outage_lost_writes_and_a_wrong_prediction_each_fail_the_drill() {
    // The upstream acknowledges every write, but returns only even-numbered records.
    let lossy_upstream = MockUpstream::new(|request| {
        if is_for_odd_record("GET", request) {
            build_response(404, &[], "")
        } else {
            build_response(200, &[], &request.start_line)
        }
    });
    let gateway =
        configure_with_drills(&[&lossy_upstream]).route("breaker.enabled = false").start();
    let drill_keys = format!(
        "writes.url = '{}'\nrequire = {{ recovery = '500ms', lost_writes = 0 }}\n\
         predict.availability = '99%'\nfault = [{{ errors = 'app', for = '1s' }}]",
        gateway.format_url("/records/{n}")
    );
    // A failure to save the results file does not affect the result.
    fs::create_dir(gateway.resolve_path("drill.results.json")).unwrap();
    let result = run_drill(&mut prepare_drill(&gateway, &drill_keys));
    assert_eq!(result["problems"].as_array().unwrap().len(), 3, "{result}");
    let odd_writes = lossy_upstream
        .get_requests()
        .into_iter()
        .filter(|request| is_for_odd_record("PUT", request));
    assert_eq!(result["measured"]["lost_writes"], odd_writes.count() as f64);
    assert!(result["measured"]["recovery"].as_f64().unwrap() >= 0.9);
    assert!(result["timeline"].to_string().contains("only once the fault was undone"), "{result}");
}

#[test]
fn a_drill_requires_a_steady_state_and_stops_at_the_abort_threshold() {
    let drill_keys = "require.recovery = '1h'\nabort = { availability = '50%', for = '500ms' }\n\
                 fault = [{ cut = 'app', for = '10m' }]";
    for (status, expected_text, is_injection_expected) in
        [(500, "no steady state", false), (200, "aborted", true)]
    {
        let upstream = MockUpstream::with_status(status);
        let gateway = configure_with_drills(&[&upstream]).start();
        assert!(
            run_drill(&mut prepare_drill(&gateway, drill_keys))["summary"]
                .to_string()
                .contains(expected_text)
        );
        assert_eq!(count_active_faults(&gateway), 0);
        assert_eq!(
            gateway.find_metric("events_total", "injected").is_some(),
            is_injection_expected
        );
    }
}

#[test]
fn a_dry_run_sends_nothing_and_a_seed_makes_target_selection_deterministic() {
    let [first, second] = ["a", "b"].map(MockUpstream::with_name);
    let gateway = configure_with_drills(&[&first, &second]).start();
    let drill_keys = format!(
        "require.eject = '1s'\nfault = [{{ cut = ['{first}', '{second}'], pick = 1, for = '1s' }}]"
    );
    let selects_first = |seed: u32| {
        let plan = run_drill(prepare_drill(&gateway, &drill_keys).args([
            "--dry-run",
            "--seed",
            &seed.to_string(),
        ]));
        let [has_first, has_second] = [&first, &second]
            .map(|endpoint| plan.to_string().contains(&format!("hits {endpoint})")));
        assert_ne!(has_first, has_second, "{plan}");
        has_first
    };
    let selections: Vec<_> = (0..8).map(selects_first).collect();
    assert!(selections.contains(&true) && selections.contains(&false));
    assert_eq!(selections, (0..8).map(selects_first).collect::<Vec<_>>());
    assert_eq!(
        (
            first.count_requests() + second.count_requests(),
            gateway.find_metric("events_total", "injected")
        ),
        (0, None)
    );
}

#[test]
fn an_invalid_drill_file_is_rejected_with_a_diagnostic() {
    let gateway = configure_with_drills(&[&MockUpstream::with_name("a")]).start();
    let valid_requirement = "require.recovery = '1s'";
    for (requirement, fault, expected_text) in [
        ("", "cut = 'app', for = '1s'", "cannot fail"),
        ("require.availability = 99", "cut = 'app', for = '1s'", "expected a percentage"),
        ("require.lost_writes = 0", "cut = 'app', for = '1s'", "needs `writes`"),
        (valid_requirement, "cut = 'app'", "`for` is required"),
        (valid_requirement, "cut = 'app', for = '3h'", "two hours"),
        (valid_requirement, "cut = 'ap', for = '1s'", "the config has no"),
        (valid_requirement, "cut = 'app', cpu = 1, for = '1s'", "`cpu` does not go"),
        (valid_requirement, "cut = 'app', pick = 2, for = '1s'", "`pick`"),
        (valid_requirement, "command = 'true', for = '1s'", "add `undo`"),
        (
            valid_requirement,
            "kill = 'none.pid', undo = ':', for = '1s'",
            "cannot read the pid file",
        ),
    ] {
        let result = run_drill(&mut prepare_drill(
            &gateway,
            &format!("{requirement}\nfault = [{{ {fault} }}]"),
        ));
        assert!(result["error"].as_str().unwrap().contains(expected_text), "{result}");
    }
}

#[test]
fn the_example_in_the_drill_documentation_parses() {
    let markdown = include_str!("../../../docs/drills.md");
    let directory = tempfile::tempdir().unwrap();
    let example = markdown.split("```toml drill\n").nth(1).unwrap().split("```").next().unwrap();
    fs::write(directory.path().join("drill.toml"), example).unwrap();
    assert_eq!(
        DrillSummary::from_file(directory.path().join("drill.toml")).unwrap().targets,
        ["a"]
    );
}

#[test]
fn time_to_alert_is_measured_and_an_unreachable_receiver_aborts_before_any_fault() {
    let [first, second] = ["a", "b"].map(MockUpstream::with_name);
    let alert_receiver = MockUpstream::with_status(200);
    let global_keys = format!("drills = true\nalerts.chat = 'http://{alert_receiver}/'");
    let gateway = ConfigBuilder::with_endpoints(&[&first, &second]).global(&global_keys).start();
    let mut command = prepare_drill(
        &gateway,
        &format!("require.alert = '10s'\nfault = [{{ cut = '{first}', for = '4s' }}]"),
    );
    assert_eq!(run_drill(&mut command)["passed"], true);
    assert!(alert_receiver.count_requests() >= 2);
    drop(alert_receiver);
    fs::write(gateway.resolve_path("page.html"), "previous").unwrap();
    let output = command.arg("--report").arg(gateway.resolve_path("page.html")).output().unwrap();
    assert_eq!(gateway.read_file("page.html"), "previous");
    let output_text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(
        !output.status.success() && output_text.contains("alerts do not reach"),
        "{output_text}"
    );
}
