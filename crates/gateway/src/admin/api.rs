//! The list of operations under `/api`, and the handlers that have no module of their own.

use std::sync::Arc;

use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::{Json, Router};
use http::StatusCode;
use seawall_api::{
    AccessLogEntry, AlertList, AuditLog, AuditedRequest, ButtonRequest, ChangeResponse, DeadLetter,
    DeadLetterList, DeliveryState, EventList, JobList, LoginLinkRequest, OpenApiDocument,
    PurgeRequest, ReloadRequest, RemoveFaultRequest, ResolveDeadLettersRequest, Resource, Status,
    Switches, TestReceiversRequest, TestReceiversResponse, UndoRequest,
};
use seawall_store::spool::RecordState;

use super::openapi::{self, Operation, define_get, define_post, define_stream};
use super::{AdminContext, AdminState, dashboard, drills, status, streaming, top};
use crate::config::OverrideAction;
use crate::control::override_manager::{AdminError, AuditInfo, SetOverrideRequest};
use crate::proxy::cache;

/// Maximum number of dead-lettered writes in one response.
const MAX_LISTED_WRITES: usize = 1000;

/// Paths that the read-only token may GET. The other paths expose data that clients sent.
pub(super) const READ_TOKEN_PATHS: [&str; 3] =
    [Switches::PATH, Status::PATH, OpenApiDocument::PATH];

type UnsetOverrideRequest = seawall_api::UnsetOverrideRequest<OverrideAction>;

fn list_operations() -> Vec<Operation> {
    vec![
        define_get(
            "Routes, upstreams, rate limits, hot keys and active overrides",
            &[],
            status::get_status,
        ),
        define_get(
            "The top callers and request classes of the last minute",
            &[],
            top::get_top_usage,
        ),
        define_get("Recent state changes", &[], list_events),
        define_get(
            "The audit log: recent changes by operators, with author, time and reason",
            &[],
            get_audit_log,
        ),
        define_get(
            "The ratio of callers for whom each switch is off; long-polls while the version is \
             `after`",
            &["after"],
            streaming::watch_switches,
        ),
        define_stream::<AccessLogEntry, _>(
            "Completed requests as JSON lines; each parameter filters that field by prefix",
            streaming::TAIL_FIELDS,
            streaming::tail_access_log,
        ),
        define_get("Each job's next tick, and its recent runs on this gateway", &[], list_jobs),
        define_get("Firing alerts, and the notification state of each receiver", &[], list_alerts),
        define_post::<TestReceiversRequest, _>(
            "Send each receiver a test message that raises no alert",
            test_receivers,
        ),
        define_get(
            "The status and the dashboard's data, with the last `limit` samples after the Unix time \
             `after`",
            &["after", "limit"],
            dashboard::get_overview,
        ),
        define_post::<LoginLinkRequest, _>(
            "Create a single-use login link for the dashboard",
            dashboard::create_login_link,
        ),
        define_post::<ButtonRequest, _>("Press a button of the demo", dashboard::press_button),
        define_get("Dead-lettered deferred writes", &[], list_dead_letters),
        define_get("This document", &[], get_openapi_document),
        define_post::<SetOverrideRequest, _>("Set an override", set_override),
        define_post::<UnsetOverrideRequest, _>("Unset an override", unset_override),
        define_post::<UndoRequest, _>("Undo a change", undo_change),
        define_post::<ReloadRequest, _>("Reload this gateway's config file", reload_config),
        define_post::<PurgeRequest, _>("Purge the cache", purge_cache),
        define_post::<ResolveDeadLettersRequest, _>(
            "Retry or drop dead-lettered writes",
            resolve_dead_letters,
        ),
        define_get("Recent drill results and active faults", &[], drills::list_drills),
        define_post::<crate::control::fault_injector::DrillResult, _>(
            "Record a drill result",
            drills::record_result,
        ),
        define_post::<crate::control::fault_spec::FaultSpec, _>(
            "Inject or renew a fault",
            drills::inject_fault,
        ),
        define_post::<RemoveFaultRequest, _>("Remove a fault", drills::remove_fault),
    ]
}

pub(super) fn build_router() -> Router<Arc<AdminState>> {
    let mut router = Router::new();
    for operation in list_operations() {
        router = router.route(operation.path, operation.handler);
    }
    router
}

async fn get_openapi_document(_: AdminContext) -> Json<OpenApiDocument> {
    Json(openapi::build_document(list_operations()))
}

pub(super) type ApiResult<T> = Result<Json<T>, AdminError>;

impl IntoResponse for AdminError {
    fn into_response(self) -> Response {
        let is_server_error = matches!(self, Self::Store(_) | Self::Spool(_));
        let status =
            if is_server_error { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::BAD_REQUEST };
        (status, format!("{self}\n")).into_response()
    }
}

async fn list_events(State(admin): AdminContext) -> Json<EventList> {
    Json(EventList { events: admin.events.list_recent(usize::MAX) })
}

async fn list_jobs(State(admin): AdminContext) -> Json<JobList> {
    let runtime_config = admin.shared.get_runtime_config();
    let jobs = runtime_config.jobs.iter().map(|job| (job.name.clone(), job.get_status())).collect();
    Json(JobList { jobs })
}

async fn list_alerts(State(admin): AdminContext) -> Json<AlertList> {
    let firing = admin.alerts.list_firing();
    let receivers = admin.shared.get_runtime_config().alert_receivers.list_statuses();
    Json(AlertList { firing, receivers })
}

async fn test_receivers(State(admin): AdminContext) -> Json<TestReceiversResponse> {
    let receivers = admin.shared.get_runtime_config().alert_receivers.send_test_messages().await;
    Json(TestReceiversResponse { receivers })
}

async fn get_audit_log(State(admin): AdminContext) -> Json<AuditLog> {
    Json(AuditLog { entries: admin.override_manager.get_history() })
}

async fn set_override(
    State(admin): AdminContext,
    Json(AuditedRequest { audit_info, change }): Json<AuditedRequest<SetOverrideRequest>>,
) -> ApiResult<ChangeResponse> {
    admin.override_manager.set_override(change, &audit_info).await.map(Json)
}

async fn unset_override(
    State(admin): AdminContext,
    Json(AuditedRequest { audit_info, change }): Json<AuditedRequest<UnsetOverrideRequest>>,
) -> ApiResult<ChangeResponse> {
    admin.override_manager.unset_override(&change.action, &audit_info).await.map(Json)
}

async fn undo_change(
    State(admin): AdminContext,
    Json(AuditedRequest { audit_info, change }): Json<AuditedRequest<UndoRequest>>,
) -> ApiResult<ChangeResponse> {
    admin.override_manager.undo_change(change.id.as_deref(), &audit_info).await.map(Json)
}

async fn reload_config(
    State(admin): AdminContext,
    Json(AuditedRequest { audit_info, .. }): Json<AuditedRequest<ReloadRequest>>,
) -> ApiResult<ChangeResponse> {
    let (result_sender, result_receiver) = tokio::sync::oneshot::channel();
    if let Some(reload_sender) = admin.reload_sender.get() {
        let _ = reload_sender.send(result_sender).await;
    } else {
        drop(result_sender);
    }
    let result = result_receiver.await.map_err(|_| AdminError::InvalidRequest {
        message: "this gateway is stopping, or is a demo".into(),
        help: "it does not reload".into(),
    })?;
    result.map_err(AdminError::ReloadRejected)?;
    record_operation(&admin, "reload the config".into(), &audit_info).await
}

async fn purge_cache(
    State(admin): AdminContext,
    Json(AuditedRequest { audit_info, change }): Json<AuditedRequest<PurgeRequest>>,
) -> ApiResult<ChangeResponse> {
    let result =
        cache::purge_entries(&change, &admin.shared.get_runtime_config(), &admin.shared.stores)
            .await;
    let is_confirmed = result.map_err(|error| AdminError::InvalidRequest {
        message: "nothing was purged".into(),
        help: error.to_string(),
    })?;
    let text = format!("purge {}", cache::describe_purge(&change));
    let mut response = record_operation(&admin, text, &audit_info).await?;
    response.is_confirmed = is_confirmed;
    Ok(response)
}

async fn record_operation(
    admin: &AdminState,
    text: String,
    audit_info: &AuditInfo,
) -> ApiResult<ChangeResponse> {
    admin.override_manager.record_operation(text, audit_info).await.map(Json)
}

async fn list_dead_letters(State(admin): AdminContext) -> ApiResult<DeadLetterList> {
    let spool = &admin.shared.stores.spool;
    let records = spool.list_dead_letters(MAX_LISTED_WRITES).await?;
    let writes = records.into_iter().map(|record| DeadLetter {
        sequence_number: record.sequence_number,
        received_at: jiff::Timestamp::from_nanosecond(record.received_at_nanos.into()).ok(),
        route: record.route,
        summary: record.summary,
        state: to_delivery_state(record.state),
        last_status: record.last_status,
        attempt_count: record.attempt_count,
    });
    Ok(Json(DeadLetterList {
        counts: status::count_deferred_writes(&admin),
        writes: writes.collect(),
    }))
}

fn to_delivery_state(state: RecordState) -> DeliveryState {
    match state {
        RecordState::Waiting => DeliveryState::Waiting,
        RecordState::Sending => DeliveryState::Sending,
        RecordState::Delivered => DeliveryState::Delivered,
        RecordState::Rejected => DeliveryState::Rejected,
        RecordState::Failed => DeliveryState::Failed,
        RecordState::InDoubt => DeliveryState::InDoubt,
        RecordState::Dropped => DeliveryState::Dropped,
    }
}

async fn resolve_dead_letters(
    State(admin): AdminContext,
    Json(AuditedRequest { audit_info, change }): Json<AuditedRequest<ResolveDeadLettersRequest>>,
) -> ApiResult<ChangeResponse> {
    let verb = if change.should_retry { "retry" } else { "drop" };
    let selection =
        change.sequence_numbers.as_ref().map(|numbers| format!(" {numbers:?}")).unwrap_or_default();
    match admin
        .shared
        .stores
        .spool
        .resolve_dead_letters(change.sequence_numbers, change.should_retry)
        .await?
    {
        0 => Err(AdminError::InvalidRequest {
            message: format!("found no dead-lettered writes{selection}"),
            help: "see `seawall ctl deferred`".into(),
        }),
        write_count => {
            let text = format!("{verb} {write_count} deferred writes{selection}");
            record_operation(&admin, text, &audit_info).await
        }
    }
}

#[test]
fn every_operation_has_a_response_schema_with_its_properties() {
    let document = openapi::build_document(list_operations());
    assert_eq!(document.paths.len(), list_operations().len(), "two operations share a path");
    for (path, item) in &document.paths {
        let operation = item.get("get").unwrap_or(&item["post"]);
        let schema = &operation["responses"]["200"]["content"]["application/json"]["schema"];
        let is_empty_response = schema["title"] == "EmptyResponse";
        assert!(schema["properties"].is_object() || is_empty_response, "{path}: {schema}");
    }
}
