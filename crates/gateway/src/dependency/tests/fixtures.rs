//! Fixtures for the dependency tests.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use seawall_test_support::wait_until_async;
use tokio::net::TcpListener;
use tokio::task::{JoinSet, spawn_local};

use crate::dependency::Dependency;

/// Stays below the ephemeral port range, because a database takes seconds to bind its port.
pub(super) fn find_free_port() -> u16 {
    static NEXT_OFFSET: AtomicU32 = AtomicU32::new(0);
    let next_candidate =
        || 10_000 + (std::process::id() * 8 + NEXT_OFFSET.fetch_add(1, Relaxed)) % 20_000;
    let is_free = |port: &u16| std::net::TcpListener::bind(("127.0.0.1", *port)).is_ok();
    std::iter::repeat_with(|| next_candidate() as u16).find(is_free).unwrap()
}

/// An active dependency, and the ports of its two proxies.
pub(super) struct DependencyFixture {
    pub dependency: Arc<Dependency>,
    pub primary_port: u16,
    pub replica_port: u16,
    tasks: JoinSet<()>,
}

pub(super) fn build_dependency(settings: &str, previous: Option<&Dependency>) -> Arc<Dependency> {
    let settings = toml::from_str(&format!("every = '100ms'\ntimeout = '3s'\n{settings}"));
    Arc::new(Dependency::build("test", &settings.unwrap(), previous).unwrap())
}

impl DependencyFixture {
    pub(super) async fn new(nodes: &[String], extra_settings: &str) -> Self {
        let ports = "primary = '127.0.0.1:1'\nreplicas = '127.0.0.1:2'";
        let dependency =
            build_dependency(&format!("nodes = {nodes:?}\n{ports}\n{extra_settings}"), None);
        let mut bound_ports = Vec::new();
        for (_, proxy) in dependency.list_listeners() {
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            bound_ports.push(listener.local_addr().unwrap().port());
            spawn_local(async move {
                while let Ok((client, _)) = listener.accept().await {
                    spawn_local(proxy.clone().serve(client.into()));
                }
            });
        }
        let mut tasks = JoinSet::new();
        tasks.spawn_local(dependency.clone().activate());
        Self { dependency, primary_port: bound_ports[0], replica_port: bound_ports[1], tasks }
    }

    pub(super) fn reload(&mut self, settings: &str) {
        self.dependency = build_dependency(settings, Some(&self.dependency));
        self.tasks = JoinSet::new();
        self.tasks.spawn_local(self.dependency.clone().activate());
    }

    /// Waits until the status has `expected` at the JSON pointer `pointer`.
    pub(super) async fn wait_for_status(
        &self,
        pointer: &str,
        expected: impl Into<serde_json::Value>,
    ) {
        let expected = expected.into();
        let get_status = || serde_json::json!(self.dependency.get_status());
        wait_until_async(&format!("{pointer} is {expected}"), async || {
            get_status().pointer(pointer) == Some(&expected)
        })
        .await;
    }
}

/// A server process. `Drop` sends it `stop_signal` and reaps it.
pub(super) struct ChildGuard {
    pub child: Child,
    pub stop_signal: rustix::process::Signal,
}

impl Drop for ChildGuard {
    fn drop(&mut self) {
        let pid = rustix::process::Pid::from_child(&self.child);
        _ = rustix::process::kill_process(pid, self.stop_signal);
        _ = self.child.wait();
    }
}

/// Drops root privileges for `script`, because a database refuses to run as root.
pub(super) fn create_unprivileged_command(script: &str, directory: &std::path::Path) -> Command {
    const NOBODY_ID: u32 = 65534;
    let mut command = Command::new("sh");
    let path = "PATH=$PATH:/usr/sbin:$(ls -d /usr/lib/postgresql/*/bin | tail -1)";
    command.args(["-c", &format!("{path}; {script}")]).current_dir(directory);
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    if rustix::process::geteuid().is_root() {
        std::os::unix::fs::chown(directory, Some(NOBODY_ID), Some(NOBODY_ID)).unwrap();
        command.uid(NOBODY_ID).gid(NOBODY_ID);
    }
    command
}
