//! When a model that does not know its language, as Parakeet does not, needs a second opinion, and which of the two
//! then stands.

use whisperq_engine::Hypothesis;
use whisperq_protocol::language::Language;

use super::language::SURE;
use super::reading::{Reading, Sentence};
use super::{BRIEF_S, SURELY_NO_SPEECH};
use crate::session::Evidence;
use crate::text_language::{GUESS, is_foreign, may_be_foreign};

/// Parakeet's confidences, in falling order.
mod confidence {
    /// Clear speech in one of its languages is above it, and speech in a language close to one is not.
    pub const CLEAR: f32 = 0.9;
    /// English is above it, even in a meeting, and no language that the model lacks is read as such English.
    pub const USUAL: f32 = 0.8;
    /// Chinese is below it, and so is most noise. Most single words that are right are above it.
    pub const LOST: f32 = 0.6;
    /// Below it a single word is as often noise as speech.
    pub const GUESS: f32 = 0.5;
}

/// Whisper's confidences. Its text is worth having above the first, and below the second it found nothing.
const SECOND_SURE: f32 = 0.5;
const SECOND_GUESS: f32 = 0.2;
/// Seconds of voice. A detection costs little beside so much, and rules out a language close to the text's.
const LONG_S: f64 = 15.0;
/// Seconds of voice. The model may take less for English, whatever the language.
const SHORT_S: f64 = 4.0;
/// Words. Noise does not give so many that a model is sure of.
const SENTENCE: usize = 5;

#[derive(Debug, PartialEq)]
pub enum Choice {
    First,
    Second,
    Neither,
}

pub fn is_lost(reading: &Reading) -> bool {
    reading.confidence < confidence::LOST
}

/// Whether it is long enough to be speech, and yet makes no sense to the model.
pub fn is_nonsense(reading: &Reading) -> bool {
    is_lost(reading)
        && reading.voice_s >= BRIEF_S
        && (reading.evidence == Evidence::Speech || !reading.is_sparse())
}

/// Whether the text, or an unsure part of it, is in another language.
pub fn strays(reading: &Reading, language: Language) -> bool {
    let is_stray = |part: &Sentence| part.confidence < confidence::USUAL && is_foreign(&part.text, language);
    is_foreign(&reading.text, language)
        || reading.sentences.iter().any(is_stray)
        || (reading.voice_s < SHORT_S
            && reading.confidence < confidence::CLEAR
            && may_be_foreign(&reading.text, language))
}

/// Whether a part of the text seems to be in another language than the rest.
pub fn is_uneven(reading: &Reading, language: Language) -> bool {
    let is_nonsense = |part: &Sentence| part.confidence < confidence::GUESS && part.seconds >= BRIEF_S;
    reading
        .sentences
        .iter()
        .any(|part| is_foreign(&part.text, language) || (is_nonsense(part) && !is_lost(reading)))
}

/// `read` is the language of the text, and the confidence in that.
pub fn doubts_language(reading: &Reading, read: (Language, f32), expected: Option<Language>) -> bool {
    if reading.evidence != Evidence::Speech && (reading.text.is_empty() || reading.is_sparse()) {
        return false;
    }
    match expected {
        Some(language) => strays(reading, language) || is_nonsense(reading),
        None if read.0 == Language::ENGLISH => reading.confidence < confidence::USUAL || read.1 < GUESS,
        None => reading.confidence < confidence::CLEAR || read.1 < SURE || reading.voice_s >= LONG_S,
    }
}

/// Whether both models find that a few words are in another language than the expected one.
pub fn agree_on(reading: &Reading, heard: &Hypothesis, expected: Language) -> bool {
    heard.language != expected
        && heard.language_probability >= 0.5
        && reading.confidence >= confidence::USUAL
        && strays(reading, expected)
        && !strays(reading, heard.language)
}

/// Whether the second model's detection stands. It errs on accents, so it needs more against an expected language.
pub fn believes(
    reading: &Reading,
    read: (Language, f32),
    heard: &Hypothesis,
    expected: Option<Language>,
) -> bool {
    let probability = heard.language_probability;
    match expected {
        Some(language) => {
            heard.language == language
                || agree_on(reading, heard, language)
                || (is_nonsense(reading) && probability >= super::language::CLEAR)
        }
        None => {
            heard.language == read.0
                || probability >= if is_lost(reading) || read.1 < SURE { 0.5 } else { SURE }
        }
    }
}

/// The seconds of speech that a detection counts for.
pub fn heard_s(reading: &Reading, heard: &Hypothesis) -> f64 {
    match reading.evidence {
        Evidence::Speech => reading.voice_s,
        Evidence::Faint | Evidence::Blip => reading.voice_s.min(1.0),
        _ => reading.voice_s * f64::from(1.0 - heard.no_speech_prob.unwrap_or(0.0)),
    }
}

pub fn doubts_text(first: &Reading, language: Language) -> bool {
    match first.evidence {
        // Nothing is dropped then, so only the language is in question.
        Evidence::Assumed => strays(first, language),
        _ if first.is_hum() && first.confidence < confidence::USUAL => true,
        Evidence::Speech => {
            is_lost(first) || first.is_sparse() || first.is_shouted() || strays(first, language)
        }
        // The model writes nothing for most noise, but also for some chanting and singing.
        _ if first.text.is_empty() => first.evidence == Evidence::Faint && first.voice_s >= BRIEF_S,
        _ => {
            first.confidence < confidence::USUAL
                || first.is_sparse()
                || first.is_shouted()
                || strays(first, language)
        }
    }
}

/// For text that is doubted. Without a `second`, the first model's own confidence decides.
pub fn choose(first: &Reading, second: Option<&Reading>, language: Language) -> Choice {
    let is_voice = matches!(first.evidence, Evidence::Assumed | Evidence::Speech);
    let is_sentence = |reading: &Reading| reading.words().len() >= SENTENCE && !reading.is_sparse();
    // Text of this much speech is never dropped for being unsure.
    let is_speech = first.evidence == Evidence::Assumed
        || (first.is_kept
            && first.voice_s >= BRIEF_S
            && !first.is_hum()
            && (is_voice || (is_sentence(first) && !is_lost(first))));
    let least = match first.evidence {
        Evidence::Faint => confidence::USUAL,
        Evidence::Signal => confidence::LOST,
        _ => confidence::GUESS,
    };
    let is_word = first.confidence >= least && !first.is_shouted() && !first.is_sparse() && !first.is_hum();
    let Some(second) = second else {
        let is_guess = is_voice && first.is_kept && !first.is_shouted();
        return if is_speech || is_word || is_guess { Choice::First } else { Choice::Neither };
    };
    let hears_words = second.no_speech < SURELY_NO_SPEECH && !second.is_shouted();
    let is_better = if strays(first, language) {
        is_speech || is_voice || is_word
    } else {
        // Whisper is the worse of the two at a single word.
        let has_more = first.text.is_empty() || second.words().len() > 1;
        let own = if first.is_sparse() && is_sentence(second) { 0.0 } else { first.confidence };
        let is_surer = second.confidence
            > own.max(if is_voice && first.voice_s < BRIEF_S { SECOND_GUESS } else { SECOND_SURE });
        has_more && is_surer && (is_voice || is_sentence(second))
    };
    let is_confirmed = !first.is_hum() || second.confidence >= SECOND_GUESS;
    let agree = first.words() == second.words() && !first.text.is_empty() && !first.is_sparse();
    if agree && hears_words && (first.evidence != Evidence::Faint || second.confidence >= SECOND_GUESS) {
        Choice::First
    } else if second.is_kept && is_better {
        Choice::Second
    } else if is_speech || (hears_words && (is_word || (is_voice && !first.is_shouted() && is_confirmed))) {
        Choice::First
    } else {
        Choice::Neither
    }
}
