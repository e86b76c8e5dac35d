//! Output files of `seawall capacity` and `seawall drill`.

use std::fs::{self, File};
use std::path::Path;

use anyhow::Context;

/// Called before a run, so that an invalid path does not waste it. An existing file is unchanged.
pub(crate) fn check_writable(path: &Path) -> anyhow::Result<()> {
    let open_result = if path.exists() {
        File::options().append(true).open(path)
    } else {
        tempfile::tempfile_in(Path::new(".").join(path).with_file_name(""))
    };
    open_result.map(drop).with_context(|| format_write_error(path))
}

/// Writes the result of `render` to `path`. Does nothing if `path` is `None`.
pub(crate) fn write_output_file(
    path: Option<&Path>,
    render: impl FnOnce() -> String,
) -> anyhow::Result<()> {
    let Some(path) = path else { return Ok(()) };
    fs::write(path, render()).with_context(|| format_write_error(path))
}

fn format_write_error(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
