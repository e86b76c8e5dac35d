//! Identifies the caller of a request, for stickiness, idempotency keys and the order of writes.

use crate::config::RequestKey;
use crate::proxy::RequestContext;
use crate::util::request_key::API_KEY;
use crate::util::request_key::extract_value;
use crate::util::request_key::mask_to_subscriber;
use http::header;
use seawall_policy::hash;
use std::borrow::Cow;
use std::net::IpAddr;

/// The caller's identity, shared by sticky routing, idempotency keys and write ordering.
pub(crate) enum Caller<'a> {
    Named(Cow<'a, [u8]>),
    Address(IpAddr),
}

pub(crate) fn identify_caller(context: &RequestContext) -> Caller<'_> {
    let head = &context.head;
    let address = context.info.client_address;
    let name = match &context.worker_context.runtime_config.config.caller {
        Some(RequestKey::Ip) => None,
        Some(key) => extract_value(key, head, address),
        // The token differs in each step of the handshake, and is absent afterwards.
        None if context.info.has_connection_auth || !context.info.may_have_credentials => None,
        None => (head.headers.get(header::AUTHORIZATION).or_else(|| head.headers.get(API_KEY)))
            .map(|value| value.as_bytes().into()),
    };
    name.map_or(Caller::Address(mask_to_subscriber(address)), Caller::Named)
}

impl Caller<'_> {
    /// The prefix keeps the encoding of a name distinct from that of any address.
    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        match self {
            Self::Named(name) => [b"name ", &name[..]].concat(),
            Self::Address(address) => address.to_string().into(),
        }
    }

    pub(crate) fn hash(&self) -> u64 {
        match self {
            Self::Named(name) => hash::hash_key(name),
            Self::Address(IpAddr::V4(address)) => hash::hash_key(&address.octets()),
            Self::Address(IpAddr::V6(address)) => hash::hash_key(&address.octets()),
        }
    }
}
