//! Walks MP3 and ADTS streams. They have no header to promise a length, and their decoders pass over
//! damage without a word.

use std::ops::Range;

use super::source::{Source, View, big_endian};

/// Fewer stray bytes than this are padding.
const STRAY: u64 = 64;
/// The walk gives up after this many stray bytes in a row.
const MAX_STRAY: u64 = 4 << 20;

const MAX_HOLES: usize = 4096;
/// Sample rates, by the index in a header.
const ADTS_RATES: [u64; 13] =
    [96_000, 88_200, 64_000, 48_000, 44_100, 32_000, 24_000, 22_050, 16_000, 12_000, 11_025, 8000, 7350];

/// Frames that damage has destroyed.
#[derive(Clone)]
pub struct Hole {
    bytes: Range<u64>,
    /// Frames since the latest of `Frames::changes`.
    pub frames_before: u64,
    /// Estimated from the hole's size.
    pub seconds: f64,
}

#[derive(Default)]
pub struct Frames {
    holes: Vec<Hole>,
    /// Where ADTS frames begin to have another rate or other channels. A hole at a change lies after it.
    pub changes: Vec<u64>,
    pub damaged: bool,
    /// Enough of the file is frames for them not to be chance.
    pub real: bool,
}

#[derive(Clone, Copy, PartialEq)]
struct Format {
    rate: u64,
    /// `None` for MP3, whose decoder follows a change.
    adts_channels: Option<u64>,
}

struct Frame {
    format: Format,
    bytes: u64,
    samples: u64,
}

/// Consecutive frames of one format. Their mean bit rate gives the length of the holes among them.
#[derive(Default)]
struct Run {
    bytes: u64,
    seconds: f64,
    /// Each hole's index, and how many of its bytes are taken to have had this format.
    holes: Vec<(usize, u64)>,
}

impl Run {
    fn measure_holes(self, holes: &mut [Hole]) {
        for (index, bytes) in self.holes {
            holes[index].seconds += bytes as f64 * self.seconds / self.bytes as f64;
        }
    }
}

pub fn walk(view: &mut View) -> Frames {
    let mut found = Frames::default();
    let mut run = Run::default();
    let mut last = None::<Format>;
    let mut at = 0;
    let mut stray = 0;
    let mut framed = 0;
    let mut tagged = 0;
    let mut count = 0;
    while at < view.len() && stray < MAX_STRAY {
        if let Some(length) = tag(view, at) {
            at += length;
            tagged += length;
            stray = 0;
            continue;
        }
        // Out of step or in a new format, a header counts only if another follows it.
        let next = frame(view, at).filter(|this| {
            (stray == 0 && last == Some(this.format))
                || frame(view, at + this.bytes).is_some_and(|next| next.format == this.format)
        });
        let Some(Frame { format, bytes, samples }) = next else {
            at += 1;
            stray += 1;
            continue;
        };
        let follows_damage = stray >= STRAY && last.is_some();
        found.damaged |= follows_damage || at + bytes > view.len();
        let hole = Some(found.holes.len())
            .filter(|index| follows_damage && *index < MAX_HOLES && view.at(at - stray, 8) != b"APETAGEX");
        if hole.is_some() {
            found.holes.push(Hole { bytes: at - stray..at, frames_before: count, seconds: 0.0 });
        }
        let mut unmeasured = stray;
        if let Some(last) = last.replace(format).filter(|last| *last != format) {
            // Nothing tells where in a hole the format changed, so each side gets half.
            unmeasured /= 2;
            run.holes.extend(hole.map(|index| (index, unmeasured)));
            std::mem::take(&mut run).measure_holes(&mut found.holes);
            if last.adts_channels.or(format.adts_channels).is_some() {
                found.changes.push(hole.map_or(at, |_| at - stray));
                count = 0;
                if let Some(index) = hole {
                    found.holes[index].frames_before = 0;
                }
            }
        }
        run.holes.extend(hole.map(|index| (index, unmeasured)));
        run.bytes += bytes;
        run.seconds += samples as f64 / format.rate as f64;
        at += bytes;
        framed += bytes;
        stray = 0;
        count += 1;
    }
    run.measure_holes(&mut found.holes);
    found.damaged |= stray > framed / 20 + 4096;
    found.real = framed > 0 && framed >= view.len().saturating_sub(tagged) / 8;
    found
}

impl Frames {
    /// The bytes between two changes, and the holes that are cut out of them. A decoder would find false
    /// frames in a hole, and lose the true ones that those overlap.
    pub fn part(&self, source: &Source, range: Range<u64>) -> (Source, Vec<Hole>) {
        let holes: Vec<Hole> =
            self.holes.iter().filter(|hole| range.contains(&hole.bytes.start)).cloned().collect();
        (without(source, range, &holes), holes)
    }
}

/// The range without its holes. The pieces are joined by halves, so that a read passes few joins.
fn without(source: &Source, range: Range<u64>, holes: &[Hole]) -> Source {
    let (before, rest) = holes.split_at(holes.len() / 2);
    let Some((Hole { bytes, .. }, after)) = rest.split_first() else { return source.part(range) };
    without(source, range.start..bytes.start, before).then(without(source, bytes.end..range.end, after))
}

/// The length of an ID3 tag.
pub fn tag(view: &mut View, at: u64) -> Option<u64> {
    match view.at(at, 10) {
        [b'I', b'D', b'3', 2..=4, _, flags, size @ ..] if size.len() == 4 => {
            let footer = if flags & 0x10 == 0 { 0 } else { 10 };
            Some(10 + footer + size.iter().fold(0, |size, byte| size << 7 | u64::from(byte & 0x7f)))
        }
        [b'T', b'A', b'G', ..] => Some(128),
        _ => None,
    }
}

fn frame(view: &mut View, at: u64) -> Option<Frame> {
    let header = big_endian(view.at(at, 7).first_chunk::<7>()?);
    let bits = |from: u64, count: u64| header >> (56 - from - count) & ((1 << count) - 1);
    if bits(0, 12) == 0xfff && bits(13, 2) == 0 {
        let format =
            Format { rate: *ADTS_RATES.get(bits(18, 4) as usize)?, adts_channels: Some(bits(23, 3)) };
        let frame = Frame { format, bytes: bits(30, 13), samples: 1024 * (bits(54, 2) + 1) };
        return Some(frame).filter(|frame| frame.bytes > 7);
    }
    let version = bits(11, 2);
    let layer = 4 - bits(13, 2);
    let divisor = [4, 0, 2, 1][version as usize];
    let rate = [44_100u64, 48_000, 32_000].get(bits(20, 2) as usize)?.checked_div(divisor)?;
    let kilobits: [u64; 14] = match (bits(0, 11), version == 3, layer) {
        (0x7ff, true, 2) => [32, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384],
        (0x7ff, true, 3) => [32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320],
        (0x7ff, false, 2 | 3) => [8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160],
        _ => return None,
    };
    let samples = if version != 3 && layer == 3 { 576 } else { 1152 };
    let kilobits = kilobits.get((bits(16, 4) as usize).checked_sub(1)?)?;
    let bytes = samples * kilobits * 125 / rate + bits(22, 1);
    Some(Frame { format: Format { rate, adts_channels: None }, bytes, samples })
}
