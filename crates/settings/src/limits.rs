//! The limits that a worker enforces, and from which a caller works out how long to wait for it.

use std::time::Duration;

use anyhow::Result;
use serde::Deserialize;

use crate::{Layers, parse};

#[derive(Clone, Deserialize)]
pub struct Limits {
    #[serde(rename = "request_timeout_s", deserialize_with = "parse::seconds::<_, 1>")]
    pub request_timeout: Duration,
    #[serde(rename = "max_audio_seconds", deserialize_with = "parse::seconds::<_, 1>")]
    pub max_audio: Duration,
    #[serde(deserialize_with = "parse::size")]
    pub max_object_bytes: usize,
    #[serde(skip)]
    pub ffmpeg_timeout: Duration,
}

#[derive(Deserialize)]
struct Audio {
    #[serde(deserialize_with = "parse::seconds::<_, 1>")]
    ffmpeg_timeout_s: Duration,
}

impl Limits {
    pub fn read(layers: &Layers) -> Result<Self> {
        let ffmpeg_timeout = layers.section::<Audio>("audio")?.ffmpeg_timeout_s;
        Ok(Self { ffmpeg_timeout, ..layers.section("limits")? })
    }
}
