//! Joins two windows that overlap, so that no word is lost or doubled. Each is unreliable at its own
//! edge, where a word may be cut in two, so they are joined at a word that both have in the middle.

use std::ops::Range;

use crate::transcript::{Phrase, Word};

/// Two timings of one word lie within this many seconds.
const TOLERANCE: f64 = 0.7;

pub fn join(earlier: &mut [Phrase], later: &mut [Phrase], overlap: Range<f64>) {
    let list = |phrases: &[Phrase]| -> Vec<(String, f64)> {
        let entry = |word: &Word| (word.key(), (word.start + word.end) / 2.0);
        phrases.iter().flat_map(|phrase| &phrase.words).map(entry).collect()
    };
    let (first, second) = (list(earlier), list(later));
    let (mut kept, mut skipped) = common_word(&first, &second, &overlap).unwrap_or_else(|| {
        // Where one of them has nothing near the middle, the other fills in.
        let middle = (overlap.start + overlap.end) / 2.0;
        let seam =
            match (first.last().map_or(0.0, |word| word.1), second.first().map_or(f64::MAX, |word| word.1)) {
                (last, _) if last < middle => last + 0.1,
                (_, next) => middle.max(next - 0.1),
            };
        let before = |words: &[(String, f64)]| words.iter().take_while(|word| word.1 < seam).count();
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
    let Some((phrase, next)) = earlier.last_mut().zip(later.first().and_then(|next| next.words.first()))
    else {
        return;
    };
    let is_same = |last: &Word| {
        let is_apart = pauses.iter().any(|pause| last.start < pause.start && pause.end < next.end);
        last.key() == next.key() && next.start - last.end < TOLERANCE / 2.0 && !is_apart
    };
    if phrase.words.last().is_some_and(is_same) {
        phrase.words.pop();
        phrase.fit();
    }
}

/// How many words of each come up to and including the one to join at.
fn common_word(
    first: &[(String, f64)],
    second: &[(String, f64)],
    overlap: &Range<f64>,
) -> Option<(usize, usize)> {
    let middle = (overlap.start + overlap.end) / 2.0;
    let pairs = (0..first.len()).flat_map(|a| (0..second.len()).map(move |b| (a, b)));
    let same =
        pairs.filter(|(a, b)| (first[*a].1 - second[*b].1).abs() < TOLERANCE && first[*a].0 == second[*b].0);
    // A word that is said twice can be paired wrongly, and then its neighbours and times disagree.
    let merit = |(a, b): &(usize, usize)| {
        let agrees = |step: &isize| {
            let key = |words: &'_ [(String, f64)], at: &usize| {
                Some(words.get(at.checked_add_signed(*step)?)?.0.clone())
            };
            key(first, a).is_some_and(|word| Some(word) == key(second, b))
        };
        let neighbours = [-2, -1, 1, 2].into_iter().filter(agrees).count() as f64;
        neighbours - 10.0 * (first[*a].1 - second[*b].1).abs() - 2.0 * (first[*a].1 - middle).abs()
    };
    same.max_by(|a, b| merit(a).total_cmp(&merit(b))).map(|(a, b)| (a + 1, b + 1))
}
