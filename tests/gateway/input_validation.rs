//! Input validation: file encodings, secret redaction and size limits.

use std::fs;
use std::io::Write;
use std::process::Command;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};

use crate::support::{
    ConfigBuilder, GatewayFixture, MockUpstream, RawConnection, build_seawall_command, wait_until,
};

const DIRECT_ROUTE_TOML: &str = "[[route]]\nrespond = {}\n";
const PROXY_CONFIG_TOML: &str =
    "[upstream.app]\nendpoints = '127.0.0.1:1'\n[[route]]\nupstream = 'app'\n";
const ACCESS_LOG_LINE: &str = "a - - [01/Aug/1995:00:00:01 -0400] \"GET /first HTTP/1.1\" 200 1\n";

/// Runs `seawall` with `arguments`, under memory and CPU time limits, in a directory where `file`
/// contains `file_contents`. Returns the exit code, and stdout followed by stderr.
fn run_seawall(arguments: &str, file_contents: impl AsRef<[u8]>) -> (Option<i32>, String) {
    let fixture = GatewayFixture::new();
    fs::write(fixture.resolve_path("file"), file_contents).unwrap();
    let result = Command::new("sh")
        .args(["-c", r#"ulimit -v 4000000; ulimit -t 60; exec "$@""#, "sh"])
        .arg(build_seawall_command().get_program())
        .args(arguments.replace("UNUSED_ADDRESS", &fixture.address.to_string()).split(' '))
        .current_dir(fixture.resolve_path(""))
        .output()
        .unwrap();
    (result.status.code(), String::from_utf8([result.stdout, result.stderr].concat()).unwrap())
}

#[track_caller]
fn assert_exit(
    expected_code: i32,
    arguments: &str,
    file_contents: impl AsRef<[u8]>,
    expected_text: &str,
) -> String {
    let (exit_code, text) = run_seawall(arguments, file_contents);
    assert!(
        exit_code == Some(expected_code) && text.contains(expected_text),
        "{arguments}: {exit_code:?} {text:.2000}"
    );
    text
}

/// Encodes `text` as PowerShell does: UTF-16LE with a BOM and CRLF line endings.
fn encode_utf16(text: &str) -> Vec<u8> {
    let text = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    text.encode_utf16().flat_map(u16::to_le_bytes).collect()
}

fn compress_gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn every_file_type_is_accepted_in_windows_encoding() {
    let upstream = MockUpstream::start_echo();
    let baseline = include_str!("format_compatibility/baseline-1.json");
    assert_exit(
        0,
        "explain -c file GET /",
        encode_utf16(&format!("{PROXY_CONFIG_TOML}cache.ttl = '7d'")),
        "up to 168h",
    );
    let scenario = encode_utf16("rate = '600/Min'\nrequest = [{ path = '/a#b c' }]");
    assert_exit(0, &format!("load -T30 -d1ms --scenario file {upstream}"), scenario, "200 ×1");
    assert_eq!(upstream.get_last_request().get_target(), "/a");
    let log = format!("{ACCESS_LOG_LINE}b - - [1995-08-01T04:00:01+00:00] \"GET /second\" 200 1\n");
    let replay_arguments = format!("load -T30 --speed max --replay file {upstream}");
    assert_exit(0, &replay_arguments, compress_gzip(&encode_utf16(&log)), "200 ×2");
    let run_plan = |file_contents: &[u8]| {
        assert_exit(0, "plan --peak 1k --from file", file_contents, "machines")
    };
    assert_eq!(run_plan(&encode_utf16(baseline)), run_plan(baseline.as_bytes()));
}

#[test]
fn ambiguous_input_is_rejected_with_its_line_number() {
    assert_exit(
        1,
        "check -c file",
        format!("{PROXY_CONFIG_TOML}timeout = '1,500ms'"),
        "thousands or decimals",
    );
    assert_exit(1, "check -c file", b"\n# B\xfcro", "line 2 is not text in UTF-8");
    let gauge = "pressure.cpu_gauge = { url = 'http://127.0.0.1:1/', metric = 'cpu{a=b}' }";
    assert_exit(1, "check -c file", format!("{gauge}\n{DIRECT_ROUTE_TOML}"), "expected a metric");
    assert_exit(
        1,
        "check --strict -c file",
        format!("review.drills = 'drils'\n{DIRECT_ROUTE_TOML}"),
        "is not a directory",
    );
    let fixture = GatewayFixture::new();
    let config = format!("deny_file = {:?}\n{DIRECT_ROUTE_TOML}", fixture.resolve_path("deny"));
    for (list, expected_code, expected_text) in [
        ("; a title\n192.0.2.0/24 ; 12.03.2026\n255.255.255.255", 0, "is valid"),
        ("\n192.0.2.1;192.0.2.300;192.0.2.3", 1, "deny:2: this is not an IP address"),
        ("10.0.0.0 255.0.0.0", 1, "deny:1: this is a netmask"),
        ("; 192.0.2.1", 1, "deny:1: `;` may start a comment"),
    ] {
        fs::write(fixture.resolve_path("deny"), encode_utf16(list)).unwrap();
        assert_exit(expected_code, "check -c file", &config, expected_text);
    }
}

#[test]
fn single_column_csv_is_accepted_and_a_multi_column_id_list_is_rejected() {
    let upstream = MockUpstream::start_echo();
    let fixture = GatewayFixture::new();
    fs::write(fixture.resolve_path("urls"), encode_utf16("\"http://shop.test/1\",\n,\n")).unwrap();
    fs::write(fixture.resolve_path("ids"), "id;name\n1;Hat\n2;Cap\n").unwrap();
    let config = ConfigBuilder::new(&upstream)
        .global("cache.warm = 'urls'")
        .route("cache.known = { from = 'ids', every = '50ms' }")
        .build();
    let gateway = fixture.start(&config);
    gateway.wait_for_log("line 1 has several columns");
    wait_until("the cache warmer requests the URL", || {
        upstream.get_requests().iter().any(|request| request.get_target() == "/1")
    });
    fs::write(gateway.resolve_path("ids"), encode_utf16("1;\n;\n\"2\";\n")).unwrap();
    gateway.wait_for_log("knows 2 ids");
}

#[test]
fn a_multi_column_url_list_is_rejected() {
    let fixture = GatewayFixture::new();
    let path = fixture.resolve_path("urls");
    fs::write(&path, "http://shop.test/1,Hat\nhttp://shop.test/2,Cap\n").unwrap();
    let config = format!("cache.warm = {path:?}\n{DIRECT_ROUTE_TOML}");
    assert_exit(1, "check -c file", &config, "line 1 has several columns");
    fs::write(&path, "http://shop.test/items?ids=1,2\n").unwrap();
    assert_exit(0, "check -c file", &config, "");
}

#[test]
fn an_admin_token_with_a_bom_is_accepted() {
    let fixture = GatewayFixture::new();
    fs::create_dir(fixture.resolve_path("state")).unwrap();
    let token = "0123456789abcdef".repeat(2);
    fixture.write_file("state/admin-token", format!("\u{feff}{token}\r\n"));
    let gateway = fixture.start(&ConfigBuilder::new(&MockUpstream::start_echo()).build());
    crate::degrade::run_ctl(&gateway, "degrade /");
    gateway.wait_for_log("degrade /, by ctl");
}

#[test]
fn errors_and_findings_contain_no_secrets() {
    for config in [
        "alerts = { chat = 'https://chat.test/hush', lables = {} }",
        "alerts.chat = [\n'https://chat.test/?hush' ''\n]",
        "job.a = { every = '1m', command = 'curl -u me:hush app' }",
        "[[route]]\nrequest_headers.set = 'X-Login: hush'",
        "[[route]]\n[route.request_headers.set]\nx-login = hush",
        "[limit.a.tier.b]\nkeys = [\n'hush'\n'hush']",
        "redis = { url = 'redis://db', password = 'hush' }",
        "dependency.db = { nodes = 'postgres://db/a?password=hush', readiness = true }
         [[route]]\nrespond = {}",
    ] {
        let text = assert_exit(1, "check --strict -c file", config, "--> file:");
        assert!(!text.contains("hush"), "{text}");
    }
    for (expected_code, arguments, expected_text) in [
        (2, "run --to http://me:hush@UNUSED_ADDRESS", "no user or password"),
        (2, "init http://UNUSED_ADDRESS/hush", "no path"),
        (2, "explain -c file GET / -H hush", "Name: value"),
        (1, "drill file", "file:1: expected a table, not text"),
    ] {
        let text = assert_exit(expected_code, arguments, "abort = 'hush'", expected_text);
        assert!(!text.contains("hush"), "{text}");
    }
}

#[test]
fn infinite_file_is_rejected() {
    for arguments in [
        "check -c /dev/zero",
        "ctl -c /dev/zero status",
        "drill /dev/zero",
        "load --scenario /dev/zero UNUSED_ADDRESS",
        "capacity UNUSED_ADDRESS --p99 1s --baseline /dev/zero",
        "plan --peak 1 --from /dev/zero",
    ] {
        assert_exit(1, arguments, "", "over the limit of 32 MiB");
    }
    for (key, limit) in [("deny_file", "256 MiB"), ("cache.warm", "64 MiB")] {
        assert_exit(1, "check -c file", format!("{key} = '/dev/zero'\n{DIRECT_ROUTE_TOML}"), limit);
    }
    assert_exit(1, "load --replay /dev/zero UNUSED_ADDRESS", "", "in a row are unreadable");
}

#[test]
fn replay_stops_after_consecutive_unparsable_lines() {
    let upstream = MockUpstream::start_echo();
    let padding = compress_gzip(&[b'\n'; 1 << 20]).repeat(4096);
    let replay_arguments = format!("load -T30 --replay file {upstream}");
    assert_exit(1, &replay_arguments, &padding, "in a row are unreadable");
    let text = assert_exit(
        0,
        &replay_arguments,
        [compress_gzip(ACCESS_LOG_LINE.as_bytes()), padding].concat(),
        "200 ×1",
    );
    assert!(text.contains("could not be read to its end"), "{text}");
}

#[test]
fn deeply_nested_or_oversized_input_produces_bounded_output() {
    let get_check_output_length = |expected_code, config: String, expected_text| {
        assert_exit(expected_code, "check -c file", config, expected_text).len()
    };
    assert!(get_check_output_length(1, format!("a = {}", "[".repeat(100_000)), "file:1") < 2000);
    assert!(get_check_output_length(1, format!("a{} = 1", ".a".repeat(100_000)), "file:1") < 2000);
    assert!(
        get_check_output_length(1, format!("a = '{}'", "://".repeat(100_000)), "unknown key")
            < 2000
    );
    assert!(
        get_check_output_length(1, format!("{} = 1", "a".repeat(300_000)), "unknown key") < 2000
    );
    let failure = "[[failure]]\nname = 'a'\ndetection = 'b'\nway_out = 'c'\ntrigger =";
    assert!(
        get_check_output_length(
            0,
            format!("{DIRECT_ROUTE_TOML}{failure} '{}'", "d".repeat(70_000)),
            "is valid"
        ) < 80_000
    );
    let assert_scenario_rejected = |scenario: String, expected_text| {
        assert_exit(1, "load --scenario file UNUSED_ADDRESS", scenario, expected_text)
    };
    assert_scenario_rejected(
        format!("rate = 1\n{}", "[[spike]]\nat = 0\nfor = 1\ntimes = 1\n".repeat(1001)),
        "1000",
    );
    assert_scenario_rejected(
        (0..1001).map(|index| format!("headers.a{index} = ''\n")).collect(),
        "1,000 headers",
    );
}

#[test]
fn invalid_argument_is_rejected_before_any_request_is_sent() {
    let flags = [
        "load UNUSED_ADDRESS -R",
        "load UNUSED_ADDRESS -d",
        "load UNUSED_ADDRESS -c",
        "plan --peak 1 --knee",
    ];
    for flag in flags.into_iter().chain(["load UNUSED_ADDRESS --replay file --speed"]) {
        for number in ["0", "-1", "NaN", "inf", "1e300", "1,000"] {
            assert_exit(2, &format!("{flag}={number}"), "", "invalid value");
        }
    }
    assert_exit(1, "load UNUSED_ADDRESS -c 65536", "", "from 1 to 65535");
    assert_exit(2, "ctl restore app --for 10m", "", "this command sets no override");
    assert_exit(1, "check -c file", "workers = 0", "a whole number from 1 to 65535");
    for file in [".", "none/knee.json"] {
        assert_exit(
            1,
            &format!("capacity UNUSED_ADDRESS --p99 1s --save {file}"),
            "",
            "cannot write",
        );
    }
}

#[test]
fn api_rejects_requests_above_its_limits() {
    let gateway = ConfigBuilder::new(&MockUpstream::start_echo()).global("drills = true").start();
    let post_fault = |targets: Value, lease| {
        let fault_spec = json!({ "id": "a", "harm": "cut", "targets": targets, "lease": lease });
        gateway.call_api("POST /api/faults", &fault_spec).get_body_text()
    };
    let nested_array = (0..200).fold(json!([]), |inner, _| json!([inner]));
    for (response, expected_text) in [
        (post_fault(json!(["a".repeat(2 << 20)]), "1s"), "2 MiB"),
        (post_fault(json!(vec!["app"; 257]), "1s"), "over 256 targets"),
        (post_fault(nested_array, "1s"), "recursion limit"),
        (post_fault(json!(["app"]), "61s"), "over a minute"),
        (
            gateway.call_api("GET /api/tail?stauts=5", &Value::Null).get_body_text(),
            "did you mean `status`?",
        ),
    ] {
        assert!(response.contains(expected_text), "{response:.500}");
    }
    assert_eq!(
        RawConnection::connect(gateway.admin_address)
            .send_request_with_body("POST /login", &[], &[b'a'; 1025])
            .get_status(),
        413
    );
}

#[test]
fn ctl_reports_that_another_program_owns_the_admin_port() {
    for upstream in [MockUpstream::with_status(404), MockUpstream::with_name("hello")] {
        let mut command = build_seawall_command();
        command.args(["ctl", "status", "--admin", &upstream.to_string()]).env("SEAWALL_TOKEN", "a");
        let stderr = String::from_utf8(command.output().unwrap().stderr).unwrap();
        assert!(stderr.contains("not the admin port of a Seawall gateway"), "{stderr}");
    }
}

#[test]
fn closed_pipe_does_not_mask_a_failed_check() {
    let fixture = GatewayFixture::new();
    fixture.write_config(PROXY_CONFIG_TOML);
    for flags in [&["--strict"][..], &["--strict", "--json"]] {
        let (_, closed_pipe) = std::io::pipe().unwrap();
        let mut command = build_seawall_command();
        command
            .args(["check", "-c"])
            .arg(fixture.resolve_path("seawall.toml"))
            .args(flags)
            .stdout(closed_pipe);
        assert_eq!(command.output().unwrap().status.code(), Some(1));
    }
}
