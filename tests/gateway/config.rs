//! The `check` and `explain` commands, and config diagnostics.

use crate::support::{
    ConfigBuilder, GatewayFixture, MockUpstream, build_seawall_command, capture_stdout,
};

/// Runs `seawall check` on `text`. Returns the exit code, and stdout followed by stderr.
fn check_config(text: impl AsRef<[u8]>) -> (i32, String) {
    let fixture = GatewayFixture::new();
    std::fs::write(fixture.resolve_path("seawall.toml"), text).unwrap();
    let mut command = build_seawall_command();
    command
        .current_dir(fixture.resolve_path(""))
        .args(["check", "-c", "seawall.toml"])
        .env("SECRET", "hush hush");
    let result = command.output().unwrap();
    (
        result.status.code().unwrap(),
        String::from_utf8([result.stdout, result.stderr].concat()).unwrap(),
    )
}

const UPSTREAM_TOML: &str = "[upstream.app]\nendpoints = ['127.0.0.1:3000']\n";
const ROUTE_TOML: &str = "[[route]]\nupstream = 'app'\n";

#[test]
fn diagnostic_shows_file_line_caret_and_suggestion() {
    let expected = "\
error: unknown key `timout`
 --> seawall.toml:3:1
  |
3 | timout = '5s'
  | ^^^^^^
  |
  = help: did you mean `timeout`?
";
    assert_eq!(
        check_config(format!("{UPSTREAM_TOML}timout = '5s'\n{ROUTE_TOML}")),
        (1, expected.into())
    );
}

#[test]
fn each_config_error_has_a_line_number_and_a_suggestion() {
    for (text, line_number, expected_suggestion) in [
        (format!("{UPSTREAM_TOML}timeout = 5\n{ROUTE_TOML}"), 3, "with its unit"),
        (format!("{UPSTREAM_TOML}timeout = '0s'\n{ROUTE_TOML}"), 3, "\"1ms\" or more"),
        (format!("{UPSTREAM_TOML}concurrency = 0\n{ROUTE_TOML}"), 3, "above zero"),
        (format!("{UPSTREAM_TOML}tls.ca = 'none.pem'\n{ROUTE_TOML}"), 3, "cannot read none.pem"),
        (format!("{UPSTREAM_TOML}[[route]]\nupstream = 'ap'"), 4, "did you mean `app`?"),
        (format!("{UPSTREAM_TOML}[route]\nupstream = 'app'"), 3, "double brackets"),
        (format!("{UPSTREAM_TOML}[[route]]\npath = '/'"), 3, "exactly one of"),
        (format!("{UPSTREAM_TOML}{ROUTE_TOML}{ROUTE_TOML}"), 5, "already takes these requests"),
        (format!("{UPSTREAM_TOML}{ROUTE_TOML}path = '/api/*'"), 5, "covers all below it"),
        (format!("{UPSTREAM_TOML}{ROUTE_TOML}path = '/a/../b'"), 5, "no `.`, `..`"),
        (
            format!("{UPSTREAM_TOML}{ROUTE_TOML}priority = 'high'"),
            5,
            "\"critical\", \"normal\", \"low\"",
        ),
        (
            format!("{UPSTREAM_TOML}{ROUTE_TOML}request_headers.set.content-length = '1'"),
            5,
            "frames a message",
        ),
        (
            format!("listen = 8080\n{UPSTREAM_TOML}{ROUTE_TOML}"),
            1,
            "\"127.0.0.1:8080\" for this host",
        ),
        (
            format!("listen = {{ address = '[::]:443', tls = true }}\n{UPSTREAM_TOML}{ROUTE_TOML}"),
            1,
            "add a [[certificate]]",
        ),
        (format!("[upstream.app]\nendpoints = ['app']\n{ROUTE_TOML}"), 2, "a host and a port"),
        (
            format!("[upstream.app]\nendpoints = [{{ adress = 'a:1' }}]\n{ROUTE_TOML}"),
            2,
            "did you mean `address`?",
        ),
        (format!("[upstream.app]\n{ROUTE_TOML}"), 1, "add `endpoints"),
        (
            format!("zone = '${{UNSET_ZONE}}'\n{UPSTREAM_TOML}{ROUTE_TOML}"),
            1,
            "UNSET_ZONE is not set",
        ),
        (format!("{UPSTREAM_TOML}timeout = 5s\n{ROUTE_TOML}"), 3, "quoted"),
    ] {
        let (exit_code, message) = check_config(&text);
        assert!(
            exit_code == 1
                && message.contains(&format!("seawall.toml:{line_number}:"))
                && message.contains(expected_suggestion),
            "{message}"
        );
    }
}

#[test]
fn empty_file_is_an_error() {
    for text in ["", "\n# nothing yet\n"] {
        let (exit_code, message) = check_config(text);
        assert!(exit_code == 1 && message.contains("seawall.toml: it has no route"), "{message}");
    }
}

#[test]
fn config_with_bom_crlf_and_mixed_case_is_valid() {
    let text = format!(
        "\u{feff}{UPSTREAM_TOML}timeout = ' 1M 30S'\n\n{ROUTE_TOML}priority = 'Critical'\n"
    )
    .replace('\n', "\r\n");
    let (exit_code, report) = check_config(text);
    assert!(exit_code == 0 && report.contains("is valid: 1 route, 1 upstream"), "{report}");
}

#[test]
fn diagnostics_contain_no_secrets() {
    for line in ["timeout = '${SECRET}'", "observe = '${SECRET}'", "retry = '${SECRET}'"] {
        let (exit_code, message) = check_config(format!("{UPSTREAM_TOML}{line}\n{ROUTE_TOML}"));
        assert!(exit_code == 1 && !message.contains("hush"), "{message}");
    }
    let (_, message) =
        check_config(format!("[upstream.app]\nendpoints = 'http://me:hush@app'\n{ROUTE_TOML}"));
    assert!(!message.contains("hush"));
}

#[test]
fn environment_interpolation_cannot_inject_keys() {
    let upstream = MockUpstream::start_echo();
    let fixture = GatewayFixture::new();
    let value = "a' }\tadmin = '${X}";
    fixture.write_config(
        &ConfigBuilder::new(&upstream).route("request_headers.set.x-key = '$${A} ${KEY}'").build(),
    );
    fixture
        .start_with_command(
            build_seawall_command().args(["run", "-c", "seawall.toml"]).env("KEY", value),
        )
        .get("/");
    assert_eq!(upstream.get_last_request().get_header("x-key"), Some(&*format!("${{A}} {value}")));
}

#[test]
fn usage_error_exits_with_code_2() {
    for arguments in
        [&["run"][..], &["run", "--to", "ftp://a"], &["run", "--to", "a:1", "-c", "b"], &["fly"]]
    {
        assert_eq!(
            build_seawall_command().args(arguments).output().unwrap().status.code(),
            Some(2),
            "{arguments:?}"
        );
    }
}

#[test]
fn explain_lists_each_stage_with_its_effective_values() {
    let fixture = GatewayFixture::new();
    let route_keys =
        "path = '/api'\nstrip_prefix = true\npriority = 'low'\nrequest_headers.set.x-key = 'hush'";
    fixture.write_config(&format!("{UPSTREAM_TOML}timeout = '10s'\n{ROUTE_TOML}{route_keys}"));
    let explain_request = |method, url| {
        capture_stdout(build_seawall_command().current_dir(fixture.resolve_path("")).args([
            "explain",
            "-c",
            "seawall.toml",
            method,
            url,
        ]))
    };
    let explanation = explain_request("post", "https://shop.test/api/orders?a=1");
    for expected in [
        "POST /orders?a=1 with Host shop.test",
        "adaptive, by request class; priority low",
        "10s for the response",
        "set x-key",
        "only if the POST was not sent",
    ] {
        assert!(explanation.contains(expected) && !explanation.contains("hush"), "{explanation}");
    }
    assert!(explain_request("GET", "/other").contains("404 no_route"));
    assert!(explain_request("GET", "/api/../x").contains("400 ambiguous_path"));
}

#[test]
fn explain_shows_header_values_without_secrets_and_names_a_hidden_file() {
    let fixture = GatewayFixture::new();
    let routes = "
        request_headers.set = { x-url = '{scheme}://{host}', x-origin = '{host} ${ORIGIN}' }
        response_headers.set = { x-frame-options = 'DENY', x-build = '${ORIGIN}' }
        response_headers.append = { vary = 'Origin', set-cookie = 'id=hush' }
        [[route]]
        path = '/site'
        static_files.root = 'public'";
    fixture.write_file("public/.env", "");
    fixture.write_config(&format!("{UPSTREAM_TOML}{ROUTE_TOML}{routes}"));
    for (url, expected) in [
        ("https://shop.test/", r#"set x-url: "https://shop.test""#),
        ("/", r#"set x-frame-options: "DENY""#),
        ("/", r#"append to vary: "Origin""#),
        ("/", "set x-build: (redacted)"),
        ("/site/%2Eenv", "is hidden"),
        ("/site/.git/config", "404 no_file"),
        ("/site/.well-known/a", "/.well-known/a in "),
    ] {
        let explanation = capture_stdout(
            build_seawall_command()
                .current_dir(fixture.resolve_path(""))
                .env("ORIGIN", "from-environment")
                .args(["explain", "-c", "seawall.toml", "GET", url]),
        );
        let has_secret = explanation.contains("hush") || explanation.contains("from-environment");
        assert!(explanation.contains(expected) && !has_secret, "{explanation}");
    }
}
