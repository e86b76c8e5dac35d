//! Request keys: the parts of a request that select a rate limit bucket, a shard or a cache entry.

use std::fmt;
use std::num::NonZeroU8;
use std::str::FromStr;

use http::HeaderName;

use super::text_value;
use crate::is_secret_name;

/// A part of a request by which requests are grouped.
#[derive(Clone, Debug, PartialEq)]
pub enum RequestKey {
    /// The client's IP address.
    Ip,
    /// The requested host name.
    Host,
    /// The value of the header with this name.
    Header(HeaderName),
    /// The value of the cookie with this name.
    Cookie(String),
    /// The value of the query parameter with this name.
    Query(String),
    /// The path segment at this position, counted from 1.
    Segment(NonZeroU8),
    /// The claim with this name, in a verified JSON Web Token.
    Jwt(String),
}

impl RequestKey {
    /// Whether its values may be displayed. It is false for any that could be a credential.
    pub fn is_public(&self) -> bool {
        const IDENTIFIER_WORDS: [&str; 7] =
            ["user", "tenant", "account", "customer", "org", "region", "client-id"];
        let is_identifier = |name: &str| {
            IDENTIFIER_WORDS.iter().any(|word| name.contains(word))
                && !is_secret_name(name.as_bytes())
        };
        match self {
            Self::Ip | Self::Host => true,
            Self::Header(name) => is_identifier(name.as_str()),
            Self::Query(name) | Self::Jwt(name) => is_identifier(name),
            Self::Cookie(_) | Self::Segment(_) => false,
        }
    }

    /// The header that the value is read from, for a header or cookie key.
    pub fn to_header_name(&self) -> Option<HeaderName> {
        match self {
            Self::Header(name) => Some(name.clone()),
            Self::Cookie(_) => Some(http::header::COOKIE),
            _ => None,
        }
    }
}

impl FromStr for RequestKey {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (kind, name) = text.split_once(':').unwrap_or((text, ""));
        let key = match (kind.trim().to_ascii_lowercase().as_str(), name.trim()) {
            ("ip", "") => Some(Self::Ip),
            ("host", "") => Some(Self::Host),
            (_, "") => None,
            ("header", name) if name.eq_ignore_ascii_case("host") => Some(Self::Host),
            ("header", name) => name.parse().ok().map(Self::Header),
            ("cookie", name) => Some(Self::Cookie(name.into())),
            ("query", name) => Some(Self::Query(name.into())),
            ("jwt", name) => Some(Self::Jwt(name.into())),
            ("segment", number) => number.parse().ok().map(Self::Segment),
            _ => None,
        };
        key.ok_or(r#"expected "ip", "host", "header:NAME", "cookie:NAME", "query:NAME", "segment:NUMBER" or "jwt:CLAIM""#.into())
    }
}

impl fmt::Display for RequestKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip => f.write_str("ip"),
            Self::Host => f.write_str("host"),
            Self::Header(name) => write!(f, "header:{name}"),
            Self::Cookie(name) => write!(f, "cookie:{name}"),
            Self::Query(name) => write!(f, "query:{name}"),
            Self::Jwt(name) => write!(f, "jwt:{name}"),
            Self::Segment(number) => write!(f, "segment:{number}"),
        }
    }
}

text_value!(RequestKey);
