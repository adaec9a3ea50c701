//! Reads one setting as its type, with errors that name the key.

use std::net::{SocketAddr, ToSocketAddrs};
use std::ops::RangeInclusive;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};

use super::layers::{Values, merge};
use whisperq_protocol::field::Field;
use whisperq_protocol::value::Value;
use whisperq_protocol::{Error, Options};

const CENTURY_S: f64 = 36_500.0 * 86_400.0;

/// Takes each value out as it is read, so that a key that nothing reads shows as left over.
pub struct Reader(Values);

impl Reader {
    pub fn new(
        file: Option<&Path>,
        environment: impl IntoIterator<Item = (String, String)>,
        flags: &[(String, String)],
    ) -> Result<Self> {
        merge(file, environment, flags).map(Self)
    }

    pub fn finish(&self) -> Result<()> {
        ensure!(self.0.is_empty(), "nothing reads the settings {:?}", self.0.keys());
        Ok(())
    }

    pub fn with<T>(&mut self, name: &str, read: impl FnOnce(Field) -> Result<T, Error>) -> Result<T> {
        let value = self.0.remove(name).ok_or_else(|| anyhow!("the setting `{name}` has no default"))?;
        read(Field { name, value: &value }).map_err(|error| anyhow!("the setting {}", error.message))
    }

    pub fn text(&mut self, key: &str) -> Result<String> {
        self.with(key, |field| Ok(field.text()?.trim().to_owned()))
    }

    pub fn texts(&mut self, key: &str) -> Result<Vec<String>> {
        self.with(key, |field| {
            let texts = field.value.texts().filter(|texts| !texts.is_empty());
            let texts = texts.ok_or_else(|| field.wrong("one or more strings"))?;
            Ok(texts.into_iter().map(str::to_owned).collect())
        })
    }

    pub fn choice<T: Copy>(&mut self, key: &str, choices: &[(&str, T)]) -> Result<T> {
        self.with(key, |field| field.choice(choices))
    }

    /// True, false, or `None` for "auto".
    pub fn switch(&mut self, key: &str) -> Result<Option<bool>> {
        self.with(key, |field| match field.value.boolean() {
            Some(on) => Ok(Some(on)),
            None => field.choice(&[("auto", None)]).map_err(|_| field.wrong("true, false or \"auto\"")),
        })
    }

    pub fn whole(&mut self, key: &str, range: RangeInclusive<usize>) -> Result<usize> {
        self.with(key, |field| field.whole(range))
    }

    /// `None` for "auto".
    pub fn whole_or_auto(&mut self, key: &str, range: RangeInclusive<usize>) -> Result<Option<usize>> {
        let expected = format!("a whole number from {} to {} or \"auto\"", range.start(), range.end());
        self.with(key, |field| {
            let whole = field.whole(range).map(Some);
            whole.or_else(|_| field.choice(&[("auto", None)])).map_err(|_| field.wrong(&expected))
        })
    }

    /// In milliseconds if the key ends in `_ms`, otherwise in seconds.
    pub fn duration(&mut self, key: &str, least: f64) -> Result<Duration> {
        let unit = if key.ends_with("_ms") { 1e-3 } else { 1.0 };
        let number = self.with(key, |field| field.number(least..=f64::MAX))?;
        Ok(Duration::from_secs_f64((number * unit).min(CENTURY_S)))
    }

    pub fn size(&mut self, key: &str) -> Result<usize> {
        self.with(key, |field| size(field.value).ok_or_else(|| field.wrong("a size such as \"512MiB\"")))
    }

    /// `None` for "unlimited".
    pub fn size_limit(&mut self, key: &str) -> Result<Option<usize>> {
        self.with(key, |field| match size(field.value) {
            Some(size) => Ok(Some(size)),
            None => field
                .choice(&[("unlimited", None)])
                .map_err(|_| field.wrong("a size such as \"10GiB\", or \"unlimited\"")),
        })
    }

    /// `None` for "off".
    pub fn address(&mut self, key: &str) -> Result<Option<SocketAddr>> {
        self.with(key, |field| {
            let text = field.value.text().map(str::trim);
            if text == Some("") || field.value.boolean() == Some(false) {
                return Ok(None);
            }
            let address = text.and_then(|text| text.to_socket_addrs().ok()?.next());
            address.map(Some).ok_or_else(|| field.wrong("\"off\" or an address such as \"127.0.0.1:9090\""))
        })
    }

    pub fn request_defaults(&mut self) -> Result<Options> {
        let mut options = Options::default();
        let names: Vec<String> =
            self.0.keys().filter_map(|key| Some(key.strip_prefix("defaults.")?.to_owned())).collect();
        for name in names {
            let key = format!("defaults.{name}");
            let known = options
                .set(&name, &self.0[&key])
                .map_err(|error| anyhow!("the setting {}", error.message.replacen(&name, &key, 1)))?;
            if known {
                self.0.remove(&key);
            }
        }
        Ok(options)
    }
}

pub fn size(value: &Value) -> Option<usize> {
    let bytes = value.number().or_else(|| {
        let text = value.text()?.trim().to_ascii_lowercase();
        let (number, unit) = text.split_at(text.find(char::is_alphabetic)?);
        let unit = unit.strip_suffix('b').unwrap_or(unit);
        let (base, unit) = unit.strip_suffix('i').map_or((1000f64, unit), |unit| (1024.0, unit));
        let power = ["", "k", "m", "g", "t"].iter().position(|name| *name == unit)?;
        Some(number.trim().parse::<f64>().ok()? * base.powi(power as i32))
    })?;
    (1.0..1e18).contains(&bytes).then_some(bytes as usize)
}
