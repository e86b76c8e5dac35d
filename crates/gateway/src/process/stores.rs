//! Opens the stores at startup.

use crate::cache::state::CacheState;
use crate::config;
use crate::config::RedisUrl;
use crate::config::SpannedValue;
use crate::process::state_directory::StateDirectory;
use crate::runtime_config::RuntimeConfig;
use crate::stores::Stores;
use crate::util::log::LogThrottle;
use anyhow::Context;
use seawall_store::cache::RedisCache;
use seawall_store::dedupe;
use seawall_store::dedupe::IdempotencyStore;
use seawall_store::redis;
use seawall_store::redis::Redis;
use seawall_store::spool::Spool;
use seawall_store::waiting_room::TicketSigner;
use std::sync::Arc;
use tokio_util::task::TaskTracker;

fn start_redis(
    runtime_config: &RuntimeConfig,
    url: &SpannedValue<RedisUrl>,
) -> Result<Redis, config::ConfigError> {
    let source = &runtime_config.source;
    let mut options = redis::Options::new(url.0.clone());
    if let Some(fleet_settings) = &runtime_config.config.redis {
        options.prefix = fleet_settings.prefix.0.clone();
        let uses_ca = **url == fleet_settings.url || url.to_string().starts_with("rediss");
        options.ca_file =
            fleet_settings.ca.as_ref().filter(|_| uses_ca).map(|ca| source.resolve_path(ca));
    }
    let help = "`ca` must be a PEM file, and requires a URL that starts with rediss";
    Redis::start(options).map_err(|error| source.render_diagnostic(url.to_diagnostic(error, help)))
}

impl Stores {
    /// Opens the stores without waiting for a Redis connection.
    pub(crate) fn open(
        runtime_config: &RuntimeConfig,
        state_directory: &StateDirectory,
    ) -> anyhow::Result<Arc<Self>> {
        let store = &state_directory.store;
        let config::Config { redis: fleet_settings, cache, .. } = &runtime_config.config;
        let fleet_url =
            fleet_settings.as_ref().map(|settings| settings.with_value(settings.url.clone()));
        let redis = fleet_url.as_ref().map(|url| start_redis(runtime_config, url)).transpose()?;
        let l2_url = cache.redis.as_ref().or(fleet_url.as_ref());
        let l2_redis = l2_url.map(|url| start_redis(runtime_config, url)).transpose()?;
        Ok(Arc::new(Self {
            ticket_signer: TicketSigner::open(store.clone(), redis.as_ref())
                .context("cannot read the signing secret for waiting room tickets")?,
            dedupe: match &redis {
                Some(redis) => IdempotencyStore::with_redis(redis, dedupe::DEFAULT_LEASE_TTL),
                None => IdempotencyStore::with_embedded_store(
                    store.clone(),
                    runtime_config.config.dedupe.max_size.to_bytes() as u64,
                    dedupe::DEFAULT_LEASE_TTL,
                )?,
            },
            redis_clients: redis.iter().chain(&l2_redis).cloned().collect(),
            redis,
            cache: CacheState::new(l2_redis.map(|redis| {
                RedisCache::new(redis, cache.redis_memory.to_bytes() as u64)
                    .with_timeout(cache.redis_timeout.0)
            })),
            spool: Spool::open(state_directory.create_private_file("spool.redb")?)
                .context("spool.redb")?,
            buffers: Arc::default(),
            subrequest_tracker: TaskTracker::new(),
            spans: Default::default(),
            warning_throttle: LogThrottle::default(),
        }))
    }
}
