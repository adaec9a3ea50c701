//! Reads one value of a request or a settings file as its type.

use std::ops::RangeInclusive;

use crate::language::{Language, MIXED, Script};
use crate::option_types::SubtitleOptions;
use crate::value::Value;
use crate::{Error, quoted};

/// A named value, read with errors that name it.
pub struct Field<'a> {
    pub name: &'a str,
    pub value: &'a Value,
}

impl<'a> Field<'a> {
    pub fn wrong(&self, expected: &str) -> Error {
        let found = match self.value {
            Value::Text(text) => quoted(text),
            Value::Integer(number) => number.to_string(),
            Value::Float(number) => format!("{number:?}"),
            other => other.kind().to_owned(),
        };
        Error::bad_request(format!("`{}` must be {expected}, not {found}", self.name))
    }

    pub fn text(&self) -> Result<&'a str, Error> {
        self.value.text().ok_or_else(|| self.wrong("a string"))
    }

    pub fn boolean(&self) -> Result<bool, Error> {
        self.value.boolean().ok_or_else(|| self.wrong("true or false"))
    }

    pub fn number(&self, range: RangeInclusive<f64>) -> Result<f64, Error> {
        self.value.number().filter(|number| range.contains(number)).ok_or_else(|| {
            self.wrong(&match range.into_inner() {
                (min, f64::MAX) => format!("a number of at least {min}"),
                (min, max) => format!("a number from {min} to {max}"),
            })
        })
    }

    pub fn count(&self) -> Result<usize, Error> {
        let whole = self.value.number().filter(|number| *number >= 1.0 && number.fract() == 0.0);
        whole.map(|number| number as usize).ok_or_else(|| self.wrong("a whole number above 0"))
    }

    pub fn choice<T: Copy>(&self, choices: &[(&str, T)]) -> Result<T, Error> {
        let text = self.value.text().map(str::trim);
        let chosen =
            choices.iter().find(|(name, _)| text.is_some_and(|text| text.eq_ignore_ascii_case(name)));
        chosen.map(|(_, choice)| *choice).ok_or_else(|| {
            let names: Vec<String> = choices.iter().map(|(name, _)| format!("{name:?}")).collect();
            self.wrong(&names.join(" or "))
        })
    }

    /// The text stays out of the error, which reaches logs.
    pub fn text_up_to(&self, max_bytes: usize) -> Result<String, Error> {
        match self.text()? {
            text if text.len() <= max_bytes => Ok(text.to_owned()),
            text => Err(Error::too_large(format!(
                "`{}` has {} bytes and the limit is {max_bytes}",
                self.name,
                text.len()
            ))),
        }
    }

    pub fn id(&self) -> Result<String, Error> {
        match self.value {
            Value::Integer(number) => Ok(number.to_string()),
            _ => self.text_up_to(256),
        }
    }

    /// `None` for false or an empty string.
    pub fn optional_choice<T: Copy>(&self, choices: &[(&str, T)]) -> Result<Option<T>, Error> {
        let is_off = self.value.boolean() == Some(false) || self.value.text() == Some("");
        if is_off { Ok(None) } else { self.choice(choices).map(Some) }
    }

    /// Rounded up, and a year at most.
    pub fn milliseconds(&self) -> Result<u64, Error> {
        Ok(self.number(0.0..=f64::MAX)?.min(365.0 * 86_400_000.0).ceil() as u64)
    }

    /// The language's code with any script, or `mixed`. `None` asks for detection.
    pub fn language(&self) -> Result<Option<String>, Error> {
        let text = self.text()?.trim();
        Ok(Some(match (text.to_ascii_lowercase().as_str(), Script::of(text)) {
            ("" | "auto", _) => return Ok(None),
            (MIXED, _) => MIXED.to_owned(),
            (_, None) => self.code(text)?,
            (_, Some(Script::Simplified)) => self.code(text)? + "-Hans",
            (_, Some(Script::Traditional)) => self.code(text)? + "-Hant",
        }))
    }

    pub fn whole(&self, range: RangeInclusive<usize>) -> Result<usize, Error> {
        let whole = self.value.number().filter(|number| *number >= 0.0 && number.fract() == 0.0);
        let whole = whole.map(|number| number as usize).filter(|number| range.contains(number));
        whole.ok_or_else(|| self.wrong(&format!("a whole number from {} to {}", range.start(), range.end())))
    }

    /// A map, or its JSON text as a form's field has it.
    pub fn subtitle_options(&self) -> Result<SubtitleOptions, Error> {
        let parsed = self.value.text().and_then(|text| Value::from_json(text.as_bytes()).ok());
        let Value::Map(fields) = parsed.as_ref().unwrap_or(self.value) else {
            return Err(self.wrong("a map"));
        };
        let mut options = SubtitleOptions::default();
        for (name, value) in fields.iter().filter(|(_, value)| *value != Value::Nil) {
            let field = Field { name: &format!("{}.{name}", self.name), value };
            match name.as_str() {
                "max_columns" => options.max_columns = field.whole(2..=200)?,
                "max_lines" => options.max_lines = field.whole(1..=6)?,
                "max_seconds" => options.max_seconds = field.number(0.1..=600.0)?,
                _ => {
                    let known = "max_columns, max_lines and max_seconds";
                    return Err(Error::bad_request(format!(
                        "`{}` takes {known}, not {}",
                        self.name,
                        quoted(name)
                    )));
                }
            }
        }
        Ok(options)
    }

    pub fn languages(&self) -> Result<Vec<String>, Error> {
        let texts = self.value.texts().ok_or_else(|| self.wrong("a list of languages"))?;
        texts.iter().map(|text| self.code(text)).collect()
    }

    /// A list, or one text with commas or line breaks between them. Errors quote no keyword.
    pub fn keywords(&self, max_count: usize, max_chars: usize) -> Result<Vec<String>, Error> {
        let texts = self.value.texts().ok_or_else(|| self.wrong("a list of strings"))?;
        let lines =
            texts.into_iter().flat_map(str::lines).map(|line| line.trim_start_matches('\u{feff}').trim());
        let keywords = lines.filter(|line| !line.is_empty());
        let name = self.name;
        let count = keywords.clone().count();
        if count > max_count {
            return Err(Error::too_large(format!(
                "`{name}` has {count} entries and the limit is {max_count}"
            )));
        }
        let longest = keywords.clone().map(|keyword| keyword.chars().count()).max().unwrap_or(0);
        if longest > max_chars {
            return Err(Error::too_large(format!(
                "an entry of `{name}` has {longest} characters and the limit is {max_chars}"
            )));
        }
        Ok(keywords.map(str::to_owned).collect())
    }

    fn code(&self, text: &str) -> Result<String, Error> {
        Language::parse(text).map(|language| language.code().to_owned()).ok_or_else(|| {
            Error::bad_request(format!(
                "`{}` names an unknown language, {}; use a code such as \"en\" or a name such as \"English\"",
                self.name,
                quoted(text)
            ))
        })
    }
}
