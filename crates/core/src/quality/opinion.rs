//! When a model that does not know its language, as Parakeet does not, needs a second opinion, and which of the two
//! then stands.

use whisperq_model::Hypothesis;
use whisperq_protocol::language::Language;

use super::candidate::{Candidate, Sentence};
use super::language::{CLEAR, HESITANT, SURE};
use super::{BRIEF_S, SURELY_NO_SPEECH};
use crate::data::Evidence;
use crate::text_language::{GUESS, Guess, is_foreign, may_be_foreign};

/// Parakeet's confidences, in falling order.
mod confidence {
    /// Separates clear speech in one of Parakeet's languages from speech in a language close to one.
    pub const CLEAR: f32 = 0.9;
    /// Separates English, even in a meeting, from a language that Parakeet lacks and writes as English.
    pub const USUAL: f32 = 0.8;
    /// Separates most single words that are right from Chinese and from most noise.
    pub const GARBLED: f32 = 0.6;
    /// Below this value a single word is as often noise as speech.
    pub const GUESS: f32 = 0.5;
}

/// Whisper's confidences. Its text is worth having above the first, and below the second it found nothing.
const SECOND_SURE: f32 = 0.5;
const SECOND_GUESS: f32 = 0.2;
/// Whisper's `no_speech_prob` that separates chanting from all the noise that the trained detector doubts.
const SPEECH: f32 = 0.25;
/// A language with this probability is likelier than all the others together.
const LIKELY: f32 = 0.5;
/// Beside this many seconds of voice a detection costs little, and rules out a language close to the text's.
const LONG_S: f64 = 15.0;
/// Parakeet may take fewer seconds of voice for English, whatever the language.
const SHORT_S: f64 = 4.0;
/// Noise does not give this many words that a model is sure of.
const SENTENCE: usize = 5;

#[derive(Debug, PartialEq)]
pub enum Choice {
    First,
    Second,
    Neither,
}

pub fn is_garbled(first: &Candidate) -> bool {
    first.confidence < confidence::GARBLED
}

/// Whether the voice is long enough to be speech, and yet makes no sense to the model. Parakeet is fairly sure of some
/// languages that it lacks, such as Arabic, but their text then reads as none.
pub fn is_nonsense(first: &Candidate, by_text: Guess) -> bool {
    let is_speech = first.voice_s >= BRIEF_S && !may_be_noise(first);
    let is_unreadable =
        first.voice_s >= 2.0 * BRIEF_S && first.confidence < confidence::USUAL && by_text.probability < SURE;
    is_speech && (is_garbled(first) || is_unreadable)
}

/// Whether the text, or an unsure part of it, is in another language.
pub fn looks_foreign(first: &Candidate, language: Language) -> bool {
    let is_foreign_part =
        |part: &Sentence| part.confidence < confidence::USUAL && is_foreign(&part.text, language);
    is_foreign(&first.text, language)
        || first.sentences.iter().any(is_foreign_part)
        || (first.voice_s < SHORT_S
            && first.confidence < confidence::CLEAR
            && may_be_foreign(&first.text, language))
}

/// Whether a part of the text seems to be in another language than the rest.
pub fn is_uneven(first: &Candidate, language: Language) -> bool {
    let is_nonsense = |part: &Sentence| part.confidence < confidence::GUESS && part.seconds >= BRIEF_S;
    let differs =
        |part: &Sentence| is_foreign(&part.text, language) || (is_nonsense(part) && !is_garbled(first));
    first.sentences.iter().any(differs)
}

fn may_be_noise(first: &Candidate) -> bool {
    first.evidence != Evidence::Speech && (first.text.is_empty() || first.is_sparse())
}

pub fn doubts_language(first: &Candidate, by_text: Guess, expected: Option<Language>) -> bool {
    // Without the trained detector, few words may as well be speech in a language that the model lacks.
    let may_be_speech = !first.evidence.is_weak() && first.voice_s >= BRIEF_S;
    if may_be_noise(first) {
        return may_be_speech && (expected.is_none() || is_garbled(first));
    }
    match expected {
        Some(language) => looks_foreign(first, language) || is_nonsense(first, by_text),
        None if by_text.language == Language::ENGLISH => {
            first.confidence < confidence::USUAL || by_text.probability < GUESS
        }
        None => first.confidence < confidence::CLEAR || by_text.probability < SURE || first.voice_s >= LONG_S,
    }
}

/// Whether both models find that a few words are in another language than the expected one.
pub fn both_reject(first: &Candidate, by_sound: Guess, expected: Language) -> bool {
    by_sound.language != expected
        && by_sound.probability >= LIKELY
        && first.confidence >= confidence::USUAL
        && looks_foreign(first, expected)
        && !looks_foreign(first, by_sound.language)
}

/// Whether the second model's detection stands. It errs on accents, so an expected language raises the bar.
pub fn accepts_detection(
    first: &Candidate,
    by_text: Guess,
    by_sound: Guess,
    expected: Option<Language>,
) -> bool {
    let least = match expected {
        _ if may_be_noise(first) => CLEAR,
        Some(language) if by_sound.language == language || both_reject(first, by_sound, language) => 0.0,
        Some(language) if is_garbled(first) || looks_foreign(first, language) => CLEAR,
        Some(_) => HESITANT,
        None if by_sound.language == by_text.language => 0.0,
        None if is_garbled(first) || by_text.probability < SURE => LIKELY,
        None => SURE,
    };
    by_sound.probability >= least
}

/// The seconds of speech that a detection counts for.
pub fn detected_speech_s(first: &Candidate, second: &Hypothesis) -> f64 {
    match first.evidence {
        Evidence::Speech => first.voice_s,
        Evidence::Faint | Evidence::Blip => first.voice_s.min(1.0),
        _ => first.voice_s * f64::from(1.0 - second.no_speech_prob.unwrap_or(0.0)),
    }
}

pub fn doubts_text(first: &Candidate, language: Language) -> bool {
    let least = match first.evidence {
        // Nothing is dropped then, but Whisper is better at singing.
        Evidence::Assumed => return is_garbled(first) || looks_foreign(first, language),
        Evidence::Speech if !first.is_hum() => confidence::GARBLED,
        // The model writes nothing for most noise, but also for some chanting and singing.
        _ if first.text.is_empty() => return first.evidence == Evidence::Faint && first.voice_s >= BRIEF_S,
        _ => confidence::USUAL,
    };
    first.confidence < least || first.is_sparse() || first.is_shouted() || looks_foreign(first, language)
}

/// Which text stands where the first is doubted. Without a `second`, the first model's own confidence decides.
pub fn choose(first: &Candidate, second: Option<&Candidate>, language: Language) -> Choice {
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

fn is_voice(first: &Candidate) -> bool {
    matches!(first.evidence, Evidence::Assumed | Evidence::Speech)
}

fn is_sentence(first: &Candidate) -> bool {
    first.words().len() >= SENTENCE && !first.is_sparse()
}

/// Whether the text is for too much speech to be dropped for being unsure.
fn is_speech(first: &Candidate) -> bool {
    let is_long = first.is_kept && first.voice_s >= BRIEF_S && !first.is_hum();
    first.evidence == Evidence::Assumed
        || (is_long && (is_voice(first) || (is_sentence(first) && !is_garbled(first))))
}

/// Whether the model is sure enough of a few words. The less the detector found, the more that takes.
fn is_word(first: &Candidate) -> bool {
    let least = match first.evidence {
        Evidence::Faint => confidence::USUAL,
        Evidence::Signal => confidence::GARBLED,
        _ => confidence::GUESS,
    };
    first.confidence >= least && !first.is_shouted() && !first.is_sparse() && !first.is_hum()
}

fn agree(first: &Candidate, second: &Candidate) -> bool {
    let letters = first.words().concat();
    !letters.is_empty()
        && letters == second.words().concat()
        && !may_be_noise(first)
        && second.no_speech < SURELY_NO_SPEECH
        && (first.evidence != Evidence::Faint || second.confidence >= SECOND_GUESS)
}

/// Whether the second model hears speech there too, though in other words.
fn is_supported(first: &Candidate, second: &Candidate) -> bool {
    if second.no_speech >= SURELY_NO_SPEECH || second.is_shouted() || first.is_shouted() {
        return false;
    }
    if first.is_hum() {
        return is_voice(first) && second.confidence >= SECOND_GUESS;
    }
    is_voice(first) || is_word(first) || (second.no_speech < SPEECH && first.confidence >= confidence::GUESS)
}

fn is_better(first: &Candidate, second: &Candidate, language: Language) -> bool {
    // The second model has only one attempt, and may have stopped early.
    if 3 * second.words().len() < 2 * first.words().len() && first.voice_s >= BRIEF_S {
        return false;
    }
    if looks_foreign(first, language) {
        // Whisper makes up a translation for speech that it cannot follow.
        let is_sure = second.confidence >= SECOND_SURE;
        return if is_speech(first) { is_sure } else { is_voice(first) || is_word(first) };
    }
    // Whisper is the worse of the two at a single word.
    let has_more = first.text.is_empty() || second.words().len() > 1;
    let own = if first.is_sparse() && is_sentence(second) { 0.0 } else { first.confidence };
    let least = if is_voice(first) && first.voice_s < BRIEF_S { SECOND_GUESS } else { SECOND_SURE };
    has_more && second.confidence > own.max(least) && (is_voice(first) || is_sentence(second))
}
