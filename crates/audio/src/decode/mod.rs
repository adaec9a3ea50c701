//! From bytes to blocks of samples. The format is judged from the bytes, and decoded samples are
//! trusted over any header.
//!
//! `layout` finds a file's parts, each of which goes to `wav`, to `container` or to `ffmpeg`. Where the
//! file's times show a gap it is filled with silence, so that samples lie where a player has them.

mod block;
mod container;
mod ffmpeg;
mod frames;
mod layout;
pub mod limits;
mod matroska;
mod mp4;
mod pcm;
mod source;
#[cfg(test)]
mod tests;
mod tracks;
mod wav;

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};

use whisperq_protocol::request::Pcm;
use whisperq_protocol::{Error, ErrorCode, SAMPLE_RATE};

pub use block::Block;
use block::Decoder;
use container::Container;
pub use ffmpeg::Ffmpeg;
use layout::{Kind, Part};
pub use layout::{begins_format, is_media};
use limits::{DAMAGED, Limits, NO_AUDIO, PADDING, UNDECODABLE, Unopened, bad_audio, check_length};
use pcm::Raw;
pub use pcm::raw_block;
pub use source::Source;
use tracks::Tags;
pub use tracks::Track;
use wav::Wav;

const MAX_PARTS: usize = 4096;
/// Each converted part takes a run of ffmpeg and an open file.
const MAX_CONVERTED_PARTS: usize = 16;
/// A block that is due less than this many seconds after the one before it follows at once.
const JITTER_S: f64 = 0.15;

#[derive(Clone)]
pub enum Sound {
    File(Source),
    Raw(Pcm),
}

/// The blocks of all of a sound's parts.
#[derive(Default)]
pub struct Blocks {
    /// In seconds, as well as it can be known without decoding.
    pub duration: f64,
    pub channels: usize,
    /// Complete once `next` has returned `None`.
    pub warnings: Vec<String>,
    current: Option<Box<dyn Decoder>>,
    /// The part that was opened first, until reading begins.
    first: Option<Part>,
    /// Later parts are opened again when they are reached, because each decoder has buffers.
    later: VecDeque<Part>,
    converted: usize,
    track: Track,
    /// Seconds given so far.
    position: f64,
    /// The position at which the current part begins, and what that is on its own clock.
    start: f64,
    origin: f64,
    /// From the clock of the current file's first part to positions.
    shift: f64,
    /// A block that waits while the gap before it is filled with silence.
    early: Option<Block>,
    limits: Limits,
}

impl Blocks {
    pub fn open(
        sound: &Sound,
        track: Track,
        limits: &Limits,
        ffmpeg: Option<&Ffmpeg>,
    ) -> Result<Self, Unopened> {
        let mut blocks = Self { channels: 1, track, limits: limits.clone(), ..Self::default() };
        let source = match sound {
            Sound::File(source) => source,
            Sound::Raw(Pcm { bytes, encoding, rate, channels }) => {
                track.choose(&[Tags::default()])?;
                let raw = Raw::new(&Source::Bytes(bytes.clone()), *encoding, *rate, *channels)?;
                blocks.add(Box::new(raw), None)?;
                return Ok(blocks);
            }
        };
        let parts = layout::parts(source, MAX_PARTS);
        if parts.len() > MAX_PARTS {
            return Err(too_many_parts(MAX_PARTS));
        }
        let mut refusal = None;
        for mut part in parts {
            match blocks.open_part(&mut part, ffmpeg) {
                Ok(decoder) => blocks.add(decoder, Some(part))?,
                Err(Unopened::Refused(error)) if error.code == ErrorCode::BadAudio => {
                    blocks.warn([DAMAGED.to_owned()]);
                    refusal.get_or_insert(error);
                }
                Err(other) => return Err(other),
            }
        }
        match refusal {
            Some(error) if blocks.current.is_none() => Err(error.into()),
            _ => Ok(blocks),
        }
    }

    pub fn next(&mut self) -> Result<Option<Block>, Error> {
        let Some(mut block) = self.early.take().map_or_else(|| self.decode(), |block| Ok(Some(block)))?
        else {
            return Ok(None);
        };
        // A time past the limit is taken to be false.
        let due = Some(self.start + block.time.map_or(0.0, |time| time - self.origin));
        let due = due.filter(|due| *due < self.limits.max_audio.as_secs_f64());
        if let Some(gap) = due.map(|due| due - self.position).filter(|gap| *gap > JITTER_S) {
            // Much silence is not worth resampling.
            let is_small = gap < 2.0 && block.rate * block.channels.len() < 1 << 20;
            let seconds = if gap < 2.0 { gap } else { 1.0 };
            let rate = if is_small { block.rate } else { SAMPLE_RATE };
            let silence =
                Block::new(rate, vec![vec![0.0; (seconds * rate as f64) as usize]; block.channels.len()]);
            self.early = Some(std::mem::replace(&mut block, silence));
        }
        self.position += block.seconds();
        Ok(Some(block))
    }

    /// Frees the decoder and its tables. The part is opened again when reading begins.
    pub fn close(&mut self) {
        if let Some(part) = self.first.take() {
            self.later.push_front(part);
            self.current = None;
        }
    }

    fn decode(&mut self) -> Result<Option<Block>, Error> {
        self.first = None;
        loop {
            let Some(decoder) = &mut self.current else {
                let Some(mut part) = self.later.pop_front() else { return Ok(None) };
                let decoder =
                    in_process(&mut part, self.track, &self.limits).map_err(Unopened::into_error)?;
                self.begin(decoder, part.resumes_at);
                continue;
            };
            let warnings = match catch_unwind(AssertUnwindSafe(|| decoder.next())) {
                Ok(Ok(None)) => decoder.warnings(),
                Ok(block) => return block?.map(Block::checked).transpose(),
                // Decoders are other people's parsers, and a damaged file may find a panic in one.
                Err(_) => vec![DAMAGED.to_owned()],
            };
            self.warn(warnings);
            self.current = None;
        }
    }

    fn begin(&mut self, decoder: Box<dyn Decoder>, resumes_at: Option<f64>) {
        self.origin = decoder.origin();
        match resumes_at {
            Some(time) => self.start = time + self.shift,
            None => (self.start, self.shift) = (self.position, self.position - self.origin),
        }
        self.current = Some(decoder);
    }

    /// A part that goes through ffmpeg is replaced by the result.
    fn open_part(&mut self, part: &mut Part, ffmpeg: Option<&Ffmpeg>) -> Result<Box<dyn Decoder>, Unopened> {
        let opened = catch_unwind(AssertUnwindSafe(|| in_process(part, self.track, &self.limits)));
        match (opened.unwrap_or_else(|_| Err(Unopened::Foreign(bad_audio(UNDECODABLE)))), ffmpeg) {
            (Err(Unopened::Foreign(error)), Some(ffmpeg)) => {
                self.converted += 1;
                if self.converted > MAX_CONVERTED_PARTS {
                    return Err(too_many_parts(MAX_CONVERTED_PARTS));
                }
                let converted = match ffmpeg.convert(&part.source, self.track, &self.limits) {
                    Err(other) if other.message != UNDECODABLE || error.message != NO_AUDIO => {
                        return Err(other.into());
                    }
                    converted => converted.ok().flatten().ok_or(error)?,
                };
                part.kind = Kind::Converted;
                part.source = converted.wav.clone();
                let decoder = in_process(part, self.track, &self.limits)?;
                self.warn(converted.warnings(decoder.duration()));
                Ok(decoder)
            }
            (opened, _) => opened,
        }
    }

    fn add(&mut self, decoder: Box<dyn Decoder>, part: Option<Part>) -> Result<(), Error> {
        self.duration += decoder.duration();
        self.channels = self.channels.max(decoder.channels());
        self.warn(part.iter().filter(|part| part.damaged).map(|_| DAMAGED.to_owned()));
        match self.current {
            None => {
                self.begin(decoder, None);
                self.first = part.map(|part| Part { resumes_at: None, ..part });
            }
            Some(_) => self.later.extend(part),
        }
        check_length(self.duration, &self.limits)
    }

    /// Keeps the longer of two warnings with the same beginning.
    fn warn(&mut self, warnings: impl IntoIterator<Item = String>) {
        for warning in warnings {
            self.warnings.retain(|earlier| !warning.starts_with(earlier));
            if !self.warnings.iter().any(|earlier| earlier.starts_with(&warning)) && self.warnings.len() < 8 {
                self.warnings.push(warning);
            }
        }
    }
}

fn in_process(part: &mut Part, track: Track, limits: &Limits) -> Result<Box<dyn Decoder>, Unopened> {
    match part.kind {
        _ if part.source.is_empty() => Err(bad_audio("the file is empty").into()),
        Kind::Text => {
            Err(bad_audio("this is text, not audio; check that the file was fetched or read rightly").into())
        }
        Kind::Foreign(name) => Err(Unopened::foreign(name)),
        Kind::Unknown => Err(Unopened::Foreign(bad_audio(
            "this is not audio, or its format needs ffmpeg, which the worker lacks; send WAV, FLAC, MP3, M4A, Ogg or WebM",
        ))),
        Kind::Mp4 if !mp4::has_index(&mut part.source.view()) => {
            Err(bad_audio("the MP4 file has no index: it is cut off, or its recording was never finished")
                .into())
        }
        Kind::Matroska if !matroska::has_cluster(&part.source) => Err(bad_audio(NO_AUDIO).into()),
        Kind::Wav | Kind::Converted => {
            if part.kind == Kind::Wav {
                track.choose(&[Tags::default()])?;
            }
            let wav = Wav::read(&part.source)?;
            part.damaged |= wav.cut_off;
            Ok(Box::new(wav.decoder().inspect_err(|_| part.source = wav.repaired.clone())?))
        }
        kind => match Container::open(part, track, limits.max_audio + PADDING) {
            Err(Unopened::Foreign(_)) if kind == Kind::Mp4 && is_amr(&part.source) => {
                Err(Unopened::foreign("AMR"))
            }
            Err(Unopened::Foreign(_)) if kind == Kind::Ogg && layout::has_only_ogg_headers(&part.source) => {
                Err(Unopened::Foreign(bad_audio(NO_AUDIO)))
            }
            opened => Ok(Box::new(opened?)),
        },
    }
}

/// Older phones record AMR in 3GP, which is MP4.
fn is_amr(mp4: &Source) -> bool {
    mp4.view().find(b"damr", 0).is_some()
}

fn too_many_parts(limit: usize) -> Unopened {
    Error::too_large(format!("the file is joined from over {limit} parts; convert it to one first")).into()
}
