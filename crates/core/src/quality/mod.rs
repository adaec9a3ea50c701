//! Every rule that doubts, retries or drops text.
//!
//! The rules apply in this order:
//!
//! 1. `fallback`: the engine decodes a window again if the text loops, is unsure or ends too soon.
//! 2. `judge`, here: a whole hypothesis is dropped if nobody said it.
//! 3. `coverage`: a span is decoded again in halves if its text is too short for the voice in it.
//! 4. `text`: markers and loops are removed from the words that remain.
//!
//! A rule does not apply where the engine reports its evidence as unknown.

pub mod coverage;
mod fallback;
#[cfg(test)]
mod tests;
pub mod text;

use whisperq_engine::Hypothesis;

pub use fallback::Ladder;

/// Tokens a second, in rising order.
mod rate {
    /// Fewer in a second of voice suggest music, which gets a "Thank you." for a whole window.
    pub const INVENTED: f64 = 0.8;
    /// Speech rarely has fewer over a whole window, pauses included.
    pub const SPARSE: f64 = 1.5;
    /// Only real speech gives this many in a second of voice.
    pub const FLUENT: f64 = 0.7 * SLOW_SPEECH;
    pub const SLOW_SPEECH: f64 = 3.0;
    pub const SPEECH: f64 = 4.0;
    /// No script needs more for fast speech.
    pub const RUNAWAY: f64 = 50.0;
}

/// Mean log probabilities, in falling order.
mod logprob {
    /// Short text that the model makes up is below it.
    pub const SUSPECT: f32 = -0.3;
    /// Sparse text below it is dropped.
    pub const DOUBTFUL: f32 = -0.6;
    /// Whisper's own threshold for a fallback.
    pub const UNSURE: f32 = -1.0;
    /// Even speech deep in noise stays above it.
    pub const GIBBERISH: f32 = -2.0;
}

/// Whisper's own threshold for `no_speech_prob`.
const NO_SPEECH: f32 = 0.6;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Accept,
    Drop(Reason),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Reason {
    /// The model is unsure of its text and finds no speech. Its `resume_at` means nothing either.
    NoSpeech,
    /// The text is what the model makes up for music or noise.
    Invented,
}

/// `voice_s` is the time that may hold a voice. It is `None` with voice detection off, when only the
/// model's own verdict counts.
pub fn judge(hypothesis: &Hypothesis, voice_s: Option<f64>) -> Verdict {
    if has_no_speech(hypothesis) {
        Verdict::Drop(Reason::NoSpeech)
    } else if voice_s.is_some_and(|voice_s| is_invented(hypothesis, voice_s)) {
        Verdict::Drop(Reason::Invented)
    } else {
        Verdict::Accept
    }
}

/// The seconds of sure speech that a hypothesis is worth in a vote on the language. Sound that gives few
/// words counts for little, however long it is.
pub fn language_evidence(hypothesis: &Hypothesis) -> f64 {
    let probability = hypothesis.language_probability * (1.0 - hypothesis.no_speech_prob.unwrap_or(0.0));
    hypothesis.tokens().count() as f64 / rate::SPEECH * f64::from(probability).powi(2)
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

fn is_invented(hypothesis: &Hypothesis, voice_s: f64) -> bool {
    let (confidence, no_speech) = (text_logprob(hypothesis), hypothesis.no_speech_prob.unwrap_or(0.0));
    confidence < logprob::GIBBERISH
        || (is_sparse(hypothesis, voice_s) && (confidence < logprob::DOUBTFUL || no_speech > NO_SPEECH / 2.0))
        || (is_suspect(hypothesis) && no_speech > NO_SPEECH)
}

fn is_sparse(hypothesis: &Hypothesis, voice_s: f64) -> bool {
    (hypothesis.tokens().count() as f64) < rate::INVENTED * voice_s
}

/// Whether the text is short and unsure.
fn is_suspect(hypothesis: &Hypothesis) -> bool {
    hypothesis.tokens().count() < 12 && text_logprob(hypothesis) < logprob::SUSPECT
}

/// The mean over the text tokens, which every engine reports.
fn text_logprob(hypothesis: &Hypothesis) -> f32 {
    let total: f32 = hypothesis.tokens().map(|token| token.probability.ln()).sum();
    total / hypothesis.tokens().count().max(1) as f32
}
