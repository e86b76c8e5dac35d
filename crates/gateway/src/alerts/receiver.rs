//! Sends alert notifications to Alertmanagers and chat webhooks. Each receiver has its own task,
//! off the request path.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use seawall_api::{DeliveredAlert, ReceiverStatus, ReceiverTestResult};
use seawall_policy::Time;
use seawall_policy::diagnosis::Finding;
use serde_json::{Value, json};
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::{Alert, AlertEvaluator, AlertKey, AlertSnapshot};
use crate::config::HttpUrl;
use crate::config::{self, ResourceName};
use crate::util::clock;
use crate::util::http_client::HttpClient;

/// Alerts that start within this interval are sent in one message.
const GROUP_INTERVAL: Duration = Duration::from_secs(1);
const SEND_TIMEOUT: Duration = Duration::from_secs(10);
/// Cap of the exponential backoff after a failed message.
const MAX_BACKOFF: Duration = Duration::from_secs(30);

/// Alertmanager resolves an alert that is not resent within `ALERT_TTL`, such as those of a gateway
/// that has crashed.
const RESEND_INTERVAL: Duration = Duration::from_mins(1);
const ALERT_TTL: Duration = Duration::from_mins(4);

/// Alert lines per chat message. Further alerts are only counted.
const MAX_CHAT_LINES: usize = 20;

pub(crate) struct AlertReceivers {
    receivers: Vec<Arc<Receiver>>,
}

struct Receiver {
    url: HttpUrl,
    is_chat: bool,
    labels: BTreeMap<String, String>,
    /// Preserved across reloads.
    state: Arc<Mutex<NotificationState>>,
}

/// The alert state as of the last message that a receiver accepted.
#[derive(Default)]
struct NotificationState {
    version: u64,
    sent_at: Time,
    alerts: BTreeMap<AlertKey, AlertSpan>,
    /// Set while messages fail.
    last_error: Option<String>,
}

#[derive(PartialEq)]
struct AlertSpan {
    started_at: Time,
    resolved_at: Option<Time>,
}

impl AlertSpan {
    fn from_alert(alert: &Alert) -> Self {
        Self { started_at: alert.started_at, resolved_at: alert.resolved_at }
    }
}

impl AlertReceivers {
    /// A receiver whose URL is in `previous` keeps its notification state.
    pub(crate) fn build(settings: &config::AlertsConfig, previous: Option<&Self>) -> Self {
        let mut labels =
            BTreeMap::from([("instance".to_owned(), crate::util::system::get_host_name())]);
        for (ResourceName(name), value) in settings.labels.iter() {
            labels.insert(name.replace(['-', '.'], "_"), value.clone());
        }
        let build_receiver = |url: HttpUrl, is_chat: bool| {
            let existing = previous.and_then(|previous| {
                previous.receivers.iter().find(|receiver| receiver.url == url)
            });
            let state = existing.map(|receiver| receiver.state.clone()).unwrap_or_default();
            Arc::new(Receiver { url, is_chat, labels: labels.clone(), state })
        };
        let alertmanagers = settings
            .alertmanager
            .iter()
            .map(|url| build_receiver(url.with_path_suffix("/api/v2/alerts"), false));
        let chats = settings.chat.iter().map(|url| build_receiver(url.clone(), true));
        Self { receivers: alertmanagers.chain(chats).collect() }
    }

    pub(crate) fn spawn_notifiers(&self, evaluator: &Arc<AlertEvaluator>, tasks: &mut JoinSet<()>) {
        for receiver in &self.receivers {
            tasks.spawn_local(receiver.clone().run_notifier(evaluator.clone()));
        }
    }

    /// Returns, for each receiver, the firing alerts that it has accepted and its last error.
    pub(crate) fn list_statuses(&self) -> Vec<ReceiverStatus> {
        self.receivers.iter().map(|receiver| receiver.get_status()).collect()
    }

    /// Sends each receiver a message that raises no alert, and returns the result for each.
    pub(crate) async fn send_test_messages(&self) -> Vec<ReceiverTestResult> {
        let mut tasks = JoinSet::new();
        for receiver in &self.receivers {
            tasks.spawn_local(receiver.clone().send_test_message());
        }
        tasks.join_all().await
    }
}

impl Receiver {
    /// Omits the URL's path, which is the secret of a chat webhook.
    fn get_display_name(&self) -> String {
        self.url.origin().to_string()
    }

    fn get_status(&self) -> ReceiverStatus {
        let state = self.state.lock();
        let firing_alerts: Vec<_> = state
            .alerts
            .iter()
            .filter(|(_, span)| span.resolved_at.is_none())
            .map(|(key, span)| {
                let started_at = clock::to_timestamp(clock::to_wall(span.started_at));
                DeliveredAlert { name: key.name, subject: key.subject.clone(), started_at }
            })
            .collect();
        ReceiverStatus {
            origin: self.get_display_name(),
            last_error: state.last_error.clone(),
            delivered_alerts: firing_alerts,
        }
    }

    /// The members of an Alertmanager cluster do not forward alerts to each other, so the message
    /// goes to every resolved address. A chat would display each copy, so it gets one.
    async fn send_message(&self, message: &Value) -> anyhow::Result<()> {
        match self.is_chat {
            true => HttpClient::new(&self.url).post(message, SEND_TIMEOUT).await,
            false => HttpClient::new(&self.url).post_to_all(message, SEND_TIMEOUT).await,
        }
    }

    async fn send_test_message(self: Arc<Self>) -> ReceiverTestResult {
        let message = match self.is_chat {
            true => self.format_chat_message(vec!["This is a test of alerts.".into()]),
            false => json!([]),
        };
        let error = self.send_message(&message).await.err().map(|error| format!("{error:#}"));
        ReceiverTestResult { origin: self.get_display_name(), is_delivered: error.is_none(), error }
    }

    async fn run_notifier(self: Arc<Self>, evaluator: Arc<AlertEvaluator>) {
        let mut delay = GROUP_INTERVAL;
        loop {
            sleep(delay).await;
            let now = clock::now();
            let snapshot = evaluator.take_snapshot();
            let Some(message) = self.build_message(now, &snapshot) else { continue };
            match self.send_message(&message).await {
                Ok(()) => {
                    delay = GROUP_INTERVAL;
                    let AlertSnapshot { version, alerts } = snapshot;
                    let alerts = alerts
                        .into_iter()
                        .map(|(key, alert)| (key, AlertSpan::from_alert(&alert)))
                        .collect();
                    *self.state.lock() =
                        NotificationState { version, sent_at: now, alerts, last_error: None };
                }
                Err(error) => {
                    delay = MAX_BACKOFF.min(2 * delay);
                    let previous_error = self.state.lock().last_error.replace(format!("{error:#}"));
                    if previous_error.is_none() {
                        let name = self.get_display_name();
                        tracing::warn!("alerts: cannot notify {name}, retrying: {error:#}");
                    }
                }
            }
        }
    }

    /// Returns `None` if no message is due.
    fn build_message(&self, now: Time, snapshot: &AlertSnapshot) -> Option<Value> {
        let state = self.state.lock();
        let has_changed = |key: &AlertKey, alert: &Alert| {
            state.alerts.get(key) != Some(&AlertSpan::from_alert(alert))
        };
        if self.is_chat {
            let lines: Vec<_> = snapshot
                .alerts
                .iter()
                .filter(|(key, alert)| has_changed(key, alert))
                .map(|(key, alert)| format_chat_line(key, alert))
                .collect();
            return (!lines.is_empty()).then(|| self.format_chat_message(lines));
        }
        let payloads: Vec<_> = snapshot
            .alerts
            .iter()
            .filter(|(key, alert)| alert.resolved_at.is_none() || has_changed(key, alert))
            .map(|(key, alert)| self.format_alertmanager_alert(now, key, alert))
            .collect();
        let is_due = !payloads.is_empty()
            && (snapshot.version != state.version || now - state.sent_at >= RESEND_INTERVAL);
        is_due.then(|| payloads.into())
    }

    fn format_alertmanager_alert(&self, now: Time, key: &AlertKey, alert: &Alert) -> Value {
        let mut labels = json!(self.labels);
        labels["alertname"] = format!("Seawall{}", key.name).into();
        labels["subject"] = key.subject.as_str().into();
        labels["severity"] = if key.is_urgent { "critical" } else { "warning" }.into();
        let Finding { description, evidence, mitigation, next_step, .. } = &alert.condition;
        let details = format!("{evidence} {mitigation} {}: {}", next_step.text, next_step.command);
        json!({
            "labels": labels,
            "annotations": { "summary": description, "description": details.trim_start() },
            "startsAt": clock::to_timestamp(clock::to_wall(alert.started_at)),
            "endsAt": clock::to_timestamp(clock::to_wall(alert.resolved_at.unwrap_or(now + ALERT_TTL))),
        })
    }

    fn format_chat_message(&self, mut lines: Vec<String>) -> Value {
        if lines.len() > MAX_CHAT_LINES {
            let omitted_count = lines.split_off(MAX_CHAT_LINES).len();
            lines.push(format!("…and {omitted_count} more"));
        }
        let label_values: Vec<_> = self.labels.values().map(String::as_str).collect();
        let text = format!("Seawall ({})\n{}", label_values.join(", "), lines.join("\n"));
        // Chat services parse these three characters as markup for links and mentions.
        json!({ "text": text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;") })
    }
}

fn format_chat_line(key: &AlertKey, alert: &Alert) -> String {
    match alert.resolved_at {
        Some(resolved_at) => {
            format!(
                "Over after {} s: {}",
                (resolved_at - alert.started_at).as_secs(),
                alert.condition.description
            )
        }
        None if key.is_urgent => format!("URGENT: {}", alert.condition.description),
        None => format!("Warning: {}", alert.condition.description),
    }
}
