//! Endpoint addresses and connection establishment.

use std::fmt;
use std::io;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::time::Duration;

use rustix::io::Errno;
use tokio::net::{TcpSocket, TcpStream, UnixSocket};

use crate::{DescriptorBudget, Error, Protocol, Socket, Stream, tls};

/// The address of one endpoint.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Address {
    /// A TCP endpoint.
    Tcp {
        /// The address that is tried first.
        primary: SocketAddr,
        /// The same host in the other address family. It is tried if `primary` is unreachable.
        fallback: Option<SocketAddr>,
    },
    /// The path of a Unix domain socket.
    Unix(PathBuf),
    /// A host name that did not resolve. Every connection attempt fails.
    Unresolved(String),
}

impl From<SocketAddr> for Address {
    fn from(primary: SocketAddr) -> Self {
        Self::Tcp { primary, fallback: None }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp { primary, .. } => primary.fmt(f),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
            Self::Unresolved(name) => f.write_str(name),
        }
    }
}

impl Address {
    async fn connect(&self) -> io::Result<Socket> {
        match self {
            Self::Unresolved(name) => {
                Err(io::Error::other(format!("host {name} does not resolve")))
            }
            Self::Unix(path) => {
                Ok(check_budget(UnixSocket::new_stream()?)?.connect(path).await?.into())
            }
            Self::Tcp { primary, fallback } => {
                let stream = match (connect_tcp(*primary).await, fallback) {
                    (Err(error), Some(fallback)) => connect_tcp(*fallback).await.or(Err(error))?,
                    (connected, _) => connected?,
                };
                stream.set_nodelay(true)?;
                Ok(stream.into())
            }
        }
    }
}

async fn connect_tcp(address: SocketAddr) -> io::Result<TcpStream> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() };
    check_budget(socket?)?.connect(address).await
}

fn check_budget<S: AsRawFd>(socket: S) -> io::Result<S> {
    match DescriptorBudget::from_process_limit().allows_upstream(&socket) {
        true => Ok(socket),
        false => Err(Errno::MFILE.into()),
    }
}

/// The parameters for connecting to an endpoint.
#[derive(Clone)]
pub struct ConnectTarget {
    /// The endpoint's address.
    pub address: Address,
    /// The default value of the `Host` header.
    pub authority: String,
    /// The TLS settings, or `None` for plaintext.
    pub tls: Option<tls::EndpointTls>,
    /// The timeout for connecting, including the TLS handshake.
    pub connect_timeout: Duration,
}

impl ConnectTarget {
    /// Creates a target without TLS, with `address` as its authority and a 5 s connect timeout.
    pub fn plaintext(address: SocketAddr) -> Self {
        Self {
            address: address.into(),
            authority: address.to_string(),
            tls: None,
            connect_timeout: Duration::from_secs(5),
        }
    }

    pub(crate) async fn connect(&self, protocol: Protocol) -> Result<Stream, Error> {
        let connecting = async {
            let socket = self.address.connect().await.map_err(Error::Connect)?;
            match &self.tls {
                Some(tls) => tls.handshake(socket, protocol).await.map_err(Error::Tls),
                None => Ok(Stream::Plain(socket)),
            }
        };
        tokio::time::timeout(self.connect_timeout, connecting)
            .await
            .or(Err(Error::ConnectTimeout))?
    }
}
