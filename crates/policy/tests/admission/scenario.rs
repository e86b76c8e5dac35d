//! The input of a simulation: traffic and an upstream, phase by phase. Times are in seconds.

/// What a pool does with requests beyond its workers.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Overflow {
    /// They wait in an unbounded FIFO queue. Work continues after its client has disconnected.
    #[default]
    Queue,
    /// All streams slow down in proportion. A disconnect cancels a stream.
    Share,
    /// They get status 503 immediately.
    Reject,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Pool {
    pub(crate) worker_count: usize,
    pub(crate) overflow: Overflow,
    /// The relative increase of the service time for each service time of queueing.
    pub(crate) thrash: f64,
    /// The work that is queued before the gateways start, in seconds for each worker.
    pub(crate) initial_backlog: f64,
    /// All workers stop for the last `pause` of every `pause_period`.
    pub(crate) pause: f64,
    pub(crate) pause_period: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Behavior {
    #[default]
    Respond,
    /// Fails immediately.
    Fail,
    /// This ratio of requests gets status 503 immediately, whatever the load is.
    Flaky(f64),
    /// Never responds, and occupies no worker.
    Blackhole,
    /// Occupies a worker until the phase ends, as a query on a locked table does.
    Block,
    /// Sends the response head and a first chunk before the work.
    EarlyHead,
    /// Sends evenly spaced chunks. The service time's variation is in their number.
    Stream { mean_chunk_count: f64 },
    /// Waits for a full batch, or until the batch is `max_wait` old.
    Batch { size: usize, max_wait: f64 },
    /// After the work, makes parallel calls of the next flow through the gateway.
    Reentrant { call_count: usize },
}

/// Who sends a flow's requests.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Senders {
    /// One address and no key, as behind a balancer that is not trusted. All flows share it.
    #[default]
    Anonymous,
    /// This many callers in turn, each with an address and a key of its own.
    Crowd(u64),
    /// This many keys in turn, from the address of `Anonymous`.
    SharedAddress(u64),
}

/// Visits that are worthless unless every request succeeds.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SessionPlan {
    /// The number of parallel requests in each step.
    pub(crate) steps: &'static [u32],
    pub(crate) think_time: f64,
    /// Whether the steps after the first have a request class of their own.
    pub(crate) has_asset_class: bool,
}

/// One kind of traffic.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Flow {
    /// Poisson arrivals per second.
    pub(crate) rate: f64,
    /// Requests that arrive together when the phase begins.
    pub(crate) burst_size: u32,
    /// Closed-loop clients that start with the phase.
    pub(crate) client_count: u32,
    /// An index into the phase's pools. `None` if the requests use no worker.
    pub(crate) pool: Option<usize>,
    pub(crate) behavior: Behavior,
    /// The mean of the log-normal service time, and its sigma.
    pub(crate) service_time: f64,
    pub(crate) sigma: f64,
    /// This ratio of requests takes `slow_factor` times as long.
    pub(crate) slow_ratio: f64,
    pub(crate) slow_factor: f64,
    /// Overrides the scenario's deadline.
    pub(crate) deadline: Option<f64>,
    pub(crate) senders: Senders,
    /// If set, each arrival begins a session.
    pub(crate) session_plan: Option<SessionPlan>,
    /// Whether the requests have the classes of the first flow.
    pub(crate) shares_classes: bool,
    /// Whether all requests are critical. Otherwise a few of the first flow's are.
    pub(crate) is_critical: bool,
    /// Whether the flow is left out of the score.
    pub(crate) is_unscored: bool,
}

impl Flow {
    /// A flow that uses no worker.
    pub(crate) fn new(rate: f64, service_time: f64) -> Self {
        Self { rate, service_time, sigma: 0.3, ..Self::default() }
    }

    pub(crate) fn get_mean_service_time(&self) -> f64 {
        self.service_time * (1.0 + self.slow_ratio * (self.slow_factor - 1.0))
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Phase {
    pub(crate) duration: f64,
    pub(crate) pools: Vec<Pool>,
    pub(crate) flows: Vec<Flow>,
}

impl Phase {
    /// One flow on one pool. The methods below change those two.
    pub(crate) fn new(duration: f64, rate: f64, worker_count: usize, service_time: f64) -> Self {
        Self {
            duration,
            pools: vec![Pool { worker_count, ..Pool::default() }],
            flows: vec![Flow { pool: Some(0), ..Flow::new(rate, service_time) }],
        }
    }

    /// In requests per second.
    pub(crate) fn get_capacity(&self) -> f64 {
        self.pools[0].worker_count as f64 / self.flows[0].get_mean_service_time()
    }

    pub(crate) fn with_duration(&self, duration: f64) -> Self {
        Self { duration, ..self.clone() }
    }

    pub(crate) fn with_load(&self, load: f64) -> Self {
        self.with_flow(|flow| flow.rate = load * self.get_capacity())
    }

    pub(crate) fn with_flow(&self, update: impl FnOnce(&mut Flow)) -> Self {
        let mut phase = self.clone();
        update(&mut phase.flows[0]);
        phase
    }

    /// Makes each arrival begin a session of a caller that has not been seen before.
    pub(crate) fn with_sessions(&self, plan: SessionPlan) -> Self {
        self.with_flow(|flow| {
            (flow.senders, flow.session_plan) = (Senders::Crowd(u64::MAX), Some(plan));
        })
    }

    pub(crate) fn with_pool(&self, update: impl FnOnce(&mut Pool)) -> Self {
        let mut phase = self.clone();
        update(&mut phase.pools[0]);
        phase
    }

    pub(crate) fn with_extra_flow(&self, flow: Flow) -> Self {
        let mut phase = self.clone();
        phase.flows.push(flow);
        phase
    }

    /// Adds `flow` with a pool of its own.
    pub(crate) fn with_extra_pool(&self, worker_count: usize, flow: Flow) -> Self {
        let mut phase = self.with_extra_flow(Flow { pool: Some(self.pools.len()), ..flow });
        phase.pools.push(Pool { worker_count, ..Pool::default() });
        phase
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Scenario {
    /// The first is a warm-up and is not scored. All have the same number of pools and flows.
    pub(crate) phases: Vec<Phase>,
    /// A later response is useless to its client.
    pub(crate) deadline: f64,
    /// Whether clients disconnect at the deadline.
    pub(crate) has_disconnects: bool,
    pub(crate) upstream_timeout: f64,
    /// Independent gateways behind a round-robin balancer. With none, requests pass through.
    pub(crate) gateway_count: usize,
    /// At this time, each gateway is replaced by one that restores its snapshot.
    pub(crate) upgrade_at: f64,
    /// The number of request classes that the first flow is spread over.
    pub(crate) class_count: u64,
    /// Whether a flow's slow requests have a class of their own.
    pub(crate) has_slow_class: bool,
    /// The resolution of the clients' and the upstream's timers, and the maximum delay of a hop.
    pub(crate) tick: f64,
}

impl Scenario {
    pub(crate) fn new(deadline: f64, phases: impl Into<Vec<Phase>>) -> Self {
        Self {
            phases: phases.into(),
            deadline,
            has_disconnects: true,
            upstream_timeout: 60.0,
            gateway_count: 1,
            upgrade_at: f64::INFINITY,
            class_count: 1,
            has_slow_class: true,
            tick: 0.001,
        }
    }
}
