//! The `/api/top` document.

use std::net::IpAddr;

use axum::Json;
use axum::extract::State;
use seawall_api::{CallerUsage, ClassUsage, TopUsage};
use seawall_policy::usage::{Usage, UsageSummary};

use super::{AdminContext, AdminState};
use crate::runtime_config::RuntimeConfig;
use crate::util::clock;

/// The number of rows that each of the three measures contributes to a list.
const ROWS_PER_MEASURE: usize = 8;

pub(super) async fn get_top_usage(State(admin): AdminContext) -> Json<TopUsage> {
    Json(build_top_usage(&admin))
}

pub(super) fn build_top_usage(admin: &AdminState) -> TopUsage {
    let summary = admin.shared.usage_history.lock().summarize_window(clock::now());
    let runtime_config = admin.shared.get_runtime_config();
    let describe_caller = |caller: String, usage: Usage| CallerUsage {
        caller,
        is_dominant: usage.is_dominant(&summary.total),
        usage: convert_usage(usage),
    };
    let addresses = summary.addresses.list_top(ROWS_PER_MEASURE).into_iter();
    let keys = summary.keys.list_top(ROWS_PER_MEASURE).into_iter();
    // A class whose route was removed, or whose template was evicted, has no name and is omitted.
    let classes =
        summary.classes.list_top(ROWS_PER_MEASURE).into_iter().filter_map(|(class, usage)| {
            let (route, class) = runtime_config.find_class(class)?;
            Some(ClassUsage { route: route.name.to_string(), class, usage: convert_usage(usage) })
        });
    TopUsage {
        total: convert_usage(summary.total),
        addresses: addresses
            .map(|(address, usage)| describe_caller(format_subscriber(address), usage))
            .collect(),
        keys: keys.map(|(hash, usage)| describe_caller(format_key_hash(hash), usage)).collect(),
        classes: classes.collect(),
        untrusted_proxies: list_untrusted_proxies(&summary, &runtime_config),
    }
}

pub(super) fn list_untrusted_proxies(
    summary: &UsageSummary,
    runtime_config: &RuntimeConfig,
) -> Vec<String> {
    let mut addresses = summary.list_untrusted_proxies();
    // A reload may have added a proxy to `trusted_proxies` within the window.
    addresses.retain(|&address| !runtime_config.is_trusted_proxy(address));
    addresses.iter().map(ToString::to_string).collect()
}

pub(super) fn format_key_hash(hash: u64) -> String {
    format!("{:08x}", hash >> 32)
}

/// Formats a masked `address` as the target of a `deny` override.
pub(super) fn format_subscriber(address: IpAddr) -> String {
    match address {
        IpAddr::V4(_) => address.to_string(),
        IpAddr::V6(_) => format!("{address}/64"),
    }
}

fn convert_usage(usage: Usage) -> seawall_api::Usage {
    seawall_api::Usage {
        request_count: usage.request_count,
        service_time_ms: usage.service_micros as f64 / 1000.0,
        rejection_count: usage.rejection_count,
    }
}
