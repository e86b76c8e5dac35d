//! Scores over many seeds. With `--nocapture`, each test prints its figures.
//!
//! `SEEDS=1000..1200` selects other seeds, and `FAMILY=surge` the families with that in their name.

use std::ops::Range;

pub(crate) fn get_seeds() -> Range<u64> {
    let text = std::env::var("SEEDS").unwrap_or_else(|_| "0..10".into());
    let (start, end) = text.split_once("..").expect("SEEDS has the form START..END");
    start.parse().expect("START is a number")..end.parse().expect("END is a number")
}

pub(crate) fn is_selected(name: &str) -> bool {
    std::env::var("FAMILY").unwrap_or_default().split(',').any(|part| name.contains(part))
}

/// One score for each seed, lowest first.
pub(crate) struct Scores(pub(crate) Vec<(f64, u64)>);

impl Scores {
    pub(crate) fn new(scores: impl Iterator<Item = f64>) -> Self {
        let mut scores: Vec<_> = scores.zip(get_seeds()).collect();
        scores.sort_by(|a, b| a.0.total_cmp(&b.0));
        Self(scores)
    }

    fn get_quantile(&self, quantile: f64) -> f64 {
        self.0[(quantile * self.0.len() as f64) as usize].0
    }

    /// Whether the median reaches `min_median`, and four runs in five reach `min_typical`.
    pub(crate) fn reaches(&self, min_median: f64, min_typical: f64) -> bool {
        self.get_quantile(0.5) >= min_median && self.get_quantile(0.2) >= min_typical
    }

    /// The median, the 5th percentile and the minimum in percent, and the three worst seeds.
    pub(crate) fn format(&self) -> String {
        let quantiles = [0.5, 0.05, 0.0].map(|quantile| 100.0 * self.get_quantile(quantile));
        let worst_seeds: Vec<_> = self.0.iter().take(3).map(|&(_, seed)| seed).collect();
        format!("{quantiles:5.1?} {:<18}", format!("{worst_seeds:?}"))
    }
}
