//! Rate limits, IP allow and deny lists, and waiting rooms.

use std::time::Instant;

use crate::support::redis::Deployment;
use crate::support::{
    Gateway, GatewayFixture, HttpMessage, MockUpstream, run_concurrently, start_fleet, wait_until,
};

/// Returns a config with one direct-response route under the rate limit `quota`.
fn format_limit_config(global_keys: &str, limit_keys: &str) -> String {
    format!(
        "{global_keys}\n[limit.quota]\n{limit_keys}\n[[route]]\nrespond = {{}}\nlimits = 'quota'\n"
    )
}

fn get_statuses(gateway: &Gateway, requests: &[&[&str]]) -> Vec<u16> {
    requests.iter().map(|headers| gateway.send_request("GET /", headers).get_status()).collect()
}

#[test]
fn every_algorithm_rejects_with_an_accurate_retry_after_and_ietf_headers() {
    for (algorithm, admitted_count, expected_wait_seconds) in [
        ("token-bucket", 2, 1800),
        ("leaky-bucket", 1, 1798),
        ("sliding-window", 2, 3600),
        ("fixed-window", 2, 3600),
    ] {
        let gateway = Gateway::start(&format_limit_config(
            "",
            &format!("rate = '2/h'\nalgorithm = '{algorithm}'"),
        ));
        for _ in 0..admitted_count {
            assert_eq!(gateway.get("/").get_status(), 200);
        }
        let rejection = gateway.get("/");
        let retry_after_seconds: u32 =
            rejection.get_header("retry-after").unwrap().parse().unwrap();
        assert!(
            rejection.get_refusal() == (429, "rate_limited")
                && (expected_wait_seconds - 30..=2 * expected_wait_seconds)
                    .contains(&retry_after_seconds),
            "{rejection:?}"
        );
        assert_eq!(rejection.get_header("ratelimit-policy"), Some("\"quota\";q=2;w=3600"));
        assert_eq!(
            rejection.get_header("ratelimit").unwrap(),
            format!("\"quota\";a=0;w={retry_after_seconds}")
        );
    }
}

#[test]
fn leaky_bucket_paces_requests() {
    let gateway =
        Gateway::start(&format_limit_config("", "rate = '20/s'\nalgorithm = 'leaky-bucket'"));
    let started_at = Instant::now();
    assert_eq!(run_concurrently(11, |_| gateway.get("/").get_status()), [200; 11]);
    assert!(started_at.elapsed().as_millis() >= 500);
}

#[test]
fn ip_key_uses_x_forwarded_for_only_from_trusted_proxies_and_groups_ipv6_by_prefix() {
    let limit_keys = "rate = '2/h'\nkey = 'ip'";
    let spoofed_headers =
        ["1.1.1.1", "2.2.2.2", "3.3.3.3"].map(|address| format!("X-Forwarded-For: {address}"));
    let edge_gateway = Gateway::start(&format_limit_config("", limit_keys));
    assert_eq!(
        get_statuses(
            &edge_gateway,
            &[&[&spoofed_headers[0]], &[&spoofed_headers[1]], &[&spoofed_headers[2]]]
        ),
        [200, 200, 429]
    );

    let proxied_gateway =
        Gateway::start(&format_limit_config("trusted_proxies = '127.0.0.0/8'", limit_keys));
    let get_status = |header_index: usize, client_address: &str| {
        proxied_gateway
            .send_request(
                "GET /",
                &[&spoofed_headers[header_index], &format!("X-Forwarded-For: {client_address}")],
            )
            .get_status()
    };
    assert_eq!(
        [
            get_status(0, "198.51.100.7"),
            get_status(1, "198.51.100.7"),
            get_status(2, "198.51.100.7")
        ],
        [200, 200, 429]
    );
    assert_eq!(get_status(0, "198.51.100.8"), 200);
    let ipv6_addresses = ["2001:db8::1", "2001:db8::2", "2001:db8::3", "2001:db8:0:1::1"];
    assert_eq!(ipv6_addresses.map(|address| get_status(0, address)), [200, 200, 429, 200]);
}

#[test]
fn composite_keys_are_unambiguous_and_requests_without_a_key_are_limited() {
    let gateway = Gateway::start(&format_limit_config(
        "",
        "rate = '1/h'\nkey = ['header:user', 'cookie:shop', 'query:list']",
    ));
    let get_status = |user: &str, shop: &str, list: &str| {
        gateway
            .send_request(
                &format!("GET /?list={list}"),
                &[&format!("User: {user}"), &format!("Cookie: shop={shop}")],
            )
            .get_status()
    };
    assert_eq!(
        [
            get_status("a", "bc", "1"),
            get_status("ab", "c", "1"),
            get_status("a", "bc", "2"),
            get_status("a", "bc", "%31")
        ],
        [200, 200, 200, 429]
    );
    assert_eq!([get_status("", "", ""), gateway.get("/").get_status()], [200, 429]);
    assert_eq!(get_status("127.0.0.1", "127.0.0.1", "127.0.0.1"), 200);
}

#[test]
fn request_rejected_by_one_limit_is_not_charged_to_the_others() {
    let upstream = MockUpstream::start_echo();
    let gateway = Gateway::start(&format!(
        "limits = 'all'
         limit = {{ all.rate = '7/h', user = {{ rate = '2/h', key = 'header:user' }}, database.rate = '3/h' }}
         upstream.app = {{ endpoints = '{upstream}', limits = 'database' }}
         [[route]]\nupstream = 'app'\nlimits = ['user', 'all']
         [[route]]\npath = '/dear'\nrespond = {{}}\ncost = 2"
    ));
    let reasons = ["a", "a", "a", "a", "b", "b", "b"].map(|user| {
        let response = gateway.send_request("GET /", &[&format!("User: {user}")]);
        if response.get_status() == 200 {
            return "served".to_owned();
        }
        let (_, reason) = response.get_refusal();
        reason.to_owned()
    });
    let by_user = "rate_limited";
    let by_upstream = "upstream_limited";
    assert_eq!(reasons, ["served", "served", by_user, by_user, "served", by_upstream, by_upstream]);
    assert_eq!([(); 3].map(|()| gateway.get("/dear").get_status()), [200, 200, 429]);
}

#[test]
fn tier_is_selected_by_key_or_by_a_header_from_a_trusted_proxy() {
    let limit_keys = "rate = '1/h'\nkey = 'header:user'\ntier_header = 'plan'\nexempt = 'monitor'\nexempt_from = '10.0.0.0/8'
                tier.gold = { rate = '3/h', keys = ['acme'] }";
    for (global_keys, expected_with_tier_header, expected_with_exempt_address) in
        [("", 1, 1), ("trusted_proxies = '127.0.0.1'", 3, 5)]
    {
        let gateway = Gateway::start(&format_limit_config(global_keys, limit_keys));
        let count_admitted = |headers: &[&str]| {
            get_statuses(&gateway, &[headers; 5]).iter().filter(|&&status| status == 200).count()
        };
        assert_eq!(
            ["User: a", "User: acme", "User: monitor"].map(|user| count_admitted(&[user])),
            [1, 3, 5]
        );
        assert_eq!(count_admitted(&["User: b", "Plan: gold"]), expected_with_tier_header);
        assert_eq!(
            count_admitted(&["User: c", "X-Forwarded-For: 10.0.0.1"]),
            expected_with_exempt_address
        );
    }
}

#[test]
fn shadow_limit_counts_rejections_and_top_keys_contain_no_secret() {
    let limit_keys = "rate = '1/h'\nkey = ['header:x-user-id', 'header:x-api-key']\nshadow = true";
    let gateway = Gateway::start(&format_limit_config("", limit_keys));
    assert_eq!(get_statuses(&gateway, &[&["X-User-Id: a\"b", "X-Api-Key: hush"][..]; 4]), [200; 4]);
    assert_eq!(gateway.get_metric("rate_limit_requests_total", "would_refuse"), 3.0);
    assert_eq!(gateway.get_metric("rate_limit_refused_ratio", "quota"), 0.75);
    let metrics_text = gateway.call_api("GET /metrics", &serde_json::Value::Null).get_body_text();
    let series = metrics_text.lines().find(|line| line.contains(r#"key="a\\\"b sha256:"#)).unwrap();
    assert!(series.starts_with("seawall_rate_limit_top_refused") && series.ends_with(" 3"));
    assert!(!metrics_text.contains("hush"));
}

#[test]
fn metrics_reveal_client_addresses_only_to_an_authenticated_scraper() {
    let gateway = Gateway::start(&format_limit_config(
        "trusted_proxies = '127.0.0.1'",
        "rate = '1/h'\nkey = 'ip'",
    ));
    assert_eq!(get_statuses(&gateway, &[&["X-Forwarded-For: 198.51.100.7"][..]; 2]), [200, 429]);
    assert_eq!(gateway.get_metric("rate_limit_top_refused", "key=\"hmac:"), 1.0);
    let reveals_address = |token: &str| {
        let authorization = format!("Authorization: Bearer {}", token.trim());
        gateway
            .send_admin_get("/metrics", &[&authorization])
            .get_body_text()
            .contains("198.51.100.7")
    };
    assert!(!reveals_address("invalid") && reveals_address(&gateway.read_file("state/read-token")));
}

#[test]
fn equivalent_host_values_share_one_bucket() {
    let gateway = Gateway::start(&format_limit_config("", "rate = '1/h'\nkey = 'host'"));
    let hosts: [&[&str]; 4] =
        [&["Host: shop.test"], &["Host: shop.test."], &["Host: SHOP.test.:80"], &["Host: other"]];
    assert_eq!(get_statuses(&gateway, &hosts), [200, 429, 429, 200]);
}

#[test]
fn reload_preserves_bucket_state_and_applies_a_changed_limit() {
    let format_config = |revision| {
        format_limit_config("", "rate = '5/h'")
            + &format!("[[route]]\npath = '/{revision}'\nrespond = {{}}")
    };
    let gateway = Gateway::start(&format_config(0));
    assert_eq!(get_statuses(&gateway, &[&[][..]; 5]), [200; 5]);
    for revision in 1..=10 {
        gateway.reload_config(&format_config(revision));
        assert_eq!(gateway.get("/").get_status(), 429);
    }
    gateway.reload_config("[[route]]\nrespond = {}");
    assert_eq!(gateway.get("/").get_status(), 200);
}

#[test]
fn quota_of_five_admits_exactly_five_across_gateways() {
    let redis = Deployment::start_standalone();
    let gateways =
        start_fleet::<3>(&redis, &format_limit_config("", "rate = '5/h'\nkey = 'header:user'"));
    // A gateway whose Redis call times out falls back to a local decision, which is correct. In
    // that case, retry with a new key.
    let count_fallbacks = || {
        gateways.iter().map(|gateway| gateway.get_metric("redis_fallbacks_total", "")).sum::<f64>()
    };
    let mut user_id = 0;
    wait_until("Redis decides all 30 requests", || {
        let previous_fallback_count = count_fallbacks();
        let header = format!("User: {user_id}");
        user_id += 1;
        let admitted_count = (0..30)
            .filter(|index| {
                gateways[index % 3].send_request("GET /", &[&header]).get_status() == 200
            })
            .count();
        assert!(
            admitted_count == 5 || count_fallbacks() > previous_fallback_count,
            "{admitted_count}"
        );
        admitted_count == 5
    });
}

#[test]
fn limits_apply_locally_without_redis_and_are_shared_after_it_recovers() {
    let mut redis = Deployment::start_standalone();
    redis.servers[0].kill();
    let config = format!(
        "redis.url = '{}'\n{}",
        redis.url,
        format_limit_config("", "rate = '2/h'\nkey = 'header:user'")
    );
    let [gateway, other_gateway] = [(); 2].map(|()| Gateway::start(&config));
    assert_eq!(get_statuses(&gateway, &[&["User: down"][..]; 3]), [200, 200, 429]);
    gateway.wait_for_log("Redis is down");
    assert!(!gateway.read_log().contains(crate::support::redis::PASSWORD));

    redis.servers[0].restart();
    let mut user_id = 0;
    wait_until("the gateways share the limit", || {
        user_id += 1;
        let header = format!("User: {user_id}");
        get_statuses(&gateway, &[&[&*header][..]; 2]) == [200; 2]
            && other_gateway.send_request("GET /", &[&header]).get_status() == 429
    });
    redis.servers[0].suspend();
    let statuses = get_statuses(&gateway, &[&["User: frozen"][..]; 5]);
    assert!(statuses[0] == 200 && statuses[2..] == [429; 3], "{statuses:?}");
}

#[test]
fn ip_lists_apply_from_the_config_and_from_a_watched_file() {
    let fixture = GatewayFixture::new();
    let list = "\u{feff}# a title\r\n\r\n203.0.113.0/24 ; remark 1\r\n198.51.100.1, 2001:DB8::/32;198.51.100.2\r\n";
    std::fs::write(fixture.resolve_path("deny.txt"), list).unwrap();
    let gateway = fixture.start(
        "trusted_proxies = '127.0.0.1'\ndeny = '192.0.2.1'\ndeny_file = 'deny.txt'\n[[route]]\nrespond = {}
         [[route]]\npath = '/admin'\nrespond = {}\nallow = '10.0.0.0/8'\ndeny = '10.0.0.9'",
    );
    let get_status = |address: &str, path: &str| {
        gateway
            .send_request(&format!("GET {path}"), &[&format!("X-Forwarded-For: {address}")])
            .get_status()
    };
    for address in ["192.0.2.1", "203.0.113.255", "198.51.100.2", "2001:db8::1", "::ffff:192.0.2.1"]
    {
        assert_eq!(get_status(address, "/"), 403, "{address}");
    }
    assert_eq!([get_status("203.0.114.0", "/"), get_status("203.0.114.0", "/admin")], [200, 403]);
    assert_eq!([get_status("10.0.0.1", "/admin"), get_status("10.0.0.9", "/admin")], [200, 403]);

    gateway.run_and_wait_for_log("deny.txt:2: this is no", || {
        std::fs::write(gateway.resolve_path("deny.txt"), "\n1.2.3\n").unwrap()
    });
    std::fs::write(gateway.resolve_path("deny.txt"), "203.0.114.0\n").unwrap();
    wait_until("the new deny list applies", || {
        get_status("203.0.114.0", "/") == 403 && get_status("203.0.113.1", "/") == 200
    });
}

fn parse_problem(response: &HttpMessage) -> serde_json::Value {
    serde_json::from_slice(&response.body).unwrap()
}

#[test]
fn waiting_room_assigns_positions_in_order_and_rejects_when_full() {
    let gateway = Gateway::start(
        "[[route]]\nrespond = {}\nwaiting_room = { rate = '1/m', max_wait = '150s' }",
    );
    assert_eq!(gateway.get("/").get_status(), 200);
    let first = gateway.get("/");
    let second = gateway.send_request("GET /", &["Accept: text/html"]);
    assert_eq!(
        (first.get_refusal(), &parse_problem(&first)["place"]),
        ((429, "waiting"), &1.into())
    );
    assert!(
        second.get_body_text().contains("number 2 in the queue")
            && second.get_body_text().contains("http-equiv=\"refresh\"")
    );
    assert_eq!(gateway.get("/").get_refusal(), (429, "room_full"));

    let cookie =
        format!("Cookie: {}", second.get_header("set-cookie").unwrap().split(';').next().unwrap());
    assert_eq!(parse_problem(&gateway.send_request("GET /", &[&cookie]))["place"], 2);
    assert_eq!(
        gateway.send_request("GET /", &[&cookie, "X-Api-Key: thief"]).get_refusal(),
        (429, "room_full")
    );
}

#[test]
fn ticket_is_valid_once_across_all_gateways() {
    let redis = Deployment::start_standalone();
    let [gateway, other_gateway] =
        start_fleet(&redis, "[[route]]\nrespond = {}\nwaiting_room = { rate = '1/2s' }");
    let queued_response = std::iter::repeat_with(|| gateway.get("/"))
        .find(|response| response.get_status() == 429)
        .unwrap();
    let ticket =
        format!("Seawall-Ticket: {}", queued_response.get_header("seawall-ticket").unwrap());
    // New clients fill the queue for minutes, so only the ticket holder can be admitted soon.
    for _ in 0..100 {
        assert_eq!(gateway.get("/").get_status(), 429);
    }
    wait_until("the ticket is admitted", || {
        other_gateway.send_request("GET /", &[&ticket]).get_status() == 200
    });
    assert_eq!(gateway.send_request("GET /", &[&ticket]).get_status(), 429);
}
