//! Incidents on real sockets: the right first finding appears, stays, and clears.
//!
//! This is a test target of its own, because a browser beside it would cause real slowdowns.

mod scene;

use std::io::Write;
use std::time::{Duration, Instant};

use rustix::process::Signal;
use serde_json::Value;

use scene::{Conditions, Flow, Scene};
use seawall_test_support::{
    Gateway, Latch, MockUpstream, RawConnection, build_seawall_command, capture_stdout,
    run_concurrently, wait_until,
};

/// The targets are 5 s and 15 s. The policy's own tests hold them exactly, and these allow for a
/// busy machine. Run with `--nocapture` to see the measured times.
const MAX_DETECTION_TIME: Duration = Duration::from_secs(10);
const MAX_CLEARING_TIME: Duration = Duration::from_secs(25);
/// Longer than an alert outlasts its condition.
const STEADY_TIME: Duration = Duration::from_secs(8);
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const WARM_UP_REQUEST_COUNT: f64 = 200.0;
const CONCURRENT_INCIDENT_COUNT: usize = 8;

/// The test that saturates a core must not run beside the other.
static MACHINE_LOCK: parking_lot::Mutex<()> = parking_lot::Mutex::new(());

struct Incident {
    name: &'static str,
    begin: fn(&mut Scene),
    /// What to undo besides the conditions of the service and of its traffic.
    end: fn(&mut Scene),
    cause: &'static str,
    description: &'static str,
}

impl Incident {
    const fn new(
        name: &'static str,
        cause: &'static str,
        description: &'static str,
        begin: fn(&mut Scene),
    ) -> Self {
        Self { name, begin, end: |_| {}, cause, description }
    }

    const fn with_end(self, end: fn(&mut Scene)) -> Self {
        Self { end, ..self }
    }
}

fn add_flow(scene: &Scene, path: &'static str, rate: f64, address: Option<&'static str>) {
    scene.update(|conditions| conditions.flows.push(Flow { path, rate, address }));
}

fn delay_requests(scene: &Scene, prefix: &'static str, millis: u64) {
    scene.update(|conditions| conditions.delay = Some((prefix, Duration::from_millis(millis))));
}

fn undo_change(scene: &mut Scene) {
    run_ctl(&scene.gateway, "undo");
}

const INCIDENTS: [Incident; 24] = [
    Incident::new("throttling service", "upstream_failing", "of requests fail at app", |scene| {
        scene.update(|conditions| conditions.success_status = 429)
    }),
    Incident::new(
        "surge",
        "upstream_overloaded",
        "app has more requests than it can take",
        |scene| {
            add_flow(scene, "/items", 180.0, None);
            add_flow(scene, "/search", 120.0, None);
        },
    ),
    Incident::new("frozen", "upstream_unresponsive", "app has stopped responding", |scene| {
        scene.update(|conditions| conditions.is_frozen = true)
    }),
    Incident::new(
        "stalled bodies",
        "upstream_unresponsive",
        "app has stopped responding",
        |scene| scene.update(|conditions| conditions.stalls_bodies = true),
    ),
    Incident::new("hanging endpoint", "endpoints_lost", "1 of 3 endpoints", |scene| {
        scene.update(|conditions| {
            conditions.hanging_endpoint = Some(0);
            conditions.flows = vec![Flow { path: "/items", rate: 15.0, address: None }];
        })
    }),
    Incident::new("slow database", "upstream_slow", "app is slower than its baseline", |scene| {
        scene.update(|conditions| conditions.service_time *= 10)
    }),
    Incident::new("slow network", "upstream_slow", "app is slower than its baseline", |scene| {
        delay_requests(scene, "/", 300)
    }),
    Incident::new("hanging path", "class_hanging", "GET /search hangs at app", |scene| {
        delay_requests(scene, "/search", 60_000)
    }),
    Incident::new("slow path", "class_slow", "slower than its baseline for GET /search", |scene| {
        delay_requests(scene, "/search", 500)
    }),
    Incident::new("failing path", "class_failing", "for GET /search fail at app", |scene| {
        scene.update(|conditions| conditions.failures = Some(("/search", 5)))
    }),
    Incident::new("scraper", "heavy_caller", "one caller, 203.0.113.9, overloads app", |scene| {
        add_flow(scene, "/items", 300.0, Some("203.0.113.9"))
    }),
    Incident::new("bad deploy", "upstream_failing", "of requests fail at app", |scene| {
        scene.update(|conditions| conditions.failures = Some(("/", 5)))
    }),
    Incident::new(
        "quiet critical route",
        "critical_route_failing",
        "critical route checkout",
        |scene| scene.update(|conditions| conditions.failures = Some(("/checkout", 2))),
    ),
    Incident::new("dead endpoint", "endpoints_lost", "app has 1 of 3 endpoints out", |scene| {
        scene.update(|conditions| conditions.dead_endpoints = vec![0])
    }),
    Incident::new("dead zone", "endpoints_lost", "zone a is down", |scene| {
        scene.update(|conditions| conditions.dead_endpoints = vec![0, 1])
    }),
    Incident::new("dead upstream", "upstream_down", "app has 3 of 3 endpoints out", |scene| {
        scene.update(|conditions| conditions.dead_endpoints = vec![0, 1, 2])
    }),
    Incident::new("dead database", "dependency_down", "db is down", |scene| scene.database = None)
        .with_end(|scene| {
            scene.database = Some(MockUpstream::with_name_at(scene.database_address, "db"))
        }),
    Incident::new(
        "expensive caller",
        "heavy_caller",
        "one caller, 203.0.113.9, overloads app",
        |scene| add_flow(scene, "/report", 20.0, Some("203.0.113.9")),
    ),
    Incident::new(
        "denied clients",
        "clients_denied",
        "an override denies almost every client",
        |scene| assert!(run_ctl(&scene.gateway, "deny 0.0.0.0/0").contains("EVERY IPv4 client")),
    )
    .with_end(undo_change),
    Incident::new("degraded route", "route_degraded", "web is off for 50% of callers", |scene| {
        drop(run_ctl(&scene.gateway, "degrade web 50%"))
    })
    .with_end(undo_change),
    Incident::new("rejected reload", "reload_rejected", "the last reload was rejected", |scene| {
        scene.gateway.write_config(&scene.config.replace("upstream.app", "upstream.shop"));
        scene.gateway.send_signal(Signal::HUP);
    })
    .with_end(|scene| scene.gateway.reload_config(&scene.config)),
    Incident::new(
        "connection limit",
        "gateway_descriptors",
        "has run out of connections",
        |scene| {
            scene.idle_connections = (0..5).map(|_| scene.gateway.connect()).collect();
            for connection in &mut scene.idle_connections {
                connection.send_request("GET /items", &[]);
            }
            scene.gateway.reload_config(&format!("clients.max_connections = 5\n{}", scene.config));
        },
    )
    .with_end(|scene| scene.gateway.reload_config(&scene.config)),
    Incident::new("dead gateway", "gateway_lost", "has stopped without draining", |scene| {
        scene.other_gateway = None
    })
    .with_end(|scene| scene.other_gateway = Some(Gateway::start(&scene.config))),
    Incident::new("frozen Redis", "redis_down", "Redis does not respond", |scene| {
        scene.redis.servers[0].suspend()
    })
    .with_end(|scene| scene.redis.servers[0].resume()),
];

fn run_ctl(gateway: &Gateway, arguments: &str) -> String {
    let mut command = build_seawall_command();
    capture_stdout(
        command.current_dir(gateway.resolve_path("")).arg("ctl").args(arguments.split(' ')),
    )
}

/// Polls the findings until `is_done`, and returns the elapsed time, or the findings at `timeout`.
/// A lack of CPU is left out, because it is real on a busy machine.
fn poll_findings(
    gateway: &Gateway,
    timeout: Duration,
    is_done: impl Fn(&[Value]) -> bool,
) -> Result<Duration, Vec<Value>> {
    let started_at = Instant::now();
    loop {
        let mut findings = gateway.list_findings();
        findings.retain(|finding| finding["cause"] != "gateway_cpu");
        if is_done(&findings) {
            return Ok(started_at.elapsed());
        }
        if started_at.elapsed() > timeout {
            return Err(findings);
        }
        std::thread::sleep(POLL_INTERVAL);
    }
}

fn start_warm_scene(incident: &Incident) -> Scene {
    let mut scene = Scene::start();
    if incident.cause == "gateway_lost" {
        scene.other_gateway = Some(Gateway::start(&scene.config));
    }
    wait_until("the gateway has a baseline", || {
        std::thread::sleep(POLL_INTERVAL);
        scene.gateway.get_metric("requests_total", "served") >= WARM_UP_REQUEST_COUNT
    });
    scene
}

fn run_incident(incident: &Incident) -> Result<(), String> {
    let name = incident.name;
    let describe =
        |phase: &str, findings: Vec<Value>| format!("{name}: {phase}: {:#}", Value::from(findings));
    let mut scene = start_warm_scene(incident);
    poll_findings(&scene.gateway, MAX_CLEARING_TIME, <[Value]>::is_empty)
        .map_err(|findings| describe("a finding before the incident", findings))?;

    (incident.begin)(&mut scene);
    let is_right = |findings: &[Value]| {
        findings.first().is_some_and(|first| {
            first["cause"] == incident.cause
                && first["what"].as_str().unwrap().contains(incident.description)
        })
    };
    let detection_time = poll_findings(&scene.gateway, MAX_DETECTION_TIME, is_right)
        .map_err(|findings| describe("not detected", findings))?;
    if poll_findings(&scene.gateway, STEADY_TIME, |findings| !is_right(findings)).is_ok() {
        return Err(describe("not steady", scene.gateway.list_findings()));
    }
    let status_text = run_ctl(&scene.gateway, "status");
    let diagnosis = status_text.split("\n\n").next().unwrap();
    let mut headlines =
        diagnosis.lines().filter(|line| !line.starts_with(' ') && !line.contains("short of CPU"));
    assert!(headlines.next().unwrap().contains(incident.description), "{diagnosis}");
    assert!(diagnosis.contains("  Since ") && diagnosis.contains(": seawall "), "{diagnosis}");

    scene.update(|conditions| *conditions = Conditions::default());
    (incident.end)(&mut scene);
    let clearing_time = poll_findings(&scene.gateway, MAX_CLEARING_TIME, <[Value]>::is_empty)
        .map_err(|findings| describe("not cleared", findings))?;
    wait_until(&format!("all is well after {name}"), || {
        run_ctl(&scene.gateway, "status").starts_with("All is well.")
    });
    println!(
        "{name}: detected in {detection_time:.1?}, cleared in {clearing_time:.1?}\n{diagnosis}\n"
    );
    Ok(())
}

#[test]
fn each_incident_has_the_right_first_finding_while_it_lasts() {
    let _machine_guard = MACHINE_LOCK.lock();
    let mut failures = Vec::new();
    for incidents in INCIDENTS.chunks(CONCURRENT_INCIDENT_COUNT) {
        let results = run_concurrently(incidents.len(), |index| run_incident(&incidents[index]));
        failures.extend(results.into_iter().filter_map(Result::err));
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn a_saturated_worker_is_reported_as_a_lack_of_cpu() {
    let _machine_guard = MACHINE_LOCK.lock();
    let gateway = Gateway::start("workers = 1\n[[route]]\nrespond = {}");
    let mut writer = RawConnection::connect_tcp(gateway.address);
    let mut reader = writer.try_clone().unwrap();
    let has_finding =
        || gateway.list_findings().iter().any(|finding| finding["cause"] == "gateway_cpu");
    let stop_latch = Latch::default();
    let writer_latch = stop_latch.clone();
    std::thread::spawn(move || std::io::copy(&mut reader, &mut std::io::sink()));
    std::thread::spawn(move || {
        let requests = "GET / HTTP/1.1\r\nHost: a\r\n\r\n".repeat(100);
        while !writer_latch.is_open() && writer.write_all(requests.as_bytes()).is_ok() {}
        writer.shutdown(std::net::Shutdown::Both)
    });
    wait_until("the finding appears", has_finding);
    assert_eq!(gateway.get("/").get_status(), 200);
    stop_latch.open();
    wait_until("the finding clears", || !has_finding());
}
