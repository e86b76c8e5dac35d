//! Network addresses and host patterns in their config syntax.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;

use http::Uri;
use ipnet::IpNet;

use super::{display_inner, text_value};
use crate::host;

/// The address of a listening socket.
///
/// Its `Display` form identifies the socket in a binary upgrade, so it must not change.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum ListenAddress {
    /// An IP address and a port.
    Tcp(SocketAddr),
    /// The path of a Unix domain socket.
    Unix(PathBuf),
}

impl FromStr for ListenAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Some(path) = parse_unix_path(text) {
            return Ok(Self::Unix(path));
        }
        let normalized = text.to_ascii_lowercase().replace("localhost:", "127.0.0.1:");
        normalized.parse().map(Self::Tcp).or(Err(
            r#"expected an address and a port: "127.0.0.1:8080" for this host alone, "0.0.0.0:8080" or "[::]:8080" for all, or "unix:/path""#.into(),
        ))
    }
}

impl fmt::Display for ListenAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(f),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

fn parse_unix_path(text: &str) -> Option<PathBuf> {
    let path = text.strip_prefix("unix://").or(text.strip_prefix("unix:"))?;
    (!path.is_empty()).then(|| path.into())
}

/// The address of an endpoint: `host:port`, an `http://` or `https://` URL, or `unix:/path`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct EndpointAddress {
    /// The address without its scheme.
    pub host_address: HostAddress,
    /// Whether the scheme is `https`, or `None` if there is no scheme.
    pub https: Option<bool>,
}

/// A host and a port, or a Unix socket, before DNS resolution.
///
/// Its `Display` form is hashed for sharding and stored in drain overrides, so it must not change.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum HostAddress {
    /// An IP address and a port.
    Ip(SocketAddr),
    /// A DNS name in lower case, and a port.
    Dns(String, u16),
    /// The path of a Unix domain socket.
    Unix(PathBuf),
}

impl EndpointAddress {
    /// Whether the scheme is `https`. Such an endpoint expects the name on its certificate as
    /// `Host`.
    pub fn is_https(&self) -> bool {
        self.https == Some(true)
    }
}

impl FromStr for EndpointAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        const EXPECTED: &str = r#"expected one endpoint, such as "127.0.0.1:3000", "https://app.internal" or "unix:/path""#;
        if let Some(path) = parse_unix_path(text) {
            return Ok(Self { host_address: HostAddress::Unix(path), https: None });
        }
        let uri: Uri = text.to_ascii_lowercase().trim_end_matches('/').parse().or(Err(EXPECTED))?;
        let authority = uri.authority().ok_or(EXPECTED)?;
        if authority.as_str().contains('@') {
            return Err("an endpoint has no user or password; set `request_headers` instead".into());
        }
        if !matches!(uri.path(), "" | "/") || uri.query().is_some() {
            return Err(
                "an endpoint has no path or query: each request is forwarded with its own".into()
            );
        }
        let https = match uri.scheme_str() {
            None => None,
            Some(scheme @ ("http" | "https")) => Some(scheme == "https"),
            Some(_) => return Err(EXPECTED.into()),
        };
        let port = match (authority.port_u16(), https) {
            (Some(port @ 1..), _) => port,
            (None, Some(true)) if authority.as_str() == authority.host() => 443,
            (None, Some(false)) if authority.as_str() == authority.host() => 80,
            _ => {
                return Err(
                    r#"expected a host and a port from 1 to 65535: "127.0.0.1:3000""#.into()
                );
            }
        };
        let host = authority.host();
        let host_address = match host.trim_matches(['[', ']']).parse() {
            Ok(ip) => HostAddress::Ip(SocketAddr::new(ip, port)),
            Err(_) if is_dns_name(host) => HostAddress::Dns(host.into(), port),
            Err(_) => return Err(EXPECTED.into()),
        };
        Ok(Self { host_address, https })
    }
}

fn is_dns_name(host: &str) -> bool {
    host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        && host.bytes().any(|byte| byte.is_ascii_alphabetic())
}

impl HostAddress {
    /// The TLS server name to expect on the certificate.
    pub fn to_server_name(&self) -> String {
        match self {
            Self::Ip(address) => address.ip().to_string(),
            Self::Dns(name, _) => name.clone(),
            Self::Unix(_) => "localhost".into(),
        }
    }

    /// The value of the `Host` header, without the port if it is the scheme's default.
    pub fn to_authority(&self, is_tls: bool) -> String {
        let authority = match self {
            Self::Unix(_) => self.to_server_name(),
            _ => self.to_string(),
        };
        let default_port = if is_tls { ":443" } else { ":80" };
        authority.strip_suffix(default_port).unwrap_or(&authority).into()
    }
}

impl fmt::Display for HostAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(address) => address.fmt(f),
            Self::Dns(name, port) => write!(f, "{name}:{port}"),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

impl fmt::Display for EndpointAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = self.https.map_or("", |https| if https { "https://" } else { "http://" });
        write!(f, "{scheme}{}", self.host_address)
    }
}

/// A CIDR range, or a single IP address.
#[derive(Clone, Copy, Debug)]
pub struct IpNetwork(
    /// The range. A single address has the full prefix length.
    pub IpNet,
);

impl FromStr for IpNetwork {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse_single_address = |_| text.parse().map(|ip: IpAddr| ip.to_canonical().into());
        let network = text.parse().or_else(parse_single_address);
        network.map(Self).or(Err(r#"expected an address or a range, such as "10.0.0.0/8""#.into()))
    }
}

/// A host name, or `*.` and a domain to match all of its subdomains.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HostPattern(
    /// The normalized pattern, in lower case.
    pub String,
);

impl HostPattern {
    /// The lookup keys of all patterns that match `host`, the most specific first.
    pub fn list_lookup_keys(host: &str) -> impl Iterator<Item = &str> {
        let domains = host.match_indices('.').map(|(dot_index, _)| &host[dot_index..]);
        std::iter::once(host).chain(domains)
    }

    /// The pattern without its leading `*`, as [`Self::list_lookup_keys`] yields it.
    pub fn as_lookup_key(&self) -> &str {
        self.0.trim_start_matches('*')
    }
}

impl FromStr for HostPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (_, port) = host::split_port(text);
        let has_port = !port.is_empty();
        let text = host::normalize_host(text).into_owned();
        let name = text.strip_prefix("*.").unwrap_or(&text);
        let is_ip =
            name.parse::<Ipv4Addr>().is_ok() || name.starts_with('[') && name.ends_with(']');
        if !(is_dns_name(name) || is_ip) || name.starts_with('.') || has_port {
            return Err(r#"expected a name such as "example.com" or "*.example.com", with no scheme or port"#.into());
        }
        Ok(Self(text))
    }
}

display_inner!(IpNetwork, HostPattern);
text_value!(ListenAddress);
text_value!(EndpointAddress);
text_value!(IpNetwork);
text_value!(HostPattern);
