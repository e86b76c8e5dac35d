//! Route selection by pattern and header, rewriting, header rules and CORS.

use serde_json::Value;

use crate::support::{
    ConfigBuilder, Gateway, GatewayFixture, MockUpstream, build_response, build_seawall_command,
    capture_stdout,
};

#[test]
fn rewrite_encodes_captures_and_never_leaves_its_prefix() {
    let upstream = MockUpstream::new(|request| build_response(200, &[], request.get_target()));
    let routes = r"
        [[route]]
        path_regex = '^/img(.*)$'
        rewrite = '/files/$1'
        upstream = 'app'
        [[route]]
        path_regex = '^/find/(.+)$'
        rewrite = '/search?q=$1'
        upstream = 'app'
        [[route]]
        path_regex = '^/go/(.*)$'
        redirect = '/$1'
        [[route]]
        path = '/v1'
        rewrite = '/api/'
        upstream = 'app'";
    let gateway = ConfigBuilder::new(&upstream).route(routes).start();
    for (target, expected) in [
        ("/imga%20b%3F%25?x=1", "/files/a%20b%3F%25?x=1"),
        ("/find/a%26admin=1%0D%0A?page=2", "/search?q=a%26admin%3D1%0D%0A&page=2"),
        ("/v1/a%2Fb?x", "/api/a%2Fb?x"),
        ("/v1", "/api"),
    ] {
        assert_eq!(gateway.get(target).get_body_text(), expected);
    }
    for target in
        ["/img../secret", "/img%2e%2e/secret", "/go//other.example", "/go/%2Fother.example"]
    {
        assert_eq!(gateway.get(target).get_refusal(), (400, "ambiguous_path"), "{target}");
    }
}

#[test]
fn route_is_selected_by_exact_path_then_regex_then_prefix_and_by_headers() {
    let routes = [
        "path = '/a'",
        "path_exact = '/a/1'",
        r"path_regex = '^/a/\d$'",
        "path_regex = '^/a/.$'",
        "path = '/a'\nmatch_headers.x-beta = '*'",
        "path = '/a'\nmatch_headers = { x-beta = 'on', x-staff = '1' }",
    ];
    let format_route = |(index, route)| format!("[[route]]\nrespond.body = '{index}'\n{route}\n");
    let gateway = Gateway::start(&routes.iter().enumerate().map(format_route).collect::<String>());
    for (path, headers, expected) in [
        ("/a/1/", &[][..], "0"),
        ("/a/%31", &[], "1"),
        ("/a/2", &[], "2"),
        ("/a/x", &[], "3"),
        ("/a", &["X-Beta: off", "X-Staff: 1"], "4"),
        ("/a", &["X-Beta: on", "X-Staff: 1"], "5"),
    ] {
        assert_eq!(gateway.send_request(&format!("GET {path}"), headers).get_body_text(), expected);
    }
    assert_eq!(gateway.get("/a/1;x").get_refusal(), (400, "ambiguous_path"));
}

#[test]
fn header_rules_are_inherited_and_their_variables_stay_text() {
    let upstream = MockUpstream::new(|_| build_response(200, &["Vary: Origin"], ""));
    let gateway = ConfigBuilder::new(&upstream)
        .global("response_headers = { set = { x-a = '1', x-b = '1' }, append = { vary = ['origin', 'Cookie'] } }")
        .global("request_headers.set = { x-url = '{scheme}://{host}{path}', x-query = '{query:q}', x-user = '{cookie:user}' }")
        .route("path = '/app'\nresponse_headers.remove = 'x-b'")
        .start();
    let response =
        gateway.send_request("GET /app?q=a%0D%0AX:1", &["Host: Site.test:81", "X-User: forged"]);
    assert_eq!((response.get_header("x-a"), response.get_header("x-b")), (Some("1"), None));
    assert_eq!(response.get_header_values("vary"), ["Origin", "Cookie"]);
    let request = upstream.get_last_request();
    let values = ["x-url", "x-query", "x-user"].map(|name| request.get_header(name));
    assert_eq!(values, [Some("http://site.test/app?q=a%0D%0AX:1"), Some("a%0D%0AX:1"), None]);
    assert_eq!(gateway.get("/unrouted").get_header("x-b"), Some("1"));
}

#[test]
fn preflights_use_no_quota_and_a_rejection_is_readable() {
    let upstream =
        MockUpstream::new(|_| build_response(200, &["Access-Control-Allow-Origin: *"], ""));
    let gateway = ConfigBuilder::new(&upstream)
        .global("limit.ten.rate = '10/h'")
        .route("methods = 'PUT'\nlimits = 'ten'\ncors = { origins = 'https://*.Shop.test/', credentials = true }")
        .start();
    let origin = "Origin: https://app.shop.test";
    for index in 0..11 {
        let preflight =
            gateway.send_request("OPTIONS /", &[origin, "Access-Control-Request-Method: PUT"]);
        assert_eq!(
            (preflight.get_status(), preflight.get_header("access-control-allow-methods")),
            (204, Some("PUT"))
        );
        let response = gateway.send_request("PUT /", &[origin]);
        assert_eq!(response.get_status(), if index < 10 { 200 } else { 429 });
        assert_eq!(
            response.get_header_values("access-control-allow-origin"),
            ["https://app.shop.test"]
        );
        assert!(
            response.get_header("access-control-expose-headers").unwrap().contains("retry-after")
        );
    }
    for origin in
        ["https://evilshop.test", "https://a.shop.test.evil", "http://app.shop.test", "null"]
    {
        let response = gateway.send_request("PUT /", &[&format!("Origin: {origin}")]);
        assert_eq!(
            (response.get_header("access-control-allow-origin"), response.get_header("vary")),
            (None, Some("Origin"))
        );
    }
}

#[test]
fn https_redirect_does_not_loop_behind_a_balancer() {
    let upstream = MockUpstream::start_echo();
    let gateway = ConfigBuilder::new(&upstream)
        .global("https_redirect = true\ntrusted_proxies = '127.0.0.0/8'")
        .start();
    let response = gateway.send_request("POST /a?b", &["Host: site.test:8080"]);
    assert_eq!(
        (response.get_status(), response.get_header("location")),
        (308, Some("https://site.test/a?b"))
    );
    assert_eq!(gateway.send_request("GET /", &["X-Forwarded-Proto: https"]).get_status(), 200);
}

#[test]
fn check_reports_settings_that_do_something_else_than_they_seem_to() {
    let fixture = GatewayFixture::new();
    let admin_route = "[[route]]\npath = '/admin'\nupstream = 'app'\nallow = '10.0.0.0/8'";
    for (global, route, expected) in [
        ("", admin_route.to_owned(), None),
        ("", format!("path = '/v1'\nrewrite = '/api'\n{admin_route}"), None),
        (
            "",
            format!("path = '/v1'\nstrip_prefix = true\n{admin_route}"),
            Some("access-rule-bypassed"),
        ),
        (
            "",
            format!("path_regex = '^/en/(.*)'\nrewrite = '/$1'\n{admin_route}"),
            Some("access-rule-bypassed"),
        ),
        (
            "",
            format!("path = '/admin'\nmatch_headers.x-beta = '1'\n{admin_route}"),
            Some("access-rule-bypassed"),
        ),
        (
            "",
            format!("[[route]]\npath_regex = 'css$'\nstatic_files = '.'\n{admin_route}"),
            Some("access-rule-bypassed"),
        ),
        ("", format!("path_regex = '^/blog/'\n{admin_route}"), None),
        ("", format!("path_regex = 'css$'\n{admin_route}"), Some("access-rule-bypassed")),
        ("", format!("host = 'shop.test'\n{admin_route}"), Some("access-rule-bypassed")),
        ("", "allow = '10.0.0.0/8'\ndeny = '0.0.0.0/0'".into(), Some("deny-covers-allow")),
        ("allow_file = 'empty.txt'", String::new(), Some("empty-allow-list")),
        ("", "allow_file = 'empty.txt'".into(), Some("empty-allow-list")),
        ("", "allow = '10.0.0.0/8'\nallow_file = 'empty.txt'".into(), None),
        ("request_headers.set.x-ip = '$remote_addr'", String::new(), Some("nginx-variable")),
        ("", "path = '/users/:id'".into(), Some("path-parameter")),
        ("limit.idle.rate = '1/s'", String::new(), Some("unused-limit")),
        ("access_log.path = 'missing/log'", String::new(), Some("missing-log-directory")),
        ("", "fallback.body = '<h1>Sorry'".into(), Some("fallback-as-error-page")),
        (
            "",
            "[[route]]\nhost = 'a.test'\nredirect = 'https://{host}{path}'".into(),
            Some("redirect-loop"),
        ),
        ("", "[[route]]\npath = '/a'\nredirect = '/b'\ncache = {}".into(), Some("unused-setting")),
    ] {
        fixture.write_file("empty.txt", "# Office addresses\n");
        fixture
            .write_config(&ConfigBuilder::new(&"app.test:80").global(global).route(&route).build());
        let mut command = build_seawall_command();
        let report = capture_stdout(
            command.args(["check", "--json", "-c"]).arg(fixture.resolve_path("seawall.toml")),
        );
        let report: Value = report.parse().unwrap();
        let ids: Vec<_> = report["findings"]
            .as_array()
            .unwrap()
            .iter()
            .map(|finding| finding["id"].as_str().unwrap())
            .collect();
        assert_eq!(ids, expected.as_slice(), "{global}{route}");
    }
}

#[test]
fn preflight_reaches_a_route_that_matches_a_header_and_a_wildcard_works_with_credentials() {
    let gateway = crate::support::Gateway::start(
        "[[route]]\nrespond = {}\nmatch_headers.x-version = '2'
        cors = { origins = 'https://a.test', methods = '*', headers = '*', credentials = true }",
    );
    let response = gateway.send_request(
        "OPTIONS /",
        &[
            "Origin: https://a.test",
            "Access-Control-Request-Method: PUT",
            "Access-Control-Request-Headers: x-version",
        ],
    );
    assert_eq!(response.get_header("access-control-allow-methods"), Some("PUT"));
    assert_eq!(response.get_header("access-control-allow-headers"), Some("x-version"));
}

#[test]
fn refresh_with_the_internal_address_gets_the_public_host_and_prefix() {
    let upstream = MockUpstream::new(|request| {
        let refresh = format!("Refresh: {}", request.get_header("x-refresh").unwrap());
        build_response(200, &[&refresh], "page")
    });
    let route_keys = "path = '/app'\nstrip_prefix = true\nsend_host = 'app.internal'";
    let get_refresh = |gateway: &Gateway, value: &str| {
        let response = gateway.send_request("GET /app/a", &[&format!("X-Refresh: {value}")]);
        response.get_header_values("refresh").concat()
    };
    let gateway = ConfigBuilder::new(&upstream).route(route_keys).start();
    for (value, expected) in [
        ("5; url=http://app.internal/b?c", "5; url=http://test/app/b?c"),
        ("0.5,URL = 'http://app.internal'", "0.5,URL = 'http://test/app'"),
        ("0;http://app.internal/", "0;http://test/app/"),
    ] {
        assert_eq!(get_refresh(&gateway, value), expected);
    }
    for value in ["5", "0; url", "0; url=/b?to=http://app.internal/", "0; url=http://other.test/"] {
        assert_eq!(get_refresh(&gateway, value), value);
    }
    let route_keys = format!("{route_keys}\nrewrite_location = false");
    let gateway = ConfigBuilder::new(&upstream).route(&route_keys).start();
    assert_eq!(get_refresh(&gateway, "0; url=http://app.internal/"), "0; url=http://app.internal/");
}
