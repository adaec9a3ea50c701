//! Who speaks when, from the pieces that the speaker models find.
//!
//! `voice` compares voices, and `cluster` finds how many there are. `assign` gives each piece to one, `words` each word,
//! and `labels` names them. `diarize` does all that for a recording, and `live` for each utterance of a stream.

mod assign;
mod cluster;
mod labels;
pub mod live;
mod state;
#[cfg(test)]
mod tests;
mod voice;
mod words;

use std::collections::BTreeMap;
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use whisperq_model::Piece;
use whisperq_protocol::Options;

use crate::data::Phrase;
use labels::Labels;
pub use labels::Reference;
use voice::Voice;

/// A speaker's pause of fewer seconds ends no turn. Diarization error on the calls would notice less, and on the
/// conversations more.
const TURN_PAUSE_S: f64 = 0.5;

/// What a request asks of its speakers.
#[derive(Clone)]
pub struct Settings {
    count: RangeInclusive<usize>,
    names: Vec<String>,
    pub references: Vec<Reference>,
}

impl Settings {
    /// `None` if no speakers are to be found.
    pub fn new(options: &Options, split: bool) -> Option<Self> {
        let names = options.speaker_names.clone().unwrap_or_default();
        Some(Self { count: options.speaker_count(split)?, names, references: Vec::new() })
    }
}

/// Without speakers, `speaker_names` has those of split channels.
pub fn channel_name(names: &[String], channel: usize) -> Arc<str> {
    names
        .get(channel)
        .filter(|name| !name.is_empty())
        .map_or_else(|| format!("Channel {channel}").into(), |name| name.as_str().into())
}

/// A stretch of one speaker, who is an index until it has a name.
#[derive(Clone, Debug, PartialEq)]
pub struct Turn<S = Arc<str>> {
    pub speaker: S,
    pub time: Range<f64>,
}

/// Gives each phrase its speaker, and splits those that have several. `pieces` are by channel and start. Returns the
/// turns, by their starts.
pub fn diarize(
    phrases: &mut Vec<Phrase>,
    pieces: &BTreeMap<usize, Vec<Piece>>,
    settings: &Settings,
) -> Vec<Turn> {
    let mut voices = cluster::speakers(pieces, &settings.count);
    let mut turns = Vec::new();
    let mut said = Vec::new();
    for (channel, own) in by_channel(std::mem::take(phrases)) {
        // A channel whose words have no voice print has one speaker.
        if voices.iter().all(|voice| voice.channel != channel) {
            voices.push(Voice::unheard(channel));
        }
        let candidates: Vec<usize> =
            (0..voices.len()).filter(|index| voices[*index].channel == channel).collect();
        let heard = assign::turns(pieces.get(&channel).map_or(&[], Vec::as_slice), &voices, &candidates);
        let (phrases, unheard) = words::divide(own, &heard, candidates[0]);
        said.extend(phrases);
        turns.extend(heard.into_iter().chain(unheard));
    }
    turns.sort_by(|a, b| a.time.start.total_cmp(&b.time.start));
    let mut labels = Labels::default();
    labels.recognise(&voices, &settings.references);
    let named =
        turns.into_iter().map(|Turn { speaker, time }| Turn { speaker: labels.of(speaker, settings), time });
    let turns = joined(named.collect());
    // The sort is stable, and a channel's phrases are in order already.
    said.sort_by(|a, b| a.1.start.total_cmp(&b.1.start));
    phrases.extend(
        said.into_iter()
            .map(|(speaker, phrase)| Phrase { speaker: Some(labels.of(speaker, settings)), ..phrase }),
    );
    turns
}

fn by_channel(phrases: Vec<Phrase>) -> BTreeMap<usize, Vec<Phrase>> {
    let mut channels = BTreeMap::<usize, Vec<Phrase>>::new();
    phrases.into_iter().for_each(|phrase| channels.entry(phrase.channel).or_default().push(phrase));
    channels
}

/// Joins each speaker's turns over short pauses. They are in the order of their starts.
fn joined<S: Clone + Ord>(turns: Vec<Turn<S>>) -> Vec<Turn<S>> {
    let mut all: Vec<Turn<S>> = Vec::new();
    let mut latest = BTreeMap::<S, usize>::new();
    for turn in turns {
        match latest.get(&turn.speaker).filter(|last| turn.time.start < all[**last].time.end + TURN_PAUSE_S) {
            Some(last) => all[*last].time.end = all[*last].time.end.max(turn.time.end),
            None => {
                latest.insert(turn.speaker.clone(), all.len());
                all.push(turn);
            }
        }
    }
    all
}
