//! `Cache-Status` (RFC 9211).

use super::{start_caching_gateway, start_counting_upstream};
use crate::support::{ConfigBuilder, HttpMessage};

fn get_cache_status(response: &HttpMessage) -> &str {
    response.get_header("cache-status").unwrap_or_default()
}

#[test]
fn a_forwarded_request_states_the_reason() {
    let upstream = start_counting_upstream(&[]);
    let gateway = start_caching_gateway(&upstream, "");
    let fresh = ["Give: Cache-Control: max-age=60"];
    assert_eq!(get_cache_status(&gateway.send_request("GET /fresh", &fresh)), "seawall; fwd=miss");
    assert_eq!(get_cache_status(&gateway.get("/fresh")), "seawall; hit");
    assert_eq!(get_cache_status(&gateway.send_request("POST /", &[])), "seawall; fwd=method");
    assert_eq!(
        get_cache_status(&gateway.send_request("GET /", &["If-Match: *"])),
        "seawall; fwd=bypass"
    );

    let expired = ["Give: Cache-Control: max-age=1", "Give: Age: 5", "Give: ETag: \"1\""];
    gateway.send_request("GET /expired", &expired);
    assert_eq!(
        get_cache_status(&gateway.send_request("GET /expired", &expired)),
        "seawall; fwd=stale"
    );
    let revalidated = gateway.send_request("GET /expired", &["Status: 304"]);
    assert_eq!(get_cache_status(&revalidated), "seawall; fwd=stale; fwd-status=304");

    let partial = gateway.send_request("GET /range", &[fresh[0], "Range: bytes=0-0"]);
    assert_eq!(get_cache_status(&partial), "seawall; fwd=miss; fwd-status=200");
}

#[test]
fn a_stale_response_is_a_hit_only_if_the_request_was_not_forwarded() {
    let upstream = start_counting_upstream(&["Age: 100"]);
    let gateway = start_caching_gateway(&upstream, "");
    let get_stale_status = |directive: &str| {
        let request_line = format!("GET /{directive}");
        gateway.send_request(
            &request_line,
            &[&format!("Give: Cache-Control: max-age=1, {directive}=600")],
        );
        get_cache_status(&gateway.send_request(&request_line, &["Status: 503"])).to_owned()
    };
    let status = get_stale_status("stale-if-error");
    assert!(status.starts_with("seawall; fwd=stale; fwd-status=503; ttl=-1"), "{status}");
    let status = get_stale_status("stale-while-revalidate");
    assert!(status.starts_with("seawall; hit; ttl=-1"), "{status}");
}

#[test]
fn a_response_that_the_gateway_generates_has_no_cache_status() {
    let gateway =
        ConfigBuilder::new(&crate::support::allocate_address()).route("cache = {}").start();
    let response = gateway.get("/");
    assert_eq!((response.get_status(), response.get_header("cache-status")), (502, None));
}
