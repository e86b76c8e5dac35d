//! The remote end of a downstream connection.

use crate::downstream::connection_auth::ConnectionAuth;
use std::fmt::NumBuffer;
use std::net::IpAddr;
use std::rc::Rc;

/// The remote end of a downstream connection.
pub(crate) struct Peer {
    pub address: IpAddr,
    /// `address`, formatted once per connection.
    pub address_text: String,
    pub is_tls: bool,
    pub(crate) connection_auth: ConnectionAuth,
}

impl Peer {
    pub(crate) fn new(address: IpAddr, is_tls: bool) -> Rc<Self> {
        let connection_auth = ConnectionAuth::default();
        Rc::new(Self { address, address_text: format_address(address), is_tls, connection_auth })
    }

    /// The peer of a subrequest, which the gateway originates.
    pub(crate) fn new_loopback(is_tls: bool) -> Rc<Self> {
        Self::new(std::net::Ipv4Addr::LOCALHOST.into(), is_tls)
    }
}

/// `Display` takes several times as long, which a connection with one request notices.
fn format_address(address: IpAddr) -> String {
    let IpAddr::V4(address) = address else { return address.to_string() };
    let mut text = String::with_capacity(16);
    for octet in address.octets() {
        text.push_str(octet.format_into(&mut NumBuffer::new()));
        text.push('.');
    }
    text.pop();
    text
}
