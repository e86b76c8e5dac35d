//! HTTP caching rules, on a fake clock.

use std::time::Duration;

use fastrand::Rng;
use http::{HeaderMap, HeaderName, StatusCode};
use seawall_policy::Time;
use seawall_policy::cache::{
    self, ConditionalResult, Credentials, Freshness, FreshnessOptions, FreshnessState, HitRate,
    ResponseMetadata, SharingScope,
};

/// The time `seconds` after Thu, 01 Jan 2026 00:00:00 GMT.
fn at_second(seconds: u64) -> Time {
    Time::default() + Duration::from_secs(1_767_225_600 + seconds)
}

/// Parses `name: value` pairs that are separated by `|`.
fn parse_headers(text: &str) -> HeaderMap {
    let lines = text.split('|').filter_map(|line| line.split_once(": "));
    lines
        .map(|(name, value)| (name.parse::<HeaderName>().unwrap(), value.parse().unwrap()))
        .collect()
}

const TTL_OPTIONS: FreshnessOptions = FreshnessOptions {
    ttl: Some(Duration::from_secs(100)),
    negative_ttl: Duration::from_secs(30),
    jitter: 0.0,
    keep_last_good: false,
};

fn evaluate_freshness(
    status: u16,
    response: &str,
    credentials: Credentials,
    options: &FreshnessOptions,
    seed: u64,
) -> Option<Freshness> {
    let metadata = ResponseMetadata {
        request_headers: &HeaderMap::new(),
        credentials,
        sent_at: at_second(0),
        received_at: at_second(0),
        received_at_wall: at_second(0),
        status: StatusCode::from_u16(status).unwrap(),
        headers: &parse_headers(response),
    };
    Freshness::from_response(&metadata, options, &mut Rng::with_seed(seed))
}

fn get_freshness(response: &str) -> Freshness {
    evaluate_freshness(200, response, Credentials::None, &TTL_OPTIONS, 0).unwrap()
}

#[test]
fn origin_directives_override_the_configured_ttl() {
    for (status, response, expected_seconds) in [
        (200, "", Some(100)),
        (404, "", Some(30)),
        (500, "", None),
        (302, "", None),
        (206, "Cache-Control: max-age=60", None),
        (429, "Cache-Control: max-age=60", None),
        (503, "Cache-Control: max-age=60", Some(60)),
        (200, "Cache-Control: Max-Age=\"60\"|Age: 15, 0", Some(45)),
        (200, "Cache-Control: max-age=60, s-maxage=7", Some(7)),
        (200, "Cache-Control: a=\"max-age=9, \\\", no-store\", max-age=5", Some(5)),
        (200, "Cache-Control: max-age=60|Cache-Control: max-age=5", Some(5)),
        (200, "Cache-Control: max-age=99999999999999999999999", Some(1 << 31)),
        (200, "Cache-Control: max-age=-1", None),
        (200, "Cache-Control: no-cache|ETag: \"a\"", Some(0)),
        (200, "Cache-Control: no-store", None),
        (200, "Cache-Control: private=\"x\", max-age=60", None),
        (200, "Cache-Control: no-store, must-understand, max-age=60", Some(60)),
        (599, "Cache-Control: no-store, must-understand, max-age=60", None),
        (200, "Expires: THU, 01 JAN 2026 00:00:20 gmt", Some(20)),
        (200, "Expires: 0", None),
        (200, "Cache-Control: max-age=60|Date: Wed, 31 Dec 2025 23:59:39 GMT", Some(40)),
        (200, "Cache-Control: no-store|CDN-Cache-Control: max-age=9", Some(9)),
        (200, "Cache-Control: no-store|CDN-Cache-Control: max-age=9, &", None),
        (200, "Set-Cookie: a=1", None),
        (200, "Set-Cookie: a=1|Cache-Control: public", None),
        (200, "Set-Cookie: a=1|Cache-Control: max-age=60", None),
    ] {
        let lifetime = evaluate_freshness(status, response, Credentials::None, &TTL_OPTIONS, 0)
            .map(|freshness| (freshness.get_expiry() - at_second(0)).as_secs());
        assert_eq!(lifetime, expected_seconds, "{status} {response}");
    }
}

#[test]
fn without_a_ttl_only_last_modified_gives_a_short_heuristic_lifetime() {
    let options = FreshnessOptions { jitter: 0.0, ..FreshnessOptions::default() };
    let get_lifetime = |response| {
        evaluate_freshness(200, response, Credentials::None, &options, 0)
            .map(|freshness| freshness.lifetime.as_secs())
    };
    assert_eq!(get_lifetime(""), None);
    assert_eq!(get_lifetime("Last-Modified: Wed, 31 Dec 2025 23:58:20 GMT"), Some(10));
    assert_eq!(get_lifetime("Last-Modified: Wed, 01 Jan 2025 00:00:00 GMT"), Some(60));
}

#[test]
fn only_the_origin_can_allow_sharing_across_credentials() {
    use Credentials::{Authorization, Caller, Cookie, None as Anonymous};
    let public_scope = Some(SharingScope::UpTo(Authorization));
    for (response, expected_scopes) in [
        ("", [Some(SharingScope::UpTo(Anonymous)), None, None, None]),
        ("Cache-Control: public", [Some(SharingScope::UpTo(Anonymous)), None, None, None]),
        (
            "Cache-Control: max-age=9",
            [
                Some(SharingScope::UpTo(Cookie)),
                Some(SharingScope::SameCredentials),
                Some(SharingScope::SameCredentials),
                None,
            ],
        ),
        ("Cache-Control: public, max-age=9", [public_scope; 4]),
        ("Cache-Control: s-maxage=9", [public_scope; 4]),
    ] {
        let get_scope = |credentials| {
            evaluate_freshness(200, response, credentials, &TTL_OPTIONS, 0)
                .map(|freshness| freshness.scope)
        };
        assert_eq!(
            [Anonymous, Cookie, Caller, Authorization].map(get_scope),
            expected_scopes,
            "{response}"
        );
    }
}

#[test]
fn implicit_lifetimes_are_jittered_uniformly_within_20_percent_below_the_ttl() {
    let options = FreshnessOptions { ttl: TTL_OPTIONS.ttl, ..FreshnessOptions::default() };
    let mut histogram = [0; 10];
    for seed in 0..1000 {
        let lifetime =
            evaluate_freshness(200, "", Credentials::None, &options, seed).unwrap().lifetime;
        histogram[((lifetime.as_secs_f64() - 80.0) / 2.0).floor() as isize as usize] += 1;
    }
    assert!(histogram.iter().all(|count| (60..140).contains(count)), "{histogram:?}");
}

#[test]
fn stale_response_is_served_only_as_the_origin_allows() {
    let cache_control = "Cache-Control: max-age=10, stale-while-revalidate=20, stale-if-error=100";
    let lenient = get_freshness(cache_control);
    let states = [8, 9, 29, 30].map(|second| lenient.get_state(at_second(second)));
    assert_eq!(
        states,
        [
            FreshnessState::Fresh,
            FreshnessState::NearExpiry,
            FreshnessState::StaleWhileRevalidate,
            FreshnessState::Stale
        ]
    );
    assert_eq!(
        [109, 110].map(|second| lenient.may_serve_on_error(at_second(second))),
        [true, false]
    );

    let strict = get_freshness(&format!("{cache_control}, must-revalidate"));
    assert_eq!(strict.get_state(at_second(10)), FreshnessState::Stale);
    assert!(!strict.may_serve_on_error(at_second(10)));
    let hour = Duration::from_secs(3600);
    assert_eq!(
        [lenient, strict].map(|freshness| freshness.allows_stale(at_second(3000), hour)),
        [true, false]
    );
}

#[test]
fn variant_keys_are_equal_only_for_equivalent_headers() {
    let names =
        cache::parse_vary(&parse_headers("Vary: b, Accept-Language|Vary: A, cookie")).unwrap();
    let get_variant_key = |request| {
        let mut bytes = Vec::new();
        cache::write_variant_key(&names, &parse_headers(request), &mut bytes);
        bytes
    };
    assert_eq!(
        get_variant_key("a: 1,2|Accept-Language: en, DE|c: 1"),
        get_variant_key("a: 1|a: 2|Accept-Language: EN,de")
    );
    let distinct = [
        "",
        "a: ",
        "a: 1",
        "a: 1,",
        "a: ,1",
        "b: 1",
        "a: 1|b: 2",
        "a: 1, 2",
        "a: 2, 1",
        "cookie: a,b",
        "cookie: a, b",
    ];
    assert_eq!(
        distinct.map(get_variant_key).iter().collect::<std::collections::HashSet<_>>().len(),
        distinct.len()
    );
    assert_eq!(cache::parse_vary(&parse_headers("Vary: a, *")), None);
}

#[test]
fn preconditions_and_ranges_are_evaluated_against_the_stored_response() {
    let stored = parse_headers(
        "ETag: \"v,1\"|Last-Modified: Wed, 31 Dec 2025 00:00:00 GMT|Date: Thu, 01 Jan 2026 00:00:00 GMT",
    );
    for (request, expected) in [
        ("If-None-Match: \"a\", W/\"v,1\"|Range: bytes=0-1", ConditionalResult::NotModified),
        (
            "If-None-Match: \"a\"|If-Modified-Since: Thu, 01 Jan 2026 00:00:00 GMT",
            ConditionalResult::Full,
        ),
        ("If-Modified-Since: Wed, 31 Dec 2025 00:00:00 GMT", ConditionalResult::NotModified),
        ("If-Modified-Since: Tue, 30 Dec 2025 00:00:00 GMT", ConditionalResult::Full),
        ("Range: bytes=0-99", ConditionalResult::Partial(0..100)),
        ("Range: bytes=900-", ConditionalResult::Partial(900..1000)),
        ("Range: bytes=-2000", ConditionalResult::Partial(0..1000)),
        ("Range: bytes=999-99999999999999999999999", ConditionalResult::Partial(999..1000)),
        ("Range: bytes=1000-", ConditionalResult::Unsatisfiable),
        ("Range: bytes=-0", ConditionalResult::Unsatisfiable),
        ("Range: bytes=5-1", ConditionalResult::Full),
        ("Range: bytes=0-1,5-6", ConditionalResult::Full),
        ("Range: bytes=0-1|If-Range: \"v,1\"", ConditionalResult::Partial(0..2)),
        ("Range: bytes=0-1|If-Range: W/\"v,1\"", ConditionalResult::Full),
        (
            "Range: bytes=0-1|If-Range: Wed, 31 Dec 2025 00:00:00 GMT",
            ConditionalResult::Partial(0..2),
        ),
    ] {
        assert_eq!(
            cache::evaluate_preconditions(&parse_headers(request), StatusCode::OK, &stored, 1000),
            expected,
            "{request}"
        );
    }
}

#[test]
fn not_modified_updates_all_headers_except_those_describing_the_body() {
    let updated = cache::merge_not_modified_headers(
        &parse_headers("a: 1|a: 2|b: 1|Age: 9|Content-Length: 5"),
        &parse_headers("a: 3|Content-Length: 0"),
    );
    assert_eq!(updated, parse_headers("a: 3|b: 1|Content-Length: 5"));
}

#[test]
fn hit_rate_rises_immediately_and_resets_after_an_idle_second() {
    let hit_rate = HitRate::default();
    assert_eq!((0..50).filter(|_| hit_rate.record_hit(at_second(0))).count(), 1);
    hit_rate.record_hit(at_second(1));
    assert_eq!([1, 2, 3].map(|second| hit_rate.get_hits_per_second(at_second(second))), [50, 1, 0]);
}

#[test]
fn dates_are_compared_with_the_wall_clock_and_ages_with_the_monotonic_one() {
    let date = httpdate::fmt_http_date(std::time::UNIX_EPOCH + (at_second(0) - Time::default()));
    // The wall clock has stepped back by a day since the process started.
    let received_at = at_second(0) + Duration::from_hours(24);
    let metadata = ResponseMetadata {
        request_headers: &HeaderMap::new(),
        credentials: Credentials::None,
        sent_at: received_at,
        received_at,
        received_at_wall: at_second(0),
        status: StatusCode::OK,
        headers: &parse_headers(&format!("date: {date}|cache-control: max-age=60")),
    };
    let freshness =
        Freshness::from_response(&metadata, &TTL_OPTIONS, &mut Rng::with_seed(0)).unwrap();
    assert_eq!(freshness.get_expiry(), received_at + Duration::from_secs(60));
}
