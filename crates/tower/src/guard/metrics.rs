//! A guard's metrics and events.

use std::sync::Arc;

use metrics::{Counter, Gauge, counter, gauge};
use seawall_policy::Time;
use seawall_policy::admission::{SheddingEvent, Standing};
use seawall_store::admission::{AcquireError, AdmissionController};

use crate::interval::IntervalTrigger;
use crate::{Refusal, Refused};

const REFUSALS: [Refusal; 5] = [
    Refusal::RateLimited,
    Refusal::BreakerOpen,
    Refusal::RouteFull,
    Refusal::Overloaded,
    Refusal::Timeout,
];

struct ControllerGauges {
    limit: Gauge,
    in_flight: Gauge,
    queued: Gauge,
}

pub(super) struct GuardMetrics {
    pub(super) name: Arc<str>,
    pub(super) served: Counter,
    pub(super) failed: Counter,
    pub(super) retried: Counter,
    refused: [Counter; REFUSALS.len()],
    /// Indexed by the caller's standing.
    shed: [Counter; Standing::ALL.len()],
    /// The gauges of each admission controller, registered when it is first published.
    gauges: [std::sync::OnceLock<ControllerGauges>; 2],
    publish_trigger: IntervalTrigger,
}

impl GuardMetrics {
    pub(super) fn new(name: String) -> Self {
        let name = Arc::<str>::from(name);
        let register_call_counter = |outcome: &'static str| counter!("seawall_calls_total", "guard" => name.clone(), "outcome" => outcome);
        Self {
            served: register_call_counter("served"),
            failed: register_call_counter("failed"),
            refused: REFUSALS.map(|reason| register_call_counter(reason.label())),
            shed: Standing::ALL.map(|standing| {
                counter!("seawall_calls_shed_total", "guard" => name.clone(), "standing" => standing.label())
            }),
            retried: counter!("seawall_call_retries_total", "guard" => name.clone()),
            gauges: Default::default(),
            publish_trigger: IntervalTrigger::default(),
            name,
        }
    }

    pub(super) fn record_refusal(&self, refused: Refused) -> Refused {
        if let Some(index) = REFUSALS.iter().position(|&reason| reason == refused.reason()) {
            self.refused[index].increment(1);
        }
        refused
    }

    /// Counts a call that got no permit, and converts `error` to a refusal with `reason`.
    pub(super) fn record_acquire_error(&self, reason: Refusal, error: AcquireError) -> Refused {
        let rejection = error.get_rejection();
        if let Some(rejection) = rejection {
            self.shed[rejection.standing as usize].increment(1);
        }
        self.record_refusal(Refused::new(reason, rejection.map(|rejection| rejection.retry_after)))
    }

    #[inline]
    pub(super) fn publish_if_due(&self, now: Time, controllers: &[Option<AdmissionController>; 2]) {
        if self.publish_trigger.try_fire(now) {
            self.publish_status(now, controllers);
        }
    }

    fn publish_status(&self, now: Time, controllers: &[Option<AdmissionController>; 2]) {
        let guard = &*self.name;
        for (index, stage) in ["bulkhead", "admission"].into_iter().enumerate() {
            let Some(controller) = &controllers[index] else { continue };
            let register = |metric: &'static str| gauge!(metric, "guard" => self.name.clone(), "stage" => stage);
            let gauges = self.gauges[index].get_or_init(|| ControllerGauges {
                limit: register("seawall_gate_limit"),
                in_flight: register("seawall_gate_in_flight"),
                queued: register("seawall_gate_queued"),
            });
            let status = controller.get_status();
            gauges.limit.set(status.limit.map_or(f64::NAN, f64::from));
            gauges.in_flight.set(status.in_flight);
            gauges.queued.set(status.queued);
            match controller.tick(now) {
                Some(SheddingEvent::Started { reason, .. }) => {
                    tracing::warn!(guard, stage, "shedding: {reason}")
                }
                Some(SheddingEvent::Ended { rejected_count, duration }) => {
                    tracing::info!(guard, stage, refused = rejected_count, lasted = ?duration, "no longer shedding");
                }
                None => {}
            }
        }
    }
}
