//! MySQL and MariaDB, including Galera and Amazon Aurora.

mod auth;
mod connection;

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use seawall_policy::dependency::{ProbeResult, Role};
use seawall_wire::Socket;

pub(super) use self::connection::{Connection, GREETING_PREFIX_LENGTH, is_greeting};
use self::connection::{Login, ServerError};
use super::fields::ResponseFields;
use super::tls::{TlsMode, TlsOptions};
use super::{get_database, get_option, get_password, get_user};
use crate::config::dependency::NodeUrl;
use crate::dependency::Node;

const VARIABLES_QUERY: &str = "SHOW GLOBAL VARIABLES WHERE Variable_name IN ('aurora_version', \
    'innodb_read_only', 'log_bin', 'read_only', 'server_id', 'version', 'wsrep_on', \
    'wsrep_provider')";

const STATUS_QUERY: &str = "SHOW GLOBAL STATUS WHERE Variable_name LIKE 'Rpl_semi_sync_%' \
    OR Variable_name IN ('Binlog_snapshot_file', 'Binlog_snapshot_position', \
    'wsrep_cluster_status', 'wsrep_local_state', 'wsrep_ready')";

const AURORA_LAG_QUERY: &str = "SELECT MAX(replica_lag_in_milliseconds) AS lag_ms \
    FROM information_schema.replica_host_status WHERE server_id = @@aurora_server_id";

/// The values of `wsrep_local_state` in which a Galera node serves clients.
const GALERA_DONOR: u32 = 2;
const GALERA_SYNCED: u32 = 4;

/// A position holds the binary log's file number above this many bits of offset.
const BINLOG_OFFSET_BITS: u32 = 40;

pub(super) const TLS_OPTIONS: [&str; 9] = [
    "sslmode",
    "ssl-mode",
    "sslca",
    "ssl-ca",
    "sslcert",
    "ssl-cert",
    "sslkey",
    "ssl-key",
    "tls-sni-servername",
];

pub(super) fn is_connection_limit(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(ServerError::is_connection_limit)
}

pub(super) fn parse_tls_options(url: &NodeUrl) -> anyhow::Result<TlsOptions> {
    let get_path = |names| get_option(url, names).map(Into::into);
    let ca_file = get_path(&["sslca", "ssl-ca"]);
    let mode = get_option(url, &["sslmode", "ssl-mode"]).map(|mode| mode.to_ascii_lowercase());
    let mode = match mode.as_deref() {
        // As in MySQL's client, naming a CA changes the default mode.
        None if ca_file.is_some() => TlsMode::VerifyCa,
        Some("disabled") => TlsMode::Disable,
        None | Some("preferred") => TlsMode::Prefer,
        Some("required") => TlsMode::Require,
        Some("verify_ca") => TlsMode::VerifyCa,
        Some("verify_identity") => TlsMode::VerifyFull,
        Some(mode) => bail!("unknown ssl-mode={mode}"),
    };
    let cert_file = get_path(&["sslcert", "ssl-cert"]);
    Ok(TlsOptions { mode, ca_file, cert_file, key_file: get_path(&["sslkey", "ssl-key"]) })
}

pub(super) async fn open_connection(url: &NodeUrl, node: &Node) -> anyhow::Result<Connection> {
    let tls = parse_tls_options(url)?;
    let login = Login {
        user: get_user(url).unwrap_or("root".into()),
        password: get_password(url).unwrap_or_default(),
        database: get_database(url),
        server_name: get_option(url, &["tls-sni-servername"]).unwrap_or(url.host.clone()),
        tls_mode: tls.mode,
        tls_config: (tls.mode != TlsMode::Disable).then_some(tls.load_config().await?),
    };
    let socket = match get_option(url, &["socket"]) {
        Some(path) => super::connect_unix(path).await?,
        None => super::connect(node).await?.into(),
    };
    Connection::open(socket, login).await
}

/// Ends the handshake on `socket` by logging in as a user that is not expected to exist. Fails if
/// the server refuses this host before it considers the user.
pub(super) async fn finish_handshake(socket: Socket) -> anyhow::Result<()> {
    let login = Login {
        user: "seawall_tcp_probe".into(),
        password: String::new(),
        database: None,
        server_name: String::new(),
        tls_mode: TlsMode::Disable,
        tls_config: None,
    };
    match Connection::open(socket, login).await {
        Ok(connection) => connection.close().await,
        Err(error) if error.downcast_ref().is_some_and(ServerError::is_host_refused) => {
            return Err(error);
        }
        Err(_) => {}
    }
    Ok(())
}

pub(super) async fn probe_node(connection: &mut Connection) -> anyhow::Result<ProbeResult> {
    let mut rows = connection.query(VARIABLES_QUERY).await?.rows;
    rows.append(&mut connection.query(STATUS_QUERY).await?.rows);
    let pairs = rows.into_iter().filter_map(|row| {
        let mut values = row.into_iter();
        values.next()?.zip(values.next()?)
    });
    let settings = collect_fields(pairs);
    let version = settings.require("version")?;
    if settings.get("aurora_version").is_some() && is_on(&settings, "innodb_read_only") {
        return read_aurora_reader(connection).await;
    }
    let channels = query_fields(connection, select_replica_query(version)).await?;
    let mut reading = classify_node(&settings, &channels)?;
    if reading.role == Role::Primary && is_on(&settings, "log_bin") {
        reading.log_id = settings.parse_optional("server_id")?;
        reading.position = read_binlog_position(connection, &settings).await?;
    }
    Ok(reading)
}

/// An Aurora reader shares the writer's storage, and has no replication channel of its own.
async fn read_aurora_reader(connection: &mut Connection) -> anyhow::Result<ProbeResult> {
    let row = query_fields(connection, AURORA_LAG_QUERY).await?.pop().unwrap_or_default();
    let lag_seconds = row.parse_optional::<f64>("lag_ms")?.map(|millis| millis.max(0.0) / 1e3);
    let lag = lag_seconds.map(Duration::try_from_secs_f64).transpose()?;
    Ok(ProbeResult { role: Role::Replica, is_replicating: true, lag, ..ProbeResult::default() })
}

async fn read_binlog_position(
    connection: &mut Connection,
    settings: &ResponseFields,
) -> anyhow::Result<Option<u64>> {
    let version = settings.require("version")?;
    // MariaDB's statement needs a further privilege, and its status variables need none.
    if version.contains("MariaDB") {
        return parse_binlog_position(settings, "binlog_snapshot_file", "binlog_snapshot_position");
    }
    let query = match is_version_below(version, [8, 2, 0]) {
        true => "SHOW MASTER STATUS",
        false => "SHOW BINARY LOG STATUS",
    };
    let row = query_fields(connection, query).await?.pop().unwrap_or_default();
    parse_binlog_position(&row, "file", "position")
}

/// Combines a file name such as `binlog.000042` and an offset. There is none before the first file.
fn parse_binlog_position(
    fields: &ResponseFields,
    file_field: &str,
    offset_field: &str,
) -> anyhow::Result<Option<u64>> {
    let Some(file) = fields.get(file_field).filter(|file| !file.is_empty()) else {
        return Ok(None);
    };
    let file_number = file.rsplit('.').next().and_then(|suffix| suffix.parse::<u64>().ok());
    let file_number = file_number
        .with_context(|| format!("the response has an invalid {file_field}={file:?}"))?;
    Ok(Some(file_number << BINLOG_OFFSET_BITS | fields.parse::<u64>(offset_field)?))
}

fn is_version_below(version: &str, bound: [u32; 3]) -> bool {
    version.split(['.', '-']).map_while(|number| number.parse::<u32>().ok()).lt(bound)
}

/// MySQL has the new keywords from 8.0.22, and only those from 8.4.
fn select_replica_query(version: &str) -> &'static str {
    match version.contains("MariaDB") {
        true => "SHOW ALL SLAVES STATUS",
        false if is_version_below(version, [8, 0, 22]) => "SHOW SLAVE STATUS",
        false => "SHOW REPLICA STATUS",
    }
}

async fn query_fields(
    connection: &mut Connection,
    query: &str,
) -> anyhow::Result<Vec<ResponseFields>> {
    let result = connection.query(query).await?;
    let collect_row = |row: Vec<Option<String>>| {
        collect_fields(
            result.columns.iter().zip(row).filter_map(|(name, value)| Some((name, value?))),
        )
    };
    Ok(result.rows.into_iter().map(collect_row).collect())
}

/// Names become lower case, in MySQL 8's terms.
fn collect_fields(
    pairs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<String>)>,
) -> ResponseFields {
    let normalize =
        |name: &str| name.to_lowercase().replace("slave", "replica").replace("master", "source");
    pairs.into_iter().map(|(name, value)| (normalize(name.as_ref()), value)).collect()
}

fn is_on(fields: &ResponseFields, name: &str) -> bool {
    fields.get(name) == Some("ON")
}

/// A node that has a source is a replica even if it is writable, as replicas are by default.
fn classify_node(
    settings: &ResponseFields,
    channels: &[ResponseFields],
) -> anyhow::Result<ProbeResult> {
    let is_writable =
        settings.require("read_only")? == "OFF" && !is_on(settings, "innodb_read_only");
    // Percona XtraDB Cluster has `wsrep_on` only as a session variable.
    let is_galera = settings.get("wsrep_provider").is_some_and(|path| !matches!(path, "" | "none"))
        && settings.get("wsrep_on") != Some("OFF");
    if is_galera {
        check_galera_state(settings)?;
    }
    if !channels.is_empty() {
        return classify_replica(channels);
    }
    let is_semi_sync = is_on(settings, "rpl_semi_sync_source_status")
        && settings.parse::<u32>("rpl_semi_sync_source_clients")? > 0;
    Ok(match (is_writable, is_galera) {
        (true, true) => ProbeResult { role: Role::Peer, ..ProbeResult::default() },
        (true, false) => ProbeResult {
            role: Role::Primary,
            is_synchronous: Some(is_semi_sync),
            ..ProbeResult::default()
        },
        // Galera's flow control keeps a node that is ready synchronized with the cluster.
        (false, _) => ProbeResult {
            role: Role::Replica,
            is_replicating: is_galera,
            lag: is_galera.then_some(Duration::ZERO),
            ..ProbeResult::default()
        },
    })
}

fn check_galera_state(settings: &ResponseFields) -> anyhow::Result<()> {
    let cluster_status = settings.require("wsrep_cluster_status")?;
    let ready = settings.require("wsrep_ready")?;
    ensure!(
        cluster_status == "Primary" && ready == "ON",
        "the Galera node has wsrep_cluster_status={cluster_status} and wsrep_ready={ready}"
    );
    let state = settings.parse("wsrep_local_state")?;
    ensure!(
        matches!(state, GALERA_DONOR | GALERA_SYNCED),
        "the Galera node has wsrep_local_state={state}"
    );
    Ok(())
}

fn classify_replica(channels: &[ResponseFields]) -> anyhow::Result<ProbeResult> {
    let mut reading =
        ProbeResult { role: Role::Replica, is_replicating: true, ..ProbeResult::default() };
    for channel in channels {
        let is_running = channel.require("replica_io_running")? == "Yes"
            && channel.require("replica_sql_running")? == "Yes";
        reading.is_replicating &= is_running;
        let lag = channel.parse_optional("seconds_behind_source")?.map(Duration::from_secs);
        reading.lag = reading.lag.max(lag);
    }
    // `Seconds_Behind_Source` is 0 while the link is stalled. The received position shows that.
    if let [channel] = channels
        && let Some(source_id) = channel.parse_optional("source_server_id")?
    {
        reading.log_id = Some(source_id);
        reading.position =
            parse_binlog_position(channel, "source_log_file", "read_source_log_pos")?;
    }
    Ok(reading)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replica_query_matches_the_server_version() {
        assert_eq!(["5.7.44-log", "8.0.21"].map(select_replica_query), ["SHOW SLAVE STATUS"; 2]);
        assert_eq!(
            ["8.0.22-13", "8.4.0", "9.1.0"].map(select_replica_query),
            ["SHOW REPLICA STATUS"; 3]
        );
    }

    fn classify_channel(
        io_running: &str,
        sql_running: &str,
        lag: &str,
    ) -> anyhow::Result<ProbeResult> {
        let channel = collect_fields([
            ("Replica_IO_Running", io_running),
            ("Column_Of_A_Later_Release", "1"),
            ("Replica_SQL_Running", sql_running),
            ("Seconds_Behind_Source", lag),
        ]);
        classify_node(&collect_fields([("read_only", "OFF")]), &[channel])
    }

    #[test]
    fn mysql_8_replication_rows_are_classified() {
        let ProbeResult { role, is_replicating: replicating, lag, .. } =
            classify_channel("Yes", "Yes", "7").unwrap();
        assert_eq!((role, replicating, lag), (Role::Replica, true, Some(Duration::from_secs(7))));
        assert!(!classify_channel("Connecting", "Yes", "7").unwrap().is_replicating);
        assert!(!classify_channel("Yes", "No", "7").unwrap().is_replicating);

        for (clients, expected_commits_wait) in [("1", true), ("0", false)] {
            let settings = collect_fields([
                ("read_only", "OFF"),
                ("Rpl_semi_sync_source_status", "ON"),
                ("Rpl_semi_sync_source_clients", clients),
            ]);
            assert_eq!(
                classify_node(&settings, &[]).unwrap().is_synchronous,
                Some(expected_commits_wait)
            );
        }
    }

    #[test]
    fn a_missing_or_invalid_field_is_an_error_that_names_it() {
        let error = classify_node(&ResponseFields::default(), &[]).unwrap_err();
        assert!(error.to_string().contains("read_only"), "{error}");
        let error = classify_channel("Yes", "Yes", "7s").unwrap_err();
        assert!(error.to_string().contains("seconds_behind_source"), "{error}");
    }
}
