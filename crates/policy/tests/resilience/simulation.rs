//! Discrete-event simulation of a gateway in front of scripted endpoints, with Poisson arrivals,
//! retries and a client timeout.

use std::collections::BTreeMap;
use std::ops::Range;

use fastrand::Rng;
use seawall_policy::balance::{
    Balancer, BalancerEndpoint, BalancerEvent, BalancerOptions, EjectionReason, InFlightAttempt,
    PickContext,
};
use seawall_policy::retry::{self, AttemptFailure, RetryBudget, RetryContext};
use seawall_policy::{Outcome, Time, hash};

use crate::{at_millis, duration_ms};

/// How long the gateway waits for a response.
const UPSTREAM_TIMEOUT_SECONDS: f64 = 60.0;

/// How an endpoint handles a request. Latencies are in seconds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum EndpointBehavior {
    Ok(f64),
    Error(f64),
    Refuse,
    Hang,
}

/// One attempt, as its endpoint observes it.
#[derive(Clone, Copy)]
pub(crate) struct SimAttempt {
    pub(crate) endpoint: usize,
    pub(crate) time: f64,
    pub(crate) is_write: bool,
    /// A value from 0 to 1 that represents the route or caller. It is equal for all attempts of a
    /// request.
    pub(crate) class: f64,
}

pub(crate) struct Simulation {
    pub(crate) endpoints: Vec<BalancerEndpoint<usize>>,
    pub(crate) options: BalancerOptions,
    pub(crate) requests_per_second: f64,
    pub(crate) duration_seconds: f64,
    pub(crate) write_ratio: f64,
    pub(crate) client_timeout_seconds: f64,
}

#[derive(Default)]
pub(crate) struct Report {
    pub(crate) attempts: Vec<SimAttempt>,
    pub(crate) success_latencies: Vec<f64>,
    /// The arrival time of each request that failed.
    pub(crate) failure_times: Vec<f64>,
    pub(crate) ejections: Vec<(usize, EjectionReason)>,
}

struct Request {
    arrived_at: f64,
    is_write: bool,
    class: f64,
    tried: Vec<usize>,
}

enum SimEvent {
    Tick,
    Send(Request),
    Finish(Request, InFlightAttempt<usize>, EndpointBehavior),
}

pub(crate) fn create_endpoint(endpoint: usize) -> BalancerEndpoint<usize> {
    let identity = hash::hash_key(format!("10.0.0.{endpoint}:80").as_bytes());
    BalancerEndpoint { endpoint, identity, weight: 1, zone: None, is_standby: false }
}

/// A uniform sample within 50% of `mean`.
pub(crate) fn sample_uniform(mean: f64, rng: &mut Rng) -> f64 {
    mean * (0.5 + rng.f64())
}

pub(crate) fn sample_exponential(mean: f64, rng: &mut Rng) -> f64 {
    -mean * (1.0 - rng.f64()).ln()
}

fn to_time(seconds: f64) -> Time {
    at_millis(0) + duration_ms(1000).mul_f64(seconds)
}

impl Default for Simulation {
    fn default() -> Self {
        Self {
            endpoints: (0..3).map(create_endpoint).collect(),
            options: BalancerOptions::default(),
            requests_per_second: 300.0,
            duration_seconds: 10.0,
            write_ratio: 0.0,
            client_timeout_seconds: 1.0,
        }
    }
}

impl Simulation {
    pub(crate) fn run(
        &self,
        seed: u64,
        respond: impl Fn(SimAttempt, &mut Rng) -> EndpointBehavior,
    ) -> Report {
        let mut state = SimState {
            rng: Rng::with_seed(seed),
            balancer: Balancer::new(self.options.clone()),
            budget: RetryBudget::new(retry::RetryOptions::default()),
            event_queue: BTreeMap::new(),
            scheduled_count: 0,
            client_timeout_seconds: self.client_timeout_seconds,
            report: Report::default(),
        };
        state.balancer.set_endpoints(to_time(0.0), self.endpoints.clone());
        for tick in 1..(self.duration_seconds * 10.0) as u32 {
            state.schedule(f64::from(tick) / 10.0, SimEvent::Tick);
        }
        let mut arrived_at = 0.0;
        while arrived_at < self.duration_seconds {
            let is_write = state.rng.f64() < self.write_ratio;
            let class = state.rng.f64();
            let request = Request { arrived_at, is_write, class, tried: vec![] };
            state.schedule(arrived_at, SimEvent::Send(request));
            arrived_at += sample_exponential(1.0 / self.requests_per_second, &mut state.rng);
        }
        while let Some(((time, _), event)) = state.event_queue.pop_first() {
            let time = f64::from_bits(time);
            match event {
                SimEvent::Tick => state.balancer.tick(to_time(time)),
                SimEvent::Send(request) => state.send(time, request, &respond),
                SimEvent::Finish(request, attempt, reply) => {
                    state.finish(time, request, attempt, reply)
                }
            }
        }
        assert!(state.balancer.iter_snapshots().all(|status| status.in_flight == 0));
        for event in state.balancer.drain_events() {
            if let BalancerEvent::Ejected(endpoint, reason) = event {
                state.report.ejections.push((endpoint, reason));
            }
        }
        state.report
    }
}

struct SimState {
    rng: Rng,
    balancer: Balancer<usize>,
    budget: RetryBudget,
    /// Keyed by the bit pattern of the time, which sorts as the time does, and then by scheduling
    /// order.
    event_queue: BTreeMap<(u64, u64), SimEvent>,
    scheduled_count: u64,
    client_timeout_seconds: f64,
    report: Report,
}

impl SimState {
    fn schedule(&mut self, time: f64, event: SimEvent) {
        self.scheduled_count += 1;
        self.event_queue.insert((time.to_bits(), self.scheduled_count), event);
    }

    fn send(
        &mut self,
        time: f64,
        request: Request,
        respond: impl Fn(SimAttempt, &mut Rng) -> EndpointBehavior,
    ) {
        if request.tried.is_empty() {
            self.budget.deposit();
        }
        let context = PickContext {
            tried_endpoints: &request.tried,
            is_write: request.is_write,
            ..PickContext::default()
        };
        let Some(attempt) = self.balancer.pick(to_time(time), &mut self.rng, context) else {
            self.report.failure_times.push(request.arrived_at);
            return;
        };
        let endpoint = *attempt.endpoint();
        let call = SimAttempt { endpoint, time, is_write: request.is_write, class: request.class };
        self.report.attempts.push(call);
        let deadline = (request.arrived_at
            + self.client_timeout_seconds.min(UPSTREAM_TIMEOUT_SECONDS))
        .max(time);
        let (ends_at, reply) = match respond(call, &mut self.rng) {
            reply @ (EndpointBehavior::Ok(latency) | EndpointBehavior::Error(latency))
                if time + latency < deadline =>
            {
                (time + latency, reply)
            }
            EndpointBehavior::Refuse => (time + 0.0002, EndpointBehavior::Refuse),
            _ => (deadline, EndpointBehavior::Hang),
        };
        self.schedule(ends_at, SimEvent::Finish(request, attempt, reply));
    }

    fn finish(
        &mut self,
        time: f64,
        mut request: Request,
        attempt: InFlightAttempt<usize>,
        reply: EndpointBehavior,
    ) {
        let now = to_time(time);
        request.tried.push(*attempt.endpoint());
        let failure = match reply {
            EndpointBehavior::Ok(_) => {
                self.balancer.finish_attempt(now, attempt, Outcome::Success);
                self.report.success_latencies.push(time - request.arrived_at);
                return;
            }
            EndpointBehavior::Hang => {
                let is_cancelled = self.client_timeout_seconds < UPSTREAM_TIMEOUT_SECONDS;
                let outcome = if is_cancelled { Outcome::Abandoned } else { Outcome::Timeout };
                self.balancer.finish_attempt(now, attempt, outcome);
                self.report.failure_times.push(request.arrived_at);
                return;
            }
            EndpointBehavior::Error(_) => {
                self.balancer.finish_attempt(now, attempt, Outcome::Failure);
                AttemptFailure::Status(503)
            }
            EndpointBehavior::Refuse => {
                self.balancer.record_connect_failure(now, attempt);
                AttemptFailure::NotSent
            }
        };
        let context = PickContext {
            tried_endpoints: &request.tried,
            is_write: request.is_write,
            ..PickContext::default()
        };
        let retry_context = RetryContext {
            failure,
            is_idempotent: !request.is_write,
            is_replayable: true,
            attempt_count: request.tried.len() as u32,
            has_untried_endpoint: self.balancer.has_untried_endpoint(&context),
            is_overloaded: false,
            remaining_time: to_time(request.arrived_at + UPSTREAM_TIMEOUT_SECONDS) - now,
        };
        match self.budget.try_retry(&mut self.rng, retry_context) {
            Ok(backoff) => self.schedule(time + backoff.as_secs_f64(), SimEvent::Send(request)),
            Err(_) => self.report.failure_times.push(request.arrived_at),
        }
    }
}

impl Report {
    /// The ratio of all requests that failed.
    pub(crate) fn get_failure_ratio(&self) -> f64 {
        self.failure_times.len() as f64
            / (self.failure_times.len() + self.success_latencies.len()) as f64
    }

    /// The ratio of the attempts in `period` that went to `endpoints`.
    pub(crate) fn get_traffic_ratio(&self, endpoints: Range<usize>, period: Range<f64>) -> f64 {
        let calls = || self.attempts.iter().filter(|call| period.contains(&call.time));
        calls().filter(|call| endpoints.contains(&call.endpoint)).count() as f64
            / calls().count() as f64
    }
}
