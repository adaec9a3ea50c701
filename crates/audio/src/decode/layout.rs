//! What a file's outer structure tells: its kind, whether it is several files joined, and whether it
//! is whole. A decoder would stop at a join or a break as if it were the end.

use symphonia::core::checksum::Crc32;
use symphonia::core::io::Monitor;

use super::source::{Source, View, big_endian};
use super::{frames, matroska, mp4};

const EBML: &[u8] = b"\x1a\x45\xdf\xa3";
const OGG: &[u8] = b"OggS\0";

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Wav,
    /// The WAV file that ffmpeg made of one track.
    Converted,
    Mp4,
    Matroska,
    Ogg,
    Flac,
    /// MP3 or ADTS.
    Frames,
    Aiff,
    Caf,
    /// A format that needs ffmpeg, with its name.
    Foreign(&'static str),
    Text,
    Unknown,
}

pub struct Part {
    pub kind: Kind,
    pub source: Source,
    pub damaged: bool,
    /// After damage, this part continues the one before at this time on the file's own clock.
    pub resumes_at: Option<f64>,
    pub holes: Vec<frames::Hole>,
}

/// Splits a file into at least one part, and at most `limit` + 1.
pub fn parts(source: &Source, limit: usize) -> Vec<Part> {
    let mut view = source.view();
    let tagged = frames::tag(&mut view, 0).filter(|length| kind(view.at(*length, 512)) != Kind::Unknown);
    let source = &source.part(tagged.unwrap_or(0)..source.len());
    let view = &mut source.view();
    let mut kind = kind(view.at(0, 512));
    let mut walk = frames::Frames::default();
    let mut starts = match kind {
        Kind::Wav => joins(view, kind, b"WAVE", 8, limit),
        Kind::Mp4 => joins(view, kind, b"ftyp", 4, limit),
        Kind::Matroska => joins(view, kind, EBML, 0, limit),
        Kind::Flac => joins(view, kind, b"fLaC", 0, limit),
        Kind::Ogg => ogg_joins(view, limit),
        Kind::Unknown => match frames::walk(view) {
            found if found.real => {
                kind = Kind::Frames;
                walk = found;
                walk.changes.iter().copied().take(limit).collect()
            }
            _ => Vec::new(),
        },
        _ => Vec::new(),
    };
    starts.insert(0, 0);
    starts.push(source.len());
    let read = |ends: &[u64]| {
        let (source, holes) = walk.part(source, ends[0]..ends[1]);
        let view = &mut source.view();
        let (sources, whole) = match kind {
            Kind::Mp4 => (vec![source], mp4::is_whole(view)),
            Kind::Matroska => matroska::readable_runs(&source, limit),
            Kind::Ogg => (vec![source], has_whole_pages(view)),
            Kind::Aiff => (vec![repaired_aiff(&source).unwrap_or(source)], true),
            _ => (vec![source], !walk.damaged),
        };
        let part = move |(index, source): (usize, Source)| {
            let resumes_at = if index > 0 { matroska::first_time(&source) } else { None };
            Part { kind, source, damaged: !whole, resumes_at, holes: holes.clone() }
        };
        sources.into_iter().enumerate().map(part)
    };
    starts.windows(2).flat_map(read).take(limit + 1).collect()
}

/// Whether a file's content is that of an audio or video format.
pub fn is_media(source: &Source) -> bool {
    let start = frames::tag(&mut source.view(), 0).unwrap_or(0);
    let head = source.part(start..start + (64 << 10));
    match kind(head.view().at(0, 512)) {
        Kind::Text => false,
        // HEIC and AVIF pictures are boxes too.
        Kind::Mp4 => mp4::has_index(&mut source.view()),
        Kind::Unknown => frames::walk(&mut head.view()).real,
        _ => true,
    }
}

/// Whether the first few kilobytes of a stream are those of a format, and not raw samples.
pub fn begins_format(head: &[u8]) -> bool {
    let has_frames = || frames::walk(&mut Source::Bytes(head.to_vec().into()).view()).real;
    head.starts_with(b"ID3") || !matches!(kind(&head[..head.len().min(512)]), Kind::Unknown) || has_frames()
}

fn kind(head: &[u8]) -> Kind {
    let has = |at: usize, mark: &[u8]| head.get(at..).is_some_and(|rest| rest.starts_with(mark));
    let holds = |mark: &[u8]| memchr::memmem::find(&head[..head.len().min(64)], mark).is_some();
    let is_text = |byte: &u8| matches!(byte, b'\t' | b'\n' | b'\r' | 0x20..=0x7e | 0x80..=0xf4);
    let foreign = [
        (has(0, b"#!AMR"), "AMR"),
        (has(0, b"#!iLBC"), "iLBC"),
        (has(0, b"\x30\x26\xb2\x75"), "WMA"),
        (has(0, b".snd"), "Sun AU"),
        (has(0, b"NIST_1A"), "NIST SPHERE"),
        (has(0, b"riff"), "Wave64"),
        (has(0, b"RIFX"), "big-endian WAV"),
        (has(0, b"RIFF") && has(8, b"AVI "), "AVI"),
        (has(0, b"FLV\x01"), "FLV"),
        (has(0, b"wvpk"), "WavPack"),
        (has(0, b"\x0b\x77"), "AC-3"),
        (has(0, b"\0\0\x01\xba"), "MPEG program stream"),
        (
            [0, 4].iter().any(|lead| (0..3).all(|n| has(lead + n * (188 + lead), b"G"))),
            "MPEG transport stream",
        ),
        (has(0, OGG) && holds(b"Speex "), "Speex"),
    ];
    match foreign.into_iter().find(|(matches, _)| *matches) {
        Some((_, name)) => Kind::Foreign(name),
        None if [b"RIFF", b"RF64", b"BW64"].iter().any(|mark| has(0, *mark)) && has(8, b"WAVE") => Kind::Wav,
        None if has(0, b"\0") && has(4, b"ftyp") => Kind::Mp4,
        None if has(0, EBML) && (holds(b"webm") || holds(b"matroska")) => Kind::Matroska,
        None if has(0, OGG) => Kind::Ogg,
        None if has(0, b"fLaC") && has(5, b"\0\0\x22") => Kind::Flac,
        None if has(0, b"FORM") && has(8, b"AIF") => Kind::Aiff,
        None if has(0, b"caff\0") => Kind::Caf,
        None if !head.is_empty() && head.iter().all(is_text) => Kind::Text,
        None => Kind::Unknown,
    }
}

/// Where more files of this kind begin, each with `mark` at `offset`.
fn joins(view: &mut View, wanted: Kind, mark: &[u8], offset: u64, limit: usize) -> Vec<u64> {
    let mut starts = Vec::new();
    let mut from = offset + 1;
    while let Some(at) = view.find(mark, from).filter(|_| starts.len() < limit) {
        let head = view.at(at - offset, 64);
        // An MP4's mark alone is short enough to occur by chance in a large file.
        if kind(head) == wanted && (wanted != Kind::Mp4 || head.starts_with(&[0; 3])) {
            starts.push(at - offset);
        }
        from = at + 1;
    }
    starts
}

/// A link of a chain opens with one first page for each of its streams.
fn ogg_joins(view: &mut View, limit: usize) -> Vec<u64> {
    let mut starts = Vec::new();
    let mut from = 0;
    let mut opening = true;
    while let Some(at) = view.find(OGG, from).filter(|_| starts.len() < limit) {
        let first = view.at(at + 5, 1) == [2];
        starts.extend((first && !opening).then_some(at));
        from = at + 1;
        opening = first;
    }
    starts
}

/// Header pages have the position 0.
pub fn has_only_ogg_headers(source: &Source) -> bool {
    let mut view = source.view();
    let mut from = 0;
    while let Some(at) = view.find(OGG, from) {
        if view.at(at + 6, 8) != [0; 8] {
            return false;
        }
        from = at + 1;
    }
    true
}

/// A tag may follow the last page.
fn has_whole_pages(view: &mut View) -> bool {
    const HEADER: usize = 27;
    const SUM: std::ops::Range<usize> = 22..26;
    let mut at = 0;
    while view.at(at, OGG.len()) == OGG {
        let head = view.at(at, HEADER + 255);
        let Some(sizes) = head.get(HEADER - 1).and_then(|count| head[HEADER..].get(..usize::from(*count)))
        else {
            return false;
        };
        let length = HEADER + sizes.iter().map(|size| 1 + usize::from(*size)).sum::<usize>();
        let page = view.at(at, length);
        let mut sum = Crc32::new(0);
        for bytes in [&page[..SUM.start], &[0; 4], &page[SUM.end..]] {
            sum.process_buf_bytes(bytes);
        }
        if page[SUM] != sum.crc().to_le_bytes() {
            return false;
        }
        at += length as u64;
    }
    at == view.len() || frames::tag(view, at).is_some()
}

/// An AIFF file with its true sizes, if it was written to a pipe or never closed.
fn repaired_aiff(source: &Source) -> Option<Source> {
    let view = &mut source.view();
    let common = view.find(b"COMM", 12)?;
    let sound = view.find(b"SSND", 12)?;
    let mut number = |at: u64, width: usize| big_endian(view.at(at, width));
    let end = sound + 8 + number(sound + 4, 4).next_multiple_of(2);
    let frame = number(common + 8, 2) * number(common + 14, 2).div_ceil(8);
    let left = source.len().checked_sub(end + 8)?;
    let has_trailer =
        number(end + 4, 4) <= left && view.at(end, 4).iter().all(|byte| (b' '..=b'Z').contains(byte));
    let size = source.len() - sound - 8;
    let fields =
        [(4, source.len() - 8), (common + 10, size.saturating_sub(8).checked_div(frame)?), (sound + 4, size)];
    let patch = |file: Source, (at, value)| file.patched(at, (value as u32).to_be_bytes());
    (!has_trailer).then(|| fields.into_iter().fold(source.clone(), patch))
}
