//! Report components. A page needs no script or external file, and all text is HTML-escaped.

mod chart;
mod table;

use maud::{DOCTYPE, Html, html};

pub use chart::{Chart, Point, ReferenceLine, Series};
pub use table::Table;

/// Decimals are shown up to this many significant digits; a measurement supports no more.
const SIGNIFICANT_DIGITS: f64 = 3.0;
/// Microsecond resolution for gauges in seconds.
const MAX_DECIMALS: f64 = 6.0;

/// Renders a self-contained HTML document.
pub fn render_page(title: &str, body: &Html) -> String {
    let document = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { (title) }
                style { (Html::from_already_escaped_const(include_str!("style.css"))) }
            }
            body { header { strong { "Seawall" } " · " (title) } main { (body) } }
        }
    };
    document.into_string()
}

/// Formats `number` for display, with thousands separators: `0.0123`, `45.6`, `200,000`.
pub fn format_number(number: f64) -> String {
    let magnitude = number.abs().log10().floor();
    let decimals = (SIGNIFICANT_DIGITS - 1.0 - magnitude).clamp(0.0, MAX_DECIMALS) as usize;
    let text = format!("{:.decimals$}", number.abs());
    let (integer, fraction) = text.split_once('.').unwrap_or((&text, ""));
    let groups: Vec<_> = integer.as_bytes().rchunks(3).rev().map(String::from_utf8_lossy).collect();
    let sign = if number < 0.0 { "-" } else { "" };
    match fraction.trim_end_matches('0') {
        "" => format!("{sign}{}", groups.join(",")),
        fraction => format!("{sign}{}.{fraction}", groups.join(",")),
    }
}
