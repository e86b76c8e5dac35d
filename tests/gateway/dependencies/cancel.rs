//! A cancel request sent through a TCP proxy port reaches the node that runs the query.

use super::servers::{
    Database, Engine, SqlSession, connect_as_other_host, format_dependency, get_health,
    wait_for_health,
};
use crate::support::{Gateway, allocate_address, wait_until};

/// `databases` are a primary and two replicas.
fn start_gateway(databases: [&Database; 3], ports: &str) -> Gateway {
    let gateway =
        Gateway::start(&format_dependency(&databases.map(Database::get_probe_url), ports));
    wait_for_health(&gateway, "/db/primary", databases[0].address.to_string());
    for index in 1..3 {
        wait_for_health(&gateway, &format!("/db/nodes/{index}/fresh"), true);
    }
    gateway
}

fn wait_for_sleeping_query(databases: &[&Database], count_query: &str) {
    wait_until("the query runs", || {
        databases.iter().any(|database| database.execute(count_query) == "1")
    });
}

#[test]
fn a_postgres_cancel_works_through_the_replicas_port_and_at_max_connections() {
    let primary = Database::start_postgres("");
    let replicas = [(); 2].map(|()| primary.start_postgres_replica());
    let databases = [&primary, &replicas[0], &replicas[1]];
    let [primary_port, replicas_port] = [(); 2].map(|()| allocate_address());
    let gateway = start_gateway(
        databases,
        &format!(
            "primary = {{ listen = '{primary_port}', max_connections = 1 }}\nreplicas = '{replicas_port}'"
        ),
    );
    for (port, ssl_mode) in
        [(replicas_port, "disable"), (replicas_port, "require"), (primary_port, "require")]
    {
        let mut session = SqlSession::open(Engine::Postgres, port, ssl_mode);
        session.send("SELECT pg_sleep(600)");
        let count_query = "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'";
        wait_for_sleeping_query(&databases, count_query);
        session.interrupt();
        session.wait_for_output("canceling statement due to user request");
    }

    // An encrypted cancel request cannot be detected, so TLS sessions need client affinity.
    for (ssl_mode, is_same_node_expected) in [("require", true), ("disable", false)] {
        wait_for_health(&gateway, "/db/ports/1/sessions", 0);
        let mut sessions =
            [(); 2].map(|()| SqlSession::open(Engine::Postgres, replicas_port, ssl_mode));
        let nodes = sessions.each_mut().map(|session| session.query("SELECT inet_server_addr()"));
        assert_eq!(nodes[0] == nodes[1], is_same_node_expected, "sslmode={ssl_mode}");
    }
}

#[test]
fn kill_query_through_the_replicas_port_reaches_the_node_of_its_session() {
    let primary = Database::start_mariadb("");
    let replicas = [(); 2].map(|()| Database::start_mariadb_replica(primary.address));
    let databases = [&primary, &replicas[0], &replicas[1]];
    let port = allocate_address();
    let gateway = start_gateway(databases, &format!("replicas = '{port}'"));
    let mut session = SqlSession::open(Engine::Mariadb, port, "");
    let connection_id = session.query("SELECT CONNECTION_ID()");
    let server_id = session.query("SELECT @@server_id");
    session.send("SELECT SLEEP(600)");
    let count_query =
        "SELECT COUNT(*) FROM information_schema.processlist WHERE state = 'User sleep'";
    wait_for_sleeping_query(&databases, count_query);

    let mut second_session = SqlSession::open(Engine::Mariadb, port, "");
    assert_eq!(second_session.query("SELECT @@server_id"), server_id);
    second_session.send(&format!("KILL QUERY {connection_id}"));
    session.wait_for_output("interrupted");

    let _other_client = connect_as_other_host(port);
    wait_until("another client gets the other replica", || {
        (1..3).all(|index| get_health(&gateway, &format!("/db/nodes/{index}/sessions")) != 0)
    });
}
