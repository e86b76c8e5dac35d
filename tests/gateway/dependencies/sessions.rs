//! Proxied sessions stay open when a node reaches its connection limit or stalls.

use super::servers::{
    Database, Engine, SqlSession, format_dependency, get_health, wait_for_health,
    wait_for_probe_error,
};
use super::{format_redis_dependency, open_redis_session, try_redis_command};
use crate::support::redis::Deployment;
use crate::support::{Gateway, RawConnection, allocate_address, wait_until};

/// Asserts that the node stays up over three refused probes, although two failed probes would mark
/// it down. `count_refusals` reads the server's count of refused connections.
fn assert_up_across_probes(gateway: &Gateway, mut count_refusals: impl FnMut() -> u64) {
    let initial_count = count_refusals();
    wait_until("three more probes are refused", || count_refusals() >= initial_count + 3);
    assert_eq!(get_health(gateway, "/db/up"), true);
    assert_eq!(get_health(gateway, "/db/ports/0/evicted"), 0);
}

#[test]
fn postgres_at_max_connections_keeps_its_probe_and_sessions_through_a_reload() {
    let database = Database::start_postgres(
        "-c max_connections=6 -c superuser_reserved_connections=3 -c logging_collector=on \
         -c log_filename=log",
    );
    let port = allocate_address();
    let config = format_dependency(&[database.get_probe_url()], &format!("primary = '{port}'"));
    let gateway = Gateway::start(&config);
    wait_for_health(&gateway, "/db/primary", database.address.to_string());
    let mut sessions = [(); 3].map(|()| SqlSession::open(Engine::Postgres, port, "prefer"));
    let pid_query = "SELECT max(pid) FROM pg_stat_activity WHERE usename = 'probe'";
    let probe_pid = sessions[0].query(pid_query);

    gateway.reload_config(&config);
    let reloaded_at = sessions[0].query("SELECT now()");
    let progress_query = format!(
        "SELECT max(pid) FROM pg_stat_activity WHERE usename = 'probe' AND query_start > '{reloaded_at}'"
    );
    wait_until("the same connection is probed", || sessions[0].query(&progress_query) == probe_pid);

    assert_eq!(sessions[0].query(&format!("SELECT pg_terminate_backend({probe_pid})")), "t");
    wait_for_probe_error(&gateway, "connection slots");
    assert_up_across_probes(&gateway, || {
        let log = std::fs::read_to_string(database.directory.path().join("data/log/log")).unwrap();
        log.matches("connection slots").count() as u64
    });
    assert!(sessions.iter_mut().all(|session| session.query("SELECT 2") == "2"));

    drop(database);
    wait_for_health(&gateway, "/db/up", false);
}

#[test]
fn mariadb_at_max_connections_is_up() {
    let database = Database::start_mariadb("--max-connections=10");
    let port = allocate_address();
    let config = format_dependency(&[database.get_probe_url()], &format!("primary = '{port}'"));
    let gateway = Gateway::start(&config);
    wait_for_health(&gateway, "/db/primary", database.address.to_string());
    let mut sessions = [(); 10].map(|()| SqlSession::open(Engine::Mariadb, port, ""));
    sessions[0].send("KILL USER probe");
    wait_for_probe_error(&gateway, "Too many connections");
    assert_up_across_probes(&gateway, || {
        let row = sessions[0].query("SHOW GLOBAL STATUS LIKE 'Aborted_connects'");
        row.rsplit('\t').next().unwrap().parse().unwrap()
    });
    assert!(sessions.iter_mut().all(|session| session.query("SELECT 2") == "2"));
}

fn read_redis_line(session: &mut RawConnection) -> String {
    let bytes = std::iter::repeat_with(|| session.read_bytes(1).expect("the session is open")[0]);
    String::from_utf8(bytes.take_while(|&byte| byte != b'\n').collect()).unwrap().trim().into()
}

#[test]
fn redis_at_maxclients_is_up() {
    let redis = Deployment::start_standalone();
    let port = allocate_address();
    let gateway = Gateway::start(&format_redis_dependency(
        &redis,
        &format!("timeout = '10s'\nprimary = '{port}'"),
    ));
    let mut session = open_redis_session(port).unwrap();
    assert!(try_redis_command(&mut session, "CONFIG SET maxclients 1"));
    session.send_bytes("CLIENT KILL TYPE normal\r\n");
    assert_eq!(read_redis_line(&mut session), ":1");
    assert_up_across_probes(&gateway, || {
        session.send_bytes("INFO stats\r\n");
        let length: usize = read_redis_line(&mut session)[1..].parse().unwrap();
        let stats = String::from_utf8(session.read_bytes(length + 2).unwrap()).unwrap();
        stats
            .lines()
            .find_map(|line| line.strip_prefix("rejected_connections:")?.parse().ok())
            .unwrap()
    });
    wait_for_probe_error(&gateway, "max number of clients");
}

#[test]
fn a_stalled_primary_without_replicas_keeps_its_sessions() {
    let redis = Deployment::start_standalone();
    let [primary_port, replicas_port] = [(); 2].map(|()| allocate_address());
    let ports = format!("primary = '{primary_port}'\nreplicas = '{replicas_port}'");
    let gateway = Gateway::start(&format_redis_dependency(&redis, &ports));
    let mut sessions = [primary_port, replicas_port].map(|port| open_redis_session(port).unwrap());
    redis.servers[0].suspend();
    wait_for_health(&gateway, "/db/up", false);
    redis.servers[0].resume();
    wait_for_health(&gateway, "/db/up", true);
    assert!(sessions.iter_mut().all(|session| try_redis_command(session, "SET key value")));
}
