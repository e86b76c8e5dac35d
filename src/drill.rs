//! `seawall drill`: runs a fault injection drill.

use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::bail;
use clap::Args;
use seawall_lab::drill::{AdminApi, DrillSpec, PreparedDrill};
use serde_json::{Value, json};

use crate::admin_client::AdminClient;
use crate::measure::listen_for_interrupt;
use crate::output_files::{check_writable, write_output_file};

#[derive(Args)]
#[command(after_help = "Example:\n  seawall drill lose-an-instance.toml --report drill.html")]
pub(crate) struct DrillArguments {
    /// The drill file
    file: PathBuf,
    /// Print the planned actions without running them
    #[arg(long, conflicts_with = "report")]
    dry_run: bool,
    /// Random seed, to select the same targets as a previous run
    #[arg(long, value_name = "N")]
    seed: Option<u32>,
    /// Write a self-contained HTML report
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Print only the result, as one JSON object
    #[arg(long)]
    json: bool,
}

impl AdminApi for AdminClient {
    async fn send_request(&self, path: &str, body: Option<&Value>) -> anyhow::Result<Value> {
        self.request_json(path, body).await
    }
}

enum DrillStatus {
    DryRun,
    Passed,
    Failed { summary: String },
}

pub(crate) async fn run(out: &mut impl Write, arguments: DrillArguments) -> anyhow::Result<()> {
    let result = run_drill(out, &arguments).await;
    if arguments.json
        && let Err(error) = &result
    {
        _ = writeln!(out, "{}", json!({ "passed": false, "error": format!("{error:#}") }));
    }
    match result? {
        DrillStatus::DryRun | DrillStatus::Passed => Ok(()),
        DrillStatus::Failed { summary } => bail!("the drill failed: {summary}"),
    }
}

async fn run_drill(
    out: &mut impl Write,
    arguments: &DrillArguments,
) -> anyhow::Result<DrillStatus> {
    let drill = DrillSpec::from_file(&arguments.file)?;
    let json = arguments.json;
    let name = drill.name.clone();
    let mut clients = Vec::new();
    for config_path in &drill.gateway_configs {
        clients.push(AdminClient::discover(Some(config_path), None)?);
    }
    let prepared = PreparedDrill::new(drill, clients, arguments.seed).await?;
    if arguments.dry_run {
        if json {
            writeln!(out, "{}", json!({ "name": name, "plan": prepared.describe_plan() }))?;
        } else {
            writeln!(out, "{name} would:\n  {}", prepared.describe_plan().join("\n  "))?;
        }
        return Ok(DrillStatus::DryRun);
    }
    if let Some(report_path) = &arguments.report {
        check_writable(report_path)?;
    }
    // Write errors are ignored: a broken pipe must affect neither the drill nor its exit code.
    if !json {
        _ = writeln!(out, "{name}");
    }
    let running = prepared.run(listen_for_interrupt()?, move |event| {
        _ = if json {
            writeln!(io::stderr(), "{event}")
        } else {
            writeln!(io::stdout(), "{event}")
        };
    });
    let result = running.await?;
    write_output_file(arguments.report.as_deref(), || result.render_html())?;
    if json {
        _ = writeln!(out, "{}", serde_json::to_string(&result)?);
    } else {
        let status = if result.passed { "passed" } else { "FAILED" };
        _ = writeln!(out, "\n{}\n{status}", result.build_metric_table());
    }
    if result.passed {
        Ok(DrillStatus::Passed)
    } else {
        Ok(DrillStatus::Failed { summary: result.summary })
    }
}
