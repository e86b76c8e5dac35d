//! The trace context of a sampled request (W3C Trace Context, level 1).

use std::rc::Rc;
use std::time::Duration;

use fastrand::Rng;
use http::{HeaderMap, HeaderName, Method};
use opentelemetry_proto::tonic::trace::v1::Span;
use opentelemetry_proto::tonic::trace::v1::span::SpanKind;

use super::SpanBuilder;
use crate::util::request_head::TRACEPARENT;

const TRACESTATE: HeaderName = HeaderName::from_static("tracestate");
const SAMPLED_FLAG: u8 = 1;
/// The length of a `traceparent` of version 0.
const TRACEPARENT_LENGTH: usize = 55;

/// It is never zero.
#[derive(Clone, Copy)]
pub(crate) struct SpanId(u64);

impl SpanId {
    pub(crate) fn generate(rng: &mut Rng) -> Self {
        Self(rng.u64(1..))
    }

    fn to_bytes(self) -> Vec<u8> {
        self.0.to_be_bytes().into()
    }
}

struct Parent {
    trace_id: u128,
    span_id: SpanId,
    is_sampled: bool,
}

/// A later version may append fields. An invalid header starts a new trace.
fn parse_traceparent(value: &[u8]) -> Option<Parent> {
    let (known, suffix) = value.split_at_checked(TRACEPARENT_LENGTH)?;
    let mut fields = known.split(|&byte| byte == b'-');
    let [version]: [u8; 1] = const_hex::decode_to_array(fields.next()?).ok()?;
    let trace_id = u128::from_be_bytes(const_hex::decode_to_array(fields.next()?).ok()?);
    let span_id = u64::from_be_bytes(const_hex::decode_to_array(fields.next()?).ok()?);
    let [flags]: [u8; 1] = const_hex::decode_to_array(fields.next()?).ok()?;
    let has_valid_suffix = suffix.is_empty() || version > 0 && suffix.starts_with(b"-");
    (version != 0xff && has_valid_suffix && trace_id != 0 && span_id != 0).then_some(Parent {
        trace_id,
        span_id: SpanId(span_id),
        is_sampled: flags & SAMPLED_FLAG != 0,
    })
}

pub(crate) struct TraceContext {
    trace_id: u128,
    parent_id: Option<SpanId>,
    server_span_id: SpanId,
}

impl TraceContext {
    /// Follows the parent's decision. A request without one is sampled with `sample_ratio`.
    pub(crate) fn sample(
        headers: &HeaderMap,
        sample_ratio: f64,
        rng: &mut Rng,
    ) -> Option<Rc<Self>> {
        let parent = headers.get(TRACEPARENT).and_then(|value| parse_traceparent(value.as_bytes()));
        let is_sampled =
            parent.as_ref().map_or_else(|| rng.f64() < sample_ratio, |parent| parent.is_sampled);
        is_sampled.then(|| {
            Rc::new(Self {
                trace_id: parent.as_ref().map_or_else(|| rng.u128(1..), |parent| parent.trace_id),
                parent_id: parent.map(|parent| parent.span_id),
                server_span_id: SpanId::generate(rng),
            })
        })
    }

    pub(crate) fn format_trace_id(&self) -> String {
        format!("{:032x}", self.trace_id)
    }

    /// Makes the span `parent_id` the parent of the spans of the request with `headers`.
    pub(crate) fn inject_context(&self, parent_id: SpanId, headers: &mut HeaderMap) {
        let value = format!("00-{:032x}-{:016x}-{SAMPLED_FLAG:02x}", self.trace_id, parent_id.0);
        headers.insert(TRACEPARENT, value.try_into().expect("hexadecimal digits"));
        if self.parent_id.is_none() {
            headers.remove(TRACESTATE);
        }
    }

    /// `age` is the time since the request began.
    pub(crate) fn start_server_span(
        &self,
        method: &Method,
        path_template: Option<&str>,
        age: Duration,
    ) -> SpanBuilder {
        let span = self.create_span(SpanKind::Server, self.server_span_id, self.parent_id);
        SpanBuilder::new(span, method, path_template, age)
    }

    pub(crate) fn start_client_span(&self, id: SpanId, method: &Method) -> SpanBuilder {
        let span = self.create_span(SpanKind::Client, id, Some(self.server_span_id));
        SpanBuilder::new(span, method, None, Duration::ZERO)
    }

    fn create_span(&self, kind: SpanKind, id: SpanId, parent_id: Option<SpanId>) -> Span {
        Span {
            trace_id: self.trace_id.to_be_bytes().into(),
            span_id: id.to_bytes(),
            parent_span_id: parent_id.map(SpanId::to_bytes).unwrap_or_default(),
            flags: SAMPLED_FLAG.into(),
            kind: kind.into(),
            ..Span::default()
        }
    }
}

#[test]
fn only_a_valid_traceparent_is_continued() {
    let ids = "0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331";
    for (value, expected) in [
        (format!("00-{ids}-01"), Some(true)),
        (format!("00-{ids}-02"), Some(false)),
        (format!("01-{ids}-03-future"), Some(true)),
        (format!("00-{ids}-01-extra"), None),
        (format!("ff-{ids}-01"), None),
        (format!("00-{ids}-0g"), None),
        (format!("00-{:032}-b7ad6b7169203331-01", 0), None),
        (format!("00-{ids}"), None),
    ] {
        let is_sampled = parse_traceparent(value.as_bytes()).map(|parent| parent.is_sampled);
        assert_eq!(is_sampled, expected, "{value}");
    }
}
