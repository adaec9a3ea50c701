//! Text for a terminal. Others choose the names of files and jobs, and a terminal would obey control characters in them.

use std::fmt::Display;
use std::io::{Write, stderr};

pub fn printable(text: impl Display) -> String {
    text.to_string().replace(char::is_control, " ")
}

/// Writes one line to standard error. If that is closed or full, the command goes on.
pub fn report(message: impl Display) {
    let _ = writeln!(stderr(), "{}", printable(message));
}

/// JSON on one line. JSON itself need not escape the control characters from U+007F on.
pub fn printable_json(value: &serde_json::Value) -> String {
    let mut line = String::new();
    for letter in value.to_string().chars() {
        if letter.is_control() { line += &format!("\\u{:04x}", letter as u32) } else { line.push(letter) }
    }
    line
}

pub fn table<const N: usize>(heading: [&str; N], rows: impl Iterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = [heading.map(str::to_owned)].into_iter().chain(rows).collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| row[column].chars().count() + 2).max().unwrap_or(0)
    });
    let line = |row: &[String; N]| {
        let cells = row.iter().enumerate().map(|(column, cell)| format!("{cell:0$}", widths[column]));
        cells.collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}
