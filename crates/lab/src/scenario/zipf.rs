//! Zipf distribution of request keys.

use std::num::NonZeroU32;

use fastrand::Rng;
use serde::Deserialize;

/// Large enough that a small cache cannot store all keys.
const DEFAULT_KEY_COUNT: NonZeroU32 = NonZeroU32::new(10_000).unwrap();
/// At this exponent, the first key already has a probability of 99.9%.
const MAX_EXPONENT: f64 = 10.0;

/// Keys from 1 to `count`. The probability of key k is proportional to 1 / k^`exponent`.
#[derive(Clone, Copy, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Zipf {
    count: NonZeroU32,
    #[serde(rename = "zipf")]
    exponent: Exponent,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "f64")]
struct Exponent(f64);

#[derive(Debug, thiserror::Error)]
#[error("expected `zipf` from 0 (uniform) to {max}, not {value}; the default is 1", max = MAX_EXPONENT)]
struct ExponentOutOfRange {
    value: f64,
}

impl TryFrom<f64> for Exponent {
    type Error = ExponentOutOfRange;

    fn try_from(value: f64) -> Result<Self, Self::Error> {
        if (0.0..=MAX_EXPONENT).contains(&value) {
            Ok(Self(value))
        } else {
            Err(ExponentOutOfRange { value })
        }
    }
}

impl Default for Zipf {
    fn default() -> Self {
        Self { count: DEFAULT_KEY_COUNT, exponent: Exponent(1.0) }
    }
}

impl Zipf {
    /// Rejection sampling under the envelope min(1, x^-exponent), which needs no lookup table.
    pub(super) fn sample_key(&self, rng: &mut Rng) -> u32 {
        let key_count = f64::from(self.count.get());
        let exponent = self.exponent.0;
        let total_area = if exponent == 1.0 {
            1.0 + key_count.ln()
        } else {
            (key_count.powf(1.0 - exponent) - exponent) / (1.0 - exponent)
        };
        loop {
            let x = match rng.f64() * total_area {
                area if area < 1.0 => return 1,
                area if exponent == 1.0 => (area - 1.0).exp(),
                area => (area * (1.0 - exponent) + exponent).powf(1.0 / (1.0 - exponent)),
            };
            let key = (x.floor() + 1.0).min(key_count);
            if rng.f64() < (x / key).powf(exponent) {
                return key as u32;
            }
        }
    }
}

#[test]
fn key_frequencies_match_the_distribution() {
    const SAMPLE_COUNT: usize = 50_000;
    for exponent in [0.0, 0.8, 1.0, 2.0] {
        let zipf = Zipf { count: NonZeroU32::new(10).unwrap(), exponent: Exponent(exponent) };
        let mut rng = Rng::with_seed(1);
        let mut frequencies = [0.0_f64; 10];
        for _ in 0..SAMPLE_COUNT {
            frequencies[zipf.sample_key(&mut rng) as usize - 1] += 1.0 / SAMPLE_COUNT as f64;
        }
        let compute_weight = |key: i32| f64::from(key).powf(-exponent);
        for (key, actual) in (1..).zip(frequencies) {
            let expected = compute_weight(key) / (1..=10).map(compute_weight).sum::<f64>();
            assert!(
                (actual - expected).abs() < 0.01,
                "exponent={exponent}, key={key}: frequency {actual}, expected {expected}"
            );
        }
    }
}
