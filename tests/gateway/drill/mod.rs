//! Fault injection and `seawall drill`.

mod examples;
mod faults;
mod host;
mod results;

use std::fmt::Display;
use std::fs;
use std::process::Command;

use serde_json::Value;

use crate::support::{ConfigBuilder, Gateway, build_seawall_command};

/// Returns a config for `endpoints` that permits fault injection.
fn configure_with_drills(endpoints: &[&dyn Display]) -> ConfigBuilder {
    ConfigBuilder::with_endpoints(endpoints).global("drills = true")
}

/// Writes `drill.toml` with a short steady state and `extra_keys`. Returns the command to run it.
fn prepare_drill(gateway: &Gateway, extra_keys: &str) -> Command {
    let traffic = format!("traffic = {{ url = '{}', rate = '100/s' }}", gateway.format_url("/"));
    let spec = format!(
        "name = '<b>drill'\ngateway = 'seawall.toml'\nsteady = '500ms'\n{traffic}\n{extra_keys}"
    );
    fs::write(gateway.resolve_path("drill.toml"), spec).unwrap();
    let mut command = build_seawall_command();
    command.arg("drill").arg(gateway.resolve_path("drill.toml")).arg("--json");
    command
}

/// Runs a drill and returns its JSON result. Asserts that the exit code matches `passed`.
#[track_caller]
fn run_drill(command: &mut Command) -> Value {
    let output = command.output().unwrap();
    let result: Value = serde_json::from_slice(&output.stdout).unwrap();
    assert_eq!(output.status.code(), Some(i32::from(result["passed"] == false)), "{result}");
    result
}

fn count_active_faults(gateway: &Gateway) -> usize {
    gateway.call_api_json("GET /api/drills")["faults"].as_array().unwrap().len()
}
