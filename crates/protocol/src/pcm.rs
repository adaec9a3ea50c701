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
    /// What makes such samples a WAV file. Its sizes say that the samples go on to the file's end.
    pub fn wav_header(self, rate: usize, channels: usize) -> Vec<u8> {
        let tag = match self {
            Self::U8 | Self::S16Le | Self::S24Le | Self::S32Le => 1,
            Self::F32Le | Self::F64Le => 3,
            Self::ALaw => 6,
            Self::MuLaw => 7,
        };
        let frame = self.width() * channels;
        let fields = [
            (16, 4),
            (tag, 2),
            (channels, 2),
            (rate, 4),
            (rate * frame, 4),
            (frame, 2),
            (8 * self.width(), 2),
        ];
        let format =
            fields.into_iter().flat_map(|(value, bytes)| value.to_le_bytes().into_iter().take(bytes));
        [b"RIFF\xff\xff\xff\xffWAVEfmt ", &Vec::from_iter(format)[..], b"data\xff\xff\xff\xff"].concat()
    }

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
