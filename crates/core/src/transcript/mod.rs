//! A session's final phrases, gathered as text, chunks, words, paragraphs and subtitles.

mod cues;
mod paragraphs;
mod plain;
mod settle;
mod subtitles;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use whisperq_model::Piece;
use whisperq_protocol::language::Language;
use whisperq_protocol::{
    self as protocol, Chunk, Options, Paragraph, SkipReason, Skipped, Speaker, SubtitleOptions, Subtitles,
    rounded,
};

pub use crate::data::is_unspaced;
use crate::data::{Event, OtherLanguage, Phrase, Word};
use crate::speakers::{self, Turn, channel_name};
pub use plain::{paragraphs_text, rttm};
pub use settle::Settler;
pub use subtitles::convert_subtitles;

const MAX_WARNINGS: usize = 20;
/// Stretches that are less than this many seconds apart are reported as one.
const MERGE_S: f64 = 1.0;
/// Shorter sound without a voice is reported only if there is no text at all.
const MIN_SKIPPED_S: f64 = 2.0;

/// Adds a chunk's or a final's text to a running text, and returns what was added.
pub fn append(text: &mut String, more: &str) -> String {
    // Scripts without spaces have full-width punctuation.
    let is_close = |letter: char| {
        is_unspaced(letter) || matches!(letter, '\u{3000}'..='\u{303f}' | '\u{ff00}'..='\u{ff65}')
    };
    let needs_space =
        text.chars().next_back().zip(more.chars().next()).is_some_and(|(a, b)| !is_close(a) || !is_close(b));
    let added = format!("{}{more}", if needs_space { " " } else { "" });
    *text += &added;
    added
}

/// The warning for speech that is not in the recording's language. `None` is a language that the model lacks.
pub fn language_warning(Range { start, end }: &Range<f64>, language: Option<Language>) -> String {
    let cause = match language.map(Language::code) {
        Some(code) => {
            format!("another language, \"{code}\"; language: \"mixed\" transcribes each in its own")
        }
        None => "a language that the model lacks, or is very unclear, so its text may be made up".to_owned(),
    };
    format!("the speech from {start:.1} s to {end:.1} s seems to be in {cause}")
}

#[derive(Default)]
pub struct Transcript {
    split: bool,
    mixed: bool,
    statistics: bool,
    phrases: Vec<Phrase>,
    /// By channel, until `find_speakers` makes `turns` of them.
    pieces: BTreeMap<usize, Vec<Piece>>,
    turns: Vec<Turn>,
    skipped: Vec<Skipped>,
    other_languages: Vec<OtherLanguage>,
    warnings: Vec<String>,
}

impl Transcript {
    pub fn new(options: &Options) -> Self {
        Self {
            split: options.splits(),
            mixed: options.mixes_languages(),
            statistics: options.statistics == Some(true),
            ..Self::default()
        }
    }

    /// Returns the new chunks.
    pub fn add(&mut self, event: Event) -> Vec<Chunk> {
        let chunks = event.phrases.iter().map(|phrase| self.chunk(phrase)).collect();
        self.phrases.extend(event.phrases);
        self.pieces.entry(event.channel).or_default().extend(event.pieces);
        for new in event.skipped {
            let mut recent = self.skipped.iter_mut().rev().take(64);
            let last = recent.find(|last| last.channel == new.channel && last.reason == new.reason);
            match last.filter(|last| new.text.is_none() && new.start < last.end + MERGE_S) {
                Some(last) => last.end = last.end.max(new.end),
                None => self.skipped.push(new),
            }
        }
        for new in event.other_languages {
            let last = self.other_languages.last_mut().filter(|last| last.language == new.language);
            match last.filter(|last| new.time.start < last.time.end + 5.0 * MERGE_S) {
                Some(last) => last.time.end = last.time.end.max(new.time.end),
                None => self.other_languages.push(new),
            }
        }
        self.warnings.extend(event.warnings);
        self.warnings.truncate(MAX_WARNINGS);
        chunks
    }

    /// Call this, or `name_channels`, after the last event. It takes about a second for an hour of speech.
    pub fn find_speakers(&mut self, settings: &speakers::Settings) {
        self.turns = speakers::diarize(&mut self.phrases, &std::mem::take(&mut self.pieces), settings);
    }

    pub fn name_channels(&mut self, names: &[String]) {
        self.phrases.iter_mut().for_each(|phrase| phrase.speaker = Some(channel_name(names, phrase.channel)));
    }

    pub fn turns(&self) -> Vec<protocol::Turn> {
        let on_the_wire = |Turn { speaker, time }: &Turn| {
            let mut turn = protocol::Turn::default();
            turn.speaker = speaker.to_string();
            turn.start = rounded(time.start);
            turn.end = rounded(time.end);
            turn
        };
        self.turns.iter().map(on_the_wire).collect()
    }

    /// In order of first speech.
    pub fn speakers(&self) -> Vec<Speaker> {
        let mut speakers: Vec<Speaker> = Vec::new();
        for turn in self.turns() {
            let index = speakers.iter().position(|it| it.speaker == turn.speaker).unwrap_or(speakers.len());
            speakers.resize_with(speakers.len().max(index + 1), Speaker::default);
            speakers[index].seconds = rounded(speakers[index].seconds + turn.end - turn.start);
            speakers[index].speaker = turn.speaker;
        }
        speakers
    }

    /// For each phrase, the speaker or split channel that a reader is shown.
    fn labels(&self) -> Vec<Option<Arc<str>>> {
        let label = |phrase: &Phrase| {
            phrase.speaker.clone().or_else(|| self.split.then(|| channel_name(&[], phrase.channel)))
        };
        self.phrases.iter().map(label).collect()
    }

    pub fn paragraphs(&self) -> Vec<Paragraph> {
        let labels = self.labels();
        let phrases = self.phrases.iter().zip(&labels);
        paragraphs::divide(
            phrases.flat_map(|(phrase, label)| phrase.words.iter().map(|word| (word, label.as_deref()))),
        )
    }

    /// Each phrase's language.
    pub fn languages(&self) -> impl Iterator<Item = Language> {
        self.phrases.iter().map(|phrase| phrase.language)
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let other = self.other_languages.iter().take(MAX_WARNINGS);
        other.map(|other| language_warning(&other.time, other.language)).chain(self.warnings.iter().cloned())
    }

    pub fn skipped(&self) -> Vec<Skipped> {
        let mut skipped = self.skipped.clone();
        let is_minor = |it: &Skipped| it.reason == SkipReason::NoSpeech && it.end - it.start <= MIN_SKIPPED_S;
        skipped.retain(|sound| !is_minor(sound) || self.phrases.is_empty());
        skipped.iter_mut().for_each(|sound| sound.channel = sound.channel.filter(|_| self.split));
        skipped.sort_by(|a, b| a.start.total_cmp(&b.start));
        skipped
    }

    pub fn text(&self) -> String {
        let mut text = String::new();
        for (index, phrase) in self.phrases.iter().enumerate() {
            let own = phrase.text();
            let before = &self.phrases[index.saturating_sub(1)];
            // The model writes the space before a word, in the scripts that have one.
            let is_new = before.channel != phrase.channel || before.language != phrase.language;
            if is_new && !own.starts_with(' ') {
                text.push(' ');
            }
            text += &own;
        }
        text.trim().to_owned()
    }

    pub fn chunks(&self) -> Vec<Chunk> {
        self.phrases.iter().map(|phrase| self.chunk(phrase)).collect()
    }

    pub fn words(&self) -> Vec<protocol::Word> {
        let mut words = Vec::new();
        for phrase in &self.phrases {
            let channel = self.split.then_some(phrase.channel);
            let word = |it: &Word| {
                let mut word =
                    protocol::Word::new(&it.text, it.start..it.end, it.probability.into(), channel);
                word.speaker = phrase.speaker.as_deref().map(str::to_owned);
                word
            };
            words.extend(phrase.words.iter().map(word));
        }
        words.sort_by(|a, b| a.start.total_cmp(&b.start));
        words
    }

    pub fn subtitles(&self, format: Subtitles, options: SubtitleOptions, duration: f64) -> String {
        subtitles::write(&subtitles::cues(&self.phrases, &self.labels(), options, duration), format)
    }

    fn chunk(&self, phrase: &Phrase) -> Chunk {
        let mut chunk =
            Chunk::new(&phrase.text(), phrase.start..phrase.end, self.split.then_some(phrase.channel));
        let statistics = phrase.statistics();
        chunk.speaker = phrase.speaker.as_deref().map(str::to_owned);
        chunk.confidence = Some(rounded(statistics.avg_logprob.exp().into()));
        chunk.language = self.mixed.then(|| phrase.language.code().to_owned());
        chunk.statistics = self.statistics.then_some(statistics);
        chunk
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn events_add_up_and_short_sounds_are_listed_only_together_or_without_any_text() {
        let sound = |time| Skipped::new(time, SkipReason::NoSpeech, None, 0);
        let times =
            |transcript: &Transcript| Vec::from_iter(transcript.skipped().iter().map(|it| it.start..it.end));
        let mut transcript = Transcript::default();
        transcript.add(Event { skipped: vec![sound(0.0..1.0), sound(3.0..4.0)], ..Event::default() });
        assert_eq!(times(&transcript), [0.0..1.0, 3.0..4.0]);
        let phrases = vec![Phrase::spoken("Good morning.", 0, 7.0), Phrase::spoken("Hello.", 0, 9.0)];
        let chunks = transcript.add(Event { phrases, skipped: vec![sound(4.5..6.0)], ..Event::default() });
        assert_eq!(times(&transcript), vec![3.0..6.0; 1]);
        assert_eq!(transcript.text(), "Good morning. Hello.");
        assert_eq!(Vec::from_iter(chunks.iter().map(|chunk| chunk.timestamp)), [[7.0, 8.0], [9.0, 9.5]]);
    }
}
