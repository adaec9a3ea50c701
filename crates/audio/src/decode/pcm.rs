//! Raw samples, bare or from a WAV file.

use whisperq_protocol::Error;
use whisperq_protocol::request::PcmEncoding;

use super::block::{Block, Decoder};
use super::limits::check_format;
use super::source::{Source, View};

const FRAMES_PER_BLOCK: usize = 8192;

pub struct Raw {
    view: View,
    at: u64,
    encoding: PcmEncoding,
    rate: usize,
    channels: usize,
}

impl Raw {
    pub fn new(samples: &Source, encoding: PcmEncoding, rate: usize, channels: usize) -> Result<Self, Error> {
        check_format(rate, channels)?;
        Ok(Self { view: samples.view(), at: 0, encoding, rate, channels })
    }
}

impl Decoder for Raw {
    fn duration(&self) -> f64 {
        (self.view.len() / (self.encoding.width() * self.channels) as u64) as f64 / self.rate as f64
    }

    fn channels(&self) -> usize {
        self.channels
    }

    fn next(&mut self) -> Result<Option<Block>, Error> {
        let Self { encoding, rate, channels, .. } = *self;
        let frame = encoding.width() * channels;
        let bytes = self.view.at(self.at, FRAMES_PER_BLOCK * frame);
        self.at += bytes.len() as u64;
        Ok((bytes.len() >= frame).then(|| raw_block(bytes, encoding, rate, channels)))
    }
}

/// Decodes the whole frames in `bytes`.
pub fn raw_block(bytes: &[u8], encoding: PcmEncoding, rate: usize, channels: usize) -> Block {
    let frames = || bytes.chunks_exact(encoding.width() * channels);
    let channel =
        |index: usize| frames().map(|frame| sample(encoding, &frame[index * encoding.width()..])).collect();
    Block::new(rate, (0..channels).map(channel).collect())
}

fn sample(encoding: PcmEncoding, bytes: &[u8]) -> f32 {
    // G.711 bytes are a sign, a three-bit exponent and a four-bit mantissa, with bits inverted.
    let parts = |byte: u8| (if byte & 0x80 == 0 { 1 } else { -1 }, byte >> 4 & 7, i32::from(byte & 15));
    let wide = |word: [u8; 4]| i32::from_le_bytes(word) as f32 / 2_147_483_648.0;
    let level = match encoding {
        PcmEncoding::F32Le => return bytes.first_chunk().map_or(0.0, |word| f32::from_le_bytes(*word)),
        PcmEncoding::F64Le => {
            return bytes.first_chunk().map_or(0.0, |word| f64::from_le_bytes(*word) as f32);
        }
        PcmEncoding::S32Le => return wide([bytes[0], bytes[1], bytes[2], bytes[3]]),
        PcmEncoding::S24Le => return wide([0, bytes[0], bytes[1], bytes[2]]),
        PcmEncoding::S16Le => i16::from_le_bytes([bytes[0], bytes[1]]).into(),
        PcmEncoding::U8 => (i32::from(bytes[0]) - 128) << 8,
        PcmEncoding::MuLaw => {
            let (sign, exponent, mantissa) = parts(!bytes[0]);
            sign * (((mantissa * 8 + 132) << exponent) - 132)
        }
        PcmEncoding::ALaw => match parts(bytes[0] ^ 0xd5) {
            (sign, 0, mantissa) => sign * (mantissa * 16 + 8),
            (sign, exponent, mantissa) => sign * ((mantissa * 16 + 264) << (exponent - 1)),
        },
    };
    level as f32 / 32768.0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn g711_gives_the_levels_of_the_standard() {
        let levels =
            |encoding, bytes: [u8; 4]| bytes.map(|byte| (sample(encoding, &[byte]) * 32768.0) as i32);
        assert_eq!(levels(PcmEncoding::MuLaw, [0x00, 0x80, 0xff, 0xf0]), [-32124, 32124, 0, 120]);
        assert_eq!(levels(PcmEncoding::ALaw, [0x2a, 0xaa, 0xd5, 0x00]), [-32256, 32256, 8, -5504]);
    }
}
