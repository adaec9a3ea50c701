//! The language of a text. A model that cannot tell languages by their sound leaves no other sign of it.

use whatlang::{Detector, Lang};
use whisperq_model::Hypothesis;
use whisperq_protocol::language::Language;

/// Whatlang's confidence, below which its answer is a guess.
pub const GUESS: f32 = 0.1;
/// Whatlang's confidence in another language over the expected one, above which a text is foreign. Short
/// English sentences stay below it; `english/` would notice.
const FOREIGN: f64 = 0.9;

#[derive(Clone, Copy)]
pub struct Guess {
    pub language: Language,
    pub probability: f32,
}

impl Guess {
    pub fn of(hypothesis: &Hypothesis) -> Self {
        Self { language: hypothesis.language, probability: hypothesis.language_probability }
    }
}

/// The languages that whatlang has. Of Parakeet's it lacks only Maltese.
fn langs(languages: &[Language]) -> Vec<Lang> {
    let is_among = |lang: &Lang| Language::parse(lang.code()).is_some_and(|own| languages.contains(&own));
    Lang::all().iter().copied().filter(is_among).collect()
}

/// The likeliest of the candidates, of which there is at least one. Its probability is
/// under `GUESS` if the text does not even point to it.
pub fn identify(text: &str, candidates: &[Language]) -> Guess {
    if let [only] = candidates {
        return Guess { language: *only, probability: 1.0 };
    }
    // A few words give whatlang too little to go by, and without accents they are most often English.
    let may_be_english = text.is_ascii() && candidates.contains(&Language::ENGLISH);
    if let Some(found) = Detector::with_allowlist(langs(candidates)).detect(text)
        && let Some(language) = Language::parse(found.lang().code()).filter(|it| candidates.contains(it))
        && (found.confidence() as f32 >= GUESS || !may_be_english || language == Language::ENGLISH)
    {
        return Guess { language, probability: (found.confidence() as f32).max(GUESS) };
    }
    let language = if may_be_english { Language::ENGLISH } else { candidates[0] };
    Guess { language, probability: GUESS / 2.0 }
}

/// Whether the text is clearly in another language than `expected`. A few words in the same script never are.
pub fn is_foreign(text: &str, expected: Language) -> bool {
    let Some(own) = langs(&[expected]).pop() else { return false };
    let Some(best) = whatlang::detect(text) else { return false };
    if !best.script().langs().contains(&own) {
        // Japanese may be all in Chinese characters, and Serbian is written in two scripts.
        return !matches!(own, Lang::Jpn | Lang::Srp | Lang::Uzb | Lang::Aze);
    }
    let of_two = Detector::with_allowlist(vec![own, best.lang()]).detect(text);
    of_two.is_some_and(|winner| winner.lang() != own && winner.confidence() > FOREIGN)
}

/// For a few words, which `is_foreign` cannot judge: whether they look more like English than like `expected`, or
/// for English whether they have letters that it lacks.
pub fn may_be_foreign(text: &str, expected: Language) -> bool {
    if expected == Language::ENGLISH {
        return text.contains(|letter: char| letter.is_alphabetic() && !letter.is_ascii());
    }
    let of_two = Detector::with_allowlist(langs(&[expected, Language::ENGLISH])).detect_lang(text);
    of_two == Some(Lang::Eng) && !langs(&[expected]).is_empty()
}

/// Each row of `table` has a language's code, or "" for all languages, and words with spaces between them.
pub fn is_listed(table: &[(&str, &str)], language: Language, word: &str) -> bool {
    let rows = table.iter().filter(|(code, _)| code.is_empty() || *code == language.code());
    rows.flat_map(|(_, words)| words.split(' ')).any(|listed| listed == word)
}
