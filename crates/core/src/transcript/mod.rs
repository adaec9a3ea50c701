//! A session's final phrases, gathered as text, chunks, words and subtitles.

mod subtitles;
mod words;

use whisperq_protocol::{self as protocol, Chunk, Subtitles};

use crate::session::Event;
pub use words::{Phrase, Word, is_unspaced};

const MAX_WARNINGS: usize = 20;

#[derive(Default)]
pub struct Transcript {
    split: bool,
    phrases: Vec<Phrase>,
    pub warnings: Vec<String>,
}

impl Transcript {
    pub fn new(split: bool) -> Self {
        Self { split, ..Self::default() }
    }

    /// Returns the new chunks.
    pub fn add(&mut self, event: Event) -> Vec<Chunk> {
        let chunks = event.phrases.iter().map(|phrase| self.chunk(phrase)).collect();
        self.phrases.extend(event.phrases);
        self.warnings.extend(event.warnings);
        self.warnings.truncate(MAX_WARNINGS);
        chunks
    }

    pub fn text(&self) -> String {
        let mut text = String::new();
        for (index, phrase) in self.phrases.iter().enumerate() {
            // The model writes the space before a word, in the scripts that have one.
            let (own, before) = (phrase.text(), &self.phrases[index.saturating_sub(1)]);
            if before.channel != phrase.channel && !own.starts_with(' ') {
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

    pub fn subtitles(&self, format: Subtitles, duration: f64) -> String {
        subtitles::write(&self.phrases, format, self.split, duration)
    }

    fn chunk(&self, phrase: &Phrase) -> Chunk {
        Chunk::new(&phrase.text(), phrase.start..phrase.end, self.split.then_some(phrase.channel))
    }
}
