//! Leaves out hesitation sounds, and mends the punctuation around them.

use whisperq_protocol::language::Language;

use crate::data::{Parts, Word};
use crate::text_language::{identify, is_listed};

/// The first row's sounds are a word in no language. Each of the others is one somewhere, as "um" is in
/// German and Portuguese. Sounds that answer, such as "mm-hmm" and "uh-huh", are words.
const SOUNDS: [(&str, &str); 13] = [
    ("", "uh uhh uhm ehm euh äh ähm öh öhm øh øhm"),
    ("en", "um umm er erm"),
    ("fr", "heu"),
    ("es", "ehh emm"),
    ("pt", "ahn hã"),
    ("it", "emm"),
    ("nl", "eh um"),
    ("sv", "eh"),
    ("fi", "öö ööö"),
    ("pl", "yy yyy eee"),
    ("ru", "э ээ эээ э-э эм"),
    ("uk", "е-е ее еее ем"),
    ("ja", "えーと えっと"),
];

fn is_hesitation(word: &Word, next: Option<&Word>, language: Language) -> bool {
    let letters = word.parts().letters;
    let is_acronym = letters.chars().skip(1).any(char::is_uppercase);
    let is_half = word.key() == "uh" && next.is_some_and(|next| ["huh", "oh"].contains(&next.key().as_str()));
    !is_acronym && !is_half && is_listed(&SOUNDS, language, &letters.to_lowercase())
}

/// "Um" and "er" with no comma after them are also words of German and its neighbours.
fn is_homograph(word: &Word) -> bool {
    ["um", "er"].contains(&word.key().as_str()) && word.parts().closing.is_empty()
}

/// Whether a few words that are taken for English look more like German. They are too few for `is_foreign`.
fn may_be_german(words: &[Word]) -> bool {
    let text: String =
        words.iter().filter(|word| !is_homograph(word)).map(|word| word.text.as_str()).collect();
    let candidates = Vec::from_iter(["en", "de"].into_iter().filter_map(Language::parse));
    identify(&text, &candidates).language != Language::ENGLISH
}

pub fn remove(words: &mut Vec<Word>, language: Language) {
    let keeps_homographs =
        language == Language::ENGLISH && words.iter().any(is_homograph) && may_be_german(words);
    let mut at = 0;
    while at < words.len() {
        let is_kept = keeps_homographs && is_homograph(&words[at]);
        if is_kept || !is_hesitation(&words[at], words.get(at + 1), language) {
            at += 1;
            continue;
        }
        let sound = words.remove(at);
        let Parts { opening, letters, closing } = sound.parts();
        let (earlier, later) = words.split_at_mut(at);
        let last = earlier.last_mut().filter(|last| !last.ends_sentence());
        let mut needs_capital = last.is_none() && letters.starts_with(char::is_uppercase);
        // Commas that set the sound off go with it, and what ends the sentence stays.
        if let Some(last) = last.filter(|_| !closing.is_empty()) {
            last.text.truncate(last.text.trim_end_matches(',').len());
            let trails_off = closing.contains("..") || closing.contains('…');
            last.text += if trails_off { "" } else { closing.trim_start_matches(',') };
            needs_capital = last.ends_sentence();
        }
        if let Some(next) = later.first_mut() {
            let Parts { opening: own_opening, letters, closing } = next.parts();
            let opening = if opening.trim().is_empty() { own_opening } else { opening };
            let letters = if needs_capital { capitalised(letters) } else { letters.to_owned() };
            next.text = format!("{opening}{letters}{closing}");
        }
    }
}

/// A word such as "iPhone" keeps its own case.
fn capitalised(word: &str) -> String {
    let mut letters = word.chars();
    match letters.next().filter(|_| !word.contains(char::is_uppercase)) {
        Some(first) => first.to_uppercase().chain(letters).collect(),
        None => word.to_owned(),
    }
}
