//! Sends one request, with retries, and records its result.

use std::time::Duration;

use http::StatusCode;
use http_body_util::{BodyExt, Full};
use seawall_wire::{DeadlineTimer, Error, RequestBody, RequestHead};
use tokio::time::{Instant, sleep};

use super::FailureKind;
use super::worker::Worker;
use crate::scenario::Request;

/// Client libraries do not use a longer backoff.
const MAX_BACKOFF: Duration = Duration::from_secs(30);

/// Result of a request's last attempt.
pub(super) struct AttemptResult {
    pub result: Result<StatusCode, FailureKind>,
    pub finished_at: Instant,
}

impl Worker {
    /// Measures latency from `scheduled_at` to the end of the last attempt. The timeout applies to
    /// each attempt separately. Retries use exponential backoff with full jitter.
    pub(super) async fn send_with_retries(
        &self,
        request: &Request,
        scheduled_at: Instant,
        mut now: Instant,
        timer: &mut DeadlineTimer,
    ) -> AttemptResult {
        let max_attempts = self.state.retry_policy.map_or(1, |policy| policy.attempts.get());
        let mut backoff = self.state.retry_policy.map_or(Duration::ZERO, |policy| policy.backoff);
        let mut attempt = 1;
        loop {
            timer.set_deadline(now + self.state.timeout);
            let result = tokio::select! {
                biased;
                result = self.send_attempt(request, now) => {
                    result.map_err(|error| self.record_error(&error))
                }
                () = &mut *timer => Err(FailureKind::Timeout),
            };
            now = Instant::now();
            if attempt == max_attempts || result.is_ok_and(|status| !is_retryable(status)) {
                self.stats.lock().record_result(result, now - scheduled_at);
                return AttemptResult { result, finished_at: now };
            }
            self.stats.lock().unsent_count += u64::from(result.is_err_and(FailureKind::is_unsent));
            backoff = backoff.min(MAX_BACKOFF);
            sleep(backoff.mul_f64(fastrand::f64())).await;
            self.stats.lock().retry_count += 1;
            attempt += 1;
            backoff *= 2;
            now = Instant::now();
        }
    }

    async fn send_attempt(&self, request: &Request, now: Instant) -> Result<StatusCode, Error> {
        let request_head = RequestHead {
            protocol: self.state.target.protocol,
            host: request.headers.get_host(),
            headers: &request.headers.0,
            ..RequestHead::new(&request.method, &request.target)
        };
        let create_body = || {
            let body = Full::new(request.body.clone()?).map_err(Into::into);
            Some(Box::pin(body) as RequestBody)
        };
        let mut may_resend = true;
        let (response_head, body) = loop {
            match self.pool.send(&request_head, create_body(), now).await {
                // Servers close keep-alive connections in normal operation.
                Err(Error::Unsent) if may_resend => may_resend = false,
                response => break response?.into_parts(),
            }
        };
        seawall_wire::recycle_headers(response_head.headers);
        if let Err(mut body) = body.try_into_bytes() {
            while body.frame().await.transpose()?.is_some() {
                // Yields, so that a body that is always ready cannot starve the timeout.
                tokio::task::coop::consume_budget().await;
            }
        }
        Ok(response_head.status)
    }

    fn record_error(&self, error: &Error) -> FailureKind {
        self.stats.lock().first_error.get_or_insert_with(|| error.to_string());
        FailureKind::from_error(error)
    }
}

fn is_retryable(status: StatusCode) -> bool {
    status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS
}
