//! An upgraded connection after a 101 response, such as a WebSocket.

use std::any::Any;
use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use bytes::Bytes;
use seawall_wire::{DeadlineTimer, Relay, Upgraded};
use tokio::time::Instant;

use super::connection_state::ConnectionState;
use crate::downstream::access_log_record::AccessLogRecord;

/// Once one side has failed, the other has this long to read what is left and to close.
const FAILED_IDLE_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Tunnel {
    pub upstream: Box<Upgraded>,
    pub idle_timeout: Duration,
    /// Written to the access log when the tunnel closes.
    pub log_record: Option<Box<AccessLogRecord>>,
    /// The request's permits and endpoint load, which are released on drop.
    pub _permits: Box<dyn Any>,
}

impl Tunnel {
    /// Copies bytes in both directions until both sides have ended, or `idle_timeout`
    /// expires.
    pub(crate) async fn relay(mut self, connection: &ConnectionState, unparsed: Bytes) {
        let Upgraded { stream: upstream, read_ahead } = *self.upstream;
        let mut upload = Relay::new(connection.stream.clone(), &unparsed, upstream.clone());
        let mut download = Relay::new(upstream, &read_ahead, connection.stream.clone());
        drop((unparsed, read_ahead));
        let mut timer = DeadlineTimer::new(Instant::now() + self.idle_timeout);
        let mut total_bytes = 0;
        let mut timeout = self.idle_timeout;
        poll_fn(|cx| {
            if upload.poll_copy(cx).is_ready() & download.poll_copy(cx).is_ready() {
                return Poll::Ready(());
            }
            let copied_bytes = upload.get_copied_bytes() + download.get_copied_bytes();
            let has_progress = std::mem::replace(&mut total_bytes, copied_bytes) != copied_bytes;
            let has_new_failure =
                timeout > FAILED_IDLE_TIMEOUT && (upload.has_failed() || download.has_failed());
            if has_new_failure {
                timeout = FAILED_IDLE_TIMEOUT;
            }
            if has_progress || has_new_failure {
                timer.set_deadline(Instant::now() + timeout);
            }
            timer.poll_expired(cx)
        })
        .await;
        if let Some(log_record) = &mut self.log_record {
            log_record.body_bytes = download.get_copied_bytes();
        }
    }
}
