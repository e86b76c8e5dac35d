//! Line charts as inline SVG.

use maud::{Html, Output, ToHtml, html};

use super::format_number;

// The view box and the edges of the plot area, in SVG units.
const VIEW_BOX: &str = "0 0 480 300";
const LEFT: f64 = 56.0;
const RIGHT: f64 = 456.0;
const TOP: f64 = 20.0;
const BOTTOM: f64 = 256.0;
/// Distance between a line and its label.
const LABEL_MARGIN: f64 = 6.0;
const LINE_HEIGHT: f64 = 18.0;
const MAX_TICKS: f64 = 6.0;

/// A line chart whose axes start at zero.
pub struct Chart {
    /// Caption, which also describes the y axis.
    pub title: &'static str,
    /// Label of the x axis.
    pub x_label: &'static str,
    /// Data series. The style sheet defines colors for three.
    pub series: Vec<Series>,
    /// Vertical reference lines.
    pub vertical_lines: Vec<ReferenceLine>,
    /// Horizontal reference line.
    pub horizontal_line: Option<ReferenceLine>,
    /// Upper bound of the y axis. Points above the axis are clipped to it and drawn hollow.
    pub y_limit: Option<f64>,
}

/// One line of a [`Chart`].
pub struct Series {
    /// Label in the legend.
    pub name: &'static str,
    /// Data points in drawing order.
    pub points: Vec<Point>,
}

/// A data point, in the units of the axes.
pub struct Point {
    /// Value on the horizontal axis.
    pub x: f64,
    /// Value on the vertical axis.
    pub y: f64,
}

/// A labelled dashed line across the plot area.
pub struct ReferenceLine {
    /// Text next to the line.
    pub label: &'static str,
    /// Position, in the unit of the axis that the line crosses.
    pub value: f64,
}

struct Axis {
    tick_interval: f64,
    max_value: f64,
    /// SVG coordinate of zero.
    start_coordinate: f64,
    /// SVG coordinate of `max_value`.
    end_coordinate: f64,
}

impl Axis {
    /// Ends the axis at the first tick at or above `data_max`. The tick interval is 1, 2 or 5
    /// times a power of ten.
    fn new(data_max: f64, start_coordinate: f64, end_coordinate: f64) -> Self {
        let data_max = if data_max.is_normal() { data_max } else { 1.0 };
        let magnitude = 10f64.powf((data_max / MAX_TICKS).log10().floor());
        let tick_interval = [1.0, 2.0, 5.0]
            .into_iter()
            .map(|factor| factor * magnitude)
            .find(|interval| data_max / interval <= MAX_TICKS)
            .unwrap_or(10.0 * magnitude);
        let max_value = (data_max / tick_interval).ceil() * tick_interval;
        Self { tick_interval, max_value, start_coordinate, end_coordinate }
    }

    fn iter_ticks(&self) -> impl Iterator<Item = f64> {
        let last_index = (self.max_value / self.tick_interval).round() as u8;
        (0..=last_index).map(|index| f64::from(index) * self.tick_interval)
    }

    fn to_coordinate(&self, value: f64) -> f64 {
        let length = self.end_coordinate - self.start_coordinate;
        (self.start_coordinate + length * (value / self.max_value).min(1.0)).round()
    }
}

impl ToHtml for Chart {
    fn append_html_to(&self, output: &mut Output) {
        let iter_points = || self.series.iter().flat_map(|series| &series.points);
        let x_max = iter_points().map(|point| point.x).fold(0.0, f64::max);
        let x_axis = Axis::new(x_max, LEFT, RIGHT);
        let y_values = iter_points()
            .map(|point| point.y)
            .chain(self.horizontal_line.iter().map(|line| line.value));
        let y_max = y_values.fold(0.0, f64::max).min(self.y_limit.unwrap_or(f64::INFINITY));
        let y_axis = Axis::new(y_max, BOTTOM, TOP);
        output.push(html! {
            figure {
                figcaption {
                    strong { (self.title) }
                    @for (index, series) in self.series.iter().enumerate() {
                        span class={ "legend series" (index) } { (series.name) }
                    }
                }
                svg viewBox=(VIEW_BOX) role="img" aria-label=(self.title) {
                    (self.render_grid(&x_axis, &y_axis))
                    @for (index, series) in self.series.iter().enumerate() {
                        g class={ "series" (index) } { (series.render_line(&x_axis, &y_axis)) }
                    }
                }
            }
        });
    }
}

impl Chart {
    fn render_grid(&self, x_axis: &Axis, y_axis: &Axis) -> Html {
        html! {
            @for tick in y_axis.iter_ticks() {
                @let y = y_axis.to_coordinate(tick);
                line.grid x1=(LEFT) x2=(RIGHT) y1=(y) y2=(y) {}
                text.y x=(LEFT - LABEL_MARGIN) y=(y) { (format_number(tick)) }
            }
            @for tick in x_axis.iter_ticks() {
                text.x x=(x_axis.to_coordinate(tick)) y=(BOTTOM + LINE_HEIGHT) { (format_number(tick)) }
            }
            text.x x=(LEFT.midpoint(RIGHT)) y=(BOTTOM + 2.0 * LINE_HEIGHT) { (self.x_label) }
            @for reference in &self.vertical_lines {
                @let x = x_axis.to_coordinate(reference.value);
                line.reference x1=(x) x2=(x) y1=(TOP) y2=(BOTTOM) {}
                text.x x=(x) y=(TOP - LABEL_MARGIN) { (reference.label) }
            }
            @if let Some(reference) = &self.horizontal_line {
                @let y = y_axis.to_coordinate(reference.value);
                line.reference x1=(LEFT) x2=(RIGHT) y1=(y) y2=(y) {}
                text x=(LEFT + LABEL_MARGIN) y=(y - LABEL_MARGIN) { (reference.label) }
            }
        }
    }
}

impl Series {
    fn render_line(&self, x_axis: &Axis, y_axis: &Axis) -> Html {
        html! {
            polyline points={
                @for point in &self.points {
                    (x_axis.to_coordinate(point.x)) "," (y_axis.to_coordinate(point.y)) " "
                }
            } {}
            @for point in &self.points {
                @let x = x_axis.to_coordinate(point.x);
                @let y = y_axis.to_coordinate(point.y);
                circle.clipped[point.y > y_axis.max_value] cx=(x) cy=(y) r="3" {
                    title { (self.name) ": " (format_number(point.y)) " at " (format_number(point.x)) }
                }
            }
        }
    }
}
