//! Redis and Valkey.

use std::time::Duration;

use anyhow::{bail, ensure};
use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, ConnectionInfo, IntoConnectionInfo, RedisResult};
use seawall_policy::dependency::{ProbeResult, Role};
use seawall_wire::Stream;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::task::JoinSet;

use super::fields::ResponseFields;
use super::tls::{TlsOptions, start_tls};
use crate::config::dependency::NodeUrl;
use crate::dependency::Node;

const MAX_PING_RESPONSE_BYTES: u64 = 4096;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct ConnectionLimit(String);

pub(super) fn is_connection_limit(error: &anyhow::Error) -> bool {
    error.is::<ConnectionLimit>()
}

pub(super) fn parse_url(url: &NodeUrl) -> RedisResult<ConnectionInfo> {
    url.secret_url.as_str().into_connection_info()
}

pub(super) struct Connection {
    client: MultiplexedConnection,
    /// Does the client's I/O until it is dropped.
    _driver: JoinSet<()>,
}

impl Connection {
    pub(super) async fn open(url: &NodeUrl, node: &Node) -> anyhow::Result<Self> {
        let socket = super::connect(node).await?.into();
        let mut stream = match url.secret_url.scheme() {
            "rediss" => {
                start_tls(TlsOptions::SYSTEM_ROOTS.load_config().await?, &url.host, socket).await?
            }
            _ => Stream::Plain(socket),
        };
        check_connection_limit(&mut stream).await?;
        // The probe's own timeout covers both.
        let config =
            AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
        let info = parse_url(url)?;
        let (client, driver) =
            MultiplexedConnection::new_with_config(info.redis_settings(), stream, config).await?;
        let mut tasks = JoinSet::new();
        tasks.spawn_local(driver);
        Ok(Self { client, _driver: tasks })
    }

    pub(super) async fn probe_node(&mut self) -> anyhow::Result<ProbeResult> {
        parse_info(&redis::cmd("INFO").query_async::<String>(&mut self.client).await?)
    }
}

/// A server at `maxclients` writes one error and closes the connection. The driver would report
/// only the close, so the first line is read here, after a PING that makes every server send one.
async fn check_connection_limit(stream: &mut Stream) -> anyhow::Result<()> {
    // If the server has closed already, its error can still be read.
    _ = stream.write_all(b"*1\r\n$4\r\nPING\r\n").await;
    _ = stream.flush().await;
    let mut line = String::new();
    BufReader::new(stream.take(MAX_PING_RESPONSE_BYTES)).read_line(&mut line).await?;
    ensure!(line.ends_with('\n'), "the server sent no complete response to PING");
    ensure!(!line.starts_with("-ERR max number of clients"), ConnectionLimit(line[1..].into()));
    Ok(())
}

fn parse_info(info: &str) -> anyhow::Result<ProbeResult> {
    let fields: ResponseFields = info.lines().filter_map(|line| line.split_once(':')).collect();
    ensure!(fields.get("loading") != Some("1"), "the server is loading its data");
    Ok(match fields.require("role")? {
        "master" => ProbeResult {
            role: Role::Primary,
            // Compatible servers without replication omit it.
            position: fields.parse_optional("master_repl_offset")?,
            // Commits wait only if the client sends WAIT.
            is_synchronous: Some(false),
            ..ProbeResult::default()
        },
        "slave" => ProbeResult {
            role: Role::Replica,
            is_replicating: fields.require("master_link_status")? == "up",
            // A replica applies commands on receipt. Only its position shows data in transit.
            lag: Some(Duration::ZERO),
            position: Some(fields.parse("slave_repl_offset")?),
            ..ProbeResult::default()
        },
        role => bail!("the response has an unknown role={role:?}"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn added_fields_are_ignored_and_a_missing_or_invalid_offset_is_an_error() {
        let info = "# Replication\r\nrole:slave\r\nnew_field:a=1,b=2\r\nmaster_link_status:up\r\n";
        let parse = |offset_line| parse_info(&format!("{info}{offset_line}\r\n"));
        assert_eq!(parse("slave_repl_offset:42").unwrap().position, Some(42));
        for offset_line in ["", "slave_repl_offset:42,unit=bytes"] {
            assert!(parse(offset_line).unwrap_err().to_string().contains("slave_repl_offset"));
        }
    }
}
