//! PostgreSQL, including Amazon Aurora.

mod options;

use std::time::Duration;

use anyhow::Context;
use seawall_policy::dependency::{ProbeResult, Role};
use seawall_wire::Socket;
use tokio::task::JoinSet;
use tokio_postgres::error::SqlState;
use tokio_postgres::tls::MakeTlsConnect;
use tokio_postgres::{Client, SimpleQueryMessage};
use tokio_postgres_rustls::MakeRustlsConnect;

pub(super) use self::options::{Options, TLS_OPTIONS};
use super::fields::ResponseFields;
use crate::config::dependency::NodeUrl;
use crate::dependency::Node;

/// It needs no privilege. A user without `pg_monitor` sees that there is a receiver, but not its
/// status.
const STATUS_QUERY: &str = "
    SELECT pg_is_in_recovery()::text AS replica,
        (CASE WHEN pg_is_in_recovery() THEN pg_last_wal_replay_lsn()
            ELSE pg_current_wal_flush_lsn() END - '0/0')::int8 AS position,
        CASE WHEN pg_is_in_recovery() THEN NOT pg_is_wal_replay_paused() AND EXISTS (
            SELECT FROM pg_stat_wal_receiver WHERE coalesce(status, 'streaming') = 'streaming'
        ) ELSE false END::text AS replicating,
        CASE WHEN pg_last_wal_receive_lsn() <= pg_last_wal_replay_lsn() THEN 0
            ELSE extract(epoch FROM now() - pg_last_xact_replay_timestamp()) END::float8 AS lag,
        (current_setting('synchronous_standby_names') <> ''
            AND current_setting('synchronous_commit') NOT IN ('off', 'local'))::text
            AS commits_wait";

const AURORA_DETECTION_QUERY: &str = "SELECT EXISTS (SELECT FROM pg_proc WHERE proname = 'aurora_replica_status')::text AS is_aurora";

/// Aurora's readers share the writer's storage, and its WAL functions and `pg_stat_wal_receiver`
/// raise errors.
const AURORA_STATUS_QUERY: &str = "
    SELECT pg_is_in_recovery()::text AS replica, 'true' AS replicating,
        (SELECT max(replica_lag_in_msec)::float8 / 1000 FROM aurora_replica_status()
            WHERE server_id = aurora_db_instance_identifier()) AS lag";

pub(super) fn is_connection_limit(error: &anyhow::Error) -> bool {
    let code = error.downcast_ref().and_then(tokio_postgres::Error::code);
    code == Some(&SqlState::TOO_MANY_CONNECTIONS)
}

pub(super) struct Connection {
    client: Client,
    status_query: &'static str,
    /// Does the client's I/O until it is dropped.
    _driver: JoinSet<Result<(), tokio_postgres::Error>>,
}

impl Connection {
    pub(super) async fn open(url: &NodeUrl, node: &Node) -> anyhow::Result<Self> {
        let options = Options::from_url(url)?;
        let login = options.load_login().await?;
        let mut tls = MakeRustlsConnect::new(options.tls.load_config().await?);
        let tls = MakeTlsConnect::<Socket>::make_tls_connect(&mut tls, options.server_name())?;
        let (client, driver) = login.connect_raw(options.connect(node).await?, tls).await?;
        let mut tasks = JoinSet::new();
        tasks.spawn_local(driver);
        let is_aurora = query_row(&client, AURORA_DETECTION_QUERY).await?.parse("is_aurora")?;
        let status_query = if is_aurora { AURORA_STATUS_QUERY } else { STATUS_QUERY };
        Ok(Self { client, status_query, _driver: tasks })
    }

    pub(super) async fn probe_node(&self) -> anyhow::Result<ProbeResult> {
        let row = query_row(&self.client, self.status_query).await?;
        let position = row.parse_optional("position")?;
        if !row.parse::<bool>("replica")? {
            let commits_wait = row.parse_optional("commits_wait")?;
            return Ok(ProbeResult {
                role: Role::Primary,
                position,
                is_synchronous: commits_wait,
                ..ProbeResult::default()
            });
        }
        // The lag is negative if the replica's clock is behind the primary's.
        let lag = row.parse_optional::<f64>("lag")?.map(|seconds| seconds.max(0.0));
        Ok(ProbeResult {
            role: Role::Replica,
            is_replicating: row.parse("replicating")?,
            lag: lag.map(Duration::try_from_secs_f64).transpose()?,
            position,
            ..ProbeResult::default()
        })
    }
}

/// Uses the simple query protocol, which every connection pooler supports.
async fn query_row(client: &Client, query: &str) -> anyhow::Result<ResponseFields> {
    let messages = client.simple_query(query).await?;
    let row = messages.iter().find_map(|message| match message {
        SimpleQueryMessage::Row(row) => Some(row),
        _ => None,
    });
    let row = row.context("the status query returned no row")?;
    let columns = row.columns().iter().enumerate();
    Ok(columns
        .filter_map(|(index, column)| Some((column.name(), row.try_get(index).ok()??)))
        .collect())
}
