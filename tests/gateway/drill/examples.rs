//! Runs the four drills in `examples/drills` against their real services.

use std::process::Command;

use serde_json::Value;

use crate::support::allocate_address;

fn run_example_drills(flags: &[&str]) -> [Value; 4] {
    let output = Command::new("python3")
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/examples/drills/run.py"))
        .args(["--json", "--seawall", env!("CARGO_BIN_EXE_seawall")])
        .args(["--host", &allocate_address().ip().to_string()])
        .args(flags)
        .output()
        .unwrap();
    eprintln!("{}", String::from_utf8_lossy(&output.stderr));
    let stdout = String::from_utf8(output.stdout).unwrap();
    let results: Vec<Value> = stdout.lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!(output.status.success(), results.iter().all(|result| result["passed"] == true));
    results.try_into().unwrap()
}

#[test]
fn every_example_drill_passes() {
    for result in run_example_drills(&[]) {
        assert_eq!(result["passed"], true, "{}: {}", result["name"], result["summary"]);
    }
}

#[test]
fn every_example_drill_fails_without_the_protection_that_it_tests() {
    let expected_reasons =
        ["availability: ", "availability: ", "availability: ", "time to recover: "];
    for (result, reason) in run_example_drills(&["--unprotected"]).iter().zip(expected_reasons) {
        assert_eq!(result["passed"], false, "{}", result["name"]);
        // The injected fault must cause the failure, not services that were already unhealthy.
        assert!(result["measured"]["availability"].as_f64().unwrap() < 0.95, "{result}");
        assert!(result["summary"].as_str().unwrap().contains(reason), "{result}");
    }
}
