//! TLS termination, and TLS to upstreams.

use crate::support::{
    CertificateAuthority, ConfigBuilder, Gateway, GatewayFixture, MockUpstream, allocate_address,
    build_curl_command, capture_stdout, wait_until,
};
use crate::{bodies, tunnels};

pub(crate) fn start_tls_gateway(
    fixture: GatewayFixture,
    upstream: &dyn std::fmt::Display,
    file_stems: &[&str],
) -> Gateway {
    let format_certificate = |stem| format!("{{ cert = '{stem}.pem', key = '{stem}.key' }}");
    let certificates = file_stems.iter().map(format_certificate).collect::<Vec<_>>().join(", ");
    let global_keys = format!(
        "listen = {{ address = '{}', tls = true }}\ncertificate = [{certificates}]",
        fixture.address
    );
    fixture.start(&ConfigBuilder::new(upstream).global(&global_keys).build())
}

#[test]
fn certificate_is_selected_by_sni_and_reloaded_when_it_changes() {
    let upstream = tunnels::start_tunnel_upstream();
    let fixture = GatewayFixture::new();
    let pki = CertificateAuthority::new();
    let certificate_a = pki.write_certificate(&fixture.resolve_path("a"), "a.test");
    let certificate_b = pki.write_certificate(&fixture.resolve_path("b"), "*.b.test");
    let gateway = start_tls_gateway(fixture, &upstream, &["a", "b"]);
    let get_certificate = |server_name: &str| {
        let (_, certificate) = pki.connect_tls(gateway.address, server_name);
        certificate
    };
    let (mut client, presented) = pki.connect_tls(gateway.address, "a.test");
    assert!(presented == certificate_a && get_certificate("www.b.test") == certificate_b);
    client.send_request("GET /", &[]);
    assert_eq!(upstream.get_last_request().get_header("x-forwarded-proto"), Some("https"));
    let mut tunnel = tunnels::open_tunnel(client, "/");

    gateway.run_and_wait_for_log("reload refused", || {
        std::fs::write(gateway.resolve_path("a.key"), "half").unwrap()
    });
    assert!(get_certificate("a.test") == certificate_a);
    let renewed = pki.write_certificate(&gateway.resolve_path("a"), "a.test");
    wait_until("the gateway presents the renewed certificate", || {
        get_certificate("a.test") == renewed
    });
    assert!(tunnels::is_tunnel_alive(&mut tunnel));
}

#[test]
fn curl_negotiates_both_http_versions_and_transfers_large_bodies() {
    let upstream = MockUpstream::start_echo();
    let fixture = GatewayFixture::new();
    let pki = CertificateAuthority::new();
    pki.write_certificate(&fixture.resolve_path("site"), &fixture.address.ip().to_string());
    std::fs::write(fixture.resolve_path("up"), bodies::generate_body(3_000_000)).unwrap();
    let gateway = start_tls_gateway(fixture, &upstream, &["site"]);
    for (flag, expected_version) in [("--http1.1", "1.1"), ("--http2", "2")] {
        let mut command = build_curl_command();
        command
            .current_dir(gateway.resolve_path(""))
            .args([flag, "--cacert", "ca.pem", "-T", "up", "-o", "down"]);
        assert_eq!(
            capture_stdout(command.args([
                "-w",
                "%{http_version}",
                &format!("https://{}/", gateway.address)
            ])),
            expected_version
        );
        assert!(
            std::fs::read(gateway.resolve_path("down")).unwrap()
                == bodies::generate_body(3_000_000)
        );
    }
}

#[test]
fn long_idle_connection_keeps_its_tls_session() {
    let upstream = MockUpstream::start_echo();
    let fixture = GatewayFixture::new();
    let pki = CertificateAuthority::new();
    pki.write_certificate(&fixture.resolve_path("a"), "a.test");
    let global_keys = format!(
        "listen = {{ address = '{}', tls = true }}\nclients.head_timeout = '500ms'
         certificate = [{{ cert = 'a.pem', key = 'a.key' }}]",
        fixture.address
    );
    let gateway = fixture.start(&ConfigBuilder::new(&upstream).global(&global_keys).build());
    let (mut client, _) = pki.connect_tls(gateway.address, "a.test");
    assert_eq!(client.send_request("GET /", &[]).get_status(), 200);
    // Each of these connections closes after `head_timeout`, which is also the delay before
    // `client` enters `LongIdle`.
    for _ in 0..2 {
        assert!(gateway.connect().wait_for_close());
    }
    let body = bodies::generate_body(100_000);
    assert!(client.send_request_with_body("PUT /", &[], &body).body == body);
}

fn start_with_tls_upstream(
    pki: &CertificateAuthority,
    upstream: &MockUpstream,
    tls_keys: &str,
) -> Gateway {
    let fixture = GatewayFixture::new();
    pki.write_certificate(&fixture.resolve_path("client"), "client");
    fixture.start(&ConfigBuilder::new(&format!("https://{upstream}")).upstream(tls_keys).build())
}

#[test]
fn upstream_certificate_is_verified_by_default() {
    let pki = CertificateAuthority::new();
    let upstream = pki.start_tls_upstream("app.test", false);
    for tls_keys in ["", "tls.server_name = 'app.test'", "tls.ca = 'ca.pem'"] {
        assert_eq!(
            start_with_tls_upstream(&pki, &upstream, tls_keys).get("/").get_refusal(),
            (502, "tls"),
            "{tls_keys}"
        );
    }
    assert_eq!(upstream.count_requests(), 0);
    for tls_keys in ["tls = { ca = 'ca.pem', server_name = 'app.test' }", "tls.verify = false"] {
        let gateway = start_with_tls_upstream(&pki, &upstream, tls_keys);
        let mut client = gateway.connect();
        let previous_count = upstream.count_connections();
        for length in [1_000_000, 10] {
            assert!(
                client.send_request_with_body("PUT /", &[], &bodies::generate_body(length)).body
                    == bodies::generate_body(length)
            );
        }
        assert_eq!(upstream.count_connections(), previous_count + 1);
    }
}

#[test]
fn client_certificate_is_presented_to_an_upstream_that_requires_one() {
    let pki = CertificateAuthority::new();
    let upstream = pki.start_tls_upstream("app.test", true);
    let ca_keys = "tls.ca = 'ca.pem'\ntls.server_name = 'app.test'\n";
    assert_eq!(start_with_tls_upstream(&pki, &upstream, ca_keys).get("/").get_status(), 502);
    let client_certificate_keys =
        format!("{ca_keys}tls.cert = 'client.pem'\ntls.key = 'client.key'");
    assert_eq!(
        start_with_tls_upstream(&pki, &upstream, &client_certificate_keys).get("/").get_status(),
        200
    );
}

#[test]
fn http2_over_tls_works_between_two_gateways() {
    let upstream = MockUpstream::with_name("far");
    let fixture = GatewayFixture::new();
    let pki = CertificateAuthority::new();
    pki.write_certificate(&fixture.resolve_path("site"), "inner.test");
    let inner = start_tls_gateway(fixture, &upstream, &["site"]);
    let upstream_keys = "protocol = 'http2'\ntls = { ca = 'ca.pem', server_name = 'inner.test' }";
    let fixture = GatewayFixture::new();
    pki.write_certificate(&fixture.resolve_path("unused"), "unused");
    let outer = fixture.start(
        &ConfigBuilder::with_endpoints(&[&inner.address, &allocate_address()])
            .upstream(upstream_keys)
            .build(),
    );
    for _ in 0..10 {
        assert_eq!(outer.get("/").get_body_text(), "far");
    }
    assert_eq!(upstream.get_last_request().get_header_values("via"), ["1.1 seawall", "2 seawall"]);
}

#[test]
fn curl_gets_a_rejection_that_precedes_the_end_of_its_http2_upload() {
    let fixture = GatewayFixture::new();
    let pki = CertificateAuthority::new();
    pki.write_certificate(&fixture.resolve_path("site"), &fixture.address.ip().to_string());
    fixture.write_file("up", bodies::generate_body(3_000_000));
    let config = format!(
        "listen = {{ address = '{}', tls = true }}\nclients.max_body = '1KiB'
        certificate = [{{ cert = 'site.pem', key = 'site.key' }}]\n[[route]]\nrespond = {{}}",
        fixture.address
    );
    let gateway = fixture.start(&config);
    let mut command = build_curl_command();
    command.current_dir(gateway.resolve_path("")).args([
        "--http2",
        "--cacert",
        "ca.pem",
        "--data-binary",
        "@up",
    ]);
    let body = capture_stdout(command.arg(format!("https://{}/", gateway.address)));
    assert!(body.contains("body_too_large"), "{body}");
}
