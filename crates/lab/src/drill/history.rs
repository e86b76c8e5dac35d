//! Result history of a drill, stored in the same directory as the drill file.

use std::io::{ErrorKind, Write};
use std::path::PathBuf;

use anyhow::{Context, ensure};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{DrillResult, DrillSpec};

const FORMAT_VERSION: u32 = 1;
const MAX_RUN_COUNT: usize = 100;

#[derive(Deserialize, Serialize)]
struct History {
    version: u32,
    /// Stored separately, because later failures may evict that run from `runs`.
    last_passed: Option<String>,
    /// Newest first.
    #[serde(default)]
    runs: Vec<Value>,
}

fn get_history_path(drill: &DrillSpec) -> PathBuf {
    drill.path.with_extension("results.json")
}

fn read_history(drill: &DrillSpec) -> anyhow::Result<History> {
    let path = get_history_path(drill);
    let file_name = path.display();
    let history: History = match seawall_text::read_file(&path, seawall_text::MAX_DOCUMENT_BYTES) {
        Err(error) if error.kind() == ErrorKind::NotFound => {
            History { version: FORMAT_VERSION, last_passed: None, runs: Vec::new() }
        }
        text => serde_json::from_str(&text.with_context(|| format!("cannot read {file_name}"))?)
            .with_context(|| format!("{file_name} is corrupt; delete it"))?,
    };
    ensure!(
        history.version == FORMAT_VERSION,
        "{file_name} has version={}, expected {FORMAT_VERSION}: another version of Seawall wrote it",
        history.version
    );
    Ok(history)
}

/// Adds `result` to the history and replaces the file atomically.
pub(super) fn save_result(drill: &DrillSpec, result: &DrillResult) -> anyhow::Result<()> {
    let DrillResult { finished, passed, seed, measured, problems, .. } = result;
    let mut history = read_history(drill)?;
    let run = json!({
        "finished": finished,
        "passed": passed,
        "seed": seed,
        "measured": measured,
        "problems": problems,
    });
    history.runs.insert(0, run);
    history.runs.truncate(MAX_RUN_COUNT);
    if *passed {
        history.last_passed = Some(finished.clone());
    }
    let default_permissions = std::os::unix::fs::PermissionsExt::from_mode(0o666);
    let mut file = tempfile::Builder::new()
        .permissions(default_permissions)
        .tempfile_in(drill.get_base_directory())?;
    writeln!(file, "{}", serde_json::to_string_pretty(&history)?)?;
    file.persist(get_history_path(drill))?;
    Ok(())
}

pub(super) fn is_overdue(drill: &DrillSpec) -> anyhow::Result<bool> {
    let Some(max_age) = drill.due else { return Ok(false) };
    let last_passed =
        read_history(drill)?.last_passed.and_then(|text| text.parse::<Timestamp>().ok());
    Ok(last_passed.is_none_or(|passed_at| {
        Timestamp::now().duration_since(passed_at).as_secs_f64() > max_age.as_secs_f64()
    }))
}
