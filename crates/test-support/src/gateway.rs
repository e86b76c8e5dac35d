//! Runs the `seawall` binary in a temporary directory, and controls and inspects the process.

use std::fmt::Display;
use std::fs::{self, File};
use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::{Command, ExitStatus};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;
use tempfile::TempDir;

use super::{ChildGuard, ConfigBuilder, HttpMessage, RawConnection, allocate_address, wait_until};

/// Returns a command for the `seawall` binary under test, without arguments.
///
/// Cargo sets `CARGO_BIN_EXE_seawall` when it runs the integration tests of the root package.
pub fn build_seawall_command() -> Command {
    let path = std::env::var_os("CARGO_BIN_EXE_seawall");
    Command::new(path.expect("CARGO_BIN_EXE_seawall is not set; run the test with `cargo test`"))
}

/// The working directory and the listen addresses of a gateway, whether or not it is running.
pub struct GatewayFixture {
    /// Address of the proxy listener.
    pub address: SocketAddr,
    /// Address of the admin listener.
    pub admin_address: SocketAddr,
    directory: TempDir,
}

impl Default for GatewayFixture {
    fn default() -> Self {
        Self::new()
    }
}

impl GatewayFixture {
    /// Allocates two addresses and an empty temporary directory.
    pub fn new() -> Self {
        Self {
            address: allocate_address(),
            admin_address: allocate_address(),
            directory: TempDir::new().unwrap(),
        }
    }

    /// Returns the absolute path of `relative_path` in the working directory.
    pub fn resolve_path(&self, relative_path: &str) -> PathBuf {
        self.directory.path().join(relative_path)
    }

    /// Reads a file in the working directory. Returns an empty string if it cannot be read.
    pub fn read_file(&self, relative_path: &str) -> String {
        fs::read_to_string(self.resolve_path(relative_path)).unwrap_or_default()
    }

    /// Writes a file in the working directory, and creates its parent directories.
    pub fn write_file(&self, relative_path: &str, content: impl AsRef<[u8]>) {
        let path = self.resolve_path(relative_path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, content).unwrap();
    }

    /// Returns `config` with `admin` and `state_dir` added, and with `listen` and `workers` added
    /// unless it sets them.
    pub fn complete_config(&self, config: &str) -> String {
        let has_key = |key| config.lines().any(|line| line.trim_start().starts_with(key));
        let listen =
            if has_key("listen =") { "".into() } else { format!("listen = '{}'\n", self.address) };
        let workers = if has_key("workers =") { "" } else { "workers = 2\n" };
        format!("{listen}{workers}admin = '{}'\nstate_dir = 'state'\n{config}", self.admin_address)
    }

    /// Writes `config` to `seawall.toml`, after [`Self::complete_config`].
    pub fn write_config(&self, config: &str) {
        fs::write(self.resolve_path("seawall.toml"), self.complete_config(config)).unwrap();
    }

    /// Writes `config`, starts a gateway with it, and waits until that is ready.
    pub fn start(self, config: &str) -> Gateway {
        self.write_config(config);
        self.start_with_command(build_seawall_command().args(["run", "-c", "seawall.toml"]))
    }

    /// Spawns `command` in the working directory, and waits until the gateway is ready. Its output
    /// is redirected to the files `stdout` and `stderr`.
    pub fn start_with_command(self, command: &mut Command) -> Gateway {
        let stdout = File::create(self.resolve_path("stdout")).unwrap();
        let stderr = File::create(self.resolve_path("stderr")).unwrap();
        let process = ChildGuard::spawn(
            command.current_dir(self.resolve_path("")).stdout(stdout).stderr(stderr),
        );
        let mut gateway = Gateway { pid: process.child.id(), process, fixture: Some(self) };
        wait_until("the gateway is ready", || {
            let exit_status = gateway.process.child.try_wait().unwrap();
            assert!(exit_status.is_none(), "the gateway exited during startup: {exit_status:?}");
            gateway.read_log().contains("ready:")
        });
        gateway
    }
}

/// A running gateway process, which dereferences to its [`GatewayFixture`].
///
/// Dropping it kills the process, and fails the test if the log contains a panic.
pub struct Gateway {
    /// ID of the process that currently serves. A binary upgrade changes it.
    pub pid: u32,
    process: ChildGuard,
    /// `None` only after `crash` has taken it.
    fixture: Option<GatewayFixture>,
}

impl std::ops::Deref for Gateway {
    type Target = GatewayFixture;

    fn deref(&self) -> &GatewayFixture {
        self.fixture.as_ref().unwrap()
    }
}

impl Gateway {
    /// Starts a gateway with `config` in a new fixture, and waits until it is ready.
    pub fn start(config: &str) -> Self {
        GatewayFixture::new().start(config)
    }

    /// Starts a gateway that proxies every request to `endpoint`, with default settings.
    pub fn start_with_upstream(endpoint: &dyn Display) -> Self {
        ConfigBuilder::new(endpoint).start()
    }

    /// Opens a connection to the proxy listener.
    pub fn connect(&self) -> RawConnection {
        RawConnection::connect(self.address)
    }

    /// Sends a request without a body on a new connection, and returns the response.
    /// `request_line` omits the HTTP version, as in `GET /path`.
    pub fn send_request(&self, request_line: &str, headers: &[&str]) -> HttpMessage {
        self.connect().send_request(request_line, headers)
    }

    /// Sends a GET request for `path` on a new connection, and returns the response.
    pub fn get(&self, path: &str) -> HttpMessage {
        self.send_request(&format!("GET {path}"), &[])
    }

    /// Sends the bytes of `request` unmodified on a new connection, and returns the response.
    pub fn send_raw_request(&self, request: impl AsRef<[u8]>) -> HttpMessage {
        let mut connection = self.connect();
        connection.send_bytes(request);
        connection.read_response()
    }

    /// Returns the `http` URL of `path` on the proxy listener.
    pub fn format_url(&self, path: &str) -> String {
        format!("http://{}{path}", self.address)
    }

    /// Sends a GET request for `path` to the admin listener. It adds no token to `headers`.
    pub fn send_admin_get(&self, path: &str, headers: &[&str]) -> HttpMessage {
        RawConnection::connect(self.admin_address).send_request(&format!("GET {path}"), headers)
    }

    /// Reads the admin token from the state directory.
    pub fn read_admin_token(&self) -> String {
        self.read_file("state/admin-token").trim_start_matches('\u{feff}').trim().into()
    }

    /// Calls the admin API with the admin token. A null `body` is sent as an empty body.
    pub fn call_api(&self, request_line: &str, body: &Value) -> HttpMessage {
        let headers = [
            &format!("Authorization: Bearer {}", self.read_admin_token()),
            "Content-Type: application/json",
        ];
        let body = if body.is_null() { String::new() } else { body.to_string() };
        RawConnection::connect(self.admin_address).send_request_with_body(
            request_line,
            &headers,
            body.as_bytes(),
        )
    }

    /// Calls the admin API with an empty body, and parses the response body as JSON.
    pub fn call_api_json(&self, request_line: &str) -> Value {
        self.call_api(request_line, &Value::Null).get_body_text().parse().unwrap()
    }

    /// Returns the findings of the status, in the order of their rank.
    pub fn list_findings(&self) -> Vec<Value> {
        self.call_api_json("GET /api/status")["troubles"].as_array().unwrap().clone()
    }

    /// Returns the sum of the series of `seawall_{name}` whose label set contains the text
    /// `labels`, or `None` if there is none. Panics if `/metrics` does not declare the metric.
    #[track_caller]
    pub fn find_metric(&self, name: &str, labels: &str) -> Option<f64> {
        let exposition = self.send_admin_get("/metrics", &[]).get_body_text();
        let name = format!("seawall_{name}");
        let family =
            ["_count", "_sum", "_bucket"].iter().find_map(|suffix| name.strip_suffix(suffix));
        let is_declared = |family: &str| exposition.contains(&format!("# TYPE {family} "));
        assert!(is_declared(&name) || family.is_some_and(is_declared), "no metric is named {name}");
        let samples =
            exposition.lines().filter_map(|line| line.strip_prefix(&name)?.rsplit_once(' '));
        samples
            .filter(|(label_set, _)| {
                (label_set.is_empty() || label_set.starts_with('{')) && label_set.contains(labels)
            })
            .map(|(_, value)| value.parse::<f64>().unwrap())
            .reduce(|sum, value| sum + value)
    }

    /// Like [`Self::find_metric`], but panics if no series matches.
    #[track_caller]
    pub fn get_metric(&self, name: &str, labels: &str) -> f64 {
        let Some(value) = self.find_metric(name, labels) else {
            panic!("seawall_{name} has no series with the labels {labels:?}");
        };
        value
    }

    /// Waits until [`Self::find_metric`] returns `expected`.
    #[track_caller]
    pub fn wait_for_metric(&self, name: &str, labels: &str, expected: f64) {
        let description = format!("metric {name} with labels {labels:?} equals {expected}");
        wait_until(&description, || self.find_metric(name, labels) == Some(expected));
    }

    /// Returns everything that the gateway has written to stderr.
    pub fn read_log(&self) -> String {
        self.read_file("stderr")
    }

    /// Waits until the log contains `text`.
    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        wait_until(&format!("the log contains {text:?}"), || self.read_log().contains(text));
    }

    /// Runs `action`, then waits until the log contains a new occurrence of `text`.
    #[track_caller]
    pub fn run_and_wait_for_log(&self, text: &str, action: impl FnOnce()) {
        let previous_count = self.read_log().matches(text).count();
        action();
        wait_until(&format!("the log contains a new {text:?}"), || {
            self.read_log().matches(text).count() > previous_count
        });
    }

    /// Sends `signal` to the process `pid`, and ignores a failure.
    pub fn send_signal(&self, signal: Signal) {
        let _ = kill_process(Pid::from_raw(self.pid as i32).unwrap(), signal);
    }

    /// Writes `config`, sends SIGHUP, and waits until the reload has succeeded.
    #[track_caller]
    pub fn reload_config(&self, config: &str) {
        self.write_config(config);
        self.run_and_wait_for_log("config: reloaded", || self.send_signal(Signal::HUP));
    }

    /// Sends SIGUSR2, waits until the new process has taken over, and updates `pid`.
    pub fn upgrade_binary(&mut self) {
        self.run_and_wait_for_log("has taken over", || self.send_signal(Signal::USR2));
        self.pid = self.read_file("state/pid").trim().parse().unwrap();
    }

    /// Waits until the originally spawned process exits, even after a binary upgrade.
    pub fn wait_for_exit(&mut self) -> ExitStatus {
        wait_until("the gateway exits", || self.process.child.try_wait().unwrap().is_some());
        self.process.child.wait().unwrap()
    }

    /// Sends SIGKILL, and returns the fixture so that a gateway can restart with the same state.
    pub fn crash(mut self) -> GatewayFixture {
        self.send_signal(Signal::KILL);
        self.wait_for_exit();
        self.fixture.take().unwrap()
    }

    /// Returns the anonymous resident memory (`RssAnon`), which excludes the executable's pages.
    pub fn read_resident_bytes(&self) -> usize {
        let status = fs::read_to_string(format!("/proc/{}/status", self.pid)).unwrap();
        let line = status.lines().find(|line| line.starts_with("RssAnon")).unwrap();
        line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() * 1024
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        if self.pid != self.process.child.id() {
            self.send_signal(Signal::KILL);
        }
        if self.fixture.is_some() && std::thread::panicking() {
            eprintln!("gateway log:\n{}", self.read_log());
        } else if self.fixture.is_some() {
            assert!(!self.read_log().contains("panicked"), "{}", self.read_log());
        }
    }
}
