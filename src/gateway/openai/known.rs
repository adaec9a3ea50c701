//! A form's known speakers: OpenAI's two lists, or `known_speakers` as JSON.

use bytes::Bytes;
use whisperq_protocol::field::Field;
use whisperq_protocol::request::{Audio, read_bytes};
use whisperq_protocol::value::Value;
use whisperq_protocol::{Error, KnownSpeaker, MAX_KNOWN_SPEAKERS};

use crate::gateway::common::Failure;

pub const NAMES: &str = "known_speaker_names";
pub const REFERENCES: &str = "known_speaker_references";
const LIST: &str = "known_speakers";
/// For all of them together, since they are held in memory. Sixteen of 30 s fit, as 16 kHz WAV in base64.
pub const MAX_BYTES: usize = 24 << 20;

#[derive(Default)]
pub struct KnownFields {
    names: Vec<Value>,
    references: Vec<Value>,
    listed: Vec<Value>,
    bytes: usize,
}

impl KnownFields {
    pub fn takes(name: &str) -> bool {
        [NAMES, REFERENCES, LIST].contains(&name)
    }

    /// The most bytes that the next field may have.
    pub fn room(&self) -> usize {
        MAX_BYTES - self.bytes
    }

    /// `content` is `None` if there was no room for it. A reference is a file, or one in base64 or a data URL.
    pub fn add(&mut self, name: &str, content: Option<Bytes>) -> Result<(), Failure> {
        let too_large = || Error::too_large(format!("the known speakers have over {MAX_BYTES} bytes"));
        let content = content.ok_or_else(too_large)?;
        self.bytes += content.len();
        match (name, str::from_utf8(&content)) {
            (_, Ok("")) => {}
            (NAMES, _) => self.names.push(Value::Bytes(content)),
            (REFERENCES, Ok(text)) if !text.contains('\0') => {
                self.references.push(Value::Bytes(read_bytes(REFERENCES, Value::Text(text.into()))?))
            }
            (REFERENCES, _) => self.references.push(Value::Bytes(content)),
            _ => match Value::from_json(&content) {
                Ok(Value::List(entries)) => self.listed.extend(entries),
                Ok(entry) => self.listed.push(entry),
                Err(_) => return Err(Failure::bad_request(Some(LIST), "`known_speakers` must be JSON")),
            },
        }
        if self.listed.len() + self.names.len().max(self.references.len()) > MAX_KNOWN_SPEAKERS {
            return Err(Error::too_large(format!(
                "there are too many known speakers: the limit is {MAX_KNOWN_SPEAKERS}"
            ))
            .into());
        }
        Ok(())
    }

    pub fn finish(self) -> Result<Vec<KnownSpeaker>, Failure> {
        let Self { names, references, mut listed, .. } = self;
        if names.len() != references.len() {
            let message = format!(
                "there are {} `{NAMES}` and {} `{REFERENCES}`; give one name for each",
                names.len(),
                references.len()
            );
            return Err(Failure::bad_request(Some(NAMES), message));
        }
        let entry = |(name, audio)| Value::Map(vec![("name".into(), name), ("audio".into(), audio)]);
        listed.extend(names.into_iter().zip(references).map(entry));
        let known = Field { name: LIST, value: &Value::List(listed) }.known_speakers()?;
        // The pool's objects are not this caller's to read or delete.
        if known.iter().any(|known| matches!(known.audio, Audio::Object(_))) {
            return Err(Failure::bad_request(
                Some(LIST),
                "a known speaker's `audio` cannot be an object here",
            ));
        }
        Ok(known)
    }
}
