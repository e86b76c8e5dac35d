//! The admin port: health checks, metrics, the API and the dashboard.

mod access_control;
mod api;
mod dashboard;
mod diagnosis;
mod drills;
mod health;
mod history_file;
mod metrics;
mod openapi;
mod status;
mod streaming;
mod top;
mod traffic_history;

use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::extract::{DefaultBodyLimit, State};
use axum::middleware;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use http::StatusCode;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use seawall_store::replicated_map::ReplicatedMap;
use tokio::sync::{Semaphore, mpsc, oneshot};

use crate::alerts::AlertEvaluator;
use crate::control::fault_injector::FaultInjector;
use crate::control::override_manager::OverrideManager;
use crate::sockets::Acceptor;
use crate::state::shared_state::SharedState;
use crate::util::events::EventLog;

/// Further clients wait in the listen backlog.
const MAX_CONNECTIONS: usize = 512;
const MAX_BODY_BYTES: usize = 2 << 20;
const HEADER_READ_TIMEOUT: Duration = Duration::from_secs(5);

/// Covers a whole connection, which carries one request.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(60);

/// Receives the diagnostic of a rejected config.
pub(crate) type ReloadResultSender = oneshot::Sender<Result<(), String>>;

/// State shared by the admin port's handlers.
pub(crate) struct AdminState {
    pub is_ready: AtomicBool,
    pub events: Arc<EventLog>,
    pub override_manager: Arc<OverrideManager>,
    pub alerts: Arc<AlertEvaluator>,
    pub dashboard: dashboard::Dashboard,
    pub diagnosis: diagnosis::Diagnosis,
    /// Unset unless the process handles reloads.
    pub reload_sender: OnceLock<mpsc::Sender<ReloadResultSender>>,
    pub history_file: history_file::HistoryFile,
    traffic_history: traffic_history::TrafficHistory,
    fault_injector: Arc<FaultInjector>,
    shared: Arc<SharedState>,
    tokens: ApiTokens,
}

#[derive(Clone)]
pub(crate) struct ApiTokens {
    pub admin: String,
    /// The read-only token, for applications.
    pub read: String,
}

type AdminContext = State<Arc<AdminState>>;

/// Replaces axum's 413 response, which does not state the limit.
async fn explain_body_limit(response: Response) -> Response {
    if response.status() != StatusCode::PAYLOAD_TOO_LARGE {
        return response;
    }
    let message =
        format!("the request body is too large: the API accepts {} MiB\n", MAX_BODY_BYTES >> 20);
    (response.status(), message).into_response()
}

impl AdminState {
    pub(crate) fn new(
        shared: Arc<SharedState>,
        tokens: ApiTokens,
        replicated_map: ReplicatedMap,
        state_directory: &Path,
    ) -> Self {
        let events = Arc::<EventLog>::default();
        let override_manager =
            Arc::new(OverrideManager::new(replicated_map, shared.clone(), events.clone()));
        Self {
            is_ready: AtomicBool::new(false),
            fault_injector: FaultInjector::new(shared.clone(), events.clone()),
            events,
            override_manager,
            alerts: Arc::default(),
            dashboard: Default::default(),
            diagnosis: Default::default(),
            reload_sender: OnceLock::new(),
            history_file: history_file::HistoryFile::new(state_directory),
            traffic_history: Default::default(),
            shared,
            tokens,
        }
    }

    /// Keep-alive is disabled, so that no client stays connected to a replaced process. Dropping
    /// this future stops accepting; requests in progress complete.
    pub(crate) async fn serve(self: Arc<Self>, acceptor: Acceptor) {
        let router = api::build_router()
            .merge(dashboard::build_router())
            .route("/livez", get(health::check_liveness))
            .route("/readyz", get(health::check_readiness))
            .route("/healthz", get(health::check_dependencies))
            .route("/metrics", get(metrics::get_metrics))
            .fallback(async || {
                (
                    StatusCode::NOT_FOUND,
                    "try /, /livez, /readyz, /healthz, /metrics or /api/status\n",
                )
            })
            .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
            .layer(middleware::map_response(explain_body_limit))
            .layer(middleware::from_fn_with_state(self.clone(), access_control::authorize_request))
            .with_state(self);
        let connection_limit = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        while let Ok(permit) = connection_limit.clone().acquire_owned().await {
            let Ok(socket) = acceptor.accept().await.register() else { continue };
            let connection = hyper::server::conn::http1::Builder::new()
                .timer(TokioTimer::new())
                .header_read_timeout(HEADER_READ_TIMEOUT)
                .keep_alive(false)
                .half_close(true)
                .serve_connection(TokioIo::new(socket), TowerToHyperService::new(router.clone()));
            tokio::task::spawn_local(async move {
                let _ = tokio::time::timeout(CONNECTION_TIMEOUT, connection).await;
                drop(permit);
            });
        }
    }
}
