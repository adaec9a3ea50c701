//! Splits the phrases of a call where the other side takes a turn.

use crate::data::{Phrase, Word};

/// A speaker who pauses for this many seconds has let the other in.
const PAUSE_S: f64 = 0.2;
/// The other speaker may begin this many seconds before the pause.
const EARLY_START_S: f64 = 0.5;

/// Only phrases that begin before `until` are known for certain, so only they split others. Returns
/// whether there are new phrases, which may split more.
pub fn split(phrases: &mut Vec<Phrase>, until: f64) -> bool {
    let known = phrases.iter().filter(|phrase| phrase.start < until);
    let starts: Vec<(usize, f64)> = known.map(|phrase| (phrase.channel, phrase.start)).collect();
    let count = phrases.len();
    let mut index = 0;
    while let Some(phrase) = phrases.get_mut(index) {
        let is_turn = |pair: &[Word]| {
            let [before, after] = pair else { return false };
            let pause = (before.end - EARLY_START_S).max(phrase.start)..after.start;
            (after.start - before.end >= PAUSE_S || before.ends_sentence())
                && starts.iter().any(|(channel, start)| *channel != phrase.channel && pause.contains(start))
        };
        let rest = phrase.words.windows(2).position(is_turn).map(|at| phrase.split_off(at + 1));
        index += 1;
        phrases.splice(index..index, rest);
    }
    phrases.len() > count
}
