//! Validates the files in `deploy` with the programs that consume them.

use std::fs::{read_to_string, write};
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::support::redis::Deployment;
use crate::support::{
    ChildGuard, ConfigBuilder, GatewayFixture, MockUpstream, RawConnection, allocate_address,
    build_seawall_command, capture_stdout, start_fleet, wait_until,
};

fn get_deploy_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("deploy").join(name)
}

#[test]
fn prometheus_scrapes_every_metric_that_the_rules_and_the_grafana_dashboard_use() {
    let upstream = MockUpstream::with_status(200);
    let redis = Deployment::start_standalone();
    let address = allocate_address();
    let global_keys = format!("limit.quota.rate = '9/s'\ndependency.db.nodes = 'tcp://{upstream}'");
    let route_keys = "limits = 'quota'\ncache = {}\nobjective.availability = '99%'";
    let [gateway] = start_fleet(
        &redis,
        &ConfigBuilder::new(&upstream)
            .global(&global_keys)
            .upstream("capacity = '9/s'")
            .route(route_keys)
            .build(),
    );
    gateway.get("/");
    let metrics_text = gateway.send_admin_get("/metrics", &[]).get_body_text();
    write(gateway.resolve_path("metrics"), &metrics_text).unwrap();
    capture_stdout(
        Command::new("promtool")
            .args(["check", "metrics"])
            .stdin(std::fs::File::open(gateway.resolve_path("metrics")).unwrap()),
    );
    capture_stdout(
        Command::new("promtool")
            .args(["check", "rules"])
            .arg(get_deploy_path("prometheus-rules.yml")),
    );

    let config = format!(
        "scrape_configs: [{{job_name: seawall, scrape_interval: 200ms, static_configs: [{{targets: ['{}']}}]}}]",
        gateway.admin_address
    );
    write(gateway.resolve_path("prometheus.yml"), config).unwrap();
    let mut prometheus = Command::new("prometheus");
    prometheus.current_dir(gateway.resolve_path("")).args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        "--log.level=error",
    ]);
    let _prometheus = ChildGuard::spawn_server(
        prometheus.arg(format!("--web.listen-address={address}")),
        address,
    );
    let run_query = |expression: &str| {
        let encoded: String = expression.bytes().map(|byte| format!("%{byte:02X}")).collect();
        RawConnection::connect(address)
            .send_request(&format!("GET /api/v1/query?query={encoded}"), &[])
    };
    wait_until("Prometheus has scraped the gateway", || {
        run_query("seawall_requests_total > 0").get_body_text().contains("served")
    });

    let [rules, grafana] = ["prometheus-rules.yml", "grafana.json"]
        .map(|file_name| read_to_string(get_deploy_path(file_name)).unwrap());
    let tokens = [&rules, &grafana].into_iter().flat_map(|text| {
        text.split(|character: char| !character.is_alphanumeric() && character != '_')
    });
    for name in tokens.filter(|token| token.starts_with("seawall_")) {
        assert!(
            metrics_text.contains(&format!("# TYPE {} ", name.trim_end_matches("_bucket"))),
            "{name}"
        );
    }
    let dashboard: Value = grafana.parse().unwrap();
    let panels = dashboard["panels"].as_array().unwrap();
    for target in panels.iter().flat_map(|panel| panel["targets"].as_array().unwrap()) {
        let response =
            run_query(&target["expr"].as_str().unwrap().replace("$__rate_interval", "1m"));
        assert_eq!(response.get_status(), 200, "{}", response.get_body_text());
    }
}

#[test]
fn prometheus_rules_fire_when_they_should() {
    let tests = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/gateway/prometheus-rules-test.yml");
    let output = capture_stdout(Command::new("promtool").args(["test", "rules", tests]));
    assert!(output.contains("SUCCESS"), "{output}");
}

#[test]
fn systemd_accepts_the_unit() {
    let fixture = GatewayFixture::new();
    let unit = read_to_string(get_deploy_path("seawall.service")).unwrap();
    write(
        fixture.resolve_path("seawall.service"),
        unit.replace("/usr/local/bin/seawall", env!("CARGO_BIN_EXE_seawall")),
    )
    .unwrap();
    let result = Command::new("systemd-analyze")
        .arg("verify")
        .arg(fixture.resolve_path("seawall.service"))
        .output()
        .unwrap();
    let stderr = String::from_utf8(result.stderr).unwrap();
    assert!(result.status.success() && !stderr.contains("seawall.service"), "{stderr}");
}

#[test]
fn configs_embedded_in_manifests_are_valid() {
    let fixture = GatewayFixture::new();
    for name in ["compose.yml", "kubernetes-edge.yml", "kubernetes-sidecar.yml"] {
        let manifest = read_to_string(get_deploy_path(name)).unwrap();
        let block = manifest.split_once(": |\n").unwrap().1;
        let indent = &block[..block.len() - block.trim_start().len()];
        let lines: Vec<_> =
            block.lines().take_while(|line| line.is_empty() || line.starts_with(indent)).collect();
        write(fixture.resolve_path("seawall.toml"), lines.join("\n")).unwrap();
        capture_stdout(
            build_seawall_command().args(["check", "-c"]).arg(fixture.resolve_path("seawall.toml")),
        );
    }
}
