//! What the environment says of where things are kept.

use std::path::PathBuf;

/// An environment variable that is set to something.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

pub fn user_cache_dir() -> PathBuf {
    let home = || std::env::home_dir().unwrap_or_else(std::env::temp_dir).join(".cache");
    variable("XDG_CACHE_HOME").map_or_else(home, PathBuf::from)
}
