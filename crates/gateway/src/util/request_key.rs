//! Extracts request keys: the values that identify a caller, a shard or a rate limit bucket.

use std::borrow::Cow;
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;

use http::header::{self, HeaderName};
use http::request::Parts;
use serde_json::Value;

use crate::config::RequestKey;
use crate::config::path;

pub(crate) const API_KEY: HeaderName = HeaderName::from_static("x-api-key");

/// A request extension: the claims of its token, whose signature and validity have been verified.
#[derive(Clone)]
pub(crate) struct VerifiedClaims(pub Arc<Value>);

impl VerifiedClaims {
    /// The text of a string, or the JSON of another value. If no claim has the whole `name`, its dots lead
    /// into nested objects.
    pub(crate) fn get_claim(&self, name: &str) -> Option<Cow<'_, [u8]>> {
        let get_nested = || name.split('.').try_fold(&*self.0, |object, key| object.get(key));
        match self.0.get(name).or_else(get_nested)? {
            Value::String(text) => Some(text.as_bytes().into()),
            Value::Null => None,
            other => Some(other.to_string().into_bytes().into()),
        }
    }
}

/// The decoded value of `key`. An empty value counts as absent. Of several values, the first is
/// used.
pub(crate) fn extract_value<'a>(
    key: &RequestKey,
    head: &'a Parts,
    address: IpAddr,
) -> Option<Cow<'a, [u8]>> {
    let value = match key {
        RequestKey::Ip => address.to_string().into_bytes().into(),
        RequestKey::Host => {
            crate::util::request_head::get_host(head).into_owned().into_bytes().into()
        }
        RequestKey::Header(name) => head.headers.get(name)?.as_bytes().into(),
        RequestKey::Cookie(name) => find_cookie(head, name)?.into(),
        RequestKey::Query(name) => {
            let mut pairs = form_urlencoded::parse(head.uri.query()?.as_bytes());
            let (_, value) = pairs.find(|(candidate, _)| candidate == name)?;
            value.into_owned().into_bytes().into()
        }
        RequestKey::Jwt(name) => head.extensions.get::<VerifiedClaims>()?.get_claim(name)?,
        RequestKey::Segment(number) => {
            let mut segments =
                path::decode_segments(head.uri.path()).filter(|segment| !segment.is_empty());
            segments.nth(usize::from(number.get()) - 1)?
        }
    };
    Some(value).filter(|value: &Cow<'_, [u8]>| !value.is_empty())
}

/// The names and values of a request's cookies.
pub(crate) fn parse_cookies(head: &Parts) -> impl Iterator<Item = (&[u8], &[u8])> {
    let values = head.headers.get_all(header::COOKIE).into_iter();
    let pairs = values
        .flat_map(|value| value.as_bytes().split(|&byte| byte == b';'))
        .map(<[u8]>::trim_ascii);
    pairs.filter(|pair| !pair.is_empty()).map(|pair| {
        let mut parts = pair.splitn(2, |&byte| byte == b'=');
        (parts.next().unwrap_or_default(), parts.next().unwrap_or_default())
    })
}

pub(crate) fn find_cookie<'a>(head: &'a Parts, name: &str) -> Option<&'a [u8]> {
    parse_cookies(head).find(|(candidate, _)| *candidate == name.as_bytes()).map(|(_, value)| value)
}

/// Masks an IPv6 address to its /64 prefix, which belongs to one subscriber. IPv4 is unchanged.
pub(crate) fn mask_to_subscriber(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V4(_) => address,
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
    }
}
