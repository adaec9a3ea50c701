//! What symphonia does not tell of an MP4 file's tracks: their tags, edit lists and fragments' times.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;

use whisperq_protocol::language::Language;

use super::source::{View, big_endian};
use super::tracks::Tags;

const MAX_TRACKS: usize = 256;
/// A longer edit list is ignored.
const MAX_EDITS: u64 = 1024;
/// Encoders put less than this many seconds before the audio.
const MAX_PRIMING_S: f64 = 0.15;
/// Names the box in which Smooth Streaming gives a fragment's time.
const TFXD: &[u8] = b"\x6d\x1d\x9b\x05\x42\xd5\x44\xe6\x80\xe2\x14\x1d\xaf\xf7\x57\xb2";

pub struct Track {
    pub tags: Tags,
    pub timeline: Timeline,
    /// Ticks in a second.
    rate: f64,
    packets: u64,
}

/// From the times that symphonia gives a track's packets, which are sums of their lengths, to a player's.
/// The default changes nothing.
#[derive(Default)]
pub struct Timeline {
    edits: Vec<Edit>,
    /// The fragments still to come.
    fragments: VecDeque<Fragment>,
    /// From symphonia's times to the track's, in the current fragment.
    shift: f64,
    /// Where the first of all tracks begins, if the file is from the middle of a stream.
    origin: f64,
}

/// A stretch of a track that is played, in seconds.
struct Edit {
    media: Range<f64>,
    /// On the movie's clock.
    start: f64,
}

struct Fragment {
    packets_before: u64,
    /// In seconds, on the track's clock.
    time: f64,
}

impl Timeline {
    /// When the packet with this index is played. `None` if an edit list hides it. Packets come in order.
    pub fn place(&mut self, index: u64, time: f64, length: f64) -> Option<f64> {
        if let Some(fragment) = self.fragments.front().filter(|fragment| fragment.packets_before <= index) {
            self.shift = fragment.time - time;
            self.fragments.pop_front();
        }
        let time = time + self.shift;
        let edit = self.edits.iter().find(|edit| edit.media.contains(&(time + length / 2.0)));
        let edited = edit.map(|edit| edit.start + time - edit.media.start);
        Some(edited.or(self.edits.is_empty().then_some(time))? - self.origin)
    }

    /// The time of the track's first packet, if the file has a time for it.
    fn first_time(&self) -> Option<f64> {
        self.fragments.front().filter(|first| first.packets_before == 0).map(|first| first.time)
    }

    /// Where the track starts on the movie's clock if its beginning is missing, and otherwise 0.
    fn joined_at(&self) -> f64 {
        let (from, start) = self.edits.first().map_or((0.0, 0.0), |edit| (edit.media.start, edit.start));
        self.first_time().filter(|first| *first > from).map_or(0.0, |first| start + first - from)
    }

    /// A fragmented file's edit list was written before the fragments, so only its start is believed.
    fn open_edits(&mut self) {
        // Fragments without times count from 0, wherever in a stream they lay.
        let most = if self.fragments.is_empty() { MAX_PRIMING_S } else { f64::MAX };
        self.edits.truncate(1);
        self.edits.iter_mut().for_each(|edit| edit.media = edit.media.start.min(most)..f64::MAX);
    }
}

/// The file's tracks, by ID.
pub fn tracks(view: &mut View) -> HashMap<u32, Track> {
    let Some(movie) = find(view, 0..view.len(), &[b"moov"]) else { return HashMap::new() };
    let movie_rate = find(view, movie.clone(), &[b"mvhd"]).map_or(0, |header| field(view, &header, 0, 4));
    let bodies: Vec<_> = children(view, movie.clone(), b"trak").take(MAX_TRACKS).collect();
    let mut tracks = bodies.into_iter().filter_map(|body| track(view, body, movie_rate as f64)).collect();
    if find(view, movie, &[b"mvex"]).is_some() {
        read_fragments(view, &mut tracks);
        tracks.values_mut().for_each(|track| track.timeline.open_edits());
        let played = tracks.values().filter(|track| track.packets > 0);
        let origin = played.map(|track| track.timeline.joined_at()).reduce(f64::min).unwrap_or(0.0);
        tracks.values_mut().for_each(|track| track.timeline.origin = origin);
    }
    tracks
}

fn track(view: &mut View, body: Range<u64>, movie_rate: f64) -> Option<(u32, Track)> {
    let header = find(view, body.clone(), &[b"tkhd"])?;
    let media = find(view, body.clone(), &[b"mdia", b"mdhd"])?;
    let offset = if is_long(view, media.start) { 12 } else { 8 };
    let code = field(view, &media, offset, 2);
    let code: String = [10, 5, 0].map(|shift| char::from(0x60 + (code >> shift & 31) as u8)).iter().collect();
    let tags =
        Tags { language: Language::parse(&code), is_default: big_endian(view.at(header.start, 4)) & 1 == 1 };
    let rate = field(view, &media, 0, 4) as f64;
    let list = find(view, body.clone(), &[b"edts", b"elst"]).filter(|_| movie_rate > 0.0 && rate > 0.0);
    let edits = list.map_or_else(Vec::new, |list| edits(view, list, [movie_rate, rate]));
    let sizes = find(view, body, &[b"mdia", b"minf", b"stbl", b"stsz"]);
    let packets = sizes.map_or(0, |sizes| big_endian(view.at(sizes.start + 8, 4)));
    let timeline = Timeline { edits, ..Timeline::default() };
    Some((field(view, &header, 0, 4) as u32, Track { tags, timeline, rate, packets }))
}

fn read_fragments(view: &mut View, tracks: &mut HashMap<u32, Track>) {
    let mut rest = 0..view.len();
    while let Some(fragment) = find(view, rest.clone(), &[b"moof"]) {
        rest.start = fragment.end;
        // Of a track's several parts in one fragment, symphonia reads only the last.
        let parts: Vec<_> = children(view, fragment, b"traf").take(MAX_TRACKS).collect();
        let parts: HashMap<_, _> = parts.into_iter().filter_map(|part| track_fragment(view, part)).collect();
        for (id, (packets, ticks)) in parts {
            let Some(track) = tracks.get_mut(&id).filter(|track| packets > 0 && track.rate > 0.0) else {
                continue;
            };
            let timed = |ticks| Fragment { packets_before: track.packets, time: ticks as f64 / track.rate };
            track.timeline.fragments.extend(ticks.map(timed));
            track.packets = track.packets.saturating_add(packets);
        }
    }
}

/// A `traf` box's track ID, its number of packets and the time of the first, in ticks.
fn track_fragment(view: &mut View, mut rest: Range<u64>) -> Option<(u32, (u64, Option<i64>))> {
    // Writers give a start before 0 in two's complement.
    let time = |view: &mut View, at: u64| {
        let width = if is_long(view, at) { 8 } else { 4 };
        big_endian(view.at(at + 4, width)) as i64
    };
    let mut id = None;
    let mut packets = 0u64;
    let mut ticks = None;
    while let Some(Atom { name, body, .. }) = next_box(view, &mut rest) {
        match &name {
            b"tfhd" => id = Some(big_endian(view.at(body.start + 4, 4)) as u32),
            b"trun" => packets = packets.saturating_add(big_endian(view.at(body.start + 4, 4))),
            b"tfdt" => ticks = Some(time(view, body.start)),
            b"uuid" if ticks.is_none() && view.at(body.start, TFXD.len()) == TFXD => {
                ticks = Some(time(view, body.start + TFXD.len() as u64));
            }
            _ => {}
        }
    }
    Some((id?, (packets, ticks)))
}

fn edits(view: &mut View, list: Range<u64>, [movie_rate, media_rate]: [f64; 2]) -> Vec<Edit> {
    let width = if is_long(view, list.start) { 8 } else { 4 };
    let mut edits = Vec::new();
    let mut start = 0.0;
    let size = 2 * width + 4;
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
fn is_long(view: &mut View, body_start: u64) -> bool {
    view.at(body_start, 1) == [1]
}

/// A field of a header box. `offset` counts from the end of its two dates.
fn field(view: &mut View, body: &Range<u64>, offset: u64, width: usize) -> u64 {
    let dates = if is_long(view, body.start) { 20 } else { 12 };
    big_endian(view.at(body.start + dates + offset, width))
}

/// Whether the file has its `moov` box.
pub fn has_index(view: &mut View) -> bool {
    outer_boxes(view).any(|atom| &atom.name == b"moov")
}

pub fn is_whole(view: &mut View) -> bool {
    outer_boxes(view).all(|atom| atom.is_whole)
}

/// A box, by its older name.
struct Atom {
    name: [u8; 4],
    /// As much of the body as the file has.
    body: Range<u64>,
    is_whole: bool,
}

/// Takes the first box out of `rest`.
fn next_box(view: &mut View, rest: &mut Range<u64>) -> Option<Atom> {
    let start = rest.start;
    let left = rest.end.checked_sub(rest.start)?;
    let (size, head) = view.at(start, left.min(16) as usize).split_first_chunk::<4>()?;
    let (name, long_size) = head.split_first_chunk()?;
    let (header, size) = match big_endian(size) {
        0 => (8, left),
        1 => (16, big_endian(long_size)),
        size => (8, size),
    };
    rest.start += size.min(left).max(header);
    Some(Atom { name: *name, body: start + header..rest.start, is_whole: size <= left })
}

/// The top-level boxes, up to any bytes that cannot be a box's name.
fn outer_boxes(view: &mut View) -> impl Iterator<Item = Atom> {
    let mut rest = 0..view.len();
    std::iter::from_fn(move || next_box(view, &mut rest)).take_while(|atom| atom.name.is_ascii())
}

/// The bodies of the boxes with this name.
fn children(view: &mut View, mut within: Range<u64>, name: &[u8; 4]) -> impl Iterator<Item = Range<u64>> {
    let all = std::iter::from_fn(move || next_box(view, &mut within));
    all.filter(move |atom| atom.name == *name).map(|atom| atom.body)
}

fn find(view: &mut View, within: Range<u64>, path: &[&[u8; 4]]) -> Option<Range<u64>> {
    path.iter().try_fold(within, |within, name| children(view, within, name).next())
}
