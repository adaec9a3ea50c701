//! The options that ask who speaks, and how they are read.

use base64::Engine as _;
use bytes::Bytes;
use serde::ser::{Serialize, SerializeMap, Serializer};

use crate::body::{take, wrong_type};
use crate::field::Field;
use crate::request::{Audio, Object, PcmEncoding, read_audio};
use crate::value::Value;
use crate::{Error, SampleEncoding, quoted};

/// The most speakers in a recording.
pub const MAX_SPEAKERS: usize = 32;
/// The most known speakers in a request.
pub const MAX_KNOWN_SPEAKERS: usize = 16;
const MAX_NAME_CHARS: usize = 100;

/// Whether to find who spoke when, and how many may speak.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Speakers {
    /// Do not.
    Off,
    /// However many there are, up to 32.
    Any,
    /// At least `min` and at most `max`, each from 1 to 32.
    Between { min: usize, max: usize },
}

/// A name, and 2 to 30 s of that person's voice alone.
#[derive(Clone)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema))]
#[derive(serde::Serialize)]
pub struct KnownSpeaker {
    /// What a speaker with this voice is called.
    pub name: String,
    #[doc(hidden)]
    #[cfg_attr(feature = "schema", schemars(with = "crate::wire::Audio"))]
    pub audio: Audio,
}

impl KnownSpeaker {
    /// `file` is the content of an audio file, in any format that a worker takes.
    pub fn new(name: impl Into<String>, file: impl Into<Bytes>) -> Self {
        Self { name: name.into(), audio: Audio::File(file.into()) }
    }
}

impl std::fmt::Debug for KnownSpeaker {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.debug_struct("KnownSpeaker").finish_non_exhaustive()
    }
}

impl Serialize for Speakers {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match *self {
            Self::Between { min, max } => out.collect_map([("min", min), ("max", max)]),
            other => out.serialize_bool(other == Self::Any),
        }
    }
}

#[cfg(feature = "schema")]
impl schemars::JsonSchema for Speakers {
    fn schema_name() -> std::borrow::Cow<'static, str> {
        "Speakers".into()
    }

    fn json_schema(_: &mut schemars::SchemaGenerator) -> schemars::Schema {
        let count = serde_json::json!({"type": "integer", "minimum": 1, "maximum": MAX_SPEAKERS});
        let bounds = serde_json::json!({"type": "object", "properties": {"min": count, "max": count}});
        schemars::json_schema!({"anyOf": [{"type": "boolean"}, count, bounds]})
    }
}

/// Base64 in JSON, where serde would write a list of numbers.
pub(crate) struct Binary<'a>(pub &'a [u8]);

impl Serialize for Binary<'_> {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match out.is_human_readable() {
            true => out.serialize_str(&base64::prelude::BASE64_STANDARD.encode(self.0)),
            false => out.serialize_bytes(self.0),
        }
    }
}

impl Serialize for Audio {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::File(bytes) => Binary(bytes).serialize(out),
            Self::Object(Object { name, delete_after }) => {
                serde_json::json!({"object": name, "delete_after": delete_after}).serialize(out)
            }
            Self::Pcm(pcm) => {
                let named =
                    SampleEncoding::NAMES.iter().find(|(_, it)| PcmEncoding::from(*it) == pcm.encoding);
                let mut map = out.serialize_map(Some(4))?;
                map.serialize_entry("pcm", &Binary(&pcm.bytes))?;
                map.serialize_entry("encoding", &named.map(|(name, _)| name))?;
                map.serialize_entry("sampling_rate", &pcm.rate)?;
                map.serialize_entry("channels", &pcm.channels)?;
                map.end()
            }
        }
    }
}

impl Field<'_> {
    /// A boolean, a count, or bounds: a map, its JSON text, or text such as `2-4`.
    pub fn speakers(&self) -> Result<Speakers, Error> {
        let wrong = || {
            self.wrong(&format!(
                "true, false, a count from 1 to {MAX_SPEAKERS}, or a map with `min` and `max`"
            ))
        };
        let count = |value: &Value| Field { value, ..*self }.whole(1..=MAX_SPEAKERS).map_err(|_| wrong());
        let parsed = self.value.text().and_then(|text| Value::from_json(text.as_bytes()).ok());
        let range = self.value.text().and_then(|text| text.split_once('-'));
        let (min, max) = match (parsed.as_ref().unwrap_or(self.value), range) {
            (Value::Map(fields), _) => self.bounds(fields)?,
            (number, _) if number.number().is_some() => (count(number)?, count(number)?),
            (_, Some((min, max))) => (count(&Value::Text(min.into()))?, count(&Value::Text(max.into()))?),
            (other, None) => {
                return Ok(if other.boolean().ok_or_else(wrong)? { Speakers::Any } else { Speakers::Off });
            }
        };
        if min > max {
            return Err(Error::bad_request(format!(
                "`{}` has a least count, {min}, above its greatest, {max}",
                self.name
            )));
        }
        Ok(Speakers::Between { min, max })
    }

    fn bounds(&self, fields: &[(String, Value)]) -> Result<(usize, usize), Error> {
        let mut bounds = (1, MAX_SPEAKERS);
        for (name, value) in fields.iter().filter(|(_, value)| *value != Value::Nil) {
            let count = || Field { name: &format!("{}.{name}", self.name), value }.whole(1..=MAX_SPEAKERS);
            match name.as_str() {
                "min" => bounds.0 = count()?,
                "max" => bounds.1 = count()?,
                _ => {
                    return Err(Error::bad_request(format!(
                        "`{}` takes min and max, not {}",
                        self.name,
                        quoted(name)
                    )));
                }
            }
        }
        Ok(bounds)
    }

    /// A list, or one text with commas between them. An empty name keeps its label.
    pub fn speaker_names(&self) -> Result<Vec<String>, Error> {
        let names =
            self.value.texts().ok_or_else(|| wrong_type(self.name, "a list of strings", self.value))?;
        self.at_most(names.len(), MAX_SPEAKERS)?;
        names.into_iter().map(|name| checked_name(self.name, name)).collect()
    }

    pub fn known_speakers(&self) -> Result<Vec<KnownSpeaker>, Error> {
        let Value::List(entries) = self.value else {
            return Err(wrong_type(self.name, "a list of maps with `name` and `audio`", self.value));
        };
        self.at_most(entries.len(), MAX_KNOWN_SPEAKERS)?;
        let read = |(index, entry): (usize, &Value)| {
            let place = format!("{}[{index}]", self.name);
            let Value::Map(mut fields) = entry.clone() else {
                return Err(wrong_type(&place, "a map with `name` and `audio`", entry));
            };
            let missing = |what: &str| Error::bad_request(format!("`{place}` must have {what}"));
            let name = take(&mut fields, "name").unwrap_or(Value::Nil);
            let name = checked_name(self.name, name.text().unwrap_or_default())?;
            let name =
                Some(name).filter(|name| !name.is_empty()).ok_or_else(|| missing("a `name` that is text"))?;
            let audio = take(&mut fields, "audio").ok_or_else(|| missing("`audio`"))?;
            Ok(KnownSpeaker { name, audio: read_audio(&format!("{place}.audio"), audio, &mut Vec::new())? })
        };
        entries.iter().enumerate().map(read).collect()
    }

    fn at_most(&self, count: usize, limit: usize) -> Result<(), Error> {
        let message = || format!("`{}` has {count} entries and the limit is {limit}", self.name);
        if count > limit { Err(Error::too_large(message())) } else { Ok(()) }
    }
}

/// A name is one line, with single spaces. The error does not quote it.
fn checked_name(field: &str, name: &str) -> Result<String, Error> {
    let words =
        name.split(|letter: char| letter.is_whitespace() || letter.is_control() || letter == '\u{feff}');
    let name = Vec::from_iter(words.filter(|word| !word.is_empty())).join(" ");
    match name.chars().count() {
        ..=MAX_NAME_CHARS => Ok(name),
        count => Err(Error::too_large(format!(
            "a name in `{field}` has {count} characters and the limit is {MAX_NAME_CHARS}"
        ))),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::Options;

    fn read(fields: serde_json::Value) -> Result<Options, Error> {
        let given = Options { parameters: Some(fields), ..Options::default() };
        // A second reading shows that what is written can be read.
        given.checked(&Options::default())?.0.checked(&Options::default()).map(|(options, _)| options)
    }

    #[test]
    fn a_count_is_read_in_every_form_and_a_wrong_one_is_named() {
        let between = |min, max| Speakers::Between { min, max };
        for (value, expected) in [
            (json!(true), Speakers::Any),
            (json!("False"), Speakers::Off),
            (json!(1), between(1, 1)),
            (json!(" 3"), between(3, 3)),
            (json!("2 - 4"), between(2, 4)),
            (json!({"max": 5, "min": null}), between(1, 5)),
            (json!(r#"{"min": 2}"#), between(2, 32)),
        ] {
            assert_eq!(read(json!({"speakers": value})).unwrap().speakers, Some(expected));
        }
        for value in [
            json!(0),
            json!(33),
            json!("-1"),
            json!(2.5),
            json!("many"),
            json!({"min": 3, "max": 2}),
            json!({"most": 2}),
        ] {
            assert!(read(json!({"speakers": value})).unwrap_err().message.contains("`speakers"), "{value}");
        }
    }

    #[test]
    fn only_a_callers_own_names_imply_speakers() {
        let pool = read(json!({"speakers": false, "speaker_names": "Agent, Caller"})).unwrap();
        let finds = |fields: serde_json::Value| {
            let given = Options { parameters: Some(fields), ..Options::default() };
            given.checked(&pool).unwrap().0.speaker_count(false).is_some()
        };
        assert!(finds(json!({"speaker_names": "Ann"})));
        assert!(!finds(json!({})) && !finds(json!({"speaker_names": "Ann", "speakers": false})));
    }

    #[test]
    fn names_are_one_line_and_references_are_checked() {
        let pcm = json!({"pcm": "AAAA", "encoding": "alaw", "sampling_rate": 8000});
        let known = json!([{"name": " Ann\r\nLee", "audio": "AAAA"}, {"name": "Bo", "audio": pcm}]);
        let options = read(json!({"known_speakers": known, "speaker_names": "a, b"})).unwrap();
        assert!(options.speaker_count(false).is_some() && options.speaker_names.unwrap() == ["a", "b"]);
        let known = options.known_speakers.unwrap();
        assert!(known[0].name == "Ann Lee" && matches!(&known[1].audio, Audio::Pcm(pcm) if pcm.rate == 8000));
        for (known, cause) in [
            (json!(vec![json!({"name": "a", "audio": "AAAA"}); 17]), "17 entries"),
            (json!([{"name": " ", "audio": "AAAA"}]), "`name`"),
            (json!([{"name": "a"}]), "`audio`"),
            (json!([{"name": "a", "audio": "ann.wav"}]), "known_speakers[0].audio"),
        ] {
            assert!(read(json!({"known_speakers": known})).unwrap_err().message.contains(cause), "{cause}");
        }
    }
}
