//! State that is shared between processes through Redis.

mod lease;
mod switches;

use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use seawall_store::cache::{PurgeIndex, RedisCache};
use seawall_store::{clock, redis};
use tokio::task::JoinSet;

pub use self::lease::{Lease, Lost};
pub use self::switches::Switches;

/// How long `connect` waits for Redis before it returns a handle that is not connected yet.
const INITIAL_CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const REPORT_INTERVAL: Duration = Duration::from_millis(250);

/// A handle to a standalone Redis, a Sentinel service or a Cluster. It accepts the same URLs as the
/// gateway.
///
/// Its threads and tasks stop when the last value that was created from it is dropped.
///
/// ```no_run
/// # async fn example() -> Result<(), Box<dyn std::error::Error>> {
/// # async fn send_invoices(_fencing_token: u64) {}
/// use seawall_tower::{Lease, Redis, Switches};
///
/// let redis = Redis::builder("redis://127.0.0.1:6379").connect().await?;
/// let switches = Switches::follow(&redis).await;
/// if !switches.is_off("invoices") {
///     Lease::new(&redis, "invoices").lead(send_invoices).await?;
/// }
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Redis(Arc<RedisInner>);

struct RedisInner {
    handle: redis::Redis,
    l2_store: RedisCache,
    purge_index: Arc<PurgeIndex>,
    _tasks: JoinSet<()>,
}

/// Configures a [`Redis`] handle.
#[derive(Clone)]
#[must_use]
pub struct RedisBuilder {
    url: String,
    prefix: Option<String>,
    ca_file: Option<PathBuf>,
    cache_bytes: u64,
}

/// An invalid URL, prefix or CA file. It never contains a password.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SetupError(String);

impl Redis {
    /// Starts a builder from a URL such as `redis://127.0.0.1:6379`.
    pub fn builder(url: impl Into<String>) -> RedisBuilder {
        RedisBuilder { url: url.into(), prefix: None, ca_file: None, cache_bytes: 64 << 20 }
    }

    /// Whether the last health check of Redis succeeded.
    pub fn is_up(&self) -> bool {
        self.handle().get_status().is_up
    }

    pub(crate) fn handle(&self) -> &redis::Redis {
        &self.0.handle
    }

    pub(crate) fn l2_store(&self) -> &RedisCache {
        &self.0.l2_store
    }

    pub(crate) fn purge_index(&self) -> &Arc<PurgeIndex> {
        &self.0.purge_index
    }
}

impl RedisBuilder {
    /// Sets the prefix of every key. It must match the gateways' prefix for their switches to be
    /// visible. The default is `seawall`.
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        Self { prefix: Some(prefix.into()), ..self }
    }

    /// Sets the PEM file of CA certificates for TLS. The default is the system trust store.
    pub fn ca_file(self, file: impl Into<PathBuf>) -> Self {
        Self { ca_file: Some(file.into()), ..self }
    }

    /// Sets the total size limit in Redis of all caches with this prefix. The default is 64 MiB.
    pub fn cache_bytes(self, bytes: u64) -> Self {
        Self { cache_bytes: bytes, ..self }
    }

    /// Waits up to 2 s for Redis, and then keeps connecting in the background.
    ///
    /// # Errors
    ///
    /// Only for an invalid setting. An unavailable Redis is not an error.
    pub async fn connect(self) -> Result<Redis, SetupError> {
        let url =
            self.url.parse().map_err(|error: redis::UrlError| SetupError(error.to_string()))?;
        let defaults = redis::Options::new(url);
        let prefix = self.prefix.unwrap_or(defaults.prefix);
        let options = redis::Options { ca_file: self.ca_file, prefix, ..defaults };
        // A separate prefix from the gateways' cache, so that each has its own size limit.
        let cache_options =
            redis::Options { prefix: format!("{}-values", options.prefix), ..options.clone() };
        let start_client =
            |options| redis::Redis::start(options).map_err(|error| SetupError(error.to_string()));
        let handle = start_client(options)?;
        let l2_store = RedisCache::new(start_client(cache_options)?, self.cache_bytes);

        let purge_index = Arc::<PurgeIndex>::default();
        let mut tasks = JoinSet::new();
        let task_store = l2_store.clone();
        let task_index = purge_index.clone();
        tasks.spawn(async move { task_store.sync_purges(&task_index, clock::now).await });
        tasks.spawn(report_status(handle.clone()));
        // The first purge synchronization invalidates every entry loaded before it, so wait for it.
        let is_ready = || {
            handle.get_status().is_up
                && l2_store.is_up()
                && purge_index.get_join_cutoff(&[]) > Default::default()
        };
        let deadline = clock::now() + INITIAL_CONNECT_TIMEOUT;
        while !is_ready() && clock::now() < deadline {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        Ok(Redis(Arc::new(RedisInner { handle, l2_store, purge_index, _tasks: tasks })))
    }
}

async fn report_status(handle: redis::Redis) {
    loop {
        tokio::time::sleep(REPORT_INTERVAL).await;
        metrics::gauge!("seawall_redis_up").set(u8::from(handle.get_status().is_up));
        for event in handle.drain_events() {
            match event {
                redis::Event::Up => tracing::info!("{event}"),
                _ => tracing::warn!("{event}"),
            }
        }
    }
}

impl fmt::Debug for Redis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Redis").field("up", &self.is_up()).finish_non_exhaustive()
    }
}

/// Omits the URL, which may contain a password.
impl fmt::Debug for RedisBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RedisBuilder").field("prefix", &self.prefix).finish_non_exhaustive()
    }
}

impl fmt::Display for SetupError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for SetupError {}
