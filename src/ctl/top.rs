//! Formats the top callers and request classes as text for the terminal.

use seawall_api::{CallerUsage, TopUsage, Usage};

use super::format::{format_percent, format_text};
use crate::table::format_table;

pub(super) fn format_top_usage(top: &TopUsage) -> String {
    let Some(top_address) = top.addresses.first() else {
        return "No requests in the last minute.".into();
    };
    let format_callers = |header: &str, callers: &[CallerUsage]| {
        let rows = callers.iter().map(|row| format_row(&row.caller, &row.usage, &top.total));
        format_usage_table(header, rows)
    };
    let classes = top.classes.iter().map(|row| {
        format_row(&format!("{} (route {})", row.class, row.route), &row.usage, &top.total)
    });
    let advice = if top.untrusted_proxies.is_empty() {
        let address = if top_address.is_dominant { &top_address.caller } else { "ADDRESS" };
        format!("To deny an address: seawall ctl deny {} --for 1h", format_text(address))
    } else {
        format!(
            "{} may be a load balancer, so `seawall ctl deny` could deny all of its clients. See \
             `seawall ctl status`.",
            format_text(&top.untrusted_proxies.join(", "))
        )
    };
    let sections = [
        format!(
            "Last minute: {} requests, {} of service time, {} rejections",
            top.total.request_count,
            format_service_time(&top.total),
            top.total.rejection_count
        ),
        format_callers("ADDRESS", &top.addresses),
        format_callers("CALLER KEY (HASH)", &top.keys),
        format_usage_table("REQUEST CLASS", classes),
        advice,
    ];
    sections.into_iter().filter(|section| !section.is_empty()).collect::<Vec<_>>().join("\n\n")
}

/// Returns one line for each dominant address and key.
pub(super) fn format_dominant_callers(top: &TopUsage) -> String {
    let addresses = top.addresses.iter().map(|row| ("address", row));
    let keys = top.keys.iter().map(|row| ("key", row));
    let lines = addresses.chain(keys).filter(|(_, row)| row.is_dominant).map(|(kind, row)| {
        let [request_percent, service_time_percent] = format_percents(&row.usage, &top.total);
        format!(
            "Dominant caller: {kind} {}, with {request_percent} of requests and \
             {service_time_percent} of service time in the last minute. See `seawall ctl top`.",
            format_text(&row.caller)
        )
    });
    lines.collect::<Vec<_>>().join("\n")
}

fn format_usage_table(name_header: &str, rows: impl Iterator<Item = [String; 4]>) -> String {
    format_table([name_header, "REQUESTS", "SERVICE TIME", "REJECTIONS"], rows)
}

fn format_row(name: &str, usage: &Usage, total: &Usage) -> [String; 4] {
    let [request_percent, service_time_percent] = format_percents(usage, total);
    [
        format_text(name),
        format!("{} ({request_percent})", usage.request_count),
        format!("{} ({service_time_percent})", format_service_time(usage)),
        usage.rejection_count.to_string(),
    ]
}

/// Formats the requests and the service time of `usage` as percentages of `total`.
fn format_percents(usage: &Usage, total: &Usage) -> [String; 2] {
    let ratios = [
        usage.request_count as f64 / total.request_count as f64,
        usage.service_time_ms / total.service_time_ms,
    ];
    ratios.map(|ratio| format_percent(if ratio.is_nan() { 0.0 } else { ratio }))
}

fn format_service_time(usage: &Usage) -> String {
    format!("{:.2} s", usage.service_time_ms / 1000.0)
}
