//! Removes markers, babble, extra words and loops from the words of a hypothesis.

use super::logprob;
use crate::data::{Phrase, Word};

/// Nobody says more words a second than this.
const FASTEST: f64 = 7.0;
/// Of a loop of one or two words, as many rounds stay as fit this many words a second, and at most `MAX_ROUNDS`.
const USUAL: f64 = 2.0;
const MAX_ROUNDS: usize = 12;
/// A loop repeats at most `MAX_UNIT_WORDS` words, at least `MIN_REPEATS` times.
const MAX_UNIT_WORDS: usize = 40;
const MIN_REPEATS: usize = 4;
const MIN_BABBLE_WORDS: usize = 4;
/// A word that is spoken begins more than this many seconds before the detector finds the voice ended.
const SHORTEST_WORD_S: f64 = 0.3;
/// The same for a word that leaves its sentence unfinished, which is the more suspect.
const DANGLING_S: f64 = 0.6;

/// Markers look like `[BLANK_AUDIO]`, `(applause)`, `*sighs*` and `♪`. Their tokens are suppressed, unless a
/// checkpoint says otherwise.
pub fn remove_markers(phrase: &mut Phrase) {
    let text = phrase.text();
    let wrapped = [('(', ')'), ('（', '）'), ('*', '*')].iter().any(|(open, close)| {
        let rest = text.trim().trim_end_matches('.').strip_prefix(*open);
        rest.and_then(|rest| rest.strip_suffix(*close)).is_some_and(|inside| !inside.contains(*close))
    });
    let has_brackets = text.contains([']', '】']);
    let mut inside = false;
    phrase.words.retain_mut(|word| {
        word.text.retain(|letter| {
            let was_inside = inside;
            inside =
                has_brackets && (matches!(letter, '[' | '【') || (inside && !matches!(letter, ']' | '】')));
            !(inside || was_inside || matches!(letter, '♩'..='♯' | '🎵' | '🎶'))
        });
        word.text.truncate(word.text.trim_end().len());
        !wrapped && word.text.contains(char::is_alphanumeric)
    });
}

/// Whether the model is unsure of a sentence that is also too fast to have been said. A transducer that goes
/// wrong runs on with a stock phrase, all within a frame or two.
pub fn is_babble(sentence: &Phrase) -> bool {
    let words = sentence.words.len();
    words >= MIN_BABBLE_WORDS
        && words as f64 > FASTEST * (sentence.end - sentence.start)
        && sentence.statistics().avg_logprob < logprob::UNSURE
}

/// Whether a window's last word is one that the model has added. A transducer that expects the sentence to go on
/// writes an unsure "and" or "the" where the voice ends, at `voice_end`.
pub fn has_extra_word(words: &[&Word], voice_end: f64) -> bool {
    let [.., before, last] = words else { return false };
    let is_open = |word: &Word| word.text.ends_with(char::is_alphanumeric);
    let room = if is_open(last) { DANGLING_S } else { SHORTEST_WORD_S };
    last.probability < 0.5 && !is_open(before) && last.start > voice_end - room
}

/// Shortens each loop, and returns what it removed of each as one word. People repeat themselves too, so
/// unless the text is `incomplete`, repeats count only if they could not have been spoken. A word or two
/// said over and over sets off such a loop, so of those as many rounds stay as fit the time.
pub fn remove_loops(phrases: &mut [Phrase], incomplete: bool) -> Vec<Word> {
    let words: Vec<&Word> = phrases.iter().flat_map(|phrase| &phrase.words).collect();
    let keys: Vec<String> = words.iter().map(|word| word.key()).collect();
    let mut keep = vec![true; words.len()];
    let mut removed = Vec::new();
    let mut at = 0;
    while at < words.len() {
        let found = (1..=MAX_UNIT_WORDS).find_map(|unit| {
            let extra = keys[at..].iter().zip(keys.get(at + unit..)?).take_while(|(a, b)| a == b).count();
            let repeats = 1 + extra / unit;
            let end = at + unit + extra;
            let seconds = words[end - 1].end - words[at].start;
            let is_too_fast = (end - at) as f64 > FASTEST * (seconds + 1.0);
            let max_rounds = if unit > 2 { 1 } else { MAX_ROUNDS.min(repeats - 1).max(1) };
            let rounds = ((USUAL * seconds) as usize / unit).clamp(1, max_rounds);
            (repeats >= MIN_REPEATS && (incomplete || is_too_fast)).then_some(at + rounds * unit..end)
        });
        at = found.as_ref().map_or(at + 1, |repeated| repeated.end);
        if let Some(repeated) = found {
            removed.push(Word::merged(&words[repeated.clone()]));
            keep[repeated].fill(false);
        }
    }
    let mut verdicts = keep.iter();
    phrases.iter_mut().for_each(|phrase| phrase.words.retain(|_| verdicts.next() == Some(&true)));
    removed
}
