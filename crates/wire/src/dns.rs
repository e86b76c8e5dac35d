//! Host name resolution and address selection.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use dns_lookup::{AddrInfoHints, LookupErrorKind, SockType};
use tokio::net::TcpStream;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::{sleep, timeout};

use crate::Address;

/// The delay between connection attempts to the addresses of one name (RFC 8305, section 5).
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);

/// How long [`resolve_reachable`] searches for an address that accepts a connection.
const SELECTION_TIMEOUT: Duration = Duration::from_secs(5);

/// Resolves `host` to endpoint addresses, in a stable order. Errors are those of [`lookup_host`].
pub async fn resolve_endpoints(host: &str, port: u16) -> io::Result<Vec<Address>> {
    Ok(pair_address_families(lookup_host(host, port).await?))
}

/// Returns the first endpoint of `host` that accepts a connection. If none does, it returns the
/// first endpoint, so that the caller's own connection attempt reports the cause.
pub async fn resolve_reachable(host: &str, port: u16) -> io::Result<Address> {
    let addresses = lookup_host(host, port).await?;
    let mut endpoints = pair_address_families(addresses.clone());
    if endpoints.len() > 1
        && let Ok(Ok(stream)) = timeout(SELECTION_TIMEOUT, connect_any(&addresses)).await
    {
        return Ok(stream.peer_addr()?.into());
    }
    Ok(endpoints.swap_remove(0))
}

/// Connects to one of `addresses`, as Happy Eyeballs does (RFC 8305): each is tried in order, when
/// the previous attempt has failed or has taken 250 ms. If all fail, it returns the last error.
pub async fn connect_any(addresses: &[SocketAddr]) -> io::Result<TcpStream> {
    let mut remaining = addresses.iter();
    let mut attempts = JoinSet::new();
    let mut last_error = io::Error::from(io::ErrorKind::AddrNotAvailable);
    loop {
        if let Some(&address) = remaining.next() {
            attempts.spawn(TcpStream::connect(address));
        }
        tokio::select! {
            attempt = attempts.join_next() => match attempt.transpose()? {
                Some(Ok(stream)) => return Ok(stream),
                Some(Err(error)) => last_error = error,
                None => return Err(last_error),
            },
            () = sleep(ATTEMPT_DELAY), if remaining.len() > 0 => {}
        }
    }
}

/// The socket addresses of `host`, at least one, in the resolver's order of preference.
///
/// This uses the system resolver, so the hosts file and search domains apply as they do for every
/// other program. The error kind is [`io::ErrorKind::NotFound`] only if the resolver responded that
/// the name does not exist or has no address.
pub async fn lookup_host(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    if let Ok(ip) = host.parse() {
        return Ok(vec![SocketAddr::new(ip, port)]);
    }
    let host = host.to_owned();
    spawn_blocking(move || lookup_host_blocking(&host, port)).await?
}

/// Calls `getaddrinfo` directly, because the standard library discards the error code that
/// distinguishes NXDOMAIN from a resolver failure.
fn lookup_host_blocking(host: &str, port: u16) -> io::Result<Vec<SocketAddr>> {
    let hints = AddrInfoHints { socktype: SockType::Stream.into(), ..AddrInfoHints::default() };
    let records = dns_lookup::getaddrinfo(Some(host), None, Some(hints)).map_err(|error| {
        let kind = match error.kind() {
            LookupErrorKind::NoName | LookupErrorKind::NoData => io::ErrorKind::NotFound,
            _ => io::ErrorKind::Other,
        };
        io::Error::new(kind, io::Error::from(error))
    })?;
    let mut addresses: Vec<_> = records.flatten().map(|record| record.sockaddr).collect();
    if addresses.is_empty() {
        return Err(io::Error::new(io::ErrorKind::NotFound, "the name has no address"));
    }
    for address in &mut addresses {
        address.set_port(port);
    }
    Ok(addresses)
}

/// Pairs IPv4 with IPv6 addresses, so that a dual-stack host is one endpoint and not two.
/// `localhost` is the common case, and servers often listen on only one of its addresses.
fn pair_address_families(mut addresses: Vec<SocketAddr>) -> Vec<Address> {
    addresses.sort_unstable();
    addresses.dedup();
    let (v4, v6): (Vec<_>, Vec<_>) = addresses.into_iter().partition(SocketAddr::is_ipv4);
    let (primaries, fallbacks) = if v4.len() >= v6.len() { (v4, v6) } else { (v6, v4) };
    let mut fallbacks = fallbacks.into_iter();
    primaries
        .into_iter()
        .map(|primary| Address::Tcp { primary, fallback: fallbacks.next() })
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dual_stack_host_is_one_endpoint() {
        let [v4, v6] = ["127.0.0.1:80", "[::1]:80"].map(|text| text.parse().unwrap());
        assert_eq!(
            pair_address_families(vec![v6, v4, v4]),
            [Address::Tcp { primary: v4, fallback: Some(v6) }]
        );
        assert_eq!(pair_address_families(vec![v6]), [v6.into()]);
    }
}
