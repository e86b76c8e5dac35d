//! The capacity search against simulated worker pools of known capacity.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::time::Duration;

use fastrand::Rng;
use seawall_policy::capacity_search::{
    BaselineComparison, CapacityBounds, CapacitySearch, LoadStep, StepMeasurement,
};

const SAMPLE_INTERVAL: Duration = Duration::from_millis(100);
const MINUTE: Duration = Duration::from_secs(60);

#[derive(Clone, Copy, Debug)]
struct WorkerPool {
    worker_count: u32,
    service_time: Duration,
    /// The service time varies uniformly by up to this ratio in each direction.
    jitter: f64,
    latency_target: Duration,
    /// The index of the step at whose start the pool stalls for twice the latency target.
    stalled_step: Option<usize>,
}

fn get_median(mut latencies: Vec<Duration>) -> Duration {
    latencies.sort_unstable();
    latencies.get(latencies.len() / 2).copied().unwrap_or_default()
}

impl WorkerPool {
    fn new(worker_count: u32, service_time_ms: u64, target_ms: u64) -> Self {
        let service_time = Duration::from_millis(service_time_ms);
        let latency_target = Duration::from_millis(target_ms);
        Self { worker_count, service_time, jitter: 0.5, latency_target, stalled_step: None }
    }

    fn get_capacity(&self) -> f64 {
        f64::from(self.worker_count) / self.service_time.as_secs_f64()
    }

    /// Returns the measurement of `step`, and the time until the pool has drained.
    fn simulate_step(
        &self,
        step: LoadStep,
        is_stalled: bool,
        rng: &mut Rng,
    ) -> (StepMeasurement, Duration) {
        let stall_end = if is_stalled { self.latency_target * 2 } else { Duration::ZERO };
        let mut idle_times: BinaryHeap<_> =
            (0..self.worker_count).map(|_| Reverse(stall_end)).collect();
        let mut measurement = StepMeasurement::default();
        let mut latencies_by_sample = BTreeMap::<u32, Vec<_>>::new();
        let mut end = step.duration;
        let mut drained_at = Duration::ZERO;
        for sent_at in (0..).map(|index| Duration::from_secs_f64(f64::from(index) / step.rate)) {
            if sent_at >= end {
                break;
            }
            let service_time =
                self.service_time.mul_f64(1.0 + self.jitter * (2.0 * rng.f64() - 1.0));
            let done_at = idle_times.pop().unwrap().0.max(sent_at) + service_time;
            idle_times.push(Reverse(done_at));
            measurement.scheduled_count += 1;
            measurement.missed_count += u64::from(done_at - sent_at > self.latency_target);
            latencies_by_sample
                .entry(done_at.div_duration_f64(SAMPLE_INTERVAL) as u32 + 1)
                .or_default()
                .push(done_at - sent_at);
            drained_at = drained_at.max(done_at);
            if step.exceeds_miss_limit(measurement.missed_count) {
                end = end.min(done_at + SAMPLE_INTERVAL);
            }
        }
        measurement.median_latency =
            get_median(latencies_by_sample.values().flatten().copied().collect());
        measurement.latency_trend = latencies_by_sample
            .into_iter()
            .map(|(index, latencies)| (SAMPLE_INTERVAL * index, get_median(latencies)))
            .collect();
        (measurement, drained_at.max(end) + self.service_time)
    }

    fn run_search(&self, max_time: Duration, seed: u64) -> (CapacitySearch, Duration) {
        let mut search = CapacitySearch::new(f64::INFINITY);
        let mut rng = Rng::with_seed(seed);
        let mut elapsed = Duration::ZERO;
        for index in 0.. {
            let Some(step) = search.plan_next_step(max_time.saturating_sub(elapsed)) else { break };
            let (measurement, step_time) =
                self.simulate_step(step, self.stalled_step == Some(index), &mut rng);
            search.record_step(step, &measurement);
            elapsed += step_time;
        }
        (search, elapsed)
    }

    #[track_caller]
    fn assert_accurate(&self, search: &CapacitySearch) {
        let ratio = search.get_bounds().passed_rate / self.get_capacity();
        assert!((0.9..=1.1).contains(&ratio), "{self:?}: {ratio:.3} of the actual capacity");
    }
}

#[test]
fn knee_is_within_10_percent_for_any_pool_size_and_latency_target() {
    let pools = [(1, 2), (16, 2), (2, 20), (64, 20), (8, 50), (1, 200), (4, 200), (500, 200)];
    for (worker_count, service_time_ms) in pools {
        for target_factor in [5, 10, 50] {
            for seed in 0..8 {
                let target_ms = service_time_ms * target_factor;
                let pool = WorkerPool::new(worker_count, service_time_ms, target_ms);
                let (search, elapsed) = pool.run_search(10 * MINUTE, seed);
                pool.assert_accurate(&search);
                assert!(search.is_complete(), "{pool:?}");
                assert!(service_time_ms > 50 || elapsed < MINUTE, "{pool:?} took {elapsed:?}");
            }
        }
    }
}

#[test]
fn one_stall_in_any_step_does_not_lower_the_knee() {
    for stalled_step in 0..16 {
        let pool = WorkerPool { stalled_step: Some(stalled_step), ..WorkerPool::new(8, 10, 100) };
        let (search, _) = pool.run_search(10 * MINUTE, 1);
        pool.assert_accurate(&search);
    }
}

#[test]
fn one_slow_response_in_a_small_sample_is_not_queue_growth() {
    let mut search = CapacitySearch::new(f64::INFINITY);
    let idle = search.plan_next_step(MINUTE).unwrap();
    let trend =
        vec![(SAMPLE_INTERVAL * 7, SAMPLE_INTERVAL), (SAMPLE_INTERVAL * 18, SAMPLE_INTERVAL * 6)];
    search.record_step(
        idle,
        &StepMeasurement {
            scheduled_count: 8,
            missed_count: 0,
            median_latency: SAMPLE_INTERVAL,
            latency_trend: trend,
        },
    );
    assert_eq!(search.get_bounds(), CapacityBounds { passed_rate: idle.rate, failed_rate: None });
}

#[test]
fn steps_shrink_to_fit_the_time_limit() {
    for (pool, max_time) in
        [(WorkerPool::new(4, 200, 1000), MINUTE), (WorkerPool::new(8, 10, 100), MINUTE / 4)]
    {
        let (search, elapsed) = pool.run_search(max_time, 1);
        assert!(elapsed <= max_time + pool.latency_target, "{elapsed:?}");
        pool.assert_accurate(&search);
    }
}

#[test]
fn service_that_misses_the_target_when_idle_has_no_knee() {
    let (search, _) = WorkerPool::new(8, 200, 50).run_search(MINUTE, 1);
    assert!(search.is_complete());
    assert_eq!(search.get_bounds().passed_rate, 0.0);
}

#[test]
fn capacity_loss_of_20_percent_is_a_regression_and_a_rerun_is_not() {
    let measure_bounds = |worker_count, seed| {
        let (search, _) = WorkerPool::new(worker_count, 20, 200).run_search(MINUTE, seed);
        search.get_bounds()
    };
    for seed in 1..30 {
        let baseline = measure_bounds(10, seed + 100);
        let comparisons = [8, 10, 13]
            .map(|worker_count| measure_bounds(worker_count, seed).compare_with(&baseline));
        assert_eq!(
            comparisons,
            [
                BaselineComparison::Worse,
                BaselineComparison::WithinNoise,
                BaselineComparison::Better
            ]
        );
    }
    let incomplete = CapacityBounds { passed_rate: 64.0, failed_rate: None };
    assert_eq!(incomplete.compare_with(&measure_bounds(10, 0)), BaselineComparison::Inconclusive);
}
