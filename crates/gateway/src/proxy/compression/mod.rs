//! The compression stage, which comes after all others.

mod compressor;
mod encoder;

use bytes::Bytes;
use http::response::Parts;
use http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use http_body::Body;
use seawall_policy::content_coding::{self, ContentCoding};
use seawall_wire::headers::{iter_list_items, parse_decimal};

pub(super) use compressor::Compressor;
use compressor::{CacheSlot, MAX_BYTES_PER_POLL};
use encoder::compress_bytes;

use super::{RequestContext, ResponseBody};
use crate::buffer::MemoryClass;
use crate::cache::state::L1Value;
use crate::runtime_config::append_unless_listed;

/// A shorter body saves no packet.
const MIN_BODY_BYTES: u64 = 256;

/// A response extension: all responses with this value have the same body.
#[derive(Clone)]
pub(super) struct ContentId(pub(super) Vec<u8>);

/// Compresses the response if its client accepts that. It either replaces `body`, or returns the
/// compressor through which `body` must be read.
pub(super) fn compress_response(
    context: &RequestContext,
    head: &mut Parts,
    body: &mut ResponseBody,
    is_short_of_cpu: bool,
) -> Option<Box<Compressor>> {
    let request = &context.head.headers;
    if head.status == StatusCode::NOT_MODIFIED {
        add_vary(&mut head.headers);
        if iter_list_items(request, header::IF_NONE_MATCH).any(|tag| tag.starts_with(b"W/")) {
            weaken_etag(&mut head.headers);
        }
        return None;
    }
    let is_head_request = context.head.method == Method::HEAD;
    let declared_length = || parse_decimal(head.headers.get(header::CONTENT_LENGTH)?.as_bytes());
    let length = if is_head_request { declared_length() } else { body.size_hint().exact() };
    let is_partial = head.status == StatusCode::PARTIAL_CONTENT;
    if length.is_some_and(|length| length < MIN_BODY_BYTES && !is_partial)
        || !may_transform(&head.headers)
    {
        return None;
    }
    add_vary(&mut head.headers);
    if is_head_request || is_partial || head.status.is_informational() {
        return None;
    }
    let coding = content_coding::list_accepted(request).next()?;
    let slot = find_cache_slot(context, head, coding, length);
    let mut compressor = None;
    match (slot.as_ref().and_then(|slot| slot.cache.get(&slot.key)), &*body) {
        (Some(L1Value::Compressed(compressed)), _) => *body = compressed.into(),
        _ if is_short_of_cpu => return None,
        (_, ResponseBody::Buffered(data)) if data.len() <= MAX_BYTES_PER_POLL => {
            let compressed = compress_bytes(coding, data).ok()?;
            slot.inspect(|slot| slot.store_body(&compressed));
            *body = Bytes::from(compressed).into();
        }
        _ => {
            let reservation =
                context.worker_context.stores.buffers.create_reservation(MemoryClass::Optional);
            compressor = Some(Box::new(Compressor::new(coding, length, slot, reservation)?));
        }
    }
    head.headers.insert(header::CONTENT_ENCODING, HeaderValue::from_static(coding.label()));
    head.headers.remove(header::CONTENT_LENGTH);
    head.headers.remove(header::ACCEPT_RANGES);
    weaken_etag(&mut head.headers);
    compressor
}

fn may_transform(headers: &HeaderMap) -> bool {
    let is_final_form = |name: &header::HeaderName| {
        matches!(
            name.as_str(),
            "content-encoding" | "content-digest" | "repr-digest" | "content-md5"
        )
    };
    headers
        .get(header::CONTENT_TYPE)
        .is_some_and(|value| content_coding::is_compressible(value.as_bytes()))
        && !headers.keys().any(is_final_form)
        && !iter_list_items(headers, header::CACHE_CONTROL)
            .any(|item| item.eq_ignore_ascii_case(b"no-transform"))
}

fn find_cache_slot(
    context: &RequestContext,
    head: &Parts,
    coding: ContentCoding,
    length: Option<u64>,
) -> Option<CacheSlot> {
    let ContentId(id) = head.extensions.get()?;
    let runtime_config = &context.worker_context.runtime_config;
    (length? <= runtime_config.config.cache.max_body.to_bytes() as u64).then(|| CacheSlot {
        cache: runtime_config.l1_cache.clone(),
        key: [&b"\xff\xff\xff\xffcompressed"[..], &[coding as u8], id].concat(),
    })
}

fn add_vary(headers: &mut HeaderMap) {
    append_unless_listed(
        headers,
        &header::VARY,
        const { HeaderValue::from_static("Accept-Encoding") },
    );
}

/// A strong tag promises the same bytes, on which range requests rely.
fn weaken_etag(headers: &mut HeaderMap) {
    if let Some(tag) =
        headers.get_mut(header::ETAG).filter(|tag| !tag.as_bytes().starts_with(b"W/"))
        && let Ok(weak_tag) = [b"W/", tag.as_bytes()].concat().try_into()
    {
        *tag = weak_tag;
    }
}
