//! The messages of `grpc.health.v1.Health/Check`. Each has one field, so they are encoded here.

use bytes::{Buf, BufMut, Bytes};
use http::{HeaderMap, Response, StatusCode, header};
use http_body_util::{BodyExt, Limited};
use seawall_wire::IncomingBody;

pub(super) const CHECK_PATH: &str = "/grpc.health.v1.Health/Check";

const MAX_RESPONSE_BYTES: usize = 64 * 1024;

/// The Protocol Buffers tags of `string service = 1` and `ServingStatus status = 1`.
const SERVICE_TAG: u8 = 1 << 3 | 2;
const STATUS_TAG: u64 = 1 << 3;
const SERVING: u64 = 1;

pub(super) enum GrpcHealth {
    Serving,
    /// Any other serving status, or a call that failed.
    NotServing,
    /// The server has no health service.
    Unimplemented,
}

/// Whether `response` is how gRPC servers reject a GET.
pub(super) fn is_rejection_of_get(response: &Response<IncomingBody>) -> bool {
    matches!(response.status(), StatusCode::METHOD_NOT_ALLOWED | StatusCode::UNSUPPORTED_MEDIA_TYPE)
        || is_grpc(response.headers())
}

fn is_grpc(headers: &HeaderMap) -> bool {
    let content_type = headers.get(header::CONTENT_TYPE);
    headers.contains_key("grpc-status")
        || content_type.is_some_and(|value| value.as_bytes().starts_with(b"application/grpc"))
}

/// A length-prefixed `HealthCheckRequest`. An empty `service` stands for the whole server.
pub(super) fn encode_request(service: &str) -> Bytes {
    let mut message = vec![SERVICE_TAG];
    let mut length = service.len();
    while length >= 0x80 {
        message.put_u8(length as u8 | 0x80);
        length >>= 7;
    }
    message.put_u8(length as u8);
    message.put_slice(service.as_bytes());
    let is_compressed = [0];
    [&is_compressed[..], &(message.len() as u32).to_be_bytes(), &message].concat().into()
}

/// Returns `None` if `response` is not a complete gRPC response.
pub(super) async fn read_response(response: Response<IncomingBody>) -> Option<GrpcHealth> {
    let (head, body) = response.into_parts();
    // A call that fails at once has its status in the headers, and no body.
    let mut status = head.headers.get("grpc-status").cloned();
    let mut message = Bytes::new();
    if status.is_none() && is_grpc(&head.headers) {
        let body = Limited::new(body, MAX_RESPONSE_BYTES).collect().await.ok()?;
        status = body.trailers()?.get("grpc-status").cloned();
        message = body.to_bytes();
    }
    Some(match status?.as_bytes() {
        b"0" if decode_serving_status(&message) == Some(SERVING) => GrpcHealth::Serving,
        b"12" => GrpcHealth::Unimplemented,
        _ => GrpcHealth::NotServing,
    })
}

/// Reads `status` from a length-prefixed `HealthCheckResponse`, and skips unknown fields.
pub(crate) fn decode_serving_status(mut body: &[u8]) -> Option<u64> {
    body.try_get_u8().ok().filter(|&is_compressed| is_compressed == 0)?;
    let length = body.try_get_u32().ok()?;
    let mut message = body.get(..length as usize)?;
    let mut status = 0;
    while !message.is_empty() {
        let tag = read_varint(&mut message)?;
        let skipped_length = match tag & 7 {
            0 => {
                let value = read_varint(&mut message)?;
                if tag == STATUS_TAG {
                    status = value;
                }
                0
            }
            1 => 8,
            2 => usize::try_from(read_varint(&mut message)?).ok()?,
            5 => 4,
            _ => return None,
        };
        message = message.get(skipped_length..)?;
    }
    Some(status)
}

fn read_varint(bytes: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..u64::BITS).step_by(7) {
        let byte = bytes.try_get_u8().ok()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn unknown_fields_are_skipped_and_a_truncated_message_is_rejected() {
        let body = b"\0\0\0\0\x09\x12\x02hi\x08\x01\x18\x80\x01";
        assert_eq!(decode_serving_status(body), Some(SERVING));
        assert!((0..body.len()).all(|length| decode_serving_status(&body[..length]).is_none()));
    }

    #[test]
    fn a_long_service_name_has_a_two_byte_length() {
        assert_eq!(encode_request(&"a".repeat(300))[..8], *b"\0\0\0\x01\x2f\x0a\xac\x02");
    }
}
