//! Listening sockets, and the connections that they accept.

use crate::config::ListenAddress;
use crate::dependency::TcpProxy;
use crate::util::log::LogThrottle;
use socket2::Domain;
use socket2::SockAddr;
use socket2::Type;
use std::io;
use std::net::IpAddr;
use std::net::Ipv4Addr;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

/// The kernel caps this at its own limit.
const BACKLOG: i32 = 65535;

/// The backoff after a failed accept, such as on file descriptor exhaustion. Clients wait in the
/// backlog.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(50);

pub(crate) fn bind_listener(address: &ListenAddress) -> io::Result<socket2::Socket> {
    let socket = match address {
        ListenAddress::Tcp(address) => {
            let socket = socket2::Socket::new(Domain::for_address(*address), Type::STREAM, None)?;
            socket.set_reuse_address(true)?;
            // Accepted connections inherit this.
            socket.set_tcp_nodelay(true)?;
            if address.is_ipv6() {
                socket.set_only_v6(false)?;
            }
            socket.bind(&(*address).into())?;
            socket
        }
        ListenAddress::Unix(path) => {
            let is_socket =
                path.symlink_metadata().is_ok_and(|metadata| metadata.file_type().is_socket());
            let is_refused = |error: io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
            if is_socket && UnixStream::connect(path).is_err_and(is_refused) {
                std::fs::remove_file(path)?;
            }
            let socket = socket2::Socket::new(Domain::UNIX, Type::STREAM, None)?;
            socket.bind(&SockAddr::unix(path)?)?;
            socket
        }
    };
    socket.listen(BACKLOG)?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

/// A traffic listener, as it is passed to the accepting worker.
pub(crate) struct Listener {
    pub socket: socket2::Socket,
    pub kind: ListenerKind,
}

/// The handler for a listener's connections.
#[derive(Clone)]
pub(crate) enum ListenerKind {
    Http(HandshakeOptions),
    TcpProxy(Arc<TcpProxy>),
}

/// The handshakes that precede HTTP on a listener's connections.
#[derive(Clone, Copy)]
pub(crate) struct HandshakeOptions {
    pub tls: bool,
    pub proxy_protocol: bool,
}

/// A connection that is not yet registered with a runtime, so that any worker can take it.
pub(crate) struct AcceptedSocket {
    pub socket: socket2::Socket,
    /// `None` on a Unix socket.
    pub peer: Option<IpAddr>,
}

impl AcceptedSocket {
    /// Returns the loopback address for a Unix socket.
    pub(crate) fn get_peer_address(&self) -> IpAddr {
        self.peer.unwrap_or(Ipv4Addr::LOCALHOST.into())
    }

    pub(crate) fn register(self) -> io::Result<seawall_wire::Socket> {
        let fd = OwnedFd::from(self.socket);
        Ok(match self.peer {
            Some(_) => tokio::net::TcpStream::from_std(fd.into())?.into(),
            None => tokio::net::UnixStream::from_std(fd.into())?.into(),
        })
    }
}

pub(crate) struct Acceptor {
    pub socket: AsyncFd<socket2::Socket>,
    pub warnings: LogThrottle,
}

impl Acceptor {
    pub(crate) fn new(socket: socket2::Socket) -> io::Result<Self> {
        #[expect(
            unsafe_code,
            reason = "tokio's own listeners tie each connection to their runtime"
        )]
        // SAFETY: the socket owns its descriptor, which is not replaced or closed while registered.
        let socket = unsafe { AsyncFd::register_with_interest(socket, Interest::READABLE) }?;
        Ok(Self { socket, warnings: LogThrottle::default() })
    }

    pub(crate) async fn accept(&self) -> AcceptedSocket {
        loop {
            match self.socket.async_io(Interest::READABLE, accept_nonblocking).await {
                Ok((socket, peer)) => {
                    let peer = peer.as_socket().map(|address| address.ip().to_canonical());
                    return AcceptedSocket { socket, peer };
                }
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    self.warnings.warn(format_args!("cannot accept connections: {error}"));
                    tokio::time::sleep(ACCEPT_BACKOFF).await;
                }
            }
        }
    }
}

#[cfg(target_os = "linux")]
fn accept_nonblocking(listener: &socket2::Socket) -> io::Result<(socket2::Socket, SockAddr)> {
    use rustix::net::SocketFlags;
    listener.accept4((SocketFlags::NONBLOCK | SocketFlags::CLOEXEC).bits().cast_signed())
}

#[cfg(not(target_os = "linux"))]
fn accept_nonblocking(listener: &socket2::Socket) -> io::Result<(socket2::Socket, SockAddr)> {
    let (socket, peer) = listener.accept()?;
    socket.set_nonblocking(true)?;
    Ok((socket, peer))
}
