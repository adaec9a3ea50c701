//! What a decoder of any format gives.

use whisperq_protocol::Error;

use super::limits::{bad_audio, check_format};

/// A short run of decoded samples.
pub struct Block {
    pub rate: usize,
    pub channels: Vec<Vec<f32>>,
    /// In seconds, on the file's own clock.
    pub time: Option<f64>,
}

impl Block {
    pub fn new(rate: usize, channels: Vec<Vec<f32>>) -> Self {
        Self { rate, channels, time: None }
    }

    pub fn frames(&self) -> usize {
        self.channels.first().map_or(0, Vec::len)
    }

    pub fn seconds(&self) -> f64 {
        self.frames() as f64 / self.rate.max(1) as f64
    }

    pub fn checked(self) -> Result<Self, Error> {
        check_format(self.rate, self.channels.len())?;
        // Beyond this, squares of samples would overflow.
        if !self.channels.iter().flatten().fold(true, |sound, sample| sound & (sample.abs() < 1e10)) {
            return Err(bad_audio(
                "the audio has samples that are NaN, infinite or absurdly large; samples lie in -1..1",
            ));
        }
        Ok(self)
    }
}

pub trait Decoder: Send {
    /// In seconds, as well as it can be known without decoding.
    fn duration(&self) -> f64;

    fn channels(&self) -> usize;

    /// The time on the file's own clock that a player shows as 0.
    fn origin(&self) -> f64 {
        0.0
    }

    fn next(&mut self) -> Result<Option<Block>, Error>;

    /// What was wrong with the input, once all of it has been read.
    fn warnings(&self) -> Vec<String> {
        Vec::new()
    }
}
