//! From a request's audio values to recordings: fetching, measuring and, where it is needed, converting.

use std::collections::HashMap;
use std::fs::File;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use tracing::{Instrument, info_span};
use whisperq_audio::{Ffmpeg, Limits, Recording, Sound, Source, Track, Unopened};
use whisperq_protocol::request::Audio;
use whisperq_protocol::{Error, Options, Priority};

use super::Pipeline;
use super::turns::Share;
use crate::temporary::{self, Lease};

/// Where audio that a request only names comes from.
pub trait Objects: Sync {
    /// A private copy of the object, and which upload that is.
    fn fetch<'a>(
        &'a self,
        name: &'a str,
        reserve: Reserve<'a>,
    ) -> BoxFuture<'a, Result<(File, UsedObject), Error>>;
}

/// It is given an object's size before any of that is written, and may refuse it.
pub type Reserve<'a> = &'a (dyn Fn(u64) -> Result<(), Error> + Sync);

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct UsedObject {
    pub name: String,
    pub digest: String,
    /// It tells two uploads of the same bytes apart. Results of earlier releases lack it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub nuid: Option<String>,
    pub delete_after: bool,
}

pub type Opened = Result<(Recording, Option<UsedObject>), Error>;
type Fetched = Result<(Source, UsedObject), Error>;

/// It serves all the recordings of one request, and accounts for their temporary files until it is dropped.
pub struct Opener<'a> {
    objects: &'a dyn Objects,
    limits: &'a Limits,
    track: Track,
    split: bool,
    /// Most of its recordings will wait, and should hold nothing meanwhile.
    is_list: bool,
    decoders: &'a Share,
    surveyors: Share,
    converters: Share,
    space: Lease<'a>,
    /// By name. One is fetched at a time, and only once.
    fetched: Mutex<HashMap<String, Fetched>>,
    ffmpeg: Option<Mutex<Arc<Ffmpeg>>>,
    /// ffmpeg stops when this is dropped.
    _waiter: Arc<()>,
}

impl<'a> Opener<'a> {
    pub fn new(
        pipeline: &'a Pipeline,
        objects: &'a dyn Objects,
        options: &Options,
        priority: Priority,
        is_list: bool,
        decoders: &'a Share,
    ) -> Self {
        let (settings, waiter) = (&pipeline.settings, Arc::new(()));
        let ffmpeg = |program| Ffmpeg::new(program, settings.audio.ffmpeg_timeout, Arc::downgrade(&waiter));
        Self {
            objects,
            limits: &settings.audio_limits,
            track: Track { number: options.track, language: options.given_language() },
            split: options.splits(),
            is_list,
            decoders,
            surveyors: pipeline.surveyors.share(priority),
            converters: pipeline.converters.share(priority),
            space: pipeline.temporary.lease(priority),
            fetched: Mutex::default(),
            ffmpeg: settings.audio.ffmpeg.clone().map(|program| Mutex::new(ffmpeg(program).into())),
            _waiter: waiter,
        }
    }

    pub async fn open(&self, audio: Result<Audio, Error>) -> Opened {
        let (sound, used, turns) = match audio? {
            Audio::File(bytes) => (Sound::File(Source::Bytes(bytes)), None, self.decoders),
            Audio::Pcm(pcm) => (Sound::Raw(pcm), None, self.decoders),
            Audio::Object(object) => {
                let (source, used) = self.fetch(&object.name).await?;
                let used = UsedObject { delete_after: object.delete_after, ..used };
                (Sound::File(source), Some(used), &self.surveyors)
            }
        };
        let open = |ffmpeg: Option<Arc<Ffmpeg>>| {
            let (sound, limits, &Self { track, split, is_list, .. }) =
                (sound.clone(), self.limits.clone(), self);
            move || {
                let mut opened = Recording::open(&sound, track, split, &limits, ffmpeg.as_deref());
                opened.iter_mut().filter(|_| is_list).for_each(Recording::set_aside);
                Ok(opened)
            }
        };
        let opened = match (turns.run(open(None)).await?, &self.ffmpeg) {
            (Err(Unopened::Foreign(_)), Some(ffmpeg)) => {
                let ffmpeg = ffmpeg.lock().await;
                // What it will write is not known, so it only begins while there is room.
                self.space.add(0)?;
                let before = ffmpeg.bytes();
                let opened =
                    self.converters.run(open(Some(ffmpeg.clone()))).instrument(info_span!("ffmpeg")).await?;
                self.space.add(ffmpeg.bytes() - before)?;
                match opened {
                    Err(Unopened::Refused(error)) if super::is_busy(&error) => {
                        return Err(temporary::failed(error));
                    }
                    opened => opened,
                }
            }
            (opened, _) => opened,
        };
        Ok((opened.map_err(Unopened::into_error)?, used))
    }

    async fn fetch(&self, name: &str) -> Fetched {
        let mut fetched = self.fetched.lock().await;
        // After `busy` the whole request is refused.
        let refusal = || fetched.values().find(|other| other.as_ref().is_err_and(super::is_busy));
        if let Some(known) = fetched.get(name).or_else(refusal) {
            return known.clone();
        }
        let (held, most) = (
            fetched.values().flatten().map(|(source, _)| source.len()).sum::<u64>(),
            self.limits.max_object_bytes,
        );
        let reserve = |bytes: u64| {
            if held + bytes > most as u64 {
                return Err(Error::too_large(format!(
                    "the request's objects have {} bytes or more and limits.max_object_bytes is {most}; send fewer",
                    held + bytes
                )));
            }
            self.space.add(bytes)
        };
        let outcome = self.objects.fetch(name, &reserve).await.map(|(file, used)| (file.into(), used));
        fetched.entry(name.to_owned()).or_insert(outcome).clone()
    }
}
