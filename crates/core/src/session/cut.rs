//! Cuts a stream of samples into spans: around long silences, at pauses, and with an overlap where
//! speech has none.

use std::collections::VecDeque;
use std::ops::Range;

use whisperq_audio::echo::{self, EchoPath};
use whisperq_audio::level::{amplitude, is_silent, normalised, quantile};
use whisperq_audio::turns::raise_quiet_turns;
use whisperq_audio::vad::{Activity, HOP, levels, stretches};
use whisperq_protocol::{SAMPLE_RATE, SkipReason, Skipped, seconds};

use super::endpoint::{Endpointer, Endpointing, Speech};
use super::voice::Voice;
use super::{Detection, Evidence, Span};

pub const FRAMES_PER_SECOND: usize = SAMPLE_RATE / HOP;
/// Kept on both sides of a voice.
const MARGIN: usize = SAMPLE_RATE * 4 / 10;
/// Less silence than this, beyond the margin, is not worth a cut.
pub const SCRAP: usize = SAMPLE_RATE;
/// Read beyond a window's end, to see how speech goes on.
pub const LOOKAHEAD: usize = 3 * SAMPLE_RATE;
const OVERLAP: usize = 4 * SAMPLE_RATE;
/// A pause has this many frames, 160 ms, which no gap inside a word has.
const PAUSE: usize = 10;
/// Its power is under this share of the speech's.
const QUIET: f32 = 0.01;

/// The other channels are kept from this much earlier, for the sake of their echo.
const ECHO_LEAD: usize = echo::MAX_DELAY * HOP;
/// Frames with a lower amplitude, -40 dB, count as silence and not as sound that was skipped.
const AUDIBLE: f32 = 0.01;

#[derive(Clone)]
pub struct Cutting {
    /// The most samples in a span.
    pub window: usize,
    /// For live audio. Without it, spans wait to be as long as they can.
    pub live: Option<Endpointing>,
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
    /// By channel, where its own samples begin to count. Those before still show its echo in the others.
    pub muted_until: Vec<usize>,
}

impl Cutter {
    pub fn new(cutting: Cutting) -> Self {
        Self { cutting, channels: Vec::new(), length: 0, ended: false, muted_until: Vec::new() }
    }

    /// A channel may begin late.
    pub fn push(&mut self, channels: &[Vec<f32>]) {
        let (offset, cutting) = (self.length, &self.cutting);
        self.channels.extend(
            (self.channels.len()..channels.len()).map(|index| Channel::new(cutting.clone(), index, offset)),
        );
        self.channels.iter_mut().take(channels.len()).for_each(|channel| channel.push(channels));
        for (channel, until) in
            self.channels.iter_mut().zip(&self.muted_until).filter(|(_, until)| **until > offset)
        {
            let count = until.saturating_sub(channel.offset).min(channel.pending.len());
            channel.pending[offset.saturating_sub(channel.offset).min(count)..count].fill(0.0);
        }
        self.length += channels.first().map_or(0, Vec::len);
    }

    pub fn end(&mut self) {
        self.ended = true;
    }

    /// Ends every channel's span at this sample, if it has not been passed.
    pub fn commit(&mut self, at: usize) {
        self.channels.iter_mut().for_each(|channel| channel.commits.push_back(at.min(self.length)));
    }

    /// Where speech has begun or ended since this was last asked. It is found by `next`.
    pub fn speech(&mut self) -> Vec<Speech> {
        let endpointers = self.channels.iter_mut().filter_map(|channel| channel.endpointer.as_mut());
        endpointers.flat_map(|endpointer| std::mem::take(&mut endpointer.found)).collect()
    }

    /// The samples of the utterance that a channel is in the middle of.
    pub fn utterance(&self, channel: usize) -> Option<Range<usize>> {
        let channel = self.channels.get(channel)?;
        let Range { start, end } = channel.endpointer.as_ref()?.utterance()?;
        Some(start.max(channel.offset)..end).filter(|range| !range.is_empty())
    }

    /// Whether any channel has a voice that no pause or commit has ended.
    pub fn is_open(&self) -> bool {
        self.channels.iter().any(|channel| channel.endpointer.as_ref().is_some_and(Endpointer::is_open))
    }

    /// That utterance so far, which stays to be cut.
    pub fn peek(&mut self, channel: usize) -> Option<Span> {
        let utterance = self.utterance(channel)?;
        self.channels[channel].peek(utterance)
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
        // A live channel does not wait for the others.
        let own = self.cutting.live.map(|_| channel.offset);
        Some(Span { settled: own.or(self.channels.iter().map(|channel| channel.offset).min())?, ..span })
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
    endpointer: Option<Endpointer>,
    commits: VecDeque<usize>,
    /// What lies before it is cut as if the stream ended there.
    boundary: usize,
    /// That is a commit or the end of the audio, where the caller expects words.
    is_closing: bool,
    /// A span with samples has been cut since the last such place.
    has_voice: bool,
}

impl Channel {
    fn new(cutting: Cutting, index: usize, offset: usize) -> Self {
        let (pending, others) = Default::default();
        Self {
            voice: Voice::new(cutting.detection.clone(), offset),
            echo: None,
            endpointer: cutting.live.map(|endpointing| Endpointer::new(endpointing, index, offset)),
            commits: VecDeque::new(),
            cutting,
            index,
            offset,
            pending,
            others,
            covered: offset,
            boundary: offset,
            is_closing: false,
            has_voice: false,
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
        let mut examined = 0;
        if let Some(endpointer) = &mut self.endpointer {
            while self.boundary <= self.offset {
                let commit = self.commits.front().copied().filter(|commit| *commit <= horizon);
                let limit = commit.unwrap_or(end.min(horizon));
                if let Some(boundary) = endpointer.examine(&mut self.voice, &self.pending, self.offset, limit)
                {
                    (self.boundary, self.is_closing) = (boundary, false);
                } else if commit.is_some() || (ended && end <= horizon) {
                    endpointer.close(&mut self.voice, &self.pending, self.offset, limit);
                    (self.boundary, self.is_closing) = (limit, true);
                    if self.commits.pop_front().is_none() {
                        break;
                    }
                } else {
                    break;
                }
            }
            examined = endpointer.examined();
        }
        if self.boundary > self.offset {
            Some((examined, self.boundary))
        } else if end >= horizon {
            self.is_closing = false;
            Some((horizon, horizon))
        } else {
            self.is_closing = ended;
            (ended && end > self.offset).then_some((usize::MAX, end))
        }
    }

    /// The frames after which stretches of voice are apart. The turns of a call are short, and must not run
    /// together across the other side's.
    fn gap(&self) -> usize {
        FRAMES_PER_SECOND * if self.cutting.split { 1 } else { 2 }
    }

    /// Of the samples before `until`: the channel's own voice, its evidence, and the frames that are only echo.
    fn listen(&mut self, until: usize) -> (Activity, Vec<Evidence>, Vec<bool>) {
        let seen = &self.pending[..until - self.offset];
        self.voice.feed(seen, self.offset);
        let (mut activity, evidence) = self.voice.activity(seen, self.offset, self.gap());
        let mut echo = Vec::new();
        if !self.others.is_empty() && evidence[0] != Evidence::Assumed && activity.voiced.contains(&true) {
            let others = levels(&self.others[..ECHO_LEAD + seen.len()]);
            self.echo = EchoPath::find(&activity.levels, &others).or(self.echo);
            echo = self.echo.map_or(echo, |path| path.frames(&activity.levels, &others));
            for (voiced, echo) in activity.voiced.iter_mut().zip(&mut echo) {
                (*voiced, *echo) = (*voiced && !*echo, *voiced && *echo);
            }
        }
        (activity, evidence, echo)
    }

    fn peek(&mut self, utterance: Range<usize>) -> Option<Span> {
        let (activity, evidence, _) = self.listen(utterance.end);
        let begun = (utterance.start - self.offset) / HOP;
        let voice = (begun..evidence.len()).find(|at| activity.voiced[*at])?;
        let latest = evidence.len().saturating_sub(self.cutting.window / HOP);
        let first = voice.saturating_sub(MARGIN / HOP).max(latest);
        let samples = &self.pending[first * HOP..utterance.end - self.offset];
        let activity = Activity { levels: Vec::new(), voiced: activity.voiced[first..].to_vec() };
        Some(Span {
            channel: self.index,
            offset: self.offset + first * HOP,
            samples: normalised(samples, activity.loudness(samples)?),
            voiced: activity.voiced,
            evidence: evidence[voice],
            settled: utterance.end,
            ..Span::default()
        })
    }

    /// The first span of the samples before `until`.
    fn cut(&mut self, until: usize) -> Span {
        let (mut activity, evidence, mut echo) = self.listen(until);
        // Where the caller expects words and the detector finds none, the model is asked about any likely sound.
        if self.is_closing && !self.has_voice && !activity.voiced.contains(&true) && !echo.contains(&true) {
            activity =
                self.voice.likely_sound(&self.pending[..until - self.offset], self.gap()).unwrap_or(activity);
        }
        let (window, seen, gap) = (self.cutting.window, &self.pending[..until - self.offset], self.gap());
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
                Err(_) if self.cutting.overlap => (window, Some(overlap(&activity.levels, window))),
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
            let loudness = activity.loudness(samples).unwrap_or(amplitude(samples));
            span.voiced = activity.voiced[..frames].to_vec();
            span.evidence = self.voice.weigh(evidence[first], self.offset..self.offset + length);
            if matches!(span.evidence, Evidence::Speech | Evidence::Signal) {
                span.quiet_turns = raise_quiet_turns(&mut muted, &span.voiced, loudness);
            }
            span.samples = normalised(&muted, loudness);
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
        span.closes = self.is_closing && self.offset == until;
        self.has_voice = (self.has_voice || !span.samples.is_empty()) && !span.closes;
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
    let mut middle = levels.len();
    for length in [3 * PAUSE, 2 * PAUSE, PAUSE] {
        if let Some((frame, power)) = quietest(levels, levels.len() * 3 / 5, length) {
            middle = frame;
            // A final "s" is as quiet in these bands as a short pause, and a word that is cut there is written twice.
            if length > PAUSE && power <= QUIET * loud * length as f32 {
                return Ok(middle);
            }
        }
    }
    Err(middle)
}

/// How many samples the next window repeats. It begins at a quiet moment, because Parakeet may write nothing for a
/// window that begins inside a word.
fn overlap(levels: &[f32], window: usize) -> usize {
    let usual = OVERLAP.min(window / 3);
    let start = quietest(&levels[..(window - usual / 2) / HOP], (window - usual * 5 / 4) / HOP, PAUSE);
    start.map_or(usual, |(frame, _)| window - frame * HOP)
}

/// The middle and the power of the quietest stretch of `length` frames, from the frame `first` on.
fn quietest(levels: &[f32], first: usize, length: usize) -> Option<(usize, f32)> {
    let stretches = levels.windows(length).map(|stretch| stretch.iter().sum::<f32>()).enumerate();
    let (start, power) = stretches.skip(first).rev().min_by(|a, b| a.1.total_cmp(&b.1))?;
    Some((start + length / 2, power))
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
