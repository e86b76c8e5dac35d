//! Certificates as OpenSSL makes them, their selection, and their expiry.

use std::net::SocketAddr;
use std::process::{Command, Stdio};

use crate::support::{
    ChildGuard, ConfigBuilder, Gateway, GatewayFixture, allocate_address, build_seawall_command,
    capture_stdout, wait_until,
};

const EC_KEY: &str = "-newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes";

fn run_script(fixture: &GatewayFixture, script: &str) -> String {
    capture_stdout(Command::new("sh").args(["-ec", script]).current_dir(fixture.resolve_path("")))
}

fn start_tls_gateway(fixture: GatewayFixture, certificates: &str) -> Gateway {
    let listen = format!("listen = {{ address = '{}', tls = true }}", fixture.address);
    fixture
        .start(&format!("{listen}\ncertificate = [{certificates}]\n[[route]]\nrespond.body = 'ok'"))
}

/// Returns what `openssl s_client` prints about a handshake.
pub(crate) fn describe_handshake(address: SocketAddr, options: &str) -> String {
    let mut command = Command::new("openssl");
    command.args(["s_client", "-connect", &address.to_string()]).args(options.split_whitespace());
    String::from_utf8_lossy(&command.stdin(Stdio::null()).output().unwrap().stdout).into()
}

#[test]
fn certificate_is_selected_by_the_clients_signature_schemes() {
    let fixture = GatewayFixture::new();
    let request = "openssl req -x509 -addext subjectAltName=DNS:site.test";
    run_script(
        &fixture,
        &format!(
            "{request} {EC_KEY} -subj /CN=ec -keyout ec -out ec; {request} -newkey rsa:2048 -nodes -subj /CN=rsa -keyout rsa -out rsa"
        ),
    );
    let gateway =
        start_tls_gateway(fixture, "{ cert = 'ec', key = 'ec' }, { cert = 'rsa', key = 'rsa' }");
    for (options, expected) in [
        ("-servername site.test", "ec"),
        ("-servername site.test -sigalgs rsa_pss_rsae_sha256", "rsa"),
        ("-noservername -tls1_2 -cipher ECDHE-RSA-AES128-GCM-SHA256", "rsa"),
    ] {
        let output = describe_handshake(gateway.address, options).replace(' ', "");
        assert!(output.contains(&format!("subject=CN={expected}")), "{options}: {output}");
    }
}

#[test]
fn chain_in_any_order_and_any_line_ending_is_served_and_verified() {
    let fixture = GatewayFixture::new();
    let script = format!(
        r"openssl req -x509 {EC_KEY} -subj /CN=root -keyout root.key -out root
        openssl req -x509 {EC_KEY} -subj /CN=middle -CA root -CAkey root.key -keyout middle.key -out middle
        openssl req {EC_KEY} -subj /CN=site.test -keyout key | openssl x509 -req -CA middle -CAkey middle.key -out leaf
        {{ printf '\357\273\277'; openssl x509 -in middle -trustout -addtrust serverAuth; cat leaf; }} | sed 's/$/ \r/' > chain"
    );
    run_script(&fixture, &script);
    let gateway = start_tls_gateway(fixture, "{ cert = 'chain', key = 'key' }");
    let options =
        format!("-CAfile {} -verify_hostname site.test", gateway.resolve_path("root").display());
    assert!(describe_handshake(gateway.address, &options).contains("Verify return code: 0 (ok)"));
}

#[test]
fn private_upstream_certificates_are_verified_as_openssl_does() {
    let pki = GatewayFixture::new();
    let script = format!(
        "for name in self other; do openssl req -x509 {EC_KEY} -subj /CN=app.test -keyout $name.key -out $name; done
        openssl req -x509 {EC_KEY} -subj /CN=root -keyout root.key -out root
        openssl req {EC_KEY} -subj /CN=app.test -keyout leaf.key | openssl x509 -req -CA root -CAkey root.key -out leaf"
    );
    run_script(&pki, &script);
    for (certificate, ca, version, server_name, expected) in [
        ("self", "self", "-tls1_3", "app.test", 200),
        ("leaf", "root", "-tls1_3", "app.test", 200),
        ("leaf", "root", "-tls1_2", "app.test", 200),
        ("self", "other", "-tls1_3", "app.test", 502),
        ("leaf", "self", "-tls1_3", "app.test", 502),
        ("self", "self", "-tls1_3", "wrong.test", 502),
        ("leaf", "root", "-tls1_2", "wrong.test", 502),
    ] {
        let address = allocate_address();
        let arguments = format!(
            "s_server -quiet -www {version} -accept {address} -cert {certificate} -key {certificate}.key"
        );
        let mut command = Command::new("openssl");
        command.args(arguments.split(' ')).current_dir(pki.resolve_path("")).stderr(Stdio::null());
        let _server = ChildGuard::spawn_server(&mut command, address);
        let tls =
            format!("tls = {{ ca = {:?}, server_name = '{server_name}' }}", pki.resolve_path(ca));
        let gateway = ConfigBuilder::new(&address).upstream(&tls).start();
        assert_eq!(
            gateway.get("/").get_status(),
            expected,
            "{certificate} {ca} {version} {server_name}"
        );
    }
}

fn write_certificate(fixture: &GatewayFixture, last_year: i32) {
    let key = rcgen::KeyPair::generate().unwrap();
    let mut parameters = rcgen::CertificateParams::new(["site.test".into()]).unwrap();
    parameters.not_after = rcgen::date_time_ymd(last_year, 1, 1);
    fixture
        .write_file("new.pem", parameters.self_signed(&key).unwrap().pem() + &key.serialize_pem());
    std::fs::rename(fixture.resolve_path("new.pem"), fixture.resolve_path("site.pem")).unwrap();
}

#[test]
fn expired_certificate_does_not_replace_a_valid_one_and_is_reported() {
    let fixture = GatewayFixture::new();
    write_certificate(&fixture, 2100);
    let gateway = start_tls_gateway(fixture, "{ cert = 'site.pem', key = 'site.pem' }");
    assert_eq!(
        gateway.get_metric("certificate_expiry_timestamp_seconds", "site.pem"),
        4_102_444_800.0
    );

    write_certificate(&gateway, 2001);

    gateway.wait_for_log("has expired, so the previous one stays in use");
    assert!(describe_handshake(gateway.address, "").contains("2100 GMT"));
    let get_status = |gateway: &Gateway| gateway.call_api_json("GET /api/status").to_string();
    wait_until("the alert fires", || get_status(&gateway).contains("CertificateNotRenewed"));
    let report = capture_stdout(
        build_seawall_command().args(["check", "-c"]).arg(gateway.resolve_path("seawall.toml")),
    );
    assert!(
        report.contains("certificate-expiring: certificate site.pem expired on 2001-01-01"),
        "{report}"
    );
    let restarted = start_tls_gateway(gateway.crash(), "{ cert = 'site.pem', key = 'site.pem' }");
    wait_until("the alert fires", || get_status(&restarted).contains("CertificateExpiring"));
}
