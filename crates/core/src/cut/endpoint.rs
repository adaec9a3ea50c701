//! Finds where the utterances of one live channel begin and end. Positions count samples from the start of the audio.

use std::collections::VecDeque;
use std::ops::Range;

use whisperq_audio::vad::HOP;
use whisperq_protocol::SAMPLE_RATE;

use super::limit::{LOOKAHEAD, Limit, MIN_SILENCE};
use crate::data::{Buffer, Evidence, VoiceActivity};

/// The latest samples are examined this often.
pub const STRIDE: usize = 4 * HOP;
/// The detector reads this much before a pause, to know the voice that ended there.
const CONTEXT: usize = 2 * SAMPLE_RATE;
/// A word may have begun this long before the detector knows it, so the end of a pause goes with what follows.
const LEAD: usize = SAMPLE_RATE * 4 / 10;

#[derive(Clone, Copy, Default)]
pub struct Endpointing {
    /// Speech has stopped after this many samples without a voice.
    pub pause: usize,
    /// Such a pause ends the span. Otherwise only a commit or the longest window does.
    pub cuts: bool,
}

/// A start or an end of speech.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Speech {
    pub at: usize,
    pub started: bool,
}

#[derive(Default)]
pub struct Endpointer {
    endpointing: Endpointing,
    examined: usize,
    /// The latest place at which a span must end.
    boundary: Limit,
    /// From the start of the speech that is going on to its latest voice.
    speech: Option<Range<usize>>,
    /// The start of `speech` is in `found`. A faint voice is not announced, since most are noise.
    is_announced: bool,
    /// Where the first speech since `boundary` began.
    pub open_since: Option<usize>,
    /// Where the latest speech stopped.
    stopped: usize,
    /// Positions at which the caller ends the utterance, in order.
    pub commits: VecDeque<usize>,
    /// For the caller to take.
    pub found: Vec<Speech>,
}

impl Endpointer {
    pub fn new(endpointing: Endpointing, offset: usize) -> Self {
        Self { endpointing, examined: offset, ..Self::default() }
    }

    /// `None` between utterances, and well into the pause that may end one.
    pub fn utterance(&self) -> Option<Range<usize>> {
        self.speech.as_ref().filter(|speech| self.examined < speech.end + LEAD / 2)?;
        Some(self.open_since?..self.examined)
    }

    /// The next pause, commit or end of the audio within a window's reach. `detect` gives the voice in a range.
    pub fn limit(
        &mut self,
        audio: &Buffer,
        window: usize,
        ended: bool,
        mut detect: impl FnMut(Range<usize>) -> VoiceActivity,
    ) -> Option<Limit> {
        let horizon = audio.offset + window + LOOKAHEAD;
        let context = CONTEXT + self.endpointing.pause;
        let mut detect_to = |end: usize| detect(end.saturating_sub(context).max(audio.offset)..end);
        while self.boundary.until <= audio.offset {
            let commit = self.commits.front().copied().filter(|commit| *commit <= horizon);
            let until = commit.unwrap_or(audio.end().min(horizon));
            if self.examined + STRIDE <= until {
                self.observe(&detect_to(self.examined + STRIDE));
                self.end_at_pause(audio.offset);
            } else if commit.is_some() || (ended && audio.end() <= horizon) {
                if until > self.examined {
                    self.observe(&detect_to(until));
                }
                self.close(until);
                if self.commits.pop_front().is_none() {
                    break;
                }
            } else {
                break;
            }
        }
        Some(self.boundary).filter(|boundary| boundary.until > audio.offset)
    }

    fn observe(&mut self, voice: &VoiceActivity) {
        self.examined = voice.range.end;
        let position = |frame: usize| voice.range.start + frame * HOP;
        let is_new = |frame: &usize| voice.frames.voiced[*frame] && position(*frame) >= self.stopped;
        let new: Vec<usize> = (0..voice.evidence.len()).filter(is_new).collect();
        let Some((&first, &last)) = new.first().zip(new.last()) else { return };
        if !self.is_announced
            && let Some(sure) = new.iter().find(|frame| voice.evidence[**frame] != Evidence::Faint)
        {
            self.found.push(Speech { at: position(*sure), started: true });
            self.is_announced = true;
        }
        let end = self.examined.min(position(last + 1));
        let speech = self.speech.get_or_insert(position(first)..end);
        speech.end = speech.end.max(end);
        self.open_since.get_or_insert(position(first));
    }

    fn end_at_pause(&mut self, offset: usize) {
        let Endpointing { pause, cuts } = self.endpointing;
        if self.speech.as_ref().is_some_and(|speech| self.examined - speech.end >= pause) {
            self.stop();
            if cuts {
                return self.end_span(self.examined - LEAD.min(pause * 2 / 5), false);
            }
        }
        // Silence is cut off too, but for its end, where a voice may be beginning.
        if self.open_since.is_none() && self.examined >= offset + CONTEXT + pause {
            self.end_span(self.examined - MIN_SILENCE, false);
        }
    }

    /// Ends the utterance, whatever is being said.
    fn close(&mut self, at: usize) {
        self.speech.iter_mut().for_each(|speech| speech.end = speech.end.min(at).max(speech.start));
        self.stop();
        self.end_span(at, true);
    }

    fn end_span(&mut self, until: usize, closes: bool) {
        self.boundary = Limit { until, closes, known_at: self.examined };
        self.open_since = None;
    }

    fn stop(&mut self) {
        if let Some(speech) = self.speech.take() {
            let stopped = Speech { at: speech.end, started: false };
            self.found.extend(std::mem::take(&mut self.is_announced).then_some(stopped));
            self.stopped = speech.end;
        }
    }
}
