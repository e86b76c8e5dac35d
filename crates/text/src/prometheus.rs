//! Selects samples from the Prometheus text exposition format.

use std::fmt;
use std::str::FromStr;

/// By Prometheus's naming conventions, a metric with one of these suffixes is a counter.
const COUNTER_SUFFIXES: [&str; 4] = ["_total", "_sum", "_count", "_bucket"];

/// A metric name with optional equality matchers for labels: `gc_seconds{quantile="1"}`.
#[derive(Clone, Debug)]
pub struct Selector {
    text: String,
}

/// The value of one series.
pub struct Sample<'a> {
    /// Name and value of each label. Escape sequences in values are not decoded.
    pub labels: Vec<(&'a str, &'a str)>,
    /// The value, which is finite.
    pub value: f64,
}

/// The metric name and labels at the start of a line. Escape sequences are not decoded.
struct Series<'a> {
    name: &'a str,
    labels: Vec<(&'a str, &'a str)>,
    remainder: &'a str,
}

impl<'a> Series<'a> {
    fn parse(line: &'a str) -> Option<Self> {
        let (name, remainder) = split_name(line)?;
        let mut labels = Vec::new();
        let Some(mut remainder) = remainder.strip_prefix('{') else {
            return Some(Self { name, labels, remainder });
        };
        loop {
            if let Some(remainder) = remainder.trim_start().strip_prefix('}') {
                return Some(Self { name, labels, remainder });
            }
            let (label, after_label) = split_name(remainder)?;
            let (value, after_value) = split_quoted(after_label.strip_prefix('=')?)?;
            labels.push((label, value));
            remainder = after_value.strip_prefix(',').unwrap_or(after_value);
        }
    }
}

fn split_name(text: &str) -> Option<(&str, &str)> {
    let is_name_character =
        |character: char| character.is_alphanumeric() || "_:.-".contains(character);
    let text = text.trim_start();
    let remainder = text.trim_start_matches(is_name_character);
    let name = &text[..text.len() - remainder.len()];
    (!name.is_empty()).then(|| (name, remainder.trim_start()))
}

fn split_quoted(text: &str) -> Option<(&str, &str)> {
    let text = text.trim_start().strip_prefix('"')?;
    let mut is_escaped = false;
    let (value, remainder) = text.split_once(|character: char| {
        let is_closing_quote = character == '"' && !is_escaped;
        is_escaped = character == '\\' && !is_escaped;
        is_closing_quote
    })?;
    Some((value, remainder.trim_start()))
}

impl Selector {
    fn to_series(&self) -> Series<'_> {
        Series::parse(&self.text).expect("from_str validated the selector")
    }

    /// Returns the finite values of the series in `exposition` that match the name and all labels.
    pub fn select_values(&self, exposition: &str) -> impl Iterator<Item = f64> {
        self.select_samples(exposition).map(|sample| sample.value)
    }

    /// Like [`select_values`](Self::select_values), with the labels that identify each series.
    pub fn select_samples<'a>(&self, exposition: &'a str) -> impl Iterator<Item = Sample<'a>> {
        let expected = self.to_series();
        let candidate_lines =
            exposition.lines().filter(move |line| line.trim_start().starts_with(expected.name));
        candidate_lines.filter_map(Series::parse).filter_map(move |series| {
            let Series { name, labels, remainder } = series;
            let value: f64 = remainder.split_whitespace().next()?.parse().ok()?;
            let is_match =
                name == expected.name && expected.labels.iter().all(|label| labels.contains(label));
            (is_match && value.is_finite()).then_some(Sample { labels, value })
        })
    }

    /// Returns whether the metric name has the unit `seconds`, as `process_cpu_seconds_total` does.
    pub fn is_in_seconds(&self) -> bool {
        let name = self.to_series().name;
        name.trim_end_matches("_total").trim_end_matches("_sum").ends_with("_seconds")
    }

    /// Returns whether the metric is a counter, by its `# TYPE` line or otherwise by its suffix.
    pub fn is_counter(&self, exposition: &str) -> bool {
        let name = self.to_series().name;
        let declared_type = exposition.lines().find_map(|line| {
            let mut tokens = line.strip_prefix('#')?.split_whitespace();
            let is_type_line = tokens.next()? == "TYPE" && tokens.next()? == name;
            if is_type_line { tokens.next() } else { None }
        });
        match declared_type {
            None | Some("untyped" | "unknown") => {
                COUNTER_SUFFIXES.iter().any(|suffix| name.ends_with(suffix))
            }
            Some(declared_type) => declared_type == "counter",
        }
    }
}

impl FromStr for Selector {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match Series::parse(text) {
            Some(series) if series.remainder.trim().is_empty() => {
                Ok(Self { text: text.trim().into() })
            }
            _ => Err(r#"expected a metric such as pool_used or pool_used{db="main"}"#),
        }
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

#[test]
fn selector_matches_only_series_with_its_name_and_labels() {
    let exposition = r#"# TYPE q counter
        q{db="a",op="r",} 1
        q { db = "b", op = "r" } 2e1 1700000
        q{sql="x,db=\"a\"} # \\",db="c,d"} 300 # {trace="1"} 9
        q_more 7
        q NaN"#;
    let parse_selector = |text: &str| text.parse::<Selector>().unwrap();
    let sums = ["q", r#"q{db="b"}"#, r#"q{op="r", db="a"}"#, r#"q{db="c,d"}"#, r#"q{b="a"}"#].map(
        |text| parse_selector(text).select_values(exposition).reduce(|sum, value| sum + value),
    );
    assert_eq!(sums, [Some(321.0), Some(20.0), Some(1.0), Some(300.0), None]);
    let is_counter =
        ["q", "q_more", "x_sum"].map(|text| parse_selector(text).is_counter(exposition));
    assert_eq!(is_counter, [true, false, true]);
    for text in ["", "q{db=a}", r#"q{db=~"a"}"#, "sum(q)", r#"q{db="a""#] {
        assert!(text.parse::<Selector>().is_err(), "{text}");
    }
}
