//! Backward compatibility: data written by the first release of each storage format must load
//! without loss. Never regenerate the fixture files in this directory.

use std::fs::{File, create_dir};
use std::path::{Path, PathBuf};
use std::process::Command;

use flate2::read::GzDecoder;

use crate::degrade::run_ctl_json;
use crate::support::redis::{Deployment, PASSWORD};
use crate::support::{
    ConfigBuilder, Gateway, GatewayFixture, MockUpstream, build_seawall_command, capture_stdout,
    start_fleet, wait_until,
};

fn get_fixture_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/gateway/format_compatibility").join(name)
}

fn build_config(upstream: &MockUpstream) -> String {
    let global_keys = "[[route]]\nname = 'search'\npath = '/search'\nupstream = 'app'";
    ConfigBuilder::new(upstream)
        .global(global_keys)
        .route("name = 'orders'\nfallback = 'defer'")
        .build()
}

fn assert_override_is_loaded(gateway: &Gateway) {
    assert_eq!(gateway.get("/search").get_refusal(), (503, "switched_off"));
    assert_eq!(run_ctl_json(gateway, "history")["history"][0]["why"], "slow");
}

#[test]
fn a_format_1_state_directory_loads_its_override_history_and_deferred_write() {
    let fixture = GatewayFixture::new();
    let upstream = MockUpstream::start_echo();
    create_dir(fixture.resolve_path("state")).unwrap();
    for name in ["store", "spool"] {
        let compressed = File::open(get_fixture_path(&format!("{name}-1.redb.gz"))).unwrap();
        let mut database =
            File::create(fixture.resolve_path(&format!("state/{name}.redb"))).unwrap();
        std::io::copy(&mut GzDecoder::new(compressed), &mut database).unwrap();
    }
    let gateway = fixture.start(&build_config(&upstream));
    assert_override_is_loaded(&gateway);
    wait_until("the write is delivered", || upstream.count_requests() == 1);
    let write = upstream.get_last_request();
    assert_eq!(
        (
            write.get_target(),
            write.get_header("idempotency-key"),
            write.get_header("content-length")
        ),
        ("/orders?n=1", Some("kept"), Some("5"))
    );
}

#[test]
fn format_1_overrides_in_redis_are_applied() {
    let upstream = MockUpstream::start_echo();
    let redis = Deployment::start_standalone();
    let mut cli = Command::new("redis-cli");
    cli.args(["-p", &redis.servers[0].port.to_string(), "-a", PASSWORD, "--no-auth-warning"]);
    capture_stdout(cli.stdin(File::open(get_fixture_path("steering-1.redis")).unwrap()));
    let [gateway] = start_fleet(&redis, &build_config(&upstream));
    wait_until("the override is loaded from Redis", || gateway.get("/search").get_status() == 503);
    assert_override_is_loaded(&gateway);
}

#[test]
fn plan_accepts_a_format_1_baseline() {
    let plan = capture_stdout(
        build_seawall_command()
            .args(["plan", "--peak", "40", "--json", "--from"])
            .arg(get_fixture_path("baseline-1.json")),
    );
    assert_eq!(plan.parse::<serde_json::Value>().unwrap()["machines"], 15);
}
