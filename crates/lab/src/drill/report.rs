//! HTML report of a drill.

use maud::html;

use super::DrillResult;
use super::result::TrafficSample;
use crate::report::{self, Chart, ReferenceLine, Series};

impl DrillResult {
    /// Renders a self-contained HTML report.
    pub fn render_html(&self) -> String {
        let start_times = [0.0].into_iter().chain(self.traffic.iter().map(|sample| sample.seconds));
        let mut samples: Vec<_> = self.traffic.iter().zip(start_times).collect();
        // The last sample may be too short for a meaningful rate.
        samples.pop();
        let build_series = |name, compute_value: &dyn Fn(&TrafficSample, f64) -> f64| {
            let points = samples.iter().map(|(sample, start_seconds)| report::Point {
                x: sample.seconds,
                y: compute_value(sample, sample.seconds - start_seconds),
            });
            Series { name, points: points.filter(|point| point.y.is_finite()).collect() }
        };
        let build_chart = |title, series| Chart {
            title,
            x_label: "seconds",
            series,
            vertical_lines: (self.fault_periods.iter())
                .flat_map(|period| [("fault", period.start), ("undone", period.end)])
                .map(|(label, value)| ReferenceLine { label, value })
                .collect(),
            horizontal_line: None,
            y_limit: None,
        };
        let rate_series = vec![
            build_series("served", &|sample, seconds| sample.served as f64 / seconds),
            build_series("failed", &|sample, seconds| sample.failed as f64 / seconds),
        ];
        let availability_series = build_series("served", &|sample, _| {
            100.0 * sample.served as f64 / (sample.served + sample.failed) as f64
        });
        let body = html! {
            h1 { (if self.passed { "Passed" } else { "Failed" }) ": " (self.name) }
            p {
                "Finished " (self.finished)
                @if let Some(seed) = self.seed { ", with seed " (seed) }
                "."
            }
            @if !self.problems.is_empty() {
                ul { @for problem in &self.problems { li { (problem) } } }
            }
            (self.build_metric_table())
            div.charts {
                (build_chart("Requests per second", rate_series))
                (build_chart("Availability, %", vec![availability_series]))
            }
            h2 { "Timeline" }
            div.table { table.timeline { tbody { @for event in &self.timeline {
                tr { td { (format!("{:.1} s", event.seconds)) } td { (event.text) } }
            } } } }
        };
        report::render_page("drill", &body)
    }
}
