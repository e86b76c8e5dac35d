//! The listening sockets of the process.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use anyhow::anyhow;
use socket2::Socket;

use super::upgrade::InheritedFds;
use crate::config::ListenAddress;
use crate::dependency;
use crate::runtime_config::RuntimeConfig;
use crate::sockets::{Acceptor, HandshakeOptions, Listener, ListenerKind};
use crate::util::blocking::{FILE_TIMEOUT, run_blocking};

pub(super) struct ListenSockets {
    admin: BoundSocket,
    traffic: Vec<BoundSocket>,
}

struct BoundSocket {
    /// Identifies the socket across reloads and upgrades.
    name: String,
    /// The local address, with the assigned port if the config specifies port 0.
    address: ListenAddress,
    socket: Socket,
}

impl BoundSocket {
    fn open(
        config_key: &str,
        address: &ListenAddress,
        existing_fds: &mut InheritedFds,
    ) -> anyhow::Result<Self> {
        let name = format!("{config_key} {address}");
        let inherited = existing_fds.take(&name).map(|fd| Ok(fd.into()));
        let socket: Socket = inherited.unwrap_or_else(|| crate::sockets::bind_listener(address)).map_err(|error| {
            let hint = match error.kind() {
                io::ErrorKind::AddrInUse => "stop the program that uses it, or set another address",
                _ => "set another address",
            };
            anyhow!(
                "cannot listen on {address}: {error}; {hint} with `{config_key}` in the config or \
                 --{config_key}"
            )
        })?;
        let address = socket.local_addr()?.as_socket().map_or(address.clone(), ListenAddress::Tcp);
        Ok(Self { name, address, socket })
    }
}

impl ListenSockets {
    pub(super) fn new(
        runtime_config: &RuntimeConfig,
        inherited_fds: &mut InheritedFds,
    ) -> anyhow::Result<Self> {
        Ok(Self {
            admin: BoundSocket::open("admin", &runtime_config.admin_address, inherited_fds)?,
            traffic: Vec::new(),
        })
    }

    pub(super) fn get_admin_address(&self) -> ListenAddress {
        self.admin.address.clone()
    }

    pub(super) fn create_admin_acceptor(&self) -> io::Result<Acceptor> {
        Acceptor::new(self.admin.socket.try_clone()?)
    }

    pub(super) fn get_traffic_addresses(&self) -> Vec<ListenAddress> {
        self.traffic.iter().map(|bound| bound.address.clone()).collect()
    }

    /// Opens all listeners of `runtime_config`, reusing the sockets of unchanged addresses. On
    /// failure, changes nothing. Returns duplicated descriptors for the worker that accepts.
    pub(super) async fn apply_config(
        &mut self,
        runtime_config: &Arc<RuntimeConfig>,
        mut existing_fds: InheritedFds,
    ) -> anyhow::Result<Vec<Listener>> {
        for bound in &self.traffic {
            existing_fds.insert(bound.name.clone(), bound.socket.try_clone()?.into());
        }
        // Binding a Unix socket creates a file.
        let runtime_config = runtime_config.clone();
        let open = move || open_listeners(&runtime_config, &mut existing_fds);
        let (traffic, listeners) =
            run_blocking("opening the listeners", FILE_TIMEOUT, open).await?;
        for bound in
            traffic.iter().filter(|new| self.traffic.iter().all(|old| old.name != new.name))
        {
            tracing::info!("listening on {}", bound.address);
        }
        self.traffic = traffic;
        Ok(listeners)
    }

    pub(super) fn export_fds(&self) -> impl Iterator<Item = (String, BorrowedFd<'_>)> {
        self.traffic
            .iter()
            .chain([&self.admin])
            .map(|bound| (bound.name.clone(), bound.socket.as_fd()))
    }

    pub(super) fn close_traffic_sockets(&mut self) {
        self.traffic.clear();
    }
}

fn open_listeners(
    runtime_config: &RuntimeConfig,
    existing_fds: &mut InheritedFds,
) -> anyhow::Result<(Vec<BoundSocket>, Vec<Listener>)> {
    let mut traffic = Vec::new();
    let mut listeners = Vec::new();
    for listen in &runtime_config.listeners {
        let bound = BoundSocket::open("listen", &listen.address, existing_fds)?;
        let options = HandshakeOptions { tls: listen.tls, proxy_protocol: listen.proxy_protocol };
        listeners.push(Listener {
            socket: bound.socket.try_clone()?,
            kind: ListenerKind::Http(options),
        });
        traffic.push(bound);
    }
    for (address, proxy) in
        runtime_config.dependencies.iter().flat_map(|dependency| dependency.list_listeners())
    {
        let bound = BoundSocket::open(
            "listen",
            &runtime_config.source.resolve_address(&address),
            existing_fds,
        )?;
        if matches!(address, ListenAddress::Tcp(_)) {
            // Accepted connections inherit the option, so a dead client's permit is released.
            bound.socket.set_tcp_keepalive(&dependency::TCP_KEEPALIVE)?;
        }
        listeners.push(Listener {
            socket: bound.socket.try_clone()?,
            kind: ListenerKind::TcpProxy(proxy),
        });
        traffic.push(bound);
    }
    Ok((traffic, listeners))
}
