//! Detects an outage of a whole route: several classes fail, and none succeeds.

use super::Options;
use super::detector::OutageDetector;
use crate::Time;
use crate::request_class::RequestClass;

/// The results of all classes together.
#[derive(Debug, Default)]
pub(super) struct RouteHealth {
    detector: OutageDetector,
    /// The class of the first failure since the last success.
    first_failed_class: Option<RequestClass>,
    has_several_failed_classes: bool,
    pub(super) is_outage: bool,
}

impl RouteHealth {
    /// Returns whether the successes end an outage.
    pub(super) fn record_successes(&mut self, now: Time, options: &Options, count: u64) -> bool {
        let was_outage = self.is_outage;
        if was_outage {
            *self = Self::default();
        }
        self.first_failed_class = None;
        self.has_several_failed_classes = false;
        self.detector.record_successes(now, options, count);
        was_outage
    }

    /// Failed recovery probes are not counted, because classes that stay broken would otherwise
    /// start an outage between any two successes of a class with little traffic.
    pub(super) fn record_failure(
        &mut self,
        now: Time,
        options: &Options,
        class: RequestClass,
        is_closed: bool,
    ) {
        if !is_closed {
            return;
        }
        self.has_several_failed_classes |= *self.first_failed_class.get_or_insert(class) != class;
        self.detector.record_failure(now, options);
        self.is_outage = self.is_outage
            || self.has_several_failed_classes
                && self.detector.detect_outage(now, options).is_some();
    }
}
