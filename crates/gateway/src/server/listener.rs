//! The accept loop, which distributes connections among the workers.

use crate::sockets::AcceptedSocket;
use crate::sockets::Acceptor;
use crate::sockets::HandshakeOptions;
use crate::sockets::ListenerKind;
use std::rc::Rc;

use crate::proxy::RefusalExt;
use crate::state::shared_state::WorkerCommand;
use crate::state::worker::Worker;
use seawall_policy::refusal::Refusal;

/// Assigns each connection to the worker with the fewest connections. The kernel's hash-based
/// distribution is uneven for small connection counts.
pub(super) async fn distribute_connections(
    worker: Rc<Worker>,
    acceptor: Acceptor,
    listener_kind: ListenerKind,
) {
    let shared = &worker.shared;
    loop {
        let accepted = acceptor.accept().await;
        let worker_context = worker.get_context();
        let has_descriptor = worker_context.descriptor_budget.allows_client(&accepted.socket);
        let max_connections = if has_descriptor { worker_context.max_connections } else { 0 };
        match shared.assign_connection(max_connections) {
            Some(index) if index == worker.index => {
                worker.spawn_connection(accepted, listener_kind.clone())
            }
            Some(index) => {
                shared.send_command(index, WorkerCommand::Serve(accepted, listener_kind.clone()))
            }
            None => {
                accepted.reject(&listener_kind);
                worker_context.runtime_config.unrouted_stats.record_request(
                    worker.index,
                    crate::runtime_config::RequestOutcome::Refused(Refusal::TooManyConnections),
                    &crate::runtime_config::RequestRecord::default(),
                );
                let (limit_name, limit) = match has_descriptor {
                    true => ("clients.max_connections", max_connections as u64),
                    false => {
                        ("the limit on open files", worker_context.descriptor_budget.get_limit())
                    }
                };
                acceptor
                    .warnings
                    .warn(format_args!("refusing connections: at {limit_name}={limit}"));
            }
        }
    }
}

impl AcceptedSocket {
    /// Closes the connection. On plaintext HTTP, first sends a refusal if that does not block.
    fn reject(self, listener_kind: &ListenerKind) {
        if matches!(listener_kind, ListenerKind::Http(HandshakeOptions { tls: false, .. })) {
            let _ = self.socket.recv(&mut [std::mem::MaybeUninit::uninit(); 4096]);
            let _ = self.socket.send(Refusal::TooManyConnections.to_http1_text().as_bytes());
        }
    }
}
