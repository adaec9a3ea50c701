//! Walks MP3 and ADTS streams. They have no header to promise a length, and their decoders pass over
//! damage without a word.

use super::source::{View, big_endian};

/// Fewer stray bytes than this are padding.
const STRAY: u64 = 64;
/// The walk gives up after this many in a row.
const MOST_STRAY: u64 = 4 << 20;

const MAX_HOLES: usize = 4096;

/// Frames that damage has destroyed.
#[derive(Clone, Copy)]
pub struct Hole {
    pub frames_before: u64,
    /// Reckoned from its bytes.
    pub frames: f64,
}

#[derive(Default)]
pub struct Frames {
    pub holes: Vec<Hole>,
    /// Where ADTS frames begin to have another rate or other channels.
    pub changes: Vec<u64>,
    pub damaged: bool,
    /// Enough of the file is frames for them not to be chance.
    pub real: bool,
}

pub fn walk(view: &mut View) -> Frames {
    let mut found = Frames::default();
    let (mut at, mut stray, mut framed, mut tagged, mut last) = (0, 0, 0, 0, None);
    let mut count = 0;
    while at < view.len() && stray < MOST_STRAY {
        if let Some(length) = tag(view, at) {
            (at, tagged, stray) = (at + length, tagged + length, 0);
            continue;
        }
        // Out of step, a header counts only if another follows it.
        let in_step = stray == 0 && last.is_some();
        let next = frame(view, at).filter(|(length, setup)| {
            in_step || frame(view, at + length).is_some_and(|next| next.1 == *setup)
        });
        let Some((length, setup)) = next else {
            (at, stray) = (at + 1, stray + 1);
            continue;
        };
        found.damaged |= (stray >= STRAY && last.is_some()) || at + length > view.len();
        if stray >= STRAY
            && count > 0
            && found.holes.len() < MAX_HOLES
            && view.at(at - stray, 8) != b"APETAGEX"
        {
            found.holes.push(Hole { frames_before: count, frames: (stray * count) as f64 / framed as f64 });
        }
        count += 1;
        if last.replace(setup).is_some_and(|last| last != setup) {
            found.changes.push(at);
        }
        (at, framed, stray) = (at + length, framed + length, 0);
    }
    found.damaged |= stray > framed / 20 + 4096;
    found.real = framed > 0 && framed >= view.len().saturating_sub(tagged) / 8;
    found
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

/// A frame's length and, for ADTS, its rate and channels.
fn frame(view: &mut View, at: u64) -> Option<(u64, Option<u64>)> {
    let header = big_endian(view.at(at, 6).first_chunk::<6>()?);
    let bits = |from: u64, count: u64| header >> (48 - from - count) & ((1 << count) - 1);
    if bits(0, 12) == 0xfff && bits(13, 2) == 0 {
        return Some((bits(30, 13), Some(bits(18, 4) << 3 | bits(23, 3)))).filter(|frame| frame.0 > 7);
    }
    let (version, layer) = (bits(11, 2), 4 - bits(13, 2));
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
    Some((samples * kilobits * 125 / rate + bits(22, 1), None))
}
