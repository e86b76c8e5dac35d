//! Backend selection: sharding, stamps (cells), read/write splitting and canary releases.

use std::collections::HashSet;
use std::fmt::Display;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::support::{ConfigBuilder, Gateway, MockUpstream, build_response, wait_until};

fn get_shard_owners(gateway: &Gateway) -> Vec<String> {
    let mut client = gateway.connect();
    (0..200)
        .map(|user| client.send_request(&format!("GET /?user={user}"), &[]).get_body_text())
        .collect()
}

#[test]
fn shard_assignment_is_equal_across_gateways_and_few_keys_move() {
    let [a, b, c, d] = ["a", "b", "c", "d"].map(MockUpstream::with_name);
    let format_config = |endpoints: &[&dyn Display]| {
        ConfigBuilder::with_endpoints(endpoints)
            .upstream("shard = 'query:user'\nmax_ejected = '0%'")
            .build()
    };
    let gateway = Gateway::start(&format_config(&[&a, &b, &c]));
    let other_gateway = Gateway::start(&format_config(&[&c, &a, &b]));
    let initial_owners = get_shard_owners(&gateway);
    assert_eq!(
        (initial_owners.iter().collect::<HashSet<_>>().len(), &initial_owners),
        (3, &get_shard_owners(&other_gateway))
    );
    gateway.reload_config(&format_config(&[&a, &b, &c, &d]));
    let reassigned: Vec<_> = get_shard_owners(&gateway)
        .into_iter()
        .zip(&initial_owners)
        .filter(|(new, old)| new != *old)
        .collect();
    assert!(
        (15..90).contains(&reassigned.len()) && reassigned.iter().all(|(new, _)| new == "d"),
        "{reassigned:?}"
    );
    drop(a);
    assert!(get_shard_owners(&other_gateway).iter().all(|owner| owner == "b" || owner == "c"));
}

#[test]
fn shard_key_can_come_from_any_part_of_the_request() {
    let [a, b] = ["a", "b"].map(MockUpstream::with_name);
    let get_owners_by_key = |key: &str| {
        let gateway = ConfigBuilder::with_endpoints(&[&a, &b])
            .upstream(&format!("shard = '{key}'\nmax_ejected = '0%'"))
            .start();
        let get_owner = |user| {
            let header = format!("X-User: u {user}");
            let cookie = format!("Cookie: xuser=0; user=u {user}");
            gateway
                .send_request(
                    &format!("GET /users/u%20{user}?a&user=u+{user}"),
                    &[&header, &cookie],
                )
                .get_body_text()
        };
        (0..40).map(get_owner).collect::<String>()
    };
    let owners_by_header = get_owners_by_key("header:X-User");
    assert!(owners_by_header.contains('a') && owners_by_header.contains('b'));
    assert_eq!(
        ["cookie:user", "query:user", "segment:2"].map(get_owners_by_key),
        [(); 3].map(|()| owners_by_header.clone())
    );
}

#[test]
fn strict_shard_does_not_fail_over() {
    let [a, b] = ["a", "b"].map(MockUpstream::with_name);
    let upstream_keys = "shard = { key = 'query:user', strict = true }\nbreaker.enabled = false";
    let gateway = ConfigBuilder::with_endpoints(&[&a, &b]).upstream(upstream_keys).start();
    let initial_owners = get_shard_owners(&gateway);
    assert_eq!(gateway.get("/").get_refusal(), (400, "missing_key"));
    drop(a);
    for (old_owner, new_owner) in initial_owners.iter().zip(get_shard_owners(&gateway)) {
        assert!(
            if old_owner == "b" { new_owner == "b" } else { new_owner.contains("\"status\":50") },
            "{old_owner} to {new_owner}"
        );
    }
}

fn format_two_upstream_config(
    first: &MockUpstream,
    second: &MockUpstream,
    route_keys: &str,
) -> String {
    format!(
        "caller = 'header:user'\nupstream.first.endpoints = '{first}'\nupstream.second.endpoints = '{second}'\n[[route]]\n{route_keys}"
    )
}

#[test]
fn stamp_is_selected_by_key_and_does_not_fail_over() {
    let [eu, us] = ["eu", "us"].map(MockUpstream::with_name);
    let stamps = "stamps = { key = 'header:region', upstreams = { eu = 'first', US = 'second' } }";
    let gateway = Gateway::start(&format_two_upstream_config(&eu, &us, stamps));
    let request_region = |name| gateway.send_request("GET /", &[&format!("Region: {name}")]);
    assert_eq!(
        [request_region("EU").get_body_text(), request_region("us").get_body_text()],
        ["eu", "us"]
    );
    assert_eq!(request_region("mars").get_refusal(), (400, "missing_key"));
    gateway.reload_config(&format_two_upstream_config(
        &eu,
        &us,
        &format!("{stamps}\nupstream = 'second'"),
    ));
    assert_eq!(request_region("mars").get_body_text(), "us");
    drop(eu);
    assert_eq!(request_region("eu").get_status(), 502);
}

#[test]
fn reads_go_to_the_primary_on_any_gateway_during_follow_writes() {
    let [primary, replica] = ["primary", "replica"].map(MockUpstream::with_name);
    let config = format_two_upstream_config(
        &primary,
        &replica,
        "upstream = 'first'\nreads = { upstream = 'second', follow_writes = '2s' }",
    );
    let gateway = Gateway::start(&config);
    let other_gateway = Gateway::start(&config);
    let write_response = gateway.send_request("POST /", &[]);
    let cookie_pair = write_response.get_header("set-cookie").unwrap().split(';').next().unwrap();
    let cookie = format!("Cookie: a=1; {cookie_pair}");
    let header =
        format!("X-Seawall-Wrote: {}", write_response.get_header("x-seawall-wrote").unwrap());
    let send_read = |headers: &[&str]| other_gateway.send_request("GET /", headers).get_body_text();
    assert_eq!(
        [write_response.get_body_text(), send_read(&[&cookie]), send_read(&[&header])],
        ["primary"; 3]
    );
    assert_eq!([send_read(&[]), send_read(&["X-Seawall-Wrote: 99999999999999"])], ["replica"; 2]);
    wait_until("follow_writes has elapsed", || send_read(&[&cookie]) == "replica");
}

#[test]
fn replica_response_right_after_a_write_is_cached_only_briefly() {
    let primary = MockUpstream::with_name("primary");
    let replica = MockUpstream::with_name("replica");
    let route_keys = "upstream = 'first'\nreads = { upstream = 'second', follow_writes = '1s' }\ncache.ttl = '1h'";
    let gateway = Gateway::start(&format_two_upstream_config(&primary, &replica, route_keys));
    let is_hit = |path| gateway.get(path).get_header("cache-status").unwrap().contains("hit");
    gateway.send_request("POST /written", &[]);
    assert_eq!(["/written", "/other"].map(is_hit), [false; 2]);
    wait_until("the response is fetched again", || {
        !is_hit("/written") || replica.count_requests() > 2
    });
    assert!(is_hit("/other"));
}

fn get_statuses_by_user(gateway: &Gateway) -> Vec<u16> {
    let mut client = gateway.connect();
    (0..200)
        .map(|user| client.send_request("GET /", &[&format!("User: {user}")]).get_status())
        .collect()
}

#[test]
fn canary_assignment_is_sticky_and_its_ratio_grows_by_steps() {
    let stable = MockUpstream::with_status(200);
    let canary = MockUpstream::with_status(201);
    let format_config = |interval| {
        let route_keys = format!(
            "upstream = 'first'\ncanary = {{ upstream = 'second', steps = ['25%', '100%'], every = '{interval}' }}"
        );
        format_two_upstream_config(&stable, &canary, &route_keys)
    };
    let gateway = Gateway::start(&format_config("1h"));
    let initial_statuses = get_statuses_by_user(&gateway);
    assert!(
        (25..80).contains(&canary.count_requests())
            && initial_statuses == get_statuses_by_user(&gateway),
        "{}",
        canary.count_requests()
    );
    gateway.reload_config(&format_config("1ms"));
    assert_eq!(get_statuses_by_user(&gateway), [201; 200]);
}

#[test]
fn failing_canary_stays_rolled_back_until_its_release_changes() {
    let stable = MockUpstream::with_status(200);
    let canary = MockUpstream::with_status(500);
    let format_config = |release| {
        let route_keys = format!(
            "upstream = 'first'\ncanary = {{ upstream = 'second', steps = '50%', release = '{release}' }}"
        );
        format_two_upstream_config(&stable, &canary, &route_keys)
    };
    let gateway = Gateway::start(&format_config("v2"));
    assert!(get_statuses_by_user(&gateway).contains(&500));
    gateway.wait_for_log("canary /: rolled back");
    gateway.reload_config(&format_config("v2"));
    assert_eq!(get_statuses_by_user(&gateway), [200; 200]);
    let gateway = gateway.crash().start(&format_config("v2"));
    assert_eq!(
        (get_statuses_by_user(&gateway), gateway.get_metric("canary_share", "")),
        (vec![200; 200], 0.0)
    );
    gateway.reload_config(&format_config("v3"));
    assert!(get_statuses_by_user(&gateway).contains(&500));
}

#[test]
fn stale_responses_do_not_mask_a_failing_canary() {
    let stable = MockUpstream::with_status(200);
    let has_responded = AtomicBool::new(false);
    let canary = MockUpstream::new(move |_| match has_responded.swap(true, Relaxed) {
        false => build_response(201, &["Cache-Control: public, max-age=0, stale-if-error=600"], ""),
        true => build_response(500, &[], ""),
    });
    let route_keys =
        "upstream = 'first'\ncache = {}\ncanary = { upstream = 'second', steps = '50%' }";
    let gateway = Gateway::start(&format_two_upstream_config(&stable, &canary, route_keys));
    assert!(get_statuses_by_user(&gateway).contains(&201));
    gateway.wait_for_log("canary /: rolled back");
}
