//! Handlers for `/api/faults` and `/api/drills`.

use axum::Json;
use axum::extract::State;
use seawall_api::{
    AuditedRequest, DrillStatus, EmptyResponse, InjectFaultResponse, RemoveFaultRequest,
    RemoveFaultResponse,
};

use super::AdminContext;
use super::api::ApiResult;
use crate::control::fault_injector::DrillResult;
use crate::control::fault_spec::FaultSpec;

pub(super) async fn list_drills(State(admin): AdminContext) -> Json<DrillStatus> {
    Json(admin.fault_injector.get_status())
}

pub(super) async fn inject_fault(
    State(admin): AdminContext,
    Json(request): Json<AuditedRequest<FaultSpec>>,
) -> ApiResult<InjectFaultResponse> {
    admin.fault_injector.inject_fault(request.change).map(Json)
}

pub(super) async fn remove_fault(
    State(admin): AdminContext,
    Json(request): Json<AuditedRequest<RemoveFaultRequest>>,
) -> Json<RemoveFaultResponse> {
    Json(RemoveFaultResponse { was_active: admin.fault_injector.remove_fault(&request.change.id) })
}

pub(super) async fn record_result(
    State(admin): AdminContext,
    Json(request): Json<AuditedRequest<DrillResult>>,
) -> ApiResult<EmptyResponse> {
    admin.fault_injector.record_result(request.change).map(|()| Json(EmptyResponse {}))
}
