//! The deadline of a request, which covers queueing and all attempts.

use std::time::Duration;

use arrayvec::ArrayString;
use http::HeaderMap;
pub(super) use seawall_policy::http_semantics::{
    GRPC_TIMEOUT_HEADER as GRPC, HTTP_TIMEOUT_HEADER as HTTP,
};
use seawall_policy::{Outcome, Time, http_semantics};

use super::RequestContext;
use crate::runtime_config::ProxyAction;
use crate::upstream::Upstream;
use crate::util::clock;

/// Removes and parses the client's timeout header. Each attempt sends a recomputed one.
pub(super) fn take_client_timeout(headers: &mut HeaderMap, is_grpc: bool) -> Option<Duration> {
    let http_timeout = headers.remove(HTTP);
    let value = if is_grpc { headers.remove(GRPC) } else { http_timeout };
    http_semantics::parse_timeout(&value?, is_grpc)
}

/// A gRPC stream may send its headers only with its first message. So the default timeout yields to
/// the call's deadline, and ends just after it.
fn extend_default(default_timeout: Duration, grpc_timeout: Option<Duration>) -> Duration {
    const MAX_TIMEOUT: Duration = Duration::from_hours(24);
    grpc_timeout.map_or(default_timeout, |timeout| {
        default_timeout.max(timeout.min(MAX_TIMEOUT) + Duration::from_secs(1))
    })
}

pub(super) struct Deadline {
    timeout: Duration,
    /// `timeout` after the request's last byte.
    proxy_deadline: Time,
    /// From the client's timeout header, or `Time::NEVER`. It can only shorten the deadline.
    client_deadline: Time,
}

impl Deadline {
    pub(super) fn new(
        context: &RequestContext,
        proxy_action: &ProxyAction,
        upstream: &Upstream,
    ) -> Self {
        let is_configured = proxy_action.timeout.is_some() || upstream.settings.timeout.is_some();
        let grpc_timeout = context.info.client_timeout.filter(|_| context.info.is_grpc);
        let timeout = proxy_action.timeout.unwrap_or(upstream.settings.get_timeout());
        let timeout = if is_configured { timeout } else { extend_default(timeout, grpc_timeout) };
        let client_deadline = context.info.client_timeout.map_or(Time::NEVER, |client_timeout| {
            clock::from_instant(context.started_at) + client_timeout
        });
        Self { timeout, proxy_deadline: context.now + timeout, client_deadline }
    }

    pub(super) fn expires_at(&self) -> Time {
        self.proxy_deadline.min(self.client_deadline)
    }

    pub(super) fn timeout(&self) -> Duration {
        self.timeout
    }

    /// The client's deadline, the only one that applies while the request body is arriving.
    pub(super) fn get_client_deadline(&self) -> Option<Time> {
        Some(self.client_deadline).filter(|&deadline| deadline != Time::NEVER)
    }

    /// Extends the proxy's deadline, because upload time does not count against the upstream.
    pub(super) fn extend(&mut self, duration: Duration) {
        self.proxy_deadline = self.proxy_deadline + duration;
    }

    /// Expiry of the client's deadline counts as a cancellation, not as an upstream timeout.
    pub(super) fn get_timeout_outcome(&self) -> Outcome {
        if self.client_deadline < self.proxy_deadline {
            Outcome::Abandoned
        } else {
            Outcome::Timeout
        }
    }

    /// A gRPC deadline bounds a whole stream, so for gRPC only the client's deadline is propagated.
    pub(super) fn build_timeout_header(&self, now: Time, is_grpc: bool) -> Option<TimeoutHeader> {
        const MAX_GRPC_NUMBER: u64 = 99_999_999;
        let (name, number, unit) = match is_grpc {
            false => (HTTP, (self.expires_at() - now).as_millis() as u64, ""),
            true => match (self.get_client_deadline()? - now).as_millis() as u64 {
                millis @ ..=MAX_GRPC_NUMBER => (GRPC, millis, "m"),
                millis => (GRPC, (millis / 1000).min(MAX_GRPC_NUMBER), "S"),
            },
        };
        let mut value = ArrayString::new();
        value.push_str(itoa::Buffer::new().format(number.max(1)));
        value.push_str(unit);
        Some(TimeoutHeader { name, value })
    }
}

/// The header that propagates the remaining time to the upstream.
pub(super) struct TimeoutHeader {
    name: &'static str,
    value: ArrayString<24>,
}

impl TimeoutHeader {
    pub(super) fn as_pair(&self) -> (&'static str, &[u8]) {
        (self.name, self.value.as_bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn default_timeout_ends_after_a_longer_grpc_deadline() {
        let get_seconds = |grpc_seconds: Option<u64>| {
            extend_default(Duration::from_mins(1), grpc_seconds.map(Duration::from_secs)).as_secs()
        };
        let timeouts = [None, Some(5), Some(600), Some(u64::MAX)].map(get_seconds);
        assert_eq!(timeouts, [60, 60, 601, 86_401]);
    }
}
