//! Real Redis servers on loopback, for tests.
//!
//! `REDIS_SERVER` names the server binary, such as `valkey-server`. The default is `redis-server`.

use std::fs;
use std::net::TcpListener;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use crate::wait_until;

/// The password that every server requires.
pub const PASSWORD: &str = "s3cret";

const TLS_CONFIG: &str = "tls-cert-file cert\ntls-key-file key\ntls-ca-cert-file cert\n\
    tls-auth-clients no\ntls-replication yes\ntls-cluster yes";

fn find_free_port() -> u16 {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}

/// A self-signed certificate for 127.0.0.1, with its private key.
pub struct SelfSignedCertificate {
    directory: TempDir,
}

impl Default for SelfSignedCertificate {
    fn default() -> Self {
        Self::new()
    }
}

impl SelfSignedCertificate {
    /// Generates the certificate and its key in a temporary directory.
    pub fn new() -> Self {
        let generated = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join("cert"), generated.cert.pem()).unwrap();
        fs::write(directory.path().join("key"), generated.signing_key.serialize_pem()).unwrap();
        Self { directory }
    }

    /// Returns the path of the certificate, in PEM format.
    pub fn get_certificate_path(&self) -> PathBuf {
        self.directory.path().join("cert")
    }

    /// Copies the files `cert` and `key` into `target_directory`.
    pub fn copy_to(&self, target_directory: &Path) {
        for name in ["cert", "key"] {
            fs::copy(self.directory.path().join(name), target_directory.join(name)).unwrap();
        }
    }
}

/// One server process. `Drop` kills it.
pub struct RedisServer {
    /// The plaintext port.
    pub port: u16,
    /// The port for clients and other nodes: the TLS port if there is one, and otherwise `port`.
    pub service_port: u16,
    /// Replaces `{extra_port}` in the config. The Cluster bus uses it.
    extra_port: u16,
    process: Child,
    directory: TempDir,
}

impl RedisServer {
    /// `config` consists of `redis.conf` lines.
    pub fn start(config: &str) -> Self {
        Self::start_with_tls(None, config)
    }

    fn start_with_tls(tls: Option<&SelfSignedCertificate>, config: &str) -> Self {
        // Another process may bind a port between `find_free_port` and the start of Redis.
        for _ in 0..5 {
            let port = find_free_port();
            let extra_port = find_free_port();
            let directory = tempfile::tempdir().unwrap();
            let mut config = config.replace("{extra_port}", &extra_port.to_string());
            let mut service_port = port;
            if let Some(certificate) = tls {
                service_port = find_free_port();
                certificate.copy_to(directory.path());
                config = format!("tls-port {service_port}\n{TLS_CONFIG}\n{config}");
            }
            let base_config =
                format!("bind 127.0.0.1\nport {port}\nrequirepass {PASSWORD}\nlogfile log");
            fs::write(directory.path().join("conf"), format!("{base_config}\n{config}\n")).unwrap();
            let process = spawn_server(&directory);
            let mut server = Self { port, service_port, extra_port, process, directory };
            if server.wait_for_startup() {
                return server;
            }
        }
        panic!("redis-server failed to start with config: {config}");
    }

    /// Returns `false` if the process exits before it is ready.
    fn wait_for_startup(&mut self) -> bool {
        let mut has_exited = false;
        wait_until("Redis starts", || {
            has_exited = self.process.try_wait().unwrap().is_some();
            let log = fs::read_to_string(self.directory.path().join("log")).unwrap_or_default();
            has_exited || log.contains("Ready to accept") || log.contains("Sentinel ID")
        });
        !has_exited
    }

    /// Runs `command` through `redis-cli`, and returns its trimmed output.
    pub fn run_command(&self, command: &str) -> String {
        let mut cli = Command::new("redis-cli");
        cli.env("REDISCLI_AUTH", PASSWORD).args(["-h", "127.0.0.1", "-p", &self.port.to_string()]);
        let output = cli.args(command.split(' ')).output().expect("redis-cli is installed");
        String::from_utf8_lossy(&output.stdout).trim().into()
    }

    /// Sends SIGSTOP, so the server keeps its connections open but does not respond.
    pub fn suspend(&self) {
        self.send_signal("STOP");
    }

    /// Sends SIGCONT.
    pub fn resume(&self) {
        self.send_signal("CONT");
    }

    fn send_signal(&self, signal: &str) {
        let command = format!("kill -{signal} {}", self.process.id());
        assert!(Command::new("sh").args(["-c", &command]).status().unwrap().success());
    }

    /// Sends SIGKILL and reaps the process.
    pub fn kill(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }

    /// Restarts on the same port, with the data of the last `SAVE`, or empty if there was none.
    pub fn restart(&mut self) {
        self.kill();
        wait_until("the port is free again", || {
            _ = fs::remove_file(self.directory.path().join("log"));
            self.process = spawn_server(&self.directory);
            self.wait_for_startup()
        });
    }
}

impl Drop for RedisServer {
    fn drop(&mut self) {
        self.kill();
    }
}

fn spawn_server(directory: &TempDir) -> Child {
    let config_path = directory.path().join("conf");
    let is_sentinel = fs::read_to_string(&config_path).unwrap().contains("sentinel monitor");
    let arguments: &[_] = if is_sentinel { &["--sentinel"] } else { &["--save", ""] };
    let binary = std::env::var_os("REDIS_SERVER").unwrap_or_else(|| "redis-server".into());
    let mut command = Command::new(&binary);
    command.arg(config_path).args(arguments).current_dir(directory).stdout(Stdio::null());
    command.spawn().unwrap_or_else(|error| panic!("cannot start {}: {error}", binary.display()))
}

/// The servers of one Redis deployment. All of them require `PASSWORD`.
pub struct Deployment {
    /// The connection URL, including the password.
    pub url: String,
    /// The certificate to trust, if the deployment uses TLS.
    pub ca_file: Option<PathBuf>,
    /// The servers, in the order that the constructor documents.
    pub servers: Vec<RedisServer>,
}

impl Deployment {
    /// The URL points to `servers[seed_index]`.
    fn new(
        tls: Option<&SelfSignedCertificate>,
        scheme_suffix: &str,
        servers: Vec<RedisServer>,
        seed_index: usize,
    ) -> Self {
        let RedisServer { service_port, directory, .. } = &servers[seed_index];
        let scheme = if tls.is_some() { "rediss" } else { "redis" };
        let url = format!("{scheme}{scheme_suffix}://:{PASSWORD}@127.0.0.1:{service_port}");
        Self { url, ca_file: tls.map(|_| directory.path().join("cert")), servers }
    }

    /// Starts a single server.
    pub fn start_standalone() -> Self {
        Self::new(None, "", vec![RedisServer::start("")], 0)
    }

    /// Starts a single server with a self-signed certificate.
    pub fn start_standalone_with_tls() -> Self {
        let certificate = SelfSignedCertificate::new();
        let tls = Some(&certificate);
        Self::new(tls, "", vec![RedisServer::start_with_tls(tls, "")], 0)
    }

    /// Starts a primary and its replica, in that order. The URL points to the primary.
    pub fn start_replicated() -> Self {
        Self::new(None, "", start_primary_and_replica(None), 0)
    }

    /// Starts a primary, its replica and a Sentinel, in that order.
    pub fn start_sentinel() -> Self {
        Self::start_sentinel_with_tls(None)
    }

    /// Like [`Self::start_sentinel`], with TLS if `tls` is set.
    pub fn start_sentinel_with_tls(tls: Option<&SelfSignedCertificate>) -> Self {
        let mut servers = start_primary_and_replica(tls);
        let primary_port = servers[0].service_port;
        let config = format!(
            "sentinel monitor main 127.0.0.1 {primary_port} 1\nsentinel auth-pass main {PASSWORD}"
        );
        let sentinel = RedisServer::start_with_tls(tls, &config);
        wait_until("the Sentinel has discovered the replica", || {
            sentinel.run_command("SENTINEL REPLICAS main").contains("master-link-status\nok")
        });
        servers.push(sentinel);
        let deployment = Self::new(tls, "+sentinel", servers, 2);
        Self { url: format!("{}/main?sentinel_password={PASSWORD}", deployment.url), ..deployment }
    }

    /// Starts a Cluster of `shard_count` primaries without replicas.
    pub fn start_cluster(shard_count: usize) -> Self {
        Self::start_replicated_cluster(None, shard_count, 0)
    }

    /// Starts the primaries, then the replicas of the first one. The URL lists only that primary.
    pub fn start_replicated_cluster(
        tls: Option<&SelfSignedCertificate>,
        shard_count: usize,
        replica_count: usize,
    ) -> Self {
        // `CLUSTER SLOTS` lists a replica only after it has applied a command, such as a ping.
        let config = format!(
            "cluster-enabled yes\ncluster-port {{extra_port}}\nmasterauth {PASSWORD}\n\
             repl-diskless-sync no\nrepl-ping-replica-period 1"
        );
        let start_node = |_| RedisServer::start_with_tls(tls, &config);
        let servers: Vec<_> = (0..shard_count + replica_count).map(start_node).collect();
        let seed @ RedisServer { service_port, extra_port, .. } = &servers[0];
        for (index, server) in servers.iter().enumerate() {
            if index < shard_count {
                let first_slot = index * 16384 / shard_count;
                let last_slot = (index + 1) * 16384 / shard_count - 1;
                server.run_command(&format!("CLUSTER ADDSLOTSRANGE {first_slot} {last_slot}"));
            }
            server.run_command(&format!("CLUSTER MEET 127.0.0.1 {service_port} {extra_port}"));
        }
        wait_until("the Cluster state is ok", || {
            servers
                .iter()
                .all(|server| server.run_command("CLUSTER INFO").contains("cluster_state:ok"))
        });
        for replica in &servers[shard_count..] {
            let command = format!("CLUSTER REPLICATE {}", seed.run_command("CLUSTER MYID"));
            wait_until("the replica has discovered its primary", || {
                replica.run_command(&command) == "OK"
            });
            wait_for_replication(seed, replica);
            let replica_id = replica.run_command("CLUSTER MYID");
            // A node that has not met the replica would never learn of its promotion.
            wait_until("every node lists the replica", || {
                servers
                    .iter()
                    .all(|server| server.run_command("CLUSTER SLOTS").contains(&replica_id))
            });
        }
        Self::new(tls, "+cluster", servers, 0)
    }
}

fn start_primary_and_replica(tls: Option<&SelfSignedCertificate>) -> Vec<RedisServer> {
    let primary = RedisServer::start_with_tls(tls, "repl-diskless-sync no");
    let config = format!("replicaof 127.0.0.1 {}\nmasterauth {PASSWORD}", primary.service_port);
    let replica = RedisServer::start_with_tls(tls, &config);
    wait_for_replication(&primary, &replica);
    vec![primary, replica]
}

fn wait_for_replication(primary: &RedisServer, replica: &RedisServer) {
    wait_until("the replica is online", || {
        primary.run_command("INFO").contains("state=online")
            && replica.run_command("INFO").contains("master_link_status:up")
    });
}
