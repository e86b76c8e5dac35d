//! `seawall check`: validates and lints a config file.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::ensure;
use seawall_gateway::lint::{self, DrillCoverage, LintReport};
use seawall_gateway::{ConfigSource, DEFAULT_CONFIG_FILE};
use serde_json::json;

use crate::table::format_table;

/// Keeps the text output readable. `--json` prints all findings.
const MAX_PRINTED_FINDINGS: usize = 50;

#[derive(clap::Args)]
pub(crate) struct CheckArguments {
    /// The config file
    #[arg(short, long, value_name = "FILE", default_value = DEFAULT_CONFIG_FILE)]
    config: PathBuf,
    /// Also exit 1 on a finding that is not waived
    #[arg(long)]
    strict: bool,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(
    out: &mut impl Write,
    CheckArguments { config, strict, json }: &CheckArguments,
) -> anyhow::Result<()> {
    let source = ConfigSource::read(config).map_err(anyhow::Error::from);
    let check_result =
        source.and_then(|source| Ok((lint::lint_config(&source, read_drills)?, source)));
    let print_result = match (&check_result, json) {
        (Ok((report, source)), false) => print_report(out, config, report, source),
        (Err(_), false) => Ok(()),
        (_, true) => {
            let mut object = match &check_result {
                Ok((report, _)) => json!(report),
                Err(error) => json!({ "error": format!("{error:#}") }),
            };
            object["valid"] = check_result.is_ok().into();
            writeln!(out, "{object}")
        }
    };
    // A failed check takes precedence over a broken pipe, which would exit 0.
    let (report, _) = check_result?;
    let unwaived_count =
        report.findings.iter().filter(|finding| finding.waiver_reason.is_none()).count();
    ensure!(
        !strict || unwaived_count == 0,
        "{} to fix or to waive",
        format_count(unwaived_count, "finding")
    );
    Ok(print_result?)
}

fn print_report(
    out: &mut impl Write,
    config_path: &Path,
    report: &LintReport,
    source: &ConfigSource,
) -> io::Result<()> {
    let unwaived: Vec<_> =
        report.findings.iter().filter(|finding| finding.waiver_reason.is_none()).collect();
    for finding in unwaived.iter().take(MAX_PRINTED_FINDINGS) {
        writeln!(out, "warning: {}\n", finding.render_diagnostic(source))?;
    }
    print_failure_modes(out, report)?;
    for certificate in &report.certificates {
        writeln!(out, "{}", certificate.describe_expiry())?;
    }
    let routes = format_count(report.route_count, "route");
    let upstreams = format_count(report.upstream_count, "upstream");
    let findings = format_count(unwaived.len(), "finding");
    write!(out, "{} is valid: {routes}, {upstreams}, {findings}", config_path.display())?;
    let waived_count = report.findings.len() - unwaived.len();
    if unwaived.len() > MAX_PRINTED_FINDINGS {
        writeln!(out, " (--json lists them all)")
    } else if waived_count == 0 {
        writeln!(out)
    } else {
        writeln!(out, " and {waived_count} waived")
    }
}

/// Skips valid TOML files without a `fault` key: `directory` may contain configs and scenarios too.
fn read_drills(directory: &Path) -> anyhow::Result<Vec<DrillCoverage>> {
    let mut drills = Vec::new();
    for entry in std::fs::read_dir(directory)? {
        let path = entry?.path();
        let is_non_drill = |text: String| {
            text.parse().is_ok_and(|document: toml::Table| !document.contains_key("fault"))
        };
        if path.extension().is_some_and(|extension| extension == "toml")
            && !seawall_text::read_file(&path, seawall_text::MAX_DOCUMENT_BYTES)
                .is_ok_and(is_non_drill)
        {
            let summary = seawall_lab::drill::DrillSummary::from_file(path)?;
            drills.push(DrillCoverage {
                name: summary.name,
                targets: summary.targets,
                is_overdue: summary.is_overdue,
            });
        }
    }
    drills.sort_by(|left, right| left.name.cmp(&right.name));
    Ok(drills)
}

fn print_failure_modes(out: &mut impl Write, report: &LintReport) -> io::Result<()> {
    let rows = report.failure_modes.iter().map(|mode| {
        let guard = mode.guard.as_deref().unwrap_or("NONE");
        [&mode.name, &mode.trigger, &mode.detection, &mode.mitigation, guard]
            .map(|text| text.replace(char::is_control, " "))
    });
    // The headers correspond to the config keys of a failure mode.
    let text = format_table(["FAILURE", "TRIGGER", "DETECTION", "WAY OUT", "GUARD"], rows);
    if text.is_empty() { Ok(()) } else { writeln!(out, "{text}\n") }
}

fn format_count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
