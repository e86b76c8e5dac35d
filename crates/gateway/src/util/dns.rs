//! Applies the result of a DNS lookup to the addresses in use for a name.

use std::io;
use std::time::Duration;

use seawall_policy::dns::{AddressCache, Lookup};

use crate::util::clock;

/// The effect of one lookup on an [`AddressCache`].
pub(crate) struct DnsRefresh {
    pub has_changed: bool,
    pub error: Option<io::Error>,
    /// The delay until the next lookup.
    pub next_delay: Duration,
}

impl DnsRefresh {
    /// `result` comes from a resolver function of `seawall_wire`.
    pub(crate) fn apply<A: PartialEq>(
        cache: &mut AddressCache<A>,
        result: io::Result<Vec<A>>,
        interval: Duration,
    ) -> Self {
        let mut error = None;
        let lookup = match result {
            Ok(addresses) => Lookup::Found(addresses),
            Err(cause) => match error.insert(cause).kind() {
                io::ErrorKind::NotFound => Lookup::NotFound,
                _ => Lookup::ResolverFailed,
            },
        };
        let now = clock::now();
        let has_changed = cache.record_lookup(now, lookup);
        Self { has_changed, error, next_delay: cache.get_refresh_delay(now, interval) }
    }
}
