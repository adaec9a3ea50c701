//! Cuts a stream of samples into spans: around long silences, at pauses, and with an overlap where
//! speech has none.

use std::ops::Range;

use whisperq_audio::echo::{self, EchoPath};
use whisperq_audio::level::{amplitude, is_silent, normalised, quantile};
use whisperq_audio::vad::{Activity, HOP, levels, stretches};
use whisperq_protocol::{SAMPLE_RATE, SkipReason, Skipped, seconds};

use super::voice::Voice;
use super::{Detection, Evidence, Span};

const FRAMES_PER_SECOND: usize = SAMPLE_RATE / HOP;
/// Kept on both sides of a voice.
const MARGIN: usize = SAMPLE_RATE * 4 / 10;
/// Less silence than this, beyond the margin, is not worth a cut.
const SCRAP: usize = SAMPLE_RATE;
/// Read beyond a window's end, to see how speech goes on.
pub const LOOKAHEAD: usize = 3 * SAMPLE_RATE;
const OVERLAP: usize = 4 * SAMPLE_RATE;
/// A pause has this many frames, 160 ms, which no gap inside a word has.
const PAUSE: usize = 10;
/// Its power is under this share of the speech's.
const QUIET: f32 = 0.01;
/// With `Cutting::pause`, the latest samples are examined this often.
const STRIDE: usize = 8 * HOP;
/// The detector reads this much before a pause, to know the voice that ended there.
const CONTEXT: usize = 2 * SAMPLE_RATE;

/// The other channels are kept from this much earlier, for the sake of their echo.
const ECHO_LEAD: usize = echo::MAX_DELAY * HOP;
/// Frames with a lower amplitude, -40 dB, count as silence and not as sound that was skipped.
const AUDIBLE: f32 = 0.01;

#[derive(Clone)]
pub struct Cutting {
    /// The most samples in a span.
    pub window: usize,
    /// A pause of this many samples ends a span at once. Without it, spans wait to be as long as they can.
    pub pause: Option<usize>,
    /// Each channel is cut apart.
    pub split: bool,
    pub detection: Detection,
    /// Whether windows may overlap. Two translations of one stretch cannot be matched.
    pub overlap: bool,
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
        let (offset, cutting) = (self.length, &self.cutting);
        self.channels.extend(
            (self.channels.len()..channels.len()).map(|index| Channel::new(cutting.clone(), index, offset)),
        );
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
    /// The sum of the other channels from `ECHO_LEAD` before these, once there are any.
    others: Vec<f32>,
    voice: Voice,
    /// The latest that was found.
    echo: Option<EchoPath>,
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
        Self {
            voice: Voice::new(cutting.detection.clone(), offset),
            echo: None,
            cutting,
            index,
            offset,
            pending,
            others,
            covered: offset,
            examined: offset,
            boundary: offset,
        }
    }

    /// Takes its own samples from among all.
    fn push(&mut self, channels: &[Vec<f32>]) {
        let held = self.pending.len();
        self.pending.extend_from_slice(&channels[self.index]);
        for (_, samples) in channels.iter().enumerate().filter(|(index, _)| *index != self.index) {
            self.others.resize(ECHO_LEAD + self.pending.len(), 0.0);
            self.others[ECHO_LEAD + held..].iter_mut().zip(samples).for_each(|(sum, sample)| *sum += sample);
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
        self.voice.feed(seen, self.offset);
        let voiced =
            self.voice.activity(latest, self.offset + seen.len() - latest.len(), FRAMES_PER_SECOND).0.voiced;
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
        self.voice.feed(seen, self.offset);
        let (mut activity, evidence) = self.voice.activity(seen, self.offset, gap);
        let mut echo = Vec::new();
        if !self.others.is_empty() && evidence[0] != Evidence::Assumed && activity.voiced.contains(&true) {
            let others = levels(&self.others[..ECHO_LEAD + seen.len()]);
            self.echo = EchoPath::find(&activity.levels, &others).or(self.echo);
            echo = self.echo.map_or(echo, |path| path.frames(&activity.levels, &others));
            for (voiced, echo) in activity.voiced.iter_mut().zip(&mut echo) {
                (*voiced, *echo) = (*voiced && !*echo, *voiced && *echo);
            }
        }
        // Faint sound gets spans of its own, whose text is judged more strictly.
        let first = activity.voiced.iter().position(|voiced| *voiced).unwrap_or(0);
        let alike =
            (first..evidence.len()).find(|at| activity.voiced[*at] && evidence[*at] != evidence[first]);
        let voice = stretches(&activity.voiced[..alike.unwrap_or(evidence.len())], gap).into_iter().next();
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
            Some(_) => match speechless(&activity.voiced[..window / HOP], &evidence)
                .map_or_else(|| pause(&activity.levels[..window / HOP]), Ok)
            {
                Err(_) if self.cutting.overlap => (window, Some(OVERLAP.min(window / 3))),
                Ok(at) | Err(at) => (at * HOP, Some(0)),
            },
        };
        let (samples, frames) = (&seen[..length], length.div_ceil(HOP));
        let time = |frames: Range<usize>| {
            seconds(self.offset + frames.start * HOP)..seconds(self.offset + length.min(frames.end * HOP))
        };
        let skipped = |marks: &[bool], reason| -> Vec<Skipped> {
            stretches(marks, FRAMES_PER_SECOND)
                .into_iter()
                .map(|frames| Skipped::new(time(frames), reason, None, self.index))
                .collect()
        };
        echo.resize(frames, false);
        span.skipped = skipped(&echo, SkipReason::Echo);
        if shared.is_none() {
            let sounds =
                samples.chunks(HOP).zip(&echo).map(|(frame, echo)| !echo && amplitude(frame) > AUDIBLE);
            span.skipped.extend(skipped(&sounds.collect::<Vec<_>>(), SkipReason::NoSpeech));
        }
        if let Some(shared) = shared.filter(|_| !is_silent(samples)) {
            let mut muted = samples.to_vec();
            muted
                .chunks_mut(HOP)
                .zip(&echo)
                .filter(|(_, echo)| **echo)
                .for_each(|(frame, _)| frame.fill(0.0));
            span.samples = normalised(&muted, activity.loudness(samples).unwrap_or(amplitude(samples)));
            span.voiced = activity.voiced[..frames].to_vec();
            span.evidence = evidence[first];
            if span.evidence == Evidence::Speech {
                self.voice.speech_until =
                    span.voiced.iter().rposition(|voiced| *voiced).map(|last| self.offset + last * HOP);
            }
            span.pauses = pauses(&activity, frames, span.evidence).map(time).collect();
            span.overlaps = shared > 0 || self.offset < self.covered;
            self.covered = self.offset + length;
        }
        let advance = length - shared.unwrap_or(0);
        self.offset += advance;
        self.voice.forget_before(self.offset);
        self.pending.drain(..advance);
        self.others.drain(..advance.min(self.others.len()));
        span
    }
}

/// The middle of the longest pause that the trained detector found in the last two fifths of the window.
fn speechless(voiced: &[bool], evidence: &[Evidence]) -> Option<usize> {
    let first = voiced.len() * 3 / 5;
    let unvoiced: Vec<bool> = (0..voiced.len()).map(|at| at >= first && !voiced[at]).collect();
    let longest = stretches(&unvoiced, 1).into_iter().max_by_key(Range::len)?;
    (longest.len() >= PAUSE && evidence.contains(&Evidence::Speech))
        .then_some(longest.start + longest.len() / 2)
}

/// The frame at which to cut by the level alone, in the last two fifths of the window: the middle of the quietest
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

fn pauses(activity: &Activity, frames: usize, evidence: Evidence) -> impl Iterator<Item = Range<usize>> {
    let levels = &activity.levels[..frames];
    let loud = quantile(levels.to_vec(), 0.9).unwrap_or(0.0);
    // Only the trained detector can tell loud music from a voice.
    let unvoiced = if evidence == Evidence::Speech { f32::MAX } else { 10.0 * QUIET * loud };
    let is_quiet =
        |(level, voiced): (&f32, &bool)| *level < if *voiced { loud * QUIET / 30.0 } else { unvoiced };
    let quiet: Vec<bool> = levels.iter().zip(&activity.voiced).map(is_quiet).collect();
    stretches(&quiet, 1).into_iter().filter(|pause| pause.len() >= PAUSE)
}
