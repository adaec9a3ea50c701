//! From a caller's audio to windows of mono samples at 16 kHz, as a stream.
//!
//! `decode` gives blocks, `resample` brings them to one rate, `mix` makes them mono, and `cut`
//! chooses the windows by what `voice` finds in them. All of it blocks.

mod cut;
mod decode;
mod mix;
mod resample;
#[cfg(test)]
mod tests;
mod voice;

use crate::protocol::{Error, seconds};
use crate::settings::Limits;
use cut::Cutter;
pub use cut::{Cutting, Piece};
use decode::{Blocks, bad_audio, check_length};
pub use decode::{Ffmpeg, Sound, Source, Unopened};
use mix::Mixer;
use resample::Tracks;

pub struct Recording {
    blocks: Blocks,
    tracks: Tracks,
    /// `None` if each channel is transcribed apart.
    mixer: Option<Mixer>,
    cutters: Vec<Cutter>,
    cutting: Cutting,
    limits: Limits,
    /// Decoded so far, at 16 kHz.
    samples: usize,
    ended: bool,
}

impl Recording {
    pub fn open(
        sound: &Sound,
        cutting: Cutting,
        limits: &Limits,
        ffmpeg: Option<&Ffmpeg>,
    ) -> Result<Self, Unopened> {
        Ok(Self {
            blocks: Blocks::open(sound, limits, ffmpeg)?,
            tracks: Tracks::default(),
            mixer: (!cutting.split).then(Mixer::default),
            cutters: vec![Cutter::new(cutting, 0, 0)],
            cutting,
            limits: limits.clone(),
            samples: 0,
            ended: false,
        })
    }

    /// In seconds: an estimate at first, and exact once it is spent.
    pub fn duration(&self) -> f64 {
        if self.ended { seconds(self.samples) } else { self.blocks.duration.max(seconds(self.samples)) }
    }

    /// How many channels are transcribed apart.
    pub fn streams(&self) -> usize {
        if self.cutting.split { self.blocks.channels } else { 1 }
    }

    pub fn warnings(&self) -> &[String] {
        &self.blocks.warnings
    }

    /// Whether the last piece has been taken.
    pub fn is_spent(&self) -> bool {
        self.ended && self.cutters.iter().all(Cutter::is_empty)
    }

    /// Pieces come in the order of their offsets, and the recording must not be spent. It decodes no
    /// more than the next window, so that hours of silence cannot hold a thread.
    pub fn next(&mut self) -> Result<Piece, Error> {
        let mut piece = loop {
            let hindmost = self.cutters.iter_mut().min_by_key(|cutter| cutter.offset());
            match hindmost.and_then(|cutter| cutter.next(self.ended)) {
                Some(piece) => break piece,
                None if self.ended => break Piece::default(),
                None => self.decode()?,
            }
        };
        piece.settled = self.cutters.iter().map(Cutter::offset).min().unwrap_or(0);
        piece.is_last = self.is_spent();
        Ok(piece)
    }

    fn decode(&mut self) -> Result<(), Error> {
        let block = self.blocks.next()?;
        self.ended = block.is_none();
        let mut channels = self.tracks.push(block);
        if let Some(mixer) = &mut self.mixer {
            channels = vec![mixer.push(channels, self.ended)];
        }
        for channel in self.cutters.len()..channels.len() {
            self.cutters.push(Cutter::new(self.cutting, channel, self.samples));
        }
        self.cutters.iter_mut().take(channels.len()).for_each(|cutter| cutter.push(&channels));
        self.samples += channels.first().map_or(0, Vec::len);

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

/// All the samples of a short file that is decoded in process.
pub fn samples(file: impl Into<bytes::Bytes>, limits: &Limits) -> Result<Vec<f32>, Error> {
    let cutting = Cutting { window_s: 30.0, split: false, detect_voice: false, overlap: false };
    let sound = Sound::File(Source::Bytes(file.into()));
    let mut recording = Recording::open(&sound, cutting, limits, None).map_err(Unopened::into_error)?;
    let mut samples = Vec::new();
    while !recording.is_spent() {
        samples.extend_from_slice(&recording.next()?.samples);
    }
    Ok(samples)
}
