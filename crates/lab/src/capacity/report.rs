//! Formats a capacity result. The terminal output and the HTML report share text and tables.

use std::collections::BTreeSet;

use maud::html;
use seawall_policy::capacity_plan::SCALE_OUT_PERCENT;

use super::{CapacityResult, LimitingFactor, StepResult};
use crate::report::{self, Chart, Point, ReferenceLine, Series, Table, format_number};

/// The latency axis ends at this multiple of the target, so that overload does not compress it.
const LATENCY_AXIS_FACTOR: f64 = 2.0;

impl StepResult {
    /// Returns the failure reason, or `passed`.
    pub fn describe_outcome(&self) -> &str {
        self.failure_reason.as_deref().unwrap_or("passed")
    }
}

impl CapacityResult {
    /// Returns the knee and the latency target as one line.
    pub fn format_summary(&self) -> String {
        let knee = format_number(self.knee);
        let target_ms = format_number(self.p99_target_ms);
        let qualifier = if self.limit == LimitingFactor::Service { "" } else { "at least " };
        if self.knee == 0.0 {
            return format!("No knee: no rate kept p99 within {target_ms} ms");
        }
        format!("Knee: {qualifier}{knee} requests per second, with p99 within {target_ms} ms")
    }

    /// Returns sentences on the knee's uncertainty and the dependency that saturates first.
    pub fn format_notes(&self) -> Vec<String> {
        let mut notes = vec![match (self.limit, self.knee_below) {
            _ if self.knee == 0.0 => {
                let outcome = self.steps.last().map_or("no step", StepResult::describe_outcome);
                format!("The service fails even when idle: {outcome}.")
            }
            (_, Some(upper_bound)) => format!(
                "The true knee is between {} and {}.",
                format_number(self.to_bounds().get_lower_bound()),
                format_number(upper_bound),
            ),
            (LimitingFactor::Generator, _) => {
                "The generator was the bottleneck: add threads (-t) or connections (-c).".into()
            }
            (LimitingFactor::MaxRate, _) => "The service met the target at --max-rate.".into(),
            _ => "The service met the target at every tested rate.".into(),
        }];
        if !self.confirmed {
            notes.push("The search ended early, so this result is not confirmed.".into());
        }
        if let Some(bottleneck) = self.dependencies.first()
            && let Some(rate) = bottleneck.saturation_rate
        {
            notes.push(format!(
                "{} saturates first, at a total of {} requests per second.",
                bottleneck.name,
                format_number(rate)
            ));
        }
        notes
    }

    /// Returns the tables of load levels and of dependencies, omitting an empty one.
    pub fn build_tables(&self) -> Vec<Table> {
        let target_label = format!("target ({SCALE_OUT_PERCENT}%)");
        let labelled_steps =
            [("idle", &self.at_idle), (&target_label, &self.at_target), ("knee", &self.at_knee)];
        let measured_steps =
            labelled_steps.iter().filter_map(|(label, step)| Some((*label, step.as_ref()?)));
        let gauge_names: BTreeSet<_> =
            measured_steps.clone().flat_map(|(_, step)| step.gauges.keys()).collect();
        let headers = ["Level", "requests/s", "p50 ms", "p99 ms"];
        let mut level_table =
            Table::new(headers.into_iter().chain(gauge_names.iter().map(|name| name.as_str())));
        for (label, step) in measured_steps {
            let load_values = [step.rate, step.latency_ms.p50, step.latency_ms.p99].map(Some);
            let gauge_values = gauge_names.iter().map(|name| step.gauges.get(*name).copied());
            level_table.add_numeric_row(label, load_values.into_iter().chain(gauge_values));
        }
        let mut dependency_table = Table::new([
            "Dependency",
            "calls/request",
            "calls/s at the knee",
            "capacity",
            "saturates at requests/s",
        ]);
        for load in &self.dependencies {
            let calls_at_knee = load.calls_per_request * self.knee;
            dependency_table.add_numeric_row(
                &load.name,
                [
                    Some(load.calls_per_request),
                    Some(calls_at_knee),
                    load.capacity,
                    load.saturation_rate,
                ],
            );
        }
        [level_table, dependency_table].into_iter().filter(|table| !table.is_empty()).collect()
    }

    /// Renders the HTML report. `comparison` is a sentence that compares it with a baseline.
    pub fn render_html(&self, comparison: Option<&str>) -> String {
        let mut step_table =
            Table::new(["Step", "requests/s", "goodput/s", "p50 ms", "p99 ms", "seconds"]);
        for (number, step) in (1..).zip(&self.steps) {
            let values =
                [step.rate, step.goodput, step.latency_ms.p50, step.latency_ms.p99, step.seconds];
            step_table.add_numeric_row(
                &format!("{number}. {}", step.describe_outcome()),
                values.map(Some),
            );
        }
        let body = html! {
            h1 { (self.format_summary()) }
            p { @for note in self.format_notes() { (note) " " } }
            @if let Some(comparison) = comparison { p { strong { (comparison) } } }
            div.charts { @for chart in self.build_charts() { (chart) } }
            @for table in self.build_tables() { (table) }
            h2 { "All steps, in order (" (format_number(self.seconds.round())) " s in total)" }
            (step_table)
        };
        report::render_page(&format!("Capacity of {}", self.url), &body)
    }

    fn build_charts(&self) -> [Chart; 2] {
        let newest_first = self.at_target.iter().chain(self.steps.iter().rev());
        let mut steps: Vec<_> = newest_first.collect();
        steps.sort_by(|left, right| left.rate.total_cmp(&right.rate));
        steps.dedup_by_key(|step| step.rate);
        let build_series = |name, get_value: fn(&StepResult) -> f64| Series {
            name,
            points: steps.iter().map(|step| Point { x: step.rate, y: get_value(step) }).collect(),
        };
        let has_knee = self.knee > 0.0 && self.limit == LimitingFactor::Service;
        let build_chart = |title, series| Chart {
            title,
            x_label: "offered requests per second",
            series,
            vertical_lines: has_knee
                .then_some(ReferenceLine { label: "knee", value: self.knee })
                .into_iter()
                .collect(),
            horizontal_line: None,
            y_limit: None,
        };
        let latency_series = vec![
            build_series("p99", |step| step.latency_ms.p99),
            build_series("p50", |step| step.latency_ms.p50),
        ];
        let goodput_series = vec![build_series("served within the target", |step| step.goodput)];
        [
            Chart {
                horizontal_line: Some(ReferenceLine { label: "target", value: self.p99_target_ms }),
                y_limit: Some(self.p99_target_ms * LATENCY_AXIS_FACTOR),
                ..build_chart("Latency, ms", latency_series)
            },
            build_chart("Goodput per second", goodput_series),
        ]
    }
}
