//! From a request's `known_speakers` to their voices.

use std::ops::RangeInclusive;
use std::sync::Arc;

use tokio::sync::mpsc;
use whisperq_audio::Recording;
use whisperq_audio::level::{amplitude, normalise};
use whisperq_core::speakers::{Reference, Settings};
use whisperq_protocol::{Error, ErrorCode, KnownSpeaker, Options, Priority, seconds};

use super::call::{Input, ObjectStore};
use super::open::Opener;
use crate::pipeline::{Permits, Pipeline};
use crate::runner::Admission;

/// A codec may make a clip of 2 or 30 s a little shorter or longer.
const SECONDS: RangeInclusive<f64> = 1.9..=30.2;

impl Pipeline {
    /// `None` without speakers. Otherwise the speaker models are loaded, and have made the references' prints.
    pub(crate) async fn speaker_settings(
        &self,
        options: &Options,
        split: bool,
        priority: Priority,
        admission: &Admission,
        store: Option<&dyn ObjectStore>,
    ) -> Result<Option<Settings>, Error> {
        let Some(mut settings) = Settings::new(options, split) else { return Ok(None) };
        self.load_speakers().await?;
        let permits = &self.decode_permits.for_request(priority);
        let opener = Opener::new(self, &Options::default(), priority, false, permits);
        // One at a time, so that they take the memory of one.
        for (index, KnownSpeaker { name, audio }) in options.known_speakers.iter().flatten().enumerate() {
            let reference = async {
                let samples = read(opener.open(Input::new(audio.clone(), store)).await?, permits).await?;
                let (sender, mut results) = mpsc::unbounded_channel();
                admission.find_voices(0, samples, 0.0, sender);
                let outcome =
                    results.recv().await.ok_or_else(|| Error::internal("the engine has stopped"))?;
                Reference::new(name, outcome.into_result()?)
                    .ok_or_else(|| wrong("it is silent, or has under a second of one voice"))
            };
            settings.references.push(reference.await.map_err(|mut error| {
                error.message = format!("`known_speakers[{index}]`: {}", error.message);
                error
            })?);
        }
        Ok(Some(settings))
    }
}

fn wrong(cause: &str) -> Error {
    Error::new(ErrorCode::BadAudio, format!("{cause}; give 2 to 30 s of that person speaking alone"))
}

async fn read(recording: Recording, permits: &Permits) -> Result<Arc<[f32]>, Error> {
    let estimate = recording.duration();
    permits
        .run(move || {
            let mut samples = recording.samples_up_to(*SECONDS.end())?;
            let length = seconds(samples.len());
            if !SECONDS.contains(&length) {
                let length = if length > *SECONDS.end() { length.max(estimate) } else { length };
                return Err(wrong(&format!("it is {length:.1} s long")));
            }
            let peak = amplitude(&samples);
            normalise(&mut samples, peak / 2.0);
            Ok(samples.into())
        })
        .await
}
