//! Certificate verification by the SQL probes.

use super::servers::{Database, get_health};
use crate::support::{CertificateAuthority, GatewayFixture, build_seawall_command, wait_until};

/// Each case is a URL query string, and whether the probe must log in. `SERVER_CA` stands for the
/// server's CA file, which is also a system root, and `OTHER_CA` for an unrelated one.
fn assert_logins(database: &Database, cases: &[(&str, bool)]) {
    let fixture = GatewayFixture::new();
    CertificateAuthority::new().write_certificate(&fixture.resolve_path("unused"), "unused.test");
    let server_ca = database.directory.path().join("ca.pem");
    let dependencies = cases.iter().enumerate().map(|(index, (query, _))| {
        let query =
            query.replace("SERVER_CA", server_ca.to_str().unwrap()).replace("OTHER_CA", "ca.pem");
        let url = database.get_probe_url();
        format!("dependency.case{index} = {{ nodes = '{url}?{query}', timeout = '30s' }}\n")
    });
    fixture.write_config(&dependencies.collect::<String>());
    let gateway = fixture.start_with_command(
        build_seawall_command().args(["run", "-c", "seawall.toml"]).env("SSL_CERT_FILE", server_ca),
    );
    for (index, (query, must_log_in)) in cases.iter().enumerate() {
        let get_node = || get_health(&gateway, &format!("/case{index}/nodes/0"));
        wait_until("the node is probed", || {
            let node = get_node();
            node["role"].is_string() || node["error"].is_string()
        });
        let node = get_node();
        assert_eq!(node["role"] == "primary", *must_log_in, "{query}: {node}");
        assert!(*must_log_in || node["error"].to_string().contains("certificate"), "{node}");
    }
}

#[test]
fn a_postgres_probe_verifies_against_only_the_configured_ca() {
    let database = Database::start_postgres("");
    let other_name = format!("host=other.test&hostaddr={}", database.address.ip());
    assert_logins(
        &database,
        &[
            ("sslmode=require", true),
            ("sslmode=require&sslrootcert=SERVER_CA", true),
            ("sslmode=verify-full&sslrootcert=SERVER_CA", true),
            ("sslmode=verify-full", true),
            (&format!("sslmode=verify-ca&sslrootcert=SERVER_CA&{other_name}"), true),
            ("sslmode=require&sslrootcert=OTHER_CA", false),
            ("sslrootcert=OTHER_CA", false),
            ("sslmode=verify-ca&sslrootcert=OTHER_CA", false),
            ("sslmode=verify-full&sslrootcert=OTHER_CA", false),
            (&format!("sslmode=verify-full&sslrootcert=SERVER_CA&{other_name}"), false),
            (&format!("sslmode=verify-ca&{other_name}"), false),
            ("sslrootcert=system", true),
            ("sslmode=disable&sslrootcert=OTHER_CA", true),
        ],
    );
}

#[test]
fn a_mysql_probe_verifies_against_only_the_configured_ca() {
    assert_logins(
        &Database::start_mariadb(""),
        &[
            ("ssl-mode=required", true),
            ("ssl-mode=disabled", true),
            ("ssl-ca=SERVER_CA", true),
            ("ssl-mode=verify_identity", true),
            ("ssl-mode=verify_ca&ssl-ca=SERVER_CA&tls-sni-servername=other.test", true),
            ("ssl-mode=verify_identity&ssl-ca=OTHER_CA", false),
            ("ssl-mode=verify_ca&ssl-ca=OTHER_CA", false),
            ("ssl-mode=required&ssl-ca=OTHER_CA", false),
            ("ssl-ca=OTHER_CA", false),
            ("ssl-mode=verify_identity&ssl-ca=SERVER_CA&tls-sni-servername=other.test", false),
            ("ssl-mode=verify_ca&tls-sni-servername=other.test", false),
        ],
    );
}
