//! Settings of scheduled jobs.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use croner::parser::{CronParser, FixedTimeRule};
use jiff::tz::TimeZone;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    ConfigHeaderName, ConfigHeaderValue, HostPattern, HttpMethod, NonZeroDuration, OneOrMany,
    RequestTarget, ScalarOrTable, SpannedValue, display_inner, parse_literal, text_value,
};

/// A scheduled job. One gateway of the fleet runs it at each tick.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct JobConfig {
    /// A cron expression with five fields, or six with the seconds first.
    pub cron: Option<SpannedValue<CronExpression>>,
    /// The time zone of `cron`. The default is UTC.
    pub time_zone: Option<SpannedValue<TimeZoneName>>,
    /// A fixed interval between runs, used instead of `cron`.
    pub every: Option<NonZeroDuration>,
    /// The timeout of one run, after which the run is stopped.
    pub timeout: NonZeroDuration,
    /// A request to send through the routes.
    pub request: Option<ScalarOrTable<RequestTarget, JobRequestConfig>>,
    /// Paths to prefetch into the cache.
    pub warm: OneOrMany<RequestTarget>,
    /// The Host of the requests for `request` and `warm`.
    pub host: Option<SpannedValue<HostPattern>>,
    /// A program and its arguments, executed without a shell.
    pub command: Vec<String>,
}

impl Default for JobConfig {
    fn default() -> Self {
        Self {
            cron: None,
            time_zone: None,
            every: None,
            timeout: parse_literal("1h"),
            request: None,
            warm: OneOrMany::default(),
            host: None,
            command: Vec::new(),
        }
    }
}

/// The HTTP request that a job sends.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct JobRequestConfig {
    /// The path, with an optional query.
    pub path: RequestTarget,
    /// The request method.
    #[serde(default = "default_method")]
    pub method: HttpMethod,
    /// The request headers.
    #[serde(default)]
    pub headers: BTreeMap<ConfigHeaderName, ConfigHeaderValue>,
    /// The request body.
    #[serde(default)]
    pub body: String,
}

fn default_method() -> HttpMethod {
    parse_literal("POST")
}

impl From<RequestTarget> for JobRequestConfig {
    fn from(path: RequestTarget) -> Self {
        Self { path, method: default_method(), headers: BTreeMap::new(), body: String::new() }
    }
}

/// A cron expression with the semantics of Vixie cron.
#[derive(Clone, Debug)]
pub struct CronExpression(
    /// The parsed expression.
    pub croner::Cron,
);

impl FromStr for CronExpression {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // As in Vixie cron, "30 2,14 * * *" is a fixed-time schedule for daylight saving changes.
        let parser = CronParser::builder()
            .fixed_time_rule(FixedTimeRule::NoWildcard)
            .dom_and_dow(requires_both_day_fields(text))
            .build();
        let expected =
            r#"expected minute, hour, day, month and weekday, such as "30 2 * * MON-FRI""#;
        parser.parse(text).map(Self).or(Err(expected.into()))
    }
}

/// Vixie cron requires both the day of the month and the day of the week to match if either field
/// starts with `*`, as `*/2` does. Otherwise one match suffices.
fn requires_both_day_fields(expression: &str) -> bool {
    let fields: Vec<_> = expression.split_whitespace().collect();
    let has_seconds = fields.len() > 5;
    match fields[usize::from(has_seconds)..] {
        [_, _, day_of_month, _, day_of_week, ..] => {
            day_of_month.starts_with('*') || day_of_week.starts_with('*')
        }
        _ => false,
    }
}

/// A time zone, written as its IANA name.
#[derive(Clone, Debug)]
pub struct TimeZoneName(
    /// The zone's rules from the time zone database.
    pub TimeZone,
);

impl FromStr for TimeZoneName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        TimeZone::get(text)
            .map(Self)
            .or(Err(r#"expected a time zone such as "Europe/Paris""#.into()))
    }
}

impl fmt::Display for TimeZoneName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.iana_name().unwrap_or("UTC"))
    }
}

display_inner!(CronExpression);
text_value!(CronExpression);
text_value!(TimeZoneName);
