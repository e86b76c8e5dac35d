//! OpenTelemetry spans, and the timing metrics and log fields.

use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::interop::build_python_command;
use crate::support::{
    ConfigBuilder, Gateway, MockUpstream, allocate_address, build_response, capture_stdout,
    wait_until,
};

const TRACE_ID: &str = "0af7651916cd43dd8448eb211c80319c";
const PARENT_ID: &str = "b7ad6b7169203331";

struct Collector {
    server: MockUpstream,
    bodies: Arc<Mutex<Vec<Vec<u8>>>>,
}

impl Collector {
    fn start() -> Self {
        let bodies = Arc::<Mutex<Vec<_>>>::default();
        let received_bodies = bodies.clone();
        let server = MockUpstream::new(move |request| {
            assert_eq!(request.get_target(), "/v1/traces");
            assert_eq!(request.get_header("content-type"), Some("application/x-protobuf"));
            received_bodies.lock().push(request.body.clone());
            build_response(200, &[], "")
        });
        Self { server, bodies }
    }

    fn format_config(&self, sample_ratio: &str) -> String {
        format!(
            "tracing = {{ otlp_endpoint = 'http://{}', sample_ratio = '{sample_ratio}' }}",
            self.server
        )
    }

    /// Returns the spans in the order in which they ended.
    fn wait_for_spans(&self, gateway: &Gateway, expected_count: usize) -> Vec<Value> {
        let mut spans: Vec<Value> = Vec::new();
        wait_until("the collector has the spans", || {
            let mut command = build_python_command();
            command
                .env("PYTHONPATH", concat!(env!("CARGO_MANIFEST_DIR"), "/target/otlp"))
                .arg("otlp.py");
            for (index, body) in self.bodies.lock().iter().enumerate() {
                gateway.write_file(&format!("spans-{index}"), body);
                command.arg(gateway.resolve_path(&format!("spans-{index}")));
            }
            spans = serde_json::from_str(&capture_stdout(&mut command)).unwrap();
            spans.len() >= expected_count
        });
        assert_eq!(spans.len(), expected_count);
        spans
    }
}

#[track_caller]
fn assert_has_fields(object: &Value, expected: Value) {
    for (key, value) in expected.as_object().unwrap() {
        assert_eq!(&object[key], value, "{key} of {object:#}");
    }
}

#[test]
fn a_sampled_parent_gets_a_server_span_and_a_client_span_for_each_attempt() {
    let collector = Collector::start();
    let attempt_count = Arc::new(Mutex::new(0));
    let upstreams = [(); 2].map(|()| {
        let attempt_count = attempt_count.clone();
        MockUpstream::new(move |request| {
            let mut count = attempt_count.lock();
            *count += u32::from(request.get_target().starts_with("/cart"));
            build_response(if *count == 1 { 502 } else { 200 }, &[], "")
        })
    });
    let gateway = ConfigBuilder::with_endpoints(&[&upstreams[0], &upstreams[1]])
        .global(&collector.format_config("0%"))
        .route("name = 'web'")
        .start();
    let unsampled = format!("00-{TRACE_ID}-{PARENT_ID}-00");
    gateway.send_request("GET /unsampled", &[&format!("traceparent: {unsampled}")]);
    gateway.get("/root");
    let traceparent = format!("traceparent: 00-{TRACE_ID}-{PARENT_ID}-01");
    gateway.send_request("GET /cart?item=1&token=hunter2", &[&traceparent, "tracestate: a=b"]);

    let [first, second, server] = collector.wait_for_spans(&gateway, 3).try_into().unwrap();
    assert_has_fields(
        &server,
        json!({
            "kind": "SPAN_KIND_SERVER", "trace_id": TRACE_ID, "parent_id": PARENT_ID, "is_error": false,
            "service.name": "seawall", "url.path": "/cart", "url.query": "item=1&token=hidden",
            "http.response.status_code": 200, "seawall.route": "web", "seawall.queue_ms": 0.0,
        }),
    );
    assert_has_fields(
        &first,
        json!({
            "kind": "SPAN_KIND_CLIENT", "parent_id": server["id"], "is_error": true, "error.type": "502",
        }),
    );
    assert_has_fields(
        &second,
        json!({
            "trace_id": TRACE_ID, "parent_id": server["id"], "is_error": false, "http.request.resend_count": 1,
        }),
    );
    let times = [&server["start"], &first["end"], &second["start"], &second["end"], &server["end"]];
    assert!(times.is_sorted_by_key(|time| time.as_u64().unwrap()), "{times:?}");

    let requests: Vec<_> = upstreams.iter().flat_map(MockUpstream::get_requests).collect();
    let find_request = |traceparent: Option<&str>| {
        requests.iter().find(|request| request.get_header("traceparent") == traceparent).unwrap()
    };
    assert_eq!(find_request(Some(&unsampled)).get_target(), "/unsampled");
    assert_eq!(find_request(None).get_target(), "/root");
    for span in [first, second] {
        let expected = format!("00-{TRACE_ID}-{}-01", span["id"].as_str().unwrap());
        assert_eq!(find_request(Some(&expected)).get_header("tracestate"), Some("a=b"));
    }
}

#[test]
fn a_root_span_has_the_cache_result_or_the_rejection_and_its_id_is_logged() {
    let collector = Collector::start();
    let upstream = MockUpstream::new(|_| build_response(200, &["Cache-Control: max-age=60"], ""));
    let gateway = ConfigBuilder::new(&upstream)
        .global(&collector.format_config("100%"))
        .global("access_log = { path = 'access.log', format = 'json' }\nlimit.quota.rate = '2/h'")
        .route("cache = {}\nlimits = 'quota'")
        .start();
    let mut client = gateway.connect();
    assert_eq!([(); 3].map(|()| client.send_request("GET /", &[]).get_status()), [200, 200, 429]);
    let [_, miss, hit, rejection] = collector.wait_for_spans(&gateway, 4).try_into().unwrap();
    assert_has_fields(&miss, json!({ "parent_id": "", "seawall.cache": "miss", "name": "GET /" }));
    assert_has_fields(&hit, json!({ "seawall.cache": "hit", "seawall.queue_ms": null }));
    assert_has_fields(&rejection, json!({ "seawall.outcome": "rate_limited" }));
    wait_until("the log has the trace id", || {
        gateway.read_file("access.log").contains(hit["trace_id"].as_str().unwrap())
    });
}

#[test]
fn spans_for_a_stalled_collector_are_dropped_without_delaying_requests() {
    let address = allocate_address();
    let _listener = std::net::TcpListener::bind(address).unwrap();
    let gateway = Gateway::start(&format!(
        "tracing.otlp_endpoint = 'http://{address}'\n[[route]]\nrespond = {{}}"
    ));
    let mut client = gateway.connect();
    for _ in 0..9000 {
        assert_eq!(client.send_request("GET /", &[]).get_status(), 200);
    }
    assert!(gateway.get_metric("spans_dropped_total", "") > 0.0);
}

#[test]
fn queue_time_and_upstream_time_are_in_the_log_and_in_the_metrics() {
    let (upstream, latch) = MockUpstream::start_with_latch();
    let gateway = ConfigBuilder::new(&upstream)
        .global("access_log = { path = 'access.log', format = 'json' }")
        .upstream("concurrency = 1")
        .route("name = 'web'\npriority = 'critical'")
        .start();
    let [mut first, mut second] = [(); 2].map(|()| gateway.connect());
    first.send_request_head("GET /hold", &[]);
    wait_until("the first request is admitted", || upstream.count_requests() == 1);
    second.send_request_head("POST /orders", &["Content-Length: 5"]);
    second.send_bytes("hello");
    gateway.wait_for_metric("queued", "app", 1.0);
    latch.open();
    assert_eq!([first, second].map(|mut client| client.read_response().get_status()), [200, 200]);

    wait_until("both requests are logged", || gateway.read_file("access.log").lines().count() == 2);
    let mut lines: Vec<Value> =
        gateway.read_file("access.log").lines().map(|line| line.parse().unwrap()).collect();
    lines.sort_by_key(|line| line["method"].to_string());
    assert_has_fields(&lines[0], json!({ "queue_ms": 0.0, "request_bytes": 0 }));
    assert_has_fields(&lines[1], json!({ "request_bytes": 5 }));
    assert!(lines[1]["class"].as_str().unwrap().starts_with("POST /"));
    let [queue_ms, upstream_ms, duration_ms] =
        ["queue_ms", "upstream_ms", "duration_ms"].map(|key| lines[1][key].as_f64().unwrap());
    assert!(queue_ms > 0.0 && upstream_ms > 0.0 && queue_ms + upstream_ms <= duration_ms + 0.001);

    assert_eq!(gateway.get_metric("responses_total", r#"route="web",status="200""#), 2.0);
    assert_eq!(gateway.get_metric("upstream_duration_seconds_count", "web"), 2.0);
    let queue_seconds = gateway.get_metric("queue_duration_seconds_sum", "web");
    assert!((1000.0 * queue_seconds - queue_ms).abs() < 0.01, "{queue_seconds} {queue_ms}");
    let metrics = gateway.send_admin_get("/metrics", &[]).get_body_text();
    assert!(
        metrics.contains("\nprocess_open_fds ") && metrics.contains("\nprocess_cpu_seconds_total ")
    );
}
