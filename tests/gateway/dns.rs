//! DNS resolution of endpoints. The gateway runs with its own hosts file and reaches no name
//! server.

use std::net::{Ipv6Addr, SocketAddr};
use std::process::Command;

use crate::support::{
    ConfigBuilder, Gateway, GatewayFixture, MockUpstream, RawConnection, allocate_address,
    wait_until,
};

pub(crate) fn start_with_hosts(hosts: &str, config: &str) -> Gateway {
    start_with_name_sources("files", hosts, config)
}

/// `sources` is the `hosts` entry of `nsswitch.conf`. The name server is a loopback address without
/// a listener.
fn start_with_name_sources(sources: &str, hosts: &str, config: &str) -> Gateway {
    let fixture = GatewayFixture::new();
    fixture.write_config(config);
    std::fs::write(fixture.resolve_path("hosts"), hosts).unwrap();
    std::fs::write(fixture.resolve_path("nsswitch.conf"), format!("hosts: {sources}\n")).unwrap();
    std::fs::write(
        fixture.resolve_path("resolv.conf"),
        format!("nameserver {}\n", allocate_address().ip()),
    )
    .unwrap();
    let script = r#"for file in hosts nsswitch.conf resolv.conf; do
                        mount --bind $file /etc/$file || exit
                    done
                    exec "$0" run -c seawall.toml"#;
    let program = env!("CARGO_BIN_EXE_seawall");
    fixture.start_with_command(
        Command::new("unshare")
            .args(["-rm", "sh", "-c", script, program])
            .env("RESOLV_MULTI", "on"),
    )
}

#[test]
fn dns_changes_are_applied_and_addresses_are_kept_when_lookups_fail() {
    let upstream_a = MockUpstream::with_name("a");
    let upstream_b = MockUpstream::with_name("b");
    let name = format!("app.test:{}", upstream_a.address.port());
    let format_record = |upstream: &MockUpstream| format!("{} app.test\n", upstream.address.ip());
    let config = ConfigBuilder::new(&name).upstream("dns_refresh = '50ms'").build();
    let gateway = start_with_name_sources("files dns", &format_record(&upstream_a), &config);
    let mut client = gateway.connect();
    let mut get_upstream_name = || {
        let response = client.send_request("GET /", &[]);
        assert_eq!(response.get_status(), 200);
        response.get_body_text()
    };
    assert_eq!(get_upstream_name(), "a");
    std::fs::write(gateway.resolve_path("hosts"), format_record(&upstream_b)).unwrap();
    wait_until("the gateway uses the new address", || get_upstream_name() == "b");

    gateway.run_and_wait_for_log("cannot look up", || {
        std::fs::write(gateway.resolve_path("hosts"), "").unwrap()
    });
    for _ in 0..20 {
        assert_eq!(get_upstream_name(), "b");
    }
    std::fs::write(
        gateway.resolve_path("hosts"),
        format_record(&upstream_a) + &format_record(&upstream_b),
    )
    .unwrap();
    gateway.wait_for_metric("endpoint_up", "", 2.0);
}

#[test]
fn gateway_starts_before_a_name_resolves() {
    let address = allocate_address();
    let _upstream = MockUpstream::with_name_at(address, "late");
    let gateway =
        start_with_hosts("", &ConfigBuilder::new(&format!("late.test:{}", address.port())).build());
    assert_eq!(gateway.get("/").get_refusal(), (502, "unreachable"));
    std::fs::write(gateway.resolve_path("hosts"), format!("{} late.test\n", address.ip())).unwrap();
    wait_until("the name resolves", || gateway.get("/").get_body_text() == "late");
}

#[test]
fn host_that_listens_on_one_address_family_is_reachable() {
    let upstream = MockUpstream::with_name_at(SocketAddr::from((Ipv6Addr::LOCALHOST, 0)), "v6");
    let hosts = format!("{} both.test\n::1 both.test\n", allocate_address().ip());
    let gateway = start_with_hosts(
        &hosts,
        &ConfigBuilder::new(&format!("both.test:{}", upstream.address.port())).build(),
    );
    assert_eq!(gateway.send_request("POST /", &[]).get_body_text(), "v6");
    assert_eq!(gateway.find_metric("retries_total", ""), None);
}

#[test]
fn addresses_are_dropped_on_nxdomain_and_kept_on_resolver_failure() {
    let upstream = MockUpstream::with_name("app");
    let name = format!("app.test:{}", upstream.address.port());
    let record = format!("{} app.test\n", upstream.address.ip());
    let [failing_port, nxdomain_port] = [(); 2].map(|()| allocate_address());
    let start_gateway = |sources, port| {
        let dependency =
            format!("dependency.db = {{ nodes = 'http://{name}', primary = '{port}' }}");
        let config = ConfigBuilder::new(&name).global(&dependency).build();
        let gateway = start_with_name_sources(sources, &record, &config);
        assert_eq!(gateway.get("/").get_body_text(), "app");
        assert_eq!(RawConnection::connect(port).send_request("GET /", &[]).get_body_text(), "app");
        gateway.run_and_wait_for_log("cannot look up", || {
            std::fs::write(gateway.resolve_path("hosts"), "").unwrap()
        });
        gateway
    };
    let failing_gateway = start_gateway("files dns", failing_port);
    let nxdomain_gateway = start_gateway("files", nxdomain_port);

    wait_until("the upstream drops the address", || nxdomain_gateway.get("/").get_status() == 502);
    nxdomain_gateway.wait_for_metric("dependency_up", "", 0.0);
    assert_eq!(failing_gateway.get("/").get_body_text(), "app");
    assert_eq!(
        RawConnection::connect(failing_port).send_request("GET /", &[]).get_body_text(),
        "app"
    );

    std::fs::write(nxdomain_gateway.resolve_path("hosts"), &record).unwrap();
    wait_until("the address returns", || nxdomain_gateway.get("/").get_body_text() == "app");
    nxdomain_gateway.wait_for_metric("dependency_up", "", 1.0);
}
