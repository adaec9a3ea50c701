//! Functions for `#[serde(deserialize_with)]`. All take strings too, which is all that variables and flags can give.

use std::net::{SocketAddr, ToSocketAddrs};
use std::time::Duration;

use serde::{Deserialize, Deserializer, de};
use whisperq_protocol::Error;
use whisperq_protocol::field::Field;
use whisperq_protocol::value::Value;

/// Stands for the key in a message, until `Layers::section` fills it in. Serde does not tell a field its name.
pub(crate) const KEY: &str = "{key}";
/// Longer durations are cut to this, so that adding one to an instant cannot overflow.
const CENTURY_S: f64 = 36_500.0 * 86_400.0;

/// Deserializes a setting with one of `Field`'s checks.
pub fn with<'de, D: Deserializer<'de>, T>(
    input: D,
    parse: impl FnOnce(Field) -> Result<T, Error>,
) -> Result<T, D::Error> {
    parse(Field { name: KEY, value: &Value::deserialize(input)? })
        .map_err(|error| de::Error::custom(format!("the setting {}", error.message)))
}

pub fn text<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    with(input, |field| Ok(field.text()?.trim().to_owned()))
}

/// One or more strings.
pub fn texts<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<String>, D::Error> {
    with(input, |field| {
        let texts = field.value.texts().filter(|texts| !texts.is_empty());
        Ok(texts.ok_or_else(|| field.wrong("one or more strings"))?.into_iter().map(str::to_owned).collect())
    })
}

pub fn boolean<'de, D: Deserializer<'de>>(input: D) -> Result<bool, D::Error> {
    with(input, |field| field.boolean())
}

pub fn boolean_or_auto<'de, D: Deserializer<'de>>(input: D) -> Result<Option<bool>, D::Error> {
    with(input, |field| or_word(&field, field.value.boolean(), "auto", "true, false"))
}

pub fn whole<'de, D: Deserializer<'de>, const MIN: usize, const MAX: usize>(
    input: D,
) -> Result<usize, D::Error> {
    with(input, |field| field.whole(MIN..=MAX))
}

pub fn whole_or_auto<'de, D: Deserializer<'de>, const MIN: usize, const MAX: usize>(
    input: D,
) -> Result<Option<usize>, D::Error> {
    let expected = format!("a whole number from {MIN} to {MAX}");
    with(input, |field| or_word(&field, field.whole(MIN..=MAX).ok(), "auto", &expected))
}

/// A number of seconds, which must come to at least `MIN_MS` milliseconds.
pub fn seconds<'de, D: Deserializer<'de>, const MIN_MS: u32>(input: D) -> Result<Duration, D::Error> {
    let seconds = with(input, |field| field.number(f64::from(MIN_MS) / 1e3..=f64::MAX))?;
    Ok(Duration::from_secs_f64(seconds.min(CENTURY_S)))
}

pub fn milliseconds<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
    let milliseconds = with(input, |field| field.number(0.0..=f64::MAX))?;
    Ok(Duration::from_secs_f64((milliseconds * 1e-3).min(CENTURY_S)))
}

pub fn size<'de, D: Deserializer<'de>>(input: D) -> Result<usize, D::Error> {
    with(input, |field| bytes(field.value).ok_or_else(|| field.wrong("a size such as \"512MiB\"")))
}

pub fn size_or_auto<'de, D: Deserializer<'de>>(input: D) -> Result<Option<usize>, D::Error> {
    with(input, |field| or_word(&field, bytes(field.value), "auto", "a size such as \"512MiB\","))
}

pub fn size_or_unlimited<'de, D: Deserializer<'de>>(input: D) -> Result<Option<usize>, D::Error> {
    with(input, |field| or_word(&field, bytes(field.value), "unlimited", "a size such as \"10GiB\","))
}

pub fn address_or_off<'de, D: Deserializer<'de>>(input: D) -> Result<Option<SocketAddr>, D::Error> {
    with(input, |field| {
        let text = field.value.text().map(str::trim);
        if text == Some("") || field.value.boolean() == Some(false) {
            return Ok(None);
        }
        let address = text.and_then(|text| text.to_socket_addrs().ok()?.next());
        address.map(Some).ok_or_else(|| field.wrong("\"off\" or an address such as \"127.0.0.1:9090\""))
    })
}

/// The bytes that a number, or a size such as "1.5 GiB", stands for.
pub fn bytes(value: &Value) -> Option<usize> {
    let bytes = value.number().or_else(|| {
        let text = value.text()?.trim().to_ascii_lowercase();
        let (number, unit) = text.split_at(text.find(char::is_alphabetic)?);
        let unit = unit.strip_suffix('b').unwrap_or(unit);
        let (base, unit) = unit.strip_suffix('i').map_or((1000f64, unit), |unit| (1024.0, unit));
        let power = ["", "k", "m", "g", "t"].iter().position(|name| *name == unit)?;
        Some(number.trim().parse::<f64>().ok()? * base.powi(power as i32))
    })?;
    (1.0..1e18).contains(&bytes).then_some(bytes as usize)
}

/// The `parsed` value, or `None` if the setting is `word`.
fn or_word<T>(field: &Field, parsed: Option<T>, word: &str, expected: &str) -> Result<Option<T>, Error> {
    if parsed.is_none() && field.choice(&[(word, ())]).is_err() {
        return Err(field.wrong(&format!("{expected} or {word:?}")));
    }
    Ok(parsed)
}
