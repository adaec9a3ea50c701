//! Text for a terminal. Others choose the names of files and jobs, and a terminal would obey control characters in them.

use std::fmt::Display;

pub fn printable(text: impl Display) -> String {
    text.to_string().replace(char::is_control, " ")
}

/// Writes one line to standard error.
pub fn report(message: impl Display) {
    eprintln!("{}", printable(message));
}
