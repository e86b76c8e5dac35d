//! Cacheability, freshness, cache keys, invalidation and eviction.

use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use super::{
    build_cache_config, is_hit, purge_cache, start_caching_gateway, start_counting_upstream,
};
use crate::bodies::{self, generate_body};
use crate::support::{
    ConfigBuilder, Gateway, GatewayFixture, MockUpstream, build_response, wait_until,
};

/// Declares that the request headers that control the mock upstream are not credentials.
const IGNORE_MOCK_HEADERS: &str = "cache.ignore_headers = ['give', 'status']";

#[test]
fn a_hit_has_its_age_and_status_and_survives_a_reload() {
    let upstream = start_counting_upstream(&["Cache-Control: max-age=60", "Age: 7"]);
    let gateway = start_caching_gateway(&upstream, "");
    let miss = gateway.get("/");
    gateway.reload_config(&build_cache_config(&upstream, "", "ttl = '1s'"));
    let hit = gateway.get("/");
    let head_response = gateway.send_request("HEAD /", &[]);
    assert_eq!(
        [&miss, &hit].map(|response| response.get_header("cache-status").unwrap()),
        ["seawall; fwd=miss", "seawall; hit"]
    );
    assert!((7..40).contains(&hit.get_header("age").unwrap().parse().unwrap()));
    assert_ne!(hit.get_header("x-request-id"), miss.get_header("x-request-id"));
    assert_eq!(
        (
            hit.get_body_text(),
            head_response.get_header("content-length"),
            upstream.count_requests()
        ),
        ("1".into(), Some("1"), 1)
    );
    assert_eq!(gateway.get_metric("cache_requests_total", r#"result="hit""#), 2.0);
}

#[test]
fn ttl_applies_only_without_upstream_directives_and_missing_ttl_applies_to_404() {
    let upstream = start_counting_upstream(&[]);
    let gateway = Gateway::start(&build_cache_config(
        &upstream,
        IGNORE_MOCK_HEADERS,
        "ttl = '1h', missing_ttl = '1s'",
    ));
    for (path, header, is_hit_expected) in [
        ("/plain", "DNT: 1", true),
        ("/no-store", "Give: Cache-Control: no-store", false),
        ("/zero", "Give: Cache-Control: max-age=0", false),
        ("/error", "Status: 500", false),
        ("/events", "Give: Content-Type: text/event-stream", false),
        ("/missing", "Status: 404", true),
    ] {
        let [_, second] = [(); 2].map(|()| gateway.send_request(&format!("GET {path}"), &[header]));
        assert_eq!(is_hit(&second), is_hit_expected, "{path}");
    }
    wait_until("the cached 404 expires", || gateway.get("/missing").get_status() == 200);
    assert!(is_hit(&gateway.get("/plain")));
}

#[test]
fn the_cache_key_includes_host_query_variant_and_upstream_selection_inputs() {
    let upstream = start_counting_upstream(&["Cache-Control: max-age=60", "Vary: Accept-Language"]);
    let route = "cache.ignore_query = 'utm_*'\nstamps = { key = 'header:region', upstreams = {} }";
    let global_keys = "trusted_proxies = '127.0.0.1'\ntrusted_headers = ['x-forwarded-host', 'x-forwarded-proto']";
    let gateway = ConfigBuilder::new(&upstream).global(global_keys).route(route).start();
    let requests = [
        ("/?a=1", "DNT: 1"),
        ("/?a=2", "DNT: 1"),
        ("/?a=1", "Host: other"),
        ("/?a=1", "Accept-Language: de"),
        ("/?a=1", "Region: eu"),
        ("/?a=1", "X-Forwarded-Host: other"),
        ("/?a=1", "X-Forwarded-Proto: https"),
    ];
    let get_bodies = |extra_query| {
        requests.map(|(url, header)| {
            gateway.send_request(&format!("GET {url}{extra_query}"), &[header]).get_body_text()
        })
    };
    assert_eq!(
        [get_bodies(""), get_bodies("&utm_source=x")],
        [["1", "2", "3", "4", "5", "6", "7"]; 2]
    );
}

#[test]
fn a_stale_response_is_revalidated_and_a_conditional_request_gets_304() {
    let upstream = MockUpstream::new(|request| match request.get_header("if-none-match") {
        Some("\"v1\"") => "HTTP/1.1 304 X\r\nCache-Control: max-age=60\r\nNote: new\r\n\r\n".into(),
        _ => build_response(200, &["Cache-Control: no-cache", "ETag: \"v1\"", "Note: old"], "body"),
    });
    let gateway = start_caching_gateway(&upstream, "");
    assert_eq!(gateway.get("/").get_header("note"), Some("old"));
    let revalidated = gateway.get("/");
    assert_eq!(
        (revalidated.get_status(), revalidated.get_header("note"), revalidated.get_body_text()),
        (200, Some("new"), "body".into())
    );
    assert_eq!(
        (
            gateway.send_request("GET /", &["If-None-Match: \"v1\""]).get_status(),
            upstream.count_requests()
        ),
        (304, 2)
    );
}

#[test]
fn a_partial_response_is_never_stored_as_the_complete_body() {
    let upstream = MockUpstream::new(|request| match request.get_header("range") {
        Some(_) => build_response(
            206,
            &["Cache-Control: max-age=60", "Content-Range: bytes 0-99/1000"],
            generate_body(100),
        ),
        None => build_response(200, &["Cache-Control: max-age=60"], generate_body(1000)),
    });
    for global_keys in ["", "cache.max_body = '500B'"] {
        let gateway = Gateway::start(&build_cache_config(&upstream, global_keys, ""));
        let partial = gateway.send_request("GET /", &["Range: bytes=0-99"]);
        assert_eq!(
            (partial.get_status(), partial.get_header("content-range")),
            (206, Some("bytes 0-99/1000"))
        );
        assert_eq!(
            (partial.body, gateway.get("/").body),
            (generate_body(100), generate_body(1000))
        );
    }
    let gateway = start_caching_gateway(&upstream, "");
    assert_eq!(
        gateway.send_request("GET /", &["Range: bytes=900-"]).body,
        generate_body(1000)[900..]
    );
    assert_eq!(gateway.send_request("GET /", &["Range: bytes=1000-"]).get_status(), 416);
}

#[test]
fn an_error_response_does_not_replace_a_usable_stale_entry() {
    static STATUS: AtomicU16 = AtomicU16::new(200);
    let upstream = MockUpstream::new(|request| {
        let (age, extra_directive) = request.get_target()[1..].split_once('/').unwrap();
        let cache_control = format!(
            "Cache-Control: max-age=100, stale-while-revalidate=200, stale-if-error=1000, {extra_directive}"
        );
        build_response(
            STATUS.load(Relaxed),
            &[&cache_control, &format!("Age: {age}"), "ETag: \"a\""],
            "",
        )
    });
    let gateway = start_caching_gateway(&upstream, "");
    let paths = ["/200/", "/500/", "/1300/", "/200/must-revalidate"];
    for path in paths {
        assert_eq!(gateway.get(path).get_status(), 200);
    }
    STATUS.store(503, Relaxed);
    for _ in 0..3 {
        assert_eq!(paths.map(|path| gateway.get(path).get_status()), [200, 200, 503, 503]);
    }
    assert!(gateway.get("/500/").get_header("age").unwrap().parse::<u32>().unwrap() >= 500);
}

#[test]
fn a_truncated_response_is_not_stored() {
    let upstream = bodies::start_truncating_upstream();
    let gateway = ConfigBuilder::new(&upstream)
        .upstream("idle_timeout = '200ms'")
        .route("cache.ttl = '1h'")
        .start();
    for path in ["/close", "/close", "/stall", "/stall"] {
        assert!(!gateway.get(path).is_complete);
    }
    assert_eq!(upstream.count_requests(), 4);
}

#[test]
fn a_large_response_streams_with_content_length_or_chunked_framing() {
    let upstream = MockUpstream::new(|request| match request.get_target() {
        "/length" => build_response(200, &[], generate_body(3_000_000)),
        _ => [
            b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2dc6c0\r\n",
            &generate_body(3_000_000)[..],
            b"\r\n0\r\n\r\n",
        ]
        .concat(),
    });
    for (global_keys, expected_fetch_count) in [("cache.max_body = '1MiB'", 4), ("", 2)] {
        let gateway = Gateway::start(&build_cache_config(&upstream, global_keys, "ttl = '1h'"));
        let previous_count = upstream.count_requests();
        for path in ["/length", "/chunked", "/length", "/chunked"] {
            assert!(gateway.get(path).body == generate_body(3_000_000));
        }
        assert_eq!(upstream.count_requests() - previous_count, expected_fetch_count);
    }
}

#[test]
fn a_write_on_any_route_invalidates_its_url_unless_it_fails() {
    let upstream = start_counting_upstream(&[]);
    let route_keys = "cache.ttl = '1h'\n[[route]]\nmethods = 'POST'\nupstream = 'app'";
    let gateway = ConfigBuilder::new(&upstream).route(route_keys).start();
    let get_hits = || ["/a", "/b", "/c"].map(|path| is_hit(&gateway.get(path)));
    get_hits();
    gateway.send_request("POST /a", &["Status: 400"]);
    assert_eq!(get_hits(), [true; 3]);
    gateway
        .send_request("POST /a", &["Give: Location: /b", "Give: Content-Location: http://other/c"]);
    assert_eq!(get_hits(), [false, false, true]);
}

#[test]
fn a_purge_removes_only_entries_that_match_its_url_prefix_or_tag() {
    let upstream = start_counting_upstream(&[]);
    let gateway = Gateway::start(&build_cache_config(
        &upstream,
        IGNORE_MOCK_HEADERS,
        "ttl = '1h', ignore_query = 'utm'",
    ));
    let requests = [
        ("/a/1?x", "DNT: 1"),
        ("/a/1?y", "DNT: 1"),
        ("/a/1?x", "Host: other"),
        ("/ab", "Give: Cache-Tag: red, blue"),
    ];
    let get_hits = || {
        requests
            .map(|(url, header)| is_hit(&gateway.send_request(&format!("GET {url}"), &[header])))
    };
    get_hits();
    for (selector, value, expected_hits) in [
        ("url", "http://test:80/a/1?x&utm=1", [false, true, true, true]),
        ("url", "/a/1?x", [false, true, false, true]),
        ("prefix", "http://test/a/", [false, false, true, true]),
        ("tag", "blue", [true, true, true, false]),
        ("prefix", "/", [false; 4]),
    ] {
        purge_cache(&gateway, selector, value);
        assert_eq!(get_hits(), expected_hits, "{value}");
    }
}

#[test]
fn unknown_ids_are_rate_limited_and_an_existing_id_becomes_known() {
    let list_server = MockUpstream::new(|_| build_response(200, &[], "\u{feff}1\r\n\r\n2\r\n"));
    for list_source in ["ids.txt".into(), format!("http://{list_server}/ids")] {
        let upstream = MockUpstream::new(|request| {
            build_response(if request.get_target().len() < 9 { 200 } else { 404 }, &[], "")
        });
        let fixture = GatewayFixture::new();
        std::fs::write(fixture.resolve_path("ids.txt"), "1\n2\n").unwrap();
        let route =
            format!("path = '/items'\ncache.known = {{ from = '{list_source}', misses = '3/h' }}");
        let gateway = fixture.start(&ConfigBuilder::new(&upstream).route(&route).build());
        gateway.wait_for_log("knows 2 ids");
        assert_eq!(gateway.get("/items/3").get_status(), 200);
        for id in 100..200 {
            assert_eq!(gateway.get(&format!("/items/{id}")).get_status(), 404);
        }
        assert_eq!(upstream.count_requests(), 3);
        assert_eq!(
            ["/items/1", "/items/3", "/items/4"].map(|path| gateway.get(path).get_status()),
            [200, 200, 404]
        );
    }
}

#[test]
fn a_hot_key_is_listed_and_refreshed_before_it_expires() {
    let upstream = start_counting_upstream(&[]);
    let gateway = start_caching_gateway(&upstream, "ttl = '3s'");
    let mut client = gateway.connect();
    client.send_request("GET /hot?token=hush", &[]);
    // If the machine stalls for the last 10% of the TTL, the check repeats with the next entry.
    wait_until("the entry is refreshed without a miss", || {
        let previous_count = upstream.count_requests();
        let mut was_hit = true;
        while upstream.count_requests() == previous_count {
            was_hit = is_hit(&client.send_request("GET /hot?token=hush", &[]));
        }
        was_hit
    });
    wait_until("hot_keys contains the URL", || {
        client.send_request("GET /hot?token=hush", &[]);
        gateway.call_api_json("GET /api/status")["hot_keys"][0]["url"] == "test/hot?token=hidden"
    });
}

#[test]
fn a_url_list_warms_the_cache() {
    let upstream = start_counting_upstream(&[]);
    let fixture = GatewayFixture::new();
    std::fs::write(fixture.resolve_path("urls.txt"), "# pages\nhttp://test/a\r\nhttp://test/b?c\n")
        .unwrap();
    let gateway = fixture.start(&build_cache_config(
        &upstream,
        "cache = { warm = 'urls.txt', warm_rate = '100/s' }",
        "ttl = '1h'",
    ));
    gateway.wait_for_log("warmed 2 of 2");
    assert!(is_hit(&gateway.get("/a")) && is_hit(&gateway.get("/b?c")));
}

#[test]
fn resident_memory_stays_near_the_cache_memory_limit() {
    let upstream = MockUpstream::new(|_| build_response(200, &[], vec![0; 100_000]));
    let gateway = Gateway::start(&build_cache_config(
        &upstream,
        "workers = 1\ncache.memory = '32MiB'",
        "ttl = '1h'",
    ));
    let mut client = gateway.connect();
    client.send_request("GET /", &[]);
    let baseline_bytes = gateway.read_resident_bytes();
    for key in 0..2000 {
        client.send_request(&format!("GET /{key}"), &[]);
    }
    assert!(gateway.get_metric("cache_entries", "") > 200.0);
    let growth_bytes = gateway.read_resident_bytes() - baseline_bytes;
    assert!(growth_bytes < (32 << 20) * 13 / 10, "growth_bytes={growth_bytes}");
}

#[test]
fn a_scan_does_not_evict_frequently_used_entries() {
    let upstream = MockUpstream::with_status(200);
    let gateway =
        Gateway::start(&build_cache_config(&upstream, "cache.entries = 100", "ttl = '1h'"));
    let mut client = gateway.connect();
    for keys in [0..50, 0..50, 1000..2000, 0..50] {
        for key in keys {
            client.send_request(&format!("GET /{key}"), &[]);
        }
    }
    assert_eq!(upstream.count_requests(), 1050);
}

#[test]
fn a_304_with_a_different_etag_does_not_revalidate_the_stored_entry() {
    let version = AtomicU16::new(1);
    let upstream =
        MockUpstream::new(move |request| match request.get_header("if-modified-since") {
            Some(_) => b"HTTP/1.1 304 X\r\nETag: \"2\"\r\n\r\n".into(),
            None => {
                let version = version.fetch_add(1, Relaxed).to_string();
                let last_modified = "Last-Modified: Sun, 06 Nov 1994 08:49:37 GMT";
                let etag = format!("ETag: \"{version}\"");
                build_response(200, &["Cache-Control: no-cache", last_modified, &etag], version)
            }
        });
    let gateway = start_caching_gateway(&upstream, "");
    wait_until("the entry is revalidated", || {
        let response = gateway.get("/");
        assert_eq!(
            response.get_header("etag").unwrap().trim_matches('"'),
            response.get_body_text()
        );
        response.get_header("cache-status").unwrap().contains("304")
    });
}

#[test]
fn a_resource_that_the_upstream_deleted_is_not_served_stale() {
    let upstream = start_counting_upstream(&[]);
    let gateway = Gateway::start(&build_cache_config(&upstream, IGNORE_MOCK_HEADERS, ""));
    let get_status = |headers: &[&str]| gateway.send_request("GET /", headers).get_status();
    let cacheable_header = "Give: Cache-Control: max-age=0, stale-if-error=600";
    wait_until("the response is stored", || {
        get_status(&[cacheable_header]) == 200 && get_status(&["Status: 500"]) == 200
    });
    // A 404 for a request with credentials does not invalidate the shared entry.
    assert_eq!(
        (get_status(&["Status: 404", "Cookie: a=1"]), get_status(&["Status: 500"])),
        (404, 200)
    );
    assert_eq!((get_status(&["Status: 404"]), get_status(&["Status: 500"])), (404, 500));
}
