//! A session's final phrases, gathered as text, chunks, words and subtitles.

mod cues;
mod hesitations;
mod numbers;
mod stops;
mod style;
mod subtitles;
mod words;

use std::ops::Range;
use whisperq_protocol::language::Language;
use whisperq_protocol::{
    self as protocol, Chunk, Options, SkipReason, Skipped, SubtitleOptions, Subtitles, rounded,
};

use crate::session::Event;
pub use style::Style;
pub use subtitles::convert_subtitles;
pub use words::{Phrase, Word, is_unspaced};

const MAX_WARNINGS: usize = 20;
/// Stretches that are less than this many seconds apart are reported as one.
const JOINED_S: f64 = 1.0;
/// Shorter sound without a voice is reported only if there is no text at all.
const LEAST_SKIPPED_S: f64 = 2.0;

/// Adds a chunk's or a final's text to a running text, and gives what was added.
pub fn append(text: &mut String, more: &str) -> String {
    // Such scripts have full-width punctuation.
    let is_close = |letter: char| {
        is_unspaced(letter) || matches!(letter, '\u{3000}'..='\u{303f}' | '\u{ff00}'..='\u{ff65}')
    };
    let needs_space =
        text.chars().next_back().zip(more.chars().next()).is_some_and(|(a, b)| !is_close(a) || !is_close(b));
    let added = format!("{}{more}", if needs_space { " " } else { "" });
    *text += &added;
    added
}

/// For speech that is not in the recording's language. `None` is a language that the model lacks.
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
    skipped: Vec<Skipped>,
    other_languages: Vec<(Range<f64>, Option<Language>)>,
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
        for new in event.skipped {
            let last = self
                .skipped
                .iter_mut()
                .rev()
                .take(64)
                .find(|last| (last.channel, last.reason) == (new.channel, new.reason));
            match last.filter(|last| new.text.is_none() && new.start < last.end + JOINED_S) {
                Some(last) => last.end = last.end.max(new.end),
                None => self.skipped.push(new),
            }
        }
        for (time, language) in event.other_languages {
            match self.other_languages.last_mut() {
                Some((last, same)) if *same == language && time.start < last.end + 5.0 * JOINED_S => {
                    last.end = last.end.max(time.end)
                }
                _ => self.other_languages.push((time, language)),
            }
        }
        self.warnings.extend(event.warnings);
        self.warnings.truncate(MAX_WARNINGS);
        chunks
    }

    /// Of each phrase.
    pub fn languages(&self) -> impl Iterator<Item = Language> {
        self.phrases.iter().map(|phrase| phrase.language)
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let other = self
            .other_languages
            .iter()
            .take(MAX_WARNINGS)
            .map(|(time, language)| language_warning(time, *language));
        other.chain(self.warnings.iter().cloned())
    }

    pub fn skipped(&self) -> Vec<Skipped> {
        let mut skipped = self.skipped.clone();
        skipped.retain(|sound| {
            sound.reason != SkipReason::NoSpeech
                || sound.end - sound.start > LEAST_SKIPPED_S
                || self.phrases.is_empty()
        });
        skipped.iter_mut().for_each(|sound| sound.channel = sound.channel.filter(|_| self.split));
        skipped.sort_by(|a, b| a.start.total_cmp(&b.start));
        skipped
    }

    pub fn text(&self) -> String {
        let mut text = String::new();
        for (index, phrase) in self.phrases.iter().enumerate() {
            // The model writes the space before a word, in the scripts that have one.
            let (own, before) = (phrase.text(), &self.phrases[index.saturating_sub(1)]);
            if (before.channel, before.language) != (phrase.channel, phrase.language) && !own.starts_with(' ')
            {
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
        let word = |phrase: &Phrase, word: &Word| {
            protocol::Word::new(
                &word.text,
                word.start..word.end,
                word.probability.into(),
                self.split.then_some(phrase.channel),
            )
        };
        let mut words: Vec<_> = self
            .phrases
            .iter()
            .flat_map(|phrase| phrase.words.iter().map(move |each| word(phrase, each)))
            .collect();
        words.sort_by(|a, b| a.start.total_cmp(&b.start));
        words
    }

    pub fn subtitles(&self, format: Subtitles, options: SubtitleOptions, duration: f64) -> String {
        subtitles::write(&self.phrases, format, options, self.split, duration)
    }

    fn chunk(&self, phrase: &Phrase) -> Chunk {
        let mut chunk =
            Chunk::new(&phrase.text(), phrase.start..phrase.end, self.split.then_some(phrase.channel));
        let statistics = phrase.statistics();
        chunk.confidence = Some(rounded(statistics.avg_logprob.exp().into()));
        chunk.language = self.mixed.then(|| phrase.language.code().to_owned());
        chunk.statistics = self.statistics.then_some(statistics);
        chunk
    }
}
