//! When a model that does not know its language, as Parakeet does not, needs a second opinion, and which of the two
//! then stands.

use whisperq_model::Hypothesis;
use whisperq_protocol::language::Language;

use super::language::{CLEAR, HESITANT, SURE};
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
/// Whisper's `no_speech_prob` is above it for all noise that the trained detector doubts, and below it for chanting.
const SPEECH: f32 = 0.25;
/// A language with this probability is likelier than all the others together.
const LIKELY: f32 = 0.5;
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

/// Whether it is long enough to be speech, and yet makes no sense to the model. It is fairly sure of some languages
/// that it lacks, such as Arabic, but their text then reads as none.
pub fn is_nonsense(reading: &Reading, read: (Language, f32)) -> bool {
    let is_speech = reading.voice_s >= BRIEF_S && !may_be_noise(reading);
    let is_unreadable =
        reading.voice_s >= 2.0 * BRIEF_S && reading.confidence < confidence::USUAL && read.1 < SURE;
    is_speech && (is_lost(reading) || is_unreadable)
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

fn may_be_noise(reading: &Reading) -> bool {
    reading.evidence != Evidence::Speech && (reading.text.is_empty() || reading.is_sparse())
}

/// `read` is the language of the text, and the confidence in that.
pub fn doubts_language(reading: &Reading, read: (Language, f32), expected: Option<Language>) -> bool {
    // Without the trained detector, few words may as well be speech in a language that the model lacks.
    let may_be_speech = !reading.evidence.is_weak() && reading.voice_s >= BRIEF_S;
    if may_be_noise(reading) {
        return may_be_speech && (expected.is_none() || is_lost(reading));
    }
    match expected {
        Some(language) => strays(reading, language) || is_nonsense(reading, read),
        None if read.0 == Language::ENGLISH => reading.confidence < confidence::USUAL || read.1 < GUESS,
        None => reading.confidence < confidence::CLEAR || read.1 < SURE || reading.voice_s >= LONG_S,
    }
}

/// Whether both models find that a few words are in another language than the expected one.
pub fn agree_on(reading: &Reading, heard: &Hypothesis, expected: Language) -> bool {
    heard.language != expected
        && heard.language_probability >= LIKELY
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
    let least = match expected {
        _ if may_be_noise(reading) => CLEAR,
        Some(language) if heard.language == language || agree_on(reading, heard, language) => 0.0,
        Some(language) if is_lost(reading) || strays(reading, language) => CLEAR,
        Some(_) => HESITANT,
        None if heard.language == read.0 => 0.0,
        None if is_lost(reading) || read.1 < SURE => LIKELY,
        None => SURE,
    };
    heard.language_probability >= least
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
        // Nothing is dropped then, but Whisper is the better at singing.
        Evidence::Assumed => is_lost(first) || strays(first, language),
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
    let stands = match second {
        Some(second) if agree(first, second) => true,
        Some(second) if second.is_kept && is_better(first, second, language) => return Choice::Second,
        Some(second) => is_speech(first) || is_supported(first, second),
        None => {
            is_speech(first) || is_word(first) || (is_voice(first) && first.is_kept && !first.is_shouted())
        }
    };
    if stands { Choice::First } else { Choice::Neither }
}

fn is_voice(reading: &Reading) -> bool {
    matches!(reading.evidence, Evidence::Assumed | Evidence::Speech)
}

fn is_sentence(reading: &Reading) -> bool {
    reading.words().len() >= SENTENCE && !reading.is_sparse()
}

/// Whether it is too much speech to be dropped for being unsure.
fn is_speech(first: &Reading) -> bool {
    let is_long = first.is_kept && first.voice_s >= BRIEF_S && !first.is_hum();
    first.evidence == Evidence::Assumed
        || (is_long && (is_voice(first) || (is_sentence(first) && !is_lost(first))))
}

/// Whether it is sure enough for a few words. The less the detector found, the more that takes.
fn is_word(first: &Reading) -> bool {
    let least = match first.evidence {
        Evidence::Faint => confidence::USUAL,
        Evidence::Signal => confidence::LOST,
        _ => confidence::GUESS,
    };
    first.confidence >= least && !first.is_shouted() && !first.is_sparse() && !first.is_hum()
}

fn agree(first: &Reading, second: &Reading) -> bool {
    let letters = first.words().concat();
    !letters.is_empty()
        && letters == second.words().concat()
        && !may_be_noise(first)
        && second.no_speech < SURELY_NO_SPEECH
        && (first.evidence != Evidence::Faint || second.confidence >= SECOND_GUESS)
}

/// Whether the second model hears speech there too, though in other words.
fn is_supported(first: &Reading, second: &Reading) -> bool {
    if second.no_speech >= SURELY_NO_SPEECH || second.is_shouted() || first.is_shouted() {
        return false;
    }
    if first.is_hum() {
        return is_voice(first) && second.confidence >= SECOND_GUESS;
    }
    is_voice(first) || is_word(first) || (second.no_speech < SPEECH && first.confidence >= confidence::GUESS)
}

fn is_better(first: &Reading, second: &Reading, language: Language) -> bool {
    // It has only one attempt, and may have stopped early.
    if 3 * second.words().len() < 2 * first.words().len() && first.voice_s >= BRIEF_S {
        return false;
    }
    if strays(first, language) {
        // Whisper makes up a translation for speech that it cannot follow.
        return if is_speech(first) {
            second.confidence >= SECOND_SURE
        } else {
            is_voice(first) || is_word(first)
        };
    }
    // Whisper is the worse of the two at a single word.
    let has_more = first.text.is_empty() || second.words().len() > 1;
    let own = if first.is_sparse() && is_sentence(second) { 0.0 } else { first.confidence };
    let least = if is_voice(first) && first.voice_s < BRIEF_S { SECOND_GUESS } else { SECOND_SURE };
    has_more && second.confidence > own.max(least) && (is_voice(first) || is_sentence(second))
}
