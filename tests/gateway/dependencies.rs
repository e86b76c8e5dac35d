//! How dependency health affects routing, readiness and TCP proxy ports. The probes are tested
//! separately, against each database.

mod cancel;
mod roles;
mod servers;
mod sessions;
mod tls;

use std::net::SocketAddr;

use serde_json::Value;

use crate::degrade::run_ctl;
use crate::support::redis::{Deployment, PASSWORD};
use crate::support::{
    CertificateAuthority, ConfigBuilder, Gateway, GatewayFixture, MockUpstream, RawConnection,
    allocate_address, build_seawall_command, wait_until,
};
use crate::tls::start_tls_gateway;

fn format_redis_dependency(redis: &Deployment, extra_keys: &str) -> String {
    let nodes: Vec<_> = redis
        .servers
        .iter()
        .map(|server| format!("redis://:{PASSWORD}@127.0.0.1:{}", server.port))
        .collect();
    format!("[dependency.db]\nnodes = {nodes:?}\nevery = '100ms'\n{extra_keys}\n")
}

fn get_probe_statuses(gateway: &Gateway) -> [u16; 3] {
    ["/livez", "/readyz", "/healthz"].map(|path| gateway.send_admin_get(path, &[]).get_status())
}

#[test]
fn unhealthy_dependency_degrades_its_routes_and_affects_readiness_only_if_configured() {
    let upstream = MockUpstream::with_name("real");
    let mut redis = Deployment::start_standalone();
    let format_config = |redis: &Deployment, extra_keys| {
        let other_routes = "[[route]]\npath = '/free'\nupstream = 'app'\n[[route]]\npath = '/low'\nupstream = 'app'\npriority = 'low'";
        let global_keys = format!(
            "pressure.dependencies = 'db'\n{}{other_routes}",
            format_redis_dependency(redis, extra_keys)
        );
        ConfigBuilder::new(&upstream)
            .global(&global_keys)
            .route("needs = 'db'\nfallback = { body = 'spare' }")
            .build()
    };
    let gateway = Gateway::start(&format_config(&redis, ""));
    assert_eq!(
        (gateway.get("/").get_body_text(), get_probe_statuses(&gateway)),
        ("real".into(), [200; 3])
    );

    redis.servers[0].kill();
    gateway.wait_for_metric("dependency_up", "", 0.0);
    assert_eq!(["/", "/free"].map(|path| gateway.get(path).get_body_text()), ["spare", "real"]);
    assert_eq!(gateway.send_request("POST /", &[]).get_refusal(), (503, "dependency_down"));
    assert_eq!(get_probe_statuses(&gateway), [200, 200, 503]);
    wait_until("low-priority routes are degraded", || gateway.get("/low").get_status() == 503);
    let outputs = [
        run_ctl(&gateway, "status"),
        gateway.send_admin_get("/healthz", &[]).get_body_text(),
        gateway.read_log(),
    ];
    assert!(outputs[0].contains("DOWN") && !outputs.concat().contains(PASSWORD), "{outputs:?}");

    gateway.reload_config(&format_config(&redis, "readiness = true"));
    assert_eq!(get_probe_statuses(&gateway), [200, 503, 503]);
    redis.servers[0].restart();
    wait_until("all probes and the route recover", || {
        get_probe_statuses(&gateway) == [200; 3] && gateway.get("/").get_body_text() == "real"
    });
}

#[test]
fn reads_avoid_an_endpoint_and_an_upstream_whose_replica_stops_replicating() {
    let [writer, near, far] = ["writer", "near", "far"].map(MockUpstream::with_name);
    let redis = Deployment::start_replicated();
    let primary_port = redis.servers[0].port;
    let replica_port = redis.servers[1].port;
    let replica_endpoint =
        format!("{{ address = '{near}', replica = '127.0.0.1:{replica_port}' }}");
    let global_keys = format!(
        "{}[upstream.alone]\nendpoints = ['{near}']\nreplica = '127.0.0.1:{replica_port}'
        [upstream.mixed]\nendpoints = [{replica_endpoint}, '{far}']\nslow_start = '0s'
        [[route]]\npath = '/mixed'\nupstream = 'mixed'",
        format_redis_dependency(&redis, "")
    );
    let gateway = ConfigBuilder::new(&writer)
        .global(&global_keys)
        .route("reads = { upstream = 'alone' }")
        .start();
    assert_eq!(gateway.get("/").get_body_text(), "near");
    redis.servers[1].run_command("REPLICAOF 127.0.0.1 1");
    wait_until("reads go to the writer", || gateway.get("/").get_body_text() == "writer");
    wait_until("reads avoid the lagging endpoint", || {
        (0..20).all(|_| gateway.get("/mixed").get_body_text() == "far")
    });
    for method in ["POST", "PUT", "DELETE"] {
        wait_until("the lagging endpoint serves a write", || {
            gateway.send_request(&format!("{method} /mixed"), &[]).get_body_text() == "near"
        });
    }
    redis.servers[1].run_command(&format!("REPLICAOF 127.0.0.1 {primary_port}"));
    wait_until("reads return to the replica", || {
        ["/", "/mixed"].map(|path| gateway.get(path).get_body_text()) == ["near"; 2]
    });
}

#[test]
fn tls_probes_trust_only_the_certificate_authorities_in_ssl_cert_file() {
    let fixture = GatewayFixture::new();
    let upstream = MockUpstream::with_status(200);
    let [redis, other_redis] = [(); 2].map(|()| Deployment::start_standalone_with_tls());
    let [web, other_web] = [(); 2].map(|()| {
        let fixture = GatewayFixture::new();
        CertificateAuthority::new()
            .write_certificate(&fixture.resolve_path("web"), &fixture.address.ip().to_string());
        start_tls_gateway(fixture, &upstream, &["web"])
    });
    let ca_certificates = [web.resolve_path("ca.pem"), redis.ca_file.clone().unwrap()];
    let ca_certificates = ca_certificates.map(|file| std::fs::read(file).unwrap()).concat();
    std::fs::write(fixture.resolve_path("trusted"), ca_certificates).unwrap();
    fixture.write_config(&format!(
        "dependency.redis = {{ nodes = ['{}', '{}'], every = '100ms' }}
        dependency.web = {{ nodes = ['https://{}', 'https://{}'], every = '100ms' }}",
        redis.url, other_redis.url, web.address, other_web.address
    ));
    let gateway = fixture.start_with_command(
        build_seawall_command().args(["run", "-c", "seawall.toml"]).env("SSL_CERT_FILE", "trusted"),
    );
    for name in ["redis", "web"] {
        wait_until(
            "one node passes its probe and the other fails certificate verification",
            || {
                let health: Value =
                    gateway.send_admin_get("/healthz", &[]).get_body_text().parse().unwrap();
                let nodes = &health["dependencies"][name]["nodes"];
                nodes[0]["role"].is_string()
                    && nodes[1]["error"].to_string().contains("certificate")
            },
        );
    }
}

/// Opens an authenticated Redis session through `address`. Returns `None` if the proxy closes it.
fn open_redis_session(address: SocketAddr) -> Option<RawConnection> {
    let mut connection = RawConnection::connect(address);
    try_redis_command(&mut connection, &format!("AUTH {PASSWORD}")).then_some(connection)
}

/// Sends `command`, and returns whether the reply is `+OK`.
fn try_redis_command(connection: &mut RawConnection, command: &str) -> bool {
    connection.send_bytes(format!("{command}\r\n"))
        && connection.read_bytes(5).is_some_and(|reply| reply == b"+OK\r\n")
}

#[test]
fn tcp_proxy_keeps_sessions_across_reload_and_upgrade_and_follows_the_primary() {
    let mut redis = Deployment::start_replicated();
    let port = allocate_address();
    let config = format_redis_dependency(&redis, &format!("primary = '{port}'"));
    let mut gateway = Gateway::start(&config);
    let mut first_session = open_redis_session(port).unwrap();
    gateway.reload_config(&config);
    assert_eq!(gateway.get_metric("port_sessions", ""), 1.0);
    gateway.upgrade_binary();
    assert!(
        try_redis_command(&mut first_session, "SET a 1")
            && try_redis_command(&mut open_redis_session(port).unwrap(), "SET a 2")
    );

    redis.servers[0].kill();
    assert!(first_session.wait_for_close());
    redis.servers[1].run_command("REPLICAOF NO ONE");
    wait_until("writes resume", || {
        open_redis_session(port)
            .is_some_and(|mut connection| try_redis_command(&mut connection, "SET a 3"))
    });
    let health: Value = gateway.send_admin_get("/healthz", &[]).get_body_text().parse().unwrap();
    assert_eq!(
        health["dependencies"]["db"]["primary"],
        format!("127.0.0.1:{}", redis.servers[1].port)
    );
}
