//! Cuts a stream of samples into spans: around long silences, at pauses, and with an overlap where
//! speech has none.

use std::ops::Range;
use std::sync::Arc;

use whisperq_audio::level::{amplitude, is_silent, normalised, quantile};
use whisperq_audio::vad::{Activity, HOP, stretches};
use whisperq_protocol::{SAMPLE_RATE, seconds};

const FRAMES_PER_SECOND: usize = SAMPLE_RATE / HOP;
/// Kept on both sides of a voice.
const MARGIN: usize = SAMPLE_RATE * 4 / 10;
/// Less silence than this, beyond the margin, is not worth a cut.
const SCRAP: usize = SAMPLE_RATE;
/// Read beyond a window's end, to see how speech goes on.
const LOOKAHEAD: usize = 3 * SAMPLE_RATE;
const OVERLAP: usize = 4 * SAMPLE_RATE;
/// A pause has this many frames, 160 ms, which no gap inside a word has.
const PAUSE: usize = 10;
/// Its power is under this share of the speech's.
const QUIET: f32 = 0.01;
/// With `Cutting::pause`, the latest samples are examined this often.
const STRIDE: usize = 8 * HOP;
/// The detector reads this much before a pause, to know the voice that ended there.
const CONTEXT: usize = 2 * SAMPLE_RATE;

#[derive(Clone, Copy)]
pub struct Cutting {
    /// The most samples in a span.
    pub window: usize,
    /// A pause of this many samples ends a span at once. Without it, spans wait to be as long as they can.
    pub pause: Option<usize>,
    /// Each channel is cut apart.
    pub split: bool,
    pub detect_voice: bool,
    /// Whether windows may overlap. Two translations of one stretch cannot be matched.
    pub overlap: bool,
}

#[derive(Default)]
pub struct Span {
    pub channel: usize,
    /// In samples from the start of the audio.
    pub offset: usize,
    /// It repeats the samples before this one from the span before.
    pub shared_until: usize,
    /// Empty for a stretch without a voice.
    pub samples: Arc<[f32]>,
    /// By frame.
    pub voiced: Vec<bool>,
    /// In seconds from the start of the audio.
    pub pauses: Vec<Range<f64>>,
    /// It shares samples with a neighbour.
    pub overlaps: bool,
    /// No later span of any channel starts before this sample.
    pub settled: usize,
}

impl Span {
    /// The seconds in which there may be a voice, among these of its samples.
    pub fn voice_in(&self, range: Range<usize>) -> f64 {
        let frames = self.voiced.iter().take(range.end.div_ceil(HOP)).skip(range.start / HOP);
        seconds(HOP * frames.filter(|voiced| **voiced).count())
    }
}

pub struct Cutter {
    cutting: Cutting,
    channels: Vec<Channel>,
    /// Samples pushed so far, in each channel.
    length: usize,
    ended: bool,
}

impl Cutter {
    pub fn new(cutting: Cutting) -> Self {
        Self { cutting, channels: Vec::new(), length: 0, ended: false }
    }

    /// A channel may begin late.
    pub fn push(&mut self, channels: &[Vec<f32>]) {
        let (offset, cutting) = (self.length, self.cutting);
        self.channels
            .extend((self.channels.len()..channels.len()).map(|index| Channel::new(cutting, index, offset)));
        self.channels.iter_mut().take(channels.len()).for_each(|channel| channel.push(channels));
        self.length += channels.first().map_or(0, Vec::len);
    }

    pub fn end(&mut self) {
        self.ended = true;
    }

    pub fn is_drained(&self) -> bool {
        self.ended && self.channels.iter().all(|channel| channel.pending.is_empty())
    }

    /// Spans come in the order in which the stream reveals them. `None` until more is pushed.
    pub fn next(&mut self) -> Option<Span> {
        let ready =
            self.channels.iter_mut().filter_map(|channel| Some((channel.ready(self.ended)?, channel)));
        let ((_, until), channel) =
            ready.min_by_key(|((known_at, _), channel)| (*known_at, channel.offset))?;
        let span = channel.cut(until);
        if self.ended {
            channel.pending.shrink_to_fit();
            channel.others.shrink_to_fit();
        }
        Some(Span { settled: self.channels.iter().map(|channel| channel.offset).min()?, ..span })
    }
}

/// All positions are in samples from the start of the audio.
struct Channel {
    cutting: Cutting,
    index: usize,
    /// Of `pending`.
    offset: usize,
    pending: Vec<f32>,
    /// The sum of the other channels over the same samples, once there are any.
    others: Vec<f32>,
    /// Where the latest span with samples ended.
    covered: usize,
    /// How far pauses have been looked for.
    examined: usize,
    /// What lies before it is cut as if the stream ended there.
    boundary: usize,
}

impl Channel {
    fn new(cutting: Cutting, index: usize, offset: usize) -> Self {
        let (pending, others) = Default::default();
        Self { cutting, index, offset, pending, others, covered: offset, examined: offset, boundary: offset }
    }

    /// Takes its own samples from among all.
    fn push(&mut self, channels: &[Vec<f32>]) {
        let held = self.pending.len();
        self.pending.extend_from_slice(&channels[self.index]);
        for (_, samples) in channels.iter().enumerate().filter(|(index, _)| *index != self.index) {
            self.others.resize(self.pending.len(), 0.0);
            self.others[held..].iter_mut().zip(samples).for_each(|(sum, sample)| *sum += sample);
        }
    }

    /// If the next span can be cut: the position at which that became known, and the one to give `cut`.
    fn ready(&mut self, ended: bool) -> Option<(usize, usize)> {
        let (end, horizon) =
            (self.offset + self.pending.len(), self.offset + self.cutting.window + LOOKAHEAD);
        while let Some(pause) = self.cutting.pause
            && self.boundary <= self.offset
            && self.examined + STRIDE <= end.min(horizon)
        {
            self.examined += STRIDE;
            self.look_for_boundary(pause);
        }
        if self.boundary > self.offset {
            Some((self.examined, self.boundary))
        } else if end >= horizon {
            Some((horizon, horizon))
        } else {
            (ended && end > self.offset).then_some((usize::MAX, end))
        }
    }

    fn look_for_boundary(&mut self, pause: usize) {
        let seen = &self.pending[..self.examined.saturating_sub(self.offset)];
        let latest = &seen[seen.len().saturating_sub(CONTEXT + pause)..];
        let voiced = Activity::of(latest, FRAMES_PER_SECOND).voiced;
        match voiced.iter().rposition(|voiced| *voiced) {
            Some(last) if (voiced.len() - 1 - last) * HOP >= pause => self.boundary = self.examined,
            // Silence is let go too, but for its end, where a voice may be beginning.
            None if latest.len() == CONTEXT + pause => self.boundary = self.examined - SCRAP,
            _ => {}
        }
    }

    /// The first span of the samples before `until`.
    fn cut(&mut self, until: usize) -> Span {
        let (window, seen) = (self.cutting.window, &self.pending[..until - self.offset]);
        // The turns of a call are short, and must not run together across the other side's.
        let gap = FRAMES_PER_SECOND * if self.cutting.split { 1 } else { 2 };
        let mut activity =
            if self.cutting.detect_voice { Activity::of(seen, gap) } else { Activity::assumed(seen) };
        if self.cutting.detect_voice && !self.others.is_empty() {
            activity.discount_leaks(&self.others[..seen.len()]);
        }
        let voice = stretches(&activity.voiced, gap).into_iter().next();
        let voice =
            voice.map(|frames| (frames.start * HOP).saturating_sub(MARGIN)..frames.end * HOP + MARGIN);

        let mut span =
            Span { channel: self.index, offset: self.offset, shared_until: self.covered, ..Span::default() };
        let (length, shared) = match voice {
            None if seen.len() < window + LOOKAHEAD => (seen.len(), None),
            None => (window + LOOKAHEAD - SCRAP, None),
            Some(voice) if voice.start >= SCRAP.min(window / 2) => (voice.start, None),
            Some(voice) if seen.len() <= window.min(voice.end + SCRAP) => (seen.len(), Some(0)),
            Some(voice) if voice.end <= window => (voice.end, Some(0)),
            Some(_) => match pause(&activity.levels[..window / HOP]) {
                Err(_) if self.cutting.overlap => (window, Some(OVERLAP.min(window / 3))),
                Ok(at) | Err(at) => (at * HOP, Some(0)),
            },
        };
        let samples = &seen[..length];
        if let Some(shared) = shared.filter(|_| !is_silent(samples)) {
            let frames = length.div_ceil(HOP);
            let time = |frame: usize| seconds(self.offset + frame * HOP);
            span.samples = normalised(samples, activity.loudness(samples).unwrap_or(amplitude(samples)));
            span.voiced = activity.voiced[..frames].to_vec();
            span.pauses = pauses(&activity, frames).map(|pause| time(pause.start)..time(pause.end)).collect();
            span.overlaps = shared > 0 || self.offset < self.covered;
            self.covered = self.offset + length;
        }
        let advance = length - shared.unwrap_or(0);
        self.offset += advance;
        self.pending.drain(..advance);
        self.others.drain(..advance.min(self.others.len()));
        span
    }
}

/// The frame at which to cut, in the last two fifths of the window: the middle of the quietest
/// stretch, the longer the better. It is an error if that is no pause.
fn pause(levels: &[f32]) -> Result<usize, usize> {
    let loud = quantile(levels.to_vec(), 0.8).unwrap_or(0.0);
    let mut quietest = levels.len();
    for length in [3 * PAUSE, 2 * PAUSE, PAUSE] {
        let stretches = levels.windows(length).map(|stretch| stretch.iter().sum::<f32>()).enumerate();
        if let Some((first, power)) =
            stretches.skip(levels.len() * 3 / 5).rev().min_by(|a, b| a.1.total_cmp(&b.1))
        {
            quietest = first + length / 2;
            if power <= QUIET * loud * length as f32 {
                return Ok(quietest);
            }
        }
    }
    Err(quietest)
}

fn pauses(activity: &Activity, frames: usize) -> impl Iterator<Item = Range<usize>> {
    let levels = &activity.levels[..frames];
    let loud = quantile(levels.to_vec(), 0.9).unwrap_or(0.0);
    let is_quiet =
        |(level, voiced): (&f32, &bool)| *level < loud * if *voiced { QUIET / 30.0 } else { 10.0 * QUIET };
    let quiet: Vec<bool> = levels.iter().zip(&activity.voiced).map(is_quiet).collect();
    stretches(&quiet, 1).into_iter().filter(|pause| pause.len() >= PAUSE)
}
