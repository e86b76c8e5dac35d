//! `seawall capacity`. These tests do not depend on machine speed; simulations test the accuracy.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::{CommandResult, WorkingDirectory};
use crate::support::{MockUpstream, build_response};

#[test]
fn a_result_is_saved_reported_and_usable_for_a_plan_and_as_a_baseline() {
    let request_count = Arc::new(AtomicU32::new(0));
    let counter = request_count.clone();
    let upstream = MockUpstream::new(move |_| {
        build_response(200, &[], counter.fetch_add(1, Relaxed).to_string())
    });
    let exporter = MockUpstream::new(move |_| {
        let count = request_count.load(Relaxed);
        build_response(
            200,
            &[],
            format!("sql_total {}\nget_total {count}\ngc{{a=\"<b>\"}} 7", count * 3),
        )
    });
    let directory = WorkingDirectory::new();
    let pid = std::process::id();
    let result = directory.run_json(&format!(
        "capacity {upstream}/?token=hush --p99 20s --max-rate 4 --max-time 20s --pid {pid}
         --metrics {exporter} --gauge gc{{a=\"<b>\"}} --calls db=sql_total --calls cache=get_total
         --dependency db=100x10 --dependency cache=500 --save run.json --report run.html"
    ));
    assert!(result["knee"] == 4.0 && result["limit"] == "max_rate", "{result}");
    assert_eq!(result["at_target"]["rate"], 2.8);
    assert!(result["at_knee"]["gauges"]["memory MiB"].as_f64() > Some(1.0));
    assert_eq!(result["at_idle"]["gauges"]["gc{a=\"<b>\"}"], 7.0);
    assert!(
        result["dependencies"][0]["name"] == "db"
            && result["dependencies"][0]["gives_out_at"] == 300.0
    );

    let html = directory.read_file("run.html");
    assert!(
        html.matches("<svg").count() == 2 && html.contains("&lt;b&gt;") && !html.contains("<b>")
    );
    assert!(!(html + &directory.read_file("run.json")).contains("hush"));
    let plan = directory.run_json("plan --peak 40 --from run.json");
    assert!(plan["machines"] == 15 && plan["dependencies"][0]["calls_at_peak"] == 120, "{plan}");

    let failing_upstream = MockUpstream::with_status(500);
    let CommandResult { exit_code, text } = directory
        .run_command(&format!("capacity {failing_upstream} --p99 20s --baseline run.json"));
    assert!(
        exit_code == 1 && text.contains("a regression") && text.contains("status 500"),
        "{text}"
    );
}

#[test]
fn a_result_in_a_newer_format_is_rejected() {
    let CommandResult { exit_code, text } = WorkingDirectory::with_file("run", r#"{"format":2}"#)
        .run_command("plan --peak 1 --from run");
    assert!(exit_code == 1 && text.contains("has format 2"), "{text}");
}
