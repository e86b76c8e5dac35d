//! A request classifier that threads share.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use seawall_policy::Time;
use seawall_policy::request_class::{
    RequestClass, RequestTarget, TemplateLearner, TemplateSnapshot, TemplateTable,
};

/// The learner observes one request in this interval on average, whatever the request rate.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(1);
/// The number of consecutive requests that it observes after an idle period.
const SAMPLE_BURST: u32 = 1000;

/// Assigns the requests of one route their classes.
///
/// A request reads an immutable table, and writes no shared memory. Only the sampled requests,
/// which a GCRA limits to 1,000 per second, lock the learner.
#[derive(Debug)]
pub struct RequestClassifier {
    table: ArcSwap<TemplateTable>,
    /// The earliest time of the next sample, in nanoseconds. It is written only under the lock.
    next_sample_at: AtomicU64,
    learner: Mutex<TemplateLearner>,
}

impl RequestClassifier {
    /// Creates a classifier with no templates for the route `route_name`.
    pub fn new(route_name: &str) -> Self {
        let learner = TemplateLearner::new(route_name);
        Self {
            table: ArcSwap::from_pointee(learner.build_table()),
            next_sample_at: AtomicU64::new(0),
            learner: Mutex::new(learner),
        }
    }

    /// Returns the class of `target`, after learning from it if a sample is due.
    #[inline]
    pub fn classify(&self, now: Time, target: RequestTarget<'_>, caller_hash: u64) -> RequestClass {
        if now.as_nanos() >= self.next_sample_at.load(Relaxed) {
            self.observe_sample(now, target, caller_hash);
        }
        self.table.load().classify(target)
    }

    /// Returns the display text of `class`, as in `GET /users/*`. It contains no secret segment.
    pub fn format_class(&self, class: RequestClass) -> String {
        self.lookup_class_text(class).unwrap_or_else(|| format!("class {:016x}", class.as_hash()))
    }

    /// Like [`Self::format_class`], but returns `None` unless `class` is a current class of this route.
    pub fn lookup_class_text(&self, class: RequestClass) -> Option<String> {
        self.learner.lock().format_class(class)
    }

    /// Copies the learned templates.
    pub fn capture_snapshot(&self) -> TemplateSnapshot {
        self.learner.lock().capture_snapshot()
    }

    /// Replaces the learned templates with `snapshot`.
    pub fn restore_snapshot(&self, now: Time, snapshot: TemplateSnapshot) {
        let mut learner = self.learner.lock();
        learner.restore_snapshot(now, snapshot);
        self.table.store(learner.build_table().into());
    }

    #[cold]
    fn observe_sample(&self, now: Time, target: RequestTarget<'_>, caller_hash: u64) {
        let mut learner = self.learner.lock();
        let interval = SAMPLE_INTERVAL.as_nanos() as u64;
        let burst_start = now.as_nanos().saturating_sub(interval * u64::from(SAMPLE_BURST));
        let sample_at = self.next_sample_at.load(Relaxed).max(burst_start);
        self.next_sample_at.store(sample_at.saturating_add(interval), Relaxed);
        if learner.observe(now, target, caller_hash) {
            self.table.store(learner.build_table().into());
        }
    }
}
