//! Delivers deferred writes: in order, one at a time per upstream, and at low priority.

use std::collections::HashSet;
use std::fs::File;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::BodyExt;
use seawall_policy::admission::Priority;
use seawall_policy::delivery::{self, AttemptOutcome, DeliveryState};
use seawall_store::spool::{RecordState, SpoolRecord};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::decode_request;
use crate::proxy::route::ProxyRoute;
use crate::proxy::upstream_stages::fetch_upstream;
use crate::proxy::{backend_selection, cache, fallback};
use crate::runtime_config::Backend;
use crate::state::shared_state::{LifecyclePhase, SharedState};
use crate::state::worker_context::{WorkerContext, WorkerContextCache};
use crate::util::blocking::{FILE_TIMEOUT, run_blocking};
use crate::util::events::{Event, EventLog};

const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// A queue scan restarts from the head at this interval, to pick up writes that were blocked.
const QUEUE_SCAN_INTERVAL: Duration = Duration::from_secs(1);

/// The status determines a write's outcome. The body is drained only so that the connection can be
/// reused.
const BODY_DRAIN_TIMEOUT: Duration = Duration::from_secs(1);

struct DeliveryWorker {
    shared: Arc<SharedState>,
    context_cache: Rc<WorkerContextCache>,
    events: Arc<EventLog>,
}

/// Runs until the process drains. During an upgrade, `lock` keeps the new process from delivering
/// until the old one has stopped.
pub(crate) async fn deliver_deferred_writes(
    lock: File,
    shared: Arc<SharedState>,
    context_cache: Rc<WorkerContextCache>,
    events: Arc<EventLog>,
) {
    let _drain_guard = shared.stores.subrequest_tracker.token();
    let worker = Rc::new(DeliveryWorker { shared, context_cache, events });
    let spool = &worker.shared.stores.spool;
    let lock = Arc::new(lock);
    let interrupted = loop {
        if worker.is_stopping() {
            return;
        }
        let lock = lock.clone();
        // On a network file system, even a non-blocking lock waits for the server.
        if run_blocking("locking courier.lock", FILE_TIMEOUT, move || Ok(lock.try_lock()?))
            .await
            .is_ok()
            && let Ok(interrupted) = spool.recover_in_flight().await
        {
            break interrupted;
        }
        sleep(POLL_INTERVAL).await;
    };
    for mut record in interrupted {
        // Crashes of the gateway must not exhaust a write's attempts.
        record.attempt_count = record.attempt_count.min(1);
        let (record, _) = worker.apply_attempt(record, AttemptOutcome::NoResponse);
        worker.commit_progress(Some(record), None).await;
    }

    let mut scans = JoinSet::new();
    let mut active_queues = HashSet::new();
    while !worker.is_stopping() {
        for queue in spool.list_queue_names() {
            if active_queues.insert(queue.clone()) {
                scans.spawn_local(worker.clone().scan_queue(queue));
            }
        }
        tokio::select! {
            Some(Ok(queue)) = scans.join_next() => {
                active_queues.remove(&queue);
            }
            () = sleep(POLL_INTERVAL) => {}
        }
    }
    scans.join_all().await;
}

fn find_route(worker_context: &Rc<WorkerContext>, record: &SpoolRecord) -> Option<ProxyRoute> {
    let route_index = *worker_context.runtime_config.route_index_by_name.get(&*record.route)?;
    ProxyRoute::new(worker_context, route_index)
}

impl DeliveryWorker {
    fn is_stopping(&self) -> bool {
        self.shared.has_reached_phase(LifecyclePhase::Draining)
    }

    /// Delivers the writes of `queue` until its end, a backoff or `QUEUE_SCAN_INTERVAL`. Returns
    /// `queue`.
    async fn scan_queue(self: Rc<Self>, queue: String) -> String {
        let spool = &self.shared.stores.spool;
        let scan_deadline = Instant::now() + QUEUE_SCAN_INTERVAL;
        let mut last_number = 0;
        let mut blocked_ordering_keys = HashSet::new();
        let mut finished_record = None;
        let backoff = loop {
            let Some(record) =
                spool.find_next_pending(&queue, last_number).filter(|_| !self.is_stopping())
            else {
                break if blocked_ordering_keys.is_empty() {
                    Duration::ZERO
                } else {
                    QUEUE_SCAN_INTERVAL
                };
            };
            last_number = record.sequence_number;
            // A disabled route blocks only its own writes and the later writes of the same callers.
            let worker_context = self.context_cache.get_context();
            let is_disabled = |route| {
                fallback::check_switches(
                    &route,
                    &worker_context.overrides,
                    &worker_context.pressure,
                    record.caller_hash,
                )
                .is_err()
            };
            if blocked_ordering_keys.contains(&record.ordering_key)
                || find_route(&worker_context, &record).is_some_and(is_disabled)
            {
                blocked_ordering_keys.insert(record.ordering_key);
                tokio::task::consume_budget().await;
                continue;
            }
            let Some(request) =
                self.commit_progress(finished_record.take(), Some(record.sequence_number)).await
            else {
                continue;
            };
            let (record, backoff) = match self.deliver_write(&record, &request).await {
                Some(attempt) => self.apply_attempt(record, attempt),
                None => {
                    let reason = format!("route {} no longer exists", record.route);
                    (self.dead_letter(record, RecordState::Failed, &reason), Duration::ZERO)
                }
            };
            finished_record = Some(record);
            if !backoff.is_zero() || Instant::now() >= scan_deadline {
                break backoff;
            }
        };
        self.commit_progress(finished_record, None).await;
        if !self.is_stopping() {
            sleep(backoff).await;
        }
        queue
    }

    /// Commits `finished_record` and loads the request `next_number`. No further write can be sent
    /// safely before the commit, so it is retried until it succeeds.
    async fn commit_progress(
        &self,
        finished_record: Option<SpoolRecord>,
        next_number: Option<u64>,
    ) -> Option<Vec<u8>> {
        let stores = &self.shared.stores;
        loop {
            match stores.spool.advance_delivery(finished_record.clone(), next_number).await {
                Ok(request) => return request,
                Err(error) => stores
                    .warning_throttle
                    .warn(format_args!("delivery of deferred writes is blocked: {error}")),
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    async fn deliver_write(&self, record: &SpoolRecord, request: &[u8]) -> Option<AttemptOutcome> {
        let worker_context = self.context_cache.get_context();
        let route = find_route(&worker_context, record)?;
        let mut context = decode_request(worker_context, request)?;
        context.route_index = Some(route.get_index());
        context.caller_hash = record.caller_hash;
        context.info.at_most_once = true;
        context.info.priority = Some(Priority::Low);
        let (backend, mut canary_sample) =
            backend_selection::select_backend(&context, &route.get_action().backends).ok()?;
        if let Some(canary_sample) = &mut canary_sample {
            canary_sample.ignore();
        }
        // The breaker is bypassed: sequential delivery is less load than its recovery probes.
        let result = fetch_upstream(
            &mut context,
            &route,
            &Backend { upstream: backend.upstream.clone(), breaker: None },
        )
        .await;
        cache::invalidate_after_write(&context, result.as_ref().ok()).await;
        Some(match result {
            Ok(mut response) => {
                let _ = timeout(BODY_DRAIN_TIMEOUT, async {
                    while let Some(Ok(_)) = response.frame().await {}
                })
                .await;
                AttemptOutcome::Response(response.status().as_u16())
            }
            Err(_) if context.state.may_have_side_effect() => AttemptOutcome::NoResponse,
            Err(_) => AttemptOutcome::NotSent,
        })
    }

    /// Returns `record` updated with the outcome of `attempt`, and the backoff for its queue.
    fn apply_attempt(
        &self,
        mut record: SpoolRecord,
        attempt: AttemptOutcome,
    ) -> (SpoolRecord, Duration) {
        record.attempt_count += u32::from(attempt != AttemptOutcome::NotSent);
        if let AttemptOutcome::Response(status) = attempt {
            record.last_status = Some(status);
        }
        let options = find_route(&self.context_cache.get_context(), &record).map(|route| {
            let proxy_action = route.get_action();
            delivery::DeliveryOptions {
                upstream_deduplicates: proxy_action.honours_idempotency_key,
                redirect_means_success: proxy_action.redirect_means_success,
            }
        });
        let (delivery_state, backoff) =
            delivery::classify_attempt(attempt, options.unwrap_or_default(), record.attempt_count);
        record.state = if delivery_state == DeliveryState::Delivered {
            RecordState::Delivered
        } else {
            RecordState::Waiting
        };
        let record = match delivery_state {
            DeliveryState::Pending | DeliveryState::Delivered => record,
            DeliveryState::Rejected => {
                self.dead_letter(record, RecordState::Rejected, "the upstream rejected it")
            }
            DeliveryState::Failed => {
                self.dead_letter(record, RecordState::Failed, "the upstream failed to process it")
            }
            DeliveryState::InDoubt => {
                self.dead_letter(record, RecordState::InDoubt, "its outcome is unknown")
            }
        };
        (record, backoff)
    }

    fn dead_letter(
        &self,
        mut record: SpoolRecord,
        state: RecordState,
        reason: &str,
    ) -> SpoolRecord {
        let text =
            format!("write {} ({}) is set aside: {reason}", record.sequence_number, record.summary);
        self.events.publish([Event::warning("deferred", &record.queue, "set_aside", text)]);
        record.state = state;
        record
    }
}
