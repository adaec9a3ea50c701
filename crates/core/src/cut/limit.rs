//! How much of a channel's audio the next cut looks at.

use whisperq_protocol::SAMPLE_RATE;

use crate::data::Buffer;

/// Samples read beyond a window's end, to see how speech goes on.
pub const LOOKAHEAD: usize = 3 * SAMPLE_RATE;
/// Fewer samples of silence, beyond the margin around a voice, are not worth a cut.
pub const MIN_SILENCE: usize = SAMPLE_RATE;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Limit {
    /// The audio is cut as if it ended at this position.
    pub until: usize,
    /// `until` is a commit or the end of the audio, where the caller expects words.
    pub closes: bool,
    /// The position at which the limit became known. It orders the spans of several channels.
    pub known_at: usize,
}

impl Limit {
    /// The limit that makes a span as long as it can be. `None` until there is that much audio.
    pub fn longest(audio: &Buffer, window: usize, ended: bool) -> Option<Self> {
        let horizon = audio.offset + window + LOOKAHEAD;
        if audio.end() >= horizon {
            return Some(Self { until: horizon, closes: false, known_at: horizon });
        }
        let end = Self { until: audio.end(), closes: true, known_at: usize::MAX };
        (ended && !audio.samples.is_empty()).then_some(end)
    }
}
