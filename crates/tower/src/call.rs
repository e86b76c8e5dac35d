//! Per-call options.

use std::borrow::Cow;
use std::fmt;
use std::time::Duration;

use seawall_policy::request_class::RequestTarget;

use crate::Priority;

/// The options that a [`Guard`](crate::Guard) applies to one call.
#[derive(Clone, Default)]
#[must_use]
pub struct Call<'a> {
    pub(crate) priority: Priority,
    pub(crate) caller: Cow<'a, [u8]>,
    pub(crate) timeout: Option<Duration>,
    /// The method and path of an HTTP or gRPC request, which determine its request class.
    pub(crate) target: Option<RequestTarget<'a>>,
}

impl<'a> Call<'a> {
    /// Creates options with normal priority, an anonymous caller and no timeout.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the priority. Queued calls of a higher priority are admitted first.
    pub fn priority(self, priority: Priority) -> Self {
        Self { priority, ..self }
    }

    /// Sets the caller's identity. It is the key of a per-caller rate limit, prevents one caller's
    /// failures from opening the circuit breaker for the others, and selects the calls to shed.
    /// Use a value that the caller cannot choose, such as an account or an address: each distinct
    /// value gets its own share of the capacity.
    pub fn caller(self, caller: impl Into<Cow<'a, [u8]>>) -> Self {
        Self { caller: caller.into(), ..self }
    }

    /// Sets the caller's timeout. It can only shorten the guard's deadline.
    pub fn patience(self, timeout: Duration) -> Self {
        let timeout = self.timeout.map_or(timeout, |previous| previous.min(timeout));
        Self { timeout: Some(timeout), ..self }
    }
}

/// Omits the caller, which may be a credential.
impl fmt::Debug for Call<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { priority, timeout, .. } = self;
        f.debug_struct("Call")
            .field("priority", priority)
            .field("patience", timeout)
            .finish_non_exhaustive()
    }
}
