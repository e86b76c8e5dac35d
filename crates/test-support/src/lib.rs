//! Test support: a gateway process, a mock upstream, raw HTTP/1 connections and Redis servers.

#![warn(missing_docs)]

mod browser;
mod certificate_authority;
mod config_builder;
mod gateway;
mod mock_upstream;
mod nginx;
mod raw_connection;
pub mod redis;

use std::net::{Ipv4Addr, SocketAddr};
use std::process::{Child, Command};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Condvar, Mutex};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process_group};

pub use browser::Browser;
pub use certificate_authority::CertificateAuthority;
pub use config_builder::ConfigBuilder;
pub use gateway::{Gateway, GatewayFixture, build_seawall_command};
pub use mock_upstream::{MockUpstream, build_response};
pub use nginx::Nginx;
pub use raw_connection::{HttpMessage, RawConnection, Transport};

/// Timeout for any event that a test expects. It is long enough for a heavily loaded machine.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(30);

const POLL_INTERVAL: Duration = Duration::from_millis(5);
/// Longer, because an async condition usually opens a connection or runs a query.
const ASYNC_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Returns a loopback address that no other test uses, so a test can close it and bind it again.
pub fn allocate_address() -> SocketAddr {
    static NEXT_INDEX: AtomicU32 = AtomicU32::new(0);
    let pid = std::process::id();
    let index = NEXT_INDEX.fetch_add(1, Ordering::Relaxed);
    let ip =
        Ipv4Addr::new(127, 1 + (pid % 250) as u8, (index / 250) as u8, 1 + (index % 250) as u8);
    let port = 10_000 + (pid / 250 % 20_000) as u16;
    (ip, port).into()
}

/// Polls `condition` until it is true. Panics with `description` after [`TEST_TIMEOUT`].
#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    let started_at = Instant::now();
    while !condition() {
        assert!(
            started_at.elapsed() < TEST_TIMEOUT,
            "timed out after {TEST_TIMEOUT:?} waiting until {description}"
        );
        std::thread::sleep(POLL_INTERVAL);
    }
}

/// Like [`wait_until`], but yields to the tokio runtime between polls. The timeout also applies to
/// a `condition` that does not complete.
pub async fn wait_until_async(description: &str, mut condition: impl AsyncFnMut() -> bool) {
    let poll_loop = async {
        while !condition().await {
            tokio::time::sleep(ASYNC_POLL_INTERVAL).await;
        }
    };
    let result = tokio::time::timeout(TEST_TIMEOUT, poll_loop).await;
    assert!(result.is_ok(), "timed out after {TEST_TIMEOUT:?} waiting until {description}");
}

/// Starts `N` gateways with the same `config`, and waits until each is connected to `redis`.
pub fn start_fleet<const N: usize>(redis: &redis::Deployment, config: &str) -> [Gateway; N] {
    let gateways =
        [(); N].map(|()| Gateway::start(&format!("redis.url = '{}'\n{config}", redis.url)));
    for gateway in &gateways {
        gateway.wait_for_metric("redis_up", "", 1.0);
    }
    gateways
}

/// Calls `task` with each index below `thread_count`, each on its own thread. Returns the results
/// in index order.
pub fn run_concurrently<T: Send>(thread_count: usize, task: impl Fn(usize) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let task = &task;
        let threads: Vec<_> =
            (0..thread_count).map(|index| scope.spawn(move || task(index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// A one-shot latch that blocks threads until it is opened. Clones share their state.
#[derive(Clone, Default)]
pub struct Latch {
    state: Arc<LatchState>,
}

#[derive(Default)]
struct LatchState {
    is_open: Mutex<bool>,
    opened: Condvar,
}

impl Latch {
    /// Unblocks all current and future waiters.
    pub fn open(&self) {
        *self.state.is_open.lock().unwrap() = true;
        self.state.opened.notify_all();
    }

    /// Returns whether [`Self::open`] has been called.
    pub fn is_open(&self) -> bool {
        *self.state.is_open.lock().unwrap()
    }

    /// Blocks until the latch is open, or for at most [`TEST_TIMEOUT`].
    pub fn wait(&self) {
        let guard = self.state.is_open.lock().unwrap();
        drop(self.state.opened.wait_timeout_while(guard, TEST_TIMEOUT, |is_open| !*is_open));
    }
}

/// A child process that is killed and reaped on drop.
pub struct ChildGuard {
    /// The process handle.
    pub child: Child,
}

impl ChildGuard {
    /// Spawns `command`. Panics if that fails, which usually means the program is not installed.
    pub fn spawn(command: &mut Command) -> Self {
        let child = command
            .spawn()
            .unwrap_or_else(|error| panic!("cannot spawn {command:?}: {error}; run scripts/test"));
        Self { child }
    }

    /// Spawns `command` and waits until `address` accepts TCP connections.
    pub fn spawn_server(command: &mut Command, address: SocketAddr) -> Self {
        let server = Self::spawn(command);
        wait_until(&format!("the server listens on {address}"), || {
            std::net::TcpStream::connect(address).is_ok()
        });
        server
    }
}

impl Drop for ChildGuard {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Runs `command` and returns its standard output. Panics unless it exits successfully.
#[track_caller]
pub fn capture_stdout(command: &mut Command) -> String {
    let result = command
        .output()
        .unwrap_or_else(|error| panic!("cannot spawn {command:?}: {error}; run scripts/test"));
    let stderr = String::from_utf8_lossy(&result.stderr);
    assert!(result.status.success(), "{command:?} failed with {}: {stderr}", result.status);
    String::from_utf8_lossy(&result.stdout).into()
}

/// Returns a `curl` command that ignores `.curlrc` and proxies, with a timeout of 30 seconds.
pub fn build_curl_command() -> Command {
    let mut command = Command::new("curl");
    command.args(["-q", "-sS", "--noproxy", "*", "--max-time", "30"]);
    command
}

/// Kills a whole process group on drop.
pub struct ProcessGroupGuard {
    /// The group leader. See [`configure_process_group`].
    pub leader: ChildGuard,
}

impl Drop for ProcessGroupGuard {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.leader.child), Signal::KILL);
    }
}

/// Makes `command` the leader of a new process group, and discards its stdout and stderr.
pub fn configure_process_group(command: &mut Command) -> &mut Command {
    std::os::unix::process::CommandExt::process_group(command, 0)
        .stdout(std::process::Stdio::null())
        .stderr(std::process::Stdio::null())
}
