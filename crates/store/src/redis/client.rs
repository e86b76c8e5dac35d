//! Routes script invocations to the primary that owns their keys, and follows Cluster redirects.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsConnector;

use super::CommandError;
use super::connection::Connection;
use super::health::HealthTracker;
use super::info::ReplicaState;
use super::pool::{ConnectionClass, ConnectionPool};
use super::reply::Reply;
use super::topology::{TopologyResolver, TopologySnapshot, compute_hash_slot};
use super::url::{Address, Topology, Url};

/// Version of the key and value layout. A release that changes either must increment it.
const SCHEMA_VERSION: &str = "v1";

/// Interval between topology refreshes, and the maximum backoff while they fail.
const REFRESH_INTERVAL: Duration = Duration::from_millis(500);

/// Minimum delay between topology refreshes. It doubles after each failure.
const MIN_BACKOFF: Duration = Duration::from_millis(50);

/// Reaching a migrating slot can take a `MOVED` and an `ASK` redirect.
const MAX_ROUTING_ATTEMPTS: usize = 3;

/// How long a durable write waits for a replica's acknowledgement.
const REPLICA_TIMEOUT_MS: &str = "500";

/// A Lua script, invoked by its SHA-1 hash.
pub(crate) struct Script {
    source: &'static str,
    hash: OnceLock<String>,
}

impl Script {
    pub(crate) const fn new(source: &'static str) -> Self {
        Self { source, hash: OnceLock::new() }
    }

    fn get_hash(&self) -> &str {
        self.hash.get_or_init(|| redis::Script::new(self.source).get_hash().into())
    }
}

/// A script with its input. In a Cluster, all `keys` must have the same hash tag.
pub(crate) struct ScriptInvocation {
    pub(crate) script: &'static Script,
    pub(crate) keys: Vec<String>,
    pub(crate) arguments: Vec<Vec<u8>>,
    pub(crate) connection_class: ConnectionClass,
}

impl ScriptInvocation {
    fn build_command(&self, command_name: &str, script: &str) -> redis::Cmd {
        let mut command = redis::cmd(command_name);
        command.arg(script).arg(self.keys.len()).arg(&self.keys).arg(&self.arguments);
        command
    }

    /// A claim that a lagging replica lacks is lost if that replica is promoted. A lease has its
    /// fencing token for that case, so a lagging replica does not stop its holder.
    fn requires_confirmation(&self, replica_state: ReplicaState) -> bool {
        match self.connection_class {
            ConnectionClass::Durable => replica_state != ReplicaState::Absent,
            ConnectionClass::Lease => replica_state == ReplicaState::Current,
            ConnectionClass::NonBlocking | ConnectionClass::Discovery => false,
        }
    }

    /// `NOSCRIPT` proves that nothing ran, so the fallback to `EVAL` cannot run the script twice.
    async fn execute(
        &self,
        connection: &Connection,
        is_asking: bool,
    ) -> Result<Reply, CommandError> {
        let send_script = async |command_name, script| match is_asking {
            true => connection.send_asking(self.build_command(command_name, script)).await,
            false => connection.send_command(&self.build_command(command_name, script)).await,
        };
        match send_script("EVALSHA", self.script.get_hash()).await? {
            Reply::Error(error) if error.starts_with("NOSCRIPT") => {
                send_script("EVAL", self.script.source).await
            }
            reply => Ok(reply),
        }
    }
}

/// Topology-aware Redis client. Its async methods must run on the Redis thread.
pub(crate) struct Client {
    pub(crate) health: HealthTracker,
    url: Url,
    key_prefix: String,
    pub(super) pool: ConnectionPool,
    /// `None` until the first refresh completes.
    snapshot: watch::Sender<Option<TopologySnapshot>>,
    /// Triggers an early refresh after an error or a redirect.
    refresh_requested: Notify,
}

impl Client {
    pub(super) fn new(url: Url, key_prefix: String, tls: Option<TlsConnector>) -> Self {
        Self {
            health: HealthTracker::default(),
            pool: ConnectionPool::new(url.clone(), tls),
            url,
            key_prefix,
            snapshot: watch::Sender::new(None),
            refresh_requested: Notify::new(),
        }
    }

    /// `hash_tag` and `id` are integers, so that client input cannot inject text into a key.
    pub(crate) fn build_key(&self, kind: &'static str, hash_tag: u8, id: u128) -> String {
        format!("{}:{SCHEMA_VERSION}:{kind}:{{{hash_tag:02x}}}:{id:032x}", self.key_prefix)
    }

    pub(crate) fn is_cluster(&self) -> bool {
        self.url.topology == Topology::Cluster
    }

    /// Refreshes the topology snapshot and the health status until the thread stops.
    pub(super) async fn run_refresh_loop(self: Arc<Self>) {
        let probe_keys =
            (0..=u8::MAX).map(|hash_tag| self.build_key("probe", hash_tag, 0)).collect();
        let mut resolver = TopologyResolver::new(self.url.clone(), probe_keys);
        let mut backoff = MIN_BACKOFF;
        loop {
            let snapshot = resolver.resolve_topology(&self.pool).await;
            let is_reachable = snapshot.reachability_error.is_none();
            self.health.apply_snapshot(&snapshot);
            self.snapshot.send_replace(Some(snapshot));
            backoff = if is_reachable { MIN_BACKOFF } else { (2 * backoff).min(REFRESH_INTERVAL) };
            sleep(backoff).await;
            if is_reachable {
                _ = timeout(REFRESH_INTERVAL - backoff, self.refresh_requested.notified()).await;
            }
        }
    }

    /// At-most-once: after an error the script may or may not have run, and it is not retried.
    pub(crate) async fn invoke_script(
        &self,
        invocation: &ScriptInvocation,
    ) -> Result<Reply, CommandError> {
        let (address, replica_state) = self.find_primary(invocation).await?;
        self.send_with_redirects(invocation, address, replica_state).await.map_err(|error| {
            self.health.record_error();
            self.refresh_requested.notify_one();
            error.mark_as_sent()
        })
    }

    async fn find_primary(
        &self,
        invocation: &ScriptInvocation,
    ) -> Result<(Address, ReplicaState), CommandError> {
        let hash_slot = invocation.keys.first().map_or(0, |key| compute_hash_slot(key));
        _ = self.snapshot.subscribe().wait_for(Option::is_some).await;
        let snapshot = self.snapshot.borrow();
        let mut primaries = snapshot.iter().flat_map(|snapshot| &snapshot.primaries);
        let primary = primaries.find(|primary| primary.owns_slot(hash_slot)).ok_or_else(|| {
            let error = snapshot.as_ref().and_then(|snapshot| snapshot.reachability_error.clone());
            error
                .unwrap_or_else(|| CommandError::new(format!("no primary serves slot {hash_slot}")))
        })?;
        Ok((primary.address.clone(), primary.replica_state))
    }

    async fn send_with_redirects(
        &self,
        invocation: &ScriptInvocation,
        mut address: Address,
        replica_state: ReplicaState,
    ) -> Result<Reply, CommandError> {
        let mut is_asking = false;
        for _ in 0..MAX_ROUTING_ATTEMPTS {
            let connection = self.pool.get_or_connect(&address, invocation.connection_class);
            let reply = invocation.execute(&connection, is_asking).await?;
            if let Reply::Error(error) = reply {
                let redirect = parse_redirect(&error, &address)
                    .filter(|_| self.is_cluster())
                    .ok_or_else(|| self.record_error_reply(&address, &error))?;
                address = redirect.target;
                is_asking = redirect.is_ask;
                self.refresh_requested.notify_one();
                continue;
            }
            if invocation.requires_confirmation(replica_state) {
                self.wait_for_replica(&connection, &address).await?;
            }
            return Ok(reply);
        }
        Err(CommandError::new(format!("{address}: too many redirects ({MAX_ROUTING_ATTEMPTS})")))
    }

    async fn wait_for_replica(
        &self,
        connection: &Connection,
        node: &Address,
    ) -> Result<(), CommandError> {
        match connection.send_arguments(&["WAIT", "1", REPLICA_TIMEOUT_MS]).await? {
            Reply::Integer(1..) => Ok(()),
            Reply::Integer(_) => Err(CommandError::new(format!(
                "{node}: no replica confirmed the write within {REPLICA_TIMEOUT_MS} ms"
            ))),
            Reply::Error(error) => {
                Err(self.record_error_reply(node, &format!("{error} (in reply to WAIT)")))
            }
            _ => Err(CommandError::new(format!("{node}: the reply to WAIT is not an integer"))),
        }
    }

    fn record_error_reply(&self, node: &Address, message: &str) -> CommandError {
        // For an unknown command, Redis quotes the arguments, which must not be logged.
        let message = message.split(", with args").next().unwrap_or_default();
        let error_code = message.split(' ').next().unwrap_or_default();
        let error = CommandError::new(format!("{node}: {message}"));
        self.health.record_rejection(error_code, &error);
        error
    }
}

/// A `MOVED` or `ASK` reply. Either proves that the command did not run.
struct Redirect {
    target: Address,
    is_ask: bool,
}

fn parse_redirect(message: &str, sender: &Address) -> Option<Redirect> {
    let mut tokens = message.split(' ');
    let error_code = tokens.next().filter(|code| ["MOVED", "ASK"].contains(code))?;
    let (host, port) = tokens.nth(1)?.rsplit_once(':')?;
    let host = if host.is_empty() { &sender.host } else { host };
    let target = Address { host: host.into(), port: port.parse().ok()? };
    Some(Redirect { target, is_ask: error_code == "ASK" })
}
