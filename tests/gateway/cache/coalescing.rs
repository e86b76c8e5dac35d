//! Request coalescing (single-flight): concurrent misses share one upstream fetch.

use std::sync::{Arc, Barrier};

use super::{
    GatedUpstream, is_hit, purge_cache, start_caching_gateway, start_counting_upstream_with_latch,
};
use crate::support::{
    Gateway, Latch, MockUpstream, RawConnection, build_response, run_concurrently, wait_until,
};

/// Sends `GET /` on a new connection, without reading the response.
pub(super) fn start_get_request(gateway: &Gateway, headers: &[&str]) -> RawConnection {
    let mut client = gateway.connect();
    client.send_request_head("GET /", headers);
    client
}

#[test]
fn a_fetch_continues_for_waiting_requests_when_the_leader_disconnects() {
    let latch = Latch::default();
    let upstream =
        start_counting_upstream_with_latch(&["Cache-Control: max-age=60"], latch.clone());
    let gateway = start_caching_gateway(&upstream, "");
    let leader = start_get_request(&gateway, &[]);
    wait_until("the upstream receives the request", || upstream.count_requests() == 1);
    let mut followers = [(); 20].map(|()| start_get_request(&gateway, &[]));
    gateway.wait_for_metric("cache_waiting_requests", "", 20.0);
    drop(leader);
    gateway.wait_for_metric("requests_total", "abandoned", 1.0);
    latch.open();
    for follower in &mut followers {
        assert_eq!(follower.read_response().get_body_text(), "1");
    }
    assert!(is_hit(&gateway.get("/")) && upstream.count_requests() == 1);
}

#[test]
fn each_waiting_request_gets_its_own_variant() {
    let gated = GatedUpstream::new(|request| {
        build_response(
            200,
            &["Cache-Control: max-age=60", "Vary: Language"],
            request.get_header("language").unwrap(),
        )
    });
    let gateway = start_caching_gateway(&gated.upstream, "");
    let languages = ["de", "en", "fr"].repeat(10);
    let headers: Vec<_> =
        languages.iter().map(|language| format!("Language: {language}")).collect();
    let responses = gated.send_overlapping(&gateway, "/", &headers);
    assert_eq!(
        responses.iter().map(|response| response.get_body_text()).collect::<Vec<_>>(),
        languages
    );
    assert_eq!(gated.upstream.count_requests(), 3);
}

#[test]
fn uncacheable_responses_are_fetched_concurrently() {
    let barrier = Arc::new(Barrier::new(10));
    let upstream = MockUpstream::new(move |request| {
        if request.get_header("first").is_none() {
            barrier.wait();
        }
        build_response(200, &["Cache-Control: no-store"], "")
    });
    let gateway = start_caching_gateway(&upstream, "ttl = '1h'");
    gateway.send_request("GET /", &["First: yes"]);
    assert_eq!(run_concurrently(10, |_| gateway.get("/").get_status()), [200; 10]);
}

#[test]
fn a_stale_response_is_served_while_one_fetch_revalidates_it() {
    let latch = Latch::default();
    let handler_latch = latch.clone();
    let upstream = MockUpstream::new(move |request| match request.get_header("first") {
        Some(_) => build_response(
            200,
            &["Cache-Control: max-age=1, stale-while-revalidate=600", "Age: 5"],
            "old",
        ),
        None => {
            handler_latch.wait();
            build_response(200, &["Cache-Control: max-age=60"], "new")
        }
    });
    let gateway = start_caching_gateway(&upstream, "");
    gateway.send_request("GET /", &["First: yes"]);
    assert_eq!(run_concurrently(20, |_| gateway.get("/").get_body_text()), ["old"; 20]);
    latch.open();
    wait_until("the entry is revalidated", || gateway.get("/").get_body_text() == "new");
    assert_eq!(upstream.count_requests(), 2);
}

#[test]
fn a_fetch_that_started_before_a_purge_does_not_store_its_response() {
    for (selector, value) in [("url", "/"), ("prefix", "/"), ("tag", "home")] {
        let latch = Latch::default();
        let upstream = start_counting_upstream_with_latch(
            &["Cache-Control: max-age=60", "Surrogate-Key: home"],
            latch.clone(),
        );
        let gateway = start_caching_gateway(&upstream, "");
        let mut pre_purge_client = start_get_request(&gateway, &[]);
        wait_until("the upstream receives the request", || upstream.count_requests() == 1);
        purge_cache(&gateway, selector, value);
        assert_eq!(gateway.get("/").get_body_text(), "2");
        latch.open();
        assert_eq!(
            [pre_purge_client.read_response().get_body_text(), gateway.get("/").get_body_text()],
            ["1", "2"]
        );
    }
}
