//! The lint rules of `seawall check`.

use serde_json::Value;

use crate::support::{GatewayFixture, build_seawall_command};

const VALID_CONFIG: &str = "
    limit.entry = { rate = '300/s' }
    [dependency.db]
    nodes = ['tcp://db-a:1', 'tcp://db-b:1']
    zones = { a = 'db-a:1', b = 'db-b:1' }
    [upstream.app]
    endpoints = [{ address = '10.0.0.1:80', zone = 'a' }, { address = '10.0.0.2:80', zone = 'b' }]
    capacity = '200/s'
    peak = '150/s'
    timeout = '2s'
    [[route]]
    name = 'web'
    upstream = 'app'
    needs = 'db'
    limits = 'entry'
    [[route]]
    path = '/extra'
    upstream = 'app'
    priority = 'low'
    cache = { ttl = '1m' }
    fallback = 'stale'
    [[failure]]
    name = 'Scrapers'
    trigger = 'A crawler'
    detection = 'LimitRefusing'
    way_out = 'deny it'
    asserts = { 'route.web.limits' = true, 'upstream.app.timeout' = '2s' }
";

struct CheckResult {
    passed: bool,
    /// Stdout followed by stderr.
    text: String,
}

/// Runs `seawall check` with `flags` on `config`.
fn check_config(fixture: &GatewayFixture, config: &str, flags: &[&str]) -> CheckResult {
    fixture.write_config(config);
    let output = build_seawall_command()
        .args(["check", "-c"])
        .arg(fixture.resolve_path("seawall.toml"))
        .args(flags)
        .output()
        .unwrap();
    CheckResult {
        passed: output.status.success(),
        text: String::from_utf8([output.stdout, output.stderr].concat()).unwrap(),
    }
}

fn get_finding_ids(fixture: &GatewayFixture, config: &str) -> Vec<String> {
    let report: Value = check_config(fixture, config, &["--json"]).text.parse().unwrap();
    report["findings"]
        .as_array()
        .unwrap()
        .iter()
        .map(|finding| finding["id"].as_str().unwrap().into())
        .collect()
}

#[test]
fn valid_config_has_no_findings_and_each_defect_has_its_own_finding() {
    let fixture = GatewayFixture::new();
    let CheckResult { passed, text } = check_config(&fixture, VALID_CONFIG, &["--strict"]);
    assert!(passed && text.contains("0 findings") && text.contains("A crawler"), "{text}");
    for (finding_id, original, replacement) in [
        (
            "single-endpoint",
            "[[failure]]",
            "[upstream.lone]\nendpoints = '10.0.0.3:80'\n[[failure]]",
        ),
        ("zone-lacks-dependency", "b = 'db-b:1'", "c = 'db-b:1'"),
        ("zones-too-small", "'150/s'", "'250/s'"),
        ("limit-above-capacity", "'300/s'", "'500/s'"),
        ("retries-outlast-deadline", "capacity =", "connect_timeout = '1s'\ncapacity ="),
        ("no-spread", "'1m'", "'1m', spread = '0%'"),
        ("fixed-window", "'300/s'", "'300/s', algorithm = 'fixed-window'"),
        ("dependency-in-readiness", "zones =", "readiness = true\nzones ="),
        ("low-without-fallback", "fallback = 'stale'", ""),
        ("unguarded-failure", "'route.web.limits' = true", "'route.web.dedupe' = true"),
        ("unguarded-failure", "asserts =", "drill = 'gone'\nasserts ="),
        ("unguarded-failure", "asserts =", "# asserts ="),
    ] {
        let config = VALID_CONFIG.replace(original, replacement);
        assert_eq!(get_finding_ids(&fixture, &config), [finding_id]);
        let CheckResult { passed, text } = check_config(&fixture, &config, &["--strict"]);
        assert!(
            !passed
                && text.contains("seawall.toml:")
                && check_config(&fixture, &config, &[]).passed,
            "{text}"
        );
        assert!(
            check_config(
                &fixture,
                &format!("review.waive.{finding_id} = 'known'\n{config}"),
                &["--strict"]
            )
            .passed
        );
    }
}

#[test]
fn waiver_requires_a_known_id_and_a_reason_and_covers_only_its_subject() {
    let fixture = GatewayFixture::new();
    let config = VALID_CONFIG.replace("fallback = 'stale'", "");
    let check_with_waiver =
        |waiver| check_config(&fixture, &format!("review.waive.{waiver}\n{config}"), &["--strict"]);
    assert!(check_with_waiver("'low-without-fallback:/extra' = 'known'").passed);
    assert!(!check_with_waiver("'low-without-fallback:web' = 'known'").passed);
    assert!(check_with_waiver("low-without-fallback = ' '").text.contains("needs a reason"));
    assert!(check_with_waiver("low-without-falback = 'known'").text.contains("did you mean"));
}

#[test]
fn drills_must_cover_each_protection_and_not_be_overdue() {
    let fixture = GatewayFixture::new();
    let config = VALID_CONFIG.replace("asserts =", "drill = 'zone'\nasserts =");
    std::fs::create_dir(fixture.resolve_path("drills")).unwrap();
    let get_findings_with_drill = |extra_keys: &str| {
        let common_keys = "name = 'zone'\ngateway = '../seawall.toml'\nrequire.recovery = '1s'\ntraffic = { url = 'http://127.0.0.1:1/', rate = '9/s' }";
        std::fs::write(
            fixture.resolve_path("drills/zone.toml"),
            format!("{common_keys}\n{extra_keys}"),
        )
        .unwrap();
        get_finding_ids(&fixture, &config)
    };
    let full_coverage = "fault = [{ cut = ['zone:a', 'db-a:1'], for = '2s' }]";
    assert_eq!(get_findings_with_drill(full_coverage), [""; 0]);
    assert_eq!(get_findings_with_drill("fault = [{ cut = 'zone:a', for = '2s' }]"), ["undrilled"]);
    assert_eq!(
        get_findings_with_drill(&format!("due = '30d'\n{full_coverage}")),
        ["drill-overdue"]
    );
}
