//! Every rule that doubts, retries or drops text.
//!
//! The rules apply in this order:
//!
//! 1. `fallback`: the engine decodes a window again if the text loops, is unsure or may leave words out.
//! 2. `judge`, here: a whole hypothesis is dropped if nobody said it.
//! 3. `opinion`: Parakeet's text, as a `reading`, gets a second model's opinion if its language or its words are in doubt.
//! 4. `language`: a span is decoded again by utterances if it may hold two languages.
//! 5. `coverage`: a span is decoded again in halves if its text is too short for the voice in it, and then
//!    any voice that lies between its segments.
//! 6. `text`: markers, babble and loops are removed from the words that remain.
//!
//! A rule does not apply where the engine reports its evidence as unknown.

pub mod coverage;
mod fallback;
pub mod language;
pub mod opinion;
pub mod reading;
#[cfg(test)]
mod tests;
pub mod text;

use std::collections::HashSet;

use whisperq_model::Hypothesis;

use crate::session::Evidence;
pub use fallback::{Draft, Ladder};

/// Tokens a second, in rising order.
mod rate {
    /// Fewer in a second of voice suggest music, which gets a "Thank you." for a whole window.
    pub const INVENTED: f64 = 0.8;
    /// Speech rarely has fewer over a whole window, pauses included.
    pub const SPARSE: f64 = 1.5;
    /// Only real speech gives this many in a second of voice.
    pub const FLUENT: f64 = 0.7 * SLOW_SPEECH;
    pub const SLOW_SPEECH: f64 = 3.0;
    /// Most speech has more in a second of voice.
    pub const THIN: f64 = 3.4;
    /// Nobody repeats words faster.
    pub const FAST_SPEECH: f64 = 8.0;
    /// No script needs more for fast speech.
    pub const RUNAWAY: f64 = 50.0;
}

/// Mean log probabilities, in falling order.
mod logprob {
    /// Short text that the model makes up is below it.
    pub const SUSPECT: f32 = -0.3;
    /// Sparse text below it is dropped.
    pub const DOUBTFUL: f32 = -0.6;
    /// Short text for a faint voice below it is dropped.
    pub const FAINT: f32 = -0.8;
    /// Whisper's own threshold for a fallback.
    pub const UNSURE: f32 = -1.0;
    /// Even speech deep in noise stays above it.
    pub const GIBBERISH: f32 = -2.0;
}

/// Whisper's own threshold for `no_speech_prob`.
const NO_SPEECH: f32 = 0.6;
/// A bare word gets more than that, but less than this; `digits/` would notice.
const SURELY_NO_SPEECH: f32 = 0.75;
/// Seconds of voice. The trained detector is seldom mistaken for longer.
const BRIEF_S: f64 = 1.5;
/// Tokens. What the model makes up for noise is shorter.
const SENTENCE: usize = 12;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Accept,
    /// The model is unsure of its text and finds no speech. Its `resume_at` means nothing either.
    NoSpeech,
    /// The text is what the model makes up for music or noise.
    Invented,
}

/// `voice_s` is the time that may hold a voice. The surer the detector, the less the model's doubt counts.
pub fn judge(hypothesis: &Hypothesis, evidence: Evidence, voice_s: f64) -> Verdict {
    let (confidence, no_speech) = (text_logprob(hypothesis), hypothesis.no_speech_prob.unwrap_or(0.0));
    let is_invented = match evidence {
        Evidence::Assumed => return Verdict::Accept,
        _ if has_no_speech(hypothesis) && (evidence != Evidence::Speech || voice_s < BRIEF_S) => {
            return Verdict::NoSpeech;
        }
        // Music gets a "Thank you." for a whole window.
        Evidence::Signal => {
            (is_sparse(hypothesis, voice_s)
                && (confidence < logprob::DOUBTFUL || no_speech > NO_SPEECH / 2.0))
                || (is_suspect(hypothesis) && no_speech > NO_SPEECH)
        }
        // A voice gives a sentence, and noise a word or two, over and over.
        Evidence::Faint | Evidence::Blip => {
            let distinct = hypothesis.tokens().map(|token| token.id).collect::<HashSet<_>>().len();
            let (least, most) = if distinct < SENTENCE {
                (logprob::FAINT, NO_SPEECH - 0.1)
            } else {
                (logprob::UNSURE, NO_SPEECH)
            };
            let is_clear_word = voice_s < BRIEF_S && confidence > logprob::DOUBTFUL;
            ((distinct as f64) < voice_s.max(5.0) && !is_clear_word) || confidence < least || no_speech > most
        }
        // The detector takes some sneezes and barks for a word. No temperature makes the model sure of them.
        Evidence::Speech => {
            let is_unsure =
                hypothesis.decode.map_or(confidence, |decode| decode.avg_logprob) < logprob::UNSURE;
            voice_s < BRIEF_S
                && (is_unsure || (confidence < logprob::SUSPECT && no_speech > SURELY_NO_SPEECH))
        }
    };
    if is_invented || confidence < logprob::GIBBERISH { Verdict::Invented } else { Verdict::Accept }
}

/// Whether the text was cut off at the token limit, with no place to resume from.
pub fn is_incomplete(hypothesis: &Hypothesis) -> bool {
    hypothesis.resume_at.is_none() && hypothesis.decode.is_some_and(|decode| decode.end_logprob.is_none())
}

/// `no_speech_prob` alone is high for much quiet speech, so the model must be unsure too.
fn has_no_speech(hypothesis: &Hypothesis) -> bool {
    hypothesis.decode.is_some_and(|decode| decode.avg_logprob < logprob::UNSURE)
        && hypothesis.no_speech_prob.is_some_and(|probability| probability > NO_SPEECH)
}

fn is_sparse(hypothesis: &Hypothesis, voice_s: f64) -> bool {
    (hypothesis.tokens().count() as f64) < rate::INVENTED * voice_s
}

/// Whether the text is short and unsure.
fn is_suspect(hypothesis: &Hypothesis) -> bool {
    hypothesis.tokens().count() < SENTENCE && text_logprob(hypothesis) < logprob::SUSPECT
}

/// The mean over the text tokens, which every engine reports.
fn text_logprob(hypothesis: &Hypothesis) -> f32 {
    let total: f32 = hypothesis.tokens().map(|token| token.probability.ln()).sum();
    total / hypothesis.tokens().count().max(1) as f32
}
