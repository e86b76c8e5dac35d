//! SLOs, and alert delivery to a real Alertmanager and to a mock chat webhook.

use std::process::Command;
use std::sync::Arc;

use parking_lot::Mutex;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::degrade::run_ctl;
use crate::support::{
    ChildGuard, ConfigBuilder, Gateway, GatewayFixture, Latch, MockUpstream, RawConnection,
    allocate_address, build_response, wait_until,
};

#[test]
fn shed_degraded_and_slow_responses_consume_an_error_budget_that_survives_a_restart() {
    let upstream = MockUpstream::new(|_| {
        std::thread::sleep(std::time::Duration::from_millis(2));
        build_response(200, &[], "")
    });
    let route_keys = "name = 'web'\nfallback = { status = 200 }\nlimits = 'quota'\nobjective = { availability = '50%', latency = '1m' }";
    let config = ConfigBuilder::new(&upstream)
        .global("drain.delay = '0s'\nlimit.quota.rate = '8/h'")
        .route(route_keys)
        .build();
    let mut gateway = Gateway::start(&config);
    for _ in 0..6 {
        gateway.get("/");
    }
    run_ctl(&gateway, "degrade web");
    assert_eq!([0; 4].map(|_| gateway.get("/").get_status()), [200, 200, 429, 429]);
    gateway.wait_for_metric("budget_left_ratio", "", 0.5);
    assert!(run_ctl(&gateway, "status").contains("0.5×"));
    run_ctl(&gateway, "restore web");

    gateway.send_signal(Signal::TERM);
    gateway.wait_for_exit();
    let gateway = gateway.crash().start(&config.replace("'1m'", "'1ms'"));
    assert_eq!(gateway.get_metric("budget_left_ratio", ""), 0.5);
    for _ in 0..4 {
        gateway.get("/");
    }
    gateway.wait_for_metric("budget_left_ratio", "", 0.0);
}

#[test]
fn firing_and_resolved_alerts_reach_alertmanager_and_a_recovered_chat_webhook() {
    let directory = GatewayFixture::new();
    let alertmanager_address = allocate_address();
    std::fs::write(
        directory.resolve_path("config"),
        "route: {receiver: none}\nreceivers: [{name: none}]",
    )
    .unwrap();
    let mut command = Command::new("prometheus-alertmanager");
    command.current_dir(directory.resolve_path("")).args([
        "--config.file=config",
        "--storage.path=data",
        "--cluster.listen-address=",
        "--log.level=error",
    ]);
    let _alertmanager = ChildGuard::spawn_server(
        command.arg(format!("--web.listen-address={alertmanager_address}")),
        alertmanager_address,
    );
    let get_active_alerts = || {
        let alerts: Value = RawConnection::connect(alertmanager_address)
            .send_request("GET /api/v2/alerts", &[])
            .get_body_text()
            .parse()
            .unwrap();
        let mut names: Vec<_> = alerts
            .as_array()
            .unwrap()
            .iter()
            .map(|alert| {
                assert_eq!(alert["labels"]["team"], "<shop>");
                alert["labels"]["alertname"].as_str().unwrap().to_owned()
            })
            // On a busy machine the failures last long enough to raise further alerts.
            .filter(|name| name == "SeawallDependencyDown" || name == "SeawallFastBurn")
            .collect();
        names.sort();
        names
    };

    let is_up = Latch::default();
    let messages = Arc::new(Mutex::new(Vec::new()));
    let chat_is_up = is_up.clone();
    let received_messages = messages.clone();
    let chat = MockUpstream::new(move |request| {
        if chat_is_up.is_open() {
            received_messages.lock().push(request.get_body_text());
        }
        build_response(if chat_is_up.is_open() { 200 } else { 500 }, &[], "")
    });
    let upstream = MockUpstream::with_status(500);
    let node_address = allocate_address();
    let global_keys = format!(
        "alerts = {{ alertmanager = 'http://{alertmanager_address}', chat = 'http://{chat}/s3cret', labels.team = '<shop>' }}
        dependency.db = {{ nodes = 'tcp://{node_address}', every = '100ms' }}"
    );
    let gateway = ConfigBuilder::new(&upstream)
        .global(&global_keys)
        .upstream("breaker.enabled = false")
        .route("objective.availability = '99.9%'")
        .start();
    for _ in 0..20 {
        gateway.get("/");
    }
    wait_until("both alerts fire", || {
        get_active_alerts() == ["SeawallDependencyDown", "SeawallFastBurn"]
    });
    gateway.wait_for_log("cannot notify");
    let test_result = gateway.call_api("POST /api/alerts/test", &json!({})).get_body_text();
    assert!(
        test_result.contains(r#""live":true"#) && test_result.contains(r#""live":false"#),
        "{test_result}"
    );
    let all_output =
        [test_result, gateway.read_log(), gateway.call_api_json("GET /api/alerts").to_string()]
            .concat();
    assert!(!all_output.contains("s3cret"));

    is_up.open();
    wait_until("the chat webhook receives a message", || !messages.lock().is_empty());
    let _node = MockUpstream::with_name_at(node_address, "");
    let list_lines = |text: &str| -> Vec<String> {
        let messages = messages.lock();
        let lines = messages.iter().flat_map(|message| message.split("\\n"));
        lines.filter(|line| line.contains(text)).map(String::from).collect()
    };
    wait_until("the dependency alert resolves", || {
        get_active_alerts() == ["SeawallFastBurn"] && list_lines("db is down").len() > 1
    });
    let lines = list_lines("db is down");
    let [firing_line, resolved_line] = &lines[..] else { panic!("{lines:?}") };
    assert!(firing_line.contains("URGENT"), "{firing_line}");
    assert!(
        resolved_line.contains("Over after") && !resolved_line.contains("URGENT"),
        "{resolved_line}"
    );
    let first_message = &messages.lock()[0];
    assert!(
        first_message.matches("URGENT").count() >= 2 && first_message.contains("&lt;shop&gt;"),
        "{first_message}"
    );
}

#[test]
fn alertmanager_url_credentials_are_sent_and_never_disclosed() {
    // The bcrypt hash of "s3c/ret".
    const PASSWORD_HASH: &str = "$2b$04$pAUQqLkOJ0TAMHsexBcEKOwDls3x/IYAm7mEOPAzJ3fmLrC76W4Xe";
    let directory = GatewayFixture::new();
    let address = allocate_address();
    std::fs::write(
        directory.resolve_path("config"),
        "route: {receiver: none}\nreceivers: [{name: none}]",
    )
    .unwrap();
    std::fs::write(
        directory.resolve_path("web"),
        format!("basic_auth_users: {{ops: '{PASSWORD_HASH}'}}"),
    )
    .unwrap();
    let mut command = Command::new("prometheus-alertmanager");
    command.current_dir(directory.resolve_path("")).args([
        "--config.file=config",
        "--web.config.file=web",
        "--storage.path=data",
        "--cluster.listen-address=",
        "--log.level=error",
        &format!("--web.listen-address={address}"),
    ]);
    let _alertmanager = ChildGuard::spawn_server(&mut command, address);
    let upstream = MockUpstream::with_status(200);
    for (password, expected) in [("s3c%2Fret", r#""live":true"#), ("s3c-wrong", "401")] {
        let alerts = format!("alerts.alertmanager = 'http://ops:{password}@{address}'");
        let gateway = ConfigBuilder::new(&upstream).global(&alerts).start();
        let result = gateway.call_api("POST /api/alerts/test", &json!({})).get_body_text();
        assert!(result.contains(expected), "{result}");
        let all_output =
            [result, gateway.read_log(), gateway.call_api_json("GET /api/alerts").to_string()]
                .concat();
        assert!(!all_output.contains("s3c"), "{all_output}");
    }
}

#[test]
fn alert_goes_to_every_alertmanager_address_and_to_one_chat_address() {
    let unreachable_address = allocate_address();
    let receivers = [(); 2].map(|()| MockUpstream::with_status(200));
    let addresses = [unreachable_address, receivers[0].address, receivers[1].address];
    let hosts = addresses.map(|address| format!("{} alerts.test\n", address.ip())).concat();
    let url = format!("http://alerts.test:{}", unreachable_address.port());
    let alerts = format!("alerts = {{ alertmanager = '{url}', chat = '{url}/chat' }}");
    let upstream = MockUpstream::with_status(200);
    let gateway = crate::dns::start_with_hosts(
        &hosts,
        &ConfigBuilder::new(&upstream).global(&alerts).build(),
    );
    let result = gateway.call_api("POST /api/alerts/test", &json!({})).get_body_text();
    assert_eq!(result.matches(r#""live":true"#).count(), 2, "{result}");
    let count_requests = |path: &str| {
        let count_at_receiver = |receiver: &MockUpstream| {
            receiver.get_requests().iter().filter(|request| request.get_target() == path).count()
        };
        receivers.each_ref().map(count_at_receiver)
    };
    assert_eq!(count_requests("/api/v2/alerts"), [1, 1]);
    assert_eq!(count_requests("/chat").iter().sum::<usize>(), 1);
}
