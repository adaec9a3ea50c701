//! The speakers of a stream, found an utterance at a time. A label changes only to a known name, so speakers are never merged.
//!
//! A voice that may be new is kept apart, and its words go to the nearest speaker until it has said enough. So a second
//! person with a similar voice does not blur the first one's print.

use std::collections::BTreeMap;

use whisperq_model::Piece;
use whisperq_protocol::{Error, SpeakerState};

use super::labels::Labels;
use super::voice::Voice;
use super::{Settings, assign, cluster, state, words};
use crate::data::Phrase;

/// Stricter than `cluster::SAME`, since a wrong merge cannot be undone. Similar voices on the telephone would notice less.
const SAME: f32 = 0.8;
/// The most voices, in a channel, that are no speakers yet.
pub const MAX_UNSURE: usize = 4;
/// Words at a seam come with a later span than their pieces, by at most this many seconds.
const RECENT_S: f64 = 35.0;

#[derive(Default, PartialEq)]
pub struct Voices {
    pub speakers: Vec<Voice>,
    pub labels: Labels,
    pub unsure: Vec<Voice>,
}

pub struct Tracker {
    pub settings: Settings,
    voices: Voices,
    recent: BTreeMap<usize, Vec<Piece>>,
}

impl Tracker {
    /// `settings` has its references already.
    pub fn new(settings: Settings, resumed: Option<&SpeakerState>) -> Result<Self, Error> {
        let wrong = || {
            Error::bad_request(
                "`speaker_state` must be one that a final gave, with the same `known_speakers`",
            )
        };
        let voices =
            resumed.map(|it| state::read(&it.0, settings.references.len()).ok_or_else(wrong)).transpose()?;
        Ok(Self { settings, voices: voices.unwrap_or_default(), recent: BTreeMap::new() })
    }

    pub fn state(&self) -> SpeakerState {
        SpeakerState(state::write(&self.voices).into())
    }

    /// Learns from a span's pieces, and returns its phrases with their speakers.
    pub fn label(&mut self, channel: usize, pieces: Vec<Piece>, phrases: Vec<Phrase>) -> Vec<Phrase> {
        self.learn(channel, &pieces);
        let recent = self.recent.entry(channel).or_default();
        recent.extend(pieces);
        let Some(start) = phrases.first().map(|first| first.start) else {
            let latest = recent.last().map_or(0.0, |last| last.time.end);
            recent.retain(|piece| piece.time.end > latest - RECENT_S);
            return phrases;
        };
        recent.retain(|piece| piece.time.end > start - RECENT_S);
        let Voices { speakers, labels, .. } = &mut self.voices;
        if speakers.iter().all(|voice| voice.channel != channel) {
            speakers.push(Voice::unheard(channel));
        }
        let candidates: Vec<usize> =
            (0..speakers.len()).filter(|index| speakers[*index].channel == channel).collect();
        labels.recognise(speakers, &self.settings.references);
        let (said, _) = words::divide(phrases, &assign::turns(recent, speakers, &candidates), candidates[0]);
        said.into_iter()
            .map(|(speaker, phrase)| Phrase { speaker: Some(labels.of(speaker, &self.settings)), ..phrase })
            .collect()
    }

    fn learn(&mut self, channel: usize, pieces: &[Piece]) {
        let Voices { speakers, unsure, .. } = &mut self.voices;
        let mut own: Vec<usize> =
            (0..speakers.len()).filter(|index| speakers[*index].channel == channel).collect();
        let known = own.iter().map(|index| speakers[*index].clone());
        let others =
            unsure.extract_if(.., |voice| voice.channel == channel).chain(cluster::seeds(pieces, channel));
        let mut voices = cluster::merged(known.chain(others).collect(), own.len(), SAME);
        let others = cluster::longest_first(voices.split_off(own.len()));
        own.iter().zip(voices).for_each(|(index, voice)| speakers[*index] = voice);
        let mut room = 0..MAX_UNSURE;
        for voice in others {
            // With too few speakers for the given count, an unlike voice needs no more than a clearly new one does.
            let is_wanted = speakers.len() < *self.settings.count.start();
            let is_new = own.iter().map(|index| &speakers[*index]).all(|other| {
                let alike = other.likeness(&voice);
                alike < cluster::SAME
                    && cluster::stands_apart(&voice, if is_wanted { 0.0 } else { alike }, other.seconds)
            });
            match own[..] {
                // Whoever said the first word or two is taken to go on.
                [only] if !speakers[only].is_heard() => speakers[only] = voice,
                _ if own.is_empty() || (is_new && speakers.len() < *self.settings.count.end()) => {
                    own.push(speakers.len());
                    speakers.push(voice);
                }
                _ => unsure.extend(room.next().map(|_| voice)),
            }
        }
    }
}
