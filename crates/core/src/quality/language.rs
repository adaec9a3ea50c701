//! When a detected language can be believed, and when a window may hold two.

use whisperq_model::Segment;

use super::{coverage, logprob, rate};
use crate::data::{Pass, Span};

/// Probabilities of a detected language. Clear speech in a single language is above `HESITANT`.
pub const SURE: f32 = 0.8;
pub const CLEAR: f32 = 0.9;
pub const HESITANT: f32 = 0.97;

/// The seconds of speech that passes count for. Sound that gives few words counts for little, however long
/// it is.
pub fn speech_s(span: &Span, passes: &[Pass]) -> f64 {
    let seconds = |pass: &Pass| {
        span.voice_in(pass.range.clone()).min(pass.hypothesis.tokens().count() as f64 / rate::FLUENT)
    };
    passes.iter().filter(|pass| pass.kept).map(seconds).sum()
}

/// Detection errs on a few words, and on accents and noise.
pub fn is_sure(probability: f32, speech_s: f64) -> bool {
    probability >= SURE && speech_s >= 1.5
}

/// Whether a live utterance is in the detected language, though it may be too short to change the stream's.
pub fn is_clear(probability: f32, speech_s: f64) -> bool {
    is_sure(probability, speech_s) || (probability >= CLEAR && speech_s >= 0.7)
}

/// With two languages in a window, Whisper hesitates between them, or drops or garbles the second.
pub fn may_be_mixed(span: &Span, passes: &[Pass]) -> bool {
    let is_garbled = |segment: &Segment| {
        let total: f32 = segment.tokens.iter().map(|token| token.probability.ln()).sum();
        segment.tokens.len() >= 5 && total < logprob::DOUBTFUL * segment.tokens.len() as f32
    };
    let is_doubted = |pass: &Pass| {
        pass.hypothesis.language_probability < HESITANT || pass.hypothesis.segments.iter().any(is_garbled)
    };
    let whole = 0..span.samples.len();
    // More passes than one mean that the model stopped early.
    passes.len() > 1
        || passes.iter().any(is_doubted)
        || coverage::leaves_voice_out(span, &whole, passes)
        || !coverage::gaps(span, whole, passes).is_empty()
}
