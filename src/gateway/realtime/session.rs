//! A Realtime session's settings, in the current form and the beta's.

use serde_json::{Map, Value, json};
use whisperq_api::LiveOptions;
use whisperq_protocol::SampleEncoding;
use whisperq_protocol::front_end::FrontEnd;
use whisperq_protocol::live::{Format, SILENCE_MS};
use whisperq_protocol::names::ANY_MODEL;

use super::wire::{check_size, new_id};
use crate::gateway::common::Failure;
use crate::gateway::openai::models::Alias;

/// An audio format as Realtime names it.
struct NamedFormat {
    encoding: SampleEncoding,
    name: &'static str,
    beta_name: &'static str,
    default_rate: u64,
}

const PCM: NamedFormat = NamedFormat {
    encoding: SampleEncoding::S16Le,
    name: "audio/pcm",
    beta_name: "pcm16",
    default_rate: 24_000,
};
const FORMATS: [NamedFormat; 3] = [
    PCM,
    NamedFormat {
        encoding: SampleEncoding::MuLaw,
        name: "audio/pcmu",
        beta_name: "g711_ulaw",
        default_rate: 8000,
    },
    NamedFormat {
        encoding: SampleEncoding::ALaw,
        name: "audio/pcma",
        beta_name: "g711_alaw",
        default_rate: 8000,
    },
];
const MAX_TRANSCRIPTION_BYTES: usize = 64 << 10;

#[derive(Clone)]
pub struct Session {
    id: String,
    pub is_beta: bool,
    pub format: Format,
    /// Options as the caller gave them. The worker checks them.
    transcription: Map<String, Value>,
    /// The pause that ends an item. `None` leaves that to the caller's commits.
    pub silence_ms: Option<u64>,
    pub prefix_padding_ms: u64,
}

impl Session {
    pub fn new(is_beta: bool, model: Option<String>) -> Self {
        Self {
            id: new_id("sess"),
            is_beta,
            format: Format { encoding: PCM.encoding, rate: PCM.default_rate as usize, channels: 1 },
            transcription: Map::from_iter([("model".into(), model.as_deref().unwrap_or(ANY_MODEL).into())]),
            silence_ms: Some(SILENCE_MS)
                .filter(|_| model.as_deref().and_then(Alias::of) != Some(Alias::Live)),
            prefix_padding_ms: 300,
        }
    }

    /// What an update leaves out stays as it is.
    pub fn updated(&self, kind: &str, given: &Value) -> Result<Self, Failure> {
        let wrong = |field, message: &str| Failure::bad_request(Some(field), message);
        if !given.is_object() {
            return Err(wrong("session", "`session` must be an object"));
        }
        let mut session = Self { is_beta: self.is_beta || kind != "session.update", ..self.clone() };
        let field = |current: &str, beta: &str| given["audio"]["input"].get(current).or(given.get(beta));
        if let Some(format) = field("format", "input_audio_format").filter(|format| !format.is_null()) {
            let name = format.as_str().or(format["type"].as_str()).unwrap_or(PCM.name);
            let NamedFormat { encoding, default_rate, .. } = FORMATS
                .into_iter()
                .find(|format| name == format.name || name == format.beta_name)
                .ok_or_else(|| {
                    wrong("format", "the audio's format must be 16-bit PCM, or G.711 µ-law or A-law")
                })?;
            let rate = whole(&format["rate"], default_rate, 1000..=384_000)
                .ok_or_else(|| wrong("rate", "`rate` must be 1000 to 384000"))?;
            session.format = Format { encoding, rate: rate as usize, channels: 1 };
        }
        if let Some(transcription) = field("transcription", "input_audio_transcription") {
            let given = FrontEnd::Realtime
                .options()
                .filter_map(|spec| Some((spec.name.to_owned(), transcription.get(spec.name)?.clone())));
            // A `language` would win over later `languages`.
            if transcription["languages"].as_array().is_some_and(|languages| !languages.is_empty()) {
                session.transcription.remove("language");
            }
            if transcription["model"].as_str().and_then(Alias::of) == Some(Alias::Live) {
                session.silence_ms = None;
            }
            session.transcription.extend(given);
            session.transcription.retain(|_, value| !value.is_null() && value != "");
            let size = json!(session.transcription).to_string().len();
            check_size("`transcription`", size, MAX_TRANSCRIPTION_BYTES)?;
        }
        match field("turn_detection", "turn_detection") {
            None => {}
            Some(Value::Null) => session.silence_ms = None,
            Some(detection) => {
                let ms = |name: &'static str, default| {
                    let ms = whole(&detection[name], default, 0..=10_000);
                    ms.ok_or_else(|| wrong(name, &format!("`{name}` must be a whole number up to 10000")))
                };
                session.silence_ms =
                    Some(ms("silence_duration_ms", self.silence_ms.unwrap_or(SILENCE_MS))?.max(1));
                session.prefix_padding_ms = ms("prefix_padding_ms", self.prefix_padding_ms)?;
            }
        }
        Ok(session)
    }

    pub fn has_same_stream(&self, other: &Self) -> bool {
        (self.format, &self.transcription, self.silence_ms)
            == (other.format, &other.transcription, other.silence_ms)
    }

    pub fn live_options(&self) -> LiveOptions {
        let mut live = LiveOptions::default();
        live.encoding = self.format.encoding;
        live.sampling_rate = self.format.rate as u32;
        live.silence_ms = self.silence_ms.unwrap_or(0);
        live.options.word_timestamps = Some(false);
        let mut parameters = self.transcription.clone();
        parameters.retain(|name, _| name != "model" || self.alias().is_none());
        live.options.parameters = Some(parameters.into());
        live
    }

    pub fn alias(&self) -> Option<Alias> {
        Alias::of(self.transcription.get("model")?.as_str()?)
    }

    /// `change` is `created` or `updated`.
    pub fn event(&self, change: &str) -> Value {
        let NamedFormat { name, beta_name, .. } =
            FORMATS.into_iter().find(|format| format.encoding == self.format.encoding).unwrap_or(PCM);
        let detection = self.silence_ms.map(|silence_ms| {
            json!({"type": "server_vad", "threshold": 0.5, "prefix_padding_ms": self.prefix_padding_ms, "silence_duration_ms": silence_ms})
        });
        let object = "realtime.transcription_session";
        if self.is_beta {
            let session = json!({
                "id": self.id, "object": object, "input_audio_format": beta_name, "input_audio_transcription": self.transcription,
                "turn_detection": detection, "client_secret": null,
            });
            return json!({"type": format!("transcription_session.{change}"), "session": session});
        }
        let format = json!({"type": name, "rate": self.format.rate});
        let input =
            json!({"format": format, "transcription": self.transcription, "turn_detection": detection});
        let session =
            json!({"id": self.id, "object": object, "type": "transcription", "audio": {"input": input}});
        json!({"type": format!("session.{change}"), "session": session})
    }
}

fn whole(value: &Value, default: u64, range: std::ops::RangeInclusive<u64>) -> Option<u64> {
    if value.is_null() { Some(default) } else { value.as_u64().filter(|number| range.contains(number)) }
}
