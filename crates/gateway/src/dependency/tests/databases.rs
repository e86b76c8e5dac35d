//! Tests against real MariaDB and PostgreSQL servers, and a mock Kafka broker.

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};

use rustix::process::Signal;
use seawall_test_support::redis::SelfSignedCertificate;
use seawall_test_support::wait_until_async;

use super::fixtures::{
    ChildGuard, DependencyFixture, build_dependency, create_unprivileged_command, find_free_port,
};

/// Runs `statement` with the database's own command-line client.
async fn run_sql(url: &str, statement: &str) -> Result<(), String> {
    let mysql_port = url.strip_prefix("mysql://root@127.0.0.1:");
    let mut client = tokio::process::Command::new(mysql_port.map_or("psql", |_| "mariadb"));
    match mysql_port {
        Some(port) => client.args(["--no-defaults", "-uroot", "-h127.0.0.1", "-P", port, "-e"]),
        None => client.args(["-X", "-d", url, "-c"]),
    };
    let output = client.arg(statement).output().await.expect("the client is installed");
    output.status.success().then_some(()).ok_or(String::from_utf8_lossy(&output.stderr).into())
}

async fn run_sql_until_ok(url: &str, statement: &str) {
    wait_until_async(statement, async || run_sql(url, statement).await.is_ok()).await;
}

/// Asserts that the probe rejects the primary's certificate under another CA, and returns a fixture
/// that trusts `identity`. The path of a CA's certificate is appended to `tls_url_prefix`.
async fn create_verified_fixture(
    tls_url_prefix: &str,
    identity: &SelfSignedCertificate,
    replica_url: &str,
) -> DependencyFixture {
    let format_tls_url = |issuer: &SelfSignedCertificate| {
        format!("{tls_url_prefix}{}", issuer.get_certificate_path().display())
    };
    let untrusted_identity = SelfSignedCertificate::new();
    assert_certificate_rejected(format_tls_url(&untrusted_identity)).await;
    DependencyFixture::new(&[format_tls_url(identity), replica_url.into()], "max_lag = '1s'").await
}

async fn assert_certificate_rejected(url: String) {
    let fixture = DependencyFixture::new(&[url], "").await;
    fixture.wait_for_status("/up", false).await;
    let error = fixture.dependency.get_status().nodes.remove(0).error.unwrap();
    assert!(error.contains("certificate"), "{error}");
}

#[tokio::test(flavor = "local")]
async fn mariadb_probe_detects_stopped_replication_lag_and_failover() {
    let identity = SelfSignedCertificate::new();
    let format_url = |port| format!("mysql://root@127.0.0.1:{port}");
    let start_server = |port: u16| {
        let directory = tempfile::tempdir().unwrap();
        identity.copy_to(directory.path());
        let options = "--no-defaults --datadir=$PWD/data --tmpdir=$PWD --innodb-log-file-size=4M";
        let script = format!(
            "mariadb-install-db {options} --auth-root-authentication-method=normal --skip-test-db \
             && exec mariadbd {options} --bind-address=127.0.0.1 --port={port} --socket=$PWD/socket \
             --server-id={port} --log-bin=log --rpl-semi-sync-slave-enabled \
             --ssl-cert=$PWD/cert --ssl-key=$PWD/key"
        );
        let child = create_unprivileged_command(&script, directory.path()).spawn().unwrap();
        (ChildGuard { child, stop_signal: Signal::KILL }, directory)
    };
    let ports = [find_free_port(), find_free_port()];
    let [primary_server, _replica_server] = ports.map(start_server);
    let [primary_url, replica_url] = ports.map(format_url);
    run_sql_until_ok(&primary_url, "DO 1").await;
    let source = format!("MASTER_HOST='127.0.0.1', MASTER_PORT={}, MASTER_USER='root'", ports[0]);
    run_sql_until_ok(&replica_url, &format!("CHANGE MASTER TO {source}; START SLAVE")).await;
    let tls_url_prefix = format!("{primary_url}?ssl-mode=verify_identity&ssl-ca=");
    let fixture = create_verified_fixture(&tls_url_prefix, &identity, &replica_url).await;
    let write_url = format_url(fixture.primary_port);
    run_sql_until_ok(&write_url, "CREATE DATABASE shop; CREATE TABLE shop.orders (n int)").await;
    run_sql_until_ok(&replica_url, "SELECT * FROM shop.orders").await;

    fixture.wait_for_status("/commits_wait", false).await;
    run_sql_until_ok(&primary_url, "SET GLOBAL rpl_semi_sync_master_enabled = ON").await;
    fixture.wait_for_status("/commits_wait", true).await;
    for thread in ["SQL_THREAD", "IO_THREAD"] {
        fixture.wait_for_status("/nodes/1/fresh", true).await;
        run_sql_until_ok(&replica_url, &format!("STOP SLAVE {thread}")).await;
        fixture.wait_for_status("/nodes/1/replicating", false).await;
        fixture.wait_for_status("/nodes/1/fresh", false).await;
        run_sql_until_ok(&replica_url, "START SLAVE").await;
    }
    run_sql_until_ok(&replica_url, "STOP SLAVE; CHANGE MASTER TO MASTER_DELAY = 600; START SLAVE")
        .await;
    run_sql_until_ok(&write_url, "INSERT INTO shop.orders VALUES (1)").await;
    fixture.wait_for_status("/nodes/1/replicating", true).await;
    fixture.wait_for_status("/nodes/1/lag_trend", "growing").await;
    fixture.wait_for_status("/nodes/1/fresh", false).await;

    drop(primary_server);
    fixture.wait_for_status("/up", false).await;
    run_sql_until_ok(&replica_url, "STOP SLAVE; RESET SLAVE ALL").await;
    run_sql_until_ok(&write_url, "INSERT INTO shop.orders VALUES (2)").await;
}

#[tokio::test(flavor = "local")]
async fn postgres_probe_detects_lag_and_failover() {
    let identity = SelfSignedCertificate::new();
    let format_url = |port| format!("postgres://app@127.0.0.1:{port}/postgres");
    let start_server = |init_command: &str, port: u16| {
        let directory = tempfile::tempdir().unwrap();
        identity.copy_to(directory.path());
        let script = format!(
            "{init_command} -N -D data && cp cert data/server.crt && install -m 600 key data/server.key \
             && exec postgres -D data -F -l -h 127.0.0.1 -p {port} -k $PWD"
        );
        let child = create_unprivileged_command(&script, directory.path()).spawn().unwrap();
        (ChildGuard { child, stop_signal: Signal::QUIT }, directory)
    };
    let ports = [find_free_port(), find_free_port()];
    let [primary_url, replica_url] = ports.map(format_url);
    let primary_server = start_server("initdb -U app -A trust --no-locale", ports[0]);
    run_sql_until_ok(&primary_url, "CREATE TABLE orders (n int)").await;
    let _replica_server =
        start_server(&format!("pg_basebackup -R -c fast -d {primary_url}"), ports[1]);
    let tls_url_prefix = format!("{primary_url}?sslmode=verify-full&sslrootcert=");
    let fixture = create_verified_fixture(&tls_url_prefix, &identity, &replica_url).await;
    let write_url = format_url(fixture.primary_port);
    let read_url = format_url(fixture.replica_port);
    run_sql_until_ok(&read_url, "SELECT 1 / pg_is_in_recovery()::int").await;

    fixture.wait_for_status("/commits_wait", false).await;
    run_sql_until_ok(&primary_url, "ALTER SYSTEM SET synchronous_standby_names = '*'").await;
    run_sql_until_ok(&primary_url, "SELECT pg_reload_conf()").await;
    fixture.wait_for_status("/commits_wait", true).await;
    run_sql_until_ok(&replica_url, "SELECT pg_wal_replay_pause()").await;
    fixture.wait_for_status("/nodes/1/replicating", false).await;
    run_sql_until_ok(&replica_url, "ALTER SYSTEM SET recovery_min_apply_delay = '10min'").await;
    run_sql_until_ok(&replica_url, "SELECT pg_reload_conf(), pg_wal_replay_resume()").await;
    fixture.wait_for_status("/nodes/1/replicating", true).await;
    wait_until_async("reads leave the replica", async || {
        run_sql_until_ok(&write_url, "INSERT INTO orders VALUES (1)").await;
        run_sql(&read_url, "SELECT 1 / (NOT pg_is_in_recovery())::int").await.is_ok()
    })
    .await;
    fixture.wait_for_status("/nodes/1/lag_trend", "growing").await;

    drop(primary_server);
    fixture.wait_for_status("/up", false).await;
    run_sql_until_ok(&replica_url, "SELECT pg_promote()").await;
    run_sql_until_ok(&write_url, "INSERT INTO orders VALUES (2)").await;
}

#[tokio::test(flavor = "local")]
async fn a_kafka_broker_is_up_until_it_is_killed() {
    let mut kcat = Command::new("kcat");
    kcat.args("-b 127.0.0.1:1 -X test.mock.num.brokers=1 -P -t orders".split(' '));
    let kcat =
        kcat.stdin(Stdio::piped()).stderr(Stdio::piped()).spawn().expect("kcat is installed");
    let mut kcat = ChildGuard { child: kcat, stop_signal: Signal::KILL };
    let mut log = BufReader::new(kcat.child.stderr.take().unwrap()).lines().map(Result::unwrap);
    let address =
        log.find_map(|log_line| Some(log_line.split_once("replaced with ")?.1.to_owned()));
    let dependency = build_dependency(&format!("nodes = 'kafka://{}'", address.unwrap()), None);
    tokio::task::spawn_local(dependency.clone().activate());
    wait_until_async("the broker responds", async || {
        dependency.get_status().nodes[0].under_replicated == Some(0)
    })
    .await;
    drop(kcat);
    wait_until_async("the broker is down", async || !dependency.is_up()).await;
}
