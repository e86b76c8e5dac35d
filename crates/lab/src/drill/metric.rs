//! Drill metrics, and their comparison with required and predicted values.

use std::fmt;

use seawall_policy::drill::is_prediction_accurate;
use serde::{Deserialize, Serialize};

use super::SAMPLE_INTERVAL;
use crate::report::format_number;
use crate::units;

/// `Availability` is a ratio from 0 to 1, `LostWrites` is a count, and the others are in seconds.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum DrillMetric {
    Availability,
    Alert,
    Eject,
    Recovery,
    Return,
    LostWrites,
}

impl DrillMetric {
    pub(super) const ALL: [Self; 6] = [
        Self::Availability,
        Self::Alert,
        Self::Eject,
        Self::Recovery,
        Self::Return,
        Self::LostWrites,
    ];

    pub(super) fn parse_value(self, text: &str) -> Result<f64, &'static str> {
        match self {
            Self::Availability => units::parse_ratio(text),
            Self::LostWrites => {
                text.parse::<u32>().map(f64::from).or(Err("expected a non-negative integer"))
            }
            _ => units::parse_duration_or_zero(text).map(|duration| duration.as_secs_f64()),
        }
    }

    pub(super) fn format_value(self, value: f64) -> String {
        match self {
            // Rounded down, so that 100% means that no request failed.
            Self::Availability => format!("{}%", (value * 1e5 + 1e-6).floor() / 1e3),
            Self::LostWrites => format_number(value),
            // Rounded up to 10 ms, so that a value above its bound is never displayed as equal to it.
            _ => format!("{:?} s", (value * 100.0 - 1e-9).ceil().abs() / 100.0),
        }
    }

    pub(super) fn format_bound(self, bound: f64) -> String {
        let comparison = if self == Self::Availability { "at least" } else { "at most" };
        format!("{comparison} {}", self.format_value(bound))
    }

    pub(super) fn satisfies_bound(self, measured: f64, bound: f64) -> bool {
        // A parsed ratio may have a rounding error in its last bit.
        if self == Self::Availability { measured >= bound - 1e-12 } else { measured <= bound }
    }

    pub(super) fn matches_prediction(self, measured: f64, predicted: f64) -> bool {
        match self {
            // Compares failure ratios: otherwise 70% would be within tolerance of 100%.
            Self::Availability => is_prediction_accurate(1.0 - predicted, 1.0 - measured, 0.0),
            Self::LostWrites => is_prediction_accurate(predicted, measured, 0.0),
            _ => is_prediction_accurate(predicted, measured, 2.0 * SAMPLE_INTERVAL.as_secs_f64()),
        }
    }
}

impl fmt::Display for DrillMetric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Availability => "availability",
            Self::Alert => "time to alert",
            Self::Eject => "time to eject",
            Self::Recovery => "time to recover",
            Self::Return => "time to return",
            Self::LostWrites => "lost writes",
        })
    }
}

#[test]
fn a_time_just_above_its_bound_is_displayed_above_it() {
    let texts = [0.0, 1.0, 1.0001, 0.25].map(|value| DrillMetric::Eject.format_value(value));
    assert_eq!(texts, ["0.0 s", "1.0 s", "1.01 s", "0.25 s"]);
}
