//! Converts refusals to responses.

use std::sync::LazyLock;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Response, header};
use seawall_policy::refusal::Refusal;
use seawall_wire::{EncodedHeaders, Error};

use super::{RequestContext, ResponseBody, error_page};

/// The headers of each refusal, in the order of [`Refusal::ALL`].
static PREPARED_HEADERS: LazyLock<Vec<PreparedHeaders>> = LazyLock::new(|| {
    let prepare_headers = |refusal: &Refusal| {
        let mut headers = refusal.response(false, HeaderMap::new()).into_parts().0.headers;
        let default_retry_after = headers.remove(header::RETRY_AFTER);
        PreparedHeaders { encoded: EncodedHeaders::from_map(&headers), default_retry_after }
    };
    Refusal::ALL.iter().map(prepare_headers).collect()
});

struct PreparedHeaders {
    encoded: EncodedHeaders,
    default_retry_after: Option<HeaderValue>,
}

/// Returns the response that tells the client of `context` about `refusal`.
pub(super) fn build_response(refusal: Refusal, context: &RequestContext) -> Response<ResponseBody> {
    if error_page::prefers_html(&context.head.headers) && !context.info.is_grpc {
        return error_page::build_error_page(refusal, context);
    }
    if !context.accepts_encoded_headers || context.get_response_rules().is_some() {
        return refusal.into_response(context.info.is_grpc);
    }
    let mut response = Response::new(Bytes::from_static(refusal.problem().as_bytes()).into());
    *response.status_mut() = refusal.status();
    let prepared = &PREPARED_HEADERS[refusal as usize];
    let encoded = prepared.encoded.attach_copy(response.extensions_mut());
    if let Some(value) = &prepared.default_retry_after
        && !context.state.has_retry_after()
    {
        encoded.append_header(header::RETRY_AFTER.as_str(), value.as_bytes());
    }
    response
}

pub(crate) trait RefusalExt {
    fn into_response(self, is_grpc: bool) -> Response<ResponseBody>;
    /// The problem details body (RFC 9457), merged with the JSON object `extra_members`.
    fn format_problem_with(self, extra_members: serde_json::Value) -> String;
    /// The serialized HTTP/1.1 response, for a connection that has no parsed request.
    fn to_http1_text(self) -> String;
}

impl RefusalExt for Refusal {
    fn into_response(self, is_grpc: bool) -> Response<ResponseBody> {
        let response = self.response(is_grpc, seawall_wire::take_recycled_headers());
        response.map(|body| Bytes::from_static(body.as_bytes()).into())
    }

    fn format_problem_with(self, mut extra_members: serde_json::Value) -> String {
        let base_members: serde_json::Map<_, _> =
            serde_json::from_str(self.problem()).expect("a problem body is a JSON object");
        if let Some(members) = extra_members.as_object_mut() {
            members.extend(base_members);
        }
        format!("{extra_members}\n")
    }

    fn to_http1_text(self) -> String {
        let (head, _) = self.into_response(false).into_parts();
        let problem = self.problem();
        let mut text = format!("HTTP/1.1 {}\r\nconnection: close\r\n", head.status);
        for (name, value) in &head.headers {
            text += &format!("{name}: {}\r\n", value.to_str().unwrap_or_default());
        }
        text + &format!("content-length: {}\r\n\r\n{problem}", problem.len())
    }
}

pub(super) fn from_transport_error(error: &Error) -> Refusal {
    match error {
        Error::Connect(_) | Error::Unsent => Refusal::Unreachable,
        Error::ConnectTimeout => Refusal::ConnectTimeout,
        Error::Tls(_) => Refusal::Tls,
        Error::StaleConnection | Error::ConnectionLost(_) => Refusal::Broken,
        Error::MalformedResponse(_) => Refusal::BadAnswer,
        Error::HeadTooLarge => Refusal::AnswerTooLarge,
        Error::RequestBody(_) => Refusal::BadBody,
    }
}
