//! Reads an opening, and the messages that follow it.

use bytes::Bytes;

use super::{Format, SpeakerState};
use crate::body::{fields_of, flatten, read_body, read_bytes, read_header, take, unknown_field_warnings};
use crate::field::Field;
use crate::front_end::FrontEnd;
use crate::language::Language;
use crate::value::Value;
use crate::{Error, Options, SAMPLE_RATE, SampleEncoding};

/// The pause that ends an utterance, unless the caller gives another.
pub const SILENCE_MS: u64 = 500;
const MAX_CHANNELS: usize = 8;
/// JSON has exact numbers up to twice this.
const MAX_OFFSET: usize = 1 << 52;

/// The message that opens a stream.
#[derive(Debug)]
pub struct Open {
    /// The subject for the stream's events.
    pub events: String,
    pub format: Format,
    pub offset: u64,
    /// For each channel, the time up to which a resumed stream has its finals. Later channels may be missing.
    pub final_until: Vec<f64>,
    /// The language of each channel's last final. Later channels may be missing.
    pub last_language: Vec<Option<Language>>,
    /// That of the latest final, for a stream that is resumed.
    pub speaker_state: Option<SpeakerState>,
    pub partials: bool,
    pub silence_ms: u64,
    pub options: Options,
    pub warnings: Vec<String>,
}

impl Open {
    pub fn read(body: &Bytes, options_header: Option<&str>, defaults: &Options) -> Result<Self, Error> {
        let mut fields = flatten([read_header(options_header)?, read_map(body)?].concat());
        let events = take(&mut fields, "events");
        let events = events
            .ok_or_else(|| Error::bad_request("`events` must name the subject for the stream's events"))?;
        let events = Field { name: "events", value: &events }.text()?.trim().to_owned();
        Ok(Self { events, ..Self::from_fields(&fields, defaults)? })
    }

    /// For a stream in this process, which needs no `events`.
    pub fn from_json(opening: &serde_json::Value, defaults: &Options) -> Result<Self, Error> {
        Self::from_fields(&fields_of(opening)?, defaults)
    }

    fn from_fields(fields: &[(String, Value)], defaults: &Options) -> Result<Self, Error> {
        let mut open = Self {
            events: String::new(),
            format: Format { encoding: SampleEncoding::S16Le, rate: SAMPLE_RATE, channels: 1 },
            offset: 0,
            final_until: Vec::new(),
            last_language: Vec::new(),
            speaker_state: None,
            partials: true,
            silence_ms: SILENCE_MS,
            options: defaults.defaults_for(fields),
            warnings: Vec::new(),
        };
        let mut unknown = Vec::new();
        for (name, value) in fields {
            let field = Field { name, value };
            match name.as_str() {
                "encoding" => open.format.encoding = field.choice(&SampleEncoding::NAMES)?,
                "sampling_rate" => open.format.rate = field.whole(1000..=384_000)?,
                "channels" => open.format.channels = field.whole(1..=MAX_CHANNELS)?,
                "offset" => open.offset = field.whole(0..=MAX_OFFSET)? as u64,
                "final_until" => open.final_until = times(&field)?,
                "last_language" => open.last_language = languages(&field)?,
                "speaker_state" => open.speaker_state = Some(SpeakerState(read_bytes(name, value.clone())?)),
                "partials" => open.partials = field.boolean()?,
                "silence_ms" => open.silence_ms = field.whole(0..=10_000)? as u64,
                name if FrontEnd::Live.option(name).is_some() => drop(open.options.set(name, value)?),
                _ => unknown.push(name.clone()),
            }
        }
        if !open.offset.is_multiple_of(open.format.frame_bytes()) {
            return Err(Error::bad_request(
                "`offset` must be one that an event gave, at the start of a sample",
            ));
        }
        Ok(Self { warnings: unknown_field_warnings(&unknown), ..open })
    }
}

/// One number, or a list with a number or nil for each channel.
fn times(field: &Field) -> Result<Vec<f64>, Error> {
    let time = |value: &Value| if *value == Value::Nil { Some(0.0) } else { value.number() };
    let times = match field.value {
        Value::List(values) => values.iter().map(time).collect(),
        one => one.number().map(|time| vec![time]),
    };
    let fit =
        |times: &Vec<f64>| times.len() <= MAX_CHANNELS && times.iter().all(|time| (0.0..1e12).contains(time));
    times.filter(fit).ok_or_else(|| field.wrong("a list of seconds, one for each channel"))
}

/// One code, or a list with a code or nil for each channel.
fn languages(field: &Field) -> Result<Vec<Option<Language>>, Error> {
    let language = |value: &Value| match value {
        Value::Nil => Some(None),
        code => Language::parse(code.text()?).map(Some),
    };
    let languages = match field.value {
        Value::List(values) if values.len() <= MAX_CHANNELS => values.iter().map(language).collect(),
        one => language(one).map(|language| vec![language]),
    };
    languages.ok_or_else(|| field.wrong("a list of language codes, one for each channel"))
}

/// A message on a stream's subject. Its parts apply in the order of these fields.
#[derive(Debug, Default, PartialEq, serde::Serialize)]
pub struct Frame {
    /// The byte at which `pcm` starts, or without `pcm` the commit's. `None` means the end of the audio so far.
    pub offset: Option<u64>,
    pub pcm: Option<Bytes>,
    pub commit: bool,
    pub end: bool,
}

impl Frame {
    pub fn read(body: &Bytes) -> Result<Self, Error> {
        let mut frame = Self::default();
        let mut is_known = false;
        for (name, value) in read_map(body)?.into_iter().filter(|(_, value)| *value != Value::Nil) {
            let field = Field { name: &name, value: &value };
            match name.as_str() {
                "offset" => frame.offset = Some(field.whole(0..=MAX_OFFSET)? as u64),
                "commit" => frame.commit = field.boolean()?,
                "end" => frame.end = field.boolean()?,
                "pcm" => frame.pcm = Some(read_bytes("pcm", value)?),
                _ => continue,
            }
            is_known |= name != "offset";
        }
        is_known
            .then_some(frame)
            .ok_or_else(|| Error::bad_request("a stream's message must have `pcm`, `commit` or `end`"))
    }
}

fn read_map(body: &Bytes) -> Result<Vec<(String, Value)>, Error> {
    let bare = || {
        Error::bad_request("a stream's messages are MessagePack maps or JSON objects, with audio in `pcm`")
    };
    if body.is_empty() { Err(bare()) } else { read_body(body)?.ok_or_else(bare) }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn open(fields: serde_json::Value) -> Result<Open, Error> {
        Open::read(&fields.to_string().into(), None, &Options::default())
    }

    #[test]
    fn an_opening_is_read_in_its_loose_forms_and_a_wrong_field_is_named() {
        let read = open(json!({
            "events": "_INBOX.a", "encoding": "MULAW", "sampling_rate": "8000", "channels": 2, "offset": 16_000,
            "final_until": [864_000.001, null], "partials": "false", "language": "German", "subtitles": "srt",
        }));
        let Open { format, offset, final_until, partials, options, warnings, .. } = read.unwrap();
        assert_eq!((format.seconds(offset), final_until, partials), (1.0, vec![864_000.001, 0.0], false));
        assert!(options.language.as_deref() == Some("de") && warnings[0].contains("subtitles"));
        for (name, value) in [
            ("events", json!(null)),
            ("offset", json!(1)),
            ("channels", json!(9)),
            ("final_until", json!([-1])),
            ("last_language", json!(["de", "klingon"])),
        ] {
            let mut fields = json!({"events": "_INBOX.a"});
            fields[name] = value;
            assert!(open(fields).unwrap_err().message.contains(name), "{name}");
        }
    }

    #[test]
    fn a_damaged_message_is_read_or_refused_without_a_panic() {
        let fields =
            json!({"events": "_INBOX.a", "offset": 4, "pcm": "AAAA", "commit": true, "final_until": [2.5]});
        let whole = rmp_serde::to_vec(&fields).unwrap();
        let mut read = 0;
        for seed in 0..5000 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut body = whole.clone();
            (0..random.usize(..4)).for_each(|_| body[random.usize(..whole.len())] = random.u8(..));
            let body = Bytes::from(body);
            read += usize::from(
                Frame::read(&body).is_ok() & Open::read(&body, None, &Options::default()).is_ok(),
            );
        }
        assert!((1000..4000).contains(&read), "{read}");
    }
}
