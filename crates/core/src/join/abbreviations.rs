//! Tells the full stop of an initial, an abbreviation or an ordinal from one that ends a sentence.

use whisperq_protocol::language::Language;

use crate::text_language::is_listed;

/// Abbreviations that a name or a number follows, so that the next word's case shows nothing. The first are common
/// to many languages. One that is also a word, such as "no", is not listed.
const ABBREVIATIONS: [(&str, &str); 15] = [
    ("", "mr mrs ms dr st prof sr jr vs nr ca"),
    ("en", "mt gen col capt lt sgt rev gov sen rep messrs approx dept fig vol feb aug sept oct nov dec"),
    ("de", "hr fr bzw vgl ggf evtl inkl sog abs str tel mio mrd"),
    ("fr", "mme mlle mm ste av env cf"),
    ("es", "sra srta dra ud uds lic av avda núm aprox ee"),
    ("pt", "sra srta dra av eng exmo exma"),
    ("it", "sig sigg dott avv ing"),
    ("nl", "dhr mevr mw drs ir ing bijv"),
    ("pl", "ul np tzw inż mgr św im tj"),
    ("cs", "ing mgr např tzv tj sv"),
    ("sv", "kl"),
    ("da", "kl hr fr"),
    ("ru", "г ул им св проф"),
    ("uk", "вул ім св проф"),
    ("el", "κ δρ"),
];
/// Languages that write an ordinal as a number and a full stop.
const DOTTED_ORDINALS: [&str; 18] = [
    "bs", "cs", "da", "de", "et", "eu", "fi", "fo", "hr", "hu", "is", "lv", "nn", "no", "pl", "sk", "sl",
    "sr",
];

/// Whether `word` ends in a full stop that is its own. `next` is the word after it, if that is known.
pub fn is_abbreviated(word: &str, next: Option<&str>, language: Language) -> bool {
    let bare = |word: &'_ str| word.trim_start_matches(|letter: char| !letter.is_alphanumeric()).to_owned();
    let Some(stem) = word.strip_suffix('.').map(bare).filter(|stem| !stem.ends_with('.')) else {
        return false;
    };
    let code = language.code();
    let lower = stem.to_lowercase();
    let letters = |part: &str| if part.chars().all(char::is_alphabetic) { part.chars().count() } else { 0 };
    let is_initial = letters(&stem) == 1 && lower != stem && (code, stem.as_str()) != ("en", "I");
    let is_dotted =
        stem.contains('.') && stem.split('.').all(|part| (1..=2).contains(&letters(part.trim_matches('-'))));
    // A year has four digits, and often ends a sentence.
    let is_number = stem.len() < 4 && stem.parse::<u16>().is_ok();
    let is_roman = !stem.is_empty() && stem.chars().all(|letter| "IVX".contains(letter));
    let is_ordinal = (is_number || is_roman) && DOTTED_ORDINALS.contains(&code);
    let next = next.map(bare).unwrap_or_default();
    // The first half of an abbreviation that is written with a space, such as "z. B.".
    let is_half = letters(&stem) == 1 && next.find('.').is_some_and(|at| letters(&next[..at]) == 1);
    let goes_on = next.starts_with(char::is_lowercase) && !next.contains(char::is_uppercase);
    is_initial || is_dotted || is_listed(&ABBREVIATIONS, language, &lower) || is_half || goes_on || is_ordinal
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_stops_before_a_bar_end_sentences() {
        for (code, text) in [
            (
                "en",
                "John F. Kennedy met Mr. Ward in the U.S. Senate.| So did I.| It was 19.| He said no.| Then",
            ),
            ("en", "Pens, ink etc. are sold at 9 a.m. Monday.| iPhones too"),
            ("de", "Am 3. Mai kam Hr. Ott, z. B. Ludwig XIV. Es war 1990.| Im 19. Jahrhundert"),
            ("fr", "Voici M. Petit et J.-P. Sartre.| Il y en a.| Il a 19.| Puis"),
            ("ru", "Это А. С. Пушкин.| Он жил на ул. Мойка"),
        ] {
            let words: Vec<&str> = text.split(' ').collect();
            for pair in words.windows(2).filter(|pair| pair[0].contains('.')) {
                let [word, next] = [pair[0], pair[1]].map(|word| word.trim_end_matches('|'));
                let found = is_abbreviated(word, Some(next), Language::parse(code).unwrap());
                assert_eq!(found, word == pair[0], "{word}");
            }
        }
    }
}
