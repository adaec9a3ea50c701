//! The layout of a live stream's bytes.

use crate::pcm::{PcmEncoding, SampleEncoding};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Format {
    pub encoding: SampleEncoding,
    pub rate: usize,
    pub channels: usize,
}

impl Format {
    /// The bytes of one sample in each channel.
    pub fn frame_bytes(self) -> u64 {
        (PcmEncoding::from(self.encoding).width() * self.channels) as u64
    }

    pub fn seconds(self, bytes: u64) -> f64 {
        (bytes / self.frame_bytes()) as f64 / self.rate as f64
    }

    /// The bytes of the whole frames in `seconds`.
    pub fn bytes(self, seconds: f64) -> u64 {
        ((seconds * self.rate as f64 + 1e-4) as u64).saturating_mul(self.frame_bytes())
    }

    /// The byte that silence is made of.
    pub fn silence(self) -> u8 {
        match self.encoding {
            SampleEncoding::MuLaw => 0xff,
            SampleEncoding::ALaw => 0xd5,
            SampleEncoding::S16Le | SampleEncoding::F32Le => 0,
        }
    }
}
