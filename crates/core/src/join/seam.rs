//! Joins two windows that overlap, so that no word is lost or doubled. Each is unreliable at its own
//! edge, where a word may be cut in two, so they are joined at a word that both have in the middle.

use std::ops::Range;

use crate::data::{Phrase, Word};

/// Two timings of one word lie within this many seconds.
const TOLERANCE: f64 = 0.7;

fn time(word: &Word) -> f64 {
    (word.start + word.end) / 2.0
}

pub fn join(earlier: &mut [Phrase], later: &mut [Phrase], overlap: Range<f64>) {
    let first: Vec<&Word> = earlier.iter().flat_map(|phrase| &phrase.words).collect();
    let second: Vec<&Word> = later.iter().flat_map(|phrase| &phrase.words).collect();
    let middle = (overlap.start + overlap.end) / 2.0;
    let (mut kept, mut skipped) = common_word(&first, &second, middle).unwrap_or_else(|| {
        // Where one window has nothing near the middle, the other fills in.
        let last = first.last().map_or(0.0, |word| time(word));
        let next = second.first().map_or(f64::MAX, |word| time(word));
        let seam = if last < middle { last + 0.1 } else { middle.max(next - 0.1) };
        let before = |words: &[&Word]| words.iter().take_while(|word| time(word) < seam).count();
        (before(&first), before(&second))
    });
    for phrase in earlier {
        phrase.words.truncate(kept);
        kept -= phrase.words.len();
        phrase.fit();
    }
    for phrase in later {
        skipped -= phrase.words.drain(..skipped.min(phrase.words.len())).count();
        phrase.fit();
    }
}

/// For two windows that meet without overlapping, of which the later begins with the phrase at `at`. If they do not
/// meet at a pause, both may have written the word that was cut in two.
pub fn drop_doubled_word(phrases: &mut [Phrase], at: usize, pauses: &[Range<f64>]) {
    let (earlier, later) = phrases.split_at_mut(at);
    let Some(phrase) = earlier.last_mut() else { return };
    let Some(next) = later.first().and_then(|next| next.words.first()) else { return };
    let is_same = |last: &Word| {
        let is_apart = pauses.iter().any(|pause| last.start < pause.start && pause.end < next.end);
        last.key() == next.key() && next.start - last.end < TOLERANCE / 2.0 && !is_apart
    };
    if phrase.words.last().is_some_and(is_same) {
        phrase.words.pop();
        phrase.fit();
    }
}

/// How many words of each window come up to and including the one to join at.
fn common_word(first: &[&Word], second: &[&Word], middle: f64) -> Option<(usize, usize)> {
    let distance = |a: usize, b: usize| (time(first[a]) - time(second[b])).abs();
    let pairs = (0..first.len()).flat_map(|a| (0..second.len()).map(move |b| (a, b)));
    let same = pairs.filter(|&(a, b)| distance(a, b) < TOLERANCE && first[a].key() == second[b].key());
    // A word that is said twice can be paired wrongly, and then its neighbours and times disagree.
    let score = |&(a, b): &(usize, usize)| {
        let key = |words: &[&Word], at: usize, step| Some(words.get(at.checked_add_signed(step)?)?.key());
        let agrees = |step: &isize| key(first, a, *step).is_some_and(|it| Some(it) == key(second, b, *step));
        let neighbours = [-2, -1, 1, 2].into_iter().filter(agrees).count() as f64;
        neighbours - 10.0 * distance(a, b) - 2.0 * (time(first[a]) - middle).abs()
    };
    same.max_by(|a, b| score(a).total_cmp(&score(b))).map(|(a, b)| (a + 1, b + 1))
}
