//! Traffic scenarios: the request rate over time, and the request mix.

mod mix;
mod schedule;
mod zipf;

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer};

pub(crate) use mix::{HttpMethod, Request, RequestMix};
pub(crate) use schedule::Schedule;

use crate::{Headers, Url, units};

/// Contents of a scenario file. Command-line flags override its fields.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Scenario {
    /// Target URL. Its path is the prefix of every request path.
    pub url: Option<Url>,
    /// Requests per second. With neither a rate nor stages, the load is closed-loop.
    #[serde(deserialize_with = "deserialize_rate")]
    pub rate: Option<f64>,
    /// Duration of the run.
    #[serde(deserialize_with = "deserialize_duration")]
    pub duration: Option<Duration>,
    /// Maximum number of requests in flight.
    pub connections: Option<usize>,
    /// Timeout of each attempt.
    #[serde(deserialize_with = "deserialize_duration")]
    pub timeout: Option<Duration>,
    /// Headers to send with every request.
    pub headers: Headers,
    pub(crate) retry: Option<RetryPolicy>,
    keys: zipf::Zipf,
    stage: Vec<schedule::RateStage>,
    spike: Vec<schedule::Spike>,
    request: Vec<mix::RequestSpec>,
}

/// Client retries after an error, a timeout, a 429 or a 5xx: exponential backoff with full jitter.
#[derive(Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct RetryPolicy {
    /// Maximum number of attempts, including the first.
    pub attempts: std::num::NonZeroU8,
    /// Upper bound of the first delay. The bound doubles after each attempt.
    #[serde(default, deserialize_with = "deserialize_duration_or_zero")]
    pub backoff: Duration,
}

impl Scenario {
    /// Reads and validates the scenario file at `path`.
    pub fn from_file(path: &Path) -> anyhow::Result<Self> {
        let scenario: Self = read_toml(path)?;
        ensure!(
            scenario.rate.is_none() || scenario.stage.is_empty(),
            "{}: set either `rate` or `[[stage]]`, not both",
            path.display()
        );
        Ok(scenario)
    }

    /// Returns the total duration of the stages, or `None` if there are none.
    pub fn sum_stage_durations(&self) -> Option<Duration> {
        self.stage.iter().map(|stage| stage.duration).reduce(Duration::saturating_add)
    }

    /// Returns the same request mix at a constant `rate`, without spikes or retries.
    pub(crate) fn with_constant_rate(&self, rate: f64, duration: Duration) -> Self {
        Self {
            rate: Some(rate),
            duration: Some(duration),
            spike: Vec::new(),
            retry: None,
            ..self.clone()
        }
    }
}

/// Errors include the line number but not the line's text, which may contain a secret.
pub(crate) fn read_toml<T: DeserializeOwned>(path: &Path) -> anyhow::Result<T> {
    let file_name = path.display();
    let text = seawall_text::read_file(path, seawall_text::MAX_DOCUMENT_BYTES)
        .with_context(|| format!("cannot read {file_name}"))?;
    ensure!(!text.trim().is_empty(), "{file_name} is empty");
    toml::from_str(&text).map_err(|error| {
        let error_offset = error.span().map_or(0, |span| span.start);
        let line_number = 1 + text.bytes().take(error_offset).filter(|byte| *byte == b'\n').count();
        anyhow!("{file_name}:{line_number}: {}", seawall_text::format_serde_error(error.message()))
    })
}

/// Deserializes a string or a number with one of the parsers in [`units`].
pub(crate) fn deserialize_with_parser<'de, D: Deserializer<'de>, T>(
    deserializer: D,
    parse: fn(&str) -> Result<T, &'static str>,
) -> Result<T, D::Error> {
    match toml::Value::deserialize(deserializer)? {
        toml::Value::String(text) => parse(&text),
        value => parse(&value.to_string()),
    }
    .map_err(D::Error::custom)
}

pub(crate) fn deserialize_duration<'de, D: Deserializer<'de>, T: From<Duration>>(
    deserializer: D,
) -> Result<T, D::Error> {
    deserialize_with_parser(deserializer, units::parse_duration).map(T::from)
}

pub(crate) fn deserialize_duration_or_zero<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Duration, D::Error> {
    deserialize_with_parser(deserializer, units::parse_duration_or_zero)
}

fn deserialize_number<'de, D: Deserializer<'de>, T: From<f64>>(
    deserializer: D,
) -> Result<T, D::Error> {
    deserialize_with_parser(deserializer, units::parse_number).map(T::from)
}

pub(crate) fn deserialize_rate<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<f64>, D::Error> {
    deserialize_with_parser(deserializer, units::parse_rate).map(Some)
}

fn deserialize_rate_or_zero<'de, D: Deserializer<'de>, T: From<f64>>(
    deserializer: D,
) -> Result<T, D::Error> {
    let parse =
        |text: &str| if matches!(text, "0" | "0/s") { Ok(0.0) } else { units::parse_rate(text) };
    deserialize_with_parser(deserializer, parse).map(T::from)
}
