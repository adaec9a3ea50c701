//! Makes text that only grows out of a stream's partials and finals, for callers who cannot take a word back.
//!
//! A word has settled when two partials in a row have it and it is not the last of the later one. A final then adds only what
//! follows the settled words, which is found by aligning their letters, since it may spell or divide them another way.

use std::ops::Range;

use super::append;
use crate::data::{is_spoken, is_unspaced};

/// The last words of a partial, which the end of its audio may have cut or left without their context.
const UNSETTLED_WORDS: usize = 1;
/// A caller is waiting for an utterance's first word, so that needs no second partial if so many words are there.
const CONTEXT_OF_FIRST_WORD: usize = 5;

#[derive(Default)]
pub struct Settler {
    text: String,
    /// The letters of the settled words that no final has covered yet.
    ahead: Vec<char>,
    /// What the latest partial had after the settled words.
    previous: String,
}

impl Settler {
    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn add_partial(&mut self, partial: &str) {
        let rest = &partial[align(&self.ahead, partial).0..];
        let words = words(rest);
        let earlier = self::words(&self.previous);
        let is_same =
            |(new, old): &(&Range<usize>, &Range<usize>)| rest[..new.end] == self.previous[..old.end];
        let agreed = words
            .iter()
            .zip(&earlier)
            .take_while(is_same)
            .count()
            .min(words.len().saturating_sub(UNSETTLED_WORDS));
        let agreed = agreed.max((self.ahead.is_empty() && words.len() >= CONTEXT_OF_FIRST_WORD).into());
        // Punctuation after a word waits for the next word.
        let (settled, unsettled) = rest.split_at(words[..agreed].last().map_or(0, |word| word.end));
        self.extend(settled);
        self.ahead.extend(letters(settled));
        self.previous = unsettled.to_owned();
    }

    pub fn add_final(&mut self, text: &str) {
        let (end, covered) = align(&self.ahead, text);
        // A long utterance is cut at a word, which may lie before some that have settled.
        if covered == self.ahead.len() {
            self.extend(&text[end..]);
        }
        self.ahead.drain(..covered);
        self.previous.clear();
    }

    /// The utterance has ended without a final.
    pub fn skip(&mut self) {
        self.ahead.clear();
        self.previous.clear();
    }

    /// What follows settled words begins with its own punctuation and space.
    fn extend(&mut self, more: &str) {
        if self.ahead.is_empty() || more.starts_with(is_spoken) {
            append(&mut self.text, more);
        } else {
            self.text += more;
        }
    }
}

fn letters(text: &str) -> impl Iterator<Item = char> {
    text.chars().filter(|letter| is_spoken(*letter)).flat_map(char::to_lowercase)
}

/// Each word without the punctuation around it. In scripts without spaces, each letter is one.
fn words(text: &str) -> Vec<Range<usize>> {
    let mut words: Vec<Range<usize>> = Vec::new();
    let mut is_open = false;
    for (at, letter) in text.char_indices() {
        let end = at + letter.len_utf8();
        match words.last_mut() {
            _ if letter.is_whitespace() => is_open = false,
            Some(word) if is_open && is_spoken(letter) && !is_unspaced(letter) => word.end = end,
            _ if is_spoken(letter) => {
                words.push(at..end);
                is_open = !is_unspaced(letter);
            }
            _ => {}
        }
    }
    words
}

/// Matches the start of `text` to `settled` by the fewest edits. Returns the end of a word in `text`, and how many of the
/// settled letters reach to it, which is all unless `text` ends first.
fn align(settled: &[char], text: &str) -> (usize, usize) {
    // The edits between the text so far and each start of `settled`.
    let mut edits: Vec<usize> = (0..=settled.len()).collect();
    let mut best = (settled.len(), 0, settled.len());
    let mut end = 0;
    for word in words(text).into_iter().take_while(|_| !settled.is_empty()) {
        for letter in letters(&text[word.clone()]) {
            let mut diagonal = edits[0];
            edits[0] += 1;
            for (at, own) in settled.iter().enumerate() {
                let least = (diagonal + usize::from(*own != letter)).min(edits[at].min(edits[at + 1]) + 1);
                diagonal = std::mem::replace(&mut edits[at + 1], least);
            }
        }
        end = word.end;
        if edits[settled.len()] <= best.0 {
            best = (edits[settled.len()], end, settled.len());
        }
    }
    let shorter =
        edits.iter().enumerate().rev().min_by_key(|(_, edits)| **edits).filter(|(_, edits)| **edits < best.0);
    shorter.map_or((best.1, best.2), |(covered, _)| (end, covered))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A step that begins with `=` is a final.
    fn texts(steps: &[&str]) -> Vec<String> {
        let mut settler = Settler::default();
        let step = |step: &&str| {
            match step.strip_prefix('=') {
                Some(text) => settler.add_final(text),
                None => settler.add_partial(step),
            }
            settler.text().to_owned()
        };
        steps.iter().map(step).collect()
    }

    #[test]
    fn words_settle_when_two_partials_agree_and_a_final_adds_the_rest() {
        let found = texts(&[
            "The whether.",
            "The weather will.",
            "The weather will be, co",
            "=The weather will be cold.",
            "=Yes.",
        ]);
        assert_eq!(
            found,
            ["", "The", "The weather will", "The weather will be cold.", "The weather will be cold. Yes."]
        );
        for (steps, expected) in [
            (&["Is any body", "Is any body there", "=Is anybody there?"][..], "Is any body there?"),
            (&["Ask Jon", "Ask Jon to", "=Ask John, too."], "Ask Jon, too."),
            (&["One two three", "One two three four", "=One two.", "=Three four."], "One two three four."),
            (&["One two three four five", "=Won two."], "One two."),
            (&["今天天", "今天天气", "=今天天气很好。"], "今天天气很好。"),
        ] {
            assert_eq!(texts(steps).last().unwrap(), expected);
        }
    }

    #[test]
    fn text_only_grows_and_is_the_final_if_no_settled_word_was_wrong() {
        let vocabulary = ["a", "the", "well,", "it's", "1,000", "Go.", "né", "\"so\"", "—"];
        for seed in 0..500 {
            let mut random = fastrand::Rng::with_seed(seed);
            let said = Vec::from_iter((0..random.usize(1..30)).flat_map(|_| random.choice(vocabulary)));
            let partial = |count| format!("{} x{count}", said[..count].join(" ")).trim().to_owned();
            let mut steps = Vec::from_iter((0..said.len()).filter(|_| random.bool()).map(partial));
            steps.push(format!("={}", said.join(" ")));
            let found = texts(&Vec::from_iter(steps.iter().map(String::as_str)));
            assert!(found.windows(2).all(|pair| pair[1].starts_with(&pair[0])), "seed {seed}");
            assert_eq!(found[found.len() - 1], said.join(" "), "seed {seed}");
        }
    }
}
