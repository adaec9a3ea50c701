//! The language of a text. A model that cannot tell languages by their sound leaves no other sign of it.

use whatlang::{Detector, Lang};
use whisperq_protocol::language::Language;

/// The library's confidence, below which its answer is a guess.
pub const GUESS: f32 = 0.1;
/// Its confidence in another language over the expected one, above which a text is not in the expected one. Short
/// English sentences stay below it; `english/` would notice.
const FOREIGN: f64 = 0.9;

/// Those that the library has. Of Parakeet's it lacks only Maltese.
fn langs(languages: &[Language]) -> Vec<Lang> {
    let is_among = |lang: &Lang| Language::parse(lang.code()).is_some_and(|own| languages.contains(&own));
    Lang::all().iter().copied().filter(is_among).collect()
}

/// The likeliest of the candidates, of which there is at least one, and a confidence from 0 to 1. That is
/// under `GUESS` if the text does not even point to it.
pub fn identify(text: &str, candidates: &[Language]) -> (Language, f32) {
    if let [only] = candidates {
        return (*only, 1.0);
    }
    let found = Detector::with_allowlist(langs(candidates)).detect(text);
    let found = found.and_then(|info| Some((Language::parse(info.lang().code())?, info.confidence() as f32)));
    // A few words give it too little to go by, and without accents they are most often English.
    let may_be_english = text.is_ascii() && candidates.contains(&Language::ENGLISH);
    let found = found.filter(|(language, confidence)| {
        candidates.contains(language)
            && (*confidence >= GUESS || !may_be_english || *language == Language::ENGLISH)
    });
    let usual = if may_be_english { Language::ENGLISH } else { candidates[0] };
    found.map_or((usual, GUESS / 2.0), |(language, confidence)| (language, confidence.max(GUESS)))
}

/// Whether the text is clearly in another language than `expected`. A few words in the same script never are.
pub fn is_foreign(text: &str, expected: Language) -> bool {
    let (Some(own), Some(best)) = (langs(&[expected]).pop(), whatlang::detect(text)) else { return false };
    if !best.script().langs().contains(&own) {
        // Japanese may be all in Chinese characters, and Serbian is written in two scripts.
        return !matches!(own, Lang::Jpn | Lang::Srp | Lang::Uzb | Lang::Aze);
    }
    let duel = Detector::with_allowlist(vec![own, best.lang()]).detect(text);
    duel.is_some_and(|winner| winner.lang() != own && winner.confidence() > FOREIGN)
}

/// For a few words, which `is_foreign` cannot judge: whether they look more like English than like `expected`, or
/// for English whether they have letters that it lacks.
pub fn may_be_foreign(text: &str, expected: Language) -> bool {
    if expected == Language::ENGLISH {
        return text.contains(|letter: char| letter.is_alphabetic() && !letter.is_ascii());
    }
    let duel = Detector::with_allowlist(langs(&[expected, Language::ENGLISH])).detect_lang(text);
    duel == Some(Lang::Eng) && !langs(&[expected]).is_empty()
}
