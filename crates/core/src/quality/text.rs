//! Removes markers and loops from the words of a hypothesis.

use crate::transcript::{Phrase, Word};

/// Nobody says more words a second than this.
const FASTEST: f64 = 7.0;
const LONGEST_UNIT: usize = 40;
const LEAST_REPEATS: usize = 4;
/// One or two words this many times over are a loop at any speed.
const STUTTER: usize = 12;

/// Such as `[BLANK_AUDIO]`, `(applause)`, `*sighs*` and `♪`. Their tokens are suppressed, unless a
/// checkpoint says otherwise.
pub fn remove_markers(phrases: &mut [Phrase]) {
    for phrase in phrases {
        let text = phrase.text();
        let wrapped = [('(', ')'), ('（', '）'), ('*', '*')].iter().any(|(open, close)| {
            let inside = text
                .trim()
                .trim_end_matches('.')
                .strip_prefix(*open)
                .and_then(|rest| rest.strip_suffix(*close));
            inside.is_some_and(|inside| !inside.contains(*close))
        });
        let (mut inside, brackets) = (false, text.contains([']', '】']));
        phrase.words.retain_mut(|word| {
            word.text.retain(|letter| {
                let was_inside = inside;
                inside =
                    brackets && (matches!(letter, '[' | '【') || (inside && !matches!(letter, ']' | '】')));
                !(inside || was_inside || matches!(letter, '♩'..='♯' | '🎵' | '🎶'))
            });
            word.text.truncate(word.text.trim_end().len());
            !wrapped && word.text.contains(char::is_alphanumeric)
        });
    }
}

/// Keeps one round of each loop, and returns whether there was any. People repeat themselves too, so
/// unless the text is `incomplete`, repeats count only if they could not have been spoken.
pub fn remove_loops(phrases: &mut [Phrase], incomplete: bool) -> bool {
    let words: Vec<&Word> = phrases.iter().flat_map(|phrase| &phrase.words).collect();
    let keys: Vec<String> = words.iter().map(|word| word.key()).collect();
    let (mut keep, mut at) = (vec![true; words.len()], 0);
    while at < words.len() {
        let found = (1..=LONGEST_UNIT).find_map(|unit| {
            let extra = keys[at..].iter().zip(keys.get(at + unit..)?).take_while(|(a, b)| a == b).count();
            let (repeats, end) = (1 + extra / unit, at + unit + extra);
            let too_fast = || (end - at) as f64 > FASTEST * (words[end - 1].end - words[at].start + 1.0);
            (repeats >= LEAST_REPEATS && (incomplete || (unit <= 2 && repeats >= STUTTER) || too_fast()))
                .then_some(at + unit..end)
        });
        at = found.as_ref().map_or(at + 1, |repeated| repeated.end);
        found.into_iter().for_each(|repeated| keep[repeated].fill(false));
    }
    let mut verdicts = keep.iter();
    phrases.iter_mut().for_each(|phrase| phrase.words.retain(|_| verdicts.next() == Some(&true)));
    keep.contains(&false)
}
