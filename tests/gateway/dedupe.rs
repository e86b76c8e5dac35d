//! Request deduplication by `Idempotency-Key`.

use std::process::Command;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::process::{Pid, Resource, getrlimit, prlimit};

use crate::support::redis::Deployment;
use crate::support::{
    ConfigBuilder, Gateway, GatewayFixture, HttpMessage, MockUpstream, RawConnection,
    allocate_address, build_response, run_concurrently, start_fleet, wait_until,
};

fn format_config(upstream: &dyn std::fmt::Display, settings: &str) -> String {
    ConfigBuilder::new(upstream).route(&format!("dedupe = {{ {settings} }}")).build()
}

fn post_with_key(gateway: &Gateway, path: &str, body: &str) -> HttpMessage {
    gateway.connect().send_request_with_body(
        &format!("POST {path}"),
        &["Idempotency-Key: \"k\""],
        body.as_bytes(),
    )
}

#[test]
fn keyed_request_executes_once_and_its_response_survives_a_crash() {
    let upstream =
        MockUpstream::new(|request| build_response(201, &["Location: /orders/1"], &request.body));
    let gateway = Gateway::start(&format_config(&upstream, ""));
    let responses = run_concurrently(20, |_| post_with_key(&gateway, "/", "pay"));
    assert!(responses.iter().all(|response| response.get_body_text() == "pay"
        || response.get_refusal() == (409, "key_in_use")));
    assert_eq!(post_with_key(&gateway, "/", "more").get_refusal(), (422, "key_reused"));
    assert_eq!(post_with_key(&gateway, "/other", "pay").get_refusal(), (422, "key_reused"));

    let gateway = gateway.crash().start(&format_config(&upstream, ""));
    let duplicate =
        gateway.connect().send_request_with_body("POST /", &["Idempotency-Key: k"], b"pay");
    assert_eq!(
        (duplicate.get_status(), duplicate.get_header("location"), duplicate.get_body_text()),
        (201, Some("/orders/1"), "pay".into())
    );
    assert_eq!(
        (duplicate.get_header("idempotent-replayed"), upstream.count_requests()),
        (Some("true"), 1)
    );
}

const RANDOM_KEY: &str = "Idempotency-Key: 8e03978e-40d5-43e8-bc93-6894a57f9324";
const CREDENTIALS_CHANGED: (u16, &str) = (422, "key_credentials_changed");

/// Responds with the request's sequence number. The status comes from `Referer`, and the response
/// headers from `Baggage`.
fn start_counting_upstream() -> MockUpstream {
    let request_count = AtomicUsize::new(0);
    MockUpstream::new(move |request| {
        let status = request.get_header("referer").map_or(200, |status| status.parse().unwrap());
        let sequence_number = request_count.fetch_add(1, Relaxed) + 1;
        build_response(status, &request.get_header_values("baggage"), sequence_number.to_string())
    })
}

#[test]
fn response_is_never_replayed_to_another_caller() {
    let upstream = start_counting_upstream();
    let gateway = Gateway::start(&format_config(&upstream, ""));
    let send_post = |path: &str, credentials: &[&str]| {
        gateway.send_request(
            &format!("POST {path}"),
            &[&[&*format!("Idempotency-Key: {path}")], credentials].concat(),
        )
    };
    let users = ["Authorization: Basic a", "Authorization: Basic b", "Authorization: Basic c"];
    for _ in 0..2 {
        assert_eq!(users.map(|user| send_post("/", &[user]).get_body_text()), ["1", "2", "3"]);
    }
    for name in ["Cookie", "X-Goog-Api-Key", "X-Badge"] {
        let [alice, bob] = ["alice", "bob"].map(|user| format!("{name}: session={user}"));
        let path = format!("/{name}");
        assert_eq!(send_post(&path, &[&alice]).get_status(), 200);
        assert_eq!(send_post(&path, &[&bob]).get_refusal(), CREDENTIALS_CHANGED);
        assert_eq!(send_post(&path, &[]).get_refusal(), CREDENTIALS_CHANGED);
    }
    let shared_token = "Authorization: Bearer application";
    assert_eq!(send_post("/shared", &[shared_token, "X-Auth-Token: alice"]).get_status(), 200);
    assert_eq!(
        send_post("/shared", &[shared_token, "X-Auth-Token: bob"]).get_refusal(),
        CREDENTIALS_CHANGED
    );
    assert_eq!(upstream.count_requests(), 7);
}

#[test]
fn response_is_not_replayed_to_a_request_with_additional_credentials() {
    let upstream = start_counting_upstream();
    let gateway = Gateway::start(&format_config(&upstream, ""));
    let cases = [
        ("Accept: */*", "X-User-Token: bob"),
        ("X-Api-Key: app", "Cookie: session=bob"),
        ("Authorization: Bearer app", "X-User-Token: bob"),
        ("Cookie: session=alice", "X-User-Token: bob"),
    ];
    for (index, (shared, additional)) in cases.into_iter().enumerate() {
        let key = format!("Idempotency-Key: {index}");
        assert_eq!(gateway.send_request("POST /", &[&key, shared]).get_status(), 200);
        let response = gateway.send_request("POST /", &[&key, shared, additional]);
        assert_eq!(response.get_refusal(), CREDENTIALS_CHANGED, "{shared} and {additional}");
    }
    assert_eq!(upstream.count_requests(), cases.len());
}

#[test]
fn a_duplicate_with_an_added_or_removed_credential_is_neither_executed_nor_replayed() {
    let upstream = start_counting_upstream();
    let gateway = Gateway::start(&format_config(&upstream, ""));
    let authorizations = ["Bearer e30.eyJzdWIiOiJhIn0.x", "Basic YTpi", "Bearer opaque"]
        .map(|value| format!("Authorization: {value}"));
    let credential_sets: Vec<[&str; 2]> = (authorizations.iter().map(String::as_str))
        .chain(["Accept: */*"])
        .flat_map(|first| ["X-Api-Key: a", "Accept-Language: en"].map(|second| [first, second]))
        .collect();
    let mut write_count = 0;
    for key in [RANDOM_KEY, "Idempotency-Key: 1"] {
        for first in &credential_sets {
            write_count += 1;
            let key = format!("{key}{write_count}");
            let send_post = |[authorization, api_key]: [&str; 2]| {
                gateway.send_request("POST /", &[&key, authorization, api_key])
            };
            assert_eq!(send_post(*first).get_status(), 200);
            for second in credential_sets.iter().filter(|&second| second != first) {
                let refusal = send_post(*second);
                assert_eq!(refusal.get_refusal(), CREDENTIALS_CHANGED, "{first:?}, {second:?}");
            }
            assert_eq!(send_post(*first).get_body_text(), write_count.to_string());
        }
    }
    assert_eq!(upstream.count_requests(), write_count);
}

#[test]
fn a_changed_analytics_cookie_still_gets_the_stored_response() {
    let upstream = start_counting_upstream();
    let gateway = Gateway::start(&format_config(&upstream, ""));
    let send_post =
        |cookies| gateway.send_request("POST /", &[RANDOM_KEY, &format!("Cookie: {cookies}")]);
    assert_eq!(send_post("_ga_X=1; session=a").get_body_text(), "1");
    assert_eq!(send_post("_ga_X=2; session=a; AWSALB=3; seawall-wrote=4").get_body_text(), "1");
    assert_eq!(send_post("_ga_X=1; session=b").get_refusal(), CREDENTIALS_CHANGED);
    assert_eq!(send_post("session=a; _ga_X=1, user=b").get_refusal(), CREDENTIALS_CHANGED);
    assert_eq!(upstream.count_requests(), 1);
}

#[test]
fn the_order_of_cookies_matters_only_among_those_with_one_name() {
    let upstream = start_counting_upstream();
    let gateway = Gateway::start(&format_config(&upstream, ""));
    let send_post =
        |cookies| gateway.send_request("POST /", &[RANDOM_KEY, &format!("Cookie: {cookies}")]);
    assert_eq!(send_post("id=a; id=b; cart=1").get_body_text(), "1");
    assert_eq!(send_post("cart=1; id=a; id=b").get_body_text(), "1");
    assert_eq!(send_post("id=b; id=a; cart=1").get_refusal(), CREDENTIALS_CHANGED);
}

#[test]
fn duplicate_with_a_renewed_token_is_neither_executed_nor_replayed() {
    // The payloads are {"sub":"a"} and {"sub":"b"}.
    let tokens = ["e30.eyJzdWIiOiJhIn0.old", "e30.eyJzdWIiOiJhIn0.new", "e30.eyJzdWIiOiJiIn0.old"];
    let redis = Deployment::start_standalone();
    for (index, key) in [RANDOM_KEY, "Idempotency-Key: 1"].into_iter().enumerate() {
        let upstream = start_counting_upstream();
        let config = format_config(&upstream, "");
        let [gateway] =
            if index == 0 { [Gateway::start(&config)] } else { start_fleet(&redis, &config) };
        let send_post = |token: &str, body: &[u8]| {
            let headers = [key, &format!("Authorization: Bearer {token}")];
            gateway.connect().send_request_with_body("POST /", &headers, body)
        };
        assert_eq!(send_post("old", b"pay").get_body_text(), "1");
        assert_eq!(send_post("new", b"pay").get_refusal(), CREDENTIALS_CHANGED);
        assert_eq!(send_post("old", b"pay").get_body_text(), "1");
        assert_eq!(send_post("new", b"another request").get_body_text(), "2");

        assert_eq!(send_post(tokens[0], b"order").get_body_text(), "3");
        assert_eq!(send_post(tokens[1], b"order").get_refusal(), CREDENTIALS_CHANGED);
        assert_eq!(send_post(tokens[1], b"changed").get_refusal(), (422, "key_reused"));
        assert_eq!(send_post(tokens[2], b"order").get_body_text(), "4");
    }
}

#[test]
fn a_configured_caller_gets_the_stored_response_under_a_renewed_token() {
    let upstream = start_counting_upstream();
    let gateway = ConfigBuilder::new(&upstream)
        .global("caller = 'header:x-user'")
        .route("dedupe = {}")
        .start();
    let send_post =
        |user, token| gateway.send_request("POST /", &[RANDOM_KEY, user, token]).get_body_text();
    assert_eq!(send_post("X-User: a", "Authorization: Bearer old"), "1");
    assert_eq!(send_post("X-User: a", "Authorization: Bearer new"), "1");
    assert_eq!(send_post("X-User: b", "Authorization: Bearer other"), "2");
    assert_eq!(gateway.send_request("POST /", &[RANDOM_KEY]).get_refusal(), CREDENTIALS_CHANGED);
}

#[test]
fn a_response_that_means_not_processed_releases_the_key() {
    let upstream = start_counting_upstream();
    let gateway = ConfigBuilder::new(&upstream)
        .upstream("breaker.enabled = false")
        .route("dedupe = {}")
        .start();
    let cases: [(&[&str], bool); 6] = [
        (&["Referer: 429"], true),
        (&["Referer: 401"], true),
        (&["Referer: 503", "Baggage: Retry-After: 1"], true),
        (&["Referer: 503"], false),
        (&["Referer: 500"], false),
        (&["Referer: 402"], false),
    ];
    for (index, (headers, is_released)) in cases.into_iter().enumerate() {
        let key = format!("Idempotency-Key: {index}");
        let first = gateway.send_request("POST /", &[&[&*key], headers].concat());
        let duplicate = gateway.send_request("POST /", &[&key]);
        assert_eq!(
            duplicate.get_status(),
            if is_released { 200 } else { first.get_status() },
            "{headers:?}"
        );
    }
}

#[test]
fn a_keyed_put_does_not_reuse_a_connection_that_may_be_closing() {
    // The upstream discards the second request on each connection, as if it had just closed it.
    let upstream = MockUpstream::with_handler(|connection, _, request_index| {
        request_index == 0 && connection.send_bytes(build_response(200, &[], ""))
    });
    let gateway = ConfigBuilder::new(&upstream).global("workers = 1").route("dedupe = {}").start();
    gateway.get("/");
    // The idle time after which a write does not reuse a connection.
    std::thread::sleep(Duration::from_secs(1));
    assert_eq!(gateway.send_request("PUT /", &[RANDOM_KEY]).get_status(), 200);
    assert_eq!((upstream.count_requests(), upstream.count_connections()), (2, 2));
}

fn post_as_caller(gateway: &Gateway, caller: &str, key: usize) -> HttpMessage {
    gateway.send_request(
        "POST /",
        &[&format!("X-Api-Key: {caller}"), &format!("Idempotency-Key: {key}")],
    )
}

#[test]
fn one_caller_cannot_exhaust_the_embedded_store() {
    let upstream = MockUpstream::new(|_| build_response(200, &[], vec![0; 100_000]));
    let gateway = ConfigBuilder::new(&upstream)
        .global("dedupe.max_size = '2MB'")
        .route("dedupe = {}")
        .start();
    let send_post = |caller, key| post_as_caller(&gateway, caller, key);
    assert!((0..30).all(|key| send_post("heavy", key).get_status() == 200));
    assert_eq!(send_post("heavy", 0).get_status(), 200);
    assert_eq!(send_post("heavy", 29).get_refusal(), (410, "answer_not_kept"));

    assert_eq!(send_post("other", 0).get_status(), 200);
    assert_eq!(send_post("other", 0).get_header("idempotent-replayed"), Some("true"));
    assert_eq!(upstream.count_requests(), 31);
    assert_eq!(gateway.get_metric("dedupe_max_bytes", ""), 2e6);
    assert!((1.2e6..1.6e6).contains(&gateway.get_metric("dedupe_bytes", "")));
    assert_eq!(gateway.get_metric("dedupe_responses_dropped_total", ""), 17.0);
}

#[test]
fn one_caller_cannot_exhaust_redis() {
    let upstream = MockUpstream::new(|_| build_response(200, &[], vec![0; 500_000]));
    let redis = Deployment::start_standalone();
    redis.servers[0].run_command("CONFIG SET maxmemory 16mb");
    let [gateway] = start_fleet(&redis, &format_config(&upstream, ""));
    let send_post = |caller, key| post_as_caller(&gateway, caller, key);
    assert!((0..60).all(|key| send_post("heavy", key).get_status() == 200));
    assert_eq!(send_post("other", 0).get_status(), 200);
    assert_eq!(send_post("other", 0).get_header("idempotent-replayed"), Some("true"));
}

/// Sends a keyed write, and returns its connection once the upstream is holding it.
fn start_held_write(gateway: &Gateway, upstream: &MockUpstream) -> RawConnection {
    let mut client = gateway.connect();
    client.send_request_head("POST /hold", &["Idempotency-Key: k"]);
    wait_until("the upstream receives the request", || upstream.count_requests() == 1);
    client
}

#[test]
fn write_completes_after_its_client_disconnects_and_other_gateways_replay_it() {
    let (upstream, latch) = MockUpstream::start_with_latch();
    let redis = Deployment::start_standalone();
    let [gateway, other_gateway] = start_fleet(&redis, &format_config(&upstream, ""));
    drop(start_held_write(&gateway, &upstream));
    gateway.wait_for_metric("requests_total", "abandoned", 1.0);
    assert_eq!(post_with_key(&other_gateway, "/hold", "").get_refusal(), (409, "key_in_use"));
    latch.open();
    wait_until("the response is stored", || {
        post_with_key(&other_gateway, "/hold", "").get_body_text() == "done"
    });
    assert_eq!(upstream.count_requests(), 1);
}

#[test]
fn an_identical_request_of_another_user_runs_after_the_first_has_ended() {
    let (upstream, latch) = MockUpstream::start_with_latch();
    let gateway = Gateway::start(&format_config(&upstream, ""));
    let mut first_client = gateway.connect();
    first_client.send_request_head("POST /hold", &[RANDOM_KEY, "X-Api-Key: a"]);
    wait_until("the upstream receives the request", || upstream.count_requests() == 1);
    let send_post = || gateway.send_request("POST /hold", &[RANDOM_KEY, "X-Api-Key: b"]);
    assert_eq!(send_post().get_refusal(), (409, "key_in_use"));
    latch.open();
    wait_until("the second request runs", || send_post().get_status() == 200);
    assert_eq!(upstream.count_requests(), 2);
}

#[test]
fn request_with_an_unknown_outcome_is_never_retried_even_for_put() {
    let upstream = MockUpstream::with_handler(|_, _, _| false);
    let gateway = Gateway::start(&format_config(&upstream, ""));
    let send_put = || gateway.send_request("PUT /", &["Idempotency-Key: k"]);
    assert_eq!(
        (send_put().get_refusal(), send_put().get_refusal()),
        ((502, "broken"), (502, "outcome_unknown"))
    );
    assert_eq!(upstream.count_requests(), 1);
}

#[test]
fn claim_of_a_killed_gateway_expires_as_outcome_unknown() {
    let (upstream, latch) = MockUpstream::start_with_latch();
    let redis = Deployment::start_standalone();
    let [gateway, other_gateway] = start_fleet(&redis, &format_config(&upstream, ""));
    let _client = start_held_write(&gateway, &upstream);
    gateway.crash();
    wait_until("the claim's lease expires", || {
        post_with_key(&other_gateway, "/hold", "").get_refusal() == (502, "outcome_unknown")
    });
    assert_eq!(upstream.count_requests(), 1);
    latch.open();
}

#[test]
fn unsent_write_releases_its_key() {
    let address = allocate_address();
    let gateway = Gateway::start(&format_config(&address, ""));
    assert_eq!(post_with_key(&gateway, "/", "pay").get_refusal(), (502, "unreachable"));
    let _upstream = MockUpstream::with_name_at(address, "paid");
    assert_eq!(post_with_key(&gateway, "/", "pay").get_body_text(), "paid");
}

#[test]
fn only_keyed_writes_are_rejected_while_the_store_is_unreachable() {
    let upstream = MockUpstream::start_echo();
    let mut redis = Deployment::start_standalone();
    let [gateway] = start_fleet(&redis, &format_config(&upstream, ""));
    redis.servers[0].kill();
    assert_eq!(
        (post_with_key(&gateway, "/", "pay").get_refusal(), upstream.count_requests()),
        ((503, "store_unavailable"), 0)
    );
    assert_eq!(gateway.send_request("POST /", &[]).get_status(), 200);
}

#[test]
fn keyed_writes_resume_when_disk_space_is_available_again() {
    let upstream = MockUpstream::new(|_| build_response(200, &[], vec![0; 500_000]));
    let fixture = GatewayFixture::new();
    fixture.write_config(&format_config(&upstream, ""));
    let script = "trap '' XFSZ; ulimit -S -f 8000; exec $0 run -c seawall.toml";
    let gateway = fixture.start_with_command(Command::new("sh").args([
        "-c",
        script,
        env!("CARGO_BIN_EXE_seawall"),
    ]));
    let mut keys = 0..;
    let mut send_write = || {
        gateway
            .send_request("POST /", &[&format!("Idempotency-Key: {}", keys.next().unwrap())])
            .get_status()
    };
    wait_until("the disk is full", || {
        send_write() == 503 || gateway.read_log().contains("store failed")
    });

    let pid = Pid::from_raw(gateway.pid as i32);
    prlimit(pid, Resource::Fsize, getrlimit(Resource::Fsize)).unwrap();
    wait_until("keyed writes succeed again", || send_write() == 200);
}

#[test]
fn key_and_body_size_limits_are_enforced() {
    let upstream = MockUpstream::new(|_| build_response(200, &[], vec![0; 100_000]));
    let gateway = Gateway::start(&format_config(&upstream, "required = true, max_body = '1KiB'"));
    let long_key_header = format!("Idempotency-Key: {}", "k".repeat(256));
    for headers in [&[][..], &[&*long_key_header], &["Idempotency-Key: a", "Idempotency-Key: b"]] {
        assert_eq!(
            gateway.send_request("POST /", headers).get_refusal(),
            (400, "bad_idempotency_key")
        );
    }
    assert_eq!(
        post_with_key(&gateway, "/", &"a".repeat(1025)).get_refusal(),
        (413, "body_too_large")
    );
    assert_eq!(post_with_key(&gateway, "/", "").body.len(), 100_000);
    assert_eq!(
        (post_with_key(&gateway, "/", "").get_refusal(), upstream.count_requests()),
        ((410, "answer_not_kept"), 1)
    );
}

#[test]
fn a_random_key_does_not_replay_a_response_to_another_user() {
    let upstream = start_counting_upstream();
    let gateway = Gateway::start(&format_config(&upstream, ""));
    for (index, prefix) in
        ["Cookie: session=", "Cookie: mp_session=", "X-Customer: "].iter().enumerate()
    {
        let post = |user: &str| {
            let headers = [RANDOM_KEY, &format!("X-Api-Key: {index}"), &format!("{prefix}{user}")];
            gateway.send_request("POST /", &headers)
        };
        assert_eq!(post("alice").get_status(), 200, "another API key is another user");
        assert_eq!(post("bob").get_refusal(), CREDENTIALS_CHANGED);
    }
}

#[test]
fn a_duplicate_from_another_address_is_recognized_by_its_credentials() {
    let upstream = start_counting_upstream();
    let config = ConfigBuilder::new(&upstream).global("trusted_proxies = '127.0.0.1'");
    let gateway = config.route("dedupe = {}").start();
    let post = |host_number: u8, credential: &str| {
        let address = format!("X-Forwarded-For: 198.51.100.{host_number}");
        gateway.send_request("POST /", &["Idempotency-Key: 1", &address, credential]).get_status()
    };
    assert_eq!(post(1, "Authorization: Bearer e30.eyJzdWIiOiJhIn0.old"), 200);
    assert_eq!(post(2, "Authorization: Bearer e30.eyJzdWIiOiJhIn0.new"), 422);
    assert_eq!([post(3, "Cookie: session=a"), post(4, "Cookie: session=a")], [200, 422]);
    assert_eq!(post(5, "Cookie: session=b"), 200);
    assert_eq!([post(6, "X-Auth-Token: a"), post(7, "X-Auth-Token: a")], [200, 422]);
    assert_eq!(post(8, "Authorization: Basic YTpi"), 200);
    assert_eq!(post(9, "Authorization: basic  YTpi"), 422);
    assert_eq!(upstream.count_requests(), 5);
}

#[test]
fn responses_are_stored_in_a_full_redis_that_evicts() {
    let upstream = start_counting_upstream();
    let redis = Deployment::start_standalone();
    let server = &redis.servers[0];
    server.run_command("CONFIG SET maxmemory-policy allkeys-lru");
    server.run_command("CONFIG SET maxmemory 16mb");
    for index in 0..200 {
        server.run_command(&format!("SETRANGE other-{index} 100000 x"));
    }
    let [gateway] = start_fleet(&redis, &format_config(&upstream, ""));
    assert_eq!([(); 2].map(|()| post_with_key(&gateway, "/", "").get_body_text()), ["1", "1"]);
}
