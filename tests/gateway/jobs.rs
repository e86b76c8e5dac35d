//! Scheduled jobs that send requests through the gateway's routes.

use std::sync::atomic::{AtomicU32, Ordering};

use rustix::process::Signal;

use crate::degrade::{run_ctl, run_ctl_json};
use crate::support::redis::Deployment;
use crate::support::{ConfigBuilder, MockUpstream, build_response, start_fleet, wait_until};

#[test]
fn gateways_send_one_request_per_tick_with_an_increasing_fencing_token() {
    let upstream = MockUpstream::with_status(200);
    let redis = Deployment::start_standalone();
    let job = "[job.report]\nevery = '200ms'\nrequest = { path = '/report', body = 'go' }";
    let gateways: [_; 3] = start_fleet(&redis, &ConfigBuilder::new(&upstream).global(job).build());
    wait_until("the job has run 8 times", || upstream.count_requests() >= 8);
    let runs = gateways.iter().flat_map(|gateway| {
        run_ctl_json(gateway, "jobs")["jobs"]["report"]["runs"].as_array().unwrap().clone()
    });
    let mut ticks: Vec<_> = runs
        .filter(|run| run["outcome"] == "succeeded")
        .map(|run| run["tick"].to_string())
        .collect();
    ticks.sort();
    assert!(ticks.len() >= 7 && ticks.is_sorted_by(|previous, next| previous < next), "{ticks:?}");
    let requests = upstream.get_requests();
    let fencing_tokens = requests
        .iter()
        .map(|request| request.get_header("seawall-fence").unwrap().parse::<u64>().unwrap());
    assert!(fencing_tokens.is_sorted_by(|previous, next| previous < next));
    assert!(requests.iter().all(|request| request.get_target() == "/report"
        && request.get_header("content-length") == Some("2")));
}

#[test]
fn cache_warming_replaces_a_fresh_response() {
    let request_count = AtomicU32::new(0);
    let upstream = MockUpstream::new(move |_| {
        build_response(200, &[], request_count.fetch_add(1, Ordering::SeqCst).to_string())
    });
    let job = "[job.front]\nevery = '100ms'\nwarm = '/front'\nhost = 'example.com'";
    let gateway = ConfigBuilder::new(&upstream).global(job).route("cache.ttl = '1h'").start();
    let get_page = || gateway.send_raw_request("GET /front HTTP/1.1\r\nHost: example.com\r\n\r\n");
    let initial_body = get_page().get_body_text();
    wait_until("the cached response is replaced", || get_page().get_body_text() != initial_body);
    assert_eq!(get_page().get_header("cache-status"), Some("seawall; hit"));
    wait_until("ctl lists a successful run", || run_ctl(&gateway, "jobs").contains("succeeded"));
}

#[test]
fn drain_waits_for_a_running_job_and_starts_no_new_run() {
    let (upstream, latch) = MockUpstream::start_with_latch();
    let job = "drain.delay = '0s'\n[job.slow]\nevery = '100ms'\nrequest = '/hold'";
    let mut gateway = ConfigBuilder::new(&upstream).global(job).start();
    wait_until("the job starts", || upstream.count_requests() == 1);
    gateway.run_and_wait_for_log("draining", || gateway.send_signal(Signal::TERM));
    assert_eq!(gateway.send_admin_get("/livez", &[]).get_status(), 200);
    latch.open();
    assert!(
        gateway.wait_for_exit().success()
            && upstream.count_requests() == 1
            && !gateway.read_log().contains("deadline")
    );
}
