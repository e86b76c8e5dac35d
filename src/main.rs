//! Entry point of the `seawall` command-line interface.

mod admin_client;
mod allocator;
mod arguments;
mod check;
mod ctl;
mod demo;
mod drill;
mod init;
mod lead;
mod measure;
mod output_files;
mod table;

use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Context;
use clap::CommandFactory;
use seawall_gateway::{ConfigSource, Gateway, RunOptions, StderrLogger};
use serde_json::json;
use tokio::runtime::LocalRuntime;

use arguments::{Arguments, Command, ExplainArguments, RunArguments};

fn main() -> ExitCode {
    let Err(error) = run_command(Arguments::parse_or_exit().command) else {
        return ExitCode::SUCCESS;
    };
    if let Some(usage_error) = error.downcast_ref::<clap::Error>() {
        usage_error.exit();
    }
    if let Some(io_error) = error.downcast_ref::<io::Error>()
        && io_error.kind() == io::ErrorKind::BrokenPipe
    {
        return ExitCode::SUCCESS;
    }
    let _ = writeln!(io::stderr(), "error: {error:#}");
    ExitCode::FAILURE
}

fn run_command(command: Command) -> anyhow::Result<()> {
    let out = &mut io::stdout();
    match command {
        Command::Run(arguments) => run_gateway(&arguments)?,
        Command::Demo { stay: true, admin, .. } => block_on(demo::run_interactive(out, admin))?,
        Command::Demo { json, admin, .. } => block_on(demo::run(out, json, admin))?,
        Command::Init(arguments) => init::run(out, &arguments)?,
        Command::Completions { shell } => {
            // The generator panics if its output is closed.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "seawall", &mut script);
            out.write_all(&script)?;
        }
        Command::Man { output_directory } => {
            std::fs::create_dir_all(&output_directory)
                .and_then(|()| clap_mangen::generate_to(Arguments::command(), &output_directory))
                .with_context(|| format!("cannot write to {}", output_directory.display()))?;
        }
        Command::Check(arguments) => check::run(out, &arguments)?,
        Command::Explain(arguments) => explain_request(out, arguments)?,
        Command::Ctl(arguments) => block_on(ctl::run(out, arguments))?,
        Command::Load(arguments) => block_on(measure::load::run(out, arguments))?,
        Command::Capacity(arguments) => block_on(measure::capacity::run(out, arguments))?,
        Command::Plan(arguments) => measure::plan::run(out, arguments)?,
        Command::Drill(arguments) => block_on(drill::run(out, arguments))?,
        Command::Lead(command) => block_on(lead::run(command))?,
        Command::Schema => writeln!(out, "{:#}", seawall_gateway::generate_schema())?,
    }
    Ok(())
}

/// Runs `future` without waiting for remaining blocking tasks, such as a stalled DNS lookup.
fn block_on(future: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let runtime = LocalRuntime::new()?;
    let result = runtime.block_on(future);
    runtime.shutdown_background();
    result
}

fn run_gateway(arguments: &RunArguments) -> anyhow::Result<()> {
    let source = match (&arguments.config, &arguments.to) {
        (Some(path), _) => ConfigSource::read(path)?,
        (None, Some(endpoint)) => ConfigSource::for_endpoint(
            endpoint,
            &arguments.listen,
            &arguments.admin,
            &arguments.domain,
        ),
        (None, None) => unreachable!("clap requires --config or --to"),
    };
    allocator::configure_allocator();
    let logger = StderrLogger::start()?;
    let writer = logger.clone();
    tracing_subscriber::fmt().with_target(false).with_writer(move || writer.clone()).init();
    let result = block_on(async {
        tokio::task::spawn_local(allocator::collect_periodically());
        Gateway::run(&source, RunOptions { watch_config: arguments.watch }).await
    });
    logger.wait_for_flush();
    result
}

fn explain_request(out: &mut impl Write, arguments: ExplainArguments) -> anyhow::Result<()> {
    let mut request = http::Request::new(());
    *request.method_mut() = arguments.method;
    *request.uri_mut() = arguments.url;
    request.headers_mut().extend(arguments.header);
    let stages =
        seawall_gateway::explain_request(&ConfigSource::read(&arguments.config)?, request)?;
    if arguments.json {
        let stages = stages.iter().map(|stage| json!({ "stage": stage.name, "text": stage.text }));
        writeln!(out, "{}", json!({ "stages": stages.collect::<Vec<_>>() }))?;
        return Ok(());
    }
    let width = stages.iter().map(|stage| stage.name.len()).max().unwrap_or(0);
    for stage in stages {
        writeln!(out, "{:width$}  {}", stage.name, stage.text)?;
    }
    Ok(())
}
