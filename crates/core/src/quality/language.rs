//! When a detected language can be believed, and when a window may hold two.

use whisperq_engine::Segment;

use super::{coverage, logprob, rate};
use crate::session::{Evidence, Pass, Span};

/// Probabilities of a language. Clear speech in one is above the second.
const SURE: f32 = 0.8;
const HESITANT: f32 = 0.97;

/// The seconds of speech that passes count for. Sound that gives few words counts for little, however long
/// it is.
pub fn speech_s(span: &Span, passes: &[Pass]) -> f64 {
    let seconds = |pass: &Pass| {
        span.voice_in(pass.range.clone()).min(pass.hypothesis.tokens().count() as f64 / rate::FLUENT)
    };
    passes.iter().filter(|pass| pass.kept).map(seconds).sum()
}

/// `speech_s` for a pass that only detected its language.
pub fn unwritten_speech_s(span: &Span, pass: &Pass) -> f64 {
    let voice = span.voice_in(pass.range.clone());
    match span.evidence {
        Evidence::Speech => voice,
        Evidence::Faint => voice.min(1.0),
        _ => voice * f64::from(1.0 - pass.hypothesis.no_speech_prob.unwrap_or(0.0)),
    }
}

pub fn hesitates(probability: f32) -> bool {
    probability < HESITANT
}

/// Detection errs on a few words, and on accents and noise.
pub fn is_sure(probability: f32, speech_s: f64) -> bool {
    probability >= SURE && speech_s >= 1.5
}

/// With two languages in a window, Whisper hesitates between them, or drops or garbles the second.
pub fn may_be_mixed(span: &Span, passes: &[Pass]) -> bool {
    let is_garbled = |segment: &Segment| {
        let total: f32 = segment.tokens.iter().map(|token| token.probability.ln()).sum();
        segment.tokens.len() >= 5 && total < logprob::DOUBTFUL * segment.tokens.len() as f32
    };
    let is_doubted = |pass: &Pass| {
        hesitates(pass.hypothesis.language_probability) || pass.hypothesis.segments.iter().any(is_garbled)
    };
    let whole = 0..span.samples.len();
    // More passes than one mean that the model stopped early.
    passes.len() > 1
        || passes.iter().any(is_doubted)
        || coverage::leaves_voice_out(span, &whole, passes)
        || !coverage::gaps(span, whole, passes).is_empty()
}
