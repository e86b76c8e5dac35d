//! Load accounting and client affinity for one proxied connection.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::Node;

/// Counts towards its node's load until it is dropped.
///
/// Drivers cancel a query on a second connection, by an id that is valid only on the node that runs
/// the query. Where the port cannot recognize that connection, a session pins its client: further
/// connections from the same address go to the same node.
pub(super) struct Session {
    pub(super) node: Arc<Node>,
    client_ip: Option<IpAddr>,
    is_pinning: AtomicBool,
}

impl Session {
    pub(super) fn open(node: &Arc<Node>, client_ip: Option<IpAddr>, is_pinning: bool) -> Self {
        node.open_sessions.fetch_add(1, Relaxed);
        node.total_sessions.fetch_add(1, Relaxed);
        if is_pinning {
            *node.pinned_clients.lock().entry(client_ip).or_default() += 1;
        }
        Self { node: node.clone(), client_ip, is_pinning: is_pinning.into() }
    }

    pub(super) fn is_pinning(&self) -> bool {
        self.is_pinning.load(Relaxed)
    }

    pub(super) fn unpin_client(&self) {
        if !self.is_pinning.swap(false, Relaxed) {
            return;
        }
        let mut pinned_clients = self.node.pinned_clients.lock();
        match pinned_clients.get_mut(&self.client_ip) {
            Some(session_count @ 2..) => *session_count -= 1,
            _ => _ = pinned_clients.remove(&self.client_ip),
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.unpin_client();
        self.node.open_sessions.fetch_sub(1, Relaxed);
    }
}
