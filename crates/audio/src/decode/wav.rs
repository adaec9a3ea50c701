//! WAV and RF64. Recorders write the sizes last, so any that stopped early or wrote to a pipe left
//! false ones: a size is believed only if what follows it is not more audio.

use whisperq_protocol::Error;
use whisperq_protocol::request::PcmEncoding;

use super::limits::{NO_AUDIO, Unopened, bad_audio, check_format};
use super::pcm::Raw;
use super::source::{Source, View, little_endian};

const G722: u64 = 0x28f;
const EXTENSIBLE: u64 = 0xfffe;

pub struct Wav {
    format: Format,
    samples: Source,
    /// The file with its true size, under a tag that ffmpeg knows.
    pub repaired: Source,
    pub cut_off: bool,
}

struct Format {
    tag: u64,
    channels: usize,
    rate: usize,
    width: u64,
    byte_rate: u64,
}

impl Wav {
    pub fn read(source: &Source) -> Result<Self, Error> {
        let view = &mut source.view();
        let mut at = 12;
        let mut format = None;
        let mut format_at = 0;
        let mut long_size = None;
        while let Some((name, size)) = chunk(view, at) {
            let body = view.at(at + 8, size.min(40) as usize);
            match &name {
                b"fmt " => (format, format_at) = (Format::read(body), at + 8),
                b"ds64" => long_size = body.get(8..16).map(little_endian),
                b"data" => break,
                _ => {}
            }
            at = after(view, at + 8, size);
        }
        let mut format = format.ok_or_else(|| bad_audio("the WAV file's header is cut off or damaged"))?;
        check_format(format.rate, format.channels)?;
        // A false size in an earlier chunk leads past the samples.
        let at = if view.at(at, 4) == b"data" { Some(at) } else { view.find(b"data", 12) };
        let (start, size) =
            at.and_then(|at| Some((at + 8, chunk(view, at)?.1))).ok_or_else(|| bad_audio(NO_AUDIO))?;
        let size = long_size.filter(|_| size == u64::from(u32::MAX)).unwrap_or(size);
        let there = view.len() - start;
        let is_placeholder = matches!(size, 0x7ff0_0000..=0x8000_0100 | 0xfff0_0000..=0xffff_ffff | u64::MAX);
        let length = if size <= there && is_trailer(after(view, start, size), view) { size } else { there };
        let mut repaired = source
            .part(0..start + length)
            .patched(start - 4, u32::try_from(length).unwrap_or(u32::MAX).to_le_bytes());
        // ffmpeg knows G.722 by one tag only. G.726 shares another, but has at most 40 kbit/s.
        if format.tag == 0x65 || (format.tag == 0x64 && format.byte_rate > 5000 * format.channels as u64) {
            format.tag = G722;
            repaired =
                repaired.patched(format_at, (G722 as u32 | (format.channels as u32) << 16).to_le_bytes());
            repaired = repaired.patched(format_at + 4, 16_000u32.to_le_bytes());
        }
        let samples = source.part(start..start + length);
        Ok(Self { format, samples, repaired, cut_off: size > there && !is_placeholder })
    }

    pub fn decoder(&self) -> Result<Raw, Unopened> {
        let Format { tag, channels, rate, width, .. } = self.format;
        let encoding = match (tag, width) {
            (1, 1) => PcmEncoding::U8,
            (1, 2) => PcmEncoding::S16Le,
            (1, 3) => PcmEncoding::S24Le,
            (1, 4) => PcmEncoding::S32Le,
            (3, 4) => PcmEncoding::F32Le,
            (3, 8) => PcmEncoding::F64Le,
            (6, _) => PcmEncoding::ALaw,
            (7, _) => PcmEncoding::MuLaw,
            _ => return Err(Unopened::foreign(&codec_name(tag))),
        };
        Ok(Raw::new(&self.samples, encoding, rate, channels)?)
    }
}

impl Format {
    /// The byte rate and the block size repeat the other fields and are often wrong, so they only
    /// stand in for fields that are zero.
    fn read(body: &[u8]) -> Option<Self> {
        let field = |at: usize, width: usize| body.get(at..at + width).map(little_endian);
        let given = |at: usize, width: usize| field(at, width).filter(|number| *number > 0);
        let tag = field(0, 2).filter(|tag| *tag != EXTENSIBLE).or(field(24, 2))?;
        let channels = given(2, 2)?;
        let width = given(14, 2).map_or(field(12, 2)? / channels, |bits| bits.div_ceil(8));
        let rate = given(4, 4).or(field(8, 4)?.checked_div(width * channels))?;
        Some(Self { tag, channels: channels as usize, rate: rate as usize, width, byte_rate: field(8, 4)? })
    }
}

fn chunk(view: &mut View, at: u64) -> Option<([u8; 4], u64)> {
    let (name, size) = view.at(at, 8).split_first_chunk::<4>()?;
    let is_name = name.iter().all(|byte| byte.is_ascii_alphanumeric() || b" _".contains(byte));
    (is_name && size.len() == 4).then(|| (*name, little_endian(size)))
}

/// A chunk of odd size should be padded, and not every writer does it.
fn after(view: &mut View, body: u64, size: u64) -> u64 {
    body + size + u64::from(size % 2 == 1 && view.at(body + size, 1) == [0])
}

/// Whether the file has only metadata from here on.
fn is_trailer(at: u64, view: &mut View) -> bool {
    let left = view.len().saturating_sub(at);
    left < 8
        || matches!(view.at(at, 4), b"LIST" | [b'I', b'D', b'3', 2..=4])
        || (left == 128 && view.at(at, 3) == b"TAG")
        || chunk(view, at).is_some_and(|(_, size)| {
            let next = after(view, at + 8, size);
            size <= left - 8 && size < 1 << 24 && (next + 8 > view.len() || chunk(view, next).is_some())
        })
}

fn codec_name(tag: u64) -> String {
    let name = match tag {
        0x02 | 0x10 | 0x11 | 0x17 => "ADPCM",
        0x22 => "TrueSpeech",
        0x31 | 0x32 => "GSM",
        0x14 | 0x40 | 0x45 | 0x64 => "G.726",
        0x42 => "G.723.1",
        0x50 | 0x55 => "MPEG in WAV",
        0x57 | 0x58 => "AMR",
        G722 => "G.722",
        0x83 | 0x133 => "G.729",
        0x160..=0x163 => "WMA",
        _ => return format!("WAV codec {tag:#06x}"),
    };
    name.to_owned()
}
