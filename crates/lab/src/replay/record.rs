//! Parser for one access log line: common or combined, or that of HAProxy, AWS ALB, Caddy or Seawall.

use std::borrow::Cow;
use std::time::Duration;

use http::Method;
use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::Offset;
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};
use serde::Deserialize;

/// Characters that are invalid in a request target. Non-ASCII bytes are always encoded.
const TARGET_ENCODE_SET: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');

pub(super) struct LogRecord {
    pub timestamp: Timestamp,
    /// Whether the timestamp has no fractional seconds.
    pub has_second_resolution: bool,
    pub method: Method,
    pub target: String,
}

#[derive(Deserialize)]
struct JsonLogRecord<'a> {
    #[serde(borrow)]
    time: Cow<'a, str>,
    #[serde(borrow)]
    method: Cow<'a, str>,
    #[serde(borrow)]
    path: Cow<'a, str>,
}

#[derive(Deserialize)]
struct CaddyRecord {
    logger: Option<String>,
    /// When the request ended: Unix seconds by default, or else a formatted time.
    ts: serde_json::Value,
    request: CaddyRequest,
    /// Seconds by default.
    #[serde(default)]
    duration: serde_json::Value,
}

#[derive(Deserialize)]
struct CaddyRequest {
    method: String,
    uri: String,
}

impl LogRecord {
    pub(super) fn parse(line: &[u8]) -> Option<Self> {
        let line = line.trim_ascii();
        // Lines terminated by a bare CR would parse as one line, and all but the first be lost.
        if line.contains(&b'\r') {
            return None;
        }
        if line.starts_with(b"{") {
            return Self::parse_json(line).or_else(|| Self::parse_caddy(line));
        }
        Self::parse_common(line)
            .or_else(|| Self::parse_haproxy(line))
            .or_else(|| Self::parse_alb(line))
    }

    fn parse_caddy(line: &[u8]) -> Option<Self> {
        let CaddyRecord { logger, ts, request, duration } = serde_json::from_slice(line).ok()?;
        // The error log repeats a request that the access log also has.
        if logger.is_some_and(|name| !name.starts_with("http.log.access")) {
            return None;
        }
        let (ended_at, has_second_resolution) = match ts.as_str() {
            Some(text) => (text.parse().ok()?, !text.contains('.')),
            None => (Timestamp::from_microsecond((ts.as_f64()? * 1e6) as i64).ok()?, ts.is_u64()),
        };
        let duration =
            duration.as_f64().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        let timestamp = ended_at.checked_sub(duration.unwrap_or_default()).ok()?;
        Self::new(
            timestamp,
            has_second_resolution,
            request.method.as_bytes(),
            request.uri.as_bytes(),
        )
    }

    /// Parses `… client [time] frontend backend/server … "METHOD target protocol"`, as `option
    /// httplog` writes it. The time has no zone, which does not change the intervals.
    fn parse_haproxy(line: &[u8]) -> Option<Self> {
        let (prefix, suffix) = split_once(line, b" \"")?;
        let time = prefix
            .split(|byte| *byte == b' ')
            .find_map(|field| DateTime::strptime("[%d/%b/%Y:%H:%M:%S%.f]", field).ok())?;
        // It escapes a byte as `#` and two hexadecimal digits.
        let (request_line, _) = split_once(suffix, b"\"")?;
        let request_line: Vec<_> =
            request_line.iter().map(|&byte| if byte == b'#' { b'%' } else { byte }).collect();
        Self::from_request_line(Offset::UTC.to_timestamp(time).ok()?, false, &request_line)
    }

    /// Parses `type time balancer client … "METHOD url protocol" … request_creation_time …`.
    fn parse_alb(line: &[u8]) -> Option<Self> {
        let parse_time = |field: &[u8]| str::from_utf8(field).ok()?.parse::<Timestamp>().ok();
        let (prefix, suffix) = split_once(line, b" \"")?;
        let ended_at = parse_time(prefix.split(|byte| *byte == b' ').nth(1)?)?;
        let started_at = suffix.rsplit(|byte| *byte == b' ').find_map(parse_time);
        Self::from_request_line(
            started_at.unwrap_or(ended_at),
            false,
            &parse_quoted_string(suffix)?,
        )
    }

    fn parse_json(line: &[u8]) -> Option<Self> {
        let JsonLogRecord { time, method, path } = serde_json::from_slice(line).ok()?;
        let method = method.to_ascii_uppercase();
        Self::new(time.parse().ok()?, !time.contains('.'), method.as_bytes(), path.as_bytes())
    }

    /// Parses `client - user [time] "METHOD target protocol" …`. The protocol is optional.
    fn parse_common(line: &[u8]) -> Option<Self> {
        let (prefix, suffix) = split_once(line, b"] \"")?;
        let time_field = prefix.rsplit(|byte| *byte == b'[').next()?;
        let common_timestamp = Timestamp::strptime("%d/%b/%Y:%H:%M:%S %z", time_field).ok();
        // Falls back to nginx's $time_iso8601.
        let timestamp =
            common_timestamp.or_else(|| str::from_utf8(time_field).ok()?.parse().ok())?;
        Self::from_request_line(timestamp, true, &parse_quoted_string(suffix)?)
    }

    fn from_request_line(
        timestamp: Timestamp,
        has_second_resolution: bool,
        request_line: &[u8],
    ) -> Option<Self> {
        let (method, remainder) = split_once(request_line, b" ")?;
        let target = split_once(remainder, b" HTTP/").map_or(remainder, |(target, _)| target);
        Self::new(timestamp, has_second_resolution, method, target.trim_ascii())
    }

    fn new(
        timestamp: Timestamp,
        has_second_resolution: bool,
        method: &[u8],
        target: &[u8],
    ) -> Option<Self> {
        let method = Method::from_bytes(method).ok()?;
        let target = percent_encode(to_origin_form(target)?, TARGET_ENCODE_SET).to_string();
        Some(Self { timestamp, has_second_resolution, method, target })
    }
}

/// Strips the scheme and authority from an absolute-form target, as found in a proxy's log.
fn to_origin_form(target: &[u8]) -> Option<&[u8]> {
    if target.starts_with(b"/") {
        return Some(target);
    }
    let (_, remainder) = split_once(target, b"://")?;
    Some(remainder.iter().position(|byte| *byte == b'/').map_or(b"/", |index| &remainder[index..]))
}

fn split_once<'a>(bytes: &'a [u8], delimiter: &[u8]) -> Option<(&'a [u8], &'a [u8])> {
    let index = bytes.windows(delimiter.len()).position(|window| window == delimiter)?;
    Some((&bytes[..index], &bytes[index + delimiter.len()..]))
}

/// Returns the bytes up to the closing quote, with Apache's and nginx's escapes decoded.
fn parse_quoted_string(mut input: &[u8]) -> Option<Vec<u8>> {
    let parse_hex = |digit: &u8| char::from(*digit).to_digit(16).map(|value| value as u8);
    let mut decoded = Vec::new();
    loop {
        let (byte, remainder) = match input {
            [] => return None,
            [b'"'] | [b'"', b' ', ..] => return Some(decoded),
            [b'\\', byte @ (b'"' | b'\\'), remainder @ ..] => (*byte, remainder),
            [b'\\', b'x', high, low, remainder @ ..]
                if let (Some(high), Some(low)) = (parse_hex(high), parse_hex(low)) =>
            {
                (high << 4 | low, remainder)
            }
            [byte, remainder @ ..] => (*byte, remainder),
        };
        decoded.push(byte);
        input = remainder;
    }
}

#[test]
fn other_proxies_logs_give_the_start_of_the_request() {
    for line in [
        r#"Mar  4 10:00:01 edge haproxy[7]: 192.0.2.1:5 [04/Mar/2026:10:00:00.250] web app/a 0/0/1/749/750 200 9 - - ---- 1/1/0/0/0 0/0 {shop.test} "PUT /a?b=1 HTTP/1.1""#,
        r#"192.0.2.1:5 [04/Mar/2026:10:00:00.250] web~ app/a 0/0/1/749/750 200 9 - - ---- 1/1/0/0/0 0/0 "PUT https://shop.test/a?b=1 HTTP/2.0" 0/0/0/0/0 shop.test/TLSv1.3/X"#,
        r#"h2 2026-03-04T10:00:01.000000Z app/shop/1 192.0.2.1:5 10.0.0.1:80 0.000 0.750 0.000 200 200 3 9 "PUT https://shop.test:443/a?b=1 HTTP/2.0" "curl/8" - - arn:x "Root=1" "-" "-" 0 2026-03-04T10:00:00.250000Z "forward" "-" "-""#,
        r#"{"ts":1772618401.0,"logger":"http.log.access.log0","request":{"method":"PUT","uri":"/a?b=1"},"duration":0.75}"#,
        r#"{"ts":"2026-03-04T11:00:00.250+0100","request":{"method":"PUT","uri":"/a?b=1"},"duration":"0s"}"#,
        r#"{"time":"2026-03-04T10:00:00.25Z","method":"put","path":"/a?b=1"}"#,
    ] {
        let record = LogRecord::parse(line.as_bytes()).expect(line);
        let summary = format!("{} {} {}", record.timestamp, record.method, record.target);
        assert_eq!(summary, "2026-03-04T10:00:00.25Z PUT /a?b=1", "{line}");
    }
    let error_line = r#"{"ts":1,"logger":"http.log.error","request":{"method":"GET","uri":"/"}}"#;
    assert!(LogRecord::parse(error_line.as_bytes()).is_none());
}
