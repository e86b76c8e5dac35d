//! One node of a dependency: its addresses, session counts and injected fault.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;
use std::{fmt, io};

use parking_lot::Mutex;
use seawall_policy::dns::AddressCache;
use seawall_policy::drill::FaultEffect;
use tokio::net::TcpStream;
use tokio::sync::watch;

use crate::config::dependency::NodeUrl;
use crate::util::dns::DnsRefresh;

const DNS_REFRESH_INTERVAL: Duration = Duration::from_secs(1);

/// Compared by identity. A reload preserves the node if its address is unchanged.
#[derive(Debug)]
pub(crate) struct Node {
    /// As `host:port`.
    pub(super) address: String,
    host: String,
    port: u16,
    resolved: Mutex<AddressCache<SocketAddr>>,
    /// Where the probe last connected. Sessions try it first.
    pub(super) probed_address: Mutex<Option<SocketAddr>>,
    /// Its `tcp` probe has received a MySQL greeting.
    pub(super) is_mysql: AtomicBool,
    /// The number of open sessions that pin each client to it. `None` is the Unix socket's clients.
    pub(super) pinned_clients: Mutex<HashMap<Option<IpAddr>, usize>>,
    /// Orders nodes with equal load, so that gateways do not all choose the same one.
    pub(super) tie_breaker: u64,
    /// Latency of the last successful probe, excluding connection setup.
    pub(super) latency: Mutex<Duration>,
    pub(super) open_sessions: AtomicU64,
    pub(super) total_sessions: AtomicU64,
    /// The fault that a drill has injected.
    pub(super) fault: watch::Sender<Option<FaultEffect>>,
    is_fresh: AtomicBool,
}

impl Node {
    pub(crate) fn new(url: &NodeUrl) -> Self {
        Self {
            address: url.to_string(),
            host: url.host.clone(),
            port: url.port,
            resolved: Mutex::default(),
            probed_address: Mutex::default(),
            is_mysql: false.into(),
            pinned_clients: Mutex::default(),
            tie_breaker: std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), url.port),
            latency: Mutex::default(),
            open_sessions: 0.into(),
            total_sessions: 0.into(),
            fault: watch::Sender::new(None),
            is_fresh: true.into(),
        }
    }

    /// Keeps its addresses current until the future is dropped.
    pub(super) async fn refresh_dns_periodically(&self) {
        loop {
            let refresh = self.refresh_addresses().await;
            tokio::time::sleep(refresh.next_delay).await;
        }
    }

    async fn refresh_addresses(&self) -> DnsRefresh {
        let result = seawall_wire::lookup_host(&self.host, self.port).await;
        DnsRefresh::apply(&mut self.resolved.lock(), result, DNS_REFRESH_INTERVAL)
    }

    pub(super) fn has_address(&self, address: SocketAddr) -> bool {
        self.resolved.lock().addresses().contains(&address)
    }

    /// Its addresses, with the probed one first. The name is looked up only if there are none.
    pub(super) async fn resolve_addresses(&self) -> io::Result<Vec<SocketAddr>> {
        let is_unresolved = self.resolved.lock().addresses().is_empty();
        if is_unresolved && let Some(error) = self.refresh_addresses().await.error {
            return Err(error);
        }
        let mut addresses = self.resolved.lock().addresses().to_vec();
        let probed_address = *self.probed_address.lock();
        addresses.sort_by_key(|&address| Some(address) != probed_address);
        Ok(addresses)
    }

    pub(super) async fn connect(&self) -> io::Result<TcpStream> {
        let stream = seawall_wire::connect_any(&self.resolve_addresses().await?).await?;
        stream.set_nodelay(true)?;
        Ok(stream)
    }

    /// Whether reads may go to it. True until probes report otherwise.
    pub(crate) fn is_fresh(&self) -> bool {
        self.is_fresh.load(Relaxed)
    }

    pub(super) fn get_fault(&self) -> Option<FaultEffect> {
        *self.fault.borrow()
    }

    pub(crate) fn set_fault(&self, fault: Option<FaultEffect>) {
        self.fault.send_if_modified(|current| std::mem::replace(current, fault) != fault);
    }

    pub(super) fn set_fresh(&self, is_fresh: bool) {
        self.is_fresh.store(is_fresh, Relaxed);
    }
}

impl PartialEq for Node {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.address)
    }
}
