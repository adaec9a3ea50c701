//! Removes what the model wrote and nobody said.

use super::words::{Phrase, Word};
use crate::engine::Heard;

/// A mean log probability that even speech deep in noise stays above.
const GIBBERISH: f32 = -2.0;
/// Nobody says more words a second than this.
const FASTEST: f64 = 7.0;
const LONGEST_UNIT: usize = 40;
const LEAST_REPEATS: usize = 4;
/// One or two words this many times over are a loop at any speed.
const STUTTER: usize = 12;

/// Whether the text is made up for music or noise. `voiced` is the seconds that may hold a voice.
pub fn is_invented(heard: &Heard, voiced: f64) -> bool {
    let confidence = heard.mean_log_probability();
    // Speech has three or four tokens a second; music gets a "Thank you." for a whole window.
    let is_sparse = (heard.tokens().count() as f64) < 0.8 * voiced;
    confidence < GIBBERISH
        || (is_sparse && (confidence < -0.6 || heard.no_speech > 0.3))
        || (heard.is_suspect() && heard.no_speech > 0.6)
}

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
/// unless the model was `lost`, repeats count only if they could not have been spoken.
pub fn remove_loops(phrases: &mut [Phrase], lost: bool) -> bool {
    let words: Vec<&Word> = phrases.iter().flat_map(|phrase| &phrase.words).collect();
    let keys: Vec<String> = words.iter().map(|word| word.key()).collect();
    let (mut keep, mut at) = (vec![true; words.len()], 0);
    while at < words.len() {
        let found = (1..=LONGEST_UNIT).find_map(|unit| {
            let extra = keys[at..].iter().zip(keys.get(at + unit..)?).take_while(|(a, b)| a == b).count();
            let (repeats, end) = (1 + extra / unit, at + unit + extra);
            let too_fast = || (end - at) as f64 > FASTEST * (words[end - 1].end - words[at].start + 1.0);
            (repeats >= LEAST_REPEATS && (lost || (unit <= 2 && repeats >= STUTTER) || too_fast()))
                .then_some(at + unit..end)
        });
        at = found.as_ref().map_or(at + 1, |repeated| repeated.end);
        found.into_iter().for_each(|repeated| keep[repeated].fill(false));
    }
    let mut verdicts = keep.iter();
    phrases.iter_mut().for_each(|phrase| phrase.words.retain(|_| verdicts.next() == Some(&true)));
    keep.contains(&false)
}
