//! The long-polling and streaming operations of the admin API.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::Json;
use axum::body::Body;
use axum::extract::{RawQuery, State};
use bytes::Bytes;
use http_body_util::channel::Channel;
use seawall_api::Switches;
use seawall_policy::hash;
use serde_json::{Value, json};
use tokio::sync::broadcast::{self, error::RecvError};
use tokio::time::{Instant, timeout_at};

use super::AdminContext;
use crate::config::suggest_name;
use crate::control::override_manager::AdminError;

/// Duration of one long poll or stream, below the admin port's connection timeout. A client repeats
/// the request to continue.
const MAX_REQUEST_DURATION: Duration = Duration::from_secs(30);

/// Number of access log batches by which a slow reader may lag before it misses lines.
const TAIL_CHANNEL_CAPACITY: usize = 16;

/// The access log fields by which `/api/tail` can filter.
pub(super) const TAIL_FIELDS: &[&str] = &[
    "time",
    "client",
    "method",
    "path",
    "protocol",
    "status",
    "bytes",
    "request_bytes",
    "duration_ms",
    "queue_ms",
    "upstream_ms",
    "outcome",
    "host",
    "route",
    "class",
    "endpoint",
    "retried",
    "standing",
    "request_id",
    "trace_id",
    "user_agent",
    "referer",
];

pub(super) fn parse_query(query: Option<String>) -> BTreeMap<String, String> {
    form_urlencoded::parse(query.unwrap_or_default().as_bytes()).into_owned().collect()
}

/// Long poll: responds once the version differs from the `after` parameter, or at the deadline.
pub(super) async fn watch_switches(
    State(admin): AdminContext,
    RawQuery(query): RawQuery,
) -> Json<Switches> {
    let client_version = parse_query(query).remove("after");
    let deadline = Instant::now() + MAX_REQUEST_DURATION;
    loop {
        // Subscribe before reading, so that no change is missed.
        let changed = admin.override_manager.changed.notified();
        let overrides = admin.shared.get_snapshot().overrides;
        let off_ratios: BTreeMap<_, _> = overrides
            .switch_ratios
            .iter()
            .chain(&overrides.degraded_ratios)
            .map(|(name, &ratio)| (name.clone(), ratio))
            .collect();
        // A content hash, so gateways with the same switches report the same version.
        let version = format!("{:016x}", hash::hash_key(json!(off_ratios).to_string().as_bytes()));
        if client_version.as_ref() != Some(&version) || timeout_at(deadline, changed).await.is_err()
        {
            return Json(Switches { version, off_ratios });
        }
    }
}

/// Streams access log lines. Workers format lines for the stream only while it has a subscriber.
pub(super) async fn tail_access_log(
    State(admin): AdminContext,
    RawQuery(query): RawQuery,
) -> Result<Body, AdminError> {
    let mut filter = parse_query(query);
    if let Some(status) = filter.get_mut("status") {
        status.truncate(status.trim_end_matches(['x', 'X', '*']).len());
        if status.len() > 3 || !status.bytes().all(|byte| byte.is_ascii_digit()) {
            return Err(AdminError::InvalidRequest {
                message: format!("no status code starts with {status:?}"),
                help: "write a code such as 503, or a class such as 5xx".into(),
            });
        }
    }
    let (mut body_sender, body) = Channel::<Bytes>::new(1);
    if let Some(name) = filter.keys().find(|name| !TAIL_FIELDS.contains(&name.as_str())) {
        let hint = suggest_name(name, TAIL_FIELDS.iter().copied(), "fields");
        return Err(AdminError::InvalidRequest {
            message: format!("the access log has no field {name:?}"),
            help: hint,
        });
    }
    let batch_sender = admin
        .shared
        .get_snapshot()
        .tail
        .unwrap_or_else(|| broadcast::Sender::new(TAIL_CHANNEL_CAPACITY));
    let mut batch_receiver = batch_sender.subscribe();
    let deadline = Instant::now() + MAX_REQUEST_DURATION;
    admin.shared.publish(|snapshot| snapshot.tail = Some(batch_sender.clone()));
    let matches_filter = move |line: &&[u8]| {
        let record: Value = if filter.is_empty() {
            Value::Null
        } else {
            serde_json::from_slice(line).unwrap_or_default()
        };
        filter.iter().all(|(name, prefix)| match &record[name] {
            Value::Null => false,
            Value::String(text) => text.starts_with(prefix),
            number => number.to_string().starts_with(prefix),
        })
    };
    let relay = async move {
        loop {
            let lines: Vec<u8> = match batch_receiver.recv().await {
                Ok(batch) => batch
                    .split_inclusive(|&byte| byte == b'\n')
                    .filter(&matches_filter)
                    .flatten()
                    .copied()
                    .collect(),
                Err(RecvError::Lagged(_)) => continue,
                Err(RecvError::Closed) => return,
            };
            if body_sender.send_data(lines.into()).await.is_err() {
                return;
            }
        }
    };
    tokio::spawn(async move {
        let _ = timeout_at(deadline, relay).await;
        if batch_sender.receiver_count() == 0 {
            admin.shared.publish(|snapshot| snapshot.tail = None);
        }
    });
    Ok(Body::new(body))
}
