//! Single-flight request coalescing: concurrent misses for one key share one fetch.
//!
//! Unlike plain single-flight, a fetch that started before a purge cannot be joined.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use seawall_policy::Time;
use tokio::sync::watch;

/// How long a follower waits before it fetches the value itself, so that one hung fetch does not
/// block every request for its key.
pub const MAX_FILL_WAIT: Duration = Duration::from_secs(10);

struct InFlightFetch<T> {
    started_at: Time,
    result_sender: watch::Sender<Option<T>>,
}

type InFlightMap<T> = Arc<Mutex<HashMap<Vec<u8>, InFlightFetch<T>>>>;

/// Registry of in-flight fetches, at most one for each key.
///
/// Invariant: a key is registered until its [`FlightGuard`] is dropped or a newer one replaces it.
pub struct SingleFlight<T> {
    in_flight: InFlightMap<T>,
}

impl<T> Default for SingleFlight<T> {
    fn default() -> Self {
        Self { in_flight: Arc::default() }
    }
}

/// The caller's role in the fetch of a key.
pub enum FlightRole<T, F> {
    /// No usable fetch is in flight, so the caller must perform it.
    Leader(FlightGuard<T>),
    /// A future of the leader's result. It yields `None` if the leader is dropped without one.
    Follower(F),
}

impl<T: Clone> SingleFlight<T> {
    /// Joins the in-flight fetch of `key`, or registers the caller as its leader.
    ///
    /// A fetch that started at or before `cutoff` is replaced, and accepts no more followers.
    pub fn join(
        &self,
        key: &[u8],
        now: Time,
        cutoff: Time,
    ) -> FlightRole<T, impl Future<Output = Option<T>> + use<T>> {
        let mut in_flight = self.in_flight.lock();
        if let Some(fetch) = in_flight.get(key).filter(|fetch| fetch.started_at > cutoff) {
            let mut result_receiver = fetch.result_sender.subscribe();
            return FlightRole::Follower(async move {
                result_receiver.wait_for(Option::is_some).await.ok()?.clone()
            });
        }
        let result_sender = watch::Sender::new(None);
        let fetch = InFlightFetch { started_at: now, result_sender: result_sender.clone() };
        in_flight.insert(key.into(), fetch);
        FlightRole::Leader(FlightGuard {
            in_flight: self.in_flight.clone(),
            key: key.into(),
            result_sender,
        })
    }

    /// Returns the number of followers that are waiting for a result.
    pub fn count_followers(&self) -> usize {
        self.in_flight.lock().values().map(|fetch| fetch.result_sender.receiver_count()).sum()
    }
}

/// The leader's handle to the fetch of one key. `Drop` unregisters the key.
pub struct FlightGuard<T> {
    in_flight: InFlightMap<T>,
    key: Vec<u8>,
    result_sender: watch::Sender<Option<T>>,
}

impl<T> FlightGuard<T> {
    /// Sends an interim `result` to current and future followers. The key stays in flight.
    pub fn publish(&self, result: T) {
        self.result_sender.send_replace(Some(result));
    }

    /// Sends the final `result`. The key is unregistered before any follower wakes, so a follower
    /// that cannot use the result can lead the next fetch.
    pub fn complete(self, result: T) {
        let sender = self.result_sender.clone();
        drop(self);
        sender.send_replace(Some(result));
    }
}

impl<T> Drop for FlightGuard<T> {
    fn drop(&mut self) {
        let mut in_flight = self.in_flight.lock();
        let is_registered = in_flight
            .get(&self.key)
            .is_some_and(|fetch| fetch.result_sender.same_channel(&self.result_sender));
        if is_registered {
            in_flight.remove(&self.key);
        }
    }
}
