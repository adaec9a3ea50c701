//! From bytes to blocks of samples. The format is judged from the bytes, and decoded samples are
//! trusted over any header.
//!
//! `layout` finds a file's parts, each of which goes to `wav`, to `container` or to `ffmpeg`. Where the
//! file's times show a gap it is filled with silence, so that samples lie where a player has them.

mod container;
mod ffmpeg;
mod frames;
mod layout;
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
use std::time::Duration;

use crate::Limits;
use container::Container;
pub use ffmpeg::Ffmpeg;
use layout::{Kind, Part};
pub use layout::{begins_format, is_media};
use pcm::Raw;
pub use pcm::raw_block;
pub use source::Source;
use tracks::Tags;
pub use tracks::Track;
use wav::Wav;
use whisperq_protocol::request::Pcm;
use whisperq_protocol::{Error, ErrorCode, SAMPLE_RATE};

const RATES: std::ops::RangeInclusive<usize> = 1000..=384_000;
const MAX_CHANNELS: usize = 32;
const MAX_PARTS: usize = 4096;
/// Each takes a run of ffmpeg and an open file.
const MAX_CONVERTED_PARTS: usize = 16;
/// Codecs add up to this much to a recording that is just at the limit.
const PADDING: Duration = Duration::from_millis(250);

/// A block that is due less than this many seconds after the one before it follows at once.
const JITTER_S: f64 = 0.15;

pub const NO_AUDIO: &str = "the input holds no audio: it has no samples that can be decoded";
const DAMAGED: &str = "the file is cut off or damaged, so words may be missing";
const NO_TRACK: &str = "the file has no audio track";
const UNDECODABLE: &str = "this is not audio, or it is too damaged to decode";

#[derive(Clone)]
pub enum Sound {
    File(Source),
    Raw(Pcm),
}

pub enum Unopened {
    Refused(Error),
    /// ffmpeg may be able to read it. The error is for when there is none.
    Foreign(Error),
}

/// A moment of decoded audio.
pub struct Block {
    pub rate: usize,
    pub channels: Vec<Vec<f32>>,
    /// In seconds, on the file's own clock.
    time: Option<f64>,
}

trait Decoder: Send {
    /// In seconds, as well as it can be known without decoding.
    fn duration(&self) -> f64;

    fn channels(&self) -> usize;

    /// The time on the file's own clock that a player shows as 0.
    fn origin(&self) -> f64 {
        0.0
    }

    fn next(&mut self) -> Result<Option<Block>, Error>;

    /// What was wrong with the input, once all of it has been read.
    fn warnings(&self) -> Vec<String> {
        Vec::new()
    }
}

/// The blocks of all of a sound's parts.
pub struct Blocks {
    /// In seconds, as well as it can be known without decoding.
    pub duration: f64,
    pub channels: usize,
    /// Complete once `next` has returned `None`.
    pub warnings: Vec<String>,
    current: Option<Box<dyn Decoder>>,
    /// The part that was opened first, until reading begins.
    first: Option<Part>,
    /// These are opened again in their turn, because each decoder has buffers.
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
    /// It waits for the silence before it.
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
        let (later, limits) = (VecDeque::new(), limits.clone());
        let mut blocks = Self {
            duration: 0.0,
            channels: 1,
            warnings: Vec::new(),
            current: None,
            first: None,
            later,
            converted: 0,
            track,
            position: 0.0,
            start: 0.0,
            origin: 0.0,
            shift: 0.0,
            early: None,
            limits,
        };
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
            let (seconds, rate) =
                (if gap < 2.0 { gap } else { 1.0 }, if is_small { block.rate } else { SAMPLE_RATE });
            let silence =
                Block::new(rate, vec![vec![0.0; (seconds * rate as f64) as usize]; block.channels.len()]);
            self.early = Some(std::mem::replace(&mut block, silence));
        }
        self.position += block.seconds();
        Ok(Some(block))
    }

    /// Frees the decoder and its tables. It is opened again when reading begins.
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
                (part.kind, part.source) = (Kind::Converted, converted.wav.clone());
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

    /// Of two warnings that start alike, the fuller is kept.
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
        Kind::Mp4 => match Container::open(part, track, limits.max_audio + PADDING) {
            Err(Unopened::Foreign(_)) if is_amr(&part.source) => Err(Unopened::foreign("AMR")),
            opened => Ok(Box::new(opened?)),
        },
        Kind::Ogg => match Container::open(part, track, limits.max_audio + PADDING) {
            Err(Unopened::Foreign(_)) if layout::has_only_ogg_headers(&mut part.source.view()) => {
                Err(Unopened::Foreign(bad_audio(NO_AUDIO)))
            }
            opened => Ok(Box::new(opened?)),
        },
        _ => Ok(Box::new(Container::open(part, track, limits.max_audio + PADDING)?)),
    }
}

/// Older phones record it in 3GP, which is MP4.
fn is_amr(mp4: &Source) -> bool {
    mp4.view().find(b"damr", 0).is_some()
}

impl Block {
    pub fn new(rate: usize, channels: Vec<Vec<f32>>) -> Self {
        Self { rate, channels, time: None }
    }

    fn seconds(&self) -> f64 {
        self.channels.first().map_or(0, Vec::len) as f64 / self.rate.max(1) as f64
    }

    pub fn checked(self) -> Result<Self, Error> {
        check_format(self.rate, self.channels.len())?;
        // Beyond this, squares of samples would overflow.
        if !self.channels.iter().flatten().fold(true, |sound, sample| sound & (sample.abs() < 1e10)) {
            return Err(bad_audio(
                "the audio has samples that are NaN, infinite or absurdly large; samples lie in -1..1",
            ));
        }
        Ok(self)
    }
}

impl Unopened {
    fn foreign(codec: &str) -> Self {
        Self::Foreign(bad_audio(format!(
            "{codec} audio needs ffmpeg; install it on the worker, or send WAV, FLAC, MP3, M4A, Ogg or WebM"
        )))
    }

    pub fn into_error(self) -> Error {
        let (Self::Refused(error) | Self::Foreign(error)) = self;
        error
    }
}

impl From<Error> for Unopened {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

pub fn bad_audio(message: impl Into<String>) -> Error {
    Error::new(ErrorCode::BadAudio, message)
}

fn too_many_parts(most: usize) -> Unopened {
    Error::too_large(format!("the file is joined from over {most} parts; convert it to one first")).into()
}

pub fn check_length(duration: f64, limits: &Limits) -> Result<(), Error> {
    match limits.max_audio.as_secs_f64() {
        most if duration > most + PADDING.as_secs_f64() => Err(Error::too_large(format!(
            "the audio has {duration:.1} s or more and limits.max_audio_seconds is {most}; send it in parts"
        ))),
        _ => Ok(()),
    }
}

fn check_format(rate: usize, channels: usize) -> Result<(), Error> {
    if rate > *RATES.end() {
        Err(Error::too_large(format!("the sample rate is {rate} Hz and the limit is {}", RATES.end())))
    } else if channels > MAX_CHANNELS {
        Err(Error::too_large(format!("the audio has {channels} channels and the limit is {MAX_CHANNELS}")))
    } else if rate < *RATES.start() {
        Err(bad_audio(format!(
            "the sample rate is {rate} Hz, too low for speech; it is given in hertz, such as 16000"
        )))
    } else {
        Ok(())
    }
}
