//! Tables for the terminal and for HTML reports.

use std::fmt;

use maud::{Output, ToHtml, html};

use super::format_number;

/// In characters. A longer cell overflows its column instead of widening it.
const MAX_COLUMN_WIDTH: usize = 200;

/// A table with labelled rows. `Display` writes aligned text, and `ToHtml` writes HTML.
pub struct Table {
    headers: Vec<String>,
    rows: Vec<Vec<String>>,
}

impl Table {
    /// Creates an empty table. The first of `headers` belongs to the column of row labels.
    pub fn new<'a>(headers: impl IntoIterator<Item = &'a str>) -> Self {
        Self { headers: headers.into_iter().map(Into::into).collect(), rows: Vec::new() }
    }

    /// Appends a row of text cells.
    pub fn add_row(&mut self, label: &str, cells: impl IntoIterator<Item = String>) {
        self.rows.push([label.into()].into_iter().chain(cells).collect());
    }

    /// Appends a row of numbers. `None` is shown as `-`.
    pub fn add_numeric_row(&mut self, label: &str, values: impl IntoIterator<Item = Option<f64>>) {
        self.add_row(
            label,
            values.into_iter().map(|value| value.map_or("-".into(), format_number)),
        );
    }

    /// Returns whether the table has no rows.
    pub fn is_empty(&self) -> bool {
        self.rows.is_empty()
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let iter_lines = || [&self.headers].into_iter().chain(&self.rows);
        let compute_width = |column_index: usize| {
            let cell_widths =
                iter_lines().filter_map(|line| Some(line.get(column_index)?.chars().count()));
            cell_widths.filter(|width| *width <= MAX_COLUMN_WIDTH).max().unwrap_or(0)
        };
        let widths: Vec<_> = (0..self.headers.len()).map(compute_width).collect();
        for line in iter_lines() {
            for (column_index, (cell, &width)) in line.iter().zip(&widths).enumerate() {
                match column_index {
                    0 => write!(f, "{cell:width$}")?,
                    _ => write!(f, "  {cell:>width$}")?,
                }
            }
            writeln!(f)?;
        }
        Ok(())
    }
}

impl ToHtml for Table {
    fn append_html_to(&self, output: &mut Output) {
        output.push(html! {
            div.table { table {
                thead { tr { @for header in &self.headers { th scope="col" { (header) } } } }
                tbody { @for row in &self.rows { tr { @for cell in row { td { (cell) } } } } }
            } }
        });
    }
}
