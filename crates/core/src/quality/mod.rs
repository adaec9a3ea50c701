//! Every rule that doubts, retries or drops text.
//!
//! The rules apply in this order:
//!
//! 1. `fallback`: the engine decodes a window again if the text loops, is unsure or may leave words out.
//! 2. `judge`, here: a whole hypothesis is dropped if nobody said it.
//! 3. `opinion`: Parakeet's text, as a `candidate`, gets a second opinion if its language or its words are in doubt.
//! 4. `language`: a span is decoded again by utterances if it may hold two languages.
//! 5. `coverage`: a span is decoded again in halves if its text is too short for the voice in it, and then
//!    any voice that lies between its segments.
//! 6. `text`: markers, babble and loops are removed from the words that remain.
//!
//! A rule does not apply where the engine reports its evidence as unknown.

mod candidate;
pub mod coverage;
mod fallback;
pub mod language;
pub mod opinion;
#[cfg(test)]
mod tests;
pub mod text;

use std::collections::HashSet;

use whisperq_model::Hypothesis;

use crate::data::Evidence;
pub use candidate::Candidate;
pub use fallback::{Ladder, SingleAttempt};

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
    /// Separates short text that the model makes up from real words.
    pub const SUSPECT: f32 = -0.3;
    /// Sparse text below this value is dropped.
    pub const DOUBTFUL: f32 = -0.6;
    /// Short text for a faint voice below this value is dropped.
    pub const FAINT: f32 = -0.8;
    /// Whisper's own threshold for a fallback.
    pub const UNSURE: f32 = -1.0;
    /// Even speech deep in noise stays above this value.
    pub const GIBBERISH: f32 = -2.0;
}

/// Whisper's own threshold for `no_speech_prob`.
const NO_SPEECH: f32 = 0.6;
/// A single spoken word gets more than `NO_SPEECH`, but less than this. The `digits/` set would notice a change.
const SURELY_NO_SPEECH: f32 = 0.75;
/// The trained detector seldom mistakes noise for a voice for more than this many seconds.
const BRIEF_S: f64 = 1.5;
/// What the model makes up for noise has fewer tokens than this.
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
    let confidence = text_logprob(hypothesis);
    let no_speech = hypothesis.no_speech_prob.unwrap_or(0.0);
    let is_invented = match evidence {
        Evidence::Assumed => return Verdict::Accept,
        _ if has_no_speech(hypothesis) && (evidence != Evidence::Speech || voice_s < BRIEF_S) => {
            return Verdict::NoSpeech;
        }
        // Music gets a "Thank you." for a whole window.
        Evidence::Signal => {
            let is_doubted = confidence < logprob::DOUBTFUL || no_speech > NO_SPEECH / 2.0;
            let is_suspect = hypothesis.tokens().count() < SENTENCE && confidence < logprob::SUSPECT;
            (is_sparse(hypothesis, voice_s) && is_doubted) || (is_suspect && no_speech > NO_SPEECH)
        }
        // A voice gives a sentence, and noise a word or two, over and over.
        Evidence::Faint | Evidence::Blip => {
            let distinct = hypothesis.tokens().map(|token| token.id).collect::<HashSet<_>>().len();
            let least = if distinct < SENTENCE { logprob::FAINT } else { logprob::UNSURE };
            let most = if distinct < SENTENCE { NO_SPEECH - 0.1 } else { NO_SPEECH };
            let is_clear_word = voice_s < BRIEF_S && confidence > logprob::DOUBTFUL;
            ((distinct as f64) < voice_s.max(5.0) && !is_clear_word) || confidence < least || no_speech > most
        }
        // The detector takes some sneezes and barks for a word. No temperature makes the model sure of them.
        Evidence::Speech => {
            let is_unsure = hypothesis.decode.map_or(confidence, |it| it.avg_logprob) < logprob::UNSURE;
            let is_noise = confidence < logprob::SUSPECT && no_speech > SURELY_NO_SPEECH;
            voice_s < BRIEF_S && (is_unsure || is_noise)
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

/// The mean log probability of the text tokens, which every engine reports.
fn text_logprob(hypothesis: &Hypothesis) -> f32 {
    let total: f32 = hypothesis.tokens().map(|token| token.probability.ln()).sum();
    total / hypothesis.tokens().count().max(1) as f32
}
