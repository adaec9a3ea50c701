//! A request, as every front end gives it to the pipeline.

use std::fs::File;
use std::time::Instant;

use futures_util::future::BoxFuture;
use tokio::sync::mpsc;
use whisperq_audio::{Sound, Source};
use whisperq_core::schedule::Class;
use whisperq_protocol::request::Audio;
use whisperq_protocol::{Error, Options, Priority, Progress};

pub struct Call<'a> {
    pub id: String,
    /// One recording, unless `is_list`. An item that could not be read fails alone.
    pub inputs: Vec<Result<Input<'a>, Error>>,
    pub is_list: bool,
    /// For known speakers whose audio is an object.
    pub store: Option<&'a dyn ObjectStore>,
    /// Checked, and with the defaults filled in.
    pub options: Options,
    /// What the front end has to tell the caller.
    pub warnings: Vec<String>,
    pub arrived: Instant,
    pub class: Class,
    pub priority: Priority,
    /// The caller waits however slow the worker is, so `limits.request_timeout_s` bounds only the time until the work begins.
    pub keep_alive: bool,
    pub progress: Option<mpsc::UnboundedSender<Progress>>,
}

pub enum Input<'a> {
    Sound(Sound),
    /// Audio that must be fetched first. A request fetches each name once.
    Object {
        name: String,
        store: &'a dyn ObjectStore,
    },
}

impl<'a> Input<'a> {
    pub fn new(audio: Audio, store: Option<&'a dyn ObjectStore>) -> Result<Self, Error> {
        let no_store = || Error::bad_request("only a pool's workers can read an `object`");
        Ok(match audio {
            Audio::File(bytes) => Self::Sound(Sound::File(Source::Bytes(bytes))),
            Audio::Pcm(pcm) => Self::Sound(Sound::Raw(pcm)),
            Audio::Object(object) => Self::Object { name: object.name, store: store.ok_or_else(no_store)? },
        })
    }
}

pub trait ObjectStore: Sync {
    /// A private copy of the object.
    fn fetch<'a>(&'a self, name: &'a str, reserve: Reserve<'a>) -> BoxFuture<'a, Result<File, Error>>;
}

/// Is given an object's size before any of it is written, and may refuse it.
pub type Reserve<'a> = &'a (dyn Fn(u64) -> Result<(), Error> + Sync);
