//! The waiting room stage.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderName, HeaderValue, Method, Response, header};
use seawall_store::waiting_room::EntryDecision;
use serde_json::json;

use super::error_page::{HTML_CONTENT_TYPE, prefers_html, render_page};
use super::{RefusalExt, RequestContext, ResponseBody, rate_limit, round_up_seconds};
use crate::rate_limit::RouteWaitingRoom;
use crate::runtime_config::RequestOutcome;
use crate::util::clock;
use crate::util::request_key;
use seawall_policy::refusal::Refusal;

/// Carries the ticket in both directions, for clients without cookie support.
const TICKET_HEADER: HeaderName = HeaderName::from_static("seawall-ticket");

/// The longest interval between two refreshes of the waiting page.
const MAX_REFRESH_INTERVAL: Duration = Duration::from_secs(20);

pub(super) enum RoomDecision {
    Admit,
    /// The response carries the caller's ticket and queue position.
    Wait(Response<ResponseBody>),
    Reject(Refusal),
}

pub(super) async fn check_admission(
    context: &mut RequestContext,
    room: &RouteWaitingRoom,
) -> RoomDecision {
    let worker_context = context.worker_context.clone();
    let ticket = context.head.headers.get(TICKET_HEADER).map(HeaderValue::as_bytes);
    let ticket = ticket
        .or_else(|| request_key::find_cookie(&context.head, &room.cookie_name))
        .and_then(|bytes| str::from_utf8(bytes).ok());
    let decision = room
        .get_state(&worker_context.stores)
        .check_entry(context.now, &room.policy, context.caller_hash, ticket)
        .await;
    context.now = clock::now();
    if decision != EntryDecision::Admitted {
        rate_limit::refund_tokens(context);
    }
    match decision {
        EntryDecision::Admitted => RoomDecision::Admit,
        EntryDecision::Full { retry_after } => {
            context.set_retry_after(retry_after);
            RoomDecision::Reject(Refusal::RoomFull)
        }
        EntryDecision::Queued { ticket, position, retry_after: wait_time } => {
            let mut response = Refusal::Waiting.into_response(context.info.is_grpc);
            if !context.info.is_grpc {
                set_waiting_body(context, &mut response, &ticket, position, wait_time);
            }
            let max_age_seconds = round_up_seconds(wait_time) + 600;
            let cookie = format!(
                "{}={ticket}; Max-Age={max_age_seconds}; Path=/; HttpOnly; SameSite=Lax",
                room.cookie_name
            );
            context.add_response_header(header::SET_COOKIE, cookie);
            context.add_response_header(TICKET_HEADER, ticket);
            context.set_retry_after(wait_time);
            context.state.outcome.set(RequestOutcome::Refused(Refusal::Waiting));
            RoomDecision::Wait(response)
        }
    }
}

fn set_waiting_body(
    context: &RequestContext,
    response: &mut Response<ResponseBody>,
    ticket: &str,
    position: u64,
    wait_time: Duration,
) {
    let body = if prefers_html(&context.head.headers) {
        response.headers_mut().insert(header::CONTENT_TYPE, HTML_CONTENT_TYPE);
        render_waiting_page(&context.head.method, position, wait_time)
    } else {
        Refusal::Waiting.format_problem_with(
            json!({ "ticket": ticket, "place": position, "retry_after": round_up_seconds(wait_time) }),
        )
    };
    *response.body_mut() = Bytes::from(body).into();
}

/// Only numbers are interpolated, so no HTML escaping is needed.
fn render_waiting_page(method: &Method, position: u64, wait_time: Duration) -> String {
    let wait_seconds = round_up_seconds(wait_time);
    let refresh_seconds = round_up_seconds(wait_time.min(MAX_REFRESH_INTERVAL));
    // A meta refresh is a GET and would lose a form. A reload resubmits the form, so it is delayed
    // until the ticket is due.
    let reload_markup = match *method {
        Method::GET => format!(r#"<meta http-equiv="refresh" content="{refresh_seconds}">"#),
        _ => format!("<script>setTimeout(() => location.reload(), {wait_seconds}000)</script>"),
    };
    let wait_text = match wait_seconds {
        ..=1 => "a second".into(),
        2..120 => format!("{wait_seconds} seconds"),
        _ => format!("{} minutes", wait_seconds.div_ceil(60)),
    };
    let body = format!(
        "<p>Your turn comes in about {wait_text}. \
         Keep this page open: it refreshes itself, and you keep your place.</p>"
    );
    render_page(&format!("You are number {position} in the queue"), &reload_markup, &body)
}
