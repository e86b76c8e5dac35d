//! Certificates from Pebble, a certificate authority for tests.

use std::fs::File;
use std::net::SocketAddr;
use std::os::unix::fs::PermissionsExt;
use std::process::{Command, Stdio};

use serde_json::json;

use crate::certificates::describe_handshake;
use crate::support::redis::Deployment;
use crate::support::{
    CertificateAuthority, ChildGuard, Gateway, GatewayFixture, allocate_address, wait_until,
};

pub(crate) struct Pebble {
    fixture: GatewayFixture,
    process: Option<ChildGuard>,
    _dns_server: ChildGuard,
}

impl Pebble {
    /// Every domain resolves to the host of `plain_address` and `tls_address`.
    pub(crate) fn start(
        plain_address: SocketAddr,
        tls_address: SocketAddr,
        lifetime_seconds: u64,
    ) -> Self {
        let fixture = GatewayFixture::new();
        let dns_address = allocate_address();
        let dns_management_address = allocate_address();
        let mut command = Command::new("pebble-challtestsrv");
        command
            .args(["-http01=", "-https01=", "-tlsalpn01=", "-defaultIPv6="])
            .stdout(Stdio::null());
        command
            .arg(format!("-defaultIPv4={}", tls_address.ip()))
            .arg(format!("-dns01={dns_address}"));
        let dns_server = ChildGuard::spawn_server(
            command.arg(format!("-management={dns_management_address}")),
            dns_address,
        );
        CertificateAuthority::new()
            .write_certificate(&fixture.resolve_path("api"), &fixture.address.ip().to_string());
        // Every test thereby covers a CA file that an editor has saved with a BOM.
        fixture.write_file("ca.pem", format!("\u{feff}{}", fixture.read_file("ca.pem")));
        let config = json!({ "pebble": {
            "listenAddress": fixture.address.to_string(), "certificate": "api.pem", "privateKey": "api.key",
            "httpPort": plain_address.port(), "tlsPort": tls_address.port(), "certificateValidityPeriod": lifetime_seconds,
        }});
        fixture.write_file("config.json", config.to_string());
        let mut command = Command::new("pebble");
        command
            .args(["-config=config.json", &format!("-dnsserver={dns_address}")])
            .current_dir(fixture.resolve_path(""));
        command
            .env("PEBBLE_VA_NOSLEEP", "1")
            .env("PEBBLE_WFE_NONCEREJECT", "0")
            .stderr(Stdio::null());
        let process = ChildGuard::spawn_server(
            command.stdout(File::create(fixture.resolve_path("log")).unwrap()),
            fixture.address,
        );
        Self { fixture, process: Some(process), _dns_server: dns_server }
    }

    /// The global keys for a gateway that listens on the two addresses.
    pub(crate) fn format_keys(&self, plain_address: SocketAddr, tls_address: SocketAddr) -> String {
        format!(
            "listen = ['{plain_address}', {{ address = '{tls_address}', tls = true }}]
             acme = {{ domains = ['shop.test', 'www.shop.test'], directory_url = 'https://{}/dir', ca = {:?} }}\n",
            self.fixture.address,
            self.fixture.resolve_path("ca.pem"),
        )
    }

    fn format_config(
        &self,
        plain_address: SocketAddr,
        tls_address: SocketAddr,
        global: &str,
    ) -> String {
        let keys = self.format_keys(plain_address, tls_address);
        format!("{keys}{global}\n[[route]]\nrespond.body = 'ok'")
    }

    pub(crate) fn count_certificates(&self) -> usize {
        self.fixture.read_file("log").matches("Issued certificate").count()
    }
}

/// Returns a plain and a TLS address on one host.
pub(crate) fn allocate_addresses() -> (SocketAddr, SocketAddr) {
    let plain_address = allocate_address();
    (plain_address, SocketAddr::new(plain_address.ip(), plain_address.port() + 1))
}

fn get_certificate(address: SocketAddr) -> Option<String> {
    let output = describe_handshake(address, "-servername www.shop.test");
    Some(output.split("-----").nth(2).filter(|_| output.contains("Pebble"))?.into())
}

pub(crate) fn wait_for_certificate(address: SocketAddr) -> String {
    wait_until("the gateway has a certificate", || get_certificate(address).is_some());
    get_certificate(address).unwrap()
}

#[test]
fn certificate_is_obtained_stored_and_used_after_a_restart() {
    let (plain_address, tls_address) = allocate_addresses();
    let pebble = Pebble::start(plain_address, tls_address, 86_400);
    let config = pebble.format_config(plain_address, tls_address, "");
    let gateway = GatewayFixture::new().start(&config);
    let certificate = wait_for_certificate(tls_address);
    gateway.wait_for_log("installed a new certificate");
    let redirect = crate::support::RawConnection::connect(plain_address)
        .send_request("GET /a", &["Host: shop.test"]);
    assert_eq!(
        redirect.get_header("location"),
        Some(&*format!("https://shop.test:{}/a", tls_address.port()))
    );
    let mut entries =
        gateway.resolve_path("state").read_dir().unwrap().map(|entry| entry.unwrap().path());
    let file = entries.find(|path| path.is_dir()).unwrap().join("certificate.pem");
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);

    let _restarted = gateway.crash().start(&config);

    assert_eq!(get_certificate(tls_address), Some(certificate));
    assert_eq!(pebble.count_certificates(), 1);
}

#[test]
fn tls_challenge_is_used_when_the_plain_port_is_blocked_and_a_failed_renewal_keeps_the_certificate()
{
    let (blocked_address, tls_address) = allocate_addresses();
    let mut pebble = Pebble::start(blocked_address, tls_address, 9);
    let gateway = Gateway::start(&pebble.format_config(allocate_address(), tls_address, ""));
    let first_certificate = wait_for_certificate(tls_address);
    wait_until("it is renewed", || get_certificate(tls_address).unwrap() != first_certificate);
    let second_certificate = get_certificate(tls_address);

    pebble.process = None;

    wait_until("the alert fires", || {
        gateway.call_api_json("GET /api/alerts").to_string().contains("CertificateNotRenewed")
    });
    assert_eq!(get_certificate(tls_address), second_certificate);
}

#[test]
fn fleet_places_one_order_whichever_gateway_the_authority_reaches() {
    let redis = Deployment::start_standalone();
    let public_addresses = allocate_addresses();
    let pebble = Pebble::start(public_addresses.0, public_addresses.1, 86_400);
    let redis_config = format!("redis.url = '{}'", redis.url);
    let all_addresses = [allocate_addresses(), public_addresses];
    let _gateways = all_addresses
        .map(|(plain, tls)| Gateway::start(&pebble.format_config(plain, tls, &redis_config)));
    let [first, second] = all_addresses.map(|(_, tls_address)| wait_for_certificate(tls_address));
    assert_eq!(first, second);
    assert_eq!(pebble.count_certificates(), 1);
}
