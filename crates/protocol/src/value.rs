//! One tree for MessagePack, JSON and TOML input, with bounds on what reading it can cost.

use std::cell::Cell;
use std::fmt;

use bytes::Bytes;
use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};

const MAX_DEPTH: usize = 16;
/// A one-byte nil takes 32 bytes here, so values other than samples are counted.
const MAX_VALUES: usize = 100_000;
/// The one list of numbers that is not made compact: it holds times, which an `f32` would round after a few hours.
const EXACT_LIST: &str = "final_until";

#[derive(Clone, Debug, PartialEq)]
pub enum Value {
    Nil,
    Bool(bool),
    Integer(i128),
    Float(f64),
    Text(String),
    Bytes(Bytes),
    /// A list of nothing but numbers, kept compact because it may hold millions of samples.
    Numbers(Vec<f32>),
    List(Vec<Value>),
    Map(Vec<(String, Value)>),
}

impl Value {
    pub fn from_json(text: &[u8]) -> Result<Self, String> {
        let mut reader = serde_json::Deserializer::from_slice(text);
        let value = de::Deserialize::deserialize(&mut reader).map_err(|error| error.to_string())?;
        reader.end().map_err(|error| error.to_string())?;
        Ok(value)
    }

    /// Binary data is not copied, but shares `bytes`.
    pub fn from_msgpack(bytes: &Bytes) -> Result<Self, String> {
        use rmp_serde::decode::Error::{InvalidDataRead, InvalidMarkerRead};
        let mut input = rmp_serde::Deserializer::from_read_ref(bytes);
        let reader = Reader { depth: 0, values: &Cell::new(0), source: Some(bytes), exact: false };
        let value = reader.deserialize(&mut input).map_err(|error| match error {
            InvalidDataRead(_) | InvalidMarkerRead(_) => {
                "it ends early, so it is cut off or a length in it is false".to_owned()
            }
            other => other.to_string(),
        })?;
        // The deserializer does not say where it is, but only at the end is there no next marker.
        match <bool as de::Deserialize>::deserialize(&mut input) {
            Err(InvalidMarkerRead(_)) => Ok(value),
            _ => Err("more bytes follow its end, so a length in it may be false".to_owned()),
        }
    }

    /// The type's name, for messages.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Nil => "nil",
            Self::Bool(_) => "a boolean",
            Self::Integer(_) | Self::Float(_) => "a number",
            Self::Text(_) => "a string",
            Self::Bytes(_) => "binary data",
            Self::Numbers(_) => "a list of numbers",
            Self::List(_) => "a list",
            Self::Map(_) => "a map",
        }
    }

    pub fn text(&self) -> Option<&str> {
        match self {
            Self::Text(text) => Some(text),
            // Some MessagePack libraries write every string as bin.
            Self::Bytes(bytes) => str::from_utf8(bytes).ok(),
            _ => None,
        }
    }

    /// A finite number, also one written as a string.
    pub fn number(&self) -> Option<f64> {
        match self {
            Self::Integer(number) => Some(*number as f64),
            Self::Float(number) => Some(*number),
            other => other.text()?.trim().parse().ok(),
        }
        .filter(|number: &f64| number.is_finite())
    }

    pub fn boolean(&self) -> Option<bool> {
        match self {
            Self::Bool(value) => Some(*value),
            Self::Integer(number @ 0..=1) => Some(*number == 1),
            other => match other.text()?.trim().to_ascii_lowercase().as_str() {
                "true" | "yes" | "on" | "1" => Some(true),
                "false" | "no" | "off" | "0" => Some(false),
                _ => None,
            },
        }
    }

    /// A list of strings, also one written as a single string with commas.
    pub fn texts(&self) -> Option<Vec<&str>> {
        match self {
            Self::List(values) => values.iter().map(Self::text).collect(),
            other => Some(other.text()?.split(',').map(str::trim).filter(|text| !text.is_empty()).collect()),
        }
    }
}

impl<'de> de::Deserialize<'de> for Value {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        Reader { depth: 0, values: &Cell::new(0), source: None, exact: false }.deserialize(input)
    }
}

#[derive(Clone, Copy)]
struct Reader<'a> {
    depth: usize,
    values: &'a Cell<usize>,
    /// What the deserializer borrows from.
    source: Option<&'a Bytes>,
    /// Whether a list of numbers is kept as `List` rather than `Numbers`.
    exact: bool,
}

impl Reader<'_> {
    fn deeper<E: de::Error>(self) -> Result<Self, E> {
        if self.depth == MAX_DEPTH {
            return Err(E::custom(format!("it is nested more than {MAX_DEPTH} levels deep")));
        }
        Ok(Self { depth: self.depth + 1, ..self })
    }

    fn count<E: de::Error>(self, values: usize) -> Result<(), E> {
        self.values.set(self.values.get() + values);
        if self.values.get() > MAX_VALUES {
            return Err(E::custom(format!("it holds more than {MAX_VALUES} values that are not samples")));
        }
        Ok(())
    }
}

impl<'de> DeserializeSeed<'de> for Reader<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<Value, D::Error> {
        input.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Reader<'_> {
    type Value = Value;

    fn expecting(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str("plain data without extension types")
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Nil)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Value, E> {
        Ok(Value::Bool(value))
    }

    fn visit_i64<E>(self, value: i64) -> Result<Value, E> {
        Ok(Value::Integer(value.into()))
    }

    fn visit_u64<E>(self, value: u64) -> Result<Value, E> {
        Ok(Value::Integer(value.into()))
    }

    fn visit_f64<E>(self, value: f64) -> Result<Value, E> {
        Ok(Value::Float(value))
    }

    fn visit_str<E>(self, value: &str) -> Result<Value, E> {
        Ok(Value::Text(value.to_owned()))
    }

    fn visit_bytes<E>(self, value: &[u8]) -> Result<Value, E> {
        Ok(Value::Bytes(Bytes::copy_from_slice(value)))
    }

    fn visit_borrowed_bytes<E: de::Error>(self, value: &'de [u8]) -> Result<Value, E> {
        match self.source {
            Some(source) => Ok(Value::Bytes(source.slice_ref(value))),
            None => self.visit_bytes(value),
        }
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Value, A::Error> {
        let inner = self.deeper()?;
        let mut numbers = Vec::new();
        let mut values = Vec::new();
        while let Some(value) = list.next_element_seed(inner)? {
            match value {
                Value::Float(number) if values.is_empty() && !inner.exact => numbers.push(number as f32),
                Value::Integer(number) if values.is_empty() && !inner.exact => numbers.push(number as f32),
                other if numbers.len() > MAX_VALUES => {
                    return Err(de::Error::custom(format!("a list of numbers holds {}", other.kind())));
                }
                other => {
                    self.count(numbers.len() + 1)?;
                    values.extend(numbers.drain(..).map(|number| Value::Float(number.into())));
                    values.push(other);
                }
            }
        }
        Ok(if numbers.is_empty() { Value::List(values) } else { Value::Numbers(numbers) })
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Value, A::Error> {
        let inner = self.deeper()?;
        let mut fields = Vec::new();
        while let Some(key) = map.next_key_seed(inner)? {
            self.count(1)?;
            let name = key
                .text()
                .ok_or_else(|| de::Error::custom(format!("a key in it is {}, not a string", key.kind())))?;
            fields.push((name.to_owned(), map.next_value_seed(Self { exact: name == EXACT_LIST, ..inner })?));
        }
        Ok(Value::Map(fields))
    }
}
