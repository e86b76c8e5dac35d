//! The handshakes that precede HTTP: the PROXY protocol, TLS and HTTP version detection.

use std::io;
use std::net::IpAddr;
use std::rc::Rc;

use bytes::{Buf, BytesMut};
use ppp::{HeaderResult, PartialResult, v1, v2};
use seawall_wire::{Protocol, Socket, Stream};
use tokio::io::AsyncReadExt;
use tokio_rustls::TlsAcceptor;

use crate::certificates::ACME_TLS_PROTOCOL;
use crate::downstream::peer::Peer;
use crate::runtime_config::RuntimeConfig;
use crate::sockets::{AcceptedSocket, HandshakeOptions};

const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0";

/// Fits a typical request head, so that version detection costs no extra read.
const READ_BUFFER_BYTES: usize = 4096;

/// In the first byte of a PROXY v2 header's SSL field: the client has connected over TLS.
const CLIENT_SSL_FLAG: u8 = 0x01;

pub(super) struct Handshake {
    pub(super) stream: Stream,
    pub(super) peer: Rc<Peer>,
    pub(super) protocol: Protocol,
}

/// What a PROXY header tells about the client's connection.
#[derive(Default)]
struct ProxyHeader {
    /// A load balancer's health check has none.
    source: Option<IpAddr>,
    is_tls: bool,
}

pub(super) async fn perform_handshake(
    accepted: AcceptedSocket,
    handshake_options: HandshakeOptions,
    runtime_config: &RuntimeConfig,
) -> io::Result<Handshake> {
    let peer_address = accepted.get_peer_address();
    let mut socket = accepted.register()?;
    let mut read_ahead = BytesMut::new();
    let mut proxy_header = ProxyHeader::default();
    if handshake_options.proxy_protocol {
        if !runtime_config.is_trusted_proxy(peer_address) {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        proxy_header = Box::pin(read_proxy_header(&mut socket, &mut read_ahead)).await?;
    }
    let address = proxy_header.source.map_or(peer_address, |source| source.to_canonical());
    let peer = Peer::new(address, handshake_options.tls || proxy_header.is_tls);
    if handshake_options.tls {
        socket.unread(read_ahead.freeze());
        let config = runtime_config.tls.clone().ok_or(io::ErrorKind::Unsupported)?;
        let stream = Box::pin(TlsAcceptor::from(config).accept(socket)).await?;
        let (_, session) = stream.get_ref();
        // The handshake is all of a TLS-ALPN-01 challenge.
        if session.alpn_protocol() == Some(ACME_TLS_PROTOCOL) {
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
        let protocol = select_protocol(session.alpn_protocol() == Some(b"h2"));
        return Ok(Handshake { stream: Stream::Tls(Box::new(stream.into())), peer, protocol });
    }
    while read_ahead.len() < HTTP2_PREFACE.len() && HTTP2_PREFACE.starts_with(&read_ahead) {
        read_more(&mut socket, &mut read_ahead).await?;
    }
    let protocol = select_protocol(read_ahead.starts_with(HTTP2_PREFACE));
    socket.unread(read_ahead.freeze());
    Ok(Handshake { stream: Stream::Plain(socket), peer, protocol })
}

fn select_protocol(is_http2: bool) -> Protocol {
    if is_http2 { Protocol::Http2 } else { Protocol::Http1 }
}

async fn read_more(socket: &mut Socket, read_ahead: &mut BytesMut) -> io::Result<()> {
    read_ahead.reserve(READ_BUFFER_BYTES);
    match socket.read_buf(read_ahead).await? {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        _ => Ok(()),
    }
}

/// Reads a PROXY v1 or v2 header, and leaves the bytes after it in `read_ahead`.
async fn read_proxy_header(
    socket: &mut Socket,
    read_ahead: &mut BytesMut,
) -> io::Result<ProxyHeader> {
    const MAX_V1_HEADER_BYTES: usize = 107;
    loop {
        read_more(socket, read_ahead).await?;
        // The v1 parser reports a line that is truncated inside a number as invalid.
        if read_ahead.starts_with(b"PROXY ")
            && read_ahead.len() < MAX_V1_HEADER_BYTES
            && !read_ahead.contains(&b'\n')
        {
            continue;
        }
        let (length, proxy_header) = match HeaderResult::parse(read_ahead) {
            HeaderResult::V1(Ok(header)) => (header.header.len(), convert_v1_header(&header)),
            HeaderResult::V2(Ok(header)) => (header.len(), convert_v2_header(&header)),
            // A v2 header has a 16-bit length, which bounds the bytes read.
            partial @ HeaderResult::V2(_) if partial.is_incomplete() => continue,
            _ if b"PROXY ".starts_with(read_ahead) => continue,
            _ => return Err(io::ErrorKind::InvalidData.into()),
        };
        read_ahead.advance(length);
        return Ok(proxy_header);
    }
}

fn convert_v1_header(header: &v1::Header<'_>) -> ProxyHeader {
    let source = match header.addresses {
        v1::Addresses::Tcp4(addresses) => Some(addresses.source_address.into()),
        v1::Addresses::Tcp6(addresses) => Some(addresses.source_address.into()),
        v1::Addresses::Unknown => None,
    };
    ProxyHeader { source, is_tls: false }
}

fn convert_v2_header(header: &v2::Header<'_>) -> ProxyHeader {
    let source = match header.addresses {
        _ if header.command == v2::Command::Local => return ProxyHeader::default(),
        v2::Addresses::IPv4(addresses) => Some(addresses.source_address.into()),
        v2::Addresses::IPv6(addresses) => Some(addresses.source_address.into()),
        _ => None,
    };
    let is_tls = header.tlvs().map_while(Result::ok).any(|field| {
        field.kind == u8::from(v2::Type::SSL)
            && field.value.first().is_some_and(|flags| flags & CLIENT_SSL_FLAG != 0)
    });
    ProxyHeader { source, is_tls }
}
