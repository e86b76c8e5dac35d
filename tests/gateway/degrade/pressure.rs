//! Degradation by route priority under CPU or connection pool pressure.

use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use crate::support::{
    ChildGuard, ConfigBuilder, Gateway, Latch, MockUpstream, build_response, wait_until,
};

fn start_gateway(upstream: &MockUpstream, pressure_keys: &str) -> Gateway {
    let format_route = |priority| {
        format!("[[route]]\npath = '/{priority}'\nupstream = 'app'\npriority = '{priority}'\n")
    };
    let routes = ["low", "normal", "critical"].map(format_route).concat();
    ConfigBuilder::new(upstream).global(&format!("[pressure]\n{pressure_keys}\n{routes}")).start()
}

/// Returns whether `/low` and `/normal` are served, and asserts that `/critical` is.
fn probe_routes(gateway: &Gateway) -> [bool; 2] {
    assert_eq!(gateway.get("/critical").get_status(), 200);
    ["/low", "/normal"].map(|path| gateway.get(path).get_status() == 200)
}

#[test]
fn routes_degrade_in_priority_order_as_a_gauge_rises_and_recover_when_it_falls() {
    let cpu_percent = Arc::new(AtomicU32::new(80));
    let handler_percent = cpu_percent.clone();
    let upstream = MockUpstream::new(move |_| {
        let value = handler_percent.load(Ordering::SeqCst);
        build_response(
            200,
            &[],
            format!("cpu{{part=\"other\"}} 100\ncpu{{part=\"app\"}} {value}\n"),
        )
    });
    let gauge = format!(
        "{{ url = 'http://{upstream}/metrics', metric = 'cpu{{part=\"app\"}}', full = 100 }}"
    );
    let gateway = start_gateway(&upstream, &format!("cpu_gauge = {gauge}"));
    wait_until("the low-priority route is degraded", || probe_routes(&gateway) == [false, true]);
    assert_eq!(gateway.get_metric("degraded_share", "/normal"), 0.0);
    cpu_percent.store(100, Ordering::SeqCst);
    wait_until("the normal-priority route is degraded", || {
        probe_routes(&gateway) == [false, false]
    });
    assert_eq!(gateway.get("/low").get_refusal(), (503, "under_pressure"));
    cpu_percent.store(0, Ordering::SeqCst);
    wait_until("every route is restored", || probe_routes(&gateway) == [true, true]);
}

#[test]
fn high_host_cpu_utilization_degrades_routes() {
    let upstream = MockUpstream::with_status(200);
    let gateway = start_gateway(&upstream, "cpu = 'host'");
    let core_count = std::fs::read_to_string("/proc/stat").unwrap().matches("\ncpu").count();
    let spawn_busy_loop = |_| {
        ChildGuard::spawn(Command::new("nice").args(["-n19", "sh", "-c", "while :; do :; done"]))
    };
    let _busy_loops: Vec<_> = (0..core_count).map(spawn_busy_loop).collect();
    wait_until("the low-priority route is degraded", || !probe_routes(&gateway)[0]);
}

#[test]
fn a_counter_of_cpu_seconds_is_read_as_its_rate() {
    let is_busy = Latch::default();
    let handler_is_busy = is_busy.clone();
    let busy_since = OnceLock::new();
    let exporter = MockUpstream::new(move |_| {
        let busy_seconds = match handler_is_busy.is_open() {
            true => busy_since.get_or_init(Instant::now).elapsed().as_secs_f64(),
            false => 0.0,
        };
        build_response(200, &[], format!("process_cpu_seconds_total {}\n", 12.5 + busy_seconds))
    });
    let upstream = MockUpstream::with_status(200);
    let gauge = format!("{{ url = 'http://{exporter}', metric = 'process_cpu_seconds_total' }}");
    let gateway = start_gateway(&upstream, &format!("cpu_gauge = {gauge}"));
    wait_until("the exporter was scraped eight times", || exporter.count_requests() >= 8);
    assert_eq!(gateway.get_metric("degraded_share", ""), 0.0);
    is_busy.open();
    wait_until("the low-priority route is degraded", || !probe_routes(&gateway)[0]);
}

#[test]
fn a_counter_of_events_is_an_error_and_degrades_nothing() {
    let exporter = MockUpstream::new(|_| {
        build_response(200, &[], "# TYPE checkouts counter\ncheckouts 5000\n")
    });
    let upstream = MockUpstream::with_status(200);
    let gateway = start_gateway(
        &upstream,
        &format!("pool_gauge = {{ url = 'http://{exporter}', metric = 'checkouts' }}"),
    );
    wait_until("the exporter was scraped three times", || exporter.count_requests() >= 3);
    assert_eq!(gateway.get_metric("degraded_share", ""), 0.0);
    gateway.wait_for_log("is a counter");
}
