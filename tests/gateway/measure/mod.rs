//! The `load`, `capacity` and `plan` commands.

mod capacity;
mod load;
mod plan;
mod traffic;

use std::fs;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::support::{build_seawall_command, capture_stdout};

/// A temporary directory in which `seawall` commands run.
struct WorkingDirectory {
    directory: TempDir,
}

struct CommandResult {
    exit_code: i32,
    /// Standard output, followed by standard error.
    text: String,
}

impl WorkingDirectory {
    fn new() -> Self {
        Self { directory: TempDir::new().unwrap() }
    }

    fn with_file(file_name: &str, content: impl AsRef<[u8]>) -> Self {
        let working_directory = Self::new();
        fs::write(working_directory.directory.path().join(file_name), content).unwrap();
        working_directory
    }

    fn read_file(&self, file_name: &str) -> String {
        fs::read_to_string(self.directory.path().join(file_name)).unwrap()
    }

    fn build_command(&self, arguments: &str) -> Command {
        let mut command = build_seawall_command();
        command.current_dir(&self.directory).args(arguments.split_whitespace());
        command
    }

    /// Runs a command with `--json`, which must succeed, and parses its standard output.
    #[track_caller]
    fn run_json(&self, arguments: &str) -> Value {
        capture_stdout(self.build_command(arguments).arg("--json")).parse().unwrap()
    }

    /// Runs a command that may fail.
    fn run_command(&self, arguments: &str) -> CommandResult {
        let result = self.build_command(arguments).output().unwrap();
        CommandResult {
            exit_code: result.status.code().unwrap(),
            text: String::from_utf8([result.stdout, result.stderr].concat()).unwrap(),
        }
    }
}

#[track_caller]
fn get_counts<const N: usize>(report: &Value, keys: [&str; N]) -> [usize; N] {
    keys.map(|key| {
        report[key].as_u64().unwrap_or_else(|| panic!("no integer {key} in {report}")) as usize
    })
}
