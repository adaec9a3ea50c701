//! Raw samples and their encodings.

use bytes::Bytes;
use serde::Serialize;

/// Interleaved raw samples.
#[derive(Clone, Debug, PartialEq)]
pub struct Pcm {
    pub bytes: Bytes,
    pub encoding: PcmEncoding,
    pub rate: usize,
    pub channels: usize,
}

/// Requests can name the first four; WAV files have the others too.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PcmEncoding {
    S16Le,
    F32Le,
    MuLaw,
    ALaw,
    U8,
    S24Le,
    S32Le,
    F64Le,
}

impl PcmEncoding {
    /// The bytes in one sample.
    pub fn width(self) -> usize {
        match self {
            Self::MuLaw | Self::ALaw | Self::U8 => 1,
            Self::S16Le => 2,
            Self::S24Le => 3,
            Self::F32Le | Self::S32Le => 4,
            Self::F64Le => 8,
        }
    }
}

/// How raw samples are written.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum SampleEncoding {
    /// 16-bit integers, little-endian.
    #[default]
    S16Le,
    /// 32-bit floats in -1..1, little-endian.
    F32Le,
    /// G.711 µ-law.
    MuLaw,
    /// G.711 A-law.
    ALaw,
}

impl SampleEncoding {
    #[doc(hidden)]
    pub const NAMES: [(&str, Self); 4] =
        [("s16le", Self::S16Le), ("f32le", Self::F32Le), ("mulaw", Self::MuLaw), ("alaw", Self::ALaw)];
}

impl From<SampleEncoding> for PcmEncoding {
    fn from(encoding: SampleEncoding) -> Self {
        match encoding {
            SampleEncoding::S16Le => Self::S16Le,
            SampleEncoding::F32Le => Self::F32Le,
            SampleEncoding::MuLaw => Self::MuLaw,
            SampleEncoding::ALaw => Self::ALaw,
        }
    }
}
