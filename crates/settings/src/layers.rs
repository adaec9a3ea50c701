//! Merges defaults, file, environment and flags.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use config::{Config, ConfigError, File, FileFormat};
use serde::de::DeserializeOwned;
use whisperq_protocol::value::Value;

use crate::parse::KEY;

/// The text of `config/whisperq.toml`, through a symbolic link so that the packaged crate holds it.
pub const DEFAULTS: &str = include_str!("../defaults.toml");

/// Values by `section.key`.
type Values = BTreeMap<String, Value>;

/// This process's variables.
pub fn environment() -> impl Iterator<Item = (String, String)> {
    let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
    std::env::vars_os().map(move |(name, value)| (text(name), text(value)))
}

/// The merged settings. Every key is known, but values are checked only when their section is read.
pub struct Layers {
    merged: Config,
    /// The keys to which the file or the environment gives another value than the default.
    pub changed_keys: Vec<String>,
}

impl Layers {
    /// Later arguments win. `flags` are pairs of `section.key` and a value.
    pub fn new(
        file: Option<&Path>,
        environment: impl IntoIterator<Item = (String, String)>,
        flags: &[(String, String)],
    ) -> Result<Self> {
        let mut layers = Config::builder().add_source(File::from_str(DEFAULTS, FileFormat::Toml));
        let defaults = flatten(layers.build_cloned()?)?;
        if let Some(path) = file {
            layers = layers.add_source(read_file(path, &defaults)?);
        }
        for (name, value) in environment {
            // Kubernetes sets WHISPERQ_PORT and the like for a service of that name.
            if let Some(key) = name.strip_prefix("WHISPERQ_").filter(|key| key.contains("__")) {
                let key = key.to_ascii_lowercase().replace("__", ".");
                check_key(&defaults, &key, &name)?;
                layers = layers.set_override(key, value)?;
            }
        }
        let mut changed = flatten(layers.build_cloned()?)?;
        changed.retain(|key, value| defaults.get(key) != Some(value));
        for (key, value) in flags {
            check_key(&defaults, key, "the arguments")?;
            layers = layers.set_override(key, value.as_str())?;
        }
        Ok(Self { merged: layers.build()?, changed_keys: changed.into_keys().collect() })
    }

    /// Deserializes the keys that `T` has from one section. An error names its key.
    pub fn section<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        T::deserialize(config::Value::from(self.merged.get_table(name)?)).map_err(|error| match error {
            ConfigError::At { error, key: Some(key), .. } => {
                anyhow!(error.to_string().replacen(KEY, &format!("{name}.{key}"), 1))
            }
            other => anyhow!("the [{name}] settings: {other}"),
        })
    }
}

fn read_file(path: &Path, defaults: &Values) -> Result<Config> {
    let source = format!("the settings file {}", path.display());
    let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {source}"))?;
    let toml = File::from_str(text.trim_start_matches('\u{feff}'), FileFormat::Toml);
    let parsed = Config::builder().add_source(toml).build().map_err(|error| {
        // The parser goes on to quote the line, which may hold a secret.
        let message = error.to_string();
        let lines: Vec<&str> = message.lines().filter(|line| !line.contains('|')).collect();
        anyhow!("{source} is not valid TOML: {}", lines.join(": "))
    })?;
    for key in flatten(parsed.clone())?.keys() {
        check_key(defaults, key, &source)?;
    }
    Ok(parsed)
}

fn flatten(config: Config) -> Result<Values> {
    let mut values = Values::new();
    for (section, value) in config.try_deserialize::<Values>()? {
        match value {
            Value::Map(keys) => {
                values.extend(keys.into_iter().map(|(key, value)| (format!("{section}.{key}"), value)))
            }
            other => drop(values.insert(section, other)),
        }
    }
    Ok(values)
}

fn check_key(defaults: &Values, key: &str, source: &str) -> Result<()> {
    if defaults.contains_key(key) {
        return Ok(());
    }
    let nearest = defaults.keys().min_by_key(|name| strsim::levenshtein(name, &key.to_lowercase()));
    bail!("unknown setting `{key}` in {source}; the nearest is `{}`", nearest.map_or("", String::as_str))
}
