//! Raw samples.

use super::{Block, Decoder, check_format};
use crate::protocol::Error;
use crate::protocol::request::{Pcm, PcmEncoding};

const FRAMES_PER_BLOCK: usize = 8192;

pub struct Raw {
    rest: Pcm,
    duration: f64,
}

impl Raw {
    pub fn new(pcm: Pcm) -> Result<Self, Error> {
        check_format(pcm.rate, pcm.channels)?;
        let frames = pcm.bytes.len() / (pcm.encoding.width() * pcm.channels);
        Ok(Self { duration: frames as f64 / pcm.rate as f64, rest: pcm })
    }
}

impl Decoder for Raw {
    fn duration(&self) -> f64 {
        self.duration
    }

    fn next(&mut self) -> Result<Option<Block>, Error> {
        let Pcm { bytes, encoding, rate, channels } = &mut self.rest;
        let (width, frame) = (encoding.width(), encoding.width() * *channels);
        let bytes = bytes.split_to(bytes.len().min(FRAMES_PER_BLOCK * frame));
        let channel = |index: usize| {
            bytes.chunks_exact(frame).map(|frame| sample(*encoding, &frame[index * width..])).collect()
        };
        Ok((!bytes.is_empty())
            .then(|| Block { rate: *rate, channels: (0..*channels).map(channel).collect() }))
    }

    fn warnings(&self) -> Vec<String> {
        Vec::new()
    }
}

fn sample(encoding: PcmEncoding, bytes: &[u8]) -> f32 {
    // G.711 bytes are a sign, a three-bit exponent and a four-bit mantissa, with bits inverted.
    let parts = |byte: u8| (if byte & 0x80 == 0 { 1 } else { -1 }, byte >> 4 & 7, i32::from(byte & 15));
    let level = match encoding {
        PcmEncoding::F32Le => return f32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]),
        PcmEncoding::S16Le => i16::from_le_bytes([bytes[0], bytes[1]]).into(),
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
