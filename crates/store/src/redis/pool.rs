//! Connection pool with one connection for each node and connection class.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio_rustls::TlsConnector;

use super::connection::{Connection, InjectedFault};
use super::url::{Address, Topology, Url};

/// Minimum interval between connection attempts to one node, regardless of the command rate.
const RECONNECT_INTERVAL: Duration = Duration::from_millis(50);

/// Each class has its own connection, which prevents head-of-line blocking between classes.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum ConnectionClass {
    /// Commands that never wait for a replica.
    NonBlocking,
    /// Writes followed by `WAIT`, which blocks the connection until a replica acknowledges them.
    Durable,
    /// Like `Durable`, but separate, so that queued claims cannot delay a lease renewal.
    Lease,
    /// Topology queries to a Sentinel or a Cluster node.
    Discovery,
}

struct PooledConnection {
    opened_at: Instant,
    connection: Arc<Connection>,
}

pub(super) struct ConnectionPool {
    pub(super) fault: InjectedFault,
    url: Url,
    tls: Option<TlsConnector>,
    connections: Mutex<HashMap<(Address, ConnectionClass), PooledConnection>>,
}

impl ConnectionPool {
    pub(super) fn new(url: Url, tls: Option<TlsConnector>) -> Self {
        Self { fault: InjectedFault::default(), url, tls, connections: Mutex::default() }
    }

    pub(super) fn get_or_connect(
        &self,
        address: &Address,
        class: ConnectionClass,
    ) -> Arc<Connection> {
        let mut connections = self.connections.lock();
        connections.retain(|_, pooled| {
            !pooled.connection.is_closed() || pooled.opened_at.elapsed() < RECONNECT_INTERVAL
        });
        let pooled = connections.entry((address.clone(), class)).or_insert_with(|| {
            let credentials = match (class, &self.url.topology) {
                (ConnectionClass::Discovery, Topology::Sentinel { .. }) => {
                    &self.url.sentinel_credentials
                }
                _ => &self.url.credentials,
            };
            let connection = Connection::open(
                address.clone(),
                credentials.clone(),
                self.tls.clone(),
                self.fault.clone(),
            );
            PooledConnection { opened_at: Instant::now(), connection: Arc::new(connection) }
        });
        pooled.connection.clone()
    }

    /// Removes the connections that fail `predicate`. Their in-flight commands still complete.
    pub(super) fn retain_connections(&self, predicate: impl Fn(&Address, ConnectionClass) -> bool) {
        self.connections.lock().retain(|(address, class), _| predicate(address, *class));
    }
}
