//! Prevents a `tcp` probe from getting this host blocked by a MySQL or MariaDB server.
//!
//! Such a server blocks a host after `max_connect_errors` connections that end during the
//! handshake, and still accepts that host's TCP connections. So the probe looks for the server's
//! greeting, and ends the handshake with a login that is denied, which does not count.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use tokio::net::TcpStream;
use tokio::time::timeout;

use super::mysql;
use crate::dependency::Node;

/// How long a probe waits for a server's greeting.
const GREETING_TIMEOUT: Duration = Duration::from_millis(250);

/// After a wait without a greeting, this many probes do not wait. It is well below the default
/// `max_connect_errors` of 100, in case the greeting was only late.
const PROBES_BETWEEN_WAITS: u32 = 20;

#[derive(Default)]
pub(super) struct GreetingCheck {
    probes_until_wait: u32,
    has_seen_greeting: bool,
}

impl GreetingCheck {
    /// Fails only if `stream` leads to a MySQL server that cannot serve this host.
    pub(super) async fn run(
        &mut self,
        stream: TcpStream,
        node: &Node,
        probe_timeout: Duration,
    ) -> anyhow::Result<()> {
        if self.probes_until_wait > 0 {
            self.probes_until_wait -= 1;
            return Ok(());
        }
        // A server that greeted the previous probe gets the whole probe timeout.
        let greeting_timeout = match self.has_seen_greeting {
            true => Duration::MAX,
            false => GREETING_TIMEOUT.min(probe_timeout / 4),
        };
        let mut prefix = [0; mysql::GREETING_PREFIX_LENGTH];
        let peeked = timeout(greeting_timeout, stream.peek(&mut prefix)).await;
        let is_mysql = matches!(peeked, Ok(Ok(length)) if mysql::is_greeting(&prefix[..length]));
        self.has_seen_greeting = is_mysql;
        if is_mysql {
            node.is_mysql.store(true, Relaxed);
            return mysql::finish_handshake(stream.into()).await;
        }
        self.probes_until_wait = PROBES_BETWEEN_WAITS;
        Ok(())
    }
}
