//! The settings that a caller needs. A worker reads these too.

mod access;

use anyhow::Result;
use serde::{Deserialize, Deserializer};
use whisperq_protocol::names;
use whisperq_settings::{Layers, Limits, parse};

pub use access::{Access, Login};

/// How to reach a pool, and the limits from which a caller works out how long to wait for it.
#[derive(Clone)]
pub struct Settings {
    pub nats: Nats,
    pub limits: Limits,
}

#[derive(Clone, Deserialize)]
pub struct Nats {
    #[serde(rename = "url", deserialize_with = "parse::texts")]
    pub urls: Vec<String>,
    #[serde(deserialize_with = "prefix")]
    pub prefix: String,
    #[serde(deserialize_with = "parse::texts")]
    pub reply_prefixes: Vec<String>,
    #[serde(deserialize_with = "inbox_prefix")]
    pub inbox_prefix: Option<String>,
    #[serde(deserialize_with = "jetstream_domain")]
    pub jetstream_domain: Option<String>,
    #[serde(skip)]
    pub access: Access,
}

impl Settings {
    pub fn read(layers: &Layers) -> Result<Self> {
        let nats = Nats { access: Access::read(layers)?, ..layers.section("nats")? };
        Ok(Self { nats, limits: Limits::read(layers)? })
    }
}

fn prefix<'de, D: Deserializer<'de>>(input: D) -> Result<String, D::Error> {
    parse::with(input, |field| match field.text()?.trim() {
        prefix if names::is_token(prefix) => Ok(prefix.to_owned()),
        _ => Err(field.wrong("letters, digits, - and _")),
    })
}

fn inbox_prefix<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    parse::with(input, |field| match field.text()?.trim().trim_end_matches('.') {
        "" => Ok(None),
        prefix if names::is_literal(prefix) => Ok(Some(prefix.to_owned())),
        _ => Err(field.wrong("a subject without spaces or wildcards")),
    })
}

fn jetstream_domain<'de, D: Deserializer<'de>>(input: D) -> Result<Option<String>, D::Error> {
    parse::with(input, |field| match field.text()?.trim() {
        "" => Ok(None),
        domain if names::is_literal(domain) && !domain.contains('.') => Ok(Some(domain.to_owned())),
        _ => Err(field.wrong("a name without dots, spaces or wildcards")),
    })
}
