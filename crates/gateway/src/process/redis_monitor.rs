//! Turns the state of the fleet's Redis and of the cache's Redis into events.

use seawall_store::redis::{self, Redis};

use crate::runtime_config::RuntimeConfig;
use crate::stores::Stores;
use crate::util::events::Event;

const VOLATILE_MESSAGE: &str = "Redis has neither an append-only file nor a replica, so after its \
    restart a request with an Idempotency-Key can run twice: set `appendonly yes` or add a replica";

#[derive(Default)]
pub(super) struct RedisMonitor {
    is_volatility_reported: bool,
}

impl RedisMonitor {
    pub(super) fn collect_events(
        &mut self,
        runtime_config: &RuntimeConfig,
        stores: &Stores,
    ) -> Vec<Event> {
        let mut events = Vec::new();
        for event in stores.redis.iter().flat_map(Redis::drain_events) {
            events.push(convert_event("", &event));
        }

        let has_own_server = runtime_config.config.cache.redis.is_some();
        for event in stores.cache.l2.iter().flat_map(|cache| cache.drain_events()) {
            let is_relevant = match event {
                redis::Event::CommandRejected(_) => true,
                // The cache tolerates eviction.
                redis::Event::EvictionEnabled(_) => false,
                // On a shared server, the fleet's handle has reported the same change.
                _ => has_own_server,
            };
            if is_relevant {
                events.push(convert_event("cache", &event));
            }
        }

        let is_volatile = stores.redis.as_ref().is_some_and(|redis| redis.get_status().is_volatile)
            && runtime_config
                .iter_proxy_routes()
                .any(|(_, proxy_action)| proxy_action.dedupe.is_some());
        if is_volatile && !self.is_volatility_reported {
            events.push(Event::warning("store", "", "redis_volatile", VOLATILE_MESSAGE));
        }
        self.is_volatility_reported = is_volatile;
        events
    }
}

fn convert_event(subject: &str, event: &redis::Event) -> Event {
    match event {
        redis::Event::Up => Event::info("store", subject, event.label(), event),
        _ => Event::warning("store", subject, event.label(), event),
    }
}
