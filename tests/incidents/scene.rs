//! A gateway between open-loop clients and a service whose faults a test controls.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpSocket;
use tokio::sync::{Semaphore, oneshot};
use tokio::task::JoinSet;
use tokio::time::{MissedTickBehavior, interval, sleep, timeout};

use seawall_test_support::redis::Deployment;
use seawall_test_support::{
    Gateway, MockUpstream, RawConnection, allocate_address, build_response,
};

const WORKER_COUNT: usize = 4;
const TICK: Duration = Duration::from_millis(10);
const CLIENT_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub(crate) struct Flow {
    pub path: &'static str,
    pub rate: f64,
    /// Without one, each request has a random address.
    pub address: Option<&'static str>,
}

/// By default the service can take 200 requests per second, and gets 42.
#[derive(Clone)]
pub(crate) struct Conditions {
    pub flows: Vec<Flow>,
    pub service_time: Duration,
    pub success_status: u16,
    pub is_frozen: bool,
    /// Whether each response stops after the first byte of its body.
    pub stalls_bodies: bool,
    pub dead_endpoints: Vec<usize>,
    /// It accepts requests, and sends no response.
    pub hanging_endpoint: Option<usize>,
    /// Requests with this prefix wait for this long, without a worker.
    pub delay: Option<(&'static str, Duration)>,
    /// Of every five requests with this prefix, this many fail.
    pub failures: Option<(&'static str, u32)>,
}

impl Default for Conditions {
    fn default() -> Self {
        let flows = [("/items", 25.0), ("/search", 15.0), ("/checkout", 2.0)];
        Self {
            flows: flows.map(|(path, rate)| Flow { path, rate, address: None }).into(),
            service_time: Duration::from_millis(20),
            success_status: 200,
            is_frozen: false,
            stalls_bodies: false,
            dead_endpoints: Vec::new(),
            hanging_endpoint: None,
            delay: None,
            failures: None,
        }
    }
}

struct Service {
    conditions: Mutex<Conditions>,
    workers: Semaphore,
    matched_count: Mutex<u32>,
}

pub(crate) struct Scene {
    pub gateway: Gateway,
    pub config: String,
    pub database_address: SocketAddr,
    pub database: Option<MockUpstream>,
    pub redis: Deployment,
    pub other_gateway: Option<Gateway>,
    pub idle_connections: Vec<RawConnection>,
    service: Arc<Service>,
    _stop_sender: oneshot::Sender<()>,
}

impl Scene {
    pub(crate) fn start() -> Self {
        let endpoints = [(); 3].map(|()| allocate_address());
        let [first, second, third] = endpoints;
        let database_address = allocate_address();
        let database = Some(MockUpstream::with_name_at(database_address, "db"));
        let redis = Deployment::start_standalone();
        let config = format!(
            "workers = 1
            trusted_proxies = '127.0.0.0/8'
            redis.url = '{}'
            dependency.db.nodes = 'tcp://{database_address}'
            [upstream.app]
            endpoints = [
                {{ address = '{first}', zone = 'a' }},
                {{ address = '{second}', zone = 'a' }},
                {{ address = '{third}', zone = 'b' }},
            ]
            [[route]]
            name = 'checkout'
            path = '/checkout'
            upstream = 'app'
            priority = 'critical'
            [[route]]
            name = 'web'
            upstream = 'app'",
            redis.url
        );
        let gateway = Gateway::start(&config);
        let service = Arc::new(Service {
            conditions: Mutex::default(),
            workers: Semaphore::new(WORKER_COUNT),
            matched_count: Mutex::new(0),
        });
        let (stop_sender, stop_receiver) = oneshot::channel();
        let gateway_address = gateway.address;
        let thread_service = service.clone();
        std::thread::spawn(move || {
            tokio::runtime::LocalRuntime::new().unwrap().block_on(async {
                for (index, address) in endpoints.into_iter().enumerate() {
                    tokio::spawn(thread_service.clone().run_endpoint(index, address));
                }
                tokio::spawn(thread_service.send_traffic(gateway_address));
                let _ = stop_receiver.await;
            })
        });
        Self {
            gateway,
            config,
            database_address,
            database,
            redis,
            other_gateway: None,
            idle_connections: Vec::new(),
            service,
            _stop_sender: stop_sender,
        }
    }

    pub(crate) fn update(&self, change: impl FnOnce(&mut Conditions)) {
        change(&mut self.service.conditions.lock());
    }
}

impl Service {
    async fn run_endpoint(self: Arc<Self>, index: usize, address: SocketAddr) {
        let is_dead = || self.conditions.lock().dead_endpoints.contains(&index);
        loop {
            while is_dead() {
                sleep(TICK).await;
            }
            let socket = TcpSocket::new_v4().unwrap();
            socket.set_reuseaddr(true).unwrap();
            socket.bind(address).unwrap();
            let listener = socket.listen(1024).unwrap();
            let mut connections = JoinSet::new();
            while !is_dead() {
                if let Ok(Ok((stream, _))) = timeout(5 * TICK, listener.accept()).await {
                    connections.spawn(self.clone().serve_connection(index, stream));
                }
            }
        }
    }

    async fn serve_connection(
        self: Arc<Self>,
        index: usize,
        stream: tokio::net::TcpStream,
    ) -> Option<()> {
        let mut stream = BufReader::new(stream);
        loop {
            let mut head = String::new();
            while !head.ends_with("\r\n\r\n") {
                stream.read_line(&mut head).await.ok().filter(|&length| length > 0)?;
            }
            let mut buffer = [0];
            let status = tokio::select! {
                status = self.handle_request(index, head.split(' ').nth(1)?) => status,
                _ = stream.read(&mut buffer) => return None,
            };
            let mut response = build_response(status, &[], "ok");
            if self.conditions.lock().stalls_bodies {
                response.pop();
            }
            stream.write_all(&response).await.ok()?;
        }
    }

    async fn handle_request(&self, endpoint_index: usize, path: &str) -> u16 {
        let is_blocked = |conditions: &Conditions| {
            conditions.is_frozen || conditions.hanging_endpoint == Some(endpoint_index)
        };
        while is_blocked(&self.conditions.lock()) {
            sleep(5 * TICK).await;
        }
        let Conditions { service_time, delay, failures, success_status, .. } =
            self.conditions.lock().clone();
        if let Some((_, delay)) = delay.filter(|(prefix, _)| path.starts_with(prefix)) {
            sleep(delay).await;
        }
        let _worker = self.workers.acquire().await;
        sleep(if path == "/report" { 20 * service_time } else { service_time }).await;
        let Some((_, failure_count)) = failures.filter(|(prefix, _)| path.starts_with(prefix))
        else {
            return success_status;
        };
        let mut matched_count = self.matched_count.lock();
        *matched_count += 1;
        if *matched_count * 2 % 5 < failure_count { 500 } else { 200 }
    }

    async fn send_traffic(self: Arc<Self>, gateway_address: SocketAddr) {
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
        let mut rng = fastrand::Rng::with_seed(1);
        for tick in 0..u32::MAX {
            ticks.tick().await;
            for Flow { path, rate, address } in self.conditions.lock().flows.clone() {
                let count_until = |tick: u32| (f64::from(tick) * TICK.as_secs_f64() * rate) as u32;
                for _ in count_until(tick)..count_until(tick + 1) {
                    let address =
                        address.map_or_else(|| format!("10.0.{}.1", rng.u8(..)), Into::into);
                    // A failed GET would be retried.
                    let method = if path == "/checkout" { "POST" } else { "GET" };
                    let request = format!(
                        "{method} {path} HTTP/1.1\r\nHost: a\r\nConnection: close\r\nX-Forwarded-For: {address}\r\n\r\n"
                    );
                    tokio::spawn(timeout(CLIENT_TIMEOUT, async move {
                        let mut stream = tokio::net::TcpStream::connect(gateway_address).await?;
                        stream.write_all(request.as_bytes()).await?;
                        stream.read_to_end(&mut Vec::new()).await
                    }));
                }
            }
        }
    }
}
