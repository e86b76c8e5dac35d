//! A finding, and the causes that one can name.

use std::fmt::Display;

macro_rules! causes {
    ($($(#[$attribute:meta])* $name:ident = $label:literal,)+) => {
        /// What a finding reports. The order is the rank: a cause precedes its possible effects.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub enum Cause { $($(#[$attribute])* $name,)+ }

        impl Cause {
            /// The name in the status and in metrics.
            pub fn label(self) -> &'static str {
                match self { $(Self::$name => $label,)+ }
            }
        }
    };
}

causes! {
    /// The gateway refuses connections, or cannot open them.
    GatewayDescriptors = "gateway_descriptors",
    /// A worker of the gateway is almost never idle.
    GatewayCpu = "gateway_cpu",
    /// Most requests are rejected because of their address.
    ClientsDenied = "clients_denied",
    /// A dependency is unavailable.
    DependencyDown = "dependency_down",
    /// Two nodes of a dependency report the primary role.
    SplitBrain = "split_brain",
    /// An upstream receives requests and sends no response.
    UpstreamUnresponsive = "upstream_unresponsive",
    /// All endpoints of an upstream are ejected.
    UpstreamDown = "upstream_down",
    /// Endpoints hang or were just ejected, or the others cannot take their traffic.
    EndpointsLost = "endpoints_lost",
    /// The endpoints that are not drained cannot take the traffic.
    DrainOverload = "drain_overload",
    /// One caller overloads an upstream.
    HeavyCaller = "heavy_caller",
    /// An upstream has more traffic than it can serve.
    UpstreamOverloaded = "upstream_overloaded",
    /// One request class gets no response, while others do.
    ClassHanging = "class_hanging",
    /// One request class is slower than its baseline, while others are not.
    ClassSlow = "class_slow",
    /// An upstream is slower than its baseline, without more traffic.
    UpstreamSlow = "upstream_slow",
    /// Requests of many classes fail at an upstream.
    UpstreamFailing = "upstream_failing",
    /// Requests of a critical route fail.
    CriticalRouteFailing = "critical_route_failing",
    /// One request class fails, while others succeed.
    ClassFailing = "class_failing",
    /// Redis is unreachable or rejects writes.
    RedisDown = "redis_down",
    /// The disk of the state directory is almost full.
    GatewayDisk = "gateway_disk",
    /// Requests of a route fail, and no finding about its upstream explains that.
    RouteFailing = "route_failing",
    /// A circuit breaker is not closed.
    BreakerOpen = "breaker_open",
    /// The last reload was rejected.
    ReloadRejected = "reload_rejected",
    /// A gateway of the fleet has stopped its heartbeats without draining.
    GatewayLost = "gateway_lost",
    /// A route is degraded by an override or by resource pressure.
    RouteDegraded = "route_degraded",
    /// A route's outage has exceeded its RTO.
    RtoMissed = "rto_missed",
    /// Endpoints are ejected, and the others take their traffic.
    EndpointsEjected = "endpoints_ejected",
    /// An error budget's burn rate is above the urgent threshold.
    FastBurn = "fast_burn",
    /// A certificate expires soon, or has expired.
    CertificateExpiring = "certificate_expiring",
    /// A certificate could not be obtained, or its replacement was rejected.
    CertificateNotRenewed = "certificate_not_renewed",
    /// A canary was rolled back.
    CanaryRolledBack = "canary_rolled_back",
    /// A node of a dependency fails its probes.
    NodeDown = "node_down",
    /// A replica lags too far to serve reads.
    ReplicaLagging = "replica_lagging",
    /// A failover could lose more writes than a route's RPO allows.
    RpoAtRisk = "rpo_at_risk",
    /// The L2 cache's Redis is unreachable or rejects writes.
    CacheRedisDown = "cache_redis_down",
    /// Deferred writes are dead-lettered.
    WritesDeadLettered = "writes_dead_lettered",
    /// A rate limit rejects a high ratio of requests.
    LimitRejecting = "limit_rejecting",
    /// An upstream's utilization is near its capacity.
    CapacityHigh = "capacity_high",
    /// An error budget's burn rate is above the warning threshold.
    SlowBurn = "slow_burn",
    /// Endpoints are drained by an override.
    EndpointsDrained = "endpoints_drained",
    /// Most requests come through a proxy that is not trusted.
    UntrustedProxy = "untrusted_proxy",
    /// The gateway fails its readiness check.
    NotReady = "not_ready",
}

/// The alternative explanations of requests that are shed, queued or slow.
pub(super) const LOAD_CAUSES: [Cause; 5] = [
    Cause::DrainOverload,
    Cause::HeavyCaller,
    Cause::UpstreamOverloaded,
    Cause::ClassSlow,
    Cause::UpstreamSlow,
];

impl Cause {
    /// Whether the finding reports a state that has its own confirmation, such as an ejection.
    pub(super) fn is_confirmed_by_policy(self) -> bool {
        matches!(
            self,
            Self::UpstreamDown | Self::EndpointsLost | Self::EndpointsEjected | Self::GatewayLost
        )
    }
}

/// One problem, as text for operators.
#[derive(Clone, Debug, PartialEq)]
pub struct Finding {
    /// What kind of problem it is.
    pub cause: Cause,
    /// The route, upstream or other resource that has the problem.
    pub subject: String,
    /// Whether it requires immediate action.
    pub is_urgent: bool,
    /// The problem, as a sentence without its period.
    pub description: String,
    /// The measurements, with their baselines. It may be empty.
    pub evidence: String,
    /// What Seawall does about it. It may be empty.
    pub mitigation: String,
    /// What the operator should do.
    pub next_step: NextStep,
    /// The dependency of the node that is the subject.
    pub dependency_name: Option<String>,
    /// The upstreams of the route that is the subject. Their findings may be its cause.
    pub(super) upstream_names: Vec<String>,
}

impl Finding {
    /// Creates a finding that is not urgent, and has no evidence and no mitigation.
    pub fn new(cause: Cause, subject: &str, description: String, next_step: NextStep) -> Self {
        Self {
            cause,
            subject: subject.into(),
            is_urgent: false,
            description,
            evidence: String::new(),
            mitigation: String::new(),
            next_step,
            dependency_name: None,
            upstream_names: Vec::new(),
        }
    }

    /// Whether this is another explanation of the symptom that `other` explains.
    pub fn supersedes(&self, other: &Self) -> bool {
        use Cause::*;
        const ALTERNATIVES: [&[Cause]; 3] =
            [&LOAD_CAUSES, &[UpstreamUnresponsive, ClassHanging], &[UpstreamFailing, ClassFailing]];
        let has_both =
            |causes: &&[Cause]| causes.contains(&self.cause) && causes.contains(&other.cause);
        // A node is a finding only while its dependency is up.
        let is_failover = (self.cause, other.cause) == (NodeDown, DependencyDown)
            && self.dependency_name.as_ref() == Some(&other.subject);
        is_failover || (self.subject == other.subject && ALTERNATIVES.iter().any(has_both))
    }

    /// Sets whether it is urgent.
    pub fn with_urgency(self, is_urgent: bool) -> Self {
        Self { is_urgent, ..self }
    }

    /// Sets the evidence.
    pub fn with_evidence(self, evidence: impl Into<String>) -> Self {
        Self { evidence: evidence.into(), ..self }
    }

    /// Sets the mitigation.
    pub fn with_mitigation(self, mitigation: impl Into<String>) -> Self {
        Self { mitigation: mitigation.into(), ..self }
    }
}

/// The one action that a finding recommends.
#[derive(Clone, Debug, PartialEq)]
pub struct NextStep {
    /// The action, as an imperative sentence without its period.
    pub text: String,
    /// A command line for it, quoted for a POSIX shell.
    pub command: String,
    /// The change that `command` makes, if it sets or unsets an override.
    pub change: Option<OverrideStep>,
}

/// The setting or unsetting of an override.
#[derive(Clone, Debug, PartialEq)]
pub struct OverrideStep {
    /// Whether the override is set, as opposed to unset.
    pub is_set: bool,
    /// Its action, such as `deny`.
    pub action: String,
    /// The route, address or endpoint that it applies to.
    pub target: String,
}

impl NextStep {
    /// A step whose command is `seawall` with `arguments`, which may contain a client's text.
    pub fn new(text: impl Display, arguments: &[&str]) -> Self {
        let mut command = String::from("seawall");
        for argument in arguments {
            let is_plain =
                |letter: char| letter.is_ascii_alphanumeric() || "=./:_-".contains(letter);
            command.push(' ');
            match argument.chars().all(is_plain) {
                true => command.push_str(argument),
                false => command.push_str(&shlex::try_quote(argument).unwrap_or_default()),
            }
        }
        Self { text: text.to_string(), command, change: None }
    }

    /// A step that shows the access log lines in which `field` starts with `prefix`.
    pub fn tail_log(text: impl Display, field: &str, prefix: &str) -> Self {
        Self::new(text, &["ctl", "tail", &format!("{field}={prefix}")])
    }

    /// A step that shows the recent events.
    pub fn list_events(text: impl Display) -> Self {
        Self::new(text, &["ctl", "events"])
    }

    /// A step that unsets the override with `action` and `target`.
    pub fn unset_override(action: &str, target: &str) -> Self {
        let step = match action {
            "degrade" => Self::new("Restore it", &["ctl", "restore", target]),
            "drain" => Self::new("Undrain it", &["ctl", "undrain", target]),
            "drain-zone" => Self::new("Undrain it", &["ctl", "undrain", "--zone", target]),
            "plan" => Self::new("Revert the plan", &["ctl", "plan", "revert", target]),
            _ => Self::new("Lift the override", &["ctl", action, target, "--reset"]),
        };
        step.with_change(false, action, target)
    }

    pub(super) fn with_change(self, is_set: bool, action: &str, target: &str) -> Self {
        let change = OverrideStep { is_set, action: action.into(), target: target.into() };
        Self { change: Some(change), ..self }
    }
}
