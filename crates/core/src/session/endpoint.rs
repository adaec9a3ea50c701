//! Finds where the utterances of one live channel begin and end, as its samples come.

use std::ops::Range;

use whisperq_audio::vad::HOP;
use whisperq_protocol::SAMPLE_RATE;

use super::cut::{FRAMES_PER_SECOND, SCRAP};
use super::voice::{Evidence, Voice};

/// The latest samples are examined this often.
pub const STRIDE: usize = 4 * HOP;
/// The detector reads this much before a pause, to know the voice that ended there.
const CONTEXT: usize = 2 * SAMPLE_RATE;
/// A word may have begun this long before the detector knows it, so the end of a pause goes with what follows.
const LEAD: usize = SAMPLE_RATE * 4 / 10;

#[derive(Clone, Copy)]
pub struct Endpointing {
    /// Speech has stopped after this many samples without a voice.
    pub pause: usize,
    /// That also ends its span. Otherwise only a commit or the longest window does.
    pub cuts: bool,
}

/// Positions are in samples from the start of the audio.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Speech {
    pub channel: usize,
    pub at: usize,
    pub started: bool,
}

pub struct Endpointer {
    endpointing: Endpointing,
    channel: usize,
    examined: usize,
    /// From the start of the speech that is going on to its latest voice.
    speech: Option<Range<usize>>,
    /// Its start has been reported. That of a faint voice is not, since most are noise.
    is_announced: bool,
    /// Where the first speech since the last boundary began.
    open_since: Option<usize>,
    /// A voice before this has been reported.
    reported: usize,
    pub found: Vec<Speech>,
}

impl Endpointer {
    pub fn new(endpointing: Endpointing, channel: usize, offset: usize) -> Self {
        Self {
            endpointing,
            channel,
            examined: offset,
            speech: None,
            is_announced: false,
            open_since: None,
            reported: offset,
            found: Vec::new(),
        }
    }

    pub fn examined(&self) -> usize {
        self.examined
    }

    /// Whether a voice has begun since the last boundary.
    pub fn is_open(&self) -> bool {
        self.open_since.is_some()
    }

    /// `None` between utterances, and well into the pause that may end one.
    pub fn utterance(&self) -> Option<Range<usize>> {
        self.speech.as_ref().filter(|speech| self.examined < speech.end + LEAD / 2)?;
        Some(self.open_since?..self.examined)
    }

    /// Reads on towards `limit`, and stops at the first place at which a span should end. `pending` has the
    /// samples from `offset` on.
    pub fn examine(
        &mut self,
        voice: &mut Voice,
        pending: &[f32],
        offset: usize,
        limit: usize,
    ) -> Option<usize> {
        let Endpointing { pause, cuts } = self.endpointing;
        while self.examined + STRIDE <= limit {
            self.read_to(self.examined + STRIDE, voice, pending, offset);
            if self.speech.as_ref().is_some_and(|speech| self.examined - speech.end >= pause) {
                self.stop();
                if cuts {
                    self.open_since = None;
                    return Some(self.examined - LEAD.min(pause * 2 / 5));
                }
            }
            // Silence is let go too, but for its end, where a voice may be beginning.
            if self.open_since.is_none() && self.examined >= offset + CONTEXT + pause {
                return Some(self.examined - SCRAP);
            }
        }
        None
    }

    /// The utterance ends at `limit`, whatever is being said.
    pub fn close(&mut self, voice: &mut Voice, pending: &[f32], offset: usize, limit: usize) {
        if limit > self.examined {
            self.read_to(limit, voice, pending, offset);
        }
        self.speech.iter_mut().for_each(|speech| speech.end = speech.end.min(limit).max(speech.start));
        self.stop();
        self.open_since = None;
    }

    fn read_to(&mut self, end: usize, voice: &mut Voice, pending: &[f32], offset: usize) {
        self.examined = end;
        let seen = &pending[..end.saturating_sub(offset)];
        let latest = &seen[seen.len().saturating_sub(CONTEXT + self.endpointing.pause)..];
        let first = offset + seen.len() - latest.len();
        voice.feed(seen, offset);
        let (activity, evidence) = voice.voiced(latest, first, FRAMES_PER_SECOND);
        let place = |frame: usize| first + frame * HOP;
        let new =
            || (0..evidence.len()).filter(|frame| activity.voiced[*frame] && place(*frame) >= self.reported);
        let Some((start, last)) = new().next().map(place).zip(new().next_back().map(place)) else { return };
        let sure = new().find(|frame| evidence[*frame] != Evidence::Faint).filter(|_| !self.is_announced);
        self.found.extend(sure.map(|frame| Speech {
            channel: self.channel,
            at: place(frame),
            started: true,
        }));
        self.is_announced |= sure.is_some();
        let last = end.min(last + HOP);
        let speech = self.speech.get_or_insert(start..last);
        speech.end = speech.end.max(last);
        self.open_since.get_or_insert(start);
    }

    fn stop(&mut self) {
        if let Some(speech) = self.speech.take() {
            let stopped = Speech { channel: self.channel, at: speech.end, started: false };
            self.found.extend(std::mem::take(&mut self.is_announced).then_some(stopped));
            self.reported = speech.end;
        }
    }
}
