//! Role and lag detection on topologies other than a plain primary with replicas.

use std::net::TcpStream;

use super::servers::{
    Database, Relay, connect_as_other_host, format_dependency, get_health, wait_for_health,
    wait_for_probe_error,
};
use crate::support::{Gateway, allocate_address, wait_until};

#[test]
fn a_galera_node_is_a_peer_until_it_leaves_its_cluster() {
    let cluster_address = allocate_address();
    let node = Database::start_mariadb(&format!(
        "--wsrep-on --wsrep-provider=/usr/lib/galera/libgalera_smm.so --binlog-format=row \
         --wsrep-cluster-address=gcomm:// --wsrep-node-address={cluster_address} \
         '--wsrep-provider-options=gcache.size=1M;gmcast.listen_addr=tcp://{cluster_address}'"
    ));
    let gateway = Gateway::start(&format_dependency(&[node.get_probe_url()], ""));
    wait_for_health(&gateway, "/db/nodes/0/role", "peer");
    node.execute("SET GLOBAL wsrep_cluster_address = ''");
    wait_for_probe_error(&gateway, "wsrep_cluster_status");
    wait_for_health(&gateway, "/db/up", false);
}

#[test]
fn a_tcp_probe_does_not_trigger_mariadb_host_blocking_and_reports_a_blocked_host() {
    let database = Database::start_mariadb("--max-connect-errors=3 --plugin-load-add=auth_ed25519");
    let target = database.address;
    let relay = Relay::start(move || connect_as_other_host(target));
    let gateway = Gateway::start(&format_dependency(&[format!("tcp://{}", relay.address)], ""));
    let read_status = |name: &str| {
        let row = database.execute(&format!("SHOW GLOBAL STATUS LIKE '{name}'"));
        row.rsplit('\t').next().unwrap().parse::<u32>().unwrap()
    };
    let is_blocked = || {
        let mut first_bytes = [0; 5];
        std::io::Read::read_exact(&mut connect_as_other_host(target), &mut first_bytes).unwrap();
        first_bytes[4] == 0xff
    };
    wait_until("the node was probed 20 times", || read_status("Aborted_connects") >= 20);
    assert!(!is_blocked());
    // An unknown user is challenged with the plugin of any existing user. This pins the plugin.
    database
        .execute("CREATE USER seawall_tcp_probe IDENTIFIED VIA ed25519 USING PASSWORD('s3cret')");
    let probe_count = read_status("Aborted_connects");
    wait_until("the node was probed 10 more times", || {
        read_status("Aborted_connects") >= probe_count + 10
    });
    assert!(!is_blocked());
    assert_eq!(get_health(&gateway, "/db/up"), true);

    // Each of these connections ends during the handshake.
    wait_until("the host is blocked", is_blocked);
    wait_for_probe_error(&gateway, "1129");
    wait_for_health(&gateway, "/db/up", false);
    database.execute("FLUSH HOSTS");
    wait_for_health(&gateway, "/db/up", true);
}

#[test]
fn a_server_with_innodb_read_only_is_a_replica() {
    let databases = ["", "--innodb-read-only"].map(Database::start_mariadb);
    let gateway =
        Gateway::start(&format_dependency(&databases.each_ref().map(Database::get_probe_url), ""));
    wait_for_health(&gateway, "/db/nodes/1/role", "replica");
    wait_for_health(&gateway, "/db/primary", databases[0].address.to_string());
}

#[test]
fn a_mariadb_replica_with_a_stalled_replication_connection_is_not_fresh() {
    let primary = Database::start_mariadb("");
    let source = primary.address;
    let relay = Relay::start(move || TcpStream::connect(source).unwrap());
    let replica = Database::start_mariadb_replica(relay.address);
    let urls = [&primary, &replica].map(Database::get_probe_url);
    let gateway = Gateway::start(&format_dependency(&urls, "max_lag = '1s'"));
    primary.execute("CREATE DATABASE first; FLUSH LOGS; CREATE DATABASE second");
    wait_until("the writes are replicated", || {
        replica.execute("SHOW DATABASES").contains("second")
    });
    wait_for_health(&gateway, "/db/primary", primary.address.to_string());
    wait_for_health(&gateway, "/db/nodes/1/lag_seconds", 0.0);
    wait_for_health(&gateway, "/db/nodes/1/fresh", true);

    relay.stall();
    primary.execute("CREATE DATABASE third");
    wait_for_health(&gateway, "/db/nodes/1/fresh", false);
    assert_eq!(get_health(&gateway, "/db/nodes/1/replicating"), true);
}

/// Aurora cannot run locally, so this emulates it on PostgreSQL: it defines Aurora's functions and
/// revokes access to `pg_stat_wal_receiver`.
#[test]
fn a_postgres_with_the_functions_of_aurora_is_probed_without_pg_stat_wal_receiver() {
    let writer = Database::start_postgres("");
    writer.execute(
        "REVOKE SELECT ON pg_stat_wal_receiver FROM PUBLIC;
        CREATE FUNCTION aurora_db_instance_identifier() RETURNS text
            LANGUAGE sql AS $$ SELECT 'reader' $$;
        CREATE FUNCTION aurora_replica_status()
            RETURNS TABLE (server_id text, replica_lag_in_msec real)
            LANGUAGE sql AS $$ VALUES ('writer', NULL), ('reader', 250::real), ('other', 90000) $$",
    );
    let reader = writer.start_postgres_replica();
    let gateway =
        Gateway::start(&format_dependency(&[&writer, &reader].map(Database::get_probe_url), ""));
    wait_for_health(&gateway, "/db/primary", writer.address.to_string());
    wait_for_health(&gateway, "/db/nodes/1/lag_seconds", 0.25);
    assert_eq!(get_health(&gateway, "/db/nodes/1/fresh"), true);
}
