//! The status without an incident, `ctl reload`, and the history across restarts.

use rustix::process::Signal;
use serde_json::json;

use crate::degrade::{run_ctl, run_ctl_json};
use crate::support::redis::Deployment;
use crate::support::{
    ConfigBuilder, Gateway, MockUpstream, build_seawall_command, capture_stdout, start_fleet,
    wait_until,
};

fn count_samples(gateway: &Gateway) -> usize {
    gateway.call_api_json("GET /api/overview")["timeline"].as_array().unwrap().len()
}

#[test]
fn all_is_well_only_once_a_request_has_succeeded() {
    let (upstream, latch) = MockUpstream::start_with_latch();
    let gateway = Gateway::start_with_upstream(&upstream);
    let starts_with = |text| run_ctl(&gateway, "status").starts_with(text);
    assert!(starts_with("No requests in the last minute."));
    gateway.get("/");
    assert!(starts_with("All is well. 1 of 1 requests were served in the last minute."));
    let mut clients = Vec::new();
    wait_until("the status reports the wait", || {
        if clients.len() < count_samples(&gateway) {
            clients.push_mut(gateway.connect()).send_request_head("GET /hold", &[]);
        }
        starts_with("Requests are waiting for a response.")
    });
    latch.open();
    wait_until("the status reports the response", || starts_with("All is well."));
}

#[test]
fn ctl_and_check_find_the_config_and_reload_reports_its_result() {
    let upstream = MockUpstream::with_status(200);
    let gateway = Gateway::start_with_upstream(&upstream);
    let build_command = |arguments: &[&str]| {
        let mut command = build_seawall_command();
        command.current_dir(gateway.resolve_path("")).args(arguments);
        command
    };
    capture_stdout(&mut build_command(&["check"]));
    for (config, expected) in
        [("[[route]]\nupstream = 'missing'", "missing"), ("[[route]\n", "seawall.toml:")]
    {
        gateway.write_config(config);
        let output = build_command(&["ctl", "reload"]).output().unwrap();
        let stderr = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(1));
        assert!(stderr.contains("was rejected") && stderr.contains(expected), "{stderr}");
        wait_until("the status names the rejection", || {
            capture_stdout(&mut build_command(&["ctl", "status"])).starts_with("the last reload")
        });
    }
    gateway.write_config("[[route]]\nrespond = { status = 204 }");
    assert!(capture_stdout(&mut build_command(&["ctl", "reload"])).starts_with("Done: reload"));
    assert_eq!(gateway.get("/").get_status(), 204);
    assert!(gateway.list_findings().is_empty());
}

#[test]
fn events_and_samples_survive_an_upgrade_and_a_crash() {
    let upstream = MockUpstream::with_status(200);
    let config = ConfigBuilder::new(&upstream).route("name = 'web'").build();
    let mut gateway = Gateway::start(&config);
    run_ctl(&gateway, "degrade web --why test");
    let get_first_sample =
        |gateway: &Gateway| gateway.call_api_json("GET /api/overview")["timeline"][0].clone();
    wait_until("there is a sample", || get_first_sample(&gateway).is_object());
    let first_sample = get_first_sample(&gateway);
    let events = run_ctl_json(&gateway, "events");
    assert!(events.to_string().contains("degrade web"));

    gateway.upgrade_binary();
    gateway.wait_for_exit();
    assert_eq!(run_ctl_json(&gateway, "events"), events);
    let pid = gateway.pid;
    let fixture = gateway.crash();
    wait_until("the new process has exited", || {
        !std::fs::exists(format!("/proc/{pid}/fd/0")).unwrap_or(false)
            && std::net::TcpStream::connect(fixture.admin_address).is_err()
    });
    fixture.write_file(
        "state/history.jsonl",
        fixture.read_file("state/history.jsonl") + "{\"event\":{\"ti",
    );
    let gateway = fixture.start(&config);
    assert_eq!(run_ctl_json(&gateway, "events"), events);
    assert_eq!(get_first_sample(&gateway), first_sample);
}

#[test]
fn a_repeated_change_is_one_change() {
    let upstream = MockUpstream::with_status(200);
    let gateway = ConfigBuilder::new(&upstream).route("name = 'web'").start();
    let request = json!({ "set": { "action": "degrade", "target": "web" } });
    crate::support::run_concurrently(2, |_| gateway.call_api("POST /api/set", &request));
    run_ctl(&gateway, "undo");
    assert_eq!(gateway.get("/").get_status(), 200);
}

#[test]
fn a_gateway_that_drains_is_not_reported_as_lost() {
    let upstream = MockUpstream::with_status(200);
    let redis = Deployment::start_standalone();
    let [gateway, mut other_gateway] = start_fleet(&redis, &ConfigBuilder::new(&upstream).build());
    let count_members =
        || gateway.call_api_json("GET /api/overview")["fleet"].as_array().unwrap().len();
    wait_until("the gateways see each other", || count_members() == 2);
    other_gateway.send_signal(Signal::INT);
    other_gateway.wait_for_exit();
    // Redis keeps a heartbeat for longer than a loss takes to detect.
    wait_until("the heartbeat expires", || count_members() == 1);
    assert!(gateway.list_findings().is_empty());
}

#[test]
fn chart_series_add_up_to_the_offered_rate() {
    let gateway =
        Gateway::start("limit.quota.rate = '1/h'\n[[route]]\nrespond = {}\nlimits = 'quota'");
    wait_until("a sample has rate-limited requests", || {
        gateway.get("/");
        let overview = gateway.call_api_json("GET /api/overview?limit=1");
        let sample = &overview["timeline"][0];
        let series = ["served", "shed", "degraded", "failed", "limited", "other"];
        let sum: f64 = series.iter().filter_map(|name| sample[name].as_f64()).sum();
        assert_eq!(sum, sample["offered"].as_f64().unwrap_or(0.0));
        sample["limited"].as_f64() > Some(0.0)
    });
}

#[test]
fn a_service_that_is_not_running_is_named() {
    let gateway = Gateway::start_with_upstream(&crate::support::allocate_address());
    wait_until("the status names the cause", || {
        gateway.get("/");
        let status = run_ctl(&gateway, "status");
        status.starts_with("app does not accept connections.")
    });
}
