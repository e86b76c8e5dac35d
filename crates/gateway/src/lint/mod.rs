//! The lint rules of `seawall check`: settings that are valid, but harmful in an incident.

mod config_rules;
mod drill_coverage;
mod edge_rules;

use std::path::Path;

use serde::Serialize;

pub use drill_coverage::{DrillCoverage, FailureMode};

use crate::config::{ConfigError, ConfigSource, SpannedValue, suggest_name};
use crate::runtime_config::RuntimeConfig;

/// A lint rule.
struct LintRule {
    id: &'static str,
    /// The consequence of a violation.
    rationale: &'static str,
    /// How to correct a violation.
    help: &'static str,
}

/// One violation of a lint rule.
#[derive(Serialize)]
pub struct Finding {
    /// The id of the rule, such as `single-endpoint`.
    pub id: &'static str,
    /// The name of the route, upstream or other resource that violates the rule.
    pub subject: String,
    /// A description of the violation.
    #[serde(rename = "problem")]
    pub message: String,
    /// The consequence of the violation.
    #[serde(rename = "why")]
    pub rationale: &'static str,
    /// How to correct the violation.
    #[serde(rename = "fix")]
    pub help: &'static str,
    /// The line in the config, counted from 1, if the subject is written there.
    pub line: Option<usize>,
    /// The reason in `review.waive`, if the finding is waived.
    #[serde(rename = "waived")]
    pub waiver_reason: Option<String>,
    #[serde(skip)]
    span: SpannedValue<()>,
}

/// The result of linting a valid config.
#[derive(Serialize)]
pub struct LintReport {
    /// The number of routes.
    #[serde(rename = "routes")]
    pub route_count: usize,
    /// The number of upstreams.
    #[serde(rename = "upstreams")]
    pub upstream_count: usize,
    /// The findings in line order, including waived ones.
    pub findings: Vec<Finding>,
    /// The config's catalogue of failure modes.
    pub failure_modes: Vec<FailureMode>,
    /// The certificates of listeners and upstreams.
    pub certificates: Vec<seawall_api::CertificateStatus>,
}

#[derive(Default)]
struct Findings {
    items: Vec<Finding>,
}

impl Findings {
    /// Records a violation of `rule` by `subject`, at the span of `value`.
    fn add_finding<T>(
        &mut self,
        rule: &LintRule,
        value: &SpannedValue<T>,
        subject: impl ToString,
        message: String,
    ) {
        self.items.push(Finding {
            id: rule.id,
            subject: subject.to_string(),
            message,
            rationale: rule.rationale,
            help: rule.help,
            line: None,
            waiver_reason: None,
            span: value.to_span(),
        });
    }
}

/// Validates `source` as startup would, without opening ports or files for writing, and then lints
/// it. `read_drills` reads the drills in a directory.
pub fn lint_config(
    source: &ConfigSource,
    read_drills: impl FnOnce(&Path) -> anyhow::Result<Vec<DrillCoverage>>,
) -> anyhow::Result<LintReport> {
    let runtime_config = RuntimeConfig::build(source, None)?;
    let drill_directory = source.resolve_path(&runtime_config.config.review.drills);
    let drills = if drill_directory.is_dir() { Some(read_drills(&drill_directory)?) } else { None };
    let mut findings = Findings::default();
    config_rules::lint_settings(&runtime_config, &mut findings);
    if let Some(settings) = &runtime_config.config.acme
        && let Some(state_path) = runtime_config.get_state_path(&runtime_config.admin_address)
    {
        runtime_config.acme.load_certificate(settings, &state_path);
    }
    edge_rules::lint_settings(&runtime_config, &mut findings);
    let failure_modes =
        drill_coverage::lint_coverage(&runtime_config, drills.as_deref(), &mut findings);
    let mut findings = findings.items;
    apply_waivers(&runtime_config, &mut findings)?;
    let get_line_number = source.build_line_index();
    for finding in &mut findings {
        finding.line = finding.span.start_offset().map(&get_line_number);
    }
    findings.sort_by_key(|finding| finding.line);
    Ok(LintReport {
        route_count: runtime_config.routes.len(),
        upstream_count: runtime_config.upstreams.len(),
        findings,
        failure_modes,
        certificates: runtime_config.list_certificates(),
    })
}

/// Validates `review.waive`, and marks the findings that it covers.
fn apply_waivers(
    runtime_config: &RuntimeConfig,
    findings: &mut [Finding],
) -> Result<(), ConfigError> {
    let source = &runtime_config.source;
    let waivers = &runtime_config.config.review.waive;
    let rule_ids = || {
        [config_rules::RULES, edge_rules::RULES, drill_coverage::RULES]
            .into_iter()
            .flatten()
            .map(|rule| rule.id)
    };
    for (key, reason) in waivers {
        let id = key.split(':').next().unwrap_or_default();
        if !rule_ids().any(|rule_id| rule_id == id) {
            let help = suggest_name(id, rule_ids(), "ids");
            return Err(source.render_diagnostic(
                reason.to_diagnostic(format!("no finding has the id `{id}`"), help),
            ));
        }
        if reason.trim().is_empty() {
            let help = "say why this risk is accepted";
            return Err(
                source.render_diagnostic(reason.to_diagnostic("a waiver needs a reason", help))
            );
        }
    }
    for finding in findings {
        let waiver =
            waivers.get(&format!("{}:{}", finding.id, finding.subject)).or(waivers.get(finding.id));
        finding.waiver_reason = waiver.map(|reason| reason.to_string());
    }
    Ok(())
}

impl Finding {
    /// Renders the finding as a diagnostic, with its line from `source`.
    pub fn render_diagnostic(&self, source: &ConfigSource) -> String {
        let Self { id, subject, .. } = self;
        let help = format!(
            "{}\n{}\nor waive it: review.waive.\"{id}:{subject}\" = \"the reason\"",
            self.rationale, self.help
        );
        source
            .render_diagnostic(self.span.to_diagnostic(format!("{id}: {}", self.message), help))
            .to_string()
    }
}
