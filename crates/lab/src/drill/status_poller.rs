//! Reads a gateway's ejections and alerts through its admin API.

use std::collections::BTreeSet;

use anyhow::{Context, bail};
use jiff::Timestamp;
use seawall_api::{
    AlertList, AlertName, Command, InjectFaultRequest, Resource, Status, TestReceiversRequest,
    parse_response,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

/// Client of a gateway's admin API.
pub trait AdminApi: 'static {
    /// Sends a POST to `path` if there is a `body`, and a GET otherwise. Returns the response body.
    fn send_request(
        &self,
        path: &str,
        body: Option<&Value>,
    ) -> impl Future<Output = anyhow::Result<Value>>;
}

async fn get_resource<R: Resource + DeserializeOwned>(
    gateway: &impl AdminApi,
) -> anyhow::Result<R> {
    let response = gateway.send_request(R::PATH, None).await?;
    Ok(parse_response(R::PATH, &response)?)
}

pub(super) async fn send_command<C: Command + Serialize>(
    gateway: &impl AdminApi,
    command: &C,
) -> anyhow::Result<C::Response> {
    let response = gateway.send_request(C::PATH, Some(&serde_json::to_value(command)?)).await?;
    Ok(parse_response(C::PATH, &response)?)
}

/// One occurrence of an alert.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct AlertInstance {
    /// Name and subject.
    pub description: String,
    /// Distinguishes repeated occurrences of the same alert.
    started_at: Timestamp,
}

/// State of one gateway at one instant.
#[derive(Clone, Default)]
pub(super) struct GatewaySnapshot {
    /// Addresses that are ejected or down, and `redis` if Redis is down.
    pub unavailable: BTreeSet<String>,
    /// Alerts that were delivered to a receiver, or all firing alerts if there is no receiver.
    pub alerts: BTreeSet<AlertInstance>,
}

impl AlertInstance {
    fn new(name: AlertName, subject: &str, started_at: Timestamp) -> Self {
        Self { description: format!("{name} {}", to_printable_string(subject)), started_at }
    }
}

fn to_printable_string(text: &str) -> String {
    text.replace(char::is_control, " ")
}

impl GatewaySnapshot {
    pub(super) async fn fetch(gateway: &impl AdminApi) -> anyhow::Result<Self> {
        let unavailable = collect_unavailable(&get_resource(gateway).await?);
        let alerts = collect_alerts(&get_resource(gateway).await?);
        Ok(Self { unavailable, alerts })
    }
}

fn collect_unavailable(status: &Status) -> BTreeSet<String> {
    let ejected_endpoints = status
        .upstreams
        .iter()
        .flat_map(|upstream| &upstream.endpoints)
        .filter(|endpoint| endpoint.ejection_reason.is_some())
        .map(|endpoint| endpoint.address.as_str());
    let down_nodes = status
        .dependencies
        .values()
        .flat_map(|dependency| &dependency.nodes)
        .filter(|node| !node.up)
        .map(|node| node.address.as_str());
    let redis = (status.is_redis_up == Some(false)).then_some("redis");
    ejected_endpoints.chain(down_nodes).chain(redis).map(to_printable_string).collect()
}

fn collect_alerts(alerts: &AlertList) -> BTreeSet<AlertInstance> {
    if alerts.receivers.is_empty() {
        let firing = alerts.firing.iter();
        return firing
            .map(|alert| AlertInstance::new(alert.name, &alert.subject, alert.started_at))
            .collect();
    }
    let delivered = alerts.receivers.iter().flat_map(|receiver| &receiver.delivered_alerts);
    delivered
        .map(|alert| AlertInstance::new(alert.name, &alert.subject, alert.started_at))
        .collect()
}

/// Sends a test alert and returns the number of receivers. Fails unless all of them accept it.
pub(super) async fn send_test_alert(gateway: &impl AdminApi) -> anyhow::Result<usize> {
    let response = send_command(gateway, &TestReceiversRequest {}).await;
    let receivers = response.context("cannot send a test alert")?.receivers;
    if let Some(failed) = receivers.iter().find(|receiver| !receiver.is_delivered) {
        bail!(
            "alerts do not reach {}: {}",
            to_printable_string(&failed.origin),
            to_printable_string(failed.error.as_deref().unwrap_or_default())
        );
    }
    Ok(receivers.len())
}

/// Sends `request` as a dry run, and returns the addresses that it would affect.
pub(super) async fn resolve_targets(
    gateway: &impl AdminApi,
    request: InjectFaultRequest,
) -> anyhow::Result<Vec<String>> {
    let response = send_command(gateway, &InjectFaultRequest { dry_run: true, ..request }).await?;
    Ok(response.resolved_targets.iter().map(|target| to_printable_string(target)).collect())
}

#[test]
fn alert_counts_after_delivery_unless_there_are_no_receivers() {
    use serde_json::json;

    let firing = json!([{
        "name": "NodeDown", "subject": "db", "urgent": false, "text": "db is down",
        "since": "2026-01-01T12:00:00Z",
    }]);
    let count_alerts = |receivers| {
        let alerts = json!({ "firing": firing, "receivers": receivers });
        collect_alerts(&serde_json::from_value(alerts).unwrap()).len()
    };
    let build_receivers = |alerts| json!([{ "receiver": "http://alerts", "told": alerts }]);
    let counts =
        [json!([]), build_receivers(json!([])), build_receivers(firing.clone())].map(count_alerts);
    assert_eq!(counts, [1, 0, 1]);
}
