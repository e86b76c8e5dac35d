//! The dashboard's static assets, its data endpoint and its login links.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use axum::extract::{DefaultBodyLimit, RawQuery, State};
use axum::routing::{get, post};
use axum::{Json, Router};
use http::{StatusCode, header};
use parking_lot::Mutex;
use seawall_api::{ButtonRequest, ButtonResponse, CacheUsage, LoginLink, NamedJobStatus, Overview};

use tokio::sync::mpsc;
use tokio::time::Instant;

use super::{AdminContext, AdminState, access_control, status, streaming};

struct Asset {
    path: &'static str,
    content_type: &'static str,
    body: &'static str,
}

const HTML: &str = "text/html; charset=utf-8";
const CSS: &str = "text/css; charset=utf-8";
const JAVASCRIPT: &str = "text/javascript; charset=utf-8";

macro_rules! script {
    ($name:literal) => {
        Asset { path: concat!("/", $name), content_type: JAVASCRIPT, body: include_str!($name) }
    };
}

const ASSETS: [Asset; 10] = [
    Asset { path: "/", content_type: HTML, body: include_str!("index.html") },
    Asset { path: "/style.css", content_type: CSS, body: include_str!("style.css") },
    script!("app.js"),
    script!("changes.js"),
    script!("chart.js"),
    script!("dom.js"),
    script!("findings.js"),
    script!("panels.js"),
    script!("session.js"),
    script!("widgets.js"),
];

/// Forbids cross-origin resources, markup parsed from strings (Trusted Types), and framing.
const CONTENT_SECURITY_POLICY: &str = "default-src 'self'; img-src data:; base-uri 'none'; \
    form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'";

const LOGIN_CODE_TTL: Duration = Duration::from_mins(10);
/// `/login` is unauthenticated, so its request body must use little memory.
const MAX_LOGIN_BODY_BYTES: usize = 1024;
const MAX_LOGIN_CODES: usize = 64;
const MAX_OVERVIEW_EVENTS: usize = 50;
const MAX_OVERVIEW_CHANGES: usize = 10;

struct LoginCode {
    code: String,
    expires_at: Instant,
}

/// Buttons that the program which embeds the gateway adds to the dashboard.
struct CustomButtons {
    labels: Vec<String>,
    /// Carries the index of each pressed button.
    press_sender: mpsc::Sender<usize>,
}

#[derive(Default)]
pub(crate) struct Dashboard {
    /// Unused single-use codes, newest first. A link is exposed in terminals and browser history,
    /// so it contains one of these instead of the admin token.
    login_codes: Mutex<VecDeque<LoginCode>>,
    buttons: OnceLock<CustomButtons>,
}

impl Dashboard {
    /// Creates a single-use login link, and returns its path and fragment.
    pub(crate) fn create_login_path(&self) -> String {
        let code = crate::util::system::generate_secret();
        let mut login_codes = self.login_codes.lock();
        login_codes.truncate(MAX_LOGIN_CODES - 1);
        let expires_at = Instant::now() + LOGIN_CODE_TTL;
        login_codes.push_front(LoginCode { code: code.clone(), expires_at });
        format!("/#code={code}")
    }

    /// Only the first call has an effect.
    pub(crate) fn set_buttons(&self, labels: Vec<String>, press_sender: mpsc::Sender<usize>) {
        let _ = self.buttons.set(CustomButtons { labels, press_sender });
    }
}

pub(super) fn build_router() -> Router<Arc<AdminState>> {
    let mut router = Router::new().route(
        "/login",
        post(redeem_login_code).layer(DefaultBodyLimit::max(MAX_LOGIN_BODY_BYTES)),
    );
    for Asset { path, content_type, body } in ASSETS {
        let headers = [
            (header::CONTENT_TYPE, content_type),
            (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
            (header::CACHE_CONTROL, "no-cache"),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        ];
        router = router.route(path, get(async move || (headers, body)));
    }
    router
}

/// Exchanges a login code for the admin token.
async fn redeem_login_code(
    State(admin): AdminContext,
    code: String,
) -> Result<String, (StatusCode, &'static str)> {
    let mut login_codes = admin.dashboard.login_codes.lock();
    let index = login_codes.iter().position(|issued| {
        access_control::constant_time_eq(&issued.code, &code) && Instant::now() < issued.expires_at
    });
    let Some(index) = index else {
        let message = "This link has been used, or is over ten minutes old.";
        return Err((StatusCode::UNAUTHORIZED, message));
    };
    login_codes.remove(index);
    Ok(admin.tokens.admin.clone())
}

pub(super) async fn create_login_link(State(admin): AdminContext) -> Json<LoginLink> {
    Json(LoginLink { link: admin.dashboard.create_login_path() })
}

pub(super) async fn press_button(
    State(admin): AdminContext,
    Json(ButtonRequest { index }): Json<ButtonRequest>,
) -> Result<Json<ButtonResponse>, (StatusCode, &'static str)> {
    let not_found = (StatusCode::NOT_FOUND, "there is no such button\n");
    let buttons = admin.dashboard.buttons.get().ok_or(not_found)?;
    let label = buttons.labels.get(index).ok_or(not_found)?;
    if buttons.press_sender.try_send(index).is_err() {
        return Err((StatusCode::TOO_MANY_REQUESTS, "try again in a moment\n"));
    }
    Ok(Json(ButtonResponse { label: label.clone() }))
}

pub(super) async fn get_overview(
    State(admin): AdminContext,
    RawQuery(query): RawQuery,
) -> Json<Overview> {
    let query = streaming::parse_query(query);
    let after_time = query.get("after").and_then(|text| text.parse().ok()).unwrap_or(0);
    let max_count = query.get("limit").and_then(|text| text.parse().ok()).unwrap_or(usize::MAX);
    let runtime_config = admin.shared.get_runtime_config();
    let status = status::build_status(&admin);
    let l1_usage = runtime_config.l1_cache.get_usage();
    let jobs = runtime_config
        .jobs
        .iter()
        .map(|job| NamedJobStatus { name: job.name.clone(), status: job.get_status() });
    let timeline = admin.traffic_history.list_samples(after_time, max_count);
    let plan_actions = runtime_config.config.plan.iter().map(|(name, plan)| {
        (name.to_string(), plan.actions.iter().map(|action| action.to_string()).collect())
    });
    let history = admin.override_manager.get_history().into_iter().rev().take(MAX_OVERVIEW_CHANGES);
    let mut events = admin.events.list_recent(MAX_OVERVIEW_EVENTS);
    events.reverse();
    let fleet = admin.traffic_history.fleet_heartbeats.lock().clone();
    let buttons = admin.dashboard.buttons.get().map(|buttons| buttons.labels.clone());
    Json(Overview {
        status,
        timeline,
        events,
        fleet,
        jobs: jobs.collect(),
        plans: runtime_config.config.plan.keys().map(ToString::to_string).collect(),
        plan_actions: plan_actions.collect(),
        history: history.collect(),
        cache: runtime_config.has_cache.then_some(CacheUsage {
            entry_count: l1_usage.entry_count,
            used_bytes: l1_usage.used_bytes,
        }),
        buttons: buttons.unwrap_or_default(),
    })
}
