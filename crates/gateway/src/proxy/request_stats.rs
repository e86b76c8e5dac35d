//! One request's entry in the statistics of its route, and in the usage of its caller and class.

use std::rc::Rc;
use std::time::Duration;

use http::StatusCode;
use seawall_policy::usage::{Usage, UsageSample};
use tokio::time::Instant;

use super::RequestContext;
use crate::runtime_config::{RequestOutcome, RequestRecord};
use crate::state::worker_context::WorkerContext;
use crate::util::clock;
use crate::util::request_key::mask_to_subscriber;

/// Everything that is counted for a request except its outcome, which a streaming body decides.
pub(super) struct RequestStats {
    worker_context: Rc<WorkerContext>,
    worker_index: usize,
    route_index: Option<usize>,
    pub(super) record: RequestRecord,
    usage_sample: UsageSample,
}

impl RequestStats {
    pub(super) fn new(
        context: &RequestContext,
        worker_index: usize,
        status: Option<StatusCode>,
    ) -> Self {
        let now = Instant::now();
        let timing = context.state.get_timing(clock::from_instant(now));
        Self {
            worker_context: context.worker_context.clone(),
            worker_index,
            route_index: context.route_index,
            record: RequestRecord {
                status,
                cache_status: context.state.cache_status.get(),
                latency: now - context.started_at,
                timing,
            },
            usage_sample: build_usage_sample(context, timing.upstream_micros.unwrap_or(0)),
        }
    }

    /// Adds the time that the upstream spent on the response body.
    pub(super) fn add_service_time(&mut self, duration: Duration) {
        self.usage_sample.usage.service_micros += duration.as_micros() as u64;
    }

    pub(super) fn record(mut self, outcome: RequestOutcome) {
        if matches!(outcome, RequestOutcome::Refused(refusal) if refusal.is_rejection()) {
            self.usage_sample.usage.rejection_count = 1;
        }
        self.worker_context.usage_recorder.borrow_mut().record_sample(&self.usage_sample);
        let runtime_config = &self.worker_context.runtime_config;
        let route_stats = self
            .route_index
            .map_or(&runtime_config.unrouted_stats, |route| &runtime_config.routes[route].stats);
        route_stats.record_request(self.worker_index, outcome, &self.record);
    }
}

fn build_usage_sample(context: &RequestContext, service_micros: u64) -> UsageSample {
    let RequestContext { info, state, peer, .. } = context;
    UsageSample {
        address: mask_to_subscriber(info.client_address),
        key_hash: context.get_caller_key_hash(),
        class: state.class,
        untrusted_proxy: info.is_from_untrusted_proxy.then_some(peer.address),
        usage: Usage {
            request_count: 1,
            service_micros,
            // A shed request counts even if a fallback responds to it.
            rejection_count: state.shed_standing.is_some().into(),
        },
    }
}
