//! Parsing and validation of a drill file.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use serde::de::{DeserializeOwned, Error};
use serde::{Deserialize, Deserializer};

use super::fault::Fault;
use super::metric::DrillMetric;
use super::write_verifier::WriteCheckConfig;
use crate::scenario::{Scenario, deserialize_duration, deserialize_with_parser, read_toml};
use crate::{load, units};

const DEFAULT_STEADY_DURATION: Duration = Duration::from_secs(2);
const DEFAULT_SETTLE_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_FAULT_COUNT: usize = 32;

/// Bounds the size of the timeline and the number of written records.
const MAX_DURATION: Duration = Duration::from_hours(2);

/// Contents of a drill file.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DrillSpec {
    /// Display name: one line of 1 to 200 bytes.
    pub name: String,
    /// Path of each gateway's config file.
    #[serde(rename = "gateway", deserialize_with = "deserialize_one_or_many")]
    pub gateway_configs: Vec<PathBuf>,
    #[serde(rename = "traffic", deserialize_with = "deserialize_one_or_many")]
    raw_traffic: Vec<toml::Value>,
    pub(super) writes: Option<WriteCheckConfig>,
    #[serde(default, deserialize_with = "deserialize_metric_values")]
    pub(super) require: BTreeMap<DrillMetric, f64>,
    #[serde(default, deserialize_with = "deserialize_metric_values")]
    pub(super) predict: BTreeMap<DrillMetric, f64>,
    #[serde(default)]
    pub(super) abort: AbortCondition,
    /// Duration of the traffic before the first fault.
    #[serde(default = "get_default_steady_duration", deserialize_with = "deserialize_duration")]
    pub(super) steady: Duration,
    /// Timeout for returning to the steady state after the last fault.
    #[serde(default = "get_default_settle_timeout", deserialize_with = "deserialize_duration")]
    pub(super) settle: Duration,
    /// Maximum age of the last passing run.
    #[serde(default, deserialize_with = "deserialize_duration")]
    pub(super) due: Option<Duration>,
    pub(super) seed: Option<u32>,
    #[serde(default, rename = "fault")]
    pub(super) faults: Vec<Fault>,
    #[serde(skip)]
    pub(super) traffic: Vec<Scenario>,
    #[serde(skip)]
    pub(super) path: PathBuf,
}

/// The drill aborts when availability over the last `window` is below `availability`.
#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct AbortCondition {
    #[serde(deserialize_with = "deserialize_ratio")]
    pub availability: f64,
    #[serde(rename = "for", deserialize_with = "deserialize_duration")]
    pub window: Duration,
}

impl Default for AbortCondition {
    fn default() -> Self {
        Self { availability: 0.5, window: Duration::from_secs(30) }
    }
}

impl DrillSpec {
    /// Reads and validates the drill file at `path`, and the scenario files that it references.
    pub fn from_file(path: &Path) -> anyhow::Result<Self> {
        let mut drill: Self = read_toml(path)?;
        drill.path = std::path::absolute(path)?;
        drill.validate_and_resolve().with_context(|| path.display().to_string())?;
        Ok(drill)
    }

    /// Returns the base of relative paths, which is also the working directory of commands.
    pub(super) fn get_base_directory(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    /// Returns the sum of `steady`, the time until the last fault ends, and `settle`.
    fn compute_max_duration(&self) -> Duration {
        let last_fault_end =
            self.faults.iter().map(|fault| fault.start_offset + fault.duration).max();
        self.steady + last_fault_end.unwrap_or_default() + self.settle
    }

    fn validate_and_resolve(&mut self) -> anyhow::Result<()> {
        ensure!(
            (1..=200).contains(&self.name.len()) && !self.name.contains(char::is_control),
            "`name` must be one line of 1 to 200 bytes"
        );
        ensure!(
            (1..=MAX_FAULT_COUNT).contains(&self.faults.len()),
            "expected 1 to {MAX_FAULT_COUNT} `[[fault]]` tables, found {}",
            self.faults.len()
        );
        ensure!(
            !self.require.is_empty() || !self.predict.is_empty(),
            r#"this drill cannot fail: add a criterion such as `require = {{ availability = "99%" }}`"#
        );
        let max_duration = self.compute_max_duration();
        ensure!(
            max_duration <= MAX_DURATION,
            "`steady`, the faults and `settle` total {max_duration:?}, over the limit of two hours"
        );
        let checks_writes = self.require.contains_key(&DrillMetric::LostWrites)
            || self.predict.contains_key(&DrillMetric::LostWrites);
        ensure!(self.writes.is_some() || !checks_writes, "`lost_writes` needs `writes`");
        if let Some(writes) = &self.writes {
            writes.validate(max_duration)?;
        }
        self.gateway_configs =
            self.gateway_configs.iter().map(|path| self.get_base_directory().join(path)).collect();
        let scenarios =
            self.raw_traffic.iter().map(|value| self.resolve_scenario(value).context("traffic"));
        self.traffic = scenarios.collect::<Result<_, _>>()?;
        Ok(())
    }

    /// `value` is the path of a scenario file, or an inline scenario.
    fn resolve_scenario(&self, value: &toml::Value) -> anyhow::Result<Scenario> {
        let mut scenario = match value {
            toml::Value::String(path) => {
                Scenario::from_file(&self.get_base_directory().join(path))?
            }
            table => deserialize_value(table.clone())?,
        };
        ensure!(scenario.url.is_some(), "`url` is required");
        match (scenario.rate, scenario.sum_stage_durations()) {
            (Some(_), None) => {}
            (None, Some(stages_duration)) => {
                let max_duration = self.compute_max_duration();
                ensure!(
                    stages_duration >= max_duration,
                    "the stages last {stages_duration:?}, but `steady`, the faults and `settle` \
                     total {max_duration:?}"
                );
            }
            _ => bail!(r#"set either `rate`, such as "100/s", or `[[stage]]`"#),
        }
        // The drill stops its traffic itself.
        scenario.duration = None;
        scenario.connections.get_or_insert(load::OPEN_LOOP_CONNECTIONS);
        Ok(scenario)
    }
}

fn get_default_steady_duration() -> Duration {
    DEFAULT_STEADY_DURATION
}

fn get_default_settle_timeout() -> Duration {
    DEFAULT_SETTLE_TIMEOUT
}

/// Discards the source error, because it may quote a secret.
fn deserialize_value<T: DeserializeOwned>(value: toml::Value) -> anyhow::Result<T> {
    value.try_into().map_err(|error: toml::de::Error| {
        anyhow!("{}", seawall_text::format_serde_error(error.message()))
    })
}

/// Deserializes a single item or a non-empty list.
pub(super) fn deserialize_one_or_many<'de, D: Deserializer<'de>, T: DeserializeOwned>(
    deserializer: D,
) -> Result<Vec<T>, D::Error> {
    let items = match toml::Value::deserialize(deserializer)? {
        toml::Value::Array(items) if items.is_empty() => {
            return Err(D::Error::custom("the list is empty"));
        }
        toml::Value::Array(items) => items,
        item => vec![item],
    };
    items.into_iter().map(|item| deserialize_value(item).map_err(D::Error::custom)).collect()
}

pub(super) fn deserialize_ratio<'de, D: Deserializer<'de>, T: From<f64>>(
    deserializer: D,
) -> Result<T, D::Error> {
    deserialize_with_parser(deserializer, units::parse_ratio).map(T::from)
}

fn deserialize_metric_values<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<BTreeMap<DrillMetric, f64>, D::Error> {
    let mut values = BTreeMap::new();
    for (metric, raw_value) in BTreeMap::<DrillMetric, toml::Value>::deserialize(deserializer)? {
        let text = raw_value.as_str().map_or_else(|| raw_value.to_string(), Into::into);
        let value = metric
            .parse_value(&text)
            .map_err(|reason| D::Error::custom(format!("{metric}: {reason}")))?;
        values.insert(metric, value);
    }
    Ok(values)
}
