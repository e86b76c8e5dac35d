//! `seawall ctl`: command-line client of the admin API.

mod arguments;
mod findings;
mod format;
mod top;

use std::io::Write;
use std::path::Path;

use seawall_api::{
    AccessLogEntry, AuditInfo, AuditedRequest, ChangeResponse, Command, LoginLink, OverrideAction,
    PurgeRequest, ReloadRequest, ResolveDeadLettersRequest, Resource, SetOverrideRequest,
    UndoRequest, UnsetOverrideRequest, parse_response,
};
use seawall_gateway::DEFAULT_CONFIG_FILE;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::admin_client::AdminClient;
use crate::arguments::create_usage_error;
pub(crate) use arguments::CtlArguments;
use arguments::{CtlCommand, DeferredCommand, PlanCommand};

/// Parses a response body, and formats it for the terminal.
type FormatFn = Box<dyn Fn(&Value) -> anyhow::Result<String>>;

enum ApiRequest {
    /// A POST if there is a `body`, and a GET otherwise.
    Json {
        path: &'static str,
        body: Option<Value>,
        format_response: FormatFn,
    },
    Tail {
        filter: Vec<(String, String)>,
    },
    DashboardLink,
}

pub(crate) async fn run(out: &mut impl Write, arguments: CtlArguments) -> anyhow::Result<()> {
    let request = build_request(&arguments);
    let sets_override =
        matches!(request, ApiRequest::Json { path, .. } if path == <SetOverrideRequest>::PATH);
    if arguments.ttl.is_some() && !sets_override {
        return Err(create_usage_error(
            "--for sets the TTL of an override, but this command sets no override",
        ));
    }
    let default_file = Some(Path::new(DEFAULT_CONFIG_FILE))
        .filter(|file| arguments.admin.is_none() && file.is_file());
    let client = AdminClient::discover(
        arguments.config.as_deref().or(default_file),
        arguments.admin.clone(),
    )?;
    let text = match request {
        ApiRequest::Tail { filter } => loop {
            let print_line = |line: &[u8]| {
                if arguments.json {
                    return Ok(out.write_all(line)?);
                }
                let entry = parse_response(AccessLogEntry::PATH, &serde_json::from_slice(line)?)?;
                Ok(writeln!(out, "{}", format::format_access_log_entry(&entry))?)
            };
            client.stream_lines(AccessLogEntry::PATH, &filter, print_line).await?;
        },
        ApiRequest::DashboardLink => {
            let link = client.create_dashboard_link().await?;
            if arguments.json {
                serde_json::to_string(&LoginLink { link })?
            } else {
                format::format_text(&link)
            }
        }
        ApiRequest::Json { path, body, format_response } => {
            let response = client.request_json(path, body.as_ref()).await?;
            if arguments.json { response.to_string() } else { format_response(&response)? }
        }
    };
    Ok(writeln!(out, "{text}")?)
}

fn build_request(arguments: &CtlArguments) -> ApiRequest {
    let set_override = |action: OverrideAction| {
        build_post(arguments, SetOverrideRequest { action, ttl: arguments.ttl.as_deref() })
    };
    let unset_override = |kind: &str, target: &str| {
        build_post(arguments, UnsetOverrideRequest { action: OverrideAction::new(kind, target) })
    };
    let set_flag = |kind: &str, target: &str| set_override(OverrideAction::new(kind, target));
    let set_ratio = |kind: &str, target: &str, ratio: Option<&str>| {
        set_override(OverrideAction {
            ratio: ratio.map(String::from),
            ..OverrideAction::new(kind, target)
        })
    };
    let get_drain_action = |is_zone: bool| if is_zone { "drain-zone" } else { "drain" };
    let resolve_writes = |should_retry: bool, numbers: &[u64]| {
        let sequence_numbers = (!numbers.is_empty()).then(|| numbers.to_vec());
        build_post(arguments, ResolveDeadLettersRequest { should_retry, sequence_numbers })
    };
    match &arguments.command {
        CtlCommand::Status => build_get(format::format_status),
        CtlCommand::Reload => build_post(arguments, ReloadRequest {}),
        CtlCommand::Top => build_get(top::format_top_usage),
        CtlCommand::Events => build_get(format::format_events),
        CtlCommand::Jobs => build_get(format::format_jobs),
        CtlCommand::History => build_get(format::format_history),
        CtlCommand::Tail { filter } => ApiRequest::Tail { filter: filter.clone() },
        CtlCommand::Open => ApiRequest::DashboardLink,
        CtlCommand::Degrade { route, share } => set_ratio("degrade", route, share.as_deref()),
        CtlCommand::Restore { route } => unset_override("degrade", route),
        CtlCommand::Switch { name, share, reset: false } => {
            set_ratio("switch", name, share.as_deref())
        }
        CtlCommand::Switch { name, .. } => unset_override("switch", name),
        CtlCommand::Plan(PlanCommand::Apply { name }) => set_flag("plan", name),
        CtlCommand::Plan(PlanCommand::Revert { name }) => unset_override("plan", name),
        CtlCommand::Limit { name, rate: Some(rate), burst, .. } => set_override(OverrideAction {
            rate: Some(rate.clone()),
            burst: *burst,
            ..OverrideAction::new("limit", name)
        }),
        CtlCommand::Limit { name, .. } => unset_override("limit", name),
        CtlCommand::Observe { upstream, reset: false } => set_flag("observe", upstream),
        CtlCommand::Observe { upstream, .. } => unset_override("observe", upstream),
        CtlCommand::Deny { address, reset: false } => set_flag("deny", address),
        CtlCommand::Deny { address, .. } => unset_override("deny", address),
        CtlCommand::Drain { name, zone } => set_flag(get_drain_action(*zone), name),
        CtlCommand::Undrain { name, zone } => unset_override(get_drain_action(*zone), name),
        CtlCommand::Canary { route, share: Some(share), .. } => {
            set_ratio("canary", route, Some(share))
        }
        CtlCommand::Canary { route, .. } => unset_override("canary", route),
        CtlCommand::Purge { what: target, prefix, tag } => {
            let request = if *tag {
                PurgeRequest::Tag(target.clone())
            } else if *prefix {
                PurgeRequest::Prefix(target.clone())
            } else {
                PurgeRequest::Url(target.clone())
            };
            build_post(arguments, request)
        }
        CtlCommand::Undo { id } => build_post(arguments, UndoRequest { id: id.clone() }),
        CtlCommand::Deferred { command: None } => build_get(format::format_deferred_writes),
        CtlCommand::Deferred { command: Some(DeferredCommand::Retry(selector)) } => {
            resolve_writes(true, &selector.numbers)
        }
        CtlCommand::Deferred { command: Some(DeferredCommand::Drop(selector)) } => {
            resolve_writes(false, &selector.numbers)
        }
    }
}

fn build_get<R: Resource + DeserializeOwned + 'static>(format: fn(&R) -> String) -> ApiRequest {
    ApiRequest::Json {
        path: R::PATH,
        body: None,
        format_response: Box::new(move |response| Ok(format(&parse_response(R::PATH, response)?))),
    }
}

fn build_post<C>(arguments: &CtlArguments, change: C) -> ApiRequest
where
    C: Command<Response = ChangeResponse> + Serialize,
{
    let user_name =
        ["SUDO_USER", "USER", "LOGNAME"].iter().find_map(|name| std::env::var(name).ok());
    let audit_info = AuditInfo {
        author: arguments.who.clone().or(user_name).unwrap_or_else(|| "ctl".into()),
        reason: arguments.why.clone().unwrap_or_default(),
    };
    let body = serde_json::to_value(AuditedRequest { audit_info, change });
    let path = C::PATH;
    ApiRequest::Json {
        path,
        body: Some(body.expect("every command serializes as a JSON object")),
        format_response: Box::new(move |response| {
            Ok(format::format_change(&parse_response(path, response)?))
        }),
    }
}
