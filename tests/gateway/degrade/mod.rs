//! Graceful degradation: fallbacks, deferred writes, resource pressure and runtime overrides.

mod defer;
mod fallbacks;
mod overrides;
mod pressure;

use serde_json::Value;

use crate::support::{Gateway, HttpMessage, build_seawall_command, capture_stdout};

/// Returns a `seawall ctl` command for `gateway`. `arguments` is split at spaces.
fn build_ctl_command(gateway: &Gateway, arguments: &str) -> std::process::Command {
    let mut command = build_seawall_command();
    command
        .args(["ctl", "-c"])
        .arg(gateway.resolve_path("seawall.toml"))
        .args(arguments.split(' '));
    command
}

/// Runs `seawall ctl`, which must succeed, and returns its standard output.
#[track_caller]
pub(crate) fn run_ctl(gateway: &Gateway, arguments: &str) -> String {
    capture_stdout(&mut build_ctl_command(gateway, arguments))
}

/// Runs `seawall ctl` with `--json`, and parses its standard output.
#[track_caller]
pub(crate) fn run_ctl_json(gateway: &Gateway, arguments: &str) -> Value {
    serde_json::from_str(&run_ctl(gateway, &format!("{arguments} --json"))).unwrap()
}

/// Runs `seawall ctl`, which must fail, and returns its standard error.
#[track_caller]
fn run_failing_ctl(gateway: &Gateway, arguments: &str) -> String {
    let output = build_ctl_command(gateway, arguments).output().unwrap();
    assert!(!output.status.success(), "expected `ctl {arguments}` to fail");
    String::from_utf8(output.stderr).unwrap()
}

/// Returns the value of `Seawall-Degraded`, or `"no"` if the header is absent.
fn get_degraded_header(response: &HttpMessage) -> &str {
    response.get_header("seawall-degraded").unwrap_or("no")
}
