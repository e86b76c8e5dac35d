//! HTTP caching rules for a shared cache (RFC 9111, with RFC 5861 and RFC 9213).
//!
//! They are stricter than the RFC in one way: a response to a request with credentials is shared
//! with other callers only if the origin explicitly allows it.

mod conditional;
mod directives;
mod freshness;
mod hit_rate;
mod privacy;
mod vary;

pub use conditional::{
    ConditionalResult, evaluate_preconditions, invalidates_stored_response,
    merge_not_modified_headers, validates_stored_response,
};
pub use freshness::{
    Credentials, Freshness, FreshnessOptions, FreshnessState, ResponseMetadata, SharingScope,
    is_declared_cacheable,
};
pub use hit_rate::HitRate;
pub use privacy::{CallerCookie, KeyedRequest, UnkeyedIdentity, write_credentials_key};
pub use vary::{get_content_language, get_preferred_language, parse_vary, write_variant_key};

use http::{HeaderMap, HeaderName};

use crate::Time;

/// The non-empty items of a comma-separated header, over all its lines.
fn iter_list_items<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    split_list_items(headers, name).filter(|item| !item.is_empty())
}

/// Splits a header at commas outside quoted strings. Empty items are included.
fn split_list_items<'a>(
    headers: &'a HeaderMap,
    name: &HeaderName,
) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    headers.get_all(name).into_iter().flat_map(|line| {
        let mut is_quoted = false;
        let mut is_escaped = false;
        let is_separator = move |&byte: &u8| {
            is_quoted ^= byte == b'"' && !is_escaped;
            is_escaped = is_quoted && byte == b'\\' && !is_escaped;
            byte == b',' && !is_quoted
        };
        line.as_bytes().split(is_separator).map(<[u8]>::trim_ascii)
    })
}

/// Parses ASCII digits, without a sign or whitespace. Saturates at `u64::MAX`.
pub(crate) fn parse_digits(digits: &[u8]) -> Option<u64> {
    let push_digit =
        |sum: u64, digit: &u8| sum.saturating_mul(10).saturating_add(u64::from(digit - b'0'));
    (!digits.is_empty() && digits.iter().all(u8::is_ascii_digit))
        .then(|| digits.iter().fold(0, push_digit))
}

const WEEKDAYS: [&str; 7] = ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"];

/// Parses a header with exactly one HTTP date, case-insensitively (RFC 9111, 4.2).
fn parse_date_header(headers: &HeaderMap, name: &HeaderName) -> Option<Time> {
    let mut lines = headers.get_all(name).into_iter();
    let text = lines.next().filter(|_| lines.next().is_none())?.to_str().ok()?;
    let mut in_word = false;
    let to_title_case = |letter: char| match std::mem::replace(&mut in_word, letter.is_alphabetic())
    {
        true => letter.to_ascii_lowercase(),
        false => letter.to_ascii_uppercase(),
    };
    let text = text.chars().map(to_title_case).collect::<String>().replace("Gmt", "GMT");
    // The weekday is redundant, so a wrong one does not invalidate the date (RFC 9110, 5.6.7).
    let with_weekday =
        |weekday| httpdate::parse_http_date(&format!("{weekday}{}", text.get(3..)?)).ok();
    let time = httpdate::parse_http_date(&text).ok().or_else(|| {
        WEEKDAYS.contains(&text.get(..3)?).then(|| WEEKDAYS.into_iter().find_map(with_weekday))?
    })?;
    let since_epoch = time.duration_since(std::time::UNIX_EPOCH);
    Some(Time::default() + since_epoch.ok()?)
}
