//! Parsers for numbers, rates and durations in flags and files. Errors state the expected format.

use std::time::Duration;

pub(crate) use seawall_text::MAX_DURATION;

/// Keeps planned request counts exactly representable as `f64`.
pub(crate) const MAX_NUMBER: f64 = 1e9;
/// Keeps the interval between two requests representable as a `Duration`.
const MIN_NUMBER: f64 = 1e-6;

/// Parses a positive number with wrk's suffixes: `250`, `1.5k`, `2M`.
pub fn parse_number(text: &str) -> Result<f64, &'static str> {
    let text = text.trim();
    let strip_suffix = |(suffixes, scale)| Some((text.strip_suffix::<[char; 2]>(suffixes)?, scale));
    let scales = [(['k', 'K'], 1e3), (['m', 'M'], 1e6), (['g', 'G'], 1e9)];
    let (digits, scale) = scales.into_iter().find_map(strip_suffix).unwrap_or((text, 1.0));
    let value = digits.parse().ok().map(|mantissa: f64| mantissa * scale);
    value
        .filter(|value| (MIN_NUMBER..=MAX_NUMBER).contains(value))
        .ok_or("expected a number above 0 and up to 1G, such as 250 or 1.5k")
}

/// Parses a positive integer with the same suffixes as [`parse_number`].
pub fn parse_count(text: &str) -> Result<usize, &'static str> {
    // The tolerance is needed because 1.1k is not exact as an `f64`.
    match parse_number(text) {
        Ok(value) if value >= 1.0 && (value - value.round()).abs() < MIN_NUMBER => {
            Ok(value.round() as usize)
        }
        _ => Err("expected a positive integer, such as 100 or 1k"),
    }
}

/// Parses `200`, `2k/s`, `600/m` or `10/15m` into requests per second.
pub fn parse_rate(text: &str) -> Result<f64, &'static str> {
    const INVALID_RATE: &str =
        r#"expected a rate above 0 and up to 1G/s, such as "200/s", "2k/s" or "600/m""#;
    let (amount, unit) = text.split_once('/').unwrap_or((text, "s"));
    let period_seconds = seawall_text::parse_period(unit).ok_or(INVALID_RATE)?.as_secs_f64();
    let per_second = parse_number(amount).map_err(|_| INVALID_RATE)? / period_seconds;
    if per_second <= MAX_NUMBER { Ok(per_second) } else { Err(INVALID_RATE) }
}

/// Parses a percentage such as `99.9%` into a ratio from 0 to 1.
pub(crate) fn parse_ratio(text: &str) -> Result<f64, &'static str> {
    seawall_policy::percent::parse(text.trim())
        .ok_or(r#"expected a percentage from "0%" to "100%""#)
}

/// Parses a positive duration. A number without a unit is in seconds, as in wrk.
pub fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    let duration = parse_duration_or_zero(text)?;
    if duration.is_zero() { Err("expected a duration above zero") } else { Ok(duration) }
}

pub(crate) fn parse_duration_or_zero(text: &str) -> Result<Duration, &'static str> {
    match text.trim().parse::<f64>() {
        Ok(seconds) => seawall_text::parse_duration(&format!("{seconds:.9}s")),
        Err(_) => seawall_text::parse_duration(text),
    }
}

/// Converts `duration` to milliseconds, with microsecond precision.
pub fn to_millis(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1e3
}
