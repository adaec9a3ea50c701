//! Finds what a worker must know of a message on arrival, without copying its audio.

use std::collections::BTreeMap;

use serde::de::{Deserialize, Deserializer, IgnoredAny, MapAccess, Visitor};

use crate::Options;
use crate::body::{NESTED, without_mark};
use crate::value::Value;

/// Options with only `id` and `priority`, as `Envelope` would read them. A wrong value is left out.
pub fn peek(body: &[u8], options_header: Option<&str>) -> Options {
    let json = |text: &[u8]| serde_json::from_slice::<Found>(without_mark(text)).ok();
    let in_body = match body {
        [0x80..=0x8f | 0xde | 0xdf, ..] => {
            let mut reader = rmp_serde::Deserializer::from_read_ref(body);
            reader.set_max_depth(32);
            Found::deserialize(&mut reader).ok()
        }
        _ => json(body),
    };
    let header = options_header.and_then(|text| json(text.as_bytes())).unwrap_or_default();
    let body = in_body.unwrap_or_default();
    let mut options = Options::default();
    for (name, value) in [header.nested, body.nested, header.own, body.own].into_iter().flatten() {
        let _ = options.set(&name, &value);
    }
    options.id.take_if(|id| id.is_empty());
    options
}

/// Of two fields with one name the later wins, and a map's own win over those nested in it.
#[derive(Default)]
struct Found {
    own: BTreeMap<String, Value>,
    nested: BTreeMap<String, Value>,
}

impl<'de> Deserialize<'de> for Found {
    fn deserialize<D: Deserializer<'de>>(reader: D) -> Result<Self, D::Error> {
        reader.deserialize_map(Self::default())
    }
}

impl<'de> Visitor<'de> for Found {
    type Value = Self;

    fn expecting(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("a map")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(name) = map.next_key::<String>()? {
            if name == "id" || name == "priority" {
                if let Some(value) = map.next_value()? {
                    self.own.insert(name, value);
                }
            } else if NESTED.contains(&name.as_str()) {
                let inner: Option<Self> = map.next_value()?;
                self.nested
                    .extend(inner.into_iter().flat_map(|inner| inner.nested.into_iter().chain(inner.own)));
            } else {
                map.next_value::<IgnoredAny>()?;
            }
        }
        Ok(self)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::request::Envelope;

    fn fields(random: &mut fastrand::Rng, depth: usize) -> serde_json::Value {
        let ids = [json!("a"), json!(7), json!(""), json!(null)];
        let priorities = [json!("high"), json!(" LOW"), json!("normal"), json!(null)];
        let mut map = json!({"other": [1, {"id": "not this"}]});
        for (name, values) in [("id", ids), ("priority", priorities)] {
            random.choice(values).filter(|_| random.bool()).into_iter().for_each(|value| map[name] = value);
        }
        for name in NESTED.into_iter().filter(|_| depth > 0) {
            map[name] = if random.bool() { fields(random, depth - 1) } else { json!(null) };
        }
        map
    }

    #[test]
    fn peek_finds_what_the_full_reading_finds() {
        for seed in 0..500 {
            let random = &mut fastrand::Rng::with_seed(seed);
            let mut map = fields(random, 2);
            let header = random.bool().then(|| fields(random, 1).to_string());
            map["audio"] = "AAAA".into();
            let body = match seed % 3 {
                0 => rmp_serde::to_vec(&map).unwrap(),
                1 => format!("\u{feff} {map}").into_bytes(),
                _ => b"RIFF".to_vec(),
            };
            let found = peek(&body, header.as_deref());
            let envelope = Envelope::open(body.into(), header.as_deref());
            assert_eq!(found.id, envelope.id, "seed {seed}");
            assert_eq!(
                found.priority,
                envelope.read(&Options::default()).unwrap().options.priority,
                "seed {seed}"
            );
        }
    }
}
