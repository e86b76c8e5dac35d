//! Health probes of one node, in the node's own protocol.

mod fields;
mod http;
mod kafka;
mod mysql;
mod postgres;
mod redis;
mod tcp;
mod tls;

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use percent_encoding::percent_decode_str;
use seawall_policy::dependency::ProbeResult;
use seawall_wire::Socket;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};

use super::Node;
use crate::config::dependency::{NodeProtocol, NodeUrl};
use crate::faults;

/// Error text comes from the node, and is retained in statuses and events.
const MAX_ERROR_CHARS: usize = 300;

pub(crate) enum ProbeOutcome {
    /// `latency` excludes connecting.
    Responded {
        reading: ProbeResult,
        latency: Duration,
    },
    /// The node refused the connection because it is at its connection limit.
    Saturated(String),
    Failed(String),
}

/// Keeps one connection, and drops it on any failure.
pub(crate) struct Probe {
    pub(super) node: Arc<Node>,
    url: NodeUrl,
    connection: Option<ProbeConnection>,
}

impl Probe {
    pub(crate) fn new(url: &NodeUrl, node: Arc<Node>) -> Self {
        Self { node, url: url.clone(), connection: None }
    }

    pub(crate) async fn run(&mut self, probe_timeout: Duration) -> ProbeOutcome {
        match timeout(probe_timeout, self.query_node(probe_timeout)).await {
            Ok(Ok(result)) => result,
            Ok(Err(error)) if is_connection_limit(&error) => {
                ProbeOutcome::Saturated(self.redact_error(&describe_error(&error)))
            }
            Ok(Err(error)) => ProbeOutcome::Failed(self.redact_error(&describe_error(&error))),
            Err(_) => ProbeOutcome::Failed(format!("no response within timeout={probe_timeout:?}")),
        }
    }

    async fn query_node(&mut self, probe_timeout: Duration) -> anyhow::Result<ProbeOutcome> {
        // Once the name no longer resolves to the connection's server, sessions go elsewhere.
        let probed_address = *self.node.probed_address.lock();
        let is_current = probed_address.is_none_or(|address| self.node.has_address(address));
        let connection = self.connection.take().filter(|_| is_current);
        let started_at = Instant::now();
        faults::apply_to_io(self.node.get_fault()).await?;
        let injected_delay = started_at.elapsed();
        let mut connection = match connection {
            Some(connection) => connection,
            None => ProbeConnection::open(&self.url, &self.node).await?,
        };
        let sent_at = Instant::now();
        let mut connect_latency = None;
        let reading = match &mut connection {
            ProbeConnection::Mysql(connection) => mysql::probe_node(connection).await?,
            ProbeConnection::Postgres(connection) => connection.probe_node().await?,
            ProbeConnection::Redis(connection) => connection.probe_node().await?,
            ProbeConnection::Kafka(broker) => broker.probe_node().await?,
            ProbeConnection::Http(pool) => http::probe_node(pool, &self.url).await?,
            // Without an application protocol, only a new connection shows that the node is up.
            ProbeConnection::Tcp(greeting_check) => {
                let stream = connect(&self.node).await?;
                connect_latency = Some(sent_at.elapsed());
                greeting_check.run(stream, &self.node, probe_timeout).await?;
                ProbeResult::default()
            }
        };
        self.connection = Some(connection);
        let latency = injected_delay + connect_latency.unwrap_or(sent_at.elapsed());
        Ok(ProbeOutcome::Responded { reading, latency })
    }

    /// A server may quote the credentials that it rejects.
    fn redact_error(&self, error: &str) -> String {
        let passwords = [get_password(&self.url), get_option(&self.url, &["password"])];
        let passwords = passwords.iter().flatten().filter(|password| !password.is_empty());
        let error =
            passwords.fold(error.to_owned(), |error, password| error.replace(password, "***"));
        error.chars().filter(|char| !char.is_control()).take(MAX_ERROR_CHARS).collect()
    }
}

fn is_connection_limit(error: &anyhow::Error) -> bool {
    mysql::is_connection_limit(error)
        || postgres::is_connection_limit(error)
        || redis::is_connection_limit(error)
}

/// The error and those of its causes that it does not already quote.
fn describe_error(error: &anyhow::Error) -> String {
    let causes = error.chain().skip(1).map(ToString::to_string);
    causes.fold(error.to_string(), |text, cause| match text.contains(&cause) {
        true => text,
        false => format!("{text}: {cause}"),
    })
}

/// Whether the driver accepts the URL's options.
pub(super) fn is_valid_url(url: &NodeUrl) -> bool {
    match url.protocol {
        NodeProtocol::Mysql => mysql::parse_tls_options(url).is_ok(),
        NodeProtocol::Postgres => postgres::Options::from_url(url).is_ok(),
        NodeProtocol::Redis => redis::parse_url(url).is_ok(),
        NodeProtocol::Kafka | NodeProtocol::Http | NodeProtocol::Tcp => true,
    }
}

/// Returns a hint if the URL has a TLS option that its driver does not support. Drivers ignore
/// unknown options, and would then send the password to an unverified server.
pub(super) fn check_tls_options(url: &NodeUrl) -> Option<&'static str> {
    let (supported_options, hint): (&[_], _) = match url.protocol {
        NodeProtocol::Mysql => (&mysql::TLS_OPTIONS, "use `?ssl-mode=verify_identity&ssl-ca=FILE`"),
        NodeProtocol::Postgres => {
            (&postgres::TLS_OPTIONS, "use `?sslmode=verify-full&sslrootcert=FILE`")
        }
        NodeProtocol::Redis => (&[], "use rediss://, with SSL_CERT_FILE for a private CA"),
        NodeProtocol::Kafka | NodeProtocol::Http | NodeProtocol::Tcp => return None,
    };
    let is_tls_option =
        |name: &str| ["ssl", "tls"].iter().any(|keyword| name.to_lowercase().contains(keyword));
    let mut names = url.secret_url.query_pairs().map(|(name, _)| name);
    names.any(|name| is_tls_option(&name) && !supported_options.contains(&&*name)).then_some(hint)
}

enum ProbeConnection {
    Mysql(mysql::Connection),
    Postgres(postgres::Connection),
    Redis(redis::Connection),
    Kafka(kafka::BrokerConnection),
    Http(std::rc::Rc<seawall_wire::Pool>),
    Tcp(tcp::GreetingCheck),
}

impl ProbeConnection {
    async fn open(url: &NodeUrl, node: &Node) -> anyhow::Result<Self> {
        Ok(match url.protocol {
            NodeProtocol::Mysql => Self::Mysql(mysql::open_connection(url, node).await?),
            NodeProtocol::Postgres => Self::Postgres(postgres::Connection::open(url, node).await?),
            NodeProtocol::Redis => Self::Redis(redis::Connection::open(url, node).await?),
            NodeProtocol::Kafka => Self::Kafka(kafka::BrokerConnection::new(connect(node).await?)),
            NodeProtocol::Http => Self::Http(http::create_pool(url, select_address(node).await?)?),
            NodeProtocol::Tcp => Self::Tcp(tcp::GreetingCheck::default()),
        })
    }
}

async fn connect(node: &Node) -> std::io::Result<TcpStream> {
    let stream = node.connect().await?;
    *node.probed_address.lock() = stream.peer_addr().ok();
    Ok(stream)
}

async fn connect_unix(path: impl AsRef<std::path::Path>) -> std::io::Result<Socket> {
    Ok(tokio::net::UnixStream::connect(path).await?.into())
}

/// A reachable address, for a client that makes its own connections.
async fn select_address(node: &Node) -> std::io::Result<SocketAddr> {
    match node.resolve_addresses().await?[..] {
        [only] => Ok(*node.probed_address.lock().insert(only)),
        _ => connect(node).await?.peer_addr(),
    }
}

/// The last value in the URL's query of the option that has any of these `names`.
fn get_option(url: &NodeUrl, names: &[&str]) -> Option<String> {
    let options = url.secret_url.query_pairs().filter(|(name, _)| names.contains(&&**name));
    options.last().map(|(_, value)| value.into())
}

fn get_password(url: &NodeUrl) -> Option<String> {
    url.secret_url.password().map(decode_component)
}

fn get_user(url: &NodeUrl) -> Option<String> {
    Some(decode_component(url.secret_url.username())).filter(|user| !user.is_empty())
}

fn get_database(url: &NodeUrl) -> Option<String> {
    Some(decode_component(url.secret_url.path().trim_start_matches('/')))
        .filter(|name| !name.is_empty())
}

fn decode_component(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into()
}
