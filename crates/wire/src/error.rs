//! Errors of an upstream request.

use std::io;

use rustix::io::Errno;

/// A type-erased error.
pub type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// The reason that a request got no response, or an incomplete one.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The TCP or Unix connection could not be established.
    #[error("could not connect: {0}")]
    Connect(io::Error),
    /// The connection and the TLS handshake took longer than `connect_timeout`.
    #[error("could not connect within the connect timeout")]
    ConnectTimeout,
    /// The TLS handshake failed.
    #[error("the TLS handshake failed: {0}")]
    Tls(io::Error),
    /// No byte was written, or an HTTP/2 peer reported that it had not processed the request.
    #[error("the connection closed before the request was sent")]
    Unsent,
    /// The endpoint probably closed an idle connection just as it was reused, but it may also have
    /// processed the request.
    #[error("a reused keep-alive connection closed without a response")]
    StaleConnection,
    /// The connection or stream failed before the response was complete.
    #[error("the connection failed: {0}")]
    ConnectionLost(BoxError),
    /// The response violates HTTP syntax or has ambiguous framing.
    #[error("the response is not valid HTTP: {0}")]
    MalformedResponse(&'static str),
    /// The response head exceeds the size limit or the header count limit.
    #[error("the response head is over the limit of 64 KiB or 256 headers")]
    HeadTooLarge,
    /// The request body failed. The caller is at fault, not the endpoint.
    #[error("the request body failed: {0}")]
    RequestBody(BoxError),
}

impl Error {
    /// Whether the endpoint provably did not start to process the request.
    pub fn is_unsent(&self) -> bool {
        matches!(self, Self::Connect(_) | Self::ConnectTimeout | Self::Tls(_) | Self::Unsent)
    }

    /// The kind of the I/O error with which the connection failed.
    pub fn get_io_error_kind(&self) -> Option<io::ErrorKind> {
        match self {
            Self::Connect(error) | Self::Tls(error) => Some(error.kind()),
            Self::ConnectionLost(error) => error.downcast_ref().map(io::Error::kind),
            _ => None,
        }
    }

    /// The resource of this host whose exhaustion caused the error. The endpoint is not at fault.
    pub fn exhausted_local_resource(&self) -> Option<&'static str> {
        let Self::Connect(error) = self else { return None };
        match Errno::from_io_error(error)? {
            Errno::MFILE | Errno::NFILE => Some("file descriptor; raise the limit on open files"),
            Errno::NOBUFS | Errno::NOMEM => Some("memory for sockets"),
            Errno::ADDRNOTAVAIL | Errno::ADDRINUSE => {
                Some("local address and port; widen net.ipv4.ip_local_port_range")
            }
            _ => None,
        }
    }

    pub(crate) fn unexpected_eof() -> Self {
        Self::ConnectionLost("closed before the response was complete".into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn port_exhaustion_is_local_and_a_refused_connection_is_not() {
        let get_resource = |errno: Errno| Error::Connect(errno.into()).exhausted_local_resource();
        assert!(get_resource(Errno::ADDRNOTAVAIL).unwrap().contains("ip_local_port_range"));
        assert_eq!(get_resource(Errno::CONNREFUSED), None);
    }
}
