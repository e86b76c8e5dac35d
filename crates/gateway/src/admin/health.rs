//! Health checks: liveness (`/livez`), readiness (`/readyz`) and dependency health (`/healthz`).

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use axum::Json;
use axum::extract::State;
use http::StatusCode;
use seawall_api::{DependencyHealth, DependencyStatus};

use super::{AdminContext, AdminState};
use crate::runtime_config::RuntimeConfig;

pub(super) async fn check_liveness(State(admin): AdminContext) -> (StatusCode, String) {
    let is_live = admin.shared.are_workers_responsive();
    build_probe_response((!is_live).then(|| "a worker is unresponsive".into()))
}

pub(super) async fn check_readiness(State(admin): AdminContext) -> (StatusCode, String) {
    build_probe_response(get_unready_reason(&admin))
}

pub(super) async fn check_dependencies(
    State(admin): AdminContext,
) -> (StatusCode, Json<DependencyHealth>) {
    let statuses = collect_dependency_statuses(&admin.shared.get_runtime_config());
    let is_healthy = statuses.values().all(|status| status.up);
    (to_status_code(is_healthy), Json(DependencyHealth { is_healthy, dependencies: statuses }))
}

/// Returns `None` if the gateway is ready.
pub(super) fn get_unready_reason(admin: &AdminState) -> Option<String> {
    if !admin.is_ready.load(Relaxed) {
        return Some("starting or draining".into());
    }
    let runtime_config = admin.shared.get_runtime_config();
    runtime_config
        .dependencies
        .iter()
        .find(|dependency| dependency.blocks_readiness())
        .map(|dependency| format!("{} is down", dependency.name))
}

pub(super) fn collect_dependency_statuses(
    runtime_config: &RuntimeConfig,
) -> BTreeMap<String, DependencyStatus> {
    let dependencies = runtime_config.dependencies.iter();
    dependencies.map(|dependency| (dependency.name.clone(), dependency.get_status())).collect()
}

fn build_probe_response(failure_reason: Option<String>) -> (StatusCode, String) {
    let status = to_status_code(failure_reason.is_none());
    (status, failure_reason.unwrap_or_else(|| "ok".into()) + "\n")
}

fn to_status_code(is_healthy: bool) -> StatusCode {
    if is_healthy { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
}
