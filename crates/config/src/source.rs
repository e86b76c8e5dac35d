//! The text of a config: reading, environment variable expansion, parsing and diagnostics.

use std::ops::Range;
use std::path::{Path, PathBuf};

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use toml::de::{DeTable, DeValue};

use super::{Config, EndpointAddress, HostPattern, ListenAddress, redaction};

/// The length at which a diagnostic's message is truncated, because it may quote a key of any
/// length.
const MAX_MESSAGE_CHARS: usize = 1000;
const MAX_WORD_CHARS: usize = 100;

/// A config that is unreadable or invalid. It displays the file, the line, a caret and a help text.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ConfigError(String);

/// An error in a config, before it is rendered with its source line.
#[derive(Debug)]
pub struct Diagnostic {
    /// What is wrong.
    pub message: String,
    /// How to correct it.
    pub help: Option<String>,
    /// The byte range in the config's text, if the error has one.
    pub span: Option<Range<usize>>,
}

/// The unparsed text of a config, and the file that it was read from.
#[derive(Clone, PartialEq)]
pub struct ConfigSource {
    /// The path of the file, or `None` if the config was created in memory.
    pub file: Option<PathBuf>,
    text: String,
}

/// The settings that locate a running gateway, with their paths resolved.
#[derive(Debug, Default)]
pub struct AdminSettings {
    /// The config's `admin`.
    pub address: Option<ListenAddress>,
    /// The config's `state_dir`.
    pub state_directory: Option<PathBuf>,
}

impl ConfigSource {
    /// Reads the config at `file` without parsing it.
    pub fn read(file: &Path) -> Result<Self, ConfigError> {
        let text = seawall_text::read_file(file, seawall_text::MAX_DOCUMENT_BYTES)
            .map_err(|error| ConfigError(format!("cannot read {}: {error}", file.display())))?;
        Ok(Self { file: Some(file.into()), text })
    }

    /// Wraps a config that has no file. Its paths are relative to the working directory.
    pub fn from_text(text: String) -> Self {
        Self { file: None, text }
    }

    /// Generates a config that forwards all requests from `listen` to `endpoint`, with the admin
    /// port at `admin`. With `domains`, it serves them over HTTPS on the standard ports instead.
    pub fn for_endpoint(
        endpoint: &EndpointAddress,
        listen: &ListenAddress,
        admin: &ListenAddress,
        domains: &[HostPattern],
    ) -> Self {
        let send_host = if endpoint.is_https() { "endpoint" } else { "keep" };
        let endpoint = endpoint.to_string();
        let listen = listen.to_string();
        let admin = admin.to_string();
        let mut config = toml::toml! {
            listen = listen
            admin = admin
            [upstream.app]
            endpoints = [endpoint]
            [[route]]
            upstream = "app"
            send_host = send_host
        };
        if !domains.is_empty() {
            let domains: Vec<_> = domains.iter().map(ToString::to_string).collect();
            config.remove("listen");
            config.extend(toml::toml! { acme.domains = domains });
        }
        Self::from_text(config.to_string())
    }

    /// Resolves `path` relative to the config's directory.
    pub fn resolve_path(&self, path: &Path) -> PathBuf {
        self.file.as_deref().and_then(Path::parent).unwrap_or(Path::new("")).join(path)
    }

    /// Parses only `admin` and `state_dir`, so that a command can locate the gateway without the
    /// environment variables that hold its secrets, and despite a syntax error elsewhere.
    pub fn parse_admin_settings(&self) -> Result<AdminSettings, ConfigError> {
        #[derive(Deserialize)]
        struct UnresolvedSettings {
            admin: Option<ListenAddress>,
            state_dir: Option<PathBuf>,
        }
        let should_expand = |key: &str| matches!(key, "admin" | "state_dir");
        let (document, _) = DeTable::parse_recoverable(&self.text);
        let settings: UnresolvedSettings = Self::expand_document(document, should_expand)
            .map_err(|diagnostic| self.render_diagnostic(diagnostic))?;
        Ok(AdminSettings {
            address: settings.admin.map(|address| self.resolve_address(&address)),
            state_directory: settings.state_dir.map(|path| self.resolve_path(&path)),
        })
    }

    /// Resolves the path of a Unix socket relative to the config's directory.
    pub fn resolve_address(&self, address: &ListenAddress) -> ListenAddress {
        match address {
            ListenAddress::Unix(path) => ListenAddress::Unix(self.resolve_path(path)),
            ListenAddress::Tcp(_) => address.clone(),
        }
    }

    /// Returns a function that maps a byte offset to its line number, counted from 1.
    pub fn build_line_index(&self) -> impl Fn(usize) -> usize + use<> {
        let line_ends: Vec<_> = self.text.match_indices('\n').map(|(offset, _)| offset).collect();
        move |offset| 1 + line_ends.partition_point(|&line_end| line_end < offset)
    }

    /// Converts the text to JSON without defaults or environment variable expansion. Returns null
    /// if the text is invalid.
    pub fn to_raw_json(&self) -> serde_json::Value {
        self.parse_and_expand(|_| false).unwrap_or_default()
    }

    /// Parses the config, with environment variables expanded.
    pub fn parse(&self) -> Result<Config, Diagnostic> {
        self.parse_and_expand(|_| true)
    }

    /// Expands environment variables only below the top-level keys that `should_expand` accepts.
    fn parse_and_expand<T: DeserializeOwned>(
        &self,
        should_expand: impl Fn(&str) -> bool,
    ) -> Result<T, Diagnostic> {
        let document = DeTable::parse(&self.text).map_err(|error| convert_toml_error(&error))?;
        Self::expand_document(document, should_expand)
    }

    fn expand_document<T: DeserializeOwned>(
        mut document: toml::Spanned<DeTable<'_>>,
        should_expand: impl Fn(&str) -> bool,
    ) -> Result<T, Diagnostic> {
        let mut expanded_spans = Vec::new();
        for (key, value) in document.get_mut().iter_mut() {
            if should_expand(key.get_ref()) {
                expand_value(value, &mut expanded_spans)?;
            }
        }
        T::deserialize(toml::Deserializer::from(document)).map_err(|error| {
            let mut diagnostic = convert_toml_error(&error);
            let is_expanded =
                diagnostic.span.as_ref().is_some_and(|span| expanded_spans.contains(span));
            if is_expanded && error.message().starts_with("invalid type: string") {
                diagnostic.help =
                    Some("an environment variable can only expand to a string".into());
            }
            diagnostic
        })
    }

    /// Whether `value`, a part of a parsed string, may have come from an environment variable.
    pub fn may_be_from_environment(&self, value: &str) -> bool {
        self.text.contains("${") && !self.text.contains(value)
    }

    /// Renders `diagnostic` with its source line, in which possible secrets are redacted.
    pub fn render_diagnostic(&self, diagnostic: Diagnostic) -> ConfigError {
        let name = self.file.as_deref().map_or("the config".into(), Path::to_string_lossy);
        let message: String = diagnostic.message.chars().take(MAX_MESSAGE_CHARS).collect();
        let title = |text: String| Group::with_title(Level::ERROR.no_name().primary_title(text));
        let mut report = match diagnostic.span {
            Some(span) => {
                let line_start = self.text[..span.start].rfind('\n').map_or(0, |end| end + 1);
                let (preceding_text, rest) = self.text.split_at(line_start);
                let line =
                    redaction::redact_line(preceding_text, rest.lines().next().unwrap_or_default());
                let caret_start = line.len().min(span.start - line_start);
                let caret_end = line.len().min(span.end - line_start);
                let snippet = Snippet::source(line).line_start(1 + preceding_text.lines().count());
                let caret = AnnotationKind::Primary.span(caret_start..caret_end);
                title(message).element(snippet.path(name).annotation(caret))
            }
            None => title(format!("{name}: {message}")),
        };
        if let Some(help) = &diagnostic.help {
            report = report.element(Level::HELP.message(help));
        }
        ConfigError(Renderer::plain().render(&[report]))
    }
}

/// Expands `${NAME}` in every string in `value`, and appends their spans to `expanded_spans`.
///
/// Expansion runs after parsing, so a variable cannot inject keys.
fn expand_value(
    value: &mut toml::Spanned<DeValue<'_>>,
    expanded_spans: &mut Vec<Range<usize>>,
) -> Result<(), Diagnostic> {
    let span = value.span();
    match value.get_mut() {
        DeValue::String(text) if text.contains("${") => {
            *text = expand_string(text, &span)?.into();
            expanded_spans.push(span);
            Ok(())
        }
        DeValue::Array(items) => {
            items.iter_mut().try_for_each(|item| expand_value(item, expanded_spans))
        }
        DeValue::Table(table) => {
            table.iter_mut().try_for_each(|(_, item)| expand_value(item, expanded_spans))
        }
        _ => Ok(()),
    }
}

/// Expands `${NAME}` from the environment, and `$${` to `${`. An error is reported at `span`.
fn expand_string(text: &str, span: &Range<usize>) -> Result<String, Diagnostic> {
    let build_diagnostic = |message: String, help: &str| Diagnostic {
        message,
        help: Some(help.into()),
        span: Some(span.clone()),
    };
    let mut expanded = String::new();
    let mut rest = text;
    while let Some((before, after)) = rest.split_once("${") {
        expanded += before;
        if before.ends_with('$') {
            expanded.push('{');
            rest = after;
            continue;
        }
        let Some((name, after_variable)) = after.split_once('}') else {
            let help = "write `$${` for a literal `${`";
            return Err(build_diagnostic("`${` has no closing `}`".into(), help));
        };
        expanded += &std::env::var(name).map_err(|_| {
            let message = format!("the environment variable {name} is not set");
            let help = match name.parse::<u8>() {
                Ok(_) => "write a group of `path_regex` without braces, as in $1",
                Err(_) => "set it in Seawall's environment, or write `$${` for a literal `${`",
            };
            build_diagnostic(message, help)
        })?;
        rest = after_variable;
    }
    Ok(expanded + rest)
}

/// Rewrites a TOML or serde error in terms of config keys, and adds a help text.
fn convert_toml_error(error: &toml::de::Error) -> Diagnostic {
    let serde_message = error.message();
    let mut quoted_words = serde_message.split('`').skip(1).step_by(2);
    let is_expected_table =
        serde_message.starts_with("invalid type") && serde_message.contains(", expected struct ");
    let (message, help) = match quoted_words.next() {
        Some(key) if serde_message.starts_with("unknown field") => {
            (format!("unknown key `{key}`"), Some(suggest_name(key, quoted_words, "keys here")))
        }
        Some(key) if serde_message.starts_with("missing field") => {
            (format!("`{key}` is missing"), Some(format!("add `{key} = …` to this table")))
        }
        _ if serde_message == "invalid type: map, expected a sequence" => (
            "this must be a list".into(),
            Some("give each item double brackets: `[[route]]`".into()),
        ),
        _ if is_expected_table => (
            "this must be a table".into(),
            Some("write `{ key = value }`, or `{}` for its defaults".into()),
        ),
        _ => (seawall_text::format_serde_error(serde_message), None),
    };
    Diagnostic { message, help, span: error.span() }
}

/// Returns a help text for the unknown `word`: the closest of `candidates` by Jaro-Winkler
/// similarity, or the first few if none is close. `plural_noun` says what the candidates are.
pub fn suggest_name<'a>(
    word: &str,
    candidates: impl Iterator<Item = &'a str>,
    plural_noun: &str,
) -> String {
    const MIN_SIMILARITY: f64 = 0.8;
    const MAX_LISTED_CANDIDATES: usize = 64;
    let word: String = word.to_lowercase().chars().take(MAX_WORD_CHARS).collect();
    let candidates: Vec<_> = candidates.collect();
    let similarity = |candidate: &str| strsim::jaro_winkler(&word, &candidate.to_lowercase());
    match candidates.iter().max_by(|left, right| similarity(left).total_cmp(&similarity(right))) {
        Some(closest) if similarity(closest) > MIN_SIMILARITY => {
            format!("did you mean `{closest}`?")
        }
        Some(_) => {
            let (listed, omitted) =
                candidates.split_at(candidates.len().min(MAX_LISTED_CANDIDATES));
            let suffix =
                if omitted.is_empty() { "".into() } else { format!(" and {} more", omitted.len()) };
            format!("the {plural_noun} are {}{suffix}", listed.join(", "))
        }
        None => format!("there are no {plural_noun} yet"),
    }
}
