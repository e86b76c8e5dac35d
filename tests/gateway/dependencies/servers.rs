//! Real PostgreSQL and MariaDB servers, and their command-line clients.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, channel};

use rustix::process::{Pid, Signal, geteuid, kill_process};
use serde_json::Value;
use socket2::{Domain, Socket, Type};
use tempfile::TempDir;

use crate::support::{
    CertificateAuthority, ChildGuard, Gateway, TEST_TIMEOUT, allocate_address, wait_until,
};

const NOBODY_ID: u32 = 65534;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Engine {
    Postgres,
    Mariadb,
}

/// A server with TLS, a superuser `root` without a password, and a user `probe` with one.
pub(super) struct Database {
    pub(super) address: SocketAddr,
    engine: Engine,
    process: ChildGuard,
    pub(super) directory: TempDir,
}

impl Database {
    fn spawn(engine: Engine, address: SocketAddr, script: &str) -> Self {
        let directory = TempDir::new().unwrap();
        CertificateAuthority::new()
            .write_certificate(&directory.path().join("server"), &address.ip().to_string());
        let mut command = Command::new("sh");
        let path = "PATH=$PATH:/usr/sbin:$(ls -d /usr/lib/postgresql/*/bin | tail -1)";
        command.args(["-c", &format!("{path}; {script}")]).current_dir(&directory);
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
        if geteuid().is_root() {
            std::os::unix::fs::chown(&directory, Some(NOBODY_ID), Some(NOBODY_ID)).unwrap();
            command.uid(NOBODY_ID).gid(NOBODY_ID);
        }
        let process = ChildGuard::spawn(&mut command);
        let database = Self { address, engine, process, directory };
        wait_until("the database accepts queries", || database.try_execute("SELECT 1").is_ok());
        database
    }

    fn spawn_postgres(init_command: &str, options: &str) -> Self {
        let address = allocate_address();
        let script = format!(
            "{init_command} -N -D data && cp server.pem data/server.crt \
             && install -m 600 server.key data/server.key \
             && printf 'host all probe all scram-sha-256\\nhost all,replication all all trust\\n' \
                > data/pg_hba.conf \
             && exec postgres -D data -F -l -h {} -p {} -k $PWD {options}",
            address.ip(),
            address.port()
        );
        Self::spawn(Engine::Postgres, address, &script)
    }

    pub(super) fn start_postgres(options: &str) -> Self {
        let database = Self::spawn_postgres("initdb -U root -A trust --no-locale", options);
        database.execute("CREATE USER probe PASSWORD 's3cret'");
        database
    }

    pub(super) fn start_postgres_replica(&self) -> Self {
        let backup = format!("pg_basebackup -R -c fast -d postgres://root@{}", self.address);
        Self::spawn_postgres(&backup, "")
    }

    /// The server resolves 127.0.0.2 as `client.test` from a hosts file, without DNS queries.
    pub(super) fn start_mariadb(options: &str) -> Self {
        let address = allocate_address();
        let common_options =
            "--no-defaults --datadir=$PWD/data --tmpdir=$PWD --innodb-log-file-size=4M";
        let server_id = address.ip().to_string().parse::<std::net::Ipv4Addr>().unwrap().to_bits();
        let script = format!(
            r#"echo "FLUSH PRIVILEGES;
                CREATE USER probe IDENTIFIED BY 's3cret';
                GRANT REPLICA MONITOR ON *.* TO probe;" > users.sql \
            && echo '127.0.0.2 client.test' > hosts && echo 'hosts: files' > nsswitch.conf \
            && mariadb-install-db {common_options} --auth-root-authentication-method=normal \
                --skip-test-db --extra-file=users.sql \
            && exec unshare -rm sh -c 'mount --bind hosts /etc/hosts \
                && mount --bind nsswitch.conf /etc/nsswitch.conf && exec "$0" "$@"' \
                mariadbd {common_options} --user=root --bind-address={} --port={} --socket=$PWD/socket \
                --server-id={server_id} --log-bin=log --ssl-cert=$PWD/server.pem \
                --ssl-key=$PWD/server.key {options}"#,
            address.ip(),
            address.port()
        );
        Self::spawn(Engine::Mariadb, address, &script)
    }

    pub(super) fn start_mariadb_replica(source: SocketAddr) -> Self {
        let replica = Self::start_mariadb("");
        replica.execute(&format!(
            "CHANGE MASTER TO MASTER_HOST='{}', MASTER_PORT={}, MASTER_USER='root'; START SLAVE",
            source.ip(),
            source.port()
        ));
        replica
    }

    pub(super) fn get_probe_url(&self) -> String {
        match self.engine {
            Engine::Postgres => format!("postgres://probe:s3cret@{}/postgres", self.address),
            Engine::Mariadb => format!("mysql://probe:s3cret@{}", self.address),
        }
    }

    /// The error contains the client's standard error.
    fn try_execute(&self, statement: &str) -> std::io::Result<String> {
        let flag = if self.engine == Engine::Postgres { "-c" } else { "-e" };
        let mut client = build_client(self.engine, self.address, "disable");
        let output = client.args([flag, statement]).output().expect("the client is installed");
        match output.status.success() {
            true => Ok(String::from_utf8_lossy(&output.stdout).trim().into()),
            false => {
                Err(std::io::Error::other(String::from_utf8_lossy(&output.stderr).into_owned()))
            }
        }
    }

    #[track_caller]
    pub(super) fn execute(&self, statement: &str) -> String {
        self.try_execute(statement).unwrap()
    }
}

impl Drop for Database {
    fn drop(&mut self) {
        // SIGQUIT makes PostgreSQL terminate its child processes too.
        if self.engine == Engine::Postgres {
            _ = kill_process(Pid::from_child(&self.process.child), Signal::QUIT);
            _ = self.process.child.wait();
        }
    }
}

/// `ssl_mode` applies only to PostgreSQL.
fn build_client(engine: Engine, address: SocketAddr, ssl_mode: &str) -> Command {
    let mut client = Command::new(if engine == Engine::Postgres { "psql" } else { "mariadb" });
    match engine {
        Engine::Postgres => client
            .args(["-XAtq", &format!("postgres://root@{address}/postgres?sslmode={ssl_mode}")]),
        Engine::Mariadb => client
            .args(["--no-defaults", "-BNn", "--skip-reconnect", "--force", "-uroot"])
            .args([format!("-h{}", address.ip()), format!("-P{}", address.port())]),
    };
    client
}

/// A command-line client that stays connected.
pub(super) struct SqlSession {
    process: ChildGuard,
    /// Standard output and standard error.
    lines: Receiver<String>,
}

impl SqlSession {
    pub(super) fn open(engine: Engine, address: SocketAddr, ssl_mode: &str) -> Self {
        let (reader, writer) = std::io::pipe().unwrap();
        let mut client = build_client(engine, address, ssl_mode);
        client.stdin(Stdio::piped()).stdout(writer.try_clone().unwrap()).stderr(writer);
        let (sender, lines) = channel();
        std::thread::spawn(move || {
            BufReader::new(reader)
                .lines()
                .map_while(Result::ok)
                .try_for_each(|line| sender.send(line))
        });
        let mut session = Self { process: ChildGuard::spawn(&mut client), lines };
        assert_eq!(session.query("SELECT 1"), "1");
        session
    }

    pub(super) fn send(&mut self, statement: &str) {
        writeln!(self.process.child.stdin.as_ref().unwrap(), "{statement};").unwrap();
    }

    /// Executes `statement` and returns the first line of its output.
    pub(super) fn query(&mut self, statement: &str) -> String {
        self.send(statement);
        self.lines.recv_timeout(TEST_TIMEOUT).expect("the client prints a result")
    }

    /// Sends SIGINT to the client, as Ctrl-C does.
    pub(super) fn interrupt(&self) {
        kill_process(Pid::from_child(&self.process.child), Signal::INT).unwrap();
    }

    #[track_caller]
    pub(super) fn wait_for_output(&self, text: &str) {
        while !self.lines.recv_timeout(TEST_TIMEOUT).expect(text).contains(text) {}
    }
}

/// Connects from 127.0.0.2. MariaDB exempts 127.0.0.1 from blocking.
pub(super) fn connect_as_other_host(target: SocketAddr) -> TcpStream {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::new(IpAddr::from([127, 0, 0, 2]), 0).into()).unwrap();
    socket.connect(&target.into()).unwrap();
    socket.into()
}

/// A TCP relay. While it is stalled, it discards bytes and keeps its connections open.
pub(super) struct Relay {
    pub(super) address: SocketAddr,
    is_stalled: Arc<AtomicBool>,
    listener: TcpListener,
}

impl Relay {
    pub(super) fn start(connect: impl Fn() -> TcpStream + Send + 'static) -> Self {
        let address = allocate_address();
        let listener = TcpListener::bind(address).unwrap();
        let acceptor = listener.try_clone().unwrap();
        let is_stalled = Arc::new(AtomicBool::new(false));
        let relay = Self { address, is_stalled: is_stalled.clone(), listener };
        std::thread::spawn(move || {
            for client in acceptor.incoming().map_while(Result::ok) {
                let server = connect();
                copy_in_thread(&client, &server, is_stalled.clone());
                copy_in_thread(&server, &client, is_stalled.clone());
            }
        });
        relay
    }

    pub(super) fn stall(&self) {
        self.is_stalled.store(true, Ordering::SeqCst);
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        _ = socket2::SockRef::from(&self.listener).shutdown(Shutdown::Both);
    }
}

fn copy_in_thread(source: &TcpStream, destination: &TcpStream, is_stalled: Arc<AtomicBool>) {
    let mut source = source.try_clone().unwrap();
    let mut destination = destination.try_clone().unwrap();
    std::thread::spawn(move || {
        let mut buffer = [0; 4096];
        while let Ok(length @ 1..) = source.read(&mut buffer) {
            if !is_stalled.load(Ordering::SeqCst) {
                _ = destination.write_all(&buffer[..length]);
            }
        }
        _ = destination.shutdown(Shutdown::Write);
    });
}

/// Returns the config of a dependency named `db`.
pub(super) fn format_dependency(urls: &[String], extra_keys: &str) -> String {
    format!("[dependency.db]\nnodes = {urls:?}\nevery = '100ms'\ntimeout = '10s'\n{extra_keys}\n")
}

/// Returns the value at the JSON `pointer` below `dependencies` in `/healthz`.
pub(super) fn get_health(gateway: &Gateway, pointer: &str) -> Value {
    let health: Value = gateway.send_admin_get("/healthz", &[]).get_body_text().parse().unwrap();
    health["dependencies"]
        .pointer(pointer)
        .unwrap_or_else(|| panic!("/healthz has no value at {pointer}"))
        .clone()
}

#[track_caller]
pub(super) fn wait_for_health(gateway: &Gateway, pointer: &str, expected: impl Into<Value>) {
    let expected = expected.into();
    wait_until(&format!("{pointer} is {expected}"), || get_health(gateway, pointer) == expected);
}

#[track_caller]
pub(super) fn wait_for_probe_error(gateway: &Gateway, text: &str) {
    wait_until(&format!("the probe error contains {text:?}"), || {
        get_health(gateway, "/db/nodes/0/error").to_string().contains(text)
    });
}
