//! Turns the head of a full response into that of a 206, a 304 or a 416.

use std::ops::Range;

use http::{HeaderMap, HeaderValue, StatusCode, header};
use seawall_policy::cache::ConditionalResult;

/// Changes `headers`, and returns the status with the part of the body to send, if there is one.
pub(super) fn apply_selection(
    selection: ConditionalResult,
    full_status: StatusCode,
    headers: &mut HeaderMap,
    total_length: usize,
) -> (StatusCode, Option<Range<usize>>) {
    let mut set_content_range = |range: &str, length: usize| {
        let range = HeaderValue::try_from(format!("bytes {range}/{total_length}"))
            .expect("a byte range is a valid header value");
        headers.insert(header::CONTENT_RANGE, range);
        headers.insert(header::CONTENT_LENGTH, length.into());
    };
    match selection {
        ConditionalResult::Full => (full_status, Some(0..total_length)),
        ConditionalResult::Partial(range) => {
            set_content_range(&format!("{}-{}", range.start, range.end - 1), range.len());
            (StatusCode::PARTIAL_CONTENT, Some(range))
        }
        ConditionalResult::Unsatisfiable => {
            set_content_range("*", 0);
            super::forbid_storing(headers);
            (StatusCode::RANGE_NOT_SATISFIABLE, None)
        }
        ConditionalResult::NotModified => {
            headers.remove(header::CONTENT_LENGTH);
            headers.remove(header::CONTENT_TYPE);
            (StatusCode::NOT_MODIFIED, None)
        }
    }
}
