//! Header syntax shared by the downstream and upstream sides of the proxy.

use std::cell::RefCell;
use std::time::{Duration, SystemTime};

use http::header::{self, HeaderMap, HeaderName, HeaderValue};

thread_local! {
    /// The start of the second in which the date was formatted, and the result.
    static CURRENT_DATE: RefCell<Option<(SystemTime, HeaderValue)>> = const { RefCell::new(None) };
}

/// The value for a `Date` header. It is formatted once per second.
pub fn get_current_date() -> HeaderValue {
    let now = SystemTime::now();
    CURRENT_DATE.with_borrow_mut(|cached| {
        cached.take_if(|(start, _)| !(*start..*start + Duration::from_secs(1)).contains(&now));
        let (_, value) = cached.get_or_insert_with(|| {
            let date = httpdate::HttpDate::from(now);
            let value = HeaderValue::try_from(date.to_string()).expect("a date is ASCII text");
            (date.into(), value)
        });
        value.clone()
    })
}

/// Splits a comma-separated header value into its trimmed, non-empty items.
pub fn split_list(value: &[u8]) -> impl DoubleEndedIterator<Item = &[u8]> {
    value.split(|&byte| byte == b',').map(<[u8]>::trim_ascii).filter(|item| !item.is_empty())
}

/// Iterates over the items of all values of the comma-separated header `name`.
pub fn iter_list_items(
    headers: &HeaderMap,
    name: impl header::AsHeaderName,
) -> impl DoubleEndedIterator<Item = &[u8]> {
    headers.get_all(name).into_iter().flat_map(|value| split_list(value.as_bytes()))
}

/// Whether `name` is always hop-by-hop, even if `Connection` does not list it (RFC 9110, 7.6.1).
#[inline]
pub fn is_hop_by_hop(name: &HeaderName) -> bool {
    is_hop_by_hop_name(name.as_ref())
}

/// Like [`is_hop_by_hop`], for a name in lower case.
#[inline]
pub(crate) fn is_hop_by_hop_name(name: &[u8]) -> bool {
    name == b"connection"
        || name == b"keep-alive"
        || name == b"proxy-connection"
        || name == b"proxy-authenticate"
        || name == b"proxy-authorization"
        || name == b"te"
        || name == b"transfer-encoding"
        || name == b"upgrade"
}

/// Removes the headers listed in `connection`, which is one value of the `Connection` header.
/// `Host` and `Content-Length` are kept: without them the next hop would parse a different message.
pub fn remove_connection_headers(headers: &mut HeaderMap, connection: &[u8]) {
    let names = split_list(connection).filter(|option| !is_persistence_option(option));
    for name in names.filter_map(|name| str::from_utf8(name).ok()) {
        if !["host", "content-length"].iter().any(|kept| name.eq_ignore_ascii_case(kept)) {
            headers.remove(name);
        }
    }
}

fn is_persistence_option(option: &[u8]) -> bool {
    option.eq_ignore_ascii_case(b"close") || option.eq_ignore_ascii_case(b"keep-alive")
}

/// Parses ASCII digits. Returns `None` for empty input, a sign, whitespace or overflow.
pub fn parse_decimal(digits: &[u8]) -> Option<u64> {
    let append_digit = |value: u64, &digit| {
        value.checked_mul(10)?.checked_add(char::from(digit).to_digit(10)?.into())
    };
    digits.first()?;
    digits.iter().try_fold(0, append_digit)
}
