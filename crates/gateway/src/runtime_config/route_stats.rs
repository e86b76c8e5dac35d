//! Request statistics of a route: outcomes, latencies and cache statuses.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use http::StatusCode;
use seawall_policy::slo::LatencyViolation;
pub(crate) use seawall_policy::slo::{RequestOutcome, SliCounts};

use crate::cache::status::CacheStatus;

/// The upper bounds of the latency buckets, in microseconds.
pub(crate) const LATENCY_BOUNDS_MICROS: [u64; 15] = [
    1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000, 1_000_000, 2_500_000,
    5_000_000, 10_000_000, 30_000_000, 60_000_000,
];

/// Counters with one shard for each worker, allocated at that worker's first request.
///
/// Invariant: only its worker writes a shard, so an increment needs no atomic read-modify-write.
pub(crate) struct RouteStats {
    shards: Box<[OnceLock<Box<Shard>>]>,
    /// The latency threshold of the route's SLO, or `u64::MAX` if it has none.
    latency_threshold_micros: AtomicU64,
}

#[repr(align(64))]
struct Shard {
    outcome_counts: [AtomicU64; RequestOutcome::COUNT],
    histograms: [AtomicHistogram; LatencyKind::COUNT],
    /// By the first digit of the status code, and then by the other two.
    status_counts: [OnceLock<Box<[AtomicU64; 100]>>; 10],
    /// Successful responses that exceeded the latency threshold.
    slow_count: AtomicU64,
    /// Cancelled requests that count as client timeouts.
    client_timeout_count: AtomicU64,
    cache_status_counts: [AtomicU64; CacheStatus::COUNT],
}

/// The part of a request's latency that a histogram measures.
#[derive(Clone, Copy)]
pub(crate) enum LatencyKind {
    /// From the request head to the response head.
    Total,
    Queue,
    Upstream,
}

impl LatencyKind {
    const COUNT: usize = 3;
}

#[derive(Default)]
struct AtomicHistogram {
    buckets: [AtomicU64; LATENCY_BOUNDS_MICROS.len() + 1],
    total_micros: AtomicU64,
}

impl AtomicHistogram {
    #[inline]
    fn record_micros(&self, micros: u64) {
        let bucket = LATENCY_BOUNDS_MICROS.iter().take_while(|&&bound| bound < micros).count();
        add_to_counter(&self.buckets[bucket], 1);
        add_to_counter(&self.total_micros, micros);
    }
}

/// Where a request spent its time, in microseconds.
#[derive(Clone, Copy, Default)]
pub(crate) struct UpstreamTiming {
    /// The wait for admission. `None` if the request did not reach admission control.
    pub queue_micros: Option<u64>,
    /// From admission to the upstream's response head. `None` if the request was not admitted.
    pub upstream_micros: Option<u64>,
}

/// What is counted for one request, besides its outcome.
#[derive(Clone, Copy, Default)]
pub(crate) struct RequestRecord {
    /// `None` if no response was sent.
    pub status: Option<StatusCode>,
    pub cache_status: Option<CacheStatus>,
    /// The time to the response head.
    pub latency: Duration,
    pub timing: UpstreamTiming,
}

fn add_to_counter(counter: &AtomicU64, amount: u64) {
    counter.store(counter.load(Relaxed).wrapping_add(amount), Relaxed);
}

/// A snapshot of a route's request latencies.
pub(crate) struct LatencyHistogram {
    /// The request count of each bucket. The last bucket has no upper bound.
    pub buckets: [u64; LATENCY_BOUNDS_MICROS.len() + 1],
    pub latency_sum: Duration,
}

impl RouteStats {
    pub(crate) fn new(worker_count: usize) -> Arc<Self> {
        let shards = (0..worker_count).map(|_| OnceLock::new()).collect();
        Arc::new(Self { shards, latency_threshold_micros: u64::MAX.into() })
    }

    pub(super) fn set_latency_threshold(&self, threshold: Option<Duration>) {
        let threshold_micros = threshold.map_or(u64::MAX, |threshold| threshold.as_micros() as u64);
        self.latency_threshold_micros.store(threshold_micros, Relaxed);
    }

    /// Only served requests and upstream errors enter the latency histogram: fast rejections would
    /// bias it downward during an overload.
    pub(crate) fn record_request(
        &self,
        worker_index: usize,
        outcome: RequestOutcome,
        record: &RequestRecord,
    ) {
        let RequestRecord { status, cache_status, latency, timing } = *record;
        let shard = self.shards[worker_index].get_or_init(|| {
            Box::new(Shard {
                outcome_counts: [const { AtomicU64::new(0) }; _],
                histograms: Default::default(),
                status_counts: Default::default(),
                slow_count: 0.into(),
                client_timeout_count: 0.into(),
                cache_status_counts: Default::default(),
            })
        });
        add_to_counter(&shard.outcome_counts[outcome.to_index()], 1);
        if let Some(cache_status) = cache_status {
            add_to_counter(&shard.cache_status_counts[cache_status as usize], 1);
        }
        let latency_micros = latency.as_micros() as u64;
        let threshold_micros = self.latency_threshold_micros.load(Relaxed);
        match outcome.classify_latency(latency_micros, threshold_micros) {
            Some(LatencyViolation::SlowResponse) => add_to_counter(&shard.slow_count, 1),
            Some(LatencyViolation::ClientTimeout) => add_to_counter(&shard.client_timeout_count, 1),
            None => {}
        }
        if matches!(outcome, RequestOutcome::Served | RequestOutcome::UpstreamError) {
            shard.histograms[LatencyKind::Total as usize].record_micros(latency_micros);
        }
        if let Some(micros) = timing.queue_micros {
            shard.histograms[LatencyKind::Queue as usize].record_micros(micros);
        }
        if let Some(micros) = timing.upstream_micros {
            shard.histograms[LatencyKind::Upstream as usize].record_micros(micros);
        }
        if let Some(code) = status.map(|status| usize::from(status.as_u16())) {
            let counts = shard.status_counts[code / 100]
                .get_or_init(|| Box::new([const { AtomicU64::new(0) }; _]));
            add_to_counter(&counts[code % 100], 1);
        }
    }

    pub(crate) fn has_requests(&self) -> bool {
        self.shards.iter().any(|shard| shard.get().is_some())
    }

    fn sum_shards(&self, counter: impl Fn(&Shard) -> &AtomicU64) -> u64 {
        self.shards.iter().filter_map(OnceLock::get).map(|shard| counter(shard).load(Relaxed)).sum()
    }

    pub(crate) fn iter_outcome_counts(&self) -> impl Iterator<Item = (RequestOutcome, u64)> {
        RequestOutcome::iter_all().map(|outcome| {
            (outcome, self.sum_shards(|shard| &shard.outcome_counts[outcome.to_index()]))
        })
    }

    /// Returns the number of responses with each status code that has occurred.
    pub(crate) fn count_statuses(&self) -> BTreeMap<usize, u64> {
        let mut totals = BTreeMap::new();
        for shard in self.shards.iter().filter_map(OnceLock::get) {
            for (first_digit, counts) in shard.status_counts.iter().enumerate() {
                let counts = counts.get().into_iter().flat_map(|counts| counts.iter());
                for (code, count) in (100 * first_digit..).zip(counts) {
                    if let count @ 1.. = count.load(Relaxed) {
                        *totals.entry(code).or_default() += count;
                    }
                }
            }
        }
        totals
    }

    pub(crate) fn get_client_timeout_count(&self) -> u64 {
        self.sum_shards(|shard| &shard.client_timeout_count)
    }

    /// Counts the requests that an SLO covers, and the bad ones among them.
    pub(crate) fn get_sli_counts(&self) -> SliCounts {
        let slow_count = self.sum_shards(|shard| &shard.slow_count);
        let client_timeout_count = self.get_client_timeout_count();
        let mut counts = SliCounts::default();
        counts.add_violations(LatencyViolation::SlowResponse, slow_count);
        counts.add_violations(LatencyViolation::ClientTimeout, client_timeout_count);
        for (outcome, count) in self.iter_outcome_counts() {
            counts.add_outcomes(outcome, count);
        }
        counts
    }

    pub(crate) fn iter_cache_status_counts(&self) -> impl Iterator<Item = (&'static str, u64)> {
        CacheStatus::iter_labels().enumerate().map(|(index, label)| {
            (label, self.sum_shards(|shard| &shard.cache_status_counts[index]))
        })
    }

    pub(crate) fn get_histogram(&self, kind: LatencyKind) -> LatencyHistogram {
        let index = kind as usize;
        let buckets = std::array::from_fn(|bucket| {
            self.sum_shards(|shard| &shard.histograms[index].buckets[bucket])
        });
        let total_micros = self.sum_shards(|shard| &shard.histograms[index].total_micros);
        LatencyHistogram { buckets, latency_sum: Duration::from_micros(total_micros) }
    }
}
