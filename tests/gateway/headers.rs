//! The headers that the gateway forwards, removes and adds.

use std::fmt::Display;
use std::net::{Ipv4Addr, Ipv6Addr};

use crate::support::{
    ConfigBuilder, Gateway, MockUpstream, RawConnection, allocate_address, build_curl_command,
    build_response, capture_stdout, wait_until,
};

#[test]
fn hop_by_hop_headers_are_not_forwarded() {
    let upstream = MockUpstream::new(|_| {
        build_response(200, &["Connection: X-Back", "X-Back: 1", "Keep-Alive: max=5"], "")
    });
    let gateway = Gateway::start_with_upstream(&upstream);
    let response = gateway.send_request(
        "GET /",
        &[
            "Connection: X-Hop, X-Forwarded-For, Host",
            "X-Hop: 1",
            "Keep-Alive: timeout=5",
            "Proxy-Authorization: a",
            "TE: gzip",
            "Upgrade: websocket",
            "X-Keep: 1",
        ],
    );
    let upstream_request = upstream.get_last_request();
    assert_eq!(
        (upstream_request.get_header("x-keep"), upstream_request.get_header("host")),
        (Some("1"), Some("test"))
    );
    assert_eq!(upstream_request.get_header("x-forwarded-for"), Some("127.0.0.1"));
    for name in ["connection", "x-hop", "keep-alive", "proxy-authorization", "te", "upgrade"] {
        assert_eq!(upstream_request.get_header(name), None, "{name}");
    }
    assert_eq!((response.get_header("x-back"), response.get_header("keep-alive")), (None, None));
}

const FORWARDING_HEADERS: [&str; 7] = [
    "X-Forwarded-For: 203.0.113.9",
    "X-Forwarded-For: 198.51.100.7",
    "X-Forwarded-Proto: https",
    "X-Forwarded-Host: claimed",
    "Forwarded: for=203.0.113.9",
    "X-Real-IP: 203.0.113.9",
    "X_Forwarded_For: 203.0.113.9",
];

#[test]
fn forwarding_headers_from_an_untrusted_peer_are_replaced() {
    let upstream = MockUpstream::start_echo();
    ConfigBuilder::new(&upstream)
        .global("trusted_proxies = '10.0.0.0/8'")
        .start()
        .send_request("GET /", &FORWARDING_HEADERS);
    let upstream_request = upstream.get_last_request();
    let forwarded = ["for", "proto", "host"]
        .map(|suffix| upstream_request.get_header(&format!("x-forwarded-{suffix}")));
    assert_eq!(forwarded, [Some("127.0.0.1"), Some("http"), Some("test")]);
    assert!(
        upstream_request.headers.iter().all(|(_, value)| !value.contains("203.0")),
        "{upstream_request:?}"
    );
}

#[test]
fn trusted_proxy_determines_the_previous_hop() {
    let upstream = MockUpstream::start_echo();
    let gateway = ConfigBuilder::new(&upstream)
        .global("trusted_proxies = ['127.0.0.1']\naccess_log = {}")
        .start();
    gateway.send_request("GET /", &FORWARDING_HEADERS);
    let upstream_request = upstream.get_last_request();
    let forwarded = ["for", "proto", "host"]
        .map(|suffix| upstream_request.get_header(&format!("x-forwarded-{suffix}")));
    assert_eq!(
        forwarded,
        [Some("203.0.113.9, 198.51.100.7, 127.0.0.1"), Some("https"), Some("test")]
    );
    assert_eq!(upstream_request.get_header("x_forwarded_for"), None);
    wait_until("the access log has the client address", || {
        gateway.read_file("stdout").contains(r#""client":"198.51.100.7""#)
    });
}

#[test]
fn optional_forwarding_headers_from_a_trusted_proxy_are_kept_only_if_listed() {
    let upstream = MockUpstream::start_echo();
    let names =
        ["x-forwarded-host", "x-forwarded-prefix", "x-real-ip", "forwarded", "x-forwarded-user"];
    let get_forwarded_values = |settings: &str| {
        let global_keys = format!("trusted_proxies = '127.0.0.1'\n{settings}");
        let extra_headers = ["X-Forwarded-Prefix: /claimed", "X-Forwarded-User: claimed"];
        ConfigBuilder::new(&upstream)
            .global(&global_keys)
            .start()
            .send_request("GET /", &[&FORWARDING_HEADERS[..], &extra_headers].concat());
        names
            .map(|name| upstream.get_last_request().get_header(name).unwrap_or("absent").to_owned())
    };
    assert_eq!(get_forwarded_values(""), ["test", "absent", "absent", "absent", "absent"]);
    assert_eq!(
        get_forwarded_values(&format!("trusted_headers = {names:?}")),
        ["claimed", "/claimed", "203.0.113.9", "for=203.0.113.9", "claimed"]
    );
    assert_eq!(get_forwarded_values("caller = 'header:x-forwarded-user'")[4], "claimed");

    let gateway = ConfigBuilder::new(&upstream)
        .global("trusted_proxies = '127.0.0.1'")
        .route("cache.key = 'header:x-forwarded-host'")
        .start();
    let headers =
        ["X-Forwarded-For: 198.51.100.7", "X-Real-IP: 198.51.100.7", "X-Forwarded-Host: a"];
    gateway.send_request("GET /", &headers);
    let request = upstream.get_last_request();
    assert_eq!(request.get_header("x-real-ip"), Some("198.51.100.7"));
    assert_eq!(request.get_header("x-forwarded-host"), Some("a"));
}

#[test]
fn ipv4_peers_of_a_dual_stack_listener_match_ipv4_ranges() {
    let upstream = MockUpstream::with_name_at((Ipv6Addr::LOCALHOST, 0).into(), "v6");
    let gateway = ConfigBuilder::new(&upstream)
        .global("listen = '[::]:0'\ntrusted_proxies = '127.0.0.0/8'")
        .start();
    let port: u16 = gateway
        .read_log()
        .split("on [::]:")
        .nth(1)
        .unwrap()
        .lines()
        .next()
        .unwrap()
        .parse()
        .unwrap();
    let forwarded_for = "X-Forwarded-For: 198.51.100.7";
    RawConnection::connect((Ipv4Addr::LOCALHOST, port).into())
        .send_request("GET /", &[forwarded_for]);
    assert_eq!(
        upstream.get_last_request().get_header("x-forwarded-for"),
        Some("198.51.100.7, 127.0.0.1")
    );
    RawConnection::connect((Ipv6Addr::LOCALHOST, port).into())
        .send_request("GET /", &[forwarded_for, "Host: [::1]:8080"]);
    let upstream_request = upstream.get_last_request();
    assert_eq!(
        (upstream_request.get_header("x-forwarded-for"), upstream_request.get_header("host")),
        (Some("::1"), Some("[::1]:8080"))
    );
}

#[test]
fn unescaped_target_is_forwarded_unchanged_and_never_cached() {
    let upstream = MockUpstream::new(|request| {
        build_response(200, &["Cache-Control: max-age=60"], request.get_target())
    });
    let gateway = ConfigBuilder::new(&upstream).route("cache = {}").start();
    for target in [r#"/x?q={"a":1}"#, "/x?q={%22a%22:1}", r#"/x?q={"a":1}"#, "/<b>`?<i>"] {
        assert_eq!(gateway.get(target).get_body_text(), target);
    }
    assert_eq!(gateway.get("/<b>/../admin").get_refusal(), (400, "ambiguous_path"));
}

#[test]
fn unparsable_requests_are_explained_counted_and_logged() {
    let upstream = MockUpstream::start_echo();
    let gateway = ConfigBuilder::new(&upstream).global("access_log.path = 'access.log'").start();
    let oversized = format!("GET /large HTTP/1.1\r\n{}\r\n", "A: b\r\n".repeat(300));
    for (request, expected) in [
        ("\x16\x03\x01 hello", (400, "malformed_request")),
        ("GET /invalid HTTP/1.1\r\nBad Name: 1\r\n\r\n", (400, "malformed_request")),
        (&oversized, (431, "head_too_large")),
    ] {
        assert_eq!(gateway.send_raw_request(request).get_refusal(), expected);
    }
    assert_eq!(gateway.get_metric("requests_total", "malformed_request"), 2.0);
    assert_eq!(gateway.get_metric("requests_total", "head_too_large"), 1.0);
    crate::support::wait_until("the requests are logged", || {
        let log = gateway.read_file("access.log");
        log.lines().count() == 3 && log.contains("/invalid") && log.contains("/large")
    });
}

#[test]
fn response_headers_are_the_same_over_http1_and_http2() {
    let upstream = MockUpstream::new(|request| {
        let connection = format!("Connection: {}", &request.get_target()[1..]);
        let headers = ["Set-Cookie: a=1", "X-Empty:", "Keep-Alive: 5", "X-Listed: 1", "X-Old: 1"];
        let more_headers = ["SET-COOKIE:b=2", "X-Request-Id: own", "Server: a", "Retry-After: 7"];
        build_response(404, &[&headers[..], &more_headers, &[&connection]].concat(), "body")
    });
    let rules = "response_headers = { set = { server = 'b', age = '1' }, remove = 'x-old' }";
    for route in ["", rules] {
        let gateway = ConfigBuilder::new(&upstream).route(route).start();
        for path in ["/keep-alive", "/x-listed"] {
            let [http1, http2] = ["--http1.1", "--http2-prior-knowledge"].map(|version| {
                let url = gateway.format_url(path);
                let response = capture_stdout(build_curl_command().args(["-i", version, &url]));
                let lines = response.lines().skip(1).filter(|line| !line.starts_with("date: "));
                let mut lines: Vec<_> = lines.map(|line| line.trim().to_owned()).collect();
                lines.sort();
                lines
            });
            assert_eq!(http1, http2);
            let has_line = |line: &str| http1.contains(&line.to_owned());
            assert!(has_line("set-cookie: b=2") && !has_line("keep-alive: 5"));
            assert_eq!(has_line("x-listed: 1"), path != "/x-listed");
            assert_eq!(has_line("x-old: 1"), route.is_empty());
        }
    }
}

#[test]
fn client_and_upstream_get_the_same_request_id() {
    let upstream = MockUpstream::start_echo();
    let gateway = Gateway::start_with_upstream(&upstream);
    let get_request_id = |headers: &[&str]| {
        let response_id =
            gateway.send_request("GET /", headers).get_header("x-request-id").unwrap().to_owned();
        assert_eq!(upstream.get_last_request().get_header("x-request-id"), Some(&*response_id));
        response_id
    };
    assert_ne!(get_request_id(&[]), get_request_id(&[]));
    assert_eq!(get_request_id(&["X-Request-Id: mine-1"]), "mine-1");
    assert_eq!(get_request_id(&["X-Request-Id: not usable"]).len(), 32);
}

#[test]
fn trace_context_is_forwarded_and_via_is_appended() {
    let upstream = MockUpstream::start_echo();
    let traceparent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    Gateway::start_with_upstream(&upstream).send_request(
        "GET /",
        &[&format!("traceparent: {traceparent}"), "tracestate: a=1", "Via: 1.1 cdn"],
    );
    let upstream_request = upstream.get_last_request();
    assert_eq!(
        (upstream_request.get_header("traceparent"), upstream_request.get_header("tracestate")),
        (Some(traceparent), Some("a=1"))
    );
    assert_eq!(upstream_request.get_header_values("via"), ["1.1 cdn", "1.1 seawall"]);
}

#[test]
fn max_forwards_is_decremented() {
    let upstream = MockUpstream::start_echo();
    let gateway = Gateway::start_with_upstream(&upstream);
    assert_eq!(
        (
            gateway.send_request("OPTIONS /", &["Max-Forwards: 0"]).get_status(),
            upstream.count_requests()
        ),
        (200, 0)
    );
    gateway.send_request("OPTIONS /", &["Max-Forwards: 2"]);
    assert_eq!(upstream.get_last_request().get_header("max-forwards"), Some("1"));
}

pub(crate) const SET_COOKIE_VALUES: [&str; 3] =
    ["a=1", "b=2; Expires=Wed, 21 Oct 2037 07:28:00 GMT", "a=3"];

pub(crate) fn start_cookie_upstream() -> MockUpstream {
    MockUpstream::new(|_| {
        let [first, second, third] =
            SET_COOKIE_VALUES.map(|cookie| format!("Set-Cookie: {cookie}"));
        build_response(200, &["Server: app", &first, "X-Frame: old", &second, &third], "")
    })
}

#[test]
fn header_rules_set_and_remove_headers_and_keep_set_cookie_separate() {
    let upstream = start_cookie_upstream();
    let rules = "request_headers = { set = { X-Key = 'k', X-Forwarded-Proto = 'https' }, remove = ['Cookie', 'via'] }
                 response_headers = { set.x-frame = 'deny', remove = 'server' }";
    let response = ConfigBuilder::new(&upstream)
        .route(rules)
        .start()
        .send_request("GET /", &["X-Key: a", "X-Key: b", "Cookie: c"]);
    let upstream_request = upstream.get_last_request();
    let values = ["x-key", "x-forwarded-proto", "cookie", "via"]
        .map(|name| upstream_request.get_header(name));
    assert_eq!(values, [Some("k"), Some("https"), None, None]);
    assert_eq!(
        (response.get_header("x-frame"), response.get_header("server")),
        (Some("deny"), None)
    );
    assert_eq!(
        (response.get_header_values("set-cookie"), &*response.start_line),
        (SET_COOKIE_VALUES.into(), "HTTP/1.1 200 X")
    );
}

#[test]
fn host_is_preserved_or_rewritten() {
    let upstream = MockUpstream::start_echo();
    for (setting, expected_host) in
        [("keep", "test"), ("endpoint", &*upstream.to_string()), ("app.internal", "app.internal")]
    {
        ConfigBuilder::new(&upstream).route(&format!("send_host = '{setting}'")).start().get("/");
        let upstream_request = upstream.get_last_request();
        assert_eq!(
            (upstream_request.get_header("host"), upstream_request.get_header("x-forwarded-host")),
            (Some(expected_host), Some("test"))
        );
    }
}

#[test]
fn trailers_cannot_bypass_header_sanitization() {
    let upstream =
        MockUpstream::new(|request| build_response(200, &[], format!("{:?}", request.headers)));
    let global_keys = "limit.plan = { rate = '9/s', key = 'header:x-account' }";
    let rules = "request_headers = { set.x-role = 'guest', remove = 'x-user' }";
    let gateway = ConfigBuilder::new(&upstream).global(global_keys).route(rules).start();
    let names = "X-Forwarded-For X_Real_IP X-Request-Id Authorization X-Account X_Role X-User \
                 X-Hop Upgrade Content-Type";
    let spoofed_trailers: String =
        names.split(' ').map(|name| format!("{name}: claimed\r\n")).collect();
    let mut client = gateway.connect();
    client.send_request_head(
        "POST /",
        &["Transfer-Encoding: chunked", "Connection: a", "Connection: X-Hop"],
    );
    client.send_bytes(format!("1\r\na\r\n0\r\n{spoofed_trailers}X-Sum: 7\r\n\r\n"));
    let received_headers = client.read_response().get_body_text();
    assert!(
        received_headers.contains(r#"("x-sum", "7")"#) && !received_headers.contains("claimed"),
        "{received_headers}"
    );
}

#[test]
fn te_trailers_is_forwarded_as_a_hop_by_hop_header() {
    let upstream = MockUpstream::start_echo();
    Gateway::start_with_upstream(&upstream)
        .send_request("GET /", &["Connection: TE", "TE: gzip, trailers"]);
    let upstream_request = upstream.get_last_request();
    assert_eq!(
        (upstream_request.get_header("te"), upstream_request.get_header("connection")),
        (Some("trailers"), Some("te"))
    );
}

#[test]
fn header_rules_cannot_make_a_rejection_or_fallback_cacheable() {
    let healthy = MockUpstream::with_status(200);
    let unreachable_address = allocate_address();
    let rule = "response_headers.set.cache-control = 'max-age=3600'";
    let get_status_and_cache_control = |endpoint: &dyn Display, fallback| {
        let gateway = ConfigBuilder::new(endpoint).route(&format!("{rule}\n{fallback}")).start();
        let response = gateway.get("/");
        format!("{} {}", response.get_status(), response.get_header("cache-control").unwrap())
    };
    assert_eq!(get_status_and_cache_control(&healthy, ""), "200 max-age=3600");
    assert_eq!(get_status_and_cache_control(&unreachable_address, ""), "502 no-store");
    assert_eq!(
        get_status_and_cache_control(
            &unreachable_address,
            "fallback = { status = 200, body = '[]' }"
        ),
        "200 no-store"
    );
}

#[test]
fn underscore_in_a_header_name_does_not_bypass_a_rule() {
    let upstream = MockUpstream::start_echo();
    let global_keys = "limit.plan = { rate = '9/s', key = 'ip', tier_header = 'x-plan' }";
    let rules = "request_headers = { set.x-role = 'guest', remove = 'x-user' }";
    let spoofed_headers = ["X_Role: claimed", "X_User: claimed", "X_Plan: claimed", "X_Other: 1"];
    ConfigBuilder::new(&upstream)
        .global(global_keys)
        .route(rules)
        .start()
        .send_request("GET /", &spoofed_headers);
    let upstream_request = upstream.get_last_request();
    assert_eq!(
        (upstream_request.get_header("x-role"), upstream_request.get_header("x_other")),
        (Some("guest"), Some("1"))
    );
    assert!(
        upstream_request.headers.iter().all(|(_, value)| value != "claimed"),
        "{upstream_request:?}"
    );
}
