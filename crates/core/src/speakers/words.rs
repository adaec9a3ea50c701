//! Gives each word a speaker. The division with the best total is taken: words should lie in their speaker's turns, and the
//! speaker should change where a sentence ends or at a pause.

use super::Turn;
use crate::data::{Phrase, Word};

/// A word that lies wholly in a turn scores 1 for it, and one that only touches it this. The score halves `FADE_S` away.
const TOUCHING: f64 = 0.3;
const FADE_S: f64 = 0.3;
/// A word's time may include the pause after it, so only its first seconds count.
const WORD_S: f64 = 0.5;
/// The costs of a change of speaker. They fall to a tenth over a pause of `PAUSE_S`.
const CHANGE_AT_SENTENCE: f64 = 0.1;
const CHANGE_AT_CLAUSE: f64 = 0.5;
const CHANGE_ELSEWHERE: f64 = 1.0;
const PAUSE_S: f64 = 0.5;

/// One channel's phrases, split where the speaker changes. `turns` are by their starts, and without any, all is said by
/// `fallback`. Also returns a turn for each word that lies in none of its speaker's.
pub fn divide(
    phrases: Vec<Phrase>,
    turns: &[Turn<usize>],
    fallback: usize,
) -> (Vec<(usize, Phrase)>, Vec<Turn<usize>>) {
    let count = turns.iter().map(|turn| turn.speaker).fold(fallback, usize::max) + 1;
    let mut by_speaker = vec![Vec::new(); count];
    turns.iter().for_each(|turn| by_speaker[turn.speaker].push(turn));
    let words: Vec<&Word> = phrases.iter().flat_map(|phrase| &phrase.words).collect();
    let speakers =
        if turns.is_empty() { vec![fallback; words.len()] } else { best_division(&words, &by_speaker) };
    let outside =
        words.iter().zip(&speakers).filter(|(word, speaker)| score(word, &by_speaker[**speaker]) < TOUCHING);
    let unheard =
        outside.map(|(word, speaker)| Turn { speaker: *speaker, time: word.start..word.end }).collect();
    let mut rest = &speakers[..];
    let mut said = Vec::new();
    for mut phrase in phrases {
        let own;
        (own, rest) = rest.split_at(phrase.words.len());
        for run in own.chunk_by(|a, b| a == b) {
            if run.len() == phrase.words.len() {
                said.push((run[0], phrase));
                break;
            }
            let later = phrase.split_off(run.len());
            said.push((run[0], std::mem::replace(&mut phrase, later)));
        }
    }
    (said, unheard)
}

/// `turns` are one speaker's, so they do not overlap.
fn score(word: &Word, turns: &[&Turn<usize>]) -> f64 {
    let end = word.end.clamp(word.start + 0.04, word.start + WORD_S);
    let next = turns.partition_point(|turn| turn.time.end <= word.start);
    let of = |turn: &&Turn<usize>| match turn.time.end.min(end) - turn.time.start.max(word.start) {
        shared @ 0.0.. => TOUCHING + (1.0 - TOUCHING) * shared / (end - word.start),
        apart => TOUCHING * FADE_S / (FADE_S - apart),
    };
    turns[next.saturating_sub(1)..].iter().take(2).map(of).fold(f64::NEG_INFINITY, f64::max)
}

fn change_cost(before: &Word, after: &Word) -> f64 {
    let by_text = match before.parts().closing {
        _ if before.ends_sentence() => CHANGE_AT_SENTENCE,
        "" => CHANGE_ELSEWHERE,
        _ => CHANGE_AT_CLAUSE,
    };
    by_text * (1.0 - (after.start - before.end) / PAUSE_S).clamp(0.1, 1.0)
}

fn best_division(words: &[&Word], by_speaker: &[Vec<&Turn<usize>>]) -> Vec<usize> {
    let leader =
        |totals: &[f64]| (0..totals.len()).max_by(|a, b| totals[*a].total_cmp(&totals[*b])).unwrap_or(0);
    let mut totals = vec![0.0; by_speaker.len()];
    // For each word: who led before it, and for each speaker whether its best path comes from that one.
    let mut steps: Vec<(usize, Vec<bool>)> = Vec::new();
    for (index, word) in words.iter().enumerate() {
        let led = leader(&totals);
        let changed = totals[led] - change_cost(words[index.saturating_sub(1)], word);
        steps.push((led, totals.iter().map(|total| changed > *total).collect()));
        totals
            .iter_mut()
            .zip(by_speaker)
            .for_each(|(total, turns)| *total = total.max(changed) + score(word, turns));
    }
    let mut speaker = leader(&totals);
    let back = |(led, changes): &(usize, Vec<bool>)| {
        let before = if changes[speaker] { *led } else { speaker };
        std::mem::replace(&mut speaker, before)
    };
    let mut speakers: Vec<usize> = steps.iter().rev().map(back).collect();
    speakers.reverse();
    speakers
}
