//! Left-aligned text tables.

/// In characters. A longer cell overflows its column instead of widening it.
const MAX_COLUMN_WIDTH: usize = 200;

/// Returns an empty string if there are no rows.
pub(crate) fn format_table<const N: usize>(
    headers: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    let rows: Vec<_> = [headers.map(String::from)].into_iter().chain(rows).collect();
    let widths: [_; N] = std::array::from_fn(|column_index| {
        let cell_widths = rows.iter().map(|row| row[column_index].chars().count());
        cell_widths.filter(|width| *width <= MAX_COLUMN_WIDTH).max().unwrap_or(0)
    });
    let format_row = |row: &[String; N]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  "));
        cells.collect::<String>().trim_end().to_owned()
    };
    if rows.len() > 1 {
        rows.iter().map(format_row).collect::<Vec<_>>().join("\n")
    } else {
        String::new()
    }
}
