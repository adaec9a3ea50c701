//! Reads settings that are secrets or name their files. An empty string is `None`. No message quotes a value,
//! not even a path, which may be the secret put there by mistake.

use std::path::PathBuf;

use anyhow::bail;
use serde::{Deserializer, de};
use whisperq_protocol::Error;
use whisperq_protocol::value::Value;

use crate::parse::{KEY, with};

pub fn text<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    with(input, |field| match field.value {
        Value::Text(text) => Ok(Some(text.clone()).filter(|text| !text.is_empty())),
        _ => Err(Error::bad_request(format!("`{KEY}` must be a string in quotes"))),
    })
}

/// The path of a file that exists.
pub fn path<'de, D: Deserializer<'de>>(input: D) -> Result<Option<PathBuf>, D::Error> {
    let Some(path) = text(input)? else { return Ok(None) };
    std::fs::metadata(&path).map_err(|error| file_error("find", error))?;
    Ok(Some(path.into()))
}

/// A file's text, without a byte order mark or final line breaks.
pub fn content<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    let Some(path) = path(input)? else { return Ok(None) };
    let content = std::fs::read_to_string(path).map_err(|error| file_error("read", error))?;
    Ok(Some(content.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']).to_owned()))
}

/// The secret from the setting `key` or from its twin, `key_file`.
pub fn either(
    key: &str,
    inline: Option<String>,
    from_file: Option<String>,
) -> anyhow::Result<Option<String>> {
    match (inline, from_file) {
        (Some(_), Some(_)) => bail!("set only one of `{key}` and `{key}_file`"),
        (_, Some(content)) if content.trim().contains(['\r', '\n']) => {
            bail!("the file that `{key}_file` names has more than one line; it must hold only the secret")
        }
        (inline, from_file) => Ok(inline.or(from_file)),
    }
}

fn file_error<E: de::Error>(verb: &str, cause: std::io::Error) -> E {
    E::custom(format!("cannot {verb} the file that `{KEY}` names: {cause}"))
}
