//! Divides the phrases of a call where the other side takes a turn.

use crate::transcript::Phrase;

/// A speaker who pauses for this many seconds has let the other in.
const PAUSE_S: f64 = 0.2;
/// The other may begin this much before the pause.
const EAGERNESS_S: f64 = 0.5;

/// Only phrases that begin before `until` are known for certain, so only they divide others. Returns
/// whether there are new phrases, which may divide more.
pub fn divide(phrases: &mut Vec<Phrase>, until: f64) -> bool {
    let starts: Vec<(usize, f64)> = phrases
        .iter()
        .filter(|phrase| phrase.start < until)
        .map(|phrase| (phrase.channel, phrase.start))
        .collect();
    let (mut index, count) = (0, phrases.len());
    while let Some(phrase) = phrases.get_mut(index) {
        let is_turn = |at: &usize| {
            let (before, after) = (&phrase.words[at - 1], &phrase.words[*at]);
            let pause = (before.end - EAGERNESS_S).max(phrase.start)..after.start;
            (after.start - before.end >= PAUSE_S || before.ends_sentence())
                && starts.iter().any(|(channel, start)| *channel != phrase.channel && pause.contains(start))
        };
        let rest = (1..phrase.words.len()).find(is_turn).map(|at| phrase.split_off(at));
        index += 1;
        phrases.splice(index..index, rest);
    }
    phrases.len() > count
}
