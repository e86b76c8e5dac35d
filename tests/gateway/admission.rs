//! Admission control: permits, queues and load shedding. The adaptive concurrency limit is tested
//! separately, on a fake clock.

use std::sync::{Arc, Barrier, Mutex};
use std::time::{Duration, Instant};

use crate::bodies::CHUNKED_RESPONSE_HEAD;
use crate::response_lifetime::{CHUNK, EVENT_STREAM_HEAD};
use crate::support::{
    ConfigBuilder, Gateway, Latch, MockUpstream, RawConnection, build_response, run_concurrently,
    wait_until,
};

/// Sends a request head, and waits until `upstream` has received it.
fn start_pending_request(gateway: &Gateway, upstream: &MockUpstream, path: &str) -> RawConnection {
    let mut client = gateway.connect();
    let previous_count = upstream.count_requests();
    client.send_request_head(&format!("GET {path}"), &[]);
    wait_until("the upstream receives the request", || upstream.count_requests() > previous_count);
    client
}

/// Sends requests until `GET /` has an established baseline. The metric also reports a provisional
/// one, which sets no limit and is not handed over, so it alone is not a sufficient condition.
pub(crate) fn establish_baseline(gateway: &Gateway) {
    const MIN_REQUEST_COUNT: u32 = 50;
    let mut request_count = 0;
    wait_until("a baseline is established", || {
        assert_eq!(gateway.get("/").get_status(), 200);
        request_count += 1;
        request_count >= MIN_REQUEST_COUNT
            && gateway.find_metric("base_latency_seconds", "") > Some(0.0)
    });
}

#[test]
fn shed_response_has_a_reason_and_shedding_start_and_end_are_logged() {
    let (upstream, latch) = MockUpstream::start_with_latch();
    let gateway = ConfigBuilder::new(&upstream).upstream("concurrency = 1").start();
    let mut pending_client = start_pending_request(&gateway, &upstream, "/hold");
    for rejection in run_concurrently(3, |_| gateway.get("/")) {
        assert_eq!(rejection.get_refusal(), (503, "overloaded"));
        assert!(matches!(rejection.get_header("retry-after"), Some("1" | "2")));
        assert!(rejection.get_body_text().contains("The upstream is overloaded."));
    }
    latch.open();
    assert_eq!((pending_client.read_response().get_status(), upstream.count_requests()), (200, 1));
    assert_eq!(gateway.get_metric("requests_total", "overloaded"), 3.0);
    gateway.wait_for_log("shedding ended");
    assert_eq!(
        gateway.read_log().matches("shedding started: the service is at its limit").count(),
        1
    );
}

#[test]
fn saturated_upstream_or_route_does_not_starve_another() {
    let (slow_upstream, latch) = MockUpstream::start_with_latch();
    let fast_upstream = MockUpstream::with_name("quick");
    let gateway = Gateway::start(&format!(
        "upstream.slow = {{ endpoints = '{slow_upstream}', concurrency = 2 }}\nupstream.quick.endpoints = '{fast_upstream}'
         [[route]]\npath = '/hold/reports'\nupstream = 'slow'\nconcurrency = 1
         [[route]]\npath = '/quick'\nupstream = 'quick'
         [[route]]\nupstream = 'slow'"
    ));
    let _report_request = start_pending_request(&gateway, &slow_upstream, "/hold/reports");
    assert_eq!(gateway.get("/hold/reports").get_refusal(), (503, "route_full"));
    let _other_request = start_pending_request(&gateway, &slow_upstream, "/hold");
    assert_eq!(gateway.get("/").get_refusal(), (503, "overloaded"));
    assert_eq!(gateway.get("/quick").get_body_text(), "quick");
    latch.open();
}

#[test]
fn observe_mode_counts_requests_that_it_would_shed_and_rejects_none() {
    let (upstream, latch) = MockUpstream::start_with_latch();
    let gateway = ConfigBuilder::new(&upstream).upstream("concurrency = 1\nobserve = true").start();
    let mut pending_clients = vec![start_pending_request(&gateway, &upstream, "/hold")];
    wait_until("would_shed_total is above 0", || {
        pending_clients.push(start_pending_request(&gateway, &upstream, "/hold"));
        std::thread::sleep(Duration::from_millis(20));
        gateway.get_metric("would_shed_total", "") > 0.0
    });
    latch.open();
    for client in &mut pending_clients {
        assert_eq!(client.read_response().get_status(), 200);
    }
    gateway.wait_for_log("observed only");
}

#[test]
fn cold_gateway_serves_500_concurrent_requests() {
    let barrier = Arc::new(Barrier::new(500));
    let upstream = MockUpstream::new(move |_| {
        barrier.wait();
        build_response(200, &[], "")
    });
    let gateway = Gateway::start_with_upstream(&upstream);
    assert!(
        run_concurrently(500, |_| gateway.get("/").get_status())
            .iter()
            .all(|&status| status == 200)
    );
}

#[test]
fn default_limit_sheds_overload_and_prioritizes_critical_routes() {
    let worker = Mutex::new(());
    let upstream = MockUpstream::new(move |_| {
        let _worker_guard = worker.lock().unwrap();
        std::thread::sleep(Duration::from_millis(20));
        build_response(200, &[], "")
    });
    let checkout_route = "[[route]]\npath = '/checkout'\nupstream = 'app'\npriority = 'critical'";
    let gateway = ConfigBuilder::new(&upstream).route(checkout_route).start();
    let stop_signal = Latch::default();
    for _ in 0..30 {
        gateway.get("/");
    }
    run_concurrently(201, |index| {
        let mut client = gateway.connect();
        if index == 0 {
            let checkout_success_count =
                std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
                    wait_until("more than 300 requests are shed", || {
                        gateway.find_metric("requests_total", "overloaded") > Some(300.0)
                    });
                    (0..20)
                        .filter(|_| client.send_request("GET /checkout", &[]).get_status() == 200)
                        .count()
                }));
            stop_signal.open();
            assert!(checkout_success_count.unwrap() >= 19);
        }
        while !stop_signal.is_open() {
            if client.send_request("GET /", &[]).get_status() == 503 {
                std::thread::sleep(Duration::from_millis(100));
            }
        }
    });
}

/// A request whose response does not end until its client acts.
#[derive(Clone, Copy, Debug)]
enum OpenRequest {
    IdleStream,
    Tunnel,
    SlowUpload,
}

impl OpenRequest {
    const ALL: [Self; 3] = [Self::IdleStream, Self::Tunnel, Self::SlowUpload];

    /// Sends it as `GET /`, so that it has the class of the test's ordinary requests. Waits until
    /// `upstream` has received it.
    fn start(self, gateway: &Gateway, upstream: &MockUpstream) -> RawConnection {
        let (headers, expected_status) = match self {
            Self::IdleStream => (&["Accept: text/event-stream"][..], Some(200)),
            Self::Tunnel => (&["Connection: upgrade", "Upgrade: websocket"][..], Some(101)),
            Self::SlowUpload => (&["Content-Length: 1"][..], None),
        };
        let mut client = gateway.connect();
        let previous_count = upstream.count_requests();
        client.send_request_head("GET /", headers);
        wait_until("the upstream receives the request", || {
            // A stream may wait until earlier ones are idle. The others are paused within 10 ms.
            let may_wait = matches!(self, Self::IdleStream);
            assert!(may_wait || gateway.get_metric("queued", "") == 0.0, "{self:?} is queued");
            upstream.count_requests() > previous_count
        });
        if let Some(expected_status) = expected_status {
            assert_eq!(client.read_head().unwrap().get_status(), expected_status, "{self:?}");
        }
        client
    }

    fn finish(self, mut client: RawConnection) {
        if matches!(self, Self::SlowUpload) {
            client.send_bytes("x");
            assert_eq!(client.read_response().get_status(), 200);
        }
    }
}

fn start_open_request_upstream() -> MockUpstream {
    MockUpstream::with_handler(|connection, head, _| {
        let prefix = if head.get_header("upgrade").is_some() {
            "HTTP/1.1 101 X\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n".to_owned()
        } else if head.get_header("accept").is_some() {
            format!("{EVENT_STREAM_HEAD}{CHUNK}")
        } else {
            return connection.read_body(head).is_complete
                && connection.send_bytes(build_response(200, &[], ""));
        };
        connection.send_bytes(prefix) && connection.wait_for_close()
    })
}

#[test]
fn fixed_concurrency_counts_streams_tunnels_and_slow_uploads_until_they_end() {
    let upstream = start_open_request_upstream();
    let gateway = ConfigBuilder::new(&upstream)
        .upstream("concurrency = 1")
        .route("buffering = 'off'")
        .start();
    for request in OpenRequest::ALL {
        let client = request.start(&gateway, &upstream);
        // An event stream is idle after 2 s of silence, and must still hold its permit then.
        let min_age = Duration::from_millis(match request {
            OpenRequest::IdleStream => 2500,
            OpenRequest::Tunnel | OpenRequest::SlowUpload => 100,
        });
        let started_at = Instant::now();
        wait_until("a request is rejected after the permit is paused", || {
            let is_paused = started_at.elapsed() > min_age;
            assert_eq!(gateway.get("/").get_refusal(), (503, "overloaded"), "{request:?}");
            is_paused
        });
        assert_eq!(gateway.get_metric("in_flight", ""), 1.0, "{request:?}");
        request.finish(client);
        gateway.wait_for_metric("in_flight", "", 0.0);
        assert_eq!(gateway.get("/").get_status(), 200, "{request:?}");
    }
}

#[test]
fn fixed_concurrency_counts_the_requests_of_the_old_process_after_an_upgrade() {
    for (upstream_keys, route_keys) in [("concurrency = 1", ""), ("", "concurrency = 1")] {
        let (upstream, latch) = MockUpstream::start_with_latch();
        let mut gateway =
            ConfigBuilder::new(&upstream).upstream(upstream_keys).route(route_keys).start();
        let mut client = gateway.connect();
        client.send_request_head("GET /hold", &[]);
        wait_until("the upstream has the request", || upstream.count_requests() == 1);
        gateway.upgrade_binary();
        // The first may still reach the old process.
        let statuses = [(); 3].map(|()| gateway.get("/").get_status());
        assert_eq!(statuses, [503; 3], "{upstream_keys}{route_keys}");
        latch.open();
        assert_eq!(client.read_response().get_status(), 200);
        wait_until("the new process has the permit", || gateway.get("/").get_status() == 200);
    }
}

#[test]
fn adaptive_limit_does_not_count_idle_streams_tunnels_or_slow_uploads() {
    for request in OpenRequest::ALL {
        let upstream = start_open_request_upstream();
        let gateway = ConfigBuilder::new(&upstream).route("buffering = 'off'").start();
        establish_baseline(&gateway);
        let mut clients = Vec::new();
        wait_until("the open requests exceed the limit", || {
            clients.push(request.start(&gateway, &upstream));
            clients.len() >= 20 && clients.len() as f64 > gateway.get_metric("limit", "")
        });
        assert_eq!(gateway.get_metric("in_flight", ""), clients.len() as f64, "{request:?}");
        assert_eq!(gateway.get("/").get_status(), 200, "{request:?}");
        for client in clients {
            request.finish(client);
        }
        gateway.wait_for_metric("in_flight", "", 0.0);
    }
}

#[test]
fn every_request_outcome_releases_the_permit() {
    let barrier = Arc::new(Barrier::new(5));
    let upstream = MockUpstream::with_handler(move |connection, head, _| match head.get_target() {
        "/reset" => false,
        "/partial" => {
            connection.send_bytes(format!("{CHUNKED_RESPONSE_HEAD}1\r\na\r\n"))
                && connection.wait_for_close()
        }
        "/no-upgrade" => connection.send_bytes(build_response(400, &[], "")),
        "/five" => {
            barrier.wait();
            connection.send_bytes(build_response(200, &[], ""))
        }
        _ => !connection.read_body(head).is_complete || connection.wait_for_close(),
    });
    let routes =
        "concurrency = 50\n[[route]]\npath = '/timeout'\nupstream = 'app'\ntimeout = '10ms'";
    let gateway = ConfigBuilder::new(&upstream)
        .upstream("concurrency = 5\nbreaker.enabled = false")
        .route(routes)
        .start();
    run_concurrently(20, |_| {
        for _ in 0..5 {
            gateway.connect().send_request_head("GET /hang", &[]);
            gateway.connect().send_request_head("POST /upload", &["Content-Length: 9"]);
            let mut client = gateway.connect();
            client.send_request_head("GET /partial", &[]);
            client.read_head().unwrap();
            gateway.get("/reset");
            gateway.get("/timeout");
            gateway.send_request("GET /no-upgrade", &["Connection: upgrade", "Upgrade: websocket"]);
        }
    });
    for gauge in ["connections", "in_flight", "queued", "endpoint_in_flight"] {
        gateway.wait_for_metric(gauge, "", 0.0);
    }
    assert_eq!(run_concurrently(5, |_| gateway.get("/five").get_status()), [200; 5]);
}

#[test]
fn capacity_utilization_is_a_metric_and_exceeding_70_percent_logs_an_event() {
    let upstream = MockUpstream::with_status(200);
    let gateway = ConfigBuilder::new(&upstream).upstream("capacity = '2/s'").start();
    wait_until("high utilization is logged", || {
        gateway.get("/").get_status() == 200 && gateway.read_log().contains("and needs")
    });
    assert_eq!(gateway.get_metric("capacity_per_second", ""), 2.0);
    assert!(
        gateway.find_metric("capacity_used_ratio", "") > Some(0.7)
            && gateway.get_metric("instances_needed", "") > 1.0
    );
}
