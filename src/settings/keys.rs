//! The file that `gateway.keys_file` names.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::{Deserialize, Deserializer, Serialize, de};
use sha2::{Digest, Sha256};
use toml_edit::Document;
use whisperq_protocol::field::Field;
use whisperq_protocol::value::Value;
use whisperq_protocol::{Error, Priority, names, quoted};

/// The name of `gateway.key`, and of all callers of a gateway without keys.
pub const DEFAULT: &str = "default";

#[derive(Clone, Default, Serialize, clap::Args)]
pub struct Limits {
    /// Its requests at once, on each gateway
    #[arg(long, value_name = "COUNT")]
    pub max_requests: Option<usize>,
    /// Its WebSockets at once, on each gateway
    #[arg(long, value_name = "COUNT")]
    pub max_streams: Option<usize>,
    /// Its audio in a day by UTC, over all gateways
    #[arg(long, value_name = "SECONDS")]
    pub audio_seconds_per_day: Option<u64>,
    /// The highest priority that it may ask for: high, normal or low
    #[arg(long, value_parser = |text: &str| priority(&Field { name: "priority", value: &Value::Text(text.into()) }).map_err(|error| error.message))]
    pub priority: Option<Priority>,
}

#[derive(Default)]
pub struct Key {
    pub name: String,
    /// In lower-case hex.
    pub sha256: String,
    pub limits: Limits,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    keys: BTreeMap<String, Fields>,
}

struct Fields(Vec<(String, Value)>);

/// Serde's own message would quote the value, which may be the key itself.
impl<'de> Deserialize<'de> for Fields {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        match Value::deserialize(input)? {
            Value::Map(fields) => Ok(Self(fields)),
            _ => Err(de::Error::custom("each key must be a table such as [keys.acme], with `sha256` in it")),
        }
    }
}

pub fn digest(secret: &str) -> String {
    format!("{:x}", Sha256::digest(secret))
}

pub fn read_text(path: &Path) -> Result<String> {
    std::fs::read_to_string(path)
        .with_context(|| format!("cannot read gateway.keys_file, {}", path.display()))
}

pub fn parse(text: &str) -> Result<Vec<Key>> {
    let before =
        |span: Option<Range<usize>>| span.and_then(|span| text.get(..span.start)).unwrap_or_default();
    let at = |before: &str| {
        let column = before.rsplit('\n').next().unwrap_or_default().chars().count() + 1;
        format!("line {}, column {column}", before.matches('\n').count() + 1)
    };
    let document = Document::parse(text).map_err(|error| {
        let before = before(error.span());
        let is_value = before.trim_end().ends_with('=');
        let advice = if is_value { "; text needs straight quotes, as in priority = \"low\"" } else { "" };
        anyhow!("{} is not TOML ({}){advice}", at(before), error.message())
    })?;
    // What serde quotes may be a key.
    let file = File::deserialize(toml_edit::de::Deserializer::from(document)).map_err(|error| {
        anyhow!(
            "{}: {}",
            at(before(error.span())),
            error.message().split('"').next().unwrap_or_default().trim()
        )
    })?;
    let mut owners = BTreeMap::new();
    let mut keys = Vec::new();
    for (name, Fields(fields)) in file.keys {
        let key = Key::read(&name, &fields).with_context(|| format!("the key {}", quoted(&name)))?;
        if let Some(other) = owners.insert(key.sha256.clone(), name) {
            bail!("the keys {other} and {} have the same `sha256`", key.name);
        }
        keys.push(key);
    }
    Ok(keys)
}

impl Key {
    fn read(name: &str, fields: &[(String, Value)]) -> Result<Self> {
        ensure!(names::is_token(name), "a name must be 1 to 128 letters, digits, - or _");
        let mut key = Self { name: name.into(), ..Self::default() };
        for (name, value) in fields {
            key.set(&Field { name, value }).map_err(|error| anyhow!(error.message))?;
        }
        ensure!(
            key.sha256.len() == 64 && key.sha256.bytes().all(|byte| byte.is_ascii_hexdigit()),
            "`sha256` must be the 64 hex digits of the key's SHA-256"
        );
        ensure!(key.sha256 != digest(""), "`sha256` is that of an empty key");
        Ok(key)
    }

    fn set(&mut self, field: &Field) -> Result<(), Error> {
        let limits = &mut self.limits;
        match field.name {
            "sha256" => self.sha256 = field.value.text().unwrap_or_default().trim().to_ascii_lowercase(),
            "max_requests" => limits.max_requests = Some(field.whole(0..=1_000_000)?),
            "max_streams" => limits.max_streams = Some(field.whole(0..=1_000_000)?),
            "audio_seconds_per_day" => {
                limits.audio_seconds_per_day = Some(field.whole(0..=1_000_000_000_000)? as u64)
            }
            "priority" => limits.priority = Some(priority(field)?),
            other => {
                let known = "sha256, max_requests, max_streams, audio_seconds_per_day and priority";
                return Err(Error::bad_request(format!("{} is none of {known}", quoted(other))));
            }
        }
        Ok(())
    }
}

fn priority(field: &Field) -> Result<Priority, Error> {
    field.choice(&[("high", Priority::High), ("normal", Priority::Normal), ("low", Priority::Low)])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_read_as_people_save_it_and_a_fault_is_named_without_any_secret() {
        let sha256 = digest("a");
        let typed = format!(
            "\u{feff}# Ours\r\n[keys.Acme]\r\nsha256 = ' {} '\r\nmax_requests = \"8\"\r\npriority = 'Low'\r\n",
            sha256.to_uppercase()
        );
        let [key] = &parse(&typed).unwrap()[..] else { panic!() };
        assert_eq!((&*key.name, &key.sha256), ("Acme", &sha256));
        assert_eq!((key.limits.max_requests, key.limits.priority), (Some(8), Some(Priority::Low)));
        for (text, cause) in [
            ("[keys.a]\nsha256 = sesame".to_owned(), "line 2, column 10"),
            ("[keys.a]\npriority = normal".into(), "needs straight quotes"),
            ("[keys.a]\nsha256 = 'sesame'".into(), "64 hex digits"),
            ("[keys]\na = 'sesame'".into(), "must be a table"),
            ("keys = 'sesame'".into(), "line 1"),
            (format!("[key.a]\nsha256 = '{sha256}'"), "`key`"),
            (format!("[keys.a]\nsha256 = '{sha256}'\nmax_request = 1"), "max_request\" is none of"),
            (format!("[keys.a]\nsha256 = '{sha256}'\nmax_requests = -1"), "max_requests"),
            (format!("[keys.'a.b']\nsha256 = '{sha256}'"), "a name must be"),
            (format!("[keys.a]\nsha256 = '{sha256}'\n[keys.b]\nsha256 = '{sha256}'"), "the same"),
        ] {
            let message = format!("{:#}", parse(&text).err().unwrap());
            assert!(message.contains(cause) && !message.contains("sesame"), "{message}");
        }
    }
}
