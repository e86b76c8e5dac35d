//! Thread-safe wrapper of the policy crate's admission controller, with RAII permits.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use seawall_policy::admission::{
    Backpressure, Controller, Decision, Options, Permit, Rejection, Request, SheddingEvent,
    Snapshot, Standing, Status, Ticket,
};
use seawall_policy::diagnosis::ClassSample;
use seawall_policy::utilization::AdmissionCounts;
use seawall_policy::{Outcome, Time};
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::clock;

type AdmissionResult = Result<Permit, Rejection>;

/// The reason why a request got no permit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AcquireError {
    /// The controller shed the request.
    Shed(Rejection),
    /// The request's own deadline expired while it was queued.
    DeadlineExpired,
}

impl AcquireError {
    /// Returns the controller's rejection, if it shed the request.
    pub fn get_rejection(self) -> Option<Rejection> {
        match self {
            Self::Shed(rejection) => Some(rejection),
            Self::DeadlineExpired => None,
        }
    }
}

/// Concurrency limiter with a wait queue, shared by all threads.
///
/// Invariant: results are sent while the lock is held. So once a waiter has been dequeued under
/// that lock, its result is either in its channel or will never be sent.
pub struct AdmissionController {
    inner: Mutex<Controller<oneshot::Sender<AdmissionResult>>>,
    /// Number of requests that were admitted only because the controller is in observe mode.
    pub would_shed_count: AtomicU64,
    /// Number of shed requests, indexed by the caller's standing.
    shed_counts: [AtomicU64; Standing::ALL.len()],
}

impl Default for AdmissionController {
    fn default() -> Self {
        Self {
            inner: Mutex::new(Controller::new(Options::default())),
            would_shed_count: AtomicU64::new(0),
            shed_counts: Default::default(),
        }
    }
}

impl AdmissionController {
    /// Runs `update` under the lock, then notifies every waiter that is now admitted or shed.
    fn update_and_notify<T>(
        &self,
        now: Time,
        update: impl FnOnce(&mut Controller<oneshot::Sender<AdmissionResult>>) -> T,
    ) -> T {
        let mut inner = self.inner.lock();
        let output = update(&mut inner);
        while let Some((sender, result)) = inner.poll_waiter(now) {
            if let Err(rejection) = &result {
                self.count_rejection(rejection);
            }
            if let Err(Ok(permit)) = sender.send(result) {
                inner.release(now, permit, Outcome::Ignored);
            }
        }
        output
    }

    fn count_rejection(&self, rejection: &Rejection) {
        self.shed_counts[rejection.standing as usize].fetch_add(1, Relaxed);
    }

    /// Returns the number of requests that were shed while their caller had `standing`.
    pub fn get_shed_count(&self, standing: Standing) -> u64 {
        self.shed_counts[standing as usize].load(Relaxed)
    }

    /// Applies `options` and re-evaluates the queued requests.
    pub fn configure(&self, options: Options) {
        self.update_and_notify(clock::now(), |inner| inner.reconfigure(options));
    }

    /// Returns a snapshot of the controller's state.
    pub fn get_status(&self) -> Status {
        self.inner.lock().get_status(clock::now())
    }

    /// Returns the number of requests that wait for a permit.
    pub fn get_waiter_count(&self) -> usize {
        self.inner.lock().get_waiter_count()
    }

    /// Exports what was learned.
    pub fn capture_snapshot(&self) -> Snapshot {
        self.inner.lock().capture_snapshot()
    }

    /// Imports what another process has learned about the same upstream.
    pub fn restore_snapshot(&self, snapshot: &Snapshot) {
        self.inner.lock().restore_snapshot(clock::now(), snapshot);
    }

    /// Returns the permits of a fixed limit that a successor process must leave free.
    pub fn count_claimed_permits(&self) -> u32 {
        self.inner.lock().count_claimed_permits()
    }

    /// Counts another process's permits against a fixed limit, and re-evaluates the queued requests.
    pub fn set_external_permit_count(&self, count: u32) {
        self.update_and_notify(clock::now(), |inner| inner.set_external_permit_count(count));
    }

    /// Returns the cumulative counts from which utilization is estimated.
    pub fn get_totals(&self) -> AdmissionCounts {
        self.inner.lock().get_totals()
    }

    /// Returns the classes that have requests, with their activity since the previous call.
    pub fn take_class_samples(&self) -> Vec<ClassSample> {
        self.inner.lock().take_class_samples()
    }

    /// Reviews idle classes, and reports that load shedding has started or ended, once for each transition.
    pub fn tick(&self, now: Time) -> Option<SheddingEvent> {
        self.update_and_notify(now, |inner| inner.tick(now))
    }

    /// Acquires a permit if one is available and the queue is empty.
    pub fn try_acquire(&self, now: Time, request: Request) -> Option<AdmissionPermit<'_>> {
        self.inner.lock().try_acquire(now, request).map(|permit| self.attach_permit(permit))
    }

    /// Wraps a `permit` that was [detached](AdmissionPermit::detach) from this controller.
    pub fn attach_permit(&self, permit: Permit) -> AdmissionPermit<'_> {
        AdmissionPermit { controller: self, permit: Some(permit) }
    }

    /// Runs `update` on a [detached](AdmissionPermit::detach) permit, unless it was released.
    #[inline]
    pub fn update_permit(
        &self,
        detached: &mut Option<Permit>,
        update: impl FnOnce(&mut AdmissionPermit<'_>),
    ) {
        let mut permit = AdmissionPermit { controller: self, permit: detached.take() };
        update(&mut permit);
        *detached = permit.detach();
    }

    /// Acquires a permit, queueing until `deadline` at most.
    ///
    /// `sleep_until` creates the timer. `now` is updated if the request had to wait.
    pub async fn acquire<Timer: Future<Output = ()>>(
        &self,
        now: &mut Time,
        request: Request,
        deadline: Time,
        sleep_until: impl Fn(Instant) -> Timer,
    ) -> Result<AdmissionPermit<'_>, AcquireError> {
        let mut receiver = None;
        let create_sender = || {
            let (sender, result_receiver) = oneshot::channel();
            receiver = Some(result_receiver);
            sender
        };
        let permit = match self
            .update_and_notify(*now, |inner| inner.acquire(*now, request, create_sender))
        {
            Decision::Admitted(permit) => permit,
            Decision::Shed(rejection) => {
                self.count_rejection(&rejection);
                return Err(AcquireError::Shed(rejection));
            }
            Decision::Queued(ticket) => {
                let receiver = receiver.expect("a queued request has created its channel");
                let waiter = Waiter { controller: self, ticket: Some(ticket), receiver };
                Box::pin(waiter.wait_for_permit(now, deadline, sleep_until)).await?
            }
        };
        if permit.would_shed() {
            self.would_shed_count.fetch_add(1, Relaxed);
        }
        Ok(self.attach_permit(permit))
    }
}

/// A queued request. `Drop` dequeues it and releases a permit that it has not received.
struct Waiter<'a> {
    controller: &'a AdmissionController,
    /// `None` once the result has been received.
    ticket: Option<Ticket>,
    receiver: oneshot::Receiver<AdmissionResult>,
}

impl Waiter<'_> {
    async fn wait_for_permit<Timer: Future<Output = ()>>(
        mut self,
        now: &mut Time,
        deadline: Time,
        sleep_until: impl Fn(Instant) -> Timer,
    ) -> Result<Permit, AcquireError> {
        while *now < deadline
            && let Some(ticket) = &self.ticket
        {
            let poll_time =
                self.controller.update_and_notify(*now, |inner| inner.get_poll_time(*now, ticket));
            let received = tokio::select! {
                biased;
                result = &mut self.receiver => Some(result.expect("a waiter is dequeued with a result")),
                () = sleep_until(clock::to_instant(poll_time.min(deadline))) => None,
            };
            *now = clock::now();
            if let Some(result) = received {
                self.ticket = None;
                return result.map_err(AcquireError::Shed);
            }
        }
        Err(AcquireError::DeadlineExpired)
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        let Some(ticket) = self.ticket.take() else { return };
        let now = clock::now();
        self.controller.update_and_notify(now, |inner| {
            inner.cancel(now, ticket);
            if let Ok(Ok(permit)) = self.receiver.try_recv() {
                inner.release(now, permit, Outcome::Ignored);
            }
        });
    }
}

/// Permit for one in-flight request.
///
/// Dropping it before [`finish`](Self::finish) reports `Abandoned`: the client disconnected.
pub struct AdmissionPermit<'a> {
    controller: &'a AdmissionController,
    permit: Option<Permit>,
}

impl AdmissionPermit<'_> {
    /// Extracts the raw permit, for an owner that cannot borrow the controller. The owner's `Drop`
    /// must pass it to [`AdmissionController::attach_permit`].
    pub fn detach(mut self) -> Option<Permit> {
        self.permit.take()
    }

    /// Releases the permit and records `outcome`. Does nothing if it is already released.
    pub fn finish(&mut self, now: Time, outcome: Outcome) {
        if let Some(permit) = self.permit.take() {
            self.controller.update_and_notify(now, |inner| inner.release(now, permit, outcome));
        }
    }

    /// Records the arrival of response data. It takes the lock at most once for each response.
    pub fn record_chunk(&mut self, now: Time) {
        if let Some(permit) = &mut self.permit
            && permit.record_chunk(now)
        {
            self.controller.update_and_notify(now, |inner| inner.sample_stream(now, permit));
        }
    }

    /// See [`Permit::mark_pending_body`].
    pub fn mark_pending_body(&mut self) {
        self.permit.iter_mut().for_each(Permit::mark_pending_body);
    }

    /// Records the upstream's `backpressure`, if any. Call it before [`finish`](Self::finish).
    pub fn mark_backpressure(&mut self, backpressure: Option<Backpressure>) {
        if let Some(permit) = &mut self.permit
            && let Some(backpressure) = backpressure
        {
            permit.mark_backpressure(backpressure);
        }
    }

    /// See [`Controller::pause`].
    pub fn pause(&mut self, now: Time) {
        if let Some(permit) = &mut self.permit {
            self.controller.update_and_notify(now, |inner| inner.pause(now, permit));
        }
    }

    /// See [`Controller::resume`].
    pub fn resume(&mut self, now: Time) {
        if let Some(permit) = &mut self.permit {
            self.controller.update_and_notify(now, |inner| inner.resume(now, permit));
        }
    }
}

impl Drop for AdmissionPermit<'_> {
    fn drop(&mut self) {
        if self.permit.is_some() {
            self.finish(clock::now(), Outcome::Abandoned);
        }
    }
}
