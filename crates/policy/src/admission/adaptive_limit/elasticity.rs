//! How latency has responded to concurrency over the latest windows, in either direction.
//!
//! Behind a queue, latency is proportional to concurrency, so the slope of one logarithm against
//! the other is 1. For slower work it is 0. One pair of windows is too noisy to tell those apart
//! in a small pool, so the slope is a weighted least-squares fit over several.

use std::collections::VecDeque;

use crate::admission::baseline::Estimate;

/// The fit takes between these numbers of windows.
const MIN_WINDOW_COUNT: usize = 3;
const MAX_WINDOW_COUNT: usize = 6;
/// Latency is flat if the slope is below this,
const MAX_FLAT_SLOPE: f64 = 0.2;
/// and is this many standard errors below that of a queue.
const MIN_Z_SCORE: f64 = 4.0;
/// The highest concurrency must be this multiple of the lowest, plus [`MIN_PERMIT_RANGE`]. A small
/// part of a fleet has no effect on the upstream.
const MIN_CONCURRENCY_RANGE: f64 = 1.8;
const MIN_PERMIT_RANGE: f64 = 2.0;
/// The concurrency to try after a plateau at the floor.
const CONCURRENCY_ABOVE_FLOOR: f64 = 2.0;

#[derive(Clone, Copy)]
struct Point {
    concurrency: f64,
    estimate: Estimate,
    is_at_floor: bool,
}

#[derive(Default)]
pub(super) struct Elasticity {
    points: VecDeque<Point>,
}

/// A range of concurrency in which latency was constant.
pub(super) struct Plateau {
    pub(super) estimate: Estimate,
    pub(super) max_concurrency: f64,
}

impl Elasticity {
    pub(super) fn record_window(
        &mut self,
        concurrency: f64,
        estimate: Estimate,
        is_at_floor: bool,
    ) {
        if self.points.len() == MAX_WINDOW_COUNT {
            self.points.pop_front();
        }
        self.points.push_back(Point { concurrency, estimate, is_at_floor });
    }

    pub(super) fn clear(&mut self) {
        self.points.clear();
    }

    /// The shortest series of latest windows that shows a plateau. `variance` is that of the
    /// logarithm of latency.
    pub(super) fn find_plateau(&self, variance: f64) -> Option<Plateau> {
        (MIN_WINDOW_COUNT..=self.points.len())
            .find_map(|count| self.fit_latest(count, variance))
            .or_else(|| self.find_plateau_at_floor())
    }

    /// At the lowest possible limit concurrency cannot vary, and a lasting latency is the baseline.
    fn find_plateau_at_floor(&self) -> Option<Plateau> {
        let count = self.points.iter().rev().take_while(|point| point.is_at_floor).count();
        (count >= MIN_WINDOW_COUNT).then(|| Plateau {
            estimate: self.pool_latest(MIN_WINDOW_COUNT),
            max_concurrency: CONCURRENCY_ABOVE_FLOOR,
        })
    }

    fn fit_latest(&self, count: usize, variance: f64) -> Option<Plateau> {
        let concurrencies = || self.points.iter().rev().take(count).map(|point| point.concurrency);
        let min_concurrency = concurrencies().reduce(f64::min)?;
        let max_concurrency = concurrencies().reduce(f64::max)?;
        let estimate = self.pool_latest(count);
        let mean = self.sum_latest(count, |point| point.concurrency.ln()) / estimate.sample_count;
        let spread = self.sum_latest(count, |point| (point.concurrency.ln() - mean).powi(2));
        let slope = self.sum_latest(count, |point| {
            (point.concurrency.ln() - mean) * point.estimate.log_latency
        }) / spread;
        let is_flat = max_concurrency > MIN_CONCURRENCY_RANGE * min_concurrency + MIN_PERMIT_RANGE
            && slope < MAX_FLAT_SLOPE
            && 1.0 - slope > MIN_Z_SCORE * (variance / spread).sqrt();
        is_flat.then_some(Plateau { estimate, max_concurrency })
    }

    fn pool_latest(&self, count: usize) -> Estimate {
        let sample_count = self.sum_latest(count, |_| 1.0);
        let log_sum = self.sum_latest(count, |point| point.estimate.log_latency);
        Estimate { log_latency: log_sum / sample_count, sample_count }
    }

    /// The sum of `get_value` over the samples of the latest `count` windows.
    fn sum_latest(&self, count: usize, get_value: impl Fn(&Point) -> f64) -> f64 {
        let latest = self.points.iter().rev().take(count);
        latest.map(|point| point.estimate.sample_count * get_value(point)).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Takes each window's concurrency and latency. Returns the plateau's latency and concurrency.
    fn find_plateau(windows: &[[f64; 2]], variance: f64) -> Option<[f64; 2]> {
        let mut elasticity = Elasticity::default();
        for &[concurrency, latency] in windows {
            let estimate = Estimate { log_latency: latency.ln(), sample_count: 6.0 };
            elasticity.record_window(concurrency, estimate, concurrency == 1.0);
        }
        let plateau = elasticity.find_plateau(variance)?;
        Some([plateau.estimate.log_latency.exp().round(), plateau.max_concurrency])
    }

    #[test]
    fn constant_latency_is_a_plateau_in_either_direction() {
        assert_eq!(find_plateau(&[[16.0, 4.2], [8.0, 3.8], [4.0, 4.0]], 0.1), Some([4.0, 16.0]));
        assert_eq!(find_plateau(&[[4.0, 4.2], [8.0, 3.8], [16.0, 4.0]], 0.1), Some([4.0, 16.0]));
    }

    #[test]
    fn a_queue_a_narrow_range_or_noise_is_no_plateau() {
        assert_eq!(find_plateau(&[[16.0, 8.0], [8.0, 4.0], [4.0, 2.0]], 0.1), None);
        assert_eq!(find_plateau(&[[16.0, 4.0], [14.0, 4.0], [12.0, 4.0]], 0.001), None);
        assert_eq!(find_plateau(&[[16.0, 4.0], [8.0, 4.0], [4.0, 4.0]], 2.0), None);
    }

    #[test]
    fn three_windows_at_the_floor_are_a_plateau() {
        assert_eq!(find_plateau(&[[2.0, 4.0], [1.0, 4.0], [1.0, 4.0]], 0.1), None);
        assert_eq!(find_plateau(&[[1.0, 2.0], [1.0, 8.0], [1.0, 4.0]], 2.0), Some([4.0, 2.0]));
    }
}
