//! From the bytes of a message to its named fields, for requests and live streams alike.

use base64::Engine as _;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use bytes::Bytes;

use crate::value::Value;
use crate::{Error, names, quoted};

const MAX_UNKNOWN_FIELDS_NAMED: usize = 16;
/// The maps in which Hugging Face's endpoints take options.
pub(crate) const NESTED: [&str; 3] = ["parameters", "generate_kwargs", "generation_parameters"];
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

/// Text without a byte-order mark or leading spaces.
pub fn without_mark(text: &[u8]) -> &[u8] {
    text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text).trim_ascii_start()
}

pub(crate) fn unknown_field_warnings(names: &[String]) -> Vec<String> {
    let named = names.iter().take(MAX_UNKNOWN_FIELDS_NAMED);
    let mut warnings: Vec<_> =
        named.map(|name| format!("unknown field {} was ignored", quoted(name))).collect();
    if names.len() > warnings.len() {
        warnings.push(format!("{} more unknown fields were ignored", names.len() - warnings.len()));
    }
    warnings
}

pub(crate) fn read_header(header: Option<&str>) -> Result<Vec<(String, Value)>, Error> {
    let Some(text) =
        header.map(|text| text.trim_start_matches('\u{feff}').trim()).filter(|text| !text.is_empty())
    else {
        return Ok(Vec::new());
    };
    match Value::from_json(text.as_bytes()) {
        Ok(Value::Map(fields)) => Ok(fields),
        Ok(other) => Err(wrong_type(names::OPTIONS, "a JSON object", &other)),
        Err(cause) => {
            Err(Error::bad_request(format!("the header {} is not valid JSON: {cause}", names::OPTIONS)))
        }
    }
}

/// The body's fields, or `None` for a body that can only be an audio file.
pub(crate) fn read_body(body: &Bytes) -> Result<Option<Vec<(String, Value)>>, Error> {
    let text = without_mark(body);
    let unreadable =
        |format: &str, cause: String| Error::bad_request(format!("the body is not valid {format}: {cause}"));
    let value = match (&body[..], text) {
        ([], _) => {
            return Err(Error::bad_request(
                "the body is empty; send a MessagePack map, a JSON object or an audio file",
            ));
        }
        ([0xff, 0xfe, b'{', 0, ..] | [0xfe, 0xff, 0, b'{', ..], _) => {
            return Err(unreadable("JSON", "it is UTF-16; send UTF-8".into()));
        }
        // Lists are read too, only to say what is wrong with them.
        ([0x80..=0x9f | 0xdc..=0xdf, ..], _) => {
            Value::from_msgpack(body).map_err(|cause| unreadable("MessagePack", cause))?
        }
        (_, [b'{' | b'[', ..]) => Value::from_json(text).map_err(|cause| unreadable("JSON", cause))?,
        _ => return Ok(None),
    };
    match value {
        Value::Map(fields) => Ok(Some(fields)),
        other => {
            Err(Error::bad_request(format!("the body must be a map of named fields, not {}", other.kind())))
        }
    }
}

/// Lifts options out of Hugging Face's nested maps and drops nils. Of two fields with one name
/// the later wins, so the outermost are put last.
pub(crate) fn flatten(fields: Vec<(String, Value)>) -> Vec<(String, Value)> {
    let mut nested = Vec::new();
    let mut own = Vec::new();
    for (name, value) in fields {
        match (name.as_str(), value) {
            (_, Value::Nil) => {}
            (name, Value::Map(inner)) if NESTED.contains(&name) => nested.extend(flatten(inner)),
            (_, value) => own.push((name, value)),
        }
    }
    nested.extend(own);
    nested
}

/// Removes all fields of this name, and returns the last that is not nil.
pub(crate) fn take(fields: &mut Vec<(String, Value)>, wanted: &str) -> Option<Value> {
    let taken = fields.extract_if(.., |(name, _)| name == wanted);
    taken.map(|(_, value)| value).filter(|value| *value != Value::Nil).last()
}

/// The error names only the type, since the value may be audio.
pub(crate) fn wrong_type(name: &str, expected: &str, value: &Value) -> Error {
    Error::bad_request(format!("`{name}` must be {expected}, not {}", value.kind()))
}

/// Binary data, or base64 in either alphabet.
pub fn read_bytes(name: &str, value: Value) -> Result<Bytes, Error> {
    const BASE64: GeneralPurpose = GeneralPurpose::new(
        &base64::alphabet::STANDARD,
        GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
    );
    let text = match value {
        Value::Bytes(bytes) => return Ok(bytes),
        Value::Text(text) => text,
        other => return Err(wrong_type(name, "binary data or base64 text", &other)),
    };
    let encoded = without_data_url(&text);
    let standard = encoded.bytes().filter(|byte| !byte.is_ascii_whitespace()).map(|byte| match byte {
        b'-' => b'+',
        b'_' => b'/',
        other => other,
    });
    BASE64.decode(standard.collect::<Vec<u8>>()).map(Bytes::from).map_err(|_| {
        Error::bad_request(format!(
            "`{name}` is a string but not base64; send the file's content, never a path or URL"
        ))
    })
}

/// What follows a prefix such as `data:audio/wav;base64,`.
pub fn without_data_url(text: &str) -> &str {
    let text = text.trim_start();
    let is_data_url = text.get(..5).is_some_and(|start| start.eq_ignore_ascii_case("data:"));
    text.rsplit_once(',').filter(|_| is_data_url).map_or(text, |(_, data)| data)
}

/// The fields of a map that a caller in this process made, flattened as a body's are.
pub(crate) fn fields_of(map: &serde_json::Value) -> Result<Vec<(String, Value)>, Error> {
    match serde::Deserialize::deserialize(map) {
        Ok(Value::Map(fields)) => Ok(flatten(fields)),
        _ => Err(Error::bad_request("the options cannot be read")),
    }
}
