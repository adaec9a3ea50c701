//! Typed settings. `config/whisperq.toml` holds the defaults and says what each one means.

mod gateway;
pub mod keys;
mod url_rule;

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Deserializer};
use whisperq_runtime::pipeline as runtime;
use whisperq_settings::{Layers, parse};

pub use gateway::Gateway;
pub use url_rule::UrlRule;

#[doc(hidden)]
#[derive(Clone)]
pub struct Settings {
    /// How to reach the pool, for callers and workers.
    pub pool: whisperq_client::settings::Settings,
    pub runtime: runtime::Settings,
    pub jobs: Jobs,
    pub shutdown_grace: Duration,
    pub http_listen: Option<SocketAddr>,
    pub gateway: Gateway,
    pub log: Log,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Jobs {
    #[serde(deserialize_with = "parse::boolean_or_auto")]
    pub enabled: Option<bool>,
    #[serde(rename = "ack_wait_s", deserialize_with = "parse::seconds::<_, 100>")]
    pub ack_wait: Duration,
    #[serde(deserialize_with = "parse::whole::<_, 2, 1000>")]
    pub max_attempts: usize,
    #[serde(deserialize_with = "parse::whole::<_, 1, 5>")]
    pub replicas: usize,
    #[serde(deserialize_with = "parse::size_or_unlimited")]
    pub max_bytes: Option<usize>,
    #[serde(deserialize_with = "max_count")]
    pub max_count: Option<usize>,
    #[serde(deserialize_with = "parse::size_or_unlimited")]
    pub results_max_bytes: Option<usize>,
    #[serde(deserialize_with = "parse::size_or_unlimited")]
    pub objects_max_bytes: Option<usize>,
    #[serde(rename = "results_ttl_s", deserialize_with = "parse::seconds::<_, 1000>")]
    pub results_ttl: Duration,
    #[serde(rename = "audio_ttl_s", deserialize_with = "parse::seconds::<_, 1000>")]
    pub audio_ttl: Duration,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Log {
    #[serde(deserialize_with = "parse::text")]
    pub level: String,
    #[serde(rename = "format", deserialize_with = "is_json")]
    pub json: bool,
}

#[derive(Deserialize)]
struct Shutdown {
    #[serde(deserialize_with = "parse::seconds::<_, 0>")]
    grace_s: Duration,
}

#[derive(Deserialize)]
struct Http {
    #[serde(deserialize_with = "parse::address_or_off")]
    listen: Option<SocketAddr>,
}

#[doc(hidden)]
impl Settings {
    pub fn read(layers: &Layers) -> Result<Self> {
        Ok(Self {
            pool: whisperq_client::settings::Settings::read(layers)?,
            runtime: runtime::Settings::read(layers)?,
            jobs: layers.section("jobs")?,
            shutdown_grace: layers.section::<Shutdown>("shutdown")?.grace_s,
            http_listen: layers.section::<Http>("http")?.listen,
            gateway: Gateway::read(layers)?,
            log: layers.section("log")?,
        })
    }
}

fn max_count<'de, D: Deserializer<'de>>(input: D) -> Result<Option<usize>, D::Error> {
    Ok(Some(parse::whole::<_, 0, 1_000_000_000>(input)?).filter(|count| *count > 0))
}

fn is_json<'de, D: Deserializer<'de>>(input: D) -> Result<bool, D::Error> {
    parse::with(input, |field| field.choice(&[("text", false), ("json", true)]))
}

#[cfg(test)]
mod tests;
