//! Reads the operator's error pages.

use std::collections::BTreeMap;

use bytes::Bytes;
use http::StatusCode;

use super::RuntimeConfigBuilder;
use crate::config::Diagnostic;

const MAX_PAGE_BYTES: usize = 1 << 20;

/// The pages by their name, such as `503`, `50x` or `5xx`.
#[derive(Default)]
pub(crate) struct ErrorPages(BTreeMap<String, Bytes>);

impl ErrorPages {
    pub(super) fn read(builder: &mut RuntimeConfigBuilder<'_>) -> Result<Self, Diagnostic> {
        let Some(directory) = &builder.config.error_pages else { return Ok(Self::default()) };
        let help = "name a directory with files such as 503.html, 429.html or 5xx.html";
        let path = builder.resolve_path(directory);
        let entries = path.read_dir().map_err(|error| {
            directory.to_diagnostic(format!("cannot read {}: {error}", path.display()), help)
        })?;
        let mut pages = BTreeMap::new();
        for entry in entries.flatten() {
            let file_name = entry.file_name().to_string_lossy().to_ascii_lowercase();
            let Some((name, "html" | "htm")) = file_name.split_once('.') else { continue };
            if !matches!(name.as_bytes(), [b'4' | b'5', b'0'..=b'9' | b'x', b'0'..=b'9' | b'x']) {
                continue;
            }
            let file = builder.watch_file(&directory.join(entry.file_name()));
            let text = seawall_text::read_file(&file, MAX_PAGE_BYTES).map_err(|error| {
                let help = "save it as UTF-8, with at most 1 MiB";
                directory.to_diagnostic(format!("cannot read {}: {error}", file.display()), help)
            })?;
            pages.insert(name.to_owned(), text.into());
        }
        if pages.is_empty() {
            return Err(
                directory.to_diagnostic(format!("{} has no error page", path.display()), help)
            );
        }
        Ok(Self(pages))
    }

    /// The most specific page for `status`.
    pub(crate) fn find_page(&self, status: StatusCode) -> Option<&Bytes> {
        if self.0.is_empty() {
            return None;
        }
        [3, 2, 1]
            .into_iter()
            .find_map(|length| self.0.get(&format!("{:x<3}", &status.as_str()[..length])))
    }
}
