//! From a message to a checked request.

use bytes::Bytes;

use crate::body::{fields_of, flatten, read_body, read_header, take, unknown_field_warnings, wrong_type};
pub use crate::body::{read_bytes, without_data_url, without_mark};
use crate::field::Field;
pub use crate::pcm::{Pcm, PcmEncoding};
use crate::value::Value;
use crate::{Error, Options, SAMPLE_RATE, SampleEncoding};

const MAX_OBJECT_NAME_BYTES: usize = 1024;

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

#[derive(Clone, Debug, PartialEq)]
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
        let mut unknown = Vec::new();
        let mut inputs = Vec::from_iter(self.bare_file.map(|file| Input::One(Audio::File(file))));
        let (options, others) = defaults.with_fields(self.fields?)?;
        for (name, value) in others {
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
                _ => unknown.push(name),
            }
        }
        let warnings = unknown_field_warnings(&unknown);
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

#[doc(hidden)]
impl Options {
    /// Checks options that a caller in this process set, as a request's are checked, and fills in the defaults. Also
    /// returns the warnings.
    pub fn checked(&self, defaults: &Self) -> Result<(Self, Vec<String>), Error> {
        let (options, others) = defaults.with_fields(fields_of(&serde_json::json!(self))?)?;
        let unknown: Vec<String> = others.into_iter().map(|(name, _)| name).collect();
        Ok((options, unknown_field_warnings(&unknown)))
    }
}

impl Request {
    pub fn objects(&self) -> Vec<&Object> {
        let audios = match &self.input {
            Input::One(audio) => vec![audio],
            Input::Items(items) => items.iter().flatten().collect(),
        };
        (self.options.known_speakers.iter().flatten().map(|known| &known.audio))
            .chain(audios)
            .filter_map(|audio| if let Audio::Object(object) = audio { Some(object) } else { None })
            .collect()
    }
}

pub(crate) fn read_audio(name: &str, value: Value, unknown: &mut Vec<String>) -> Result<Audio, Error> {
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

#[cfg(test)]
mod tests;
