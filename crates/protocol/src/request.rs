//! From the bytes of a message to a checked request.

use base64::Engine as _;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use bytes::Bytes;

use super::field::Field;
use super::value::Value;
use super::{Error, Options, SAMPLE_RATE, SampleEncoding, names, quoted};

const MAX_OBJECT_NAME_BYTES: usize = 1024;
const MAX_UNKNOWN_FIELDS_NAMED: usize = 16;
/// The maps in which Hugging Face's endpoints take options.
pub(crate) const NESTED: [&str; 3] = ["parameters", "generate_kwargs", "generation_parameters"];
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

#[derive(Debug)]
pub struct Request {
    pub input: Input,
    pub options: Options,
    pub warnings: Vec<String>,
}

#[derive(Debug)]
pub enum Input {
    One(Audio),
    /// A wrong item fails alone.
    Items(Vec<Result<Audio, Error>>),
}

#[derive(Debug, PartialEq)]
pub enum Audio {
    File(Bytes),
    Pcm(Pcm),
    Object(Object),
}

/// Audio in the pool's object store.
#[derive(Clone, Debug, PartialEq)]
pub struct Object {
    pub name: String,
    pub delete_after: bool,
}

/// Interleaved raw samples.
#[derive(Clone, Debug, PartialEq)]
pub struct Pcm {
    pub bytes: Bytes,
    pub encoding: PcmEncoding,
    pub rate: usize,
    pub channels: usize,
}

/// Requests can name the first four; WAV files have the others too.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PcmEncoding {
    S16Le,
    F32Le,
    MuLaw,
    ALaw,
    U8,
    S24Le,
    S32Le,
    F64Le,
}

impl PcmEncoding {
    pub fn width(self) -> usize {
        match self {
            Self::MuLaw | Self::ALaw | Self::U8 => 1,
            Self::S16Le => 2,
            Self::S24Le => 3,
            Self::F32Le | Self::S32Le => 4,
            Self::F64Le => 8,
        }
    }
}

/// A message read as far as its id, so that even a refusal can echo it.
pub struct Envelope {
    pub id: Option<String>,
    fields: Result<Vec<(String, Value)>, Error>,
    bare_file: Option<Bytes>,
}

impl Envelope {
    pub fn open(body: Bytes, options_header: Option<&str>) -> Self {
        let mut bare_file = None;
        let mut fields = read_header(options_header).and_then(|mut fields| {
            match read_body(&body)? {
                Some(in_body) => fields.extend(in_body),
                None => bare_file = Some(body),
            }
            Ok(flatten(fields))
        });
        let id = fields.as_mut().ok().and_then(|fields| take(fields, "id"));
        let id = id.and_then(|value| {
            Field { name: "id", value: &value }.id().map_err(|error| fields = Err(error)).ok()
        });
        Self { id: id.filter(|id| !id.is_empty()), fields, bare_file }
    }

    pub fn read(self, defaults: &Options) -> Result<Request, Error> {
        let mut options = defaults.clone();
        let mut unknown = Vec::new();
        let mut inputs = Vec::from_iter(self.bare_file.map(|file| Input::One(Audio::File(file))));
        let fields = self.fields?;
        let has = |wanted: &str| fields.iter().any(|(name, _)| name == wanted);
        if has("languages") && !has("language") {
            // Asking to detect among some languages overrides a pool's fixed language.
            options.language = None;
        }
        for (name, value) in fields {
            match (name.as_str(), value) {
                ("audio" | "inputs", value) => {
                    inputs.push(Input::One(read_audio(&name, value, &mut unknown)?))
                }
                ("items", Value::List(values)) if !values.is_empty() => {
                    let items = values.into_iter().enumerate();
                    let read = items
                        .map(|(index, value)| read_audio(&format!("items[{index}]"), value, &mut unknown));
                    inputs.push(Input::Items(read.collect()));
                }
                ("items", value) => {
                    return Err(wrong_type("items", "a list of one or more audio values", &value));
                }
                ("parameters", value) => return Err(wrong_type("parameters", "a map", &value)),
                (_, value) => {
                    if !options.set(&name, &value)? {
                        unknown.push(name);
                    }
                }
            }
        }
        let warnings = name_unknown(&unknown);
        match (inputs.pop(), inputs.is_empty()) {
            (Some(input), true) => Ok(Request { input, options, warnings }),
            (Some(_), false) => Err(Error::bad_request("give only one of `audio`, `inputs` and `items`")),
            (None, _) => {
                let mut causes = vec!["the request has no `audio`, `inputs` or `items`".to_owned()];
                causes.extend(warnings.into_iter().take(2));
                Err(Error::bad_request(causes.join("; ")))
            }
        }
    }
}

impl Request {
    pub fn objects(&self) -> Vec<&Object> {
        let audios = match &self.input {
            Input::One(audio) => vec![audio],
            Input::Items(items) => items.iter().flatten().collect(),
        };
        audios
            .into_iter()
            .filter_map(|audio| if let Audio::Object(object) = audio { Some(object) } else { None })
            .collect()
    }
}

/// Text without a byte-order mark or leading spaces.
pub fn without_mark(text: &[u8]) -> &[u8] {
    text.strip_prefix(BYTE_ORDER_MARK).unwrap_or(text).trim_ascii_start()
}

pub(crate) fn name_unknown(names: &[String]) -> Vec<String> {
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
    let (mut nested, mut own) = (Vec::new(), Vec::new());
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

pub(crate) fn take(fields: &mut Vec<(String, Value)>, wanted: &str) -> Option<Value> {
    let taken = fields.extract_if(.., |(name, _)| name == wanted);
    taken.map(|(_, value)| value).filter(|value| *value != Value::Nil).last()
}

/// Names only the type, since the value may be audio.
fn wrong_type(name: &str, expected: &str, value: &Value) -> Error {
    Error::bad_request(format!("`{name}` must be {expected}, not {}", value.kind()))
}

fn read_audio(name: &str, value: Value, unknown: &mut Vec<String>) -> Result<Audio, Error> {
    let mut fields = match value {
        Value::Bytes(_) | Value::Text(_) => return read_bytes(name, value).map(Audio::File),
        Value::Map(fields) => fields,
        other => {
            return Err(wrong_type(
                name,
                "a file's bytes, base64 text, or a map with `array`, `pcm` or `object`",
                &other,
            ));
        }
    };
    if let Some(object) = take(&mut fields, "object") {
        let object = read_object(name, &object, take(&mut fields, "delete_after"))?;
        unknown.extend(fields.into_iter().map(|(key, _)| format!("{name}.{key}")));
        return Ok(Audio::Object(object));
    }
    let mut count = |key: &str, default: usize| match take(&mut fields, key) {
        Some(value) => Field { name: &format!("{name}.{key}"), value: &value }.count(),
        None => Ok(default),
    };
    let rate = count("sampling_rate", SAMPLE_RATE)?;
    let channels = count("channels", 1)?;
    let (bytes, encoding) = match (take(&mut fields, "array"), take(&mut fields, "pcm")) {
        (Some(array), None) => (read_array(&format!("{name}.array"), array)?, PcmEncoding::F32Le),
        (None, Some(pcm)) => {
            let value = take(&mut fields, "encoding").unwrap_or(Value::Nil);
            let encoding = Field { name: &format!("{name}.encoding"), value: &value }
                .choice(&SampleEncoding::NAMES)?
                .into();
            (read_bytes(&format!("{name}.pcm"), pcm)?, encoding)
        }
        _ => {
            return Err(Error::bad_request(format!("`{name}` must have one of `array`, `pcm` and `object`")));
        }
    };
    if !bytes.len().is_multiple_of(encoding.width().saturating_mul(channels)) {
        return Err(Error::bad_request(format!(
            "`{name}` does not hold a whole number of samples for each channel; check `encoding` and `channels`"
        )));
    }
    unknown.extend(fields.into_iter().map(|(key, _)| format!("{name}.{key}")));
    Ok(Audio::Pcm(Pcm { bytes, encoding, rate, channels }))
}

fn read_object(name: &str, object: &Value, delete_after: Option<Value>) -> Result<Object, Error> {
    let field = Field { name: &format!("{name}.object"), value: object };
    let object = Some(field.text()?).filter(|object| (1..=MAX_OBJECT_NAME_BYTES).contains(&object.len()));
    let object =
        object.ok_or_else(|| field.wrong(&format!("a name of 1 to {MAX_OBJECT_NAME_BYTES} bytes")))?;
    let delete_after =
        Field { name: &format!("{name}.delete_after"), value: &delete_after.unwrap_or(Value::Bool(false)) }
            .boolean()?;
    Ok(Object { name: object.to_owned(), delete_after })
}

fn read_array(name: &str, value: Value) -> Result<Bytes, Error> {
    match value {
        Value::Numbers(samples) => Ok(samples.iter().flat_map(|sample| sample.to_le_bytes()).collect()),
        Value::List(values) if values.is_empty() => Ok(Bytes::new()),
        Value::List(mut rows) if rows.len() == 1 => read_array(name, rows.remove(0)),
        Value::List(values) => {
            let stray = values.iter().find(|value| !matches!(value, Value::Float(_)));
            let found = stray.map_or("other values", Value::kind);
            Err(Error::bad_request(format!("`{name}` must be one list of numbers, but it holds {found}")))
        }
        other => Err(wrong_type(name, "a list of numbers", &other)),
    }
}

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

#[cfg(test)]
mod tests;
