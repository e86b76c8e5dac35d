//! Validates a request head, resolves the client address, and removes untrusted and hop-by-hop
//! headers.

use crate::util::request_head::FORWARDED_FOR;
use crate::util::request_head::REQUEST_ID;
use crate::util::request_head::is_forwarding_header;
use crate::util::request_head::starts_with_cgi_prefix;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use http::request::Parts;
use http::{Method, Version};
use seawall_policy::admission::Priority;
use seawall_wire::headers;

use super::deadline;
use crate::config::host::parse_ipv6_literal;
use crate::config::host::split_port;
use crate::downstream::peer::Peer;
use crate::runtime_config::RuntimeConfig;
use crate::state::worker_context::WorkerContext;
use crate::util::proxy_headers::ProxyHeaderSet;
use seawall_policy::refusal::Refusal;

const REAL_IP: HeaderName = HeaderName::from_static("x-real-ip");

/// The loop detection threshold: more gateways than any real proxy chain has.
const MAX_HOPS: usize = 16;
const MAX_REQUEST_ID_BYTES: usize = 128;

/// Properties derived from a request's head.
#[derive(Clone)]
pub(crate) struct RequestInfo {
    /// The client's address, resolved through trusted proxies.
    pub client_address: IpAddr,
    pub request_id: HeaderValue,
    /// The proxy headers that the request already has.
    pub present_headers: ProxyHeaderSet,
    pub is_grpc: bool,
    /// The removed `Connection` header. The names that it lists apply to trailers too.
    pub connection_header: Option<HeaderValue>,
    /// The request must not be sent twice, even if its method is idempotent.
    pub at_most_once: bool,
    /// The endpoint authenticates the request by its connection, as with NTLM.
    pub has_connection_auth: bool,
    /// If this is `false`, it has neither `Authorization` nor `X-Api-Key`.
    pub may_have_credentials: bool,
    /// The cache skips the lookup, but stores the response.
    pub force_refresh: bool,
    /// Overrides the route's priority.
    pub priority: Option<Priority>,
    /// It has a `Via` or a forwarding header, trusted or not.
    pub is_proxied: bool,
    /// It had `X-Forwarded-For` or `Forwarded`, and its peer is not a trusted proxy.
    pub is_from_untrusted_proxy: bool,
    /// The value of the client's timeout header.
    pub client_timeout: Option<Duration>,
}

impl RequestInfo {
    pub(crate) fn from_request(head: &Parts, peer: &Peer, worker_context: &WorkerContext) -> Self {
        let is_grpc = seawall_policy::http_semantics::is_grpc(head.version, &head.headers);
        let id = worker_context.generate_request_id();
        Self {
            client_address: peer.address,
            request_id: id,
            present_headers: ProxyHeaderSet::default(),
            is_grpc,
            connection_header: None,
            at_most_once: false,
            has_connection_auth: false,
            may_have_credentials: true,
            force_refresh: false,
            priority: None,
            is_proxied: false,
            is_from_untrusted_proxy: false,
            client_timeout: None,
        }
    }

    /// Validates and sanitizes `head`, so that it is safe to route and to forward.
    pub(crate) fn sanitize_head(
        &mut self,
        head: &mut Parts,
        peer: &Peer,
        runtime_config: &RuntimeConfig,
    ) -> Result<(), Refusal> {
        if head.method == Method::CONNECT {
            return Err(Refusal::Connect);
        }
        let presence = HeaderPresence::from_headers(&head.headers);
        if presence.hop_by_hop {
            self.connection_header = remove_hop_by_hop(head, presence);
        }
        if presence.via && is_looping(&head.headers) {
            return Err(Refusal::Loop);
        }
        match head.version {
            Version::HTTP_10 => drop(head.headers.remove(header::EXPECT)),
            // RFC 9113, 8.2.3: HTTP/1.1 requires a single `Cookie` header.
            Version::HTTP_2 if presence.cookie => {
                join_header_values(&mut head.headers, header::COOKIE, b"; ", None)
            }
            _ => {}
        }
        self.has_connection_auth =
            peer.connection_auth.observe_request(head, presence.authorization);
        self.may_have_credentials = presence.authorization || presence.api_key;
        self.is_proxied = presence.via || presence.forwarding;
        if presence.proxy_header || presence.forwarding {
            self.sanitize_proxy_headers(&mut head.headers, peer, runtime_config);
        }
        if !runtime_config.tier_headers.is_empty() && !runtime_config.is_trusted_proxy(peer.address)
        {
            remove_headers_where(&mut head.headers, |name| {
                is_alias_of_any(name, &runtime_config.tier_headers)
            });
        }
        if !runtime_config.auth_headers.is_empty() {
            remove_headers_where(&mut head.headers, |name| {
                is_alias_of_any(name, &runtime_config.auth_headers)
            });
        }
        check_target(head)
    }

    /// Keeps only the trustworthy values of the headers that Seawall would otherwise add.
    fn sanitize_proxy_headers(
        &mut self,
        headers: &mut HeaderMap,
        peer: &Peer,
        runtime_config: &RuntimeConfig,
    ) {
        let is_trusted_peer = runtime_config.is_trusted_proxy(peer.address);
        self.is_from_untrusted_proxy = !is_trusted_peer
            && (headers.contains_key(FORWARDED_FOR) || headers.contains_key(header::FORWARDED));
        let real_ip = headers.get(REAL_IP).filter(|_| is_trusted_peer).cloned();
        remove_headers_where(headers, |name| {
            is_forwarding_header(name.as_str())
                && !(is_trusted_peer && runtime_config.trusted_forwarding_headers.contains(name))
        });
        if headers.contains_key(FORWARDED_FOR) {
            self.client_address =
                resolve_client_address(headers, runtime_config).unwrap_or(peer.address);
            join_header_values(headers, FORWARDED_FOR, b", ", Some(peer.address_text.as_bytes()));
        }
        // The proxy may have set this header or passed the client's on. It is safe to keep in both
        // cases if it agrees with the resolved address.
        if let Some(real_ip) = real_ip
            && real_ip == self.client_address.to_string()
        {
            headers.entry(REAL_IP).or_insert(real_ip);
        }
        if let Some(id) = headers.get(REQUEST_ID) {
            if is_valid_request_id(id.as_bytes()) {
                self.request_id = id.clone();
            } else {
                headers.remove(REQUEST_ID);
            }
        }
        self.client_timeout = deadline::take_client_timeout(headers, self.is_grpc);
        self.present_headers = ProxyHeaderSet::from_names(headers.keys());
    }
}

/// Which of the headers that need processing are present. One scan is cheaper than a lookup for
/// each.
#[derive(Clone, Copy, Default)]
struct HeaderPresence {
    hop_by_hop: bool,
    te: bool,
    upgrade: bool,
    via: bool,
    cookie: bool,
    authorization: bool,
    api_key: bool,
    proxy_header: bool,
    forwarding: bool,
}

impl HeaderPresence {
    fn from_headers(headers: &HeaderMap) -> Self {
        let mut presence = Self::default();
        for name in headers.keys() {
            presence.hop_by_hop |= headers::is_hop_by_hop(name);
            match name.as_str() {
                "te" => presence.te = true,
                "upgrade" => presence.upgrade = true,
                "via" => presence.via = true,
                "cookie" => presence.cookie = true,
                "authorization" => presence.authorization = true,
                "x-api-key" => presence.api_key = true,
                "x-request-id" | deadline::HTTP | deadline::GRPC => presence.proxy_header = true,
                name => presence.forwarding |= is_forwarding_header(name),
            }
        }
        presence
    }
}

fn is_looping(headers: &HeaderMap) -> bool {
    headers::iter_list_items(headers, header::VIA).filter(|hop| hop.ends_with(b" seawall")).count()
        > MAX_HOPS
}

/// Whether an upstream may interpret `name` as one of `names`.
pub(super) fn is_alias_of_any<'a>(
    name: &HeaderName,
    names: impl IntoIterator<Item = &'a HeaderName>,
) -> bool {
    let name = name.as_str();
    let mut names = names.into_iter().map(HeaderName::as_str);
    names.any(|other| name.len() == other.len() && starts_with_cgi_prefix(name, other))
}

fn is_valid_request_id(id: &[u8]) -> bool {
    (1..=MAX_REQUEST_ID_BYTES).contains(&id.len()) && id.iter().all(u8::is_ascii_graphic)
}

pub(super) fn remove_headers_where(
    headers: &mut HeaderMap,
    should_remove: impl Fn(&HeaderName) -> bool,
) {
    let names: Vec<_> = headers.keys().filter(|name| should_remove(name)).cloned().collect();
    for name in &names {
        headers.remove(name);
    }
}

/// Removes the hop-by-hop headers, except `TE: trailers` and a protocol upgrade, which Seawall
/// forwards. Returns the original `Connection` header.
fn remove_hop_by_hop(head: &mut Parts, presence: HeaderPresence) -> Option<HeaderValue> {
    let Parts { headers, version, .. } = head;
    let lists_token = |name, token: &[u8]| {
        headers::iter_list_items(headers, name).any(|item| item.eq_ignore_ascii_case(token))
    };
    let accepts_trailers = presence.te && lists_token(header::TE, b"trailers");
    // A tunnel that carries HTTP would bypass routing and every route policy.
    let carries_http = |protocol: &[u8]| {
        let protocol = protocol.to_ascii_lowercase();
        [&b"h2"[..], b"http", b"tls"].iter().any(|prefix| protocol.starts_with(prefix))
    };
    let upgrade = (presence.upgrade.then(|| headers[header::UPGRADE].clone()))
        .filter(|_| *version == Version::HTTP_11 && lists_token(header::CONNECTION, b"upgrade"))
        .filter(|protocols| !headers::split_list(protocols.as_bytes()).any(carries_http));

    join_header_values(headers, header::CONNECTION, b",", None);
    let connection = headers.remove(header::CONNECTION);
    if let Some(value) = &connection {
        headers::remove_connection_headers(headers, value.as_bytes());
    }
    remove_headers_where(headers, headers::is_hop_by_hop);
    if accepts_trailers {
        headers.insert(header::TE, HeaderValue::from_static("trailers"));
    }
    if let Some(upgrade) = upgrade {
        headers.insert(header::UPGRADE, upgrade);
        headers.insert(header::CONNECTION, HeaderValue::from_static("upgrade"));
    }
    connection
}

/// Joins all values of the header `name`, followed by `suffix`, into one value.
fn join_header_values(
    headers: &mut HeaderMap,
    name: HeaderName,
    separator: &[u8],
    suffix: Option<&[u8]>,
) {
    let values = || headers.get_all(&name).into_iter().map(HeaderValue::as_bytes).chain(suffix);
    if values().nth(1).is_some()
        && let Ok(joined) = HeaderValue::try_from(values().collect::<Vec<_>>().join(separator))
    {
        headers.insert(name, joined);
    }
}

/// The rightmost `X-Forwarded-For` entry that is not a trusted proxy. That hop can forge all
/// entries to its left.
fn resolve_client_address(headers: &HeaderMap, runtime_config: &RuntimeConfig) -> Option<IpAddr> {
    let parse_hop = |hop| {
        let hop = str::from_utf8(hop).ok()?;
        let parse_with_port = || hop.parse().ok().map(|address: SocketAddr| address.ip());
        hop.parse::<IpAddr>().ok().or_else(parse_with_port).map(|address| address.to_canonical())
    };
    let mut client = None;
    for hop in headers::iter_list_items(headers, FORWARDED_FOR).rev().map_while(parse_hop) {
        client = Some(hop);
        if !runtime_config.is_trusted_proxy(hop) {
            break;
        }
    }
    client
}

fn is_valid_authority(authority: &str) -> bool {
    let (host, _) = split_port(authority);
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'.' | b'_');
    (1..=255).contains(&host.len()) && host.bytes().all(is_allowed)
        || parse_ipv6_literal(host).is_some()
}

fn check_target(head: &Parts) -> Result<(), Refusal> {
    let mut hosts = head.headers.get_all(header::HOST).into_iter();
    let host = hosts.next();
    let authority = match head.uri.authority() {
        Some(authority) => Some(authority.as_str()),
        None => host.and_then(|host| host.to_str().ok()),
    };
    let is_host_valid = match (head.version, host, authority) {
        (Version::HTTP_10, None, None) => true,
        (Version::HTTP_11, None, _) | (_, _, None) => false,
        (_, _, Some(authority)) => is_valid_authority(authority),
    };
    let path = head.uri.path();
    let is_target_valid = (path.starts_with('/') || path == "*" && head.method == Method::OPTIONS)
        && matches!(head.uri.scheme_str(), None | Some("http" | "https"));
    if is_host_valid && is_target_valid && hosts.next().is_none() {
        Ok(())
    } else {
        Err(Refusal::BadHost)
    }
}
