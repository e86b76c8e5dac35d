//! Runtime overrides, set through `seawall ctl` and the admin API.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::{Value, json};

use super::{build_ctl_command, run_ctl, run_ctl_json, run_failing_ctl};
use crate::support::redis::Deployment;
use crate::support::{
    ChildGuard, ConfigBuilder, Gateway, MockUpstream, RawConnection, start_fleet, wait_until,
};

fn build_config(upstream: &MockUpstream, global_keys: &str) -> String {
    ConfigBuilder::new(upstream).global(global_keys).route("name = 'web'").build()
}

fn is_route_disabled(gateway: &Gateway) -> bool {
    gateway.get("/").get_status() == 503
}

#[test]
fn an_override_replicates_to_the_fleet_and_persists_across_restarts_without_redis() {
    let upstream = MockUpstream::with_status(200);
    let mut redis = Deployment::start_standalone();
    let gateways: [_; 3] = start_fleet(&redis, &build_config(&upstream, ""));
    assert_eq!(
        run_ctl_json(&gateways[0], "degrade web --why slow --who oncall")["confirmed"],
        true
    );
    wait_until("every gateway applies the override", || gateways.iter().all(is_route_disabled));
    let audit_record = &run_ctl_json(&gateways[2], "history")["history"][0];
    assert_eq!(
        [&audit_record["who"], &audit_record["why"], &audit_record["text"]],
        ["oncall", "slow", "degrade web"]
    );

    redis.servers[0].kill();
    let config = build_config(&upstream, &format!("redis.url = '{}'", redis.url));
    let gateways = gateways.map(|gateway| gateway.crash().start(&config));
    assert!(gateways.iter().all(|gateway| gateway.get("/").get_refusal() == (503, "switched_off")));

    assert_eq!(run_ctl_json(&gateways[1], "restore web")["confirmed"], false);
    assert_eq!(gateways.each_ref().map(is_route_disabled), [true, false, true]);
    redis.servers[0].restart();
    wait_until("every gateway applies the last write", || !gateways.iter().any(is_route_disabled));
}

#[test]
fn a_percentage_override_is_sticky_grows_monotonically_and_expires() {
    let upstream = MockUpstream::with_status(200);
    let gateway = Gateway::start(&build_config(&upstream, "trusted_proxies = '127.0.0.0/8'"));
    let find_refused_clients = || -> Vec<_> {
        let mut connection = gateway.connect();
        let mut get_status = |index| {
            connection
                .send_request("GET /", &[&format!("X-Forwarded-For: 10.0.0.{index}")])
                .get_status()
        };
        (0..200).filter(|&index| get_status(index) == 503).collect()
    };
    run_ctl(&gateway, "degrade web 25%");
    let refused_at_25 = find_refused_clients();
    assert!((30..70).contains(&refused_at_25.len()), "{} refused clients", refused_at_25.len());
    assert_eq!(find_refused_clients(), refused_at_25);
    run_ctl(&gateway, "degrade web 60%");
    let refused_at_60 = find_refused_clients();
    assert!(refused_at_60.len() > 90);
    assert!(refused_at_25.iter().all(|index| refused_at_60.contains(index)));
    run_ctl(&gateway, "undo");
    assert_eq!(find_refused_clients(), refused_at_25);
    run_ctl(&gateway, "degrade web --for 200ms");
    wait_until("the override expires", || find_refused_clients().is_empty());
}

#[test]
fn a_plan_is_applied_and_reverted_atomically() {
    let global_keys = "[limit.quota]\nrate = '1000/s'
        [plan.sale]
        actions = [
          { action = 'degrade', target = 'web' },
          { action = 'switch', target = 'previews', share = '50%' },
          { action = 'limit', target = 'quota', rate = '1/h' },
        ]
        [[route]]\npath = '/limited'\nrespond = {}\nlimits = 'quota'";
    let upstream = MockUpstream::with_status(200);
    let gateway = Gateway::start(&build_config(&upstream, global_keys));
    let get_statuses = || ["/", "/limited", "/limited"].map(|path| gateway.get(path).get_status());
    run_ctl(&gateway, "plan apply sale");
    assert_eq!(get_statuses(), [503, 200, 429]);
    assert_eq!(
        gateway.call_api_json("GET /api/switches")["off"],
        json!({ "previews": 0.5, "web": 1.0 })
    );
    assert!(run_ctl(&gateway, "status").contains("plan sale"));
    assert!(run_failing_ctl(&gateway, "restore web").contains("revert the plan"));
    run_ctl(&gateway, "plan revert sale");
    assert_eq!(get_statuses(), [200; 3]);
    assert!(run_ctl(&gateway, "events").contains("lifted plan sale"));
}

#[test]
fn an_invalid_command_changes_nothing_and_an_unknown_target_lists_valid_ones() {
    let upstream = MockUpstream::with_status(200);
    let gateway = Gateway::start(&build_config(&upstream, ""));
    assert!(run_failing_ctl(&gateway, "degrade wbe").contains("web"));
    for arguments in
        ["degrade web 120%", "degrade web --for soon", "deny nobody", "limit none 1/s", "undo"]
    {
        assert!(run_failing_ctl(&gateway, arguments).starts_with("error: "), "{arguments}");
    }
    run_failing_ctl(&gateway, &format!("drain {upstream}"));
    let body_with_unknown_key =
        json!({ "set": { "action": "degrade", "target": "web" }, "four": "1m" });
    assert_eq!(gateway.call_api("POST /api/set", &body_with_unknown_key).get_status(), 422);
    assert_eq!(
        (run_ctl_json(&gateway, "history"), is_route_disabled(&gateway)),
        (json!({ "history": [] }), false)
    );
}

#[test]
fn canary_drain_and_deny_overrides_take_effect() {
    let [first, second, canary] = ["one", "two", "new"].map(MockUpstream::with_name);
    let global_keys = format!("[upstream.next]\nendpoints = ['{canary}']");
    let route = "name = 'web'\ncanary = { upstream = 'next', steps = '50%' }";
    let gateway =
        ConfigBuilder::with_endpoints(&[&first, &second]).global(&global_keys).route(route).start();
    let is_served_by = |name| (0..20).all(|_| gateway.get("/").get_body_text() == name);
    run_ctl(&gateway, "canary web 100%");
    assert!(is_served_by("new"));
    run_ctl(&gateway, "canary web 0%");
    run_ctl(&gateway, &format!("drain {first}"));
    assert!(is_served_by("two"));
    run_ctl(&gateway, &format!("undrain {first}"));
    wait_until("the undrained endpoint receives requests", || {
        gateway.get("/").get_body_text() == "one"
    });

    run_ctl(&gateway, "deny 127.0.0.0/8");
    assert_eq!(gateway.get("/").get_refusal(), (403, "denied"));
    run_ctl(&gateway, "deny 127.1.2.3/8 --reset");
    assert_eq!(gateway.get("/").get_status(), 200);
}

#[test]
fn admission_control_in_observe_mode_refuses_nothing() {
    let (upstream, latch) = MockUpstream::start_with_latch();
    let gateway = ConfigBuilder::new(&upstream).upstream("concurrency = 1").start();
    let mut blocked_client = gateway.connect();
    blocked_client.send_request_head("POST /hold", &[]);
    wait_until("the upstream receives the request", || upstream.count_requests() == 1);
    assert_eq!(gateway.get("/").get_status(), 503);
    run_ctl(&gateway, "observe app");
    assert_eq!(gateway.get("/").get_status(), 200);
    latch.open();
}

#[test]
fn tail_prints_the_requests_that_match_its_filter() {
    let upstream = MockUpstream::with_status(200);
    let gateway = Gateway::start(&build_config(&upstream, ""));
    let mut tail = ChildGuard::spawn(
        build_ctl_command(&gateway, "tail path=/matching --json").stdout(Stdio::piped()),
    );
    let mut lines = BufReader::new(tail.child.stdout.take().unwrap()).lines();
    let reader = std::thread::spawn(move || lines.next().unwrap().unwrap());
    wait_until("tail prints a line", || {
        gateway.get("/other");
        gateway.get("/matching?token=secret");
        reader.is_finished()
    });
    let line = reader.join().unwrap();
    assert!(line.contains("/matching") && !line.contains("secret"), "{line}");
}

#[test]
fn the_read_token_can_watch_switches_but_cannot_mutate() {
    let upstream = MockUpstream::with_status(200);
    let gateway = Gateway::start(&build_config(&upstream, ""));
    let authorization =
        &format!("Authorization: Bearer {}", gateway.read_file("state/read-token").trim());
    let parse_json = |body: Vec<u8>| serde_json::from_slice::<Value>(&body).unwrap();
    let version =
        parse_json(gateway.send_admin_get("/api/switches", &[authorization]).body)["version"]
            .take();
    let mut watcher = RawConnection::connect(gateway.admin_address);
    watcher.send_request_head(
        &format!("GET /api/switches?after={}", version.as_str().unwrap()),
        &[authorization],
    );
    run_ctl(&gateway, "switch previews");
    assert_eq!(parse_json(watcher.read_response().body)["off"], json!({ "previews": 1.0 }));

    let document = parse_json(gateway.send_admin_get("/api/openapi.json", &[authorization]).body);
    let post_paths =
        document["paths"].as_object().unwrap().iter().filter(|(_, item)| item["post"].is_object());
    let statuses = post_paths.map(|(path, _)| {
        RawConnection::connect(gateway.admin_address)
            .send_request(&format!("POST {path}"), &[authorization])
            .get_status()
    });
    assert_eq!(statuses.collect::<Vec<_>>(), [403; 12]);
    assert_eq!(gateway.send_admin_get("/api/tail", &[authorization]).get_status(), 403);
}
