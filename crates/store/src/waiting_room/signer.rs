//! The secret that signs waiting room tickets, persisted on disk and shared through Redis.

use std::sync::{Arc, Weak};
use std::time::Duration;

use tokio::sync::watch;

use crate::hashing::generate_random_bytes;
use crate::redis::{Client, ConnectionClass, Redis, Reply, Script, ScriptInvocation};
use crate::{EmbeddedStore, EmbeddedStoreError};

/// The first secret written is used by all gateways. It has no TTL, because tickets depend on it.
static GET_OR_SET_SCRIPT: Script =
    Script::new("redis.call('SET', KEYS[1], ARGV[1], 'NX') return redis.call('GET', KEYS[1])");

/// Bounds the time until the gateways converge on one secret after Redis has lost its data.
const SYNC_INTERVAL: Duration = Duration::from_secs(1);

const RECORD_KIND: &str = "secret";
const RECORD_NAME: &str = "tickets";

pub(super) type Secret = [u8; 32];

struct SignerState {
    /// The current secret, then the previous one, whose tickets remain valid.
    secrets: [Secret; 2],
    /// The first attempt to read Redis has ended, or Redis is not configured.
    is_initialized: bool,
}

/// Holds the secret that signs tickets. One signer serves all waiting rooms.
#[derive(Clone)]
pub struct TicketSigner {
    state: Arc<watch::Sender<SignerState>>,
    redis: Option<Redis>,
}

impl TicketSigner {
    /// Loads the secret from `store`, or generates it. Blocks on disk I/O, but never on Redis.
    pub fn open(
        store: Arc<EmbeddedStore>,
        redis: Option<&Redis>,
    ) -> Result<Self, EmbeddedStoreError> {
        let stored_secret = store.get_record(RECORD_KIND, RECORD_NAME)?;
        let secret = stored_secret.unwrap_or_else(generate_random_bytes);
        if stored_secret.is_none() {
            store.put_record(RECORD_KIND, RECORD_NAME, &secret)?;
        }
        let state = SignerState { secrets: [secret; 2], is_initialized: redis.is_none() };
        let state = Arc::new(watch::Sender::new(state));
        if let Some(redis) = redis {
            redis.thread.spawn(run_sync_loop(redis.client.clone(), store, Arc::downgrade(&state)));
        }
        Ok(Self { state, redis: redis.cloned() })
    }

    /// Returns the secrets, newest first. At startup it waits briefly for the one in Redis.
    pub(super) async fn get_secrets(&self) -> [Secret; 2] {
        if let Some(redis) = self.redis.as_ref().filter(|_| !self.state.borrow().is_initialized) {
            let mut receiver = self.state.subscribe();
            _ = tokio::time::timeout(
                redis.rate_limit_timeout,
                receiver.wait_for(|state| state.is_initialized),
            )
            .await;
        }
        self.state.borrow().secrets
    }
}

async fn run_sync_loop(
    client: Arc<Client>,
    store: Arc<EmbeddedStore>,
    state: Weak<watch::Sender<SignerState>>,
) {
    while let Some(state) = state.upgrade() {
        let [local_secret, _] = state.borrow().secrets;
        let invocation = ScriptInvocation {
            script: &GET_OR_SET_SCRIPT,
            keys: vec![client.build_key("secret", 0, 0)],
            arguments: vec![local_secret.into()],
            connection_class: ConnectionClass::NonBlocking,
        };
        if let Ok(Reply::Bytes(bytes)) = client.invoke_script(&invocation).await
            && let Ok(shared_secret) = Secret::try_from(bytes)
            && shared_secret != local_secret
        {
            state.send_modify(|state| state.secrets = [shared_secret, local_secret]);
            // If this write fails, the next process reads the secret from Redis again.
            let store = store.clone();
            tokio::task::spawn_blocking(move || {
                store.put_record(RECORD_KIND, RECORD_NAME, &shared_secret)
            });
        }
        state.send_modify(|state| state.is_initialized = true);
        tokio::time::sleep(SYNC_INTERVAL).await;
    }
}
