//! Formats admin API responses as text for the terminal.

use std::fmt::Display;

use seawall_api::{
    AccessLogEntry, AuditLog, ChangeResponse, DeadLetterList, DeferredCounts, EventList, JobList,
    NodeRole, Status,
};

use super::findings::format_diagnosis;
use super::top::format_dominant_callers;
use crate::table::format_table;

/// Replaces control characters, so that a value cannot inject terminal escape sequences.
pub(super) fn format_text(text: &str) -> String {
    text.replace(char::is_control, " ")
}

fn format_optional(value: Option<impl Display>) -> String {
    value.map_or("-".into(), |value| format_text(&value.to_string()))
}

fn format_list(items: &[String]) -> String {
    if items.is_empty() { "-".into() } else { format_text(&items.join(", ")) }
}

pub(super) fn format_percent(ratio: impl Into<Option<f64>>) -> String {
    ratio.into().map_or("-".into(), |ratio| format!("{}%", (ratio * 1000.0).round() / 10.0))
}

fn format_millis(duration_ms: impl Into<Option<f64>>) -> String {
    duration_ms.into().map_or("-".into(), |duration_ms| format!("{duration_ms:.1} ms"))
}

/// Prints at least one decimal digit.
fn format_seconds(seconds: f64) -> String {
    format!("{seconds:?}")
}

/// Truncates an RFC 3339 timestamp in UTC to whole seconds.
pub(super) fn format_timestamp(timestamp: impl Display) -> String {
    let text = format_text(&timestamp.to_string());
    text.replace('T', " ").chars().take("2000-01-01 00:00:00".len()).collect()
}

fn replace_if_empty(text: String, placeholder: &str) -> String {
    if text.is_empty() { placeholder.into() } else { text }
}

fn format_overview(status: &Status) -> String {
    let readiness = if status.is_ready { "ready" } else { "not ready" };
    let mut overview = format!(
        "Seawall {}, process {}: {readiness}, {} connections",
        format_text(&status.version),
        status.pid,
        status.connection_count
    );
    if let Some(is_up) = status.is_redis_up {
        overview += if is_up { ", Redis is up" } else { ", Redis is DOWN" };
    }
    if status.is_cache_redis_up == Some(false) && status.is_redis_up != Some(false) {
        overview += ", the cache's Redis is DOWN";
    }
    if status.deferred.pending_count != 0 || status.deferred.dead_letter_count != 0 {
        overview += &format!("\nDeferred writes: {}", format_deferred_counts(&status.deferred));
    }
    overview
}

fn format_deferred_counts(counts: &DeferredCounts) -> String {
    format!("{} waiting, {} dead-lettered", counts.pending_count, counts.dead_letter_count)
}

pub(super) fn format_status(status: &Status) -> String {
    let overrides = status.overrides.iter().map(|entry| {
        [
            format_text(&entry.description),
            format_text(&entry.author),
            format_timestamp(entry.created_at),
            format_optional(entry.expires_at.map(format_timestamp)),
            format_text(&entry.reason),
        ]
    });
    let routes = status.routes.iter().map(|route| {
        let outcomes: Vec<_> = route
            .recent_outcome_counts
            .iter()
            .map(|(name, count)| format!("{count} {name}"))
            .collect();
        let budget = route.error_budget.as_ref();
        [
            format_text(&route.name),
            format_percent(route.degraded_ratio),
            format_list(&route.open_breakers),
            format_percent(route.canary_ratio),
            format_percent(budget.map(|budget| budget.remaining_ratio.max(0.0))),
            format_optional(budget.map(|budget| format!("{:.1}×", budget.burn_rate))),
            format_list(&outcomes),
        ]
    });
    let upstreams = status.upstreams.iter().map(|upstream| {
        let mode_suffix = if upstream.is_observe_only { " (observing)" } else { "" };
        [
            format_text(&upstream.name),
            format_optional(upstream.concurrency_limit) + mode_suffix,
            upstream.in_flight.to_string(),
            upstream.queued.to_string(),
            format_millis(upstream.latency_ms),
            format_millis(upstream.baseline_latency_ms),
            format_percent(upstream.utilization),
        ]
    });
    let endpoints = status.upstreams.iter().flat_map(|upstream| {
        let drained = upstream.drained_endpoints.iter().map(|endpoint| {
            [&endpoint.address, &upstream.name, "drained", "0%", "-"].map(format_text)
        });
        drained.chain(upstream.endpoints.iter().map(|endpoint| {
            let state = match &endpoint.ejection_reason {
                Some(reason) => format!("EJECTED: {}", format_text(reason)),
                None => "up".into(),
            };
            [
                format_text(&endpoint.address),
                format_text(&upstream.name),
                state,
                format_percent(endpoint.traffic_ratio),
                endpoint.in_flight.to_string(),
            ]
        }))
    });
    let nodes = status.dependencies.iter().flat_map(|(name, dependency)| {
        dependency.nodes.iter().map(|node| {
            let state = if !node.up {
                format!("DOWN: {}", format_optional(node.error.as_ref()))
            } else if node.role == Some(NodeRole::Replica) && !node.fresh {
                "LAGGING".into()
            } else {
                "up".into()
            };
            [
                format_text(&node.address),
                format_text(name),
                format_optional(node.role),
                format_optional(node.lag_seconds.map(format_seconds)),
                state,
            ]
        })
    });
    let rate_limits = status.rate_limits.iter().map(|limit| {
        let top_keys: Vec<_> = limit
            .top_rejected_keys
            .iter()
            .filter(|entry| !entry.key.is_empty())
            .take(3)
            .map(|entry| format!("{} ({})", entry.key, entry.rejection_count))
            .collect();
        [format_text(&limit.name), format_percent(limit.rejection_ratio), format_list(&top_keys)]
    });
    let hot_keys = status
        .hot_keys
        .iter()
        .take(10)
        .map(|entry| [format_text(&entry.url), entry.hits_per_second.to_string()]);
    let private_headers = status.private_headers.iter().take(10).map(|entry| {
        [format_text(&entry.header), format_text(&entry.route), entry.response_count.to_string()]
    });
    let sections = [
        format_diagnosis(status),
        format_overview(status),
        format_dominant_callers(&status.top),
        format_table(["OVERRIDE", "AUTHOR", "SINCE (UTC)", "UNTIL", "REASON"], overrides),
        format_table(
            [
                "ROUTE",
                "DEGRADED",
                "OPEN BREAKERS",
                "CANARY",
                "BUDGET LEFT",
                "BURN RATE",
                "REQUESTS IN THE LAST MINUTE",
            ],
            routes,
        ),
        format_table(
            ["UPSTREAM", "LIMIT", "IN FLIGHT", "QUEUED", "LATENCY", "BASELINE", "CAPACITY USED"],
            upstreams,
        ),
        format_table(["ENDPOINT", "UPSTREAM", "STATE", "TRAFFIC", "IN FLIGHT"], endpoints),
        format_table(["NODE", "DEPENDENCY", "ROLE", "LAG (S)", "STATE"], nodes),
        format_table(["RATE LIMIT", "REFUSED IN THE LAST MINUTE", "MOST REFUSED"], rate_limits),
        format_table(["HOT KEY", "HITS/S"], hot_keys),
        format_table(
            ["NOT CACHED BECAUSE OF HEADER", "ROUTE", "RESPONSES SINCE START"],
            private_headers,
        ),
    ];
    sections.into_iter().filter(|section| !section.is_empty()).collect::<Vec<_>>().join("\n\n")
}

pub(super) fn format_events(response: &EventList) -> String {
    let rows = response.events.iter().map(|event| {
        [
            format_timestamp(&event.time),
            format_text(&event.kind),
            format_text(&event.subject),
            format_text(&event.text),
        ]
    });
    replace_if_empty(format_table(["TIME (UTC)", "KIND", "SUBJECT", "MESSAGE"], rows), "No events.")
}

pub(super) fn format_jobs(response: &JobList) -> String {
    let rows = response.jobs.iter().flat_map(|(name, job)| {
        let detail = if job.is_running { "the previous run is in progress" } else { "" };
        let next_run: [String; 5] = [
            name.clone(),
            format_timestamp(&job.next_tick),
            "next".into(),
            "-".into(),
            detail.into(),
        ];
        let recent_runs = job.runs.iter().take(5).map(|run| {
            [
                name.clone(),
                format_timestamp(&run.tick),
                run.outcome.to_string(),
                format_seconds(run.seconds),
                format_text(&run.detail),
            ]
        });
        [next_run].into_iter().chain(recent_runs)
    });
    let text = format_table(["JOB", "TICK (UTC)", "OUTCOME", "SECONDS", "DETAIL"], rows);
    replace_if_empty(text, "No jobs are configured.")
}

pub(super) fn format_history(response: &AuditLog) -> String {
    let rows = response.entries.iter().map(|record| {
        [
            format_text(&record.id),
            format_timestamp(record.time),
            format_text(&record.author),
            format_text(&record.text),
            format_text(&record.reason),
        ]
    });
    replace_if_empty(
        format_table(["ID", "TIME (UTC)", "AUTHOR", "CHANGE", "REASON"], rows),
        "No changes.",
    )
}

pub(super) fn format_deferred_writes(response: &DeadLetterList) -> String {
    let rows = response.writes.iter().map(|write| {
        [
            write.sequence_number.to_string(),
            format_optional(write.received_at.map(format_timestamp)),
            format_text(&write.route),
            write.state.to_string(),
            format_optional(write.last_status),
            format_text(&write.summary),
        ]
    });
    let text =
        format_table(["NUMBER", "RECEIVED (UTC)", "ROUTE", "STATE", "STATUS", "REQUEST"], rows);
    format!("{}\n\n{text}", format_deferred_counts(&response.counts)).trim_end().into()
}

pub(super) fn format_change(response: &ChangeResponse) -> String {
    let replication_warning = if response.is_confirmed {
        ""
    } else {
        "\nRedis has not confirmed the change: it is active on this gateway, and replicates to the \
         others when Redis is reachable."
    };
    let durability_warning = if !response.is_saved {
        "\nIt applies, but is not saved: the state directory is full or not responding. The \
         gateway keeps retrying; a restart before then can lose the change."
    } else {
        ""
    };
    format!(
        "Done: {} (change {}){replication_warning}{durability_warning}",
        format_text(&response.text),
        format_text(&response.id)
    )
}

pub(super) fn format_access_log_entry(entry: &AccessLogEntry) -> String {
    format!(
        "{}  {:15}  {}  {:>9}  {:13}  {} {}",
        format_timestamp(&entry.time),
        format_text(&entry.client),
        entry.status,
        format_millis(entry.duration_ms),
        format_text(&entry.outcome),
        format_text(&entry.method),
        format_text(&entry.path)
    )
}
