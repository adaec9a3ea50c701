//! What symphonia does not tell of an MP4 file's tracks: their tags and edit lists.

use std::ops::Range;

use whisperq_protocol::language::Language;

use super::source::{View, big_endian};
use super::tracks::Tags;

const MAX_BOXES: usize = 256;
/// A longer list is ignored.
const MAX_EDITS: u64 = 1024;
/// Encoders put less than this many seconds before the audio.
const MAX_PRIMING_S: f64 = 0.15;

/// A stretch of a track that is played, in seconds.
#[derive(Clone)]
pub struct Edit {
    pub media: Range<f64>,
    /// On the player's clock.
    pub start: f64,
}

pub fn track(view: &mut View, id: u32) -> Option<(Tags, Vec<Edit>)> {
    let movie = find(view, 0..view.len(), &[b"moov"])?;
    let header = find(view, movie.clone(), &[b"mvhd"])?;
    let movie_rate = field(view, &header, 0, 4) as f64;
    let is_fragmented = find(view, movie.clone(), &[b"mvex"]).is_some();
    children(view, movie, b"trak").into_iter().find_map(|track| {
        let header = find(view, track.clone(), &[b"tkhd"])
            .filter(|header| field(view, header, 0, 4) == u64::from(id))?;
        let media = find(view, track.clone(), &[b"mdia", b"mdhd"])?;
        let offset = if is_long(view, &media) { 12 } else { 8 };
        let code = field(view, &media, offset, 2);
        let code: String =
            [10, 5, 0].map(|shift| char::from(0x60 + (code >> shift & 31) as u8)).iter().collect();
        let tags = Tags {
            language: Language::parse(&code),
            is_default: big_endian(view.at(header.start, 4)) & 1 == 1,
        };
        let rates = [movie_rate, field(view, &media, 0, 4) as f64];
        let list = find(view, track, &[b"edts", b"elst"]).filter(|_| !rates.contains(&0.0));
        let mut edits = list.map_or_else(Vec::new, |list| edits(view, list, rates));
        if is_fragmented {
            // The list was written before the fragments, whose own times symphonia does not read.
            edits.truncate(1);
            edits.iter_mut().for_each(|edit| edit.media = edit.media.start.min(MAX_PRIMING_S)..f64::MAX);
        }
        Some((tags, edits))
    })
}

fn edits(view: &mut View, list: Range<u64>, [movie_rate, media_rate]: [f64; 2]) -> Vec<Edit> {
    let width = if is_long(view, &list) { 8 } else { 4 };
    let (mut edits, mut start, size) = (Vec::new(), 0.0, 2 * width + 4);
    let count = big_endian(view.at(list.start + 4, 4)).min((list.end - list.start).saturating_sub(8) / size);
    for at in (0..if count > MAX_EDITS { 0 } else { count }).map(|index| list.start + 8 + index * size) {
        let [length, from] = [at, at + width].map(|at| big_endian(view.at(at, width as usize)));
        let length = length as f64 / movie_rate;
        // A negative time is a delay. Recorders that write as they go give the length as 0.
        if from >> (8 * width - 1) == 0 {
            let from = from as f64 / media_rate;
            edits.push(Edit { media: from..if length == 0.0 { f64::MAX } else { from + length }, start });
        }
        start += length;
    }
    edits
}

/// Whether a box has times of 64 bits.
fn is_long(view: &mut View, body: &Range<u64>) -> bool {
    view.at(body.start, 1) == [1]
}

/// From a header box, counted from the end of its two dates.
fn field(view: &mut View, body: &Range<u64>, offset: u64, width: usize) -> u64 {
    let dates = if is_long(view, body) { 20 } else { 12 };
    big_endian(view.at(body.start + dates + offset, width))
}

fn find(view: &mut View, within: Range<u64>, path: &[&[u8; 4]]) -> Option<Range<u64>> {
    path.iter().try_fold(within, |within, name| children(view, within, name).into_iter().next())
}

/// The bodies of the boxes with this name.
fn children(view: &mut View, within: Range<u64>, name: &[u8; 4]) -> Vec<Range<u64>> {
    let (mut found, mut at) = (Vec::new(), within.start);
    for _ in 0..MAX_BOXES {
        let head = view.at(at, 16);
        let Some(left) = within.end.checked_sub(at + 8).filter(|_| head.len() >= 8) else { break };
        let (header, size) = match big_endian(&head[..4]) {
            0 => (8, u64::MAX),
            1 => (16, big_endian(&head[8..])),
            size => (8, size),
        };
        let end = at + size.min(left + 8).max(header);
        found.extend((head[4..8] == *name).then_some(at + header..end));
        at = end;
    }
    found
}
