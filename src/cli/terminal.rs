//! Text for a terminal. Others choose the names of files and jobs, and a terminal would obey control characters in them.

use std::fmt::Display;

pub fn printable(text: impl Display) -> String {
    text.to_string().replace(char::is_control, " ")
}

/// Writes one line to standard error.
pub fn report(message: impl Display) {
    eprintln!("{}", printable(message));
}

/// On one line. JSON itself need not escape the control characters from U+007F on.
pub fn printable_json(value: &serde_json::Value) -> String {
    let escape =
        |letter: char| if letter.is_control() { format!("\\u{:04x}", letter as u32) } else { letter.into() };
    value.to_string().chars().map(escape).collect()
}
