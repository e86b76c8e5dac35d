//! Parsers for durations and for the periods of rates.

use std::time::Duration;

use jiff::{Span, SpanRelativeTo};

/// The longest accepted duration, one year. It keeps sums of durations far from overflow.
pub const MAX_DURATION: Duration = Duration::from_hours(366 * 24);

/// Parses a duration such as `250ms`, `1m 30s` or `7d`. A day is 24 hours.
pub fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    let count_leading_digits = |part: &str| part.bytes().take_while(u8::is_ascii_digit).count();
    if text.split(',').skip(1).any(|part| count_leading_digits(part) == 3) {
        return Err(r#"the comma may mark thousands or decimals: write "1500ms" or "1.5s""#);
    }
    let span = text.trim().to_ascii_lowercase().parse::<Span>().ok();
    span.and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()).ok())
        .and_then(|signed_duration| Duration::try_from(signed_duration).ok())
        .filter(|duration| *duration <= MAX_DURATION)
        .ok_or(
            r#"expected a duration with its unit, up to a year, such as "250ms", "10s", "5m" or "7d""#,
        )
}

/// Parses the denominator of a rate, such as `s`, `min`, `day` or `15m`. The minimum is 1 ms.
pub fn parse_period(text: &str) -> Option<Duration> {
    let text = text.trim();
    let implicit_count = if text.starts_with(char::is_alphabetic) { "1" } else { "" };
    let duration = parse_duration(&format!("{implicit_count}{text}")).ok()?;
    (duration >= Duration::from_millis(1)).then_some(duration)
}

#[test]
fn common_duration_formats_parse_and_ambiguous_ones_are_rejected() {
    let millis = ["250ms", "1M 30S", "1m, 30s", "1,5s", "1.5 hours", "7d", "0s"]
        .map(|text| parse_duration(text).unwrap().as_millis());
    assert_eq!(millis, [250, 90_000, 90_000, 1500, 5_400_000, 604_800_000, 0]);
    for text in ["1,500ms", "5", "-1s", "367d", "1 month", "1e99s", "NaN", ""] {
        assert!(parse_duration(text).is_err(), "{text}");
    }
    let seconds = ["s", "Min", "day", "15m", "0s"]
        .map(|text| parse_period(text).map(|duration| duration.as_secs()));
    assert_eq!(seconds, [Some(1), Some(60), Some(86_400), Some(900), None]);
}
