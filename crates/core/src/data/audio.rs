//! One channel's samples and the voice in them. Positions count samples from the start of the audio.

use std::ops::Range;

use whisperq_audio::echo::MAX_DELAY;
use whisperq_audio::vad::{Activity, HOP};
use whisperq_protocol::SAMPLE_RATE;

pub const FRAMES_PER_SECOND: usize = SAMPLE_RATE / HOP;
/// The shortest word, 0.19 s. A shorter voice is a blip.
pub const MIN_WORD_FRAMES: usize = 12;
/// The samples by which an echo can follow its source.
pub const ECHO_LEAD: usize = MAX_DELAY * HOP;

/// The samples of one channel that are still to be cut.
#[derive(Default)]
pub struct Buffer {
    pub channel: usize,
    /// The position of `samples`.
    pub offset: usize,
    pub samples: Vec<f32>,
    /// The sum of the other channels, from `ECHO_LEAD` before `offset`. Empty if there are none.
    pub others: Vec<f32>,
    /// The samples before this position are also in the previous span.
    pub shared_until: usize,
}

impl Buffer {
    pub fn end(&self) -> usize {
        self.offset + self.samples.len()
    }

    pub fn get(&self, range: &Range<usize>) -> &[f32] {
        &self.samples[range.start - self.offset..range.end - self.offset]
    }
}

/// What the voice detector found in a range of one channel. The lists have an entry for each frame of `HOP` samples.
pub struct VoiceActivity {
    pub range: Range<usize>,
    pub frames: Activity,
    pub evidence: Vec<Evidence>,
    /// Frames whose voice is only another channel's echo, and which are not marked as voiced. May be empty.
    pub echo: Vec<bool>,
    /// Frames in which the trained detector finds not even a faint voice. Empty without that detector.
    pub voiceless: Vec<bool>,
    /// Where the trained detector first finds speech likely, however briefly.
    pub first_onset: Option<usize>,
}

/// How well it is known that a span holds speech.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Evidence {
    /// Detection is off.
    Assumed,
    /// The signal detector found something.
    #[default]
    Signal,
    /// The trained detector doubts that it is a voice.
    Faint,
    /// The trained detector finds a voice, but one too short for most words.
    Blip,
    Speech,
}

impl Evidence {
    /// Whether the trained detector ran, and found no clear speech.
    pub fn is_weak(self) -> bool {
        matches!(self, Self::Faint | Self::Blip)
    }
}
