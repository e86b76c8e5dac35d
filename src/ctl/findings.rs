//! Formats the diagnosis, with which `ctl status` begins.

use seawall_api::{Finding, Status};

use super::format::{format_text, format_timestamp};

/// Further findings are shown by their description alone.
const MAX_DETAILED_COUNT: usize = 3;

pub(super) fn format_diagnosis(status: &Status) -> String {
    if status.findings.is_empty() {
        let summary = &status.summary;
        let line = format!("{}. {}", summary.description, summary.evidence);
        return format_text(line.trim_end());
    }
    let mut lines = Vec::new();
    for (index, finding) in status.findings.iter().enumerate() {
        lines.push(format!("{}.", finding.description));
        if index < MAX_DETAILED_COUNT {
            lines.extend(list_details(finding));
        }
    }
    lines.iter().map(|line| format_text(line)).collect::<Vec<_>>().join("\n")
}

fn list_details(finding: &Finding) -> Vec<String> {
    let Finding { evidence, started_at, mitigation, next_step, .. } = finding;
    let since =
        started_at.map(|time| format!("{} UTC", format_timestamp(time))).unwrap_or_default();
    let next = format!("{}: {}", next_step.text, next_step.command);
    let details =
        [("Evidence", evidence), ("Since", &since), ("Seawall", mitigation), ("Next", &next)];
    let details = details.into_iter().filter(|(_, text)| !text.is_empty());
    details.map(|(label, text)| format!("  {label:8}  {text}")).collect()
}
