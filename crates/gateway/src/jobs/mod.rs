//! Work that runs on only one process of a fleet: scheduled jobs, and `seawall lead`.

mod history;
mod leader_election;
mod schedule;
mod scheduler;
mod supervised_process;
mod supervisor;
#[cfg(test)]
mod tests;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use http::{HeaderValue, Request, header};
use parking_lot::Mutex;
use seawall_policy::refusal::Refusal;
use seawall_wire::BoxError;

use self::history::RunHistory;
pub(crate) use self::history::RunOutcome;
pub use self::leader_election::{parse_lease_duration, run_as_leader};
use self::schedule::Schedule;
pub use self::supervisor::run_supervisor;
use crate::config::job as config;
use crate::config::{Diagnostic, RequestTarget, SpannedValue};

/// The reason why a subrequest produced no complete upstream response.
#[derive(Debug, thiserror::Error)]
pub(crate) enum SubrequestError {
    #[error("{}", .0.label().replace('_', " "))]
    Refused(Refusal),
    #[error("route {route_name} has no upstream")]
    NoUpstream { route_name: Arc<str> },
    #[error("route {route_name} has no cache")]
    NoCache { route_name: Arc<str> },
    #[error("the response body was truncated: {0}")]
    TruncatedBody(#[source] BoxError),
    #[error("the response came from a fallback")]
    Degraded,
}

pub(crate) struct Job {
    pub name: String,
    schedule: Schedule,
    timeout: Duration,
    action: JobAction,
    /// Preserved across reloads.
    history: Arc<Mutex<RunHistory>>,
}

enum JobAction {
    Subrequests(Vec<JobSubrequest>),
    Command { argv: Vec<String>, working_directory: PathBuf },
}

/// A request that a job sends through the gateway's own routes.
#[derive(Clone, Debug)]
pub(crate) enum JobSubrequest {
    Request(Request<String>),
    /// Cache warming: the response replaces the cached one.
    Warm(Request<String>),
}

impl Job {
    /// Commands run in `directory`. The job keeps the run history of `previous`.
    pub(crate) fn build(
        name: &str,
        settings: &SpannedValue<config::JobConfig>,
        directory: &Path,
        previous: Option<&Self>,
    ) -> Result<Self, Diagnostic> {
        Ok(Self {
            name: name.into(),
            schedule: Schedule::build(settings)?,
            timeout: settings.timeout.0,
            action: JobAction::build(settings, directory)?,
            history: previous.map(|previous| previous.history.clone()).unwrap_or_default(),
        })
    }
}

impl JobAction {
    fn build(
        settings: &SpannedValue<config::JobConfig>,
        directory: &Path,
    ) -> Result<Self, Diagnostic> {
        if let Some(host) = settings.host.as_ref().filter(|host| host.0.starts_with('*')) {
            return Err(
                host.to_diagnostic("a job's `host` cannot be a wildcard", "remove the `*.`")
            );
        }
        let host = settings.host.as_ref().and_then(|host| HeaderValue::from_str(&host.0).ok());
        let build_get_request = |RequestTarget(path): &RequestTarget| {
            let mut request = Request::new(String::new());
            *request.uri_mut() = path.clone().into();
            request.headers_mut().extend(host.clone().map(|host| (header::HOST, host)));
            request
        };
        match (&settings.request, &settings.warm[..], &settings.command[..]) {
            (Some(request_config), [], []) => {
                let mut request =
                    build_get_request(&request_config.path).map(|_| request_config.body.clone());
                *request.method_mut() = request_config.method.0.clone();
                let headers = request_config.headers.iter();
                request
                    .headers_mut()
                    .extend(headers.map(|(name, value)| (name.to_header_name(), value.0.clone())));
                Ok(Self::Subrequests(vec![JobSubrequest::Request(request)]))
            }
            (None, paths @ [_, ..], []) => Ok(Self::Subrequests(
                paths.iter().map(build_get_request).map(JobSubrequest::Warm).collect(),
            )),
            (None, [], argv @ [_, ..]) => Ok(Self::Command {
                argv: argv.into(),
                working_directory: Path::new(".").join(directory),
            }),
            _ => Err(settings.to_diagnostic(
                "a job needs exactly one action",
                "set one of `request`, `warm` and `command`",
            )),
        }
    }
}
