//! Fairness among callers: whose queued request is admitted first, and what a shed one reports.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::support::{
    ConfigBuilder, Gateway, HttpMessage, Latch, MockUpstream, RawConnection, run_concurrently,
    wait_until,
};

const ESTABLISHED_ADDRESS: &str = "198.51.100.1";
const FLOOD_ADDRESS: &str = "203.0.113.66";
/// Enough requests to put an address over its share.
const FLOOD_REQUEST_COUNT: usize = 400;

/// A gateway whose only permit is held until `latch` opens. It has served one request from
/// `ESTABLISHED_ADDRESS`, and a flood from `FLOOD_ADDRESS`.
struct SaturatedGateway {
    gateway: Gateway,
    upstream: MockUpstream,
    latch: Latch,
    _permit_holder: RawConnection,
}

impl SaturatedGateway {
    /// `get_flood_key` returns the API key of the flood's request with an index.
    fn start(global_keys: &str, get_flood_key: fn(usize) -> usize) -> Self {
        let (upstream, latch) = MockUpstream::start_with_latch();
        let gateway = ConfigBuilder::new(&upstream)
            .global("trusted_proxies = '127.0.0.0/8'")
            .global(global_keys)
            .upstream("concurrency = 1")
            .start();
        let mut client = gateway.connect();
        for index in 0..FLOOD_REQUEST_COUNT {
            send_request_head(&mut client, FLOOD_ADDRESS, get_flood_key(index), "/");
            assert_eq!(client.read_response().get_status(), 200);
        }
        send_request_head(&mut client, ESTABLISHED_ADDRESS, 0, "/");
        assert_eq!(client.read_response().get_status(), 200);
        client.send_request_head("GET /hold", &[]);
        wait_until("the permit is held", || upstream.get_last_request().get_target() == "/hold");
        Self { gateway, upstream, latch, _permit_holder: client }
    }

    /// Queues `requests`, releases the permit, and returns their indices in the order of admission.
    /// Returns `None` if one exceeded the queue timeout.
    fn try_admit_in_order(&self, requests: &[(String, usize)]) -> Option<Vec<usize>> {
        let previous_count = self.upstream.count_requests();
        let mut clients: Vec<_> = requests.iter().map(|_| self.gateway.connect()).collect();
        for (index, (address, key)) in requests.iter().enumerate() {
            send_request_head(&mut clients[index], address, *key, &format!("/{}", 1000 + index));
        }
        wait_until("every request is queued, or one is shed", || {
            self.gateway.get_metric("queued", "") == requests.len() as f64
                || self.gateway.get_metric("shed_total", "") > 0.0
        });
        self.latch.open();
        let is_served = clients.iter_mut().all(|client| client.read_response().get_status() == 200);
        let admitted = self.upstream.get_requests().split_off(previous_count);
        let get_index =
            |head: &HttpMessage| head.get_target()[1..].parse::<usize>().unwrap() - 1000;
        is_served.then(|| admitted.iter().map(get_index).collect())
    }
}

fn send_request_head(client: &mut RawConnection, address: &str, key: usize, path: &str) {
    let headers = [&*format!("X-Forwarded-For: {address}"), &format!("X-Api-Key: key-{key}")];
    client.send_request_head(&format!("GET {path}"), &headers);
}

fn send_request(gateway: &Gateway, address: &str) -> HttpMessage {
    let mut client = gateway.connect();
    send_request_head(&mut client, address, 0, "/");
    client.read_response()
}

/// Returns the indices of `requests`, each an address and a key, in the order of admission. On a
/// machine too slow to serve them all within the queue timeout, it repeats with a new gateway.
fn get_admission_order(
    get_flood_key: fn(usize) -> usize,
    requests: &[(String, usize)],
) -> Vec<usize> {
    let mut order = None;
    wait_until("no request exceeds the queue timeout", || {
        order = SaturatedGateway::start("", get_flood_key).try_admit_in_order(requests);
        order.is_some()
    });
    order.unwrap()
}

fn format_new_address(index: usize) -> String {
    format!("192.0.2.{index}")
}

#[test]
fn established_caller_is_admitted_before_new_callers_and_a_flood_is_admitted_last() {
    // A tenth of the cohorts counts as established, and rotates with the wall clock. The cohorts of
    // these four addresses are over 0.1 apart, so at most one of them is among those.
    let [first, second, third, fourth] = [1, 3, 13, 11].map(format_new_address);
    // Neither FIFO nor LIFO gives the expected order.
    let addresses =
        [&first, &second, FLOOD_ADDRESS, ESTABLISHED_ADDRESS, FLOOD_ADDRESS, &third, &fourth];
    let order = get_admission_order(|_| 0, &addresses.map(|address| (address.to_string(), 0)));
    assert!(order[..2].contains(&3), "{order:?}");
    assert!(order[5..].contains(&2) && order[5..].contains(&4), "{order:?}");
}

#[test]
fn flood_with_a_new_key_in_each_request_is_still_admitted_last() {
    let requests = [
        (FLOOD_ADDRESS.into(), 9001),
        (format_new_address(1), 0),
        (ESTABLISHED_ADDRESS.into(), 0),
        (FLOOD_ADDRESS.into(), 9002),
    ];
    let order = get_admission_order(|index| index, &requests);
    assert!(order[..2].contains(&1) && order[..2].contains(&2), "{order:?}");
}

#[test]
fn other_key_at_the_address_of_a_flood_is_admitted_before_the_flood() {
    let requests = [0, 1, 0].map(|key| (FLOOD_ADDRESS.into(), key));
    assert_eq!(get_admission_order(|_| 0, &requests)[0], 1);
}

#[test]
fn metric_and_json_log_report_the_standing_of_each_shed_request() {
    let saturated = SaturatedGateway::start("access_log = { path = 'access.log' }", |_| 0);
    let gateway = &saturated.gateway;
    let get_shed_count = |standing: &str| {
        gateway.get_metric("shed_total", &format!(r#"upstream="app",standing="{standing}""#))
    };
    for (address, standing) in [(FLOOD_ADDRESS, "over_share"), (ESTABLISHED_ADDRESS, "established")]
    {
        assert_eq!(get_shed_count(standing), 0.0);
        assert_eq!(send_request(gateway, address).get_refusal(), (503, "overloaded"));
        assert_eq!(get_shed_count(standing), 1.0);
    }
    let mut new_count = 0;
    wait_until("a caller outside the established cohort is shed", || {
        new_count += 1;
        send_request(gateway, &format_new_address(new_count));
        get_shed_count("new") == 1.0
    });

    wait_until("the log has every rejection", || {
        gateway.read_file("access.log").matches("overloaded").count() == 2 + new_count
    });
    let entries: Vec<Value> =
        gateway.read_file("access.log").lines().map(|line| line.parse().unwrap()).collect();
    assert!(entries.iter().all(|entry| (entry["status"] == 200) == entry["standing"].is_null()));
    for (address, standing) in [
        (FLOOD_ADDRESS, "over_share"),
        (ESTABLISHED_ADDRESS, "established"),
        (&format_new_address(new_count), "new"),
    ] {
        let is_match = |entry: &Value| entry["client"] == address && entry["standing"] == standing;
        assert!(entries.iter().any(is_match), "no entry for {address} has standing={standing}");
    }
}

#[test]
fn combined_log_reports_the_standing_of_a_shed_request() {
    let global_keys = "access_log = { path = 'access.log', format = 'combined' }";
    let saturated = SaturatedGateway::start(global_keys, |_| 0);
    send_request(&saturated.gateway, FLOOD_ADDRESS);
    wait_until("the log has the rejection", || {
        let log = saturated.gateway.read_file("access.log");
        log.contains(" outcome=overloaded standing=over_share\n")
    });
}

#[test]
fn retry_after_rises_with_the_overload_and_has_jitter() {
    let saturated = SaturatedGateway::start("", |_| 0);
    let gateway = &saturated.gateway;
    let get_retry_seconds = || -> u32 {
        let response = send_request(gateway, FLOOD_ADDRESS);
        assert_eq!(response.get_header_values("retry-after").len(), 1);
        response.get_header("retry-after").unwrap().parse().unwrap()
    };
    let first_seconds = get_retry_seconds();
    let send_requests = || {
        run_concurrently(32, |_| (0..32).map(|_| get_retry_seconds()).collect::<Vec<_>>()).concat()
    };
    send_requests();
    let later_seconds = BTreeSet::from_iter(send_requests());
    assert!(first_seconds >= 1 && later_seconds.len() > 5, "{first_seconds}, {later_seconds:?}");
    let expected_range = first_seconds + 1..=60;
    assert!(
        later_seconds.iter().all(|seconds| expected_range.contains(seconds)),
        "{later_seconds:?}"
    );
}
