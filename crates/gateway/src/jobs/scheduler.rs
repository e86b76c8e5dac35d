//! The job scheduler: claims each tick with a lease, and executes the job's action.

use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use http::StatusCode;
use seawall_policy::tick::Tick;
use seawall_store::lease::{self, AcquireError, Lease, LeaseGuard, Lost};
use seawall_store::redis::Redis;
use seawall_store::{EmbeddedStore, clock};
use tokio::time::{Instant, sleep, timeout};

use super::history::RunOutcome;
use super::supervised_process::SupervisedProcess;
use super::supervisor::ExitReason;
use super::{Job, JobAction, JobSubrequest, SubrequestError};
use crate::util::clock::to_timestamp;

/// Timers ignore wall clock adjustments, so the scheduler reads the wall clock at least this often.
const MAX_SLEEP: Duration = Duration::from_secs(10);

/// Sends a subrequest, and returns the response status once the body has been read.
pub(crate) trait SubrequestHandler:
    AsyncFn(JobSubrequest) -> Result<StatusCode, SubrequestError> + Clone + 'static
{
}

impl<F: AsyncFn(JobSubrequest) -> Result<StatusCode, SubrequestError> + Clone + 'static>
    SubrequestHandler for F
{
}

struct RunResult {
    outcome: RunOutcome,
    detail: String,
}

impl RunResult {
    fn new(outcome: RunOutcome, detail: String) -> Self {
        Self { outcome, detail }
    }
}

impl Job {
    /// Schedules runs until the future is dropped. Each run is a separate task with its own clone
    /// of `handler`, so a reload does not cancel it.
    pub(crate) async fn run_scheduler(
        self: Arc<Self>,
        redis: Option<Redis>,
        store: Arc<EmbeddedStore>,
        handler: impl SubrequestHandler,
    ) {
        let name = format!("job:{}", self.name);
        let lease = match redis {
            Some(redis) => Lease::with_redis(&redis, &name, lease::DEFAULT_TTL),
            None => Lease::with_embedded_store(store, &name, lease::DEFAULT_TTL),
        };
        loop {
            let now = clock::read_wall_clock();
            let tick = self.schedule.get_tick(now);
            if tick.may_start(now) && self.history.lock().last_tick < tick.scheduled_at {
                self.history.lock().last_tick = tick.scheduled_at;
                tokio::task::spawn_local(self.clone().claim_tick(
                    tick,
                    lease.clone(),
                    handler.clone(),
                ));
            }
            sleep((tick.next_at - now).min(MAX_SLEEP)).await;
        }
    }

    async fn claim_tick(
        self: Arc<Self>,
        tick: Tick,
        lease: Lease,
        handler: impl SubrequestHandler,
    ) {
        let started_at = Instant::now();
        let result = match lease
            .claim_tick(tick.scheduled_at, || tick.may_start(clock::read_wall_clock()))
            .await
        {
            Ok(lease_guard) => {
                self.history.lock().running_count += 1;
                let result = self.execute_action(tick, &lease_guard, handler).await;
                lease_guard.release().await;
                self.history.lock().running_count -= 1;
                result.unwrap_or_else(|lost| RunResult::new(RunOutcome::Failed, lost.to_string()))
            }
            Err(lease::LeaseError::Denied(AcquireError::TickClaimed)) => return,
            Err(lease::LeaseError::Denied(AcquireError::HeldByOther)) => {
                RunResult::new(RunOutcome::Skipped, "the previous run is still in progress".into())
            }
            Err(error) => RunResult::new(RunOutcome::Missed, error.to_string()),
        };
        self.history.lock().record_run(
            tick.scheduled_at,
            result.outcome,
            result.detail,
            started_at.elapsed(),
        );
    }

    async fn execute_action(
        &self,
        tick: Tick,
        lease_guard: &LeaseGuard,
        handler: impl SubrequestHandler,
    ) -> Result<RunResult, Lost> {
        let timeout_result = RunResult::new(
            RunOutcome::TimedOut,
            format!("stopped after timeout={:?}", self.timeout),
        );
        let (argv, working_directory) = match &self.action {
            JobAction::Command { argv, working_directory } => (argv, working_directory),
            JobAction::Subrequests(subrequests) => {
                let send_all = send_subrequests(subrequests, lease_guard.fencing_token(), handler);
                let result = lease_guard.run_while_held(timeout(self.timeout, send_all)).await?;
                return Ok(result.unwrap_or(timeout_result));
            }
        };
        let spawn = SupervisedProcess::spawn(
            argv.iter().map(Into::into).collect(),
            lease_guard,
            |command| {
                command
                    .current_dir(working_directory)
                    .stdin(Stdio::null())
                    .stdout(std::io::stderr());
                command.env("SEAWALL_TICK", to_timestamp(tick.scheduled_at).to_string());
            },
        );
        let mut child = match spawn.await {
            Ok(child) => child,
            Err(error) => {
                return Ok(RunResult::new(RunOutcome::Failed, format!("cannot start: {error}")));
            }
        };
        let Ok(exit_reason) = timeout(self.timeout, child.wait()).await else {
            child.kill().await;
            return Ok(timeout_result);
        };
        let outcome = if exit_reason == ExitReason::Exited(0) {
            RunOutcome::Succeeded
        } else {
            RunOutcome::Failed
        };
        Ok(RunResult::new(outcome, exit_reason.to_string()))
    }
}

/// Sends `subrequests` sequentially, so that cache warming causes no load spike. A failure does not
/// stop the rest. Returns the first failure, or else the last success.
async fn send_subrequests(
    subrequests: &[JobSubrequest],
    fencing_token: u64,
    handler: impl SubrequestHandler,
) -> RunResult {
    let mut result = RunResult::new(RunOutcome::Succeeded, String::new());
    for mut subrequest in subrequests.iter().cloned() {
        if let JobSubrequest::Request(request) = &mut subrequest {
            request.headers_mut().insert("seawall-fence", fencing_token.into());
        }
        let (JobSubrequest::Request(request) | JobSubrequest::Warm(request)) = &subrequest;
        let path = request.uri().path().to_owned();
        let latest_result = match handler(subrequest).await {
            Ok(status) if status.is_success() => {
                RunResult::new(RunOutcome::Succeeded, format!("{path}: {status}"))
            }
            Ok(status) => RunResult::new(RunOutcome::Failed, format!("{path}: {status}")),
            Err(error) => RunResult::new(RunOutcome::Failed, format!("{path}: {error}")),
        };
        if result.outcome == RunOutcome::Succeeded {
            result = latest_result;
        }
    }
    result
}
