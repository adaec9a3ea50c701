//! From a caller's bytes to samples at 16 kHz, as a stream, and where in them there may be a voice.
//!
//! `decode` gives blocks, `resample` brings them to one rate, and `mix` makes them mono. All calls block.

#![doc(hidden)]

mod decode;
pub mod echo;
pub mod level;
pub mod live;
mod mix;
mod resample;
pub mod silero;
pub mod turns;
pub mod vad;

use whisperq_protocol::{Error, seconds};

use decode::Blocks;
pub use decode::limits::{Limits, Unopened};
use decode::limits::{NO_AUDIO, bad_audio, check_length};
pub use decode::{Ffmpeg, Sound, Source, Track, begins_format, is_media};
use mix::Mixer;
use resample::Channels;

pub struct Recording {
    blocks: Blocks,
    resampled: Channels,
    /// `None` if the channels stay apart.
    mixer: Option<Mixer>,
    /// Samples decoded so far.
    samples: usize,
    ended: bool,
}

impl Recording {
    pub fn open(
        sound: &Sound,
        track: Track,
        split: bool,
        limits: &Limits,
        ffmpeg: Option<&Ffmpeg>,
    ) -> Result<Self, Unopened> {
        let blocks = Blocks::open(sound, track, limits, ffmpeg)?;
        let mixer = (!split).then(Mixer::default);
        Ok(Self { blocks, resampled: Channels::default(), mixer, samples: 0, ended: false })
    }

    /// In seconds: an estimate at first, and exact once all has been read.
    pub fn duration(&self) -> f64 {
        if self.ended { seconds(self.samples) } else { self.blocks.duration.max(seconds(self.samples)) }
    }

    /// How many channels `read` gives at first.
    pub fn channels(&self) -> usize {
        if self.mixer.is_none() { self.blocks.channels } else { 1 }
    }

    /// About the most memory held while reading: the resampler's filter and buffers, and the mixer's.
    pub fn working_bytes(&self) -> usize {
        const FILTER_BYTES: usize = 256 << 10;
        const BUFFERED: usize = 8 << 10;
        let is_mixed = self.mixer.is_some() && self.blocks.channels > 1;
        let mixed =
            if is_mixed { mix::MAX_HELD.min(2 * whisperq_protocol::samples(self.duration())) } else { 0 };
        FILTER_BYTES + self.blocks.channels * (mixed + BUFFERED) * size_of::<f32>()
    }

    /// Frees the decoder until the first `read`, for a recording that has to wait.
    pub fn set_aside(&mut self) {
        self.blocks.close();
    }

    pub fn warnings(&self) -> &[String] {
        &self.blocks.warnings
    }

    /// The next samples of each channel, which may be none. `None` after the last.
    pub fn read(&mut self) -> Result<Option<Vec<Vec<f32>>>, Error> {
        if self.ended {
            return Ok(None);
        }
        let block = self.blocks.next()?;
        self.ended = block.is_none();
        let mut channels = self.resampled.push(block);
        if let Some(mixer) = &mut self.mixer {
            channels = vec![mixer.push(channels, self.ended)];
        }
        self.samples += channels.first().map_or(0, Vec::len);

        let duration = seconds(self.samples);
        check_length(duration, &self.blocks.limits)?;
        if self.ended && self.samples == 0 {
            return Err(bad_audio(NO_AUDIO));
        }
        let minimum = self.blocks.limits.min_audio.as_secs_f64();
        if self.ended && duration < minimum {
            return Err(bad_audio(format!(
                "the audio is {duration:.2} s long, and limits.min_audio_seconds is {minimum}"
            )));
        }
        Ok(Some(channels))
    }
}

/// All the samples of a short file that is decoded in process, in mono.
pub fn samples(file: impl Into<bytes::Bytes>) -> Result<Vec<f32>, Error> {
    let sound = Sound::File(Source::Bytes(file.into()));
    let mut recording = Recording::open(&sound, Track::default(), false, &Limits::GENEROUS, None)
        .map_err(Unopened::into_error)?;
    let mut samples = Vec::new();
    while let Some(channels) = recording.read()? {
        samples.extend(channels.concat());
    }
    Ok(samples)
}
