//! Config reloads, graceful shutdown and binary upgrades.

use std::fs;
use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::{Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};

use crate::support::{
    ChildGuard, ConfigBuilder, Gateway, GatewayFixture, MockUpstream, RawConnection,
    allocate_address, build_response, build_seawall_command, wait_until,
};
use crate::{bodies, tunnels};

fn format_static_route(body: &str) -> String {
    format!("[[route]]\nrespond.body = '{body}'\n")
}

#[test]
fn reload_applies_to_keep_alive_clients_and_leaves_tunnels_open() {
    let tunnel_upstream = tunnels::start_tunnel_upstream();
    let old_upstream = MockUpstream::with_name("a");
    let new_upstream = MockUpstream::with_name("b");
    let tunnel_route = format!(
        "[[route]]\npath = '/ws'\nupstream = 'ws'\n[upstream.ws]\nendpoints = '{tunnel_upstream}'"
    );
    let gateway = ConfigBuilder::new(&old_upstream).route(&tunnel_route).start();
    let mut tunnel = tunnels::open_tunnel(gateway.connect(), "/ws");
    let mut client = gateway.connect();
    assert_eq!(client.send_request("GET /", &[]).get_body_text(), "a");
    gateway.reload_config(&ConfigBuilder::new(&new_upstream).build());
    assert_eq!(client.send_request("GET /", &[]).get_body_text(), "b");
    assert!(tunnels::is_tunnel_alive(&mut tunnel));
    assert_eq!(gateway.get_metric("requests_total", r#"route="/",outcome="served""#), 2.0);
}

#[test]
fn reload_is_atomic() {
    let gateway = Gateway::start(&format_static_route("old"));
    let free_listen_address = allocate_address();
    let occupied_address = allocate_address();
    let conflicting_listener = TcpListener::bind(occupied_address).unwrap();
    let extended_config = format!(
        "listen = ['{}', '{free_listen_address}', '{occupied_address}']\n{}",
        gateway.address,
        format_static_route("new")
    );
    for (text, expected_error) in [
        (gateway.complete_config(&extended_config), "Address already in use"),
        (String::new(), "it has no route"),
        (gateway.complete_config("[[route]]\nrespnd = {}"), "did you mean `respond`?"),
        (
            gateway.complete_config(&format!("workers = 3\n{}", format_static_route("new"))),
            "cannot change the workers",
        ),
    ] {
        fs::write(gateway.resolve_path("seawall.toml"), text).unwrap();
        gateway.run_and_wait_for_log(expected_error, || gateway.send_signal(Signal::HUP));
        assert_eq!(gateway.get("/").get_body_text(), "old");
        assert!(TcpStream::connect(free_listen_address).is_err());
    }
    drop(conflicting_listener);
    gateway.reload_config(&extended_config);
    assert_eq!(
        RawConnection::connect(occupied_address).send_request("GET /", &[]).get_body_text(),
        "new"
    );
    gateway.reload_config(&format_static_route("narrow"));
    assert!(TcpStream::connect(occupied_address).is_err());
}

fn start_with_watch(fixture: GatewayFixture) -> Gateway {
    fixture.start_with_command(build_seawall_command().args([
        "run",
        "--watch",
        "-c",
        "seawall.toml",
    ]))
}

#[test]
fn watched_config_is_reloaded_after_kubernetes_symlink_swaps() {
    let fixture = GatewayFixture::new();
    let publish_version = |fixture: &GatewayFixture, version: &str| {
        fs::create_dir(fixture.resolve_path(version)).unwrap();
        fs::write(
            fixture.resolve_path(version).join("seawall.toml"),
            fixture.complete_config(&format_static_route(version)),
        )
        .unwrap();
        symlink(version, fixture.resolve_path("..data_tmp")).unwrap();
        fs::rename(fixture.resolve_path("..data_tmp"), fixture.resolve_path("..data")).unwrap();
    };
    publish_version(&fixture, "..1");
    symlink("..data/seawall.toml", fixture.resolve_path("seawall.toml")).unwrap();
    let gateway = start_with_watch(fixture);
    for (old_version, new_version) in [("..1", "..2"), ("..2", "..3")] {
        publish_version(&gateway, new_version);
        fs::remove_dir_all(gateway.resolve_path(old_version)).unwrap();
        wait_until("the gateway reloads the config", || {
            gateway.get("/").get_body_text() == new_version
        });
    }
}

#[test]
fn watched_config_is_not_loaded_during_a_partial_write() {
    let fixture = GatewayFixture::new();
    fixture.write_config(&format_static_route("old"));
    let gateway = start_with_watch(fixture);
    let mut file = fs::File::create(gateway.resolve_path("seawall.toml")).unwrap();
    file.write_all(gateway.complete_config(&format_static_route("half")).as_bytes()).unwrap();
    // The writer pauses for much longer than the debounce interval.
    std::thread::sleep(std::time::Duration::from_secs(1));
    assert_eq!(gateway.get("/").get_body_text(), "old");
    file.write_all(b"respond.status = 201\n").unwrap();
    drop(file);
    wait_until("the gateway reloads the config", || gateway.get("/").get_status() == 201);
}

#[test]
fn drain_fails_readiness_first_and_completes_every_request() {
    let (upstream, latch) = MockUpstream::start_with_latch();
    let mut gateway = ConfigBuilder::new(&upstream).global("drain.delay = '3s'").start();
    let [mut in_flight_client, mut keep_alive_client, mut idle_client, mut silent_client] =
        [(); 4].map(|()| gateway.connect());
    in_flight_client.send_request_head("GET /hold", &[]);
    keep_alive_client.send_request("GET /", &[]);
    idle_client.send_request("GET /", &[]);
    gateway.send_signal(Signal::TERM);
    wait_until("readiness fails", || gateway.send_admin_get("/readyz", &[]).get_status() == 503);
    assert_eq!(gateway.send_admin_get("/livez", &[]).get_status(), 200);
    for response in [keep_alive_client.send_request("GET /", &[]), gateway.get("/")] {
        assert_eq!(
            (response.get_status(), response.get_header("connection")),
            (200, Some("close"))
        );
    }
    assert!(idle_client.wait_for_close() && silent_client.wait_for_close());
    assert!(TcpStream::connect(gateway.address).is_err());
    latch.open();
    assert_eq!(in_flight_client.read_response().get_body_text(), "done");
    assert!(gateway.wait_for_exit().success());
}

#[test]
fn drain_lets_a_slow_client_finish_reading_its_last_response() {
    let upstream = MockUpstream::new(|_| build_response(200, &[], vec![0; 16 << 20]));
    let global_keys = "drain.delay = '0s'\ncache = { memory = '1GiB', max_body = '32MiB' }";
    let mut gateway =
        ConfigBuilder::new(&upstream).global(global_keys).route("cache.ttl = '1h'").start();
    let [mut slow_client, mut idle_client] = [(); 2].map(|()| gateway.connect());
    wait_until("the response is cached", || {
        idle_client.send_request("GET /", &[]).get_header("age").is_some()
    });
    slow_client.send_request_head("GET /", &["Connection: close"]);
    let head = slow_client.read_head().unwrap();
    gateway.send_signal(Signal::TERM);
    assert!(idle_client.wait_for_close());
    assert!(slow_client.read_body(head).is_complete);
    assert!(gateway.wait_for_exit().success());
}

#[test]
fn close_delimited_response_does_not_appear_complete_after_a_crash() {
    let upstream = bodies::start_truncating_upstream();
    let gateway = Gateway::start_with_upstream(&upstream);
    let mut client = gateway.connect();
    client.send_bytes("GET /stall HTTP/1.0\r\n\r\n");
    let head = client.read_head().unwrap();
    gateway.crash();
    assert!(!client.read_body(head).is_complete);
}

#[test]
fn drain_ends_at_its_deadline() {
    let upstream = tunnels::start_tunnel_upstream();
    let mut gateway = ConfigBuilder::new(&upstream)
        .global("drain = { delay = '0s', deadline = '300ms' }")
        .start();
    let mut tunnel = tunnels::open_tunnel(gateway.connect(), "/");
    gateway.send_signal(Signal::TERM);
    assert!(gateway.wait_for_exit().success() && tunnel.wait_for_close());
    assert!(gateway.read_log().contains("closing 1 connections"));
}

#[test]
fn twenty_reloads_and_an_upgrade_under_wrk_lose_no_request() {
    let upstream = MockUpstream::with_name("ok");
    let fixture = GatewayFixture::new();
    let format_config = |revision| {
        ConfigBuilder::new(&upstream)
            .route(&format!("response_headers.set.round = '{revision}'"))
            .build()
    };
    let mut gateway = fixture.start(&format_config(0));
    let load_generators = ["X-Kept: alive", "Connection: close"].map(|header| {
        let mut wrk = Command::new("wrk");
        wrk.args([
            "-t1",
            "-c8",
            "-d120s",
            "--timeout",
            "30s",
            "-H",
            header,
            &gateway.format_url("/"),
        ]);
        ChildGuard::spawn(wrk.stdout(Stdio::piped()))
    });
    let wait_for_traffic = || {
        let previous_count = upstream.count_requests();
        wait_until("the upstream receives 50 more requests", || {
            upstream.count_requests() > previous_count + 50
        });
    };
    for revision in 1..=20 {
        wait_for_traffic();
        gateway.reload_config(&format_config(revision));
    }
    let old_pid = gateway.pid;
    let token = gateway.read_admin_token();
    gateway.upgrade_binary();
    assert!(gateway.wait_for_exit().success() && gateway.pid != old_pid);
    wait_for_traffic();
    for mut wrk in load_generators {
        kill_process(Pid::from_child(&wrk.child), Signal::INT).unwrap();
        let report = std::io::read_to_string(wrk.child.stdout.take().unwrap()).unwrap();
        assert!(
            report.contains("requests in")
                && !report.contains("errors")
                && !report.contains("Non-2xx"),
            "{report}"
        );
    }
    let status =
        gateway.send_admin_get("/api/status", &[&format!("Authorization: Bearer {token}")]);
    assert!(status.get_body_text().contains(&format!("\"pid\":{}", gateway.pid)));
}

#[test]
fn failed_upgrade_leaves_the_old_process_serving() {
    let gateway = Gateway::start(&format_static_route("old"));
    gateway.write_config("nonsense");
    gateway.run_and_wait_for_log("upgrade failed", || gateway.send_signal(Signal::USR2));
    assert_eq!(
        (gateway.get("/").get_body_text(), gateway.read_file("state/pid")),
        ("old".into(), format!("{}\n", gateway.pid))
    );
}

#[test]
fn state_directory_lock_is_exclusive_even_after_an_upgrade() {
    let mut gateway = Gateway::start(&format_static_route("first"));
    let other_config = format!(
        "listen = '{}'\nadmin = '{}'\nstate_dir = 'state'\n{}",
        allocate_address(),
        allocate_address(),
        format_static_route("")
    );
    fs::write(gateway.resolve_path("other.toml"), other_config).unwrap();
    gateway.upgrade_binary();
    gateway.wait_for_exit();
    let result = build_seawall_command()
        .args(["run", "-c"])
        .arg(gateway.resolve_path("other.toml"))
        .output()
        .unwrap();
    assert_eq!(result.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&result.stderr).contains("another gateway is using it"));
}

#[test]
fn admin_token_is_private_and_survives_a_crash() {
    let gateway = Gateway::start(&format_static_route(""));
    let get_mode =
        |name| fs::metadata(gateway.resolve_path(name)).unwrap().permissions().mode() & 0o777;
    assert_eq!(
        ["state", "state/admin-token", "state/store.redb"].map(get_mode),
        [0o700, 0o600, 0o600]
    );
    let token = gateway.read_admin_token();
    assert!(!gateway.read_log().contains(&token));
    assert_eq!(gateway.crash().start(&format_static_route("")).read_admin_token(), token);
}
