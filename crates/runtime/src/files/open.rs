//! From a request's audio values to recordings: fetching, measuring and, where it is needed, converting.

use std::collections::HashMap;
use std::sync::Arc;

use tokio::sync::Mutex;
use tracing::{Instrument, info_span};
use whisperq_audio::{Ffmpeg, Limits, Recording, Sound, Source, Track, Unopened};
use whisperq_protocol::{Error, ErrorCode, Options, Priority};

use super::call::{Input, ObjectStore};
use crate::pipeline::temporary::{self, Lease};
use crate::pipeline::{Permits, Pipeline};

type Fetched = Result<Source, Error>;

/// Serves all the recordings of one request, and accounts for their temporary files until it is dropped.
pub struct Opener<'a> {
    limits: &'a Limits,
    track: Track,
    split: bool,
    /// Most of a list's recordings will wait, and should hold nothing meanwhile.
    is_list: bool,
    decode_permits: &'a Permits,
    probe_permits: Permits,
    ffmpeg_permits: Permits,
    space: Lease<'a>,
    /// Objects by name. One is fetched at a time, and only once.
    fetched: Mutex<HashMap<String, Fetched>>,
    ffmpeg: Option<Mutex<Arc<Ffmpeg>>>,
    /// ffmpeg stops when this is dropped.
    _waiter: Arc<()>,
}

impl<'a> Opener<'a> {
    pub fn new(
        pipeline: &'a Pipeline,
        options: &Options,
        priority: Priority,
        is_list: bool,
        decode_permits: &'a Permits,
    ) -> Self {
        let settings = &pipeline.settings;
        let waiter = Arc::new(());
        let ffmpeg = |program| Ffmpeg::new(program, settings.ffmpeg_timeout, Arc::downgrade(&waiter));
        Self {
            limits: &settings.audio_limits,
            track: Track { number: options.track, language: options.given_language() },
            split: options.splits(),
            is_list,
            decode_permits,
            probe_permits: pipeline.probe_permits.for_request(priority),
            ffmpeg_permits: pipeline.ffmpeg_permits.for_request(priority),
            space: pipeline.temporary.lease(priority),
            fetched: Mutex::default(),
            ffmpeg: settings.audio.ffmpeg.clone().map(|program| Mutex::new(ffmpeg(program).into())),
            _waiter: waiter,
        }
    }

    pub async fn open(&self, input: Result<Input<'_>, Error>) -> Result<Recording, Error> {
        let sound = match input? {
            Input::Sound(sound) => sound,
            Input::Object { name, store } => Sound::File(self.fetch(&name, store).await?),
        };
        let is_on_disk = matches!(sound, Sound::File(Source::File(..)));
        let permits = if is_on_disk { &self.probe_permits } else { self.decode_permits };
        let open = |ffmpeg: Option<Arc<Ffmpeg>>| {
            let Self { track, split, is_list, .. } = *self;
            let sound = sound.clone();
            let limits = self.limits.clone();
            move || {
                let mut opened = Recording::open(&sound, track, split, &limits, ffmpeg.as_deref());
                opened.iter_mut().filter(|_| is_list).for_each(Recording::set_aside);
                Ok(opened)
            }
        };
        let opened = match (permits.run(open(None)).await?, &self.ffmpeg) {
            (Err(Unopened::Foreign(_)), Some(ffmpeg)) => {
                let ffmpeg = ffmpeg.lock().await;
                // What ffmpeg will write is not known, so it only begins while there is room.
                self.space.add(0)?;
                let before = ffmpeg.bytes();
                let opened = self
                    .ffmpeg_permits
                    .run(open(Some(ffmpeg.clone())))
                    .instrument(info_span!("ffmpeg"))
                    .await?;
                self.space.add(ffmpeg.bytes() - before)?;
                match opened {
                    Err(Unopened::Refused(error)) if is_busy(&error) => {
                        return Err(temporary::failed(error));
                    }
                    opened => opened,
                }
            }
            (opened, _) => opened,
        };
        opened.map_err(Unopened::into_error)
    }

    async fn fetch(&self, name: &str, store: &dyn ObjectStore) -> Fetched {
        let mut fetched = self.fetched.lock().await;
        // After `busy` the whole request is refused.
        let refusal = || fetched.values().find(|other| other.as_ref().is_err_and(is_busy));
        if let Some(known) = fetched.get(name).or_else(refusal) {
            return known.clone();
        }
        let held: u64 = fetched.values().flatten().map(Source::len).sum();
        let limit = self.limits.max_object_bytes;
        let reserve = |bytes: u64| {
            if held + bytes > limit as u64 {
                return Err(Error::too_large(format!(
                    "the request's objects have {} bytes or more and limits.max_object_bytes is {limit}; send fewer",
                    held + bytes
                )));
            }
            self.space.add(bytes)
        };
        let outcome = store.fetch(name, &reserve).await.map(Source::from);
        fetched.entry(name.to_owned()).or_insert(outcome).clone()
    }
}

pub fn is_busy(error: &Error) -> bool {
    error.code == ErrorCode::Busy
}
