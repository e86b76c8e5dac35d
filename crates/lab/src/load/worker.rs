//! One worker thread of the load generator.

use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};
use seawall_wire::{DeadlineTimer, Pool};
use tokio::runtime::LocalRuntime;
use tokio::sync::Semaphore;
use tokio::task::{JoinSet, spawn_local};
use tokio::time::{Instant, sleep, sleep_until, timeout_at};

use super::arrival_source::ArrivalSource;
use super::pacer::Pacer;
use super::{LoadStats, RunState};

/// After the end of a run, a request is still sent if it is at most this late. A short stall at
/// the end therefore drops no request, and a real backlog is not drained.
const MAX_SEND_DELAY: Duration = Duration::from_secs(1);
/// A longer wakeup delay is attributed to the generator's host.
pub(super) const LATE_WAKEUP_THRESHOLD: Duration = Duration::from_millis(5);
/// Prevents a closed loop from busy-looping while the target refuses connections.
const RECONNECT_BACKOFF: Duration = Duration::from_millis(10);
/// Over a shorter window, startup cost would be mistaken for CPU saturation.
const MIN_UTILIZATION_WINDOW: Duration = Duration::from_millis(250);

pub(super) struct Worker {
    pub state: Arc<RunState>,
    pub stats: Arc<Mutex<LoadStats>>,
    pub pool: Rc<Pool>,
}

impl Worker {
    /// Blocks until the run ends. Returns the thread's CPU utilization, from 0 to 1.
    pub(super) fn run(
        state: Arc<RunState>,
        stats: Arc<Mutex<LoadStats>>,
        connection_count: usize,
    ) -> io::Result<f64> {
        // Uses a dedicated thread: a `DeadlineTimer` requires one that only ever runs one runtime.
        let run_thread = move || {
            let pool = Pool::new(state.target.connect_target.clone());
            let worker = Rc::new(Self { state, stats, pool });
            LocalRuntime::new()?.block_on(worker.generate_load(connection_count))?;
            let cpu_time = Duration::try_from(clock_gettime(ClockId::ThreadCPUTime));
            let wall_time = worker.state.started_at.elapsed().max(MIN_UTILIZATION_WINDOW);
            Ok(cpu_time.unwrap_or_default().div_duration_f64(wall_time))
        };
        let thread = std::thread::Builder::new().name("load".into()).spawn(run_thread)?;
        thread.join().unwrap_or_else(|_| Err(io::Error::other("the thread panicked")))
    }

    async fn generate_load(self: &Rc<Self>, connection_count: usize) -> io::Result<()> {
        let cancellation = async {
            let mut deadline_receiver = self.state.cancel_deadline.subscribe();
            let mut deadline = self.wait_for_stop().await;
            while timeout_at(deadline, deadline_receiver.changed()).await.is_ok() {
                deadline = deadline_receiver.borrow().unwrap_or(deadline);
            }
        };
        let send_requests = async {
            let Some(arrival_source) = &self.state.arrival_source else {
                let mut tasks = JoinSet::new();
                for _ in 0..connection_count {
                    tasks.spawn_local(self.clone().run_closed_loop());
                }
                tasks.join_all().await;
                return Ok(());
            };
            let semaphore = Arc::new(Semaphore::new(connection_count));
            tokio::select! {
                result = self.run_open_loop(arrival_source, &semaphore) => result?,
                _ = self.wait_for_stop() => {}
            }
            // Waits for the requests in flight.
            let _all_permits = semaphore.acquire_many(connection_count as u32).await;
            Ok(())
        };
        tokio::select! {
            result = send_requests => result,
            () = cancellation => Ok(()),
        }
    }

    /// Waits until the run is stopped. Returns the deadline for the requests in flight.
    async fn wait_for_stop(&self) -> Instant {
        let deadline = self
            .state
            .cancel_deadline
            .subscribe()
            .wait_for(Option::is_some)
            .await
            .map(|deadline| *deadline);
        deadline.ok().flatten().unwrap_or_else(Instant::now)
    }

    async fn run_closed_loop(self: Rc<Self>) {
        let mut now = Instant::now();
        let end = self.state.started_at + self.state.duration;
        let mut timer = DeadlineTimer::new(end);
        while now < end && self.state.stopped_at.get().is_none() {
            self.stats.lock().started_count += 1;
            let attempt = self
                .send_with_retries(&self.state.request_mix.sample_request(), now, now, &mut timer)
                .await;
            now = attempt.finished_at;
            if now > end && attempt.result.is_ok() {
                self.stats.lock().late_response_count += 1;
            }
            if attempt.result.is_err_and(|failure| failure.is_unsent()) {
                sleep(RECONNECT_BACKOFF).await;
                now = Instant::now();
            }
        }
    }

    /// Takes one arrival at a time, so the backlog is the unread part of `arrival_source`.
    async fn run_open_loop(
        self: &Rc<Self>,
        arrival_source: &ArrivalSource,
        semaphore: &Arc<Semaphore>,
    ) -> io::Result<()> {
        let pacer = Pacer::new()?;
        let start = self.state.started_at;
        let end = start + self.state.duration;
        loop {
            let next_arrival =
                timeout_at(end + MAX_SEND_DELAY, arrival_source.next_arrival()).await;
            let Ok(Some(arrival)) = next_arrival else { break };
            let scheduled_at = arrival.offset.map(|offset| start + offset);
            let send_at = scheduled_at.unwrap_or_else(Instant::now);
            if send_at >= end {
                sleep_until(end).await;
                return Ok(());
            }
            let is_late_wakeup = pacer.wait_until(send_at).await? > LATE_WAKEUP_THRESHOLD;
            arrival_source.record_arrival();
            let is_queued = scheduled_at.is_some() && semaphore.available_permits() == 0;
            let send_deadline = end.max(send_at + MAX_SEND_DELAY);
            let Ok(Ok(permit)) = timeout_at(send_deadline, semaphore.clone().acquire_owned()).await
            else {
                return Ok(());
            };
            let now = Instant::now();
            if now > send_deadline {
                return Ok(());
            }
            self.stats.lock().record_start(is_queued, is_late_wakeup);
            let worker = self.clone();
            spawn_local(async move {
                let request = arrival.into_request(&worker.state.request_mix);
                let attempt = worker
                    .send_with_retries(
                        &request,
                        scheduled_at.unwrap_or(now),
                        now,
                        &mut DeadlineTimer::new(now),
                    )
                    .await;
                if attempt.result.is_ok() {
                    worker.stats.lock().last_response_offset = attempt.finished_at - start;
                }
                drop(permit);
            });
        }
        // Stages run for their full duration, even if the last one has a rate of zero.
        if let ArrivalSource::Schedule { .. } = arrival_source {
            sleep_until(end).await;
        }
        Ok(())
    }
}
