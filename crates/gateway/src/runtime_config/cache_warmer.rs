//! Reads the list of URLs in `cache.warm`.

use std::sync::Arc;
use std::time::Duration;

use http::Uri;

use crate::config::Diagnostic;
use crate::runtime_config::RuntimeConfigBuilder;

const MAX_FILE_BYTES: usize = 64 << 20;

pub(crate) struct CacheWarmer {
    pub urls: Vec<Uri>,
    pub request_interval: Duration,
}

impl CacheWarmer {
    pub(crate) fn build(
        builder: &mut RuntimeConfigBuilder<'_>,
    ) -> Result<Option<Arc<Self>>, Diagnostic> {
        let settings = &builder.config.cache;
        let Some(file) = &settings.warm else { return Ok(None) };
        let path = builder.watch_file(file);
        let help = "write one absolute URL per line, as clients request it, such as \
                    https://example.com/feed";
        let build_diagnostic =
            |problem: String| file.to_diagnostic(format!("{}{problem}", path.display()), help);
        let list = seawall_text::read_file(&path, MAX_FILE_BYTES)
            .map_err(|error| build_diagnostic(format!(": {error}")))?;
        // Commas are common in a query, so only those before it count as column separators.
        let lines = list.lines().filter_map(|line| line.split('?').next());
        seawall_text::list::check_single_column(&Vec::from_iter(lines).join("\n"))
            .map_err(|problem| build_diagnostic(format!(": {problem}")))?;
        let parse_line = |(line_number, text): (usize, &str)| {
            let url = text
                .parse()
                .ok()
                .filter(|url: &Uri| matches!(url.scheme_str(), Some("http" | "https")));
            url.ok_or_else(|| {
                build_diagnostic(format!(":{line_number}: expected an http or https URL"))
            })
        };
        let urls =
            seawall_text::list::parse_items(&list).map(parse_line).collect::<Result<_, _>>()?;
        let rate = settings.warm_rate;
        Ok(Some(Arc::new(Self { urls, request_interval: rate.period / rate.count.get() })))
    }
}
