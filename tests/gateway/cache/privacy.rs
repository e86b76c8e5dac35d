//! Cache isolation: a caller never receives another caller's response.

use std::collections::HashSet;
use std::net::SocketAddr;

use socket2::{Domain, Socket, Type};

use super::{
    GatedUpstream, build_cache_config, is_hit, start_caching_gateway, start_counting_upstream,
};
use crate::support::{
    ConfigBuilder, Gateway, GatewayFixture, MockUpstream, RawConnection, build_response,
    build_seawall_command, capture_stdout,
};

const CREDENTIAL_HEADERS: [&str; 7] = [
    "authorization",
    "x-api-key",
    "cookie",
    "x-user",
    "x-auth-token",
    "x-goog-api-key",
    "cf-access-jwt-assertion",
];

/// A credential header that neither its name nor the config identifies as one.
const UNRECOGNIZED_HEADER: &str = "x-badge";

/// Starts an upstream whose response body is the concatenated credentials of the request.
fn start_credential_echo_upstream(response_headers: &'static [&str]) -> GatedUpstream {
    GatedUpstream::new(move |request| {
        let names = CREDENTIAL_HEADERS.iter().chain([&UNRECOGNIZED_HEADER]);
        let credentials: String = names.flat_map(|name| request.get_header_values(name)).collect();
        let status = if request.get_header("referer") == Some("/outage") { 503 } else { 200 };
        build_response(status, response_headers, credentials)
    })
}

/// Two users and an anonymous client send requests, first overlapping and then in sequence.
fn assert_responses_are_isolated(gateway: &Gateway, gated: &GatedUpstream, name: &str) {
    let path = format!("/{name}");
    let values = ["session=a", "session=b", "", "session=a", "session=b", ""];
    let headers = values
        .map(|value| if value.is_empty() { "DNT: 1".into() } else { format!("{name}: {value}") });
    let overlapping = gated.send_overlapping(gateway, &path, &headers);
    assert_eq!(
        overlapping.iter().map(|response| response.get_body_text()).collect::<Vec<_>>(),
        values
    );
    let sequential = headers
        .map(|header| gateway.send_request(&format!("GET {path}"), &[&header]).get_body_text());
    assert_eq!(sequential, values, "{name}");
}

#[test]
fn credentials_isolate_overlapping_and_sequential_requests() {
    let global_keys =
        "caller = 'cookie:session'\nlimit.quota = { rate = '1/s', key = 'header:x-user' }";
    for response_headers in
        [&[][..], &["Cache-Control: max-age=60"], &["Cache-Control: private, max-age=60"]]
    {
        let gated = start_credential_echo_upstream(response_headers);
        let gateway =
            Gateway::start(&build_cache_config(&gated.upstream, global_keys, "ttl = '1h'"));
        for name in CREDENTIAL_HEADERS {
            assert_responses_are_isolated(&gateway, &gated, name);
        }
    }
    let gated = start_credential_echo_upstream(&[]);
    assert_responses_are_isolated(
        &start_caching_gateway(&gated.upstream, "ttl = '1h'"),
        &gated,
        "cookie",
    );
}

#[test]
fn a_key_with_credentials_caches_per_caller_except_private_responses() {
    for (response_headers, is_hit_expected) in
        [(&[][..], true), (&["Cache-Control: private, max-age=60"], false)]
    {
        let gated = start_credential_echo_upstream(response_headers);
        let gateway =
            start_caching_gateway(&gated.upstream, "ttl = '1h', key = 'header:authorization'");
        assert_responses_are_isolated(&gateway, &gated, "authorization");
        assert_eq!(
            is_hit(&gateway.send_request("GET /authorization", &["Authorization: session=a"])),
            is_hit_expected
        );
    }
}

#[test]
fn an_unrecognized_header_keeps_an_undeclared_response_private() {
    let cases: [(&[&str], &str); 4] = [
        (&[], "ttl = '1h'"),
        (&["Cache-Control: stale-if-error=600"], "ttl = '1h'"),
        (&["Last-Modified: Tue, 01 Jan 2019 00:00:00 GMT"], ""),
        (&["Cache-Control: must-revalidate"], "ttl = '1h'"),
    ];
    for (response_headers, cache_keys) in cases {
        let gated = start_credential_echo_upstream(response_headers);
        let gateway = start_caching_gateway(&gated.upstream, cache_keys);
        assert_responses_are_isolated(&gateway, &gated, UNRECOGNIZED_HEADER);
        assert!(is_hit(&gateway.get("/x-badge")), "{response_headers:?}");
    }
}

#[test]
fn the_stale_fallback_serves_only_responses_to_anonymous_requests() {
    for response_headers in [&[][..], &["Cache-Control: max-age=0"], &["Expires: 0"]] {
        let gated = start_credential_echo_upstream(response_headers);
        let gateway = ConfigBuilder::new(&gated.upstream)
            .upstream("breaker.enabled = false")
            .route("fallback = 'stale'")
            .start();
        for name in ["x-goog-api-key", "cf-access-jwt-assertion", UNRECOGNIZED_HEADER] {
            assert_eq!(
                gateway.send_request("GET /me", &[&format!("{name}: alice")]).get_body_text(),
                "alice"
            );
            let anonymous = gateway.send_request("GET /me", &["Referer: /outage"]);
            assert_eq!(
                (anonymous.get_status(), anonymous.get_body_text()),
                (503, String::new()),
                "{name}"
            );
        }
        gateway.get("/home");
        assert_eq!(gateway.send_request("GET /home", &["Referer: /outage"]).get_status(), 200);
    }
}

#[test]
fn anonymous_browsers_behind_a_cdn_or_a_load_balancer_get_hits() {
    let browser_headers = [
        "Accept: text/html",
        "Accept-Encoding: gzip, br",
        "Accept-Language: en",
        "Priority: u=0, i",
        "Referer: https://example.com/",
        "Sec-CH-UA-Platform: \"Linux\"",
        "Sec-Fetch-User: ?1",
        "Upgrade-Insecure-Requests: 1",
        "User-Agent: Mozilla/5.0",
        "X-Forwarded-For: 198.51.100.7",
        "X-Forwarded-Proto: https",
    ];
    let proxy_header_sets: [&[&str]; 5] = [
        &["CDN-Loop: cloudflare", "CF-Ray: 1", "CF-IPCountry: DE", "CF-Connecting-IP: ::1"],
        &["X-Amz-Cf-Id: 1", "CloudFront-Viewer-Country: DE", "X-Amzn-Trace-Id: Root=1"],
        &["Via: 1.1 google", "X-Cloud-Trace-Context: 1", "Traceparent: 00-1-1-01"],
        &["Fastly-FF: 1", "Fastly-Client-IP: ::1", "X-Timer: S1", "X-Varnish: 1"],
        &["X-AppGW-Trace-Id: 1", "X-Original-URL: /", "X-Original-Host: test"],
    ];
    let upstream = start_counting_upstream(&[]);
    let gateway = Gateway::start(&build_cache_config(
        &upstream,
        "trusted_proxies = '127.0.0.0/8'",
        "ttl = '1h'",
    ));
    let hits = proxy_header_sets.map(|proxy_headers| {
        is_hit(&gateway.send_request("GET /", &[&browser_headers, proxy_headers].concat()))
    });
    assert_eq!(hits, [false, true, true, true, true]);
    assert!(!is_hit(
        &gateway
            .send_request("GET /", &[&browser_headers[..], &["X-Original-URL: /other"]].concat())
    ));
}

#[test]
fn the_header_that_prevents_caching_is_reported_and_can_be_ignored() {
    let upstream = start_counting_upstream(&[]);
    let gateway = start_caching_gateway(&upstream, "ttl = '1h'");
    let send_get = || gateway.send_request("GET /", &["X-Edge-Site: fra"]);
    let expected = r#"seawall; fwd=miss; detail="private: x-edge-site""#;
    assert_eq!(send_get().get_header("cache-status"), Some(expected));
    let status = capture_stdout(
        build_seawall_command()
            .args(["ctl", "-c"])
            .arg(gateway.resolve_path("seawall.toml"))
            .arg("status"),
    );
    assert!(status.contains("x-edge-site"), "{status}");

    gateway.reload_config(&build_cache_config(
        &upstream,
        "cache.ignore_headers = 'X-Edge-*'",
        "ttl = '1h'",
    ));
    assert_eq!([is_hit(&send_get()), is_hit(&send_get())], [false, true]);
}

#[test]
fn cdn_cache_control_shares_an_authorized_response_only_if_it_is_public() {
    for (directives, is_shared) in
        [("max-age=60", false), ("public, max-age=60", true), ("s-maxage=60", true)]
    {
        let upstream = start_counting_upstream(&[]);
        let gateway = start_caching_gateway(&upstream, "");
        let cache_control = format!("Give: CDN-Cache-Control: {directives}");
        for credential in ["Authorization: alice", "Cookie: session=alice"] {
            let request_line = format!("GET /{}", credential.len());
            gateway.send_request(&request_line, &[credential, &cache_control]);
            assert_eq!(
                is_hit(&gateway.send_request(&request_line, &[])),
                is_shared,
                "{directives}"
            );
        }
    }
}

#[test]
fn accept_language_order_selects_a_variant_but_accept_encoding_order_does_not() {
    let upstream = start_counting_upstream(&[
        "Cache-Control: max-age=60",
        "Vary: Accept-Language, Accept-Encoding",
    ]);
    let gateway = start_caching_gateway(&upstream, "");
    let get_body = |languages: &str, encodings: &str| {
        let languages = format!("Accept-Language: {languages}");
        gateway
            .send_request("GET /", &[&languages, &format!("Accept-Encoding: {encodings}")])
            .get_body_text()
    };
    let bodies = [
        get_body("de, en", "gzip, br"),
        get_body("en, de", "gzip, br"),
        get_body("DE,en", "br, gzip"),
    ];
    assert_eq!(bodies, ["1", "2", "1"]);
}

#[test]
fn a_response_in_one_language_serves_every_request_that_prefers_it() {
    let upstream = MockUpstream::new(|request| {
        let language = &request.get_header("accept-language").unwrap()[..2];
        let content_language = format!("Content-Language: {language}");
        build_response(
            200,
            &["Cache-Control: max-age=60", "Vary: Accept-Language", &content_language],
            language,
        )
    });
    let gateway = start_caching_gateway(&upstream, "");
    let get_body = |languages| {
        gateway.send_request("GET /", &[&format!("Accept-Language: {languages}")]).get_body_text()
    };
    assert_eq!(
        ["de, en", "en, de", "de, fr", "en;q=0.5, DE"].map(get_body),
        ["de", "en", "de", "de"]
    );
    assert_eq!(upstream.count_requests(), 2);
}

#[test]
fn tags_reach_clients_only_when_they_are_forwarded() {
    let upstream = start_counting_upstream(&["Surrogate-Key: user-42", "Cache-Tag: user-42"]);
    for (global_keys, expected) in [("", None), ("cache.forward_tags = true", Some("user-42"))] {
        let gateway = Gateway::start(&build_cache_config(&upstream, global_keys, "ttl = '1h'"));
        for response in [gateway.get("/"), gateway.get("/"), gateway.send_request("POST /", &[])] {
            assert_eq!(
                [response.get_header("surrogate-key"), response.get_header("cache-tag")],
                [expected; 2]
            );
        }
    }
    assert_eq!(
        Gateway::start_with_upstream(&upstream).get("/").get_header("surrogate-key"),
        Some("user-42")
    );
}

#[test]
fn equivalent_hosts_share_an_entry_that_is_fetched_with_the_normalized_host() {
    let upstream =
        MockUpstream::new(|request| build_response(200, &[], request.get_header("host").unwrap()));
    let gateway = start_caching_gateway(&upstream, "ttl = '1h'");
    for host in ["Shop.Test.", "shop.test", "SHOP.test"] {
        assert_eq!(
            gateway.send_request("GET /", &[&format!("Host: {host}")]).get_body_text(),
            "shop.test"
        );
    }
    assert_eq!(
        gateway.send_request("GET http://Shop.Test./other", &[]).get_body_text(),
        "shop.test"
    );
    assert_eq!(upstream.count_requests(), 2);
}

#[test]
fn a_key_with_one_cookie_does_not_make_requests_with_other_cookies_cacheable() {
    let upstream = start_counting_upstream(&[]);
    let gateway = start_caching_gateway(&upstream, "ttl = '1h', key = 'cookie:language'");
    let get_hits = |cookie| [(); 2].map(|()| is_hit(&gateway.send_request("GET /", &[cookie])));
    assert_eq!(get_hits("Cookie: language=de"), [false, true]);
    assert_eq!(get_hits("Cookie: language=de; session=a"), [false, false]);
}

#[test]
fn a_public_response_is_shared_without_its_set_cookie_header() {
    let gated = GatedUpstream::new(|request| {
        let cookie = format!("Set-Cookie: session={}", request.get_header("x-request-id").unwrap());
        build_response(200, &["Cache-Control: public, max-age=60", &cookie], "")
    });
    let gateway = start_caching_gateway(&gated.upstream, "");
    let headers: Vec<_> = (0..10).map(|index| format!("Authorization: {index}")).collect();
    let mut responses = gated.send_overlapping(&gateway, "/", &headers);
    responses.push(gateway.get("/"));
    let cookies: Vec<_> =
        responses.iter().filter_map(|response| response.get_header("set-cookie")).collect();
    assert_eq!(
        (
            cookies.len(),
            cookies.iter().collect::<HashSet<_>>().len(),
            gated.upstream.count_requests()
        ),
        (1, 1, 1)
    );
}

#[test]
fn a_response_can_vary_by_the_x_forwarded_for_that_the_gateway_adds() {
    let upstream = MockUpstream::new(|request| {
        let headers = ["Cache-Control: max-age=60", "Vary: X-Forwarded-For"];
        build_response(200, &headers, request.get_header("x-forwarded-for").unwrap())
    });
    let gateway = start_caching_gateway(&upstream, "");
    for address in ["127.0.0.2", "127.0.0.3", "127.0.0.2"] {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.bind(&SocketAddr::new(address.parse().unwrap(), 0).into()).unwrap();
        socket.connect(&gateway.address.into()).unwrap();
        assert_eq!(
            RawConnection::from_transport(socket).send_request("GET /", &[]).get_body_text(),
            address
        );
    }
    assert_eq!(upstream.count_requests(), 2);
}

#[test]
fn a_query_does_not_reach_an_entry_that_was_keyed_by_an_address() {
    let upstream =
        MockUpstream::new(|_| build_response(200, &["Cache-Control: max-age=60"], "private"));
    let build_config = |route_keys| ConfigBuilder::new(&upstream).route(route_keys).build();
    let gateway = GatewayFixture::new().start(&build_config("cache.key = 'ip'"));
    gateway.get("/");
    gateway.reload_config(&build_config("cache = {}"));
    gateway.get("/?127.0.0.1");
    assert_eq!(upstream.count_requests(), 2);
}
