//! Parser for lists with one item per line, including single-column spreadsheet exports.

/// Column separators of CSV and TSV files.
const SEPARATORS: [char; 3] = [',', ';', '\t'];

/// Returns the one-based number and trimmed text of each line, skipping blanks and `#` comments.
pub fn parse_lines(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let raw_lines = text.lines().flat_map(|line| line.split('\r'));
    let numbered_lines = (1..).zip(raw_lines.map(str::trim));
    numbered_lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#'))
}

/// Returns the line number and the unquoted text of each non-empty item.
pub fn parse_items(text: &str) -> impl Iterator<Item = (usize, &str)> {
    parse_rows(text)
        .map(|(line_number, row)| (line_number, row.trim_matches('"').trim()))
        .filter(|(_, item)| !item.is_empty())
}

/// Fails if most rows have multiple columns, because each such row would be parsed as one item.
pub fn check_single_column(text: &str) -> Result<(), String> {
    let has_separator =
        |row: &str| row.split('"').step_by(2).any(|unquoted| unquoted.contains(SEPARATORS));
    let find_multi_column_rows = || parse_rows(text).filter(|(_, row)| has_separator(row));
    match find_multi_column_rows().next() {
        Some((line_number, _))
            if 2 * find_multi_column_rows().count() > parse_items(text).count() =>
        {
            Err(format!(
                "line {line_number} has several columns, as most lines do: keep one column, or \
                 quote each line"
            ))
        }
        _ => Ok(()),
    }
}

/// Returns the lines without their leading and trailing empty cells.
fn parse_rows(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let is_padding = |character: char| character.is_whitespace() || SEPARATORS.contains(&character);
    parse_lines(text).map(move |(line_number, line)| (line_number, line.trim_matches(is_padding)))
}

#[test]
fn empty_cells_are_skipped_and_multi_column_input_is_rejected() {
    let text = "# ids\r\n1,,\r\n;;\r\n\"\"\r\"a,b\"\n\t2 \nc,d";
    assert_eq!(Vec::from_iter(parse_items(text)), [(2, "1"), (5, "a,b"), (6, "2"), (7, "c,d")]);
    assert_eq!(check_single_column(text), Ok(()));
    assert!(check_single_column("Ids\n1;Hat\n\"2\";\"Cap\"").unwrap_err().starts_with("line 2 "));
}
