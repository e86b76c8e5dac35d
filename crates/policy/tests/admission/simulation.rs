//! A discrete-event simulation of a scenario, around real admission controllers.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::f64::consts::TAU;
use std::net::Ipv6Addr;

use fastrand::Rng;
use seawall_policy::admission::{
    Backpressure, Caller, Controller, Decision, Options, Permit, Priority, Request, Ticket,
};
use seawall_policy::request_class::RequestClass;
use seawall_policy::{Outcome, Time};

use crate::results::{RequestOutcome, RequestRecord, Run, SessionRecord};
use crate::scenario::{Behavior, Flow, Overflow, Scenario, Senders};
use crate::worker_pool::{WorkerPool, get_slowdown};

const CRITICAL_RATIO: f64 = 0.05;
/// The maximum difference between the clocks of a fleet, in nanoseconds.
const MAX_CLOCK_SKEW: u64 = 2_000_000;
/// The delay before a closed-loop client repeats a request that was not served.
const RETRY_DELAY: f64 = 0.001;

type RequestId = usize;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    StartPhase(usize),
    Upgrade,
    Send { flow: usize },
    StartStep { session: usize },
    FlushBatch { first: RequestId },
    Request(RequestId, RequestEvent),
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum RequestEvent {
    Arrive,
    Poll,
    Chunk,
    CallUpstream,
    Respond,
    Fail,
    Reject,
    Disconnect,
    TimeOut,
}

#[derive(Default)]
struct RequestState {
    class: u64,
    /// The factor on the flow's service time. It does not depend on the gateway's decisions.
    size: f64,
    /// Uniform from 0 to 1.
    failure_draw: f64,
    gateway: usize,
    ticket: Option<Ticket>,
    permit: Option<Permit>,
    is_forwarded: bool,
    remaining_chunks: u32,
    chunk_gap: f64,
    parent: Option<RequestId>,
    pending_calls: usize,
}

struct Gateway {
    controller: Controller<RequestId>,
    /// Its clock at the start, in nanoseconds.
    epoch: u64,
}

struct Simulation<'a> {
    scenario: &'a Scenario,
    run: Run,
    states: Vec<RequestState>,
    /// The last `gateway_count` of them receive requests.
    gateways: Vec<Gateway>,
    pools: Vec<WorkerPool>,
    batch: Vec<RequestId>,
    /// One for each flow, so that its traffic is the same whatever the gateway does.
    flow_rngs: Vec<Rng>,
    /// The number of arrivals of each flow.
    arrival_counts: Vec<u64>,
    /// Varies the callers' addresses, and thereby their cohorts.
    address_salt: u64,
    rng: Rng,
    /// Keyed by the bits of a time, which sort as positive floats do.
    events: BinaryHeap<Reverse<(u64, Event)>>,
    now: f64,
    phase: usize,
    phase_end: f64,
    has_ended: bool,
}

pub(crate) fn simulate(scenario: &Scenario, seed: u64) -> Run {
    let mut rng = Rng::with_seed(seed);
    let flow_rngs = scenario.phases[0].flows.iter().map(|_| rng.fork()).collect();
    let epoch = 1_800_000_000_000_000_000 + rng.u64(..1 << 40);
    let create_gateway = |_| Gateway {
        controller: Controller::new(Options::default()),
        epoch: epoch + rng.u64(..MAX_CLOCK_SKEW),
    };
    let mut simulation = Simulation {
        scenario,
        run: Run {
            scenario: scenario.clone(),
            requests: Vec::new(),
            sessions: Vec::new(),
            statuses: Vec::new(),
        },
        states: Vec::new(),
        gateways: (0..scenario.gateway_count).map(create_gateway).collect(),
        pools: scenario.phases[0].pools.iter().map(|_| WorkerPool::default()).collect(),
        batch: Vec::new(),
        flow_rngs,
        arrival_counts: vec![0; scenario.phases[0].flows.len()],
        address_salt: seed,
        rng,
        events: BinaryHeap::new(),
        now: 0.0,
        phase: 0,
        phase_end: 0.0,
        has_ended: false,
    };
    simulation.schedule(0.0, Event::StartPhase(0));
    simulation.schedule(scenario.upgrade_at, Event::Upgrade);
    while let Some(Reverse((time, event))) = simulation.events.pop() {
        simulation.now = f64::from_bits(time);
        simulation.handle_event(event);
    }
    simulation.run
}

impl Gateway {
    fn read_clock(&self, now: f64) -> Time {
        Time::from_nanos(self.epoch + (now * 1e9) as u64)
    }
}

impl Simulation<'_> {
    fn handle_event(&mut self, event: Event) {
        match event {
            Event::StartPhase(index) => self.start_phase(index),
            Event::Upgrade => self.upgrade_gateways(),
            Event::Send { flow } => {
                self.send_arrival(flow);
                self.schedule_arrival(flow);
            }
            Event::StartStep { session } => self.start_step(session),
            Event::FlushBatch { first } if self.batch.first() == Some(&first) => self.flush_batch(),
            Event::FlushBatch { .. } => {}
            Event::Request(id, event) if self.run.requests[id].outcome.is_none() => {
                self.handle_request_event(id, event);
                self.dispatch_waiters(id, event);
            }
            Event::Request(..) => {}
        }
    }

    fn handle_request_event(&mut self, id: RequestId, event: RequestEvent) {
        match event {
            RequestEvent::Arrive => {
                self.acquire_permit(id);
                let request = self.run.requests[id];
                if self.scenario.has_disconnects && request.outcome.is_none() {
                    let deadline = self.get_flow(id).deadline.unwrap_or(self.scenario.deadline);
                    let event = Event::Request(id, RequestEvent::Disconnect);
                    self.schedule(request.sent_at + deadline, event);
                }
            }
            RequestEvent::Poll => {}
            RequestEvent::Chunk => self.deliver_chunk(id),
            RequestEvent::CallUpstream => {
                for _ in 0..self.states[id].pending_calls {
                    let call = self.send_request(self.now, self.run.requests[id].flow + 1, None);
                    self.states[call].parent = Some(id);
                }
            }
            RequestEvent::Respond => self.finish_request(id, Outcome::Success),
            RequestEvent::Fail => self.finish_request(id, Outcome::Failure),
            RequestEvent::Reject => {
                if let Some(permit) = &mut self.states[id].permit {
                    permit.mark_backpressure(Backpressure::Unavailable);
                }
                self.finish_request(id, Outcome::Failure);
            }
            RequestEvent::Disconnect => self.finish_request(id, Outcome::Abandoned),
            RequestEvent::TimeOut => self.finish_request(id, Outcome::Timeout),
        }
    }

    fn dispatch_waiters(&mut self, id: RequestId, event: RequestEvent) {
        let index = self.states[id].gateway;
        let Some(gateway) = self.gateways.get(index) else { return };
        let now = gateway.read_clock(self.now);
        while let Some((waiter, result)) = self.gateways[index].controller.poll_waiter(now) {
            self.states[waiter].ticket = None;
            match result {
                Ok(permit) => self.forward_request(waiter, Some(permit)),
                Err(_) => self.record_outcome(waiter, RequestOutcome::Shed),
            }
        }
        if let Some(ticket) = &self.states[id].ticket
            && matches!(event, RequestEvent::Arrive | RequestEvent::Poll)
        {
            let delay = self.gateways[index].controller.get_poll_time(now, ticket) - now;
            self.schedule(self.now + delay.as_secs_f64(), Event::Request(id, RequestEvent::Poll));
        }
    }

    fn start_phase(&mut self, index: usize) {
        let first_gateway = self.gateways.len() - self.scenario.gateway_count;
        if let Some(gateway) = self.gateways.get(first_gateway).filter(|_| index > 0) {
            self.run.statuses.push(gateway.controller.get_status(gateway.read_clock(self.now)));
        }
        let Some(phase) = self.scenario.phases.get(index) else {
            self.has_ended = true;
            return;
        };
        self.phase = index;
        self.phase_end = self.now + phase.duration;
        self.schedule(self.phase_end, Event::StartPhase(index + 1));
        for (state, pool) in self.pools.iter_mut().zip(&phase.pools) {
            state.resize(self.now, pool.worker_count);
        }
        for (flow_index, flow) in phase.flows.iter().enumerate() {
            let clients =
                (0..flow.burst_size).map(|_| None).chain((0..flow.client_count).map(Some));
            for client in clients {
                self.send_request(self.now, flow_index, client);
            }
            self.schedule_arrival(flow_index);
        }
    }

    fn upgrade_gateways(&mut self) {
        for index in 0..self.gateways.len() {
            let old = &self.gateways[index];
            let mut controller = Controller::new(Options::default());
            controller
                .restore_snapshot(old.read_clock(self.now), &old.controller.capture_snapshot());
            self.gateways.push(Gateway { controller, epoch: old.epoch });
        }
    }

    fn schedule_arrival(&mut self, flow: usize) {
        let rate = self.scenario.phases[self.phase].flows[flow].rate;
        let time = self.now - (1.0 - self.flow_rngs[flow].f64()).ln() / rate;
        if time < self.phase_end {
            self.schedule(time, Event::Send { flow });
        }
    }

    fn send_arrival(&mut self, flow: usize) {
        if self.scenario.phases[self.phase].flows[flow].session_plan.is_none() {
            self.send_request(self.now, flow, None);
            return;
        }
        let sender = self.draw_sender(flow);
        self.run.sessions.push(SessionRecord { flow, sender, ..SessionRecord::default() });
        self.start_step(self.run.sessions.len() - 1);
    }

    fn start_step(&mut self, index: usize) {
        let SessionRecord { flow, sender, step, .. } = self.run.sessions[index];
        let Some(plan) = self.scenario.phases[self.phase].flows[flow].session_plan else { return };
        self.run.sessions[index].pending_count = plan.steps[step];
        for _ in 0..plan.steps[step] {
            let id = self.send_request(self.now, flow, None);
            self.run.requests[id].sender = sender;
            self.run.requests[id].session = Some(index);
            self.states[id].class |= u64::from(plan.has_asset_class && step > 0) << 31;
        }
    }

    /// Takes a request of the session that was served in time.
    fn advance_session(&mut self, index: usize) {
        let session = &mut self.run.sessions[index];
        let Some(plan) = self.scenario.phases[self.phase].flows[session.flow].session_plan else {
            return;
        };
        session.pending_count -= 1;
        if session.pending_count == 0 {
            session.step += 1;
            session.is_completed = session.step == plan.steps.len();
            if !session.is_completed {
                self.schedule(self.now + plan.think_time, Event::StartStep { session: index });
            }
        }
    }

    fn draw_sender(&mut self, flow: usize) -> u64 {
        self.arrival_counts[flow] += 1;
        match self.scenario.phases[self.phase].flows[flow].senders {
            Senders::Anonymous => 0,
            Senders::Crowd(count) | Senders::SharedAddress(count) => {
                self.arrival_counts[flow] % count
            }
        }
    }

    fn get_caller(&self, id: RequestId) -> Caller {
        let request = &self.run.requests[id];
        let key = (request.flow as u64 + 1) << 40 | request.sender;
        let to_address =
            |prefix: u64| Ipv6Addr::from(u128::from(prefix ^ self.address_salt << 48) << 64).into();
        match self.get_flow(id).senders {
            Senders::Anonymous => Caller::new(to_address(0), None),
            Senders::Crowd(_) => Caller::new(to_address(key), Some(key)),
            Senders::SharedAddress(_) => Caller::new(to_address(0), Some(key)),
        }
    }

    fn send_request(&mut self, sent_at: f64, flow_index: usize, client: Option<u32>) -> RequestId {
        let sender = client.map_or_else(|| self.draw_sender(flow_index), u64::from);
        let scenario = self.scenario;
        let flow = &scenario.phases[self.phase].flows[flow_index];
        let rng = &mut self.flow_rngs[flow_index];
        let may_be_critical = client.is_none() && flow_index == 0 && flow.session_plan.is_none();
        let is_critical = (rng.f64() < CRITICAL_RATIO && may_be_critical) || flow.is_critical;
        let class_flow = if flow.shares_classes { 0 } else { flow_index };
        let is_slow = rng.f64() < flow.slow_ratio;
        let normal = (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (TAU * rng.f64()).cos();
        let size = (flow.sigma * normal - flow.sigma.powi(2) / 2.0).exp()
            * if is_slow { flow.slow_factor } else { 1.0 };
        let subclass = match rng.u64(..scenario.class_count) {
            _ if is_slow && scenario.has_slow_class => scenario.class_count,
            subclass if class_flow == 0 => subclass,
            _ => 0,
        };
        let id = self.states.len();
        let first_gateway = self.gateways.len() - scenario.gateway_count;
        self.states.push(RequestState {
            class: (class_flow as u64) << 32 | subclass,
            size,
            failure_draw: rng.f64(),
            gateway: first_gateway + id % scenario.gateway_count.max(1),
            ..RequestState::default()
        });
        self.run.requests.push(RequestRecord {
            phase: self.phase,
            flow: flow_index,
            sent_at,
            is_critical,
            is_slow,
            client,
            sender,
            ..RequestRecord::default()
        });
        self.schedule_hop(sent_at, id, RequestEvent::Arrive);
        id
    }

    fn acquire_permit(&mut self, id: RequestId) {
        let caller = self.get_caller(id);
        let state = &mut self.states[id];
        let Some(gateway) = self.gateways.get_mut(state.gateway) else {
            return self.forward_request(id, None);
        };
        let is_critical = self.run.requests[id].is_critical;
        let request = Request {
            priority: if is_critical { Priority::Critical } else { Priority::Normal },
            class: RequestClass::from_hash(state.class),
            caller,
        };
        match gateway.controller.acquire(gateway.read_clock(self.now), request, || id) {
            Decision::Admitted(permit) => self.forward_request(id, Some(permit)),
            Decision::Queued(ticket) => state.ticket = Some(ticket),
            Decision::Shed(_) => self.record_outcome(id, RequestOutcome::Shed),
        }
    }

    fn forward_request(&mut self, id: RequestId, permit: Option<Permit>) {
        let now = self.now;
        let flow = self.get_flow(id);
        let state = &mut self.states[id];
        state.permit = permit;
        state.is_forwarded = true;
        let work = flow.service_time * state.size;
        let timeout_at = now + self.scenario.upstream_timeout;
        let timeout = Event::Request(id, RequestEvent::TimeOut);
        match flow.behavior {
            Behavior::Fail => return self.schedule_hop(now, id, RequestEvent::Fail),
            Behavior::Flaky(ratio) if self.states[id].failure_draw < ratio => {
                return self.schedule_hop(now, id, RequestEvent::Reject);
            }
            Behavior::Blackhole => return self.schedule(timeout_at, timeout),
            Behavior::Batch { size, max_wait } => return self.add_to_batch(id, size, max_wait),
            Behavior::EarlyHead => self.schedule_hop(now, id, RequestEvent::Chunk),
            _ => {}
        }
        let Some(service) = self.occupy_worker(&flow, work) else {
            return self.schedule_hop(now, id, RequestEvent::Reject);
        };
        if service.end > timeout_at {
            self.schedule(timeout_at, timeout);
        }
        let state = &mut self.states[id];
        match flow.behavior {
            Behavior::Stream { mean_chunk_count } => {
                state.remaining_chunks = (mean_chunk_count * state.size).ceil() as u32;
                state.chunk_gap = (service.end - service.start) / f64::from(state.remaining_chunks);
                self.schedule_chunk(service.start, id);
            }
            Behavior::Reentrant { call_count } => {
                state.pending_calls = call_count;
                self.schedule_hop(service.end, id, RequestEvent::CallUpstream);
            }
            _ => self.schedule_hop(service.end, id, RequestEvent::Respond),
        }
    }

    /// Returns the time in which the request is processed, or `None` if the pool rejects it.
    fn occupy_worker(&mut self, flow: &Flow, work: f64) -> Option<std::ops::Range<f64>> {
        let now = self.now;
        let Some(index) = flow.pool else { return Some(now..now + work) };
        let pool = &self.scenario.phases[self.phase].pools[index];
        let state = &mut self.pools[index];
        match pool.overflow {
            Overflow::Share => {
                state.stream_count += 1;
                return Some(now..now + work);
            }
            Overflow::Reject if !state.has_free_worker(now) => return None,
            Overflow::Reject | Overflow::Queue => {}
        }
        let start = state.take_worker(now, pool);
        let begin =
            if flow.behavior == Behavior::Block { self.phase_end.max(start) } else { start };
        let end = begin + work * get_slowdown(pool, (start - now) / flow.get_mean_service_time());
        state.insert_worker(end);
        Some(start..end)
    }

    fn add_to_batch(&mut self, id: RequestId, size: usize, max_wait: f64) {
        self.batch.push(id);
        if self.batch.len() == size {
            self.flush_batch();
        } else if self.batch.len() == 1 {
            self.schedule(self.now + max_wait, Event::FlushBatch { first: id });
        }
    }

    fn flush_batch(&mut self) {
        for id in std::mem::take(&mut self.batch) {
            self.schedule_hop(self.now + self.get_flow(id).service_time, id, RequestEvent::Respond);
        }
    }

    fn schedule_chunk(&mut self, after: f64, id: RequestId) {
        let slowdown = self.find_shared_pool(id).map_or(1.0, |index| {
            let worker_count = self.scenario.phases[self.phase].pools[index].worker_count;
            (self.pools[index].stream_count as f64 / worker_count as f64).max(1.0)
        });
        let time = after + self.states[id].chunk_gap * slowdown;
        self.schedule(time, Event::Request(id, RequestEvent::Chunk));
    }

    fn deliver_chunk(&mut self, id: RequestId) {
        let state = &mut self.states[id];
        if let Some(permit) = &mut state.permit {
            let gateway = &mut self.gateways[state.gateway];
            let now = gateway.read_clock(self.now);
            if permit.record_chunk(now) {
                gateway.controller.sample_stream(now, permit);
            }
        }
        match state.remaining_chunks {
            0 => {}
            1 => self.schedule_hop(self.now, id, RequestEvent::Respond),
            _ => {
                state.remaining_chunks -= 1;
                self.schedule_chunk(self.now, id);
            }
        }
    }

    fn finish_request(&mut self, id: RequestId, outcome: Outcome) {
        if let Some(index) = self.find_shared_pool(id).filter(|_| self.states[id].is_forwarded) {
            self.pools[index].stream_count -= 1;
        }
        let state = &mut self.states[id];
        if let Some(gateway) = self.gateways.get_mut(state.gateway) {
            if let Some(ticket) = state.ticket.take() {
                gateway.controller.cancel(gateway.read_clock(self.now), ticket);
            }
            if let Some(permit) = state.permit.take() {
                gateway.controller.release(gateway.read_clock(self.now), permit, outcome);
            }
        }
        let outcome = match outcome {
            Outcome::Success => RequestOutcome::Served,
            Outcome::Abandoned => RequestOutcome::Cancelled,
            _ => RequestOutcome::Failed,
        };
        self.record_outcome(id, outcome);
    }

    fn record_outcome(&mut self, id: RequestId, outcome: RequestOutcome) {
        let request = &mut self.run.requests[id];
        request.outcome = Some(outcome);
        request.latency = self.now - request.sent_at;
        let RequestRecord { client, flow, session, .. } = *request;
        if let Some(session) = session.filter(|_| self.run.is_in_time(&self.run.requests[id])) {
            self.advance_session(session);
        }
        let is_served = outcome == RequestOutcome::Served;
        if client.is_some() && !self.has_ended {
            self.send_request(self.now + if is_served { 0.0 } else { RETRY_DELAY }, flow, client);
        }
        if let Some(parent) = self.states[id].parent {
            self.states[parent].pending_calls -= usize::from(is_served);
            if !is_served {
                self.schedule_hop(self.now, parent, RequestEvent::Fail);
            } else if self.states[parent].pending_calls == 0 {
                self.schedule_hop(self.now, parent, RequestEvent::Respond);
            }
        }
    }

    fn find_shared_pool(&self, id: RequestId) -> Option<usize> {
        let pools = &self.scenario.phases[self.phase].pools;
        self.get_flow(id).pool.filter(|&index| pools[index].overflow == Overflow::Share)
    }

    /// The upstream treats a request by the current phase, whenever it was sent.
    fn get_flow(&self, id: RequestId) -> Flow {
        self.scenario.phases[self.phase].flows[self.run.requests[id].flow]
    }

    /// Schedules an event for when something that is due at `time` reaches the gateway.
    fn schedule_hop(&mut self, time: f64, id: RequestId, event: RequestEvent) {
        let tick = self.scenario.tick;
        let time = ((time / tick).ceil() + self.rng.f64()) * tick;
        self.schedule(time, Event::Request(id, event));
    }

    fn schedule(&mut self, time: f64, event: Event) {
        if time.is_finite() {
            self.events.push(Reverse((time.max(self.now).to_bits(), event)));
        }
    }
}
