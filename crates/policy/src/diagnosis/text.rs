//! Formats measurements for the text of findings.

pub(super) fn format_count(count: f64) -> String {
    let digit_count = usize::from(count < 10.0 && (count - count.round()).abs() >= 0.05);
    format!("{count:.digit_count$}")
}

pub(super) fn format_ratio(ratio: f64) -> String {
    format!("{}%", format_count(100.0 * ratio))
}

pub(super) fn format_seconds(seconds: f64) -> String {
    match seconds < 1.0 {
        true => format!("{} ms", format_count(1000.0 * seconds)),
        false => format!("{} s", format_count(seconds)),
    }
}
