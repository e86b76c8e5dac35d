//! The learning of request classes.

use std::collections::HashSet;

use fastrand::Rng;
use http::Method;
use seawall_policy::request_class::{
    MAX_CLASSES, RequestClass, RequestTarget, TemplateLearner, TemplateTable,
};

use crate::{at_millis, get_seeds};

/// A learner that observes every request, at 200 requests per second.
struct Fixture {
    learner: TemplateLearner,
    table: TemplateTable,
    time_ms: u64,
}

impl Fixture {
    fn new() -> Self {
        let learner = TemplateLearner::new("app");
        Self { table: learner.build_table(), learner, time_ms: 0 }
    }

    fn send_target(&mut self, target: RequestTarget<'_>, caller_hash: u64) -> RequestClass {
        self.time_ms += 5;
        if self.learner.observe(at_millis(self.time_ms), target, caller_hash) {
            self.table = self.learner.build_table();
        }
        self.table.classify(target)
    }

    /// Sends a GET request from a new caller.
    fn send_get(&mut self, path: &str) -> RequestClass {
        self.send_target(build_target(path), self.time_ms)
    }

    fn format_path(&self, path: &str) -> String {
        self.learner.format_class(self.table.classify(build_target(path))).unwrap()
    }
}

fn build_target(path: &str) -> RequestTarget<'_> {
    RequestTarget { method: &Method::GET, path, is_grpc: false }
}

fn generate_word(rng: &mut Rng) -> String {
    (0..10).map(|_| rng.lowercase()).collect()
}

fn generate_slug_path(index: u64) -> String {
    format!("/{}", generate_word(&mut Rng::with_seed(index)))
}

#[test]
fn literals_and_methods_are_distinct_from_the_first_request() {
    let mut fixture = Fixture::new();
    let paths = ["/", "/api", "/api/v1/broken", "/api/v1/items", "/api/v2/items", "/2fa"];
    let mut classes: HashSet<_> = paths.map(|path| fixture.send_get(path)).into();
    for name in ["POST", "PURGE", "PROPFIND"] {
        let method = name.parse().unwrap();
        classes.insert(
            fixture.send_target(RequestTarget { method: &method, ..build_target("/api") }, 0),
        );
    }
    assert_eq!(classes.len(), paths.len() + 2, "the unusual methods share a class");
}

#[test]
fn identifiers_are_wildcards_from_the_first_request() {
    let mut fixture = Fixture::new();
    let class = fixture.send_get("/users/123");
    let long_segment = "x".repeat(65);
    for id in [
        "456",
        "6f1c2b9e-8d4a-4c7e-9b1a-2f3e4d5c6b7a",
        "a3f9c2e",
        "2027-01-08",
        "cus_9s6XK41z8",
        &long_segment,
    ] {
        assert_eq!(fixture.send_get(&format!("/users/{id}")), class, "{id}");
    }
    assert_eq!(fixture.format_path("/users/7"), "GET /users/*");
    assert_ne!(fixture.send_get("/users/1/export"), fixture.send_get("/users/2/profile"));
}

#[test]
fn each_grpc_method_is_a_class() {
    let mut fixture = Fixture::new();
    let paths: Vec<_> = (0..40).map(|index| format!("/shop.v1.Cart/Get{index:05}")).collect();
    let classes = paths
        .iter()
        .map(|path| fixture.send_target(RequestTarget { is_grpc: true, ..build_target(path) }, 0));
    assert_eq!(classes.collect::<HashSet<_>>().len(), paths.len());
}

#[test]
fn slugs_merge_and_a_later_literal_at_two_percent_gets_a_class() {
    for seed in get_seeds() {
        let (mut fixture, mut rng) = (Fixture::new(), Rng::with_seed(seed));
        let classes: Vec<_> =
            (0..3000).map(|_| fixture.send_get(&generate_slug_path(rng.u64(..400)))).collect();
        let wildcard_class = fixture.send_get("/123");
        let stray_count = classes[20..].iter().filter(|&&class| class != wildcard_class).count();
        assert!(stray_count < 15, "seed {seed}: {stray_count}");

        let mut poll_classes = Vec::new();
        for _ in 0..100 {
            for _ in 0..49 {
                fixture.send_get(&generate_slug_path(rng.u64(..400)));
            }
            poll_classes.push(fixture.send_get("/poll"));
        }
        assert!(!poll_classes[20..].contains(&wildcard_class), "seed {seed}");
        assert_eq!(fixture.format_path("/poll"), "GET /poll");
    }
}

#[test]
fn slug_that_was_briefly_frequent_is_merged_again() {
    let (mut fixture, mut rng) = (Fixture::new(), Rng::with_seed(1));
    let mut send_slugs = |fixture: &mut Fixture| {
        for _ in 0..2000 {
            fixture.send_get(&generate_slug_path(rng.u64(..400)));
        }
    };
    send_slugs(&mut fixture);
    for _ in 0..15 {
        fixture.send_get("/news");
    }
    assert_eq!(fixture.format_path("/news"), "GET /news");
    send_slugs(&mut fixture);
    assert_eq!(fixture.format_path("/news"), "GET /*");
}

#[test]
fn scanner_neither_merges_endpoints_nor_blocks_new_ones() {
    for word_count in [400, u64::MAX] {
        let (mut fixture, mut rng) = (Fixture::new(), Rng::with_seed(1));
        let paths = ["/items", "/api/v1/orders", "/api/v1/orders/7"];
        let classes = paths.map(|path| (0..40).map(|_| fixture.send_get(path)).last().unwrap());
        for index in 0..50_000 {
            let prefix = ["", "/api", "/api/v1"][index % 3];
            let suffix: String =
                (0..rng.u8(1..4)).map(|_| generate_slug_path(rng.u64(..word_count))).collect();
            fixture.send_get(&format!("{prefix}{suffix}"));
            if index % 50 == 0 {
                fixture.send_get("/export");
            }
        }
        assert_eq!(paths.map(|path| fixture.send_get(path)), classes);
        assert_eq!(fixture.format_path("/export"), "GET /export");
    }
}

#[test]
fn repeated_random_paths_create_classes_at_a_bounded_rate() {
    let (mut fixture, mut rng) = (Fixture::new(), Rng::with_seed(1));
    let endpoint_class = (0..100).map(|_| fixture.send_get("/items")).last().unwrap();
    let mut classes = HashSet::new();
    for _ in 0..6000 {
        let path = format!("/{}/{}", generate_word(&mut rng), generate_word(&mut rng));
        let is_grpc = rng.bool();
        for _ in 0..20 {
            classes
                .insert(fixture.send_target(RequestTarget { is_grpc, ..build_target(&path) }, 0));
        }
    }
    assert!(classes.len() as u64 <= 98 + fixture.time_ms / 5000, "{}", classes.len());
    let current_classes = classes.iter().filter_map(|&class| fixture.learner.format_class(class));
    assert!(current_classes.count() <= MAX_CLASSES + 1);
    assert_eq!(fixture.table.classify(build_target("/items")), endpoint_class);
}

#[test]
fn depth_is_bounded() {
    let mut fixture = Fixture::new();
    assert_eq!(fixture.send_get(&"/a".repeat(10)), fixture.send_get(&"/a".repeat(5000)));
}

#[test]
fn idle_class_is_evicted() {
    let mut fixture = Fixture::new();
    let class = fixture.send_get("/old");
    fixture.time_ms += 16 * 60_000;
    fixture.send_get("/new");
    assert_eq!(fixture.learner.format_class(class), None);
}

#[test]
fn segment_is_displayed_only_after_four_callers_use_it() {
    let mut fixture = Fixture::new();
    for index in 0..100 {
        fixture.send_target(build_target("/reset/secret"), index % 3);
    }
    assert_eq!(fixture.format_path("/reset/secret"), "GET /{hidden}/{hidden}");
    fixture.send_target(build_target("/reset/other"), 3);
    assert_eq!(fixture.format_path("/reset/secret"), "GET /reset/{hidden}");
    assert!(!format!("{:?}", fixture.learner.capture_snapshot()).contains("secret"));
}

#[test]
fn class_id_depends_only_on_the_route_and_the_template() {
    let (mut first, mut second) = (Fixture::new(), Fixture::new());
    second.send_get("/other");
    let class = first.send_get("/users/1");
    assert_eq!(second.send_get("/users/2"), class);
    first.learner = TemplateLearner::new("admin");
    assert_ne!(first.send_get("/users/1"), class);
}
