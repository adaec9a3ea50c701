//! Environment variables, and the paths that they give.

use std::path::PathBuf;

/// `None` if the variable is unset or empty.
pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

pub fn is_on(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str()))
}

/// Expands `~` and `$NAME`, as Python's libraries do. A path from a service's file has not been through a shell.
pub fn expanded(path: &str) -> PathBuf {
    let home = || std::env::home_dir()?.into_os_string().into_string().ok();
    shellexpand::full_with_context_no_errors(path, home, variable).into_owned().into()
}

pub fn path_variable(name: &str) -> Option<PathBuf> {
    variable(name).as_deref().map(expanded)
}

pub fn user_cache_dir() -> PathBuf {
    let home = || std::env::home_dir().unwrap_or_else(std::env::temp_dir).join(".cache");
    path_variable("XDG_CACHE_HOME").unwrap_or_else(home)
}
