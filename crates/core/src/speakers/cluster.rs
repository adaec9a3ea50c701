//! Finds the speakers among a recording's pieces, with no count given. Time and memory are linear in the pieces.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use ndarray::{Array1, Array2, ArrayView1};
use whisperq_model::Piece;

use super::voice::Voice;

/// Voices this alike are one person's. In the meetings, calls and conversations, two people reached 0.70, and the two most
/// unlike halves of one person's speech at least 0.76.
pub const SAME: f32 = 0.74;
/// A voice that is at most `DISTINCT` like every speaker is another once it has spoken for `LEAST_S`. One that is nearly the
/// same as a speaker needs `DOUBT_S` more, since a laugh or a raised voice looks like that. Monologues would notice less.
const DISTINCT: f32 = 0.3;
const LEAST_S: f32 = 1.5;
const DOUBT_S: f32 = 6.0;
/// It also needs up to this share of that speaker's time, since people who talk for longer laugh and exclaim more often.
const DOUBT_SHARE: f32 = 0.1;
/// A shorter print begins no voice.
const SEED_S: f32 = 0.5;
/// Whenever a recording has twice this many voices, those that are surely the same are merged, and the briefest dropped.
const HELD: usize = 256;
const SURELY_SAME: f32 = 0.85;
/// Prints with this cosine are of one sound, such as an announcement that is played again, and only the first is evidence.
/// Each is compared with the last `REMEMBERED`, about two hours of speech.
const REPLAYED: f32 = 0.9;
const REMEMBERED: usize = 4096;

/// A voice, with its greatest likeness to those that were chosen before it.
struct Candidate {
    voice: Voice,
    nearest: f32,
    is_speaker: bool,
}

impl Candidate {
    /// How sure it is that this is a speaker, for when there are too many or too few.
    fn significance(&self) -> f32 {
        (1.0 - self.nearest) * self.voice.seconds / (self.voice.seconds + DOUBT_S)
    }
}

pub fn seeds<'a>(pieces: &'a [Piece], channel: usize) -> impl Iterator<Item = Voice> {
    let mut heard: Vec<ArrayView1<f32>> = Vec::new();
    let is_new = move |piece: &&'a Piece| {
        let print = ArrayView1::from(&piece.print);
        let is_new = heard.iter().rev().take(REMEMBERED).all(|earlier| earlier.dot(&print) < REPLAYED);
        heard.extend(is_new.then_some(print));
        is_new
    };
    let long = pieces.iter().filter(|piece| piece.alone_s >= SEED_S);
    long.filter(is_new).map(move |piece| Voice::of(piece, channel))
}

/// Whether a voice is another speaker, beside one who is so `alike` and has spoken for `seconds`.
pub fn stands_apart(voice: &Voice, alike: f32, seconds: f32) -> bool {
    let doubt = (alike - DISTINCT).max(0.0) / (SAME - DISTINCT);
    voice.seconds >= LEAST_S + doubt * (DOUBT_S + doubt * DOUBT_SHARE * seconds)
}

/// Each channel that has a print gets a speaker, whatever the count.
pub fn speakers(pieces: &BTreeMap<usize, Vec<Piece>>, count: &RangeInclusive<usize>) -> Vec<Voice> {
    let channels: Vec<Vec<Voice>> =
        pieces.iter().map(|(channel, own)| condensed(seeds(own, *channel))).collect();
    let candidates_at = |same: f32| -> Vec<Candidate> {
        let mut all: Vec<_> =
            channels.iter().flat_map(|voices| candidates(merged(voices.clone(), 0, same))).collect();
        all.sort_by(|a, b| b.significance().total_cmp(&a.significance()));
        all
    };
    let mut chosen = candidates_at(SAME);
    chosen.retain(|it| it.is_speaker);
    if chosen.len() < *count.start() {
        // Voices that are merged less eagerly may give the missing speakers.
        let weakest = |all: &Vec<Candidate>| {
            all.get(count.start() - 1).map_or(all.len() as f32 - 100.0, Candidate::significance)
        };
        let attempts = [SAME, 0.8, 0.86, 0.92, 1.0, f32::MAX].map(candidates_at);
        chosen = attempts.into_iter().max_by(|a, b| weakest(a).total_cmp(&weakest(b))).unwrap_or_default();
        chosen.truncate(channels.len().max(*count.start()));
    }
    let firsts = chosen.iter().filter(|it| it.nearest.is_infinite()).count();
    chosen.into_iter().take(firsts.max(*count.end())).map(|it| it.voice).collect()
}

fn condensed(seeds: impl Iterator<Item = Voice>) -> Vec<Voice> {
    let mut voices = Vec::new();
    for seed in seeds {
        voices.push(seed);
        if voices.len() == 2 * HELD {
            voices = longest_first(merged(voices, 0, SURELY_SAME));
            voices.truncate(HELD);
        }
    }
    voices
}

pub fn longest_first(mut voices: Vec<Voice>) -> Vec<Voice> {
    voices.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
    voices
}

/// The longest voice is a speaker, and has no nearest.
fn candidates(voices: Vec<Voice>) -> Vec<Candidate> {
    let mut speakers: Vec<(Array1<f32>, f32)> = Vec::new();
    let candidate = |voice: Voice| {
        let direction = voice.direction();
        let others = || speakers.iter().map(|(other, seconds)| (other.dot(&direction), *seconds));
        let nearest = others().map(|(alike, _)| alike).fold(f32::NEG_INFINITY, f32::max);
        let is_speaker = others().all(|(alike, seconds)| stands_apart(&voice, alike, seconds));
        if is_speaker {
            speakers.push((direction, voice.seconds));
        }
        Candidate { voice, nearest, is_speaker }
    };
    longest_first(voices).into_iter().map(candidate).collect()
}

/// Merges the two most alike of one channel's voices, for as long as any are `same` alike. The first `apart` voices keep
/// their places, and are never merged with one another.
pub fn merged(voices: Vec<Voice>, apart: usize, same: f32) -> Vec<Voice> {
    let count = voices.len();
    let mut directions =
        Array2::zeros((count, voices.iter().map(|voice| voice.sum.len()).max().unwrap_or(0)));
    for (index, voice) in voices.iter().enumerate().filter(|(_, voice)| voice.is_heard()) {
        directions.row_mut(index).assign(&voice.direction());
    }
    let mut likeness = directions.dot(&directions.t());
    let mut voices: Vec<Option<Voice>> = voices.into_iter().map(Some).collect();
    // For each voice that may be merged away, the most alike of those before it.
    let best_before = |likeness: &Array2<f32>, voices: &[Option<Voice>], own: usize| {
        let earlier = (0..own).filter(|other| own >= apart && voices[*other].is_some());
        earlier.map(|other| (likeness[[own, other]], other)).max_by(|a, b| a.0.total_cmp(&b.0))
    };
    let mut best: Vec<_> = (0..count).map(|own| best_before(&likeness, &voices, own)).collect();
    loop {
        let pairs = best
            .iter()
            .enumerate()
            .filter_map(|(later, best)| best.map(|(alike, earlier)| (alike, earlier, later)));
        let Some((_, kept, gone)) = pairs.filter(|pair| pair.0 >= same).max_by(|a, b| a.0.total_cmp(&b.0))
        else {
            return voices.into_iter().flatten().collect();
        };
        if let Some((other, voice)) = voices[gone].take().zip(voices[kept].as_mut()) {
            voice.add(&other);
            directions.row_mut(kept).assign(&voice.direction());
        }
        let row = directions.dot(&directions.row(kept));
        likeness.row_mut(kept).assign(&row);
        likeness.column_mut(kept).assign(&row);
        best[gone] = None;
        for own in (kept..count).filter(|own| voices[*own].is_some()) {
            if own == kept
                || best[own].is_some_and(|(alike, other)| other == kept || other == gone || row[own] > alike)
            {
                best[own] = best_before(&likeness, &voices, own);
            }
        }
    }
}
