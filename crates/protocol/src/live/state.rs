//! The voices of a live stream so far, as its caller keeps them.

use bytes::Bytes;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::body::read_bytes;
use crate::speakers::Binary;
use crate::value::Value;

/// Opaque bytes; in JSON, base64.
#[derive(Clone, PartialEq, Eq)]
#[cfg_attr(feature = "schema", derive(schemars::JsonSchema), schemars(with = "String"))]
pub struct SpeakerState(pub Bytes);

impl std::fmt::Debug for SpeakerState {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.debug_tuple("SpeakerState").finish_non_exhaustive()
    }
}

impl Serialize for SpeakerState {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        Binary(&self.0).serialize(out)
    }
}

impl<'de> Deserialize<'de> for SpeakerState {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        read_bytes("speaker_state", Value::deserialize(input)?).map(Self).map_err(D::Error::custom)
    }
}
