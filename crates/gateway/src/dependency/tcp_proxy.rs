//! A TCP proxy to a dependency's primary, or to a replica that is within `max_lag`.

use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use seawall_api::ProxyStatus;
use seawall_policy::dependency::{AccessMode, NodeSet};
use seawall_wire::Socket;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional_with_sizes};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::delayed_stream::DelayedStream;
use super::postgres_startup::{Startup, peek_startup, relay_negotiation};
use super::resizable_semaphore::ResizableSemaphore;
use super::session::Session;

use super::{DependencyState, Node};
use crate::config::dependency::{NodeProtocol, TcpProxyConfig};
use crate::faults;

/// Maximum number of queued clients. Each holds a file descriptor.
const MAX_QUEUED_CLIENTS: usize = 1024;

/// Maximum number of concurrent cancel requests. They do not count towards `max_connections`.
const MAX_CONCURRENT_CANCELS: usize = 32;

/// A PostgreSQL client that sends nothing for this long is treated as a session.
const STARTUP_TIMEOUT: Duration = Duration::from_secs(1);

/// Per direction of a session. Most queries and responses fit in one read.
const RELAY_BUFFER_BYTES: usize = 16 * 1024;

/// Allows for one SYN retransmission.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// Delay after a failed connection attempt.
const RECONNECT_BACKOFF: Duration = Duration::from_millis(100);

/// Shorter than the time after which firewalls drop an idle connection.
pub(crate) const TCP_KEEPALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_mins(1));

pub(crate) struct TcpProxy {
    state: Arc<DependencyState>,
    access_mode: AccessMode,
    connection_slots: ResizableSemaphore,
    queue_slots: Semaphore,
    /// Bounds the clients whose first packet is awaited, or whose cancel is being forwarded.
    startup_slots: Semaphore,
    cancel_slots: Semaphore,
    /// Makes selecting a node and pinning the client to it atomic.
    selection_lock: Mutex<()>,
    node_kind: Mutex<NodeProtocol>,
    max_wait: Mutex<Duration>,
    refused_full: AtomicU64,
    refused_no_node: AtomicU64,
    evicted: AtomicU64,
}

impl TcpProxy {
    pub(super) fn new(
        state: Arc<DependencyState>,
        access_mode: AccessMode,
        node_kind: NodeProtocol,
    ) -> Self {
        Self {
            state,
            access_mode,
            connection_slots: ResizableSemaphore::new(),
            queue_slots: Semaphore::new(MAX_QUEUED_CLIENTS),
            startup_slots: Semaphore::new(MAX_QUEUED_CLIENTS),
            cancel_slots: Semaphore::new(MAX_CONCURRENT_CANCELS),
            selection_lock: Mutex::default(),
            node_kind: Mutex::new(node_kind),
            // For a client that arrives before the port is configured.
            max_wait: Mutex::new(CONNECT_TIMEOUT),
            refused_full: 0.into(),
            refused_no_node: 0.into(),
            evicted: 0.into(),
        }
    }

    pub(super) fn configure(&self, settings: &TcpProxyConfig, node_kind: NodeProtocol) {
        *self.node_kind.lock() = node_kind;
        *self.max_wait.lock() = settings.wait.0;
        self.connection_slots.set_capacity(settings.max_connections.get() as usize);
    }

    /// Relays one client until both sides have closed, or its session is evicted from the node.
    pub(crate) async fn serve(self: Arc<Self>, mut client: Socket) {
        let node_kind = *self.node_kind.lock();
        let mut startup = Startup::Opaque;
        if node_kind == NodeProtocol::Postgres
            && let Ok(_permit) = self.startup_slots.try_acquire()
        {
            startup = timeout(STARTUP_TIMEOUT, peek_startup(&mut client)).await.unwrap_or(startup);
            if let Startup::Cancel(request) = startup {
                return self.broadcast_cancel(request).await;
            }
        }
        let deadline = Instant::now() + *self.max_wait.lock();
        let Ok(queue_permit) = self.queue_slots.try_acquire() else {
            return increment_counter(&self.refused_full);
        };
        let Ok(Some(_connection_permit)) =
            timeout_at(deadline, self.connection_slots.acquire()).await
        else {
            return increment_counter(&self.refused_full);
        };
        let affinity = Affinity {
            client_ip: client.peer_ip(),
            is_required: match node_kind {
                NodeProtocol::Mysql => true,
                NodeProtocol::Postgres => !matches!(startup, Startup::Plaintext),
                NodeProtocol::Redis
                | NodeProtocol::Kafka
                | NodeProtocol::Http
                | NodeProtocol::Tcp => false,
            },
        };
        let Some((session, mut server)) = self.connect_session(deadline, affinity).await else {
            return increment_counter(&self.refused_no_node);
        };
        drop(queue_permit);
        let mut stream =
            DelayedStream { stream: &mut server, node: &session.node, delay_timer: None };
        let relay = async {
            match relay_negotiation(startup, &mut client, &mut stream).await? {
                Startup::Cancel(request) => {
                    self.broadcast_cancel(request).await;
                    return Ok(());
                }
                Startup::Plaintext => session.unpin_client(),
                Startup::EncryptionRequest | Startup::Opaque => {}
            }
            copy_bidirectional_with_sizes(
                &mut client,
                &mut stream,
                RELAY_BUFFER_BYTES,
                RELAY_BUFFER_BYTES,
            )
            .await
            .map(drop)
        };
        tokio::select! {
            // Eviction is polled first, so that no byte reaches a node that is known to be demoted.
            biased;
            () = self.wait_for_eviction(&session) => {
                // A reset discards what the kernel would still deliver to the node.
                _ = SockRef::from(&server).set_linger(Some(Duration::ZERO));
                increment_counter(&self.evicted);
            }
            () = session.node.run_relay(relay) => {}
        }
    }

    /// Sends a PostgreSQL CancelRequest to every node that has sessions. Only the node that issued
    /// its secret key acts on it.
    async fn broadcast_cancel(&self, request: Bytes) {
        let Ok(_permit) = timeout(CONNECT_TIMEOUT, self.cancel_slots.acquire()).await else {
            return increment_counter(&self.refused_full);
        };
        let mut deliveries = JoinSet::new();
        for node in self.state.node_set.borrow().nodes() {
            if node.key.open_sessions.load(Relaxed) > 0 {
                deliveries.spawn(send_cancel(node.key.clone(), request.clone()));
            }
        }
        _ = timeout(CONNECT_TIMEOUT, deliveries.join_all()).await;
    }

    /// Nothing has been sent yet, so another node may be tried until the deadline.
    async fn connect_session(
        &self,
        deadline: Instant,
        affinity: Affinity,
    ) -> Option<(Session, TcpStream)> {
        loop {
            let session = timeout_at(deadline, self.wait_for_node(affinity)).await.ok()??;
            tokio::select! {
                () = self.wait_for_eviction(&session) => {}
                result = timeout(CONNECT_TIMEOUT, connect_node(&session.node)) => match result {
                    Ok(Ok(server)) => return Some((session, server)),
                    _ => sleep(RECONNECT_BACKOFF).await,
                },
            }
            if Instant::now() >= deadline {
                return None;
            }
        }
    }

    async fn wait_for_node(&self, affinity: Affinity) -> Option<Session> {
        let mut node_set = self.state.node_set.subscribe();
        loop {
            if let Some(session) = self.open_session(&node_set.borrow_and_update(), affinity) {
                return Some(session);
            }
            node_set.changed().await.ok()?;
        }
    }

    /// Selects the node to which the client is pinned, or else the one with the least connections.
    fn open_session(&self, node_set: &NodeSet<Arc<Node>>, affinity: Affinity) -> Option<Session> {
        let get_load = |node: &Arc<Node>| {
            (node.open_sessions.load(Relaxed), node.total_sessions.load(Relaxed), node.tie_breaker)
        };
        let is_pinned =
            |node: &Arc<Node>| node.pinned_clients.lock().contains_key(&affinity.client_ip);
        let is_read = self.access_mode == AccessMode::Read;
        let _guard = self.selection_lock.lock();
        let pinned_node = if is_read { node_set.pick_pinned(is_pinned) } else { None };
        let node = pinned_node.or_else(|| node_set.pick_node(self.access_mode, get_load))?;
        let is_pinning = is_read && (affinity.is_required || node.is_mysql.load(Relaxed));
        Some(Session::open(node, affinity.client_ip, is_pinning))
    }

    async fn wait_for_eviction(&self, session: &Session) {
        let is_evicted = |node_set: &NodeSet<Arc<Node>>| match session.is_pinning() {
            true => !node_set.may_keep_pinned_session(&session.node),
            false => !node_set.may_keep_session(self.access_mode, &session.node),
        };
        _ = self.state.node_set.subscribe().wait_for(is_evicted).await;
    }

    pub(super) fn get_status(&self, settings: &TcpProxyConfig) -> ProxyStatus {
        ProxyStatus {
            name: match self.access_mode {
                AccessMode::Write => "primary".into(),
                AccessMode::Read => "replicas".into(),
            },
            sessions: self.connection_slots.count_held_permits(),
            max_connections: settings.max_connections.get(),
            waiting: MAX_QUEUED_CLIENTS - self.queue_slots.available_permits(),
            refused_full: self.refused_full.load(Relaxed),
            refused_no_node: self.refused_no_node.load(Relaxed),
            evicted: self.evicted.load(Relaxed),
        }
    }
}

fn increment_counter(counter: &AtomicU64) {
    counter.fetch_add(1, Relaxed);
}

async fn connect_node(node: &Node) -> io::Result<TcpStream> {
    faults::apply_to_io(node.get_fault()).await?;
    let server = node.connect().await?;
    SockRef::from(&server).set_tcp_keepalive(&TCP_KEEPALIVE)?;
    Ok(server)
}

/// Returns when the node has closed the connection, which tells the client that the cancel is done.
async fn send_cancel(node: Arc<Node>, request: Bytes) -> io::Result<()> {
    let mut server = connect_node(&node).await?;
    server.write_all(&request).await?;
    server.read(&mut [0]).await.map(drop)
}

/// The client of a new session, and whether the session must pin it. See [`Session`].
#[derive(Clone, Copy)]
struct Affinity {
    client_ip: Option<IpAddr>,
    is_required: bool,
}
