//! The shared request classifier.

use http::Method;
use seawall_policy::request_class::{RequestClass, RequestTarget};
use seawall_store::request_class::RequestClassifier;

use crate::now;

fn classify_path(classifier: &RequestClassifier, path: &str, caller_hash: u64) -> RequestClass {
    classifier.classify(
        now(),
        RequestTarget { method: &Method::GET, path, is_grpc: false },
        caller_hash,
    )
}

#[test]
fn serialized_snapshot_restores_literals_wildcards_and_display_text() {
    let original = RequestClassifier::new("app");
    let poll_class = (0..5).map(|caller| classify_path(&original, "/poll", caller)).last().unwrap();
    let slug_class =
        ('a'..='z').map(|slug| classify_path(&original, &format!("/{slug}"), 0)).last().unwrap();
    let json = serde_json::to_string(&original.capture_snapshot()).unwrap();

    let restored = RequestClassifier::new("app");
    restored.restore_snapshot(now(), serde_json::from_str(&json).unwrap());
    assert_eq!(restored.format_class(poll_class), "GET /poll");
    assert_eq!(classify_path(&restored, "/poll", 0), poll_class);
    assert_eq!(classify_path(&restored, "/new-slug", 0), slug_class);
}

#[test]
fn snapshot_with_a_cycle_is_harmless() {
    let json = r#"{"nodes": [{"key": 1, "parent_key": 1, "label": "Wildcard", "is_class": true,
        "is_high_cardinality": false, "hit_count": 18446744073709551615}]}"#;
    let classifier = RequestClassifier::new("app");
    classifier.restore_snapshot(now(), serde_json::from_str(json).unwrap());
    assert!(classifier.format_class(RequestClass::from_hash(1)).len() < 30);
    assert_ne!(classify_path(&classifier, "/a", 0), classify_path(&classifier, "/b", 0));
}
