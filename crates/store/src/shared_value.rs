//! A small value that all gateways of a fleet can read and replace.

use std::time::Duration;

use crate::redis::{ConnectionClass, Redis, Reply, Script, ScriptInvocation};

static GET_SCRIPT: Script = Script::new("return redis.call('GET', KEYS[1]) or ''");
static SET_SCRIPT: Script =
    Script::new("redis.call('SET', KEYS[1], ARGV[1], 'EX', ARGV[2]) return 1");

const REPLY_TIMEOUT: Duration = Duration::from_secs(2);

/// One key in Redis.
pub struct SharedValue {
    redis: Redis,
    key: String,
}

impl SharedValue {
    /// The value of the given `kind` that `id` identifies.
    pub fn new(redis: &Redis, kind: &'static str, id: u64) -> Self {
        Self { redis: redis.clone(), key: redis.client.build_key(kind, 0, id.into()) }
    }

    /// Returns the value, which is empty if it is not set, or `None` if Redis is unavailable.
    pub async fn get(&self) -> Option<Vec<u8>> {
        match self.invoke_script(&GET_SCRIPT, Vec::new()).await? {
            Reply::Bytes(value) => Some(value),
            _ => None,
        }
    }

    /// Replaces the value, and returns whether Redis has confirmed that.
    pub async fn set(&self, value: &[u8], ttl: Duration) -> bool {
        let arguments = vec![value.into(), ttl.as_secs().max(1).to_string().into()];
        matches!(self.invoke_script(&SET_SCRIPT, arguments).await, Some(Reply::Integer(1)))
    }

    async fn invoke_script(
        &self,
        script: &'static Script,
        arguments: Vec<Vec<u8>>,
    ) -> Option<Reply> {
        let keys = vec![self.key.clone()];
        let connection_class = ConnectionClass::NonBlocking;
        let invocation = ScriptInvocation { script, keys, arguments, connection_class };
        self.redis.invoke_with_timeout(invocation, REPLY_TIMEOUT).await
    }
}
