//! Open-loop clients in front of the proxy, and a simulated thread-pool service behind it.
//!
//! Like most services, it has an unbounded queue and completes requests whose client has
//! disconnected. Latency is measured from the scheduled send time, which avoids coordinated
//! omission. The first phase is a warm-up and is not scored.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep_until, timeout_at};

const CRITICAL_RATIO: f64 = 0.05;

#[derive(Clone, Copy)]
pub(crate) struct Phase {
    seconds: f64,
    rate: f64,
    worker_count: usize,
    service_ms: f64,
    /// Sigma of the log-normal service time.
    sigma: f64,
    /// The relative increase in service time per `worker_count` queued requests.
    contention_factor: f64,
}

impl Phase {
    /// Parses `SECONDS:RATE:WORKERS:SERVICE_MS:SPREAD:THRASH`.
    pub(crate) fn parse(text: &str) -> Self {
        let fields: Vec<f64> = text.split(':').map(crate::parse_number).collect();
        let [seconds, rate, worker_count, service_ms, sigma, contention_factor] = fields[..] else {
            panic!("invalid phase: {text}")
        };
        Self {
            seconds,
            rate,
            worker_count: worker_count as usize,
            service_ms,
            sigma,
            contention_factor,
        }
    }

    fn max_request_count(&self) -> f64 {
        self.seconds * self.worker_count as f64 * 1000.0 / self.service_ms
    }
}

struct Service {
    phase: Cell<Phase>,
    free_at: RefCell<Vec<Instant>>,
    rng: RefCell<fastrand::Rng>,
}

impl Service {
    /// Schedules a request on the next free worker, and returns its completion time.
    fn schedule_request(&self) -> Instant {
        let phase = self.phase.get();
        let now = Instant::now();
        let mut free_at = self.free_at.borrow_mut();
        free_at.resize(phase.worker_count, now);
        let worker = free_at.iter_mut().min().expect("at least one worker");
        let queued_per_worker =
            worker.saturating_duration_since(now).as_secs_f64() * 1000.0 / phase.service_ms;
        let mut rng = self.rng.borrow_mut();
        // Box-Muller transform.
        let normal =
            (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (std::f64::consts::TAU * rng.f64()).cos();
        let lognormal_factor = (phase.sigma * normal - phase.sigma.powi(2) / 2.0).exp();
        let slowdown = (1.0 + phase.contention_factor * queued_per_worker).min(10.0);
        *worker = (*worker).max(now)
            + Duration::from_secs_f64(phase.service_ms * lognormal_factor * slowdown / 1000.0);
        *worker
    }

    async fn serve_connection(self: Rc<Self>, mut proxy: TcpStream) -> std::io::Result<()> {
        let mut buffer = vec![0; 2048];
        while proxy.read(&mut buffer).await? > 0 {
            tokio::select! {
                () = sleep_until(self.schedule_request()) => {}
                _ = proxy.read(&mut buffer) => break,
            }
            proxy.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 6\r\n\r\norigin").await?;
        }
        Ok(())
    }
}

#[derive(Default)]
struct LoadStats {
    latencies_ms: Vec<f64>,
    refused_count: u32,
    critical_served: u32,
}

pub(crate) async fn run_scenario(
    proxy_port: u16,
    origin_port: u16,
    deadline_ms: u64,
    seed: u64,
    phases: Vec<Phase>,
) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let service = Rc::new(Service {
        phase: phases[0].into(),
        free_at: RefCell::default(),
        rng: rng.fork().into(),
    });
    let listener = crate::bind_listener(origin_port);
    let shared_service = service.clone();
    spawn_local(async move {
        while let Ok((stream, _)) = listener.accept().await {
            stream.set_nodelay(true).ok();
            spawn_local(shared_service.clone().serve_connection(stream));
        }
    });

    let deadline = Duration::from_millis(deadline_ms);
    let idle_connections = Rc::new(RefCell::new(Vec::new()));
    let stats = Rc::new(RefCell::new(LoadStats::default()));
    let mut offered = 0u32;
    let mut critical_offered = 0u32;
    let mut max_served = 0.0;
    let mut scheduled_at = Instant::now();
    for (index, phase) in phases.iter().enumerate() {
        service.phase.set(*phase);
        let phase_end = scheduled_at + Duration::from_secs_f64(phase.seconds);
        let is_scored = index > 0;
        let offered_before_phase = offered;
        while scheduled_at < phase_end {
            if scheduled_at > Instant::now() {
                sleep_until(scheduled_at).await;
            }
            let is_critical = rng.f64() < CRITICAL_RATIO;
            let user_id = rng.u32(..100_000);
            offered += u32::from(is_scored);
            critical_offered += u32::from(is_scored && is_critical);
            let idle_connections = idle_connections.clone();
            let stats = stats.clone();
            spawn_local(async move {
                let path = if is_critical { "/checkout" } else { "/feed" };
                let result = timeout_at(
                    scheduled_at + deadline,
                    send_request(proxy_port, path, user_id, &idle_connections),
                )
                .await;
                let mut stats = stats.borrow_mut();
                match result {
                    Ok(Some(true)) if is_scored => {
                        stats.latencies_ms.push(scheduled_at.elapsed().as_secs_f64() * 1000.0);
                        stats.critical_served += u32::from(is_critical);
                    }
                    Ok(Some(false)) if is_scored => stats.refused_count += 1,
                    _ => {}
                }
            });
            scheduled_at += Duration::from_secs_f64(-(1.0 - rng.f64()).ln() / phase.rate);
        }
        max_served += phase.max_request_count().min(f64::from(offered - offered_before_phase));
    }
    sleep_until(scheduled_at + deadline).await;

    let mut stats = stats.borrow_mut();
    stats.latencies_ms.sort_by(f64::total_cmp);
    let served = stats.latencies_ms.len();
    let quantile = |ratio: f64| {
        stats.latencies_ms.get((served as f64 * ratio) as usize).copied().unwrap_or(0.0)
    };
    println!(
        r#"{{"offered":{offered},"served":{served},"refused":{},"goodput":{:.4},"critical":{:.4},"p50_ms":{:.1},"p99_ms":{:.1}}}"#,
        stats.refused_count,
        served as f64 / max_served,
        f64::from(stats.critical_served) / f64::from(critical_offered),
        quantile(0.5),
        quantile(0.99),
    );
}

/// Returns whether the response came from the service, or `None` if the connection failed.
async fn send_request(
    port: u16,
    path: &str,
    user_id: u32,
    idle_connections: &RefCell<Vec<TcpStream>>,
) -> Option<bool> {
    let is_open = |stream: &TcpStream| {
        stream.try_read(&mut [0]).is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
    };
    let reused = std::iter::from_fn(|| idle_connections.borrow_mut().pop()).find(is_open);
    let mut stream = match reused {
        Some(stream) => stream,
        None => crate::connect_loopback(port).await.ok()?,
    };
    let request = format!("GET {path} HTTP/1.1\r\nHost: localhost\r\nX-User-Id: {user_id}\r\n\r\n");
    stream.write_all(request.as_bytes()).await.ok()?;
    let mut bytes = Vec::with_capacity(1024);
    while stream.read_buf(&mut bytes).await.ok()? > 0 {
        let mut headers = [httparse::EMPTY_HEADER; 32];
        let mut response = httparse::Response::new(&mut headers);
        let httparse::Status::Complete(head_length) = response.parse(&bytes).ok()? else {
            continue;
        };
        let find_header = |name: &str| {
            response.headers.iter().find(|header| header.name.eq_ignore_ascii_case(name))
        };
        let Some(length) = find_header("content-length") else {
            return (response.code != Some(200)).then_some(false);
        };
        if bytes.len() >= head_length + str::from_utf8(length.value).ok()?.parse::<usize>().ok()? {
            let is_closing = find_header("connection")
                .is_some_and(|header| header.value.eq_ignore_ascii_case(b"close"));
            if !is_closing {
                idle_connections.borrow_mut().push(stream);
            }
            return Some(response.code == Some(200) && &bytes[head_length..] == b"origin");
        }
    }
    None
}
