//! The demo's upstream server.

use std::cell::Cell;
use std::convert::Infallible;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use http::Response;
use http_body_util::Full;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use tokio::net::TcpSocket;
use tokio::sync::Semaphore;
use tokio::task::{JoinHandle, JoinSet, spawn_local};
use tokio::time::sleep;

/// Models a typical service: a worker pool behind an unbounded queue, which does not cancel a
/// request when its client disconnects. Dropping it stops the server.
pub struct DemoUpstream {
    /// Listen address.
    pub address: SocketAddr,
    worker_permits: Rc<Semaphore>,
    accept_task: JoinHandle<()>,
}

impl DemoUpstream {
    /// Number of requests that are processed concurrently.
    pub const WORKER_COUNT: usize = 8;
    /// Default mean time for which a request occupies a worker.
    pub const SERVICE_TIME: Duration = Duration::from_millis(20);

    /// Starts the server on an ephemeral loopback port.
    pub fn start() -> io::Result<Self> {
        Self::start_at((Ipv4Addr::LOCALHOST, 0).into(), Rc::new(Cell::new(Self::SERVICE_TIME)))
    }

    /// `service_time` is the mean time for which a request occupies a worker.
    pub(super) fn start_at(
        address: SocketAddr,
        service_time: Rc<Cell<Duration>>,
    ) -> io::Result<Self> {
        let socket = TcpSocket::new_v4()?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        let listener = socket.listen(4096)?;
        let worker_permits = Rc::new(Semaphore::new(Self::WORKER_COUNT));
        let address = listener.local_addr()?;
        let permits = worker_permits.clone();
        let accept_task = spawn_local(async move {
            let mut connections = JoinSet::new();
            loop {
                let Ok((stream, _)) = listener.accept().await else {
                    sleep(Self::SERVICE_TIME).await;
                    continue;
                };
                while connections.try_join_next().is_some() {}
                let permits = permits.clone();
                let service_time = service_time.clone();
                let service =
                    service_fn(move |_| handle_request(permits.clone(), service_time.get()));
                connections.spawn_local(
                    http1::Builder::new().serve_connection(TokioIo::new(stream), service),
                );
            }
        });
        Ok(Self { address, worker_permits, accept_task })
    }
}

async fn handle_request(
    worker_permits: Rc<Semaphore>,
    mean_service_time: Duration,
) -> Result<Response<Full<Bytes>>, Infallible> {
    // A separate task keeps the request queued when the client disconnects.
    let task = spawn_local(async move {
        if let Ok(_permit) = worker_permits.acquire().await {
            // Uniform from 0.5 to 1.5 times the mean. The timer fires up to 1 ms late.
            let service_time = mean_service_time.mul_f64(0.5 + fastrand::f64());
            sleep(service_time - Duration::from_millis(1)).await;
        }
    });
    let _ = task.await;
    Ok(Response::new(Full::new(Bytes::from_static(b"thank you\n"))))
}

impl Drop for DemoUpstream {
    fn drop(&mut self) {
        self.accept_task.abort();
        self.worker_permits.close();
    }
}
