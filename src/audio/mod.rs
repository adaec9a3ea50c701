//! From a caller's audio to windows of mono samples at 16 kHz, as a stream.
//!
//! `container` or `pcm` decodes, `mix` and `resample` normalise, and `cut` chooses the windows.
//! All of it blocks.

mod container;
mod cut;
mod mix;
mod pcm;
mod resample;
mod source;

use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::protocol::request::Pcm;
use crate::protocol::{Error, ErrorCode, SAMPLE_RATE, seconds};
use crate::settings::Limits;
use cut::Cutter;
pub use cut::Piece;
use resample::Resampler;
pub use source::Source;

const RATES: std::ops::RangeInclusive<usize> = 1000..=384_000;
const MAX_CHANNELS: usize = 32;

/// A moment of decoded audio.
struct Block {
    rate: usize,
    channels: Vec<Vec<f32>>,
}

trait Decoder: Send {
    /// In seconds, as well as it can be known without decoding.
    fn duration(&self) -> f64;

    fn next(&mut self) -> Result<Option<Block>, Error>;

    /// What was wrong with the input, once all of it has been read.
    fn warnings(&self) -> Vec<String>;
}

pub enum Sound {
    File(Source),
    Raw(Pcm),
}

pub struct Recording {
    decoder: Box<dyn Decoder>,
    resampler: Option<Resampler>,
    cutter: Cutter,
    limits: Limits,
    /// Decoded so far, at 16 kHz.
    samples: usize,
    ended: bool,
}

impl Recording {
    pub fn open(sound: Sound, window_s: f64, limits: &Limits) -> Result<Self, Error> {
        let decoder: Box<dyn Decoder> = guarded(|| match sound {
            Sound::Raw(pcm) => Ok(Box::new(pcm::Raw::new(pcm)?) as Box<dyn Decoder>),
            Sound::File(source) => Ok(Box::new(container::Container::open(source, limits.max_audio)?)),
        })?;
        check_length(decoder.duration(), limits)?;
        let cutter = Cutter::new((window_s * SAMPLE_RATE as f64) as usize);
        Ok(Self { decoder, resampler: None, cutter, limits: limits.clone(), samples: 0, ended: false })
    }

    /// In seconds: an estimate at first, and exact once `next` has returned `None`.
    pub fn duration(&self) -> f64 {
        if self.ended { seconds(self.samples) } else { self.decoder.duration().max(seconds(self.samples)) }
    }

    pub fn warnings(&self) -> Vec<String> {
        self.decoder.warnings()
    }

    /// Decodes no more than the next window, so that hours of silence cannot hold a thread.
    pub fn next(&mut self) -> Result<Option<Piece>, Error> {
        loop {
            match self.cutter.next(self.ended) {
                None if !self.ended => self.decode()?,
                piece => return Ok(piece),
            }
        }
    }

    fn decode(&mut self) -> Result<(), Error> {
        let block = guarded(|| self.decoder.next())?;
        let mut samples = Vec::new();
        // The decoder's rate is trusted over any header's, and may change part-way.
        if let Some(old) =
            self.resampler.take_if(|old| block.as_ref().is_none_or(|block| block.rate != old.rate()))
        {
            old.finish(&mut samples);
        }
        self.ended = block.is_none();
        if let Some(block) = block {
            check_format(block.rate, block.channels.len())?;
            // Beyond this, squares of samples would overflow.
            if !block.channels.iter().flatten().fold(true, |sound, sample| sound & (sample.abs() < 1e10)) {
                return Err(bad_audio(
                    "the audio has samples that are NaN, infinite or absurdly large; samples lie in -1..1",
                ));
            }
            let resampler = self.resampler.get_or_insert_with(|| Resampler::new(block.rate));
            resampler.push(&mix::to_mono(block.channels), &mut samples);
        }
        self.samples += samples.len();
        self.cutter.push(&samples);
        let duration = seconds(self.samples);
        check_length(duration, &self.limits)?;
        if self.ended && self.samples == 0 {
            return Err(bad_audio("the audio holds no samples that can be decoded"));
        }
        let least = self.limits.min_audio.as_secs_f64();
        if self.ended && duration < least {
            return Err(bad_audio(format!(
                "the audio is {duration:.2} s long, and limits.min_audio_seconds is {least}"
            )));
        }
        Ok(())
    }
}

fn bad_audio(message: impl Into<String>) -> Error {
    Error::new(ErrorCode::BadAudio, message)
}

/// Decoders are other people's parsers, and a hostile file may find a panic in one.
fn guarded<T>(decode: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
    catch_unwind(AssertUnwindSafe(decode))
        .unwrap_or_else(|_| Err(bad_audio("the audio is too damaged to decode")))
}

fn check_length(duration: f64, limits: &Limits) -> Result<(), Error> {
    match limits.max_audio.as_secs_f64() {
        most if duration > most => Err(Error::too_large(format!(
            "the audio is longer than limits.max_audio_seconds, {most} s; send it in parts"
        ))),
        _ => Ok(()),
    }
}

fn check_format(rate: usize, channels: usize) -> Result<(), Error> {
    if rate > *RATES.end() {
        Err(Error::too_large(format!("the sample rate is {rate} Hz and the limit is {}", RATES.end())))
    } else if channels > MAX_CHANNELS {
        Err(Error::too_large(format!("the audio has {channels} channels and the limit is {MAX_CHANNELS}")))
    } else if rate < *RATES.start() {
        Err(bad_audio(format!(
            "the sample rate is {rate} Hz, too low for speech; it is given in hertz, such as 16000"
        )))
    } else {
        Ok(())
    }
}
