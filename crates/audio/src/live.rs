//! Raw samples that arrive in pieces.

use whisperq_protocol::Error;
use whisperq_protocol::live::Format;

use crate::decode::raw_block;
use crate::resample::Channels;

pub struct Decoder {
    format: Format,
    resampled: Channels,
}

impl Decoder {
    pub fn new(format: Format) -> Self {
        Self { format, resampled: Channels::default() }
    }

    /// Takes whole frames, and gives each channel's samples at 16 kHz. The last few come later.
    pub fn push(&mut self, bytes: &[u8]) -> Result<Vec<Vec<f32>>, Error> {
        let Format { encoding, rate, channels } = self.format;
        Ok(self.resampled.push(Some(raw_block(bytes, encoding.into(), rate, channels).checked()?)))
    }

    /// Returns the samples that the resampler still holds.
    pub fn flush(&mut self) -> Vec<Vec<f32>> {
        self.resampled.push(None)
    }
}
