//! A buffered response, stored for the cache or for idempotent replay.

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Response, StatusCode};
use serde::{Deserialize, Serialize};

/// The first byte of a record. A release that changes the layout increments it, and still decodes
/// the previous versions.
const FORMAT_VERSION: u8 = 1;

#[derive(Clone)]
pub(crate) struct StoredResponse {
    pub(crate) status: StatusCode,
    pub(crate) headers: HeaderMap,
    pub(crate) body: Bytes,
}

/// The postcard encoding. The order and types of the fields are part of the stored format.
#[derive(Serialize, Deserialize)]
struct ResponseRecord<'a> {
    format_version: u8,
    status: u16,
    #[serde(borrow)]
    headers: Vec<(&'a str, &'a [u8])>,
    body: &'a [u8],
}

impl StoredResponse {
    pub(crate) fn new(status: StatusCode, headers: &HeaderMap, body: Bytes) -> Self {
        let mut headers = headers.clone();
        // Each replay has its own request id.
        headers.remove(crate::util::request_head::REQUEST_ID);
        Self { status, headers, body }
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let record = ResponseRecord {
            format_version: FORMAT_VERSION,
            status: self.status.as_u16(),
            headers: to_header_pairs(&self.headers),
            body: &self.body,
        };
        postcard::to_vec(&record).expect("serializing to a Vec cannot fail")
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        let record: ResponseRecord<'_> = postcard::from_bytes(bytes).ok()?;
        if record.format_version != FORMAT_VERSION {
            return None;
        }
        Some(Self {
            status: StatusCode::from_u16(record.status).ok()?,
            headers: parse_header_pairs(&record.headers)?,
            body: Bytes::copy_from_slice(record.body),
        })
    }

    pub(crate) fn into_response(self) -> Response<Bytes> {
        let mut response = Response::new(self.body);
        *response.status_mut() = self.status;
        *response.headers_mut() = self.headers;
        response
    }
}

pub(crate) fn to_header_pairs(headers: &HeaderMap) -> Vec<(&str, &[u8])> {
    headers.iter().map(|(name, value)| (name.as_str(), value.as_bytes())).collect()
}

pub(crate) fn parse_header_pairs(pairs: &[(&str, &[u8])]) -> Option<HeaderMap> {
    let parse_pair = |&(name, value): &(&str, &[u8])| {
        name.parse::<HeaderName>().ok().zip(HeaderValue::from_bytes(value).ok())
    };
    pairs.iter().map(parse_pair).collect()
}
