//! Parses percentages, as written by users and stored in overrides.

/// Parses `"25%"` as the ratio 0.25. `None` unless `text` is a percentage from 0% to 100%.
pub fn parse(text: &str) -> Option<f64> {
    let percent: f64 = text.strip_suffix('%')?.trim().parse().ok()?;
    (0.0..=100.0).contains(&percent).then_some(percent / 100.0)
}
