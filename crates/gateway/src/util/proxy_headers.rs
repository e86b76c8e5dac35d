//! The set of headers that the gateway adds to an upstream request.

use http::HeaderName;

/// The headers that Seawall adds, in the order in which `proxy/upstream_head.rs` builds their
/// values. The index of a header is its bit in `ProxyHeaderSet`.
pub(crate) const PROXY_HEADERS: [&str; 7] = [
    "x-forwarded-for",
    "x-forwarded-proto",
    "x-forwarded-host",
    "x-forwarded-prefix",
    "x-request-id",
    "via",
    seawall_policy::http_semantics::HTTP_TIMEOUT_HEADER,
];

/// A bit set over `PROXY_HEADERS`.
#[derive(Clone, Copy, Default)]
pub(crate) struct ProxyHeaderSet {
    pub bits: u8,
}

impl ProxyHeaderSet {
    /// Every hop appends to `Via`, so an existing value does not suppress Seawall's.
    pub(crate) const VIA: u8 = 1 << 5;
    pub(crate) const TIMEOUT: u8 = 1 << 6;

    pub(crate) fn has_forwarded_for(self) -> bool {
        self.bits & 1 != 0
    }

    /// The members that describe the original URL: its scheme, host and prefix.
    pub(crate) fn iter_url_headers(self) -> impl Iterator<Item = &'static str> {
        (1..=3).filter(move |index| self.bits & 1 << index != 0).map(|index| PROXY_HEADERS[index])
    }

    pub(crate) fn from_names<'a>(names: impl Iterator<Item = &'a HeaderName>) -> Self {
        let positions = names.filter_map(|name| {
            PROXY_HEADERS.iter().position(|&proxy_header| proxy_header == name.as_str())
        });
        Self { bits: positions.fold(0, |bits, position| bits | 1 << position) }
    }
}
