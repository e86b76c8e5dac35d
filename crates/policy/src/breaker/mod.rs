//! A circuit breaker with one circuit for each request class.
//!
//! ```text
//!            errors, timeouts        backoff elapsed              the last step passes
//! Closed ─────────────────────→ Open ───────────────→ HalfOpen ───────────────────────→ Closed
//!    │                            ↑ a step fails: backoff × 2 │
//!    │                            └───────────────────────────┘
//!    └─ connections refused ─→ Unreachable ─ the first success ─→ Closed
//! ```
//!
//! A circuit rejects only requests of its own class, and only after failures of that class. While
//! several classes fail and none succeeds, the route has an outage: each class then opens after
//! three failures, and one class's success starts the recovery of all.

mod call;
mod callers;
mod circuit;
mod detector;
mod event;
mod options;
mod route_health;
mod step;
mod window;

use std::time::Duration;

use fastrand::Rng;
use rustc_hash::FxHashMap;

pub use self::call::{BreakerPermit, CallResult, FailureCause, Request};
use self::circuit::Circuit;
pub use self::event::{Event, State, Transition};
pub use self::options::Options;
use self::route_health::RouteHealth;
use crate::event_queue::EventQueue;
use crate::request_class::RequestClass;
use crate::{Outcome, Time};

/// The maximum number of circuits. If all are open, requests of further classes are admitted.
pub const MAX_CIRCUITS: usize = 256;
/// A circuit is removed after this long without a request, or after `window` or `max_open` if
/// longer.
const IDLE_TIMEOUT: Duration = Duration::from_mins(5);
const IDLE_CHECK_INTERVAL: Duration = Duration::from_secs(10);

/// The circuit breaker of one route and upstream.
#[derive(Debug)]
pub struct Breaker {
    options: Options,
    circuits: FxHashMap<RequestClass, Box<Circuit>>,
    log: TransitionLog,
    route: RouteHealth,
    next_idle_check_at: Time,
}

/// The transitions of all circuits.
#[derive(Debug)]
struct TransitionLog {
    /// The number of transitions so far.
    epoch: u64,
    /// The number of circuits that are not closed.
    open_count: usize,
    events: EventQueue<Event>,
}

impl Breaker {
    /// Creates a breaker whose circuits are all closed.
    pub fn new(options: Options) -> Self {
        Self {
            options,
            circuits: FxHashMap::default(),
            log: TransitionLog { epoch: 0, open_count: 0, events: EventQueue::new() },
            route: RouteHealth::default(),
            next_idle_check_at: Time::default(),
        }
    }

    /// Replaces the options. A backoff or a step that has begun is not changed.
    pub fn reconfigure(&mut self, options: Options) {
        self.options = options;
    }

    /// Admits `request`, or returns the delay after which its caller should retry.
    pub fn try_acquire(
        &mut self,
        now: Time,
        rng: &mut Rng,
        request: Request,
    ) -> Result<BreakerPermit, Duration> {
        let mut is_sample = false;
        let mut is_recovery_probe = false;
        if self.log.open_count > 0
            && let Some(circuit) = self.circuits.get_mut(&request.class)
        {
            circuit.last_used_at = now;
            let transition = circuit.poll_backoff(now, &self.options);
            self.log.record_transition(request.class, circuit, transition);
            is_sample = circuit.try_acquire(now, rng, request.caller_hash)?;
            is_recovery_probe = !circuit.is_closed();
        }
        Ok(BreakerPermit { request, epoch: self.log.epoch, is_sample, is_recovery_probe })
    }

    /// Records how the request of `permit` ended.
    pub fn record_result(&mut self, now: Time, permit: BreakerPermit, result: CallResult) {
        let is_slow = self.options.slow_threshold.is_some_and(|max| result.latency > max);
        match result.outcome {
            Outcome::Failure => self.record_failure(now, &permit, result.failure_cause),
            Outcome::Timeout => self.record_failure(now, &permit, None),
            Outcome::Success | Outcome::Abandoned if is_slow => {
                self.record_failure(now, &permit, None)
            }
            Outcome::Success => self.record_successes(now, permit, 1),
            Outcome::Abandoned | Outcome::Ignored => {
                if permit.is_sample
                    && let Some(circuit) = self.circuits.get_mut(&permit.request.class)
                {
                    circuit.cancel_permit(&permit);
                }
            }
        }
    }

    /// Records `count` successes, at least 1, of requests with the class and caller of `permit`.
    pub fn record_successes(&mut self, now: Time, permit: BreakerPermit, count: u64) {
        let class = permit.request.class;
        if let Some(circuit) = find_or_insert_circuit(&mut self.circuits, now, class) {
            let transition = circuit.record_successes(now, &self.options, &permit, count);
            self.log.record_transition(class, circuit, transition);
        }
        if self.route.record_successes(now, &self.options, count) {
            for (&class, circuit) in &mut self.circuits {
                let transition = circuit.end_route_outage(now);
                self.log.record_transition(class, circuit, transition);
            }
        }
    }

    /// Removes the circuits of idle classes. Call it periodically while any circuit is open.
    pub fn remove_idle_circuits(&mut self, now: Time) {
        if now < self.next_idle_check_at {
            return;
        }
        self.next_idle_check_at = now + IDLE_CHECK_INTERVAL;
        let timeout = IDLE_TIMEOUT.max(self.options.window).max(self.options.max_open);
        let is_idle = |_: &_, circuit: &mut Box<Circuit>| now - circuit.last_used_at > timeout;
        for (class, mut circuit) in self.circuits.extract_if(is_idle) {
            let transition = (!circuit.is_closed()).then_some(Transition::Expired);
            self.log.record_transition(class, &mut circuit, transition);
        }
    }

    /// Returns the epoch for [`BreakerPermit::new_closed`] if every circuit is closed.
    pub fn get_closed_epoch(&self) -> Option<u64> {
        (self.log.open_count == 0).then_some(self.log.epoch)
    }

    /// The state of the circuit that admits the lowest ratio of requests.
    pub fn get_state(&self) -> State {
        self.iter_open_circuits()
            .map(|(_, state)| state)
            .min_by(|left, right| left.get_admitted_ratio().total_cmp(&right.get_admitted_ratio()))
            .unwrap_or(State::Closed)
    }

    /// The classes whose circuits are not closed, with their states as of their last requests.
    pub fn iter_open_circuits(&self) -> impl Iterator<Item = (RequestClass, State)> {
        let states = self.circuits.iter().map(|(&class, circuit)| (class, circuit.get_state()));
        states.filter(|&(_, state)| state != State::Closed).take(self.log.open_count)
    }

    /// Removes and returns the events since the previous call, oldest first.
    pub fn drain_events(&mut self) -> impl Iterator<Item = Event> {
        self.log.events.drain()
    }

    fn record_failure(&mut self, now: Time, permit: &BreakerPermit, cause: Option<FailureCause>) {
        let Request { class, caller_hash } = permit.request;
        let Some(circuit) = find_or_insert_circuit(&mut self.circuits, now, class) else { return };
        if permit.epoch < circuit.epoch || circuit.is_load_shedding(now, cause) {
            return circuit.cancel_permit(permit);
        }
        if !circuit.is_caller_fault(now, caller_hash) {
            self.route.record_failure(now, &self.options, class, circuit.is_closed());
        }
        let transition =
            circuit.record_failure(now, &self.options, permit, cause, self.route.is_outage);
        circuit.is_in_route_outage = self.route.is_outage;
        self.log.record_transition(class, circuit, transition);
    }
}

/// Returns the circuit of `class`. If the table is full, it replaces the least recently used closed
/// circuit, or returns `None` if none is closed.
fn find_or_insert_circuit(
    circuits: &mut FxHashMap<RequestClass, Box<Circuit>>,
    now: Time,
    class: RequestClass,
) -> Option<&mut Circuit> {
    if circuits.len() >= MAX_CIRCUITS && !circuits.contains_key(&class) {
        let closed_circuits = circuits.iter().filter(|(_, circuit)| circuit.is_closed());
        let (&victim, _) = closed_circuits.min_by_key(|(_, circuit)| circuit.last_used_at)?;
        circuits.remove(&victim);
    }
    let circuit = circuits.entry(class).or_default();
    circuit.last_used_at = now;
    Some(circuit)
}

impl TransitionLog {
    fn record_transition(
        &mut self,
        class: RequestClass,
        circuit: &mut Circuit,
        transition: Option<Transition>,
    ) {
        let Some(transition) = transition else { return };
        self.epoch += 1;
        circuit.epoch = self.epoch;
        match transition {
            Transition::Opened { .. } => self.open_count += 1,
            Transition::Closed | Transition::Expired => self.open_count -= 1,
            // A long outage must not fill the log with identical rounds of probes.
            Transition::Reopened { .. } | Transition::Stepped { .. } if circuit.is_repeating => {
                return;
            }
            Transition::Reopened { .. } | Transition::Stepped { .. } => {}
        }
        self.events.push(Event { class, transition });
    }
}
