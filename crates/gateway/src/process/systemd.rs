//! The `sd_notify` protocol. The `sd-notify` crate's sender blocks, and has no abstract addresses.

use std::ffi::OsStr;
use std::io;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

use sd_notify::NotifyState;

/// Applies when the service manager's receive queue is full.
const SEND_TIMEOUT: Duration = Duration::from_secs(2);

/// Does nothing unless `NOTIFY_SOCKET` is set.
pub(super) async fn notify_manager(states: &[NotifyState<'_>]) {
    let Some(name) = std::env::var_os("NOTIFY_SOCKET").filter(|name| !name.is_empty()) else {
        return;
    };
    let message: String = states.iter().map(|state| format!("{state}\n")).collect();
    if let Err(error) = send_message(&name, &message).await {
        tracing::warn!("cannot notify NOTIFY_SOCKET={}: {error}", name.display());
    }
}

async fn send_message(name: &OsStr, message: &str) -> io::Result<()> {
    let socket = UnixDatagram::unbound()?;
    socket.set_nonblocking(true)?;
    socket.connect_addr(&parse_address(name)?)?;
    let socket = tokio::net::UnixDatagram::from_std(socket)?;
    tokio::time::timeout(SEND_TIMEOUT, socket.send(message.as_bytes())).await?.map(drop)
}

/// A leading `@` selects Linux's abstract namespace.
fn parse_address(name: &OsStr) -> io::Result<SocketAddr> {
    #[cfg(target_os = "linux")]
    if let Some(name) = name.as_encoded_bytes().strip_prefix(b"@") {
        use std::os::linux::net::SocketAddrExt;
        return SocketAddr::from_abstract_name(name);
    }
    SocketAddr::from_pathname(name)
}
