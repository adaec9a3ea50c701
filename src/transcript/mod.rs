//! From the results of windows to text, chunks, words and subtitles.
//!
//! `words` reads a segment as a phrase, `clean` removes what nobody said, and `seam` joins windows
//! that overlap.

mod clean;
mod seam;
mod subtitles;
#[cfg(test)]
mod tests;
mod words;

use std::collections::HashMap;

use crate::audio::Piece;
use crate::engine::Heard;
use crate::protocol::{self, Chunk, Subtitles, seconds};
pub use clean::is_invented;
use words::{Phrase, Word};

const MOST_WARNINGS: usize = 20;

#[derive(Default)]
pub struct Transcript {
    split: bool,
    /// Final, and in the order of their starts.
    settled: Vec<Phrase>,
    /// A later window may still change these, or go before them.
    open: Vec<Phrase>,
    /// By channel: the sample at which its latest window ended, and the time of its last final word.
    ends: HashMap<usize, (usize, f64)>,
    pub warnings: Vec<String>,
}

impl Transcript {
    pub fn new(split: bool) -> Self {
        Self { split, ..Self::default() }
    }

    /// Pieces come in order, each with what was heard from some samples of it on. Returns the chunks
    /// that are now final.
    pub fn push(&mut self, piece: &Piece, passes: &[(usize, Heard)]) -> Vec<Chunk> {
        let mut phrases = Vec::new();
        for (from, heard) in passes {
            let offset = seconds(piece.offset + from);
            let mut read: Vec<Phrase> =
                heard.segments.iter().map(|segment| Phrase::read(segment, offset, piece)).collect();
            clean::remove_markers(&mut read);
            let looped = clean::remove_loops(&mut read, heard.incomplete);
            if (looped || heard.incomplete) && self.warnings.len() < MOST_WARNINGS {
                self.warnings.push(format!(
                    "the model lost its way in the window at {offset:.1} s, so words may be missing"
                ));
            }
            phrases.extend(read);
        }
        if !passes.is_empty() {
            let covered = std::mem::replace(&mut self.ends.entry(piece.channel).or_default().0, piece.end);
            if piece.offset < covered {
                let mut earlier: Vec<_> =
                    self.open.extract_if(.., |phrase| phrase.channel == piece.channel).collect();
                seam::join(&mut earlier, &mut phrases, seconds(piece.offset)..seconds(covered));
                self.open.extend(earlier);
            }
        }
        self.open.extend(phrases);
        self.settle(seconds(piece.settled))
    }

    fn settle(&mut self, until: f64) -> Vec<Chunk> {
        self.open.retain(|phrase| !phrase.words.is_empty());
        // Within a channel the order is that of the text, whatever the times say.
        let mut latest: HashMap<usize, f64> =
            self.ends.iter().map(|(channel, end)| (*channel, end.1)).collect();
        for phrase in &mut self.open {
            let latest = latest.entry(phrase.channel).or_default();
            *latest = phrase.keep_after(*latest);
        }
        self.open.sort_by(|a, b| a.start.total_cmp(&b.start));
        let count = self.open.iter().take_while(|phrase| phrase.end <= until + 1e-6).count();
        let first = self.settled.len();
        for phrase in self.open.drain(..count) {
            self.ends.entry(phrase.channel).or_default().1 = phrase.end;
            self.settled.push(phrase);
        }
        self.settled[first..].iter().map(|phrase| self.chunk(phrase)).collect()
    }

    pub fn text(&self) -> String {
        let mut text = String::new();
        for (index, phrase) in self.settled.iter().enumerate() {
            // The model writes the space before a word, in the scripts that have one.
            let (own, before) = (phrase.text(), &self.settled[index.saturating_sub(1)]);
            if before.channel != phrase.channel && !own.starts_with(' ') {
                text.push(' ');
            }
            text += &own;
        }
        text.trim().to_owned()
    }

    pub fn chunks(&self) -> Vec<Chunk> {
        self.settled.iter().map(|phrase| self.chunk(phrase)).collect()
    }

    pub fn words(&self) -> Vec<protocol::Word> {
        let word = |phrase: &Phrase, word: &Word| protocol::Word {
            word: word.text.trim().to_owned(),
            start: rounded(word.start),
            end: rounded(word.end),
            probability: rounded(word.probability.into()),
            channel: self.split.then_some(phrase.channel),
        };
        let mut words: Vec<_> = self
            .settled
            .iter()
            .flat_map(|phrase| phrase.words.iter().map(move |each| word(phrase, each)))
            .collect();
        words.sort_by(|a, b| a.start.total_cmp(&b.start));
        words
    }

    pub fn subtitles(&self, format: Subtitles, duration: f64) -> String {
        subtitles::write(&self.settled, format, self.split, duration)
    }

    fn chunk(&self, phrase: &Phrase) -> Chunk {
        let (start, end) = (rounded(phrase.start), rounded(phrase.end));
        let channel = self.split.then_some(phrase.channel);
        Chunk { text: phrase.text().trim().to_owned(), start, end, timestamp: [start, end], channel }
    }
}

/// To milliseconds, downwards, so that no time lies past the end of the audio.
pub fn rounded(time: f64) -> f64 {
    (time * 1000.0 + 1e-6).floor() / 1000.0
}
