//! Timed text. Times are seconds from the start of the audio.

use std::ops::Range;
use std::sync::Arc;

use whisperq_model::{Piece, TokenId};
use whisperq_protocol::language::Language;
use whisperq_protocol::{Skipped, Statistics};

/// What has become final with one span, and never changes again.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Event {
    /// In the order of their starts.
    pub phrases: Vec<Phrase>,
    /// With speakers, the span's voices. Their times count from the start of the audio.
    pub pieces: Vec<Piece>,
    pub skipped: Vec<Skipped>,
    pub other_languages: Vec<OtherLanguage>,
    pub warnings: Vec<String>,
    /// All audio before this time has been transcribed. In a stream, that holds only for `channel`.
    pub until: f64,
    /// The span's channel.
    pub channel: usize,
    /// In a stream, where the span's voice ends, if none of it is in a later span.
    pub voice_end: Option<f64>,
    /// The span ends at a commit or at the end of the audio.
    pub closes: bool,
}

/// Speech that is not in the recording's language.
#[derive(Clone, Debug, PartialEq)]
pub struct OtherLanguage {
    pub time: Range<f64>,
    /// `None` for a language that no model has.
    pub language: Option<Language>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Phrase {
    pub channel: usize,
    /// A label or a name, once the speakers are known.
    pub speaker: Option<Arc<str>>,
    pub start: f64,
    pub end: f64,
    pub words: Vec<Word>,
    /// The start that the model gave to the phrase's segment.
    pub segment_start: f64,
    pub language: Language,
    /// The statistics that hold for the phrase's whole window.
    pub window: Statistics,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Word {
    /// With the space before it, if there is one.
    pub text: String,
    pub start: f64,
    pub end: f64,
    pub probability: f32,
    /// The word's full stop ends no sentence.
    pub is_abbreviated: bool,
    /// The tokens that begin in the word, with their probabilities.
    pub tokens: Vec<(TokenId, f32)>,
}

/// A word's letters, and the space and punctuation around them.
pub struct Parts<'a> {
    pub opening: &'a str,
    pub letters: &'a str,
    pub closing: &'a str,
}

impl Phrase {
    pub fn text(&self) -> String {
        self.words.iter().map(|word| word.text.as_str()).collect()
    }

    pub fn statistics(&self) -> Statistics {
        let tokens = || self.words.iter().flat_map(|word| &word.tokens);
        let total: f32 = tokens().map(|(_, probability)| probability.max(f32::MIN_POSITIVE).ln()).sum();
        let mut statistics = self.window.clone();
        statistics.tokens = tokens().map(|(id, _)| *id).collect();
        statistics.avg_logprob = total / statistics.tokens.len().max(1) as f32;
        statistics
    }

    /// The words from `at` on, as a phrase of their own.
    pub fn split_off(&mut self, at: usize) -> Self {
        let mut rest = Self {
            words: self.words.split_off(at),
            window: self.window.clone(),
            speaker: self.speaker.clone(),
            ..*self
        };
        self.fit();
        rest.fit();
        rest
    }

    pub fn clamp(&mut self, limits: Range<f64>) {
        self.times().for_each(|time| *time = time.clamp(limits.start, limits.end));
    }

    fn times(&mut self) -> impl Iterator<Item = &mut f64> {
        let words = self.words.iter_mut().flat_map(|word| [&mut word.start, &mut word.end]);
        [&mut self.start].into_iter().chain(words).chain([&mut self.end])
    }

    /// Sets the phrase's times to those of its words.
    pub fn fit(&mut self) {
        if let Some((first, last)) = self.words.first().zip(self.words.last()) {
            self.start = first.start;
            self.end = last.end;
        }
    }

    /// Moves up whatever lies before `time` or out of order, and returns the phrase's end.
    pub fn keep_after(&mut self, mut time: f64) -> f64 {
        for moment in self.times() {
            time = time.max(*moment);
            *moment = time;
        }
        time
    }
}

impl Word {
    /// One word in place of several, with their time and their tokens.
    pub fn merged(words: &[&Self]) -> Self {
        Self {
            text: words.iter().map(|word| word.text.as_str()).collect(),
            start: words[0].start,
            end: words[words.len() - 1].end,
            probability: words.iter().map(|word| word.probability).sum::<f32>() / words.len() as f32,
            is_abbreviated: false,
            tokens: words.iter().flat_map(|word| &word.tokens).copied().collect(),
        }
    }

    pub fn parts(&self) -> Parts<'_> {
        let (opening, rest) = self.text.split_at(self.text.find(is_spoken).unwrap_or(0));
        let (letters, closing) = rest.split_at(rest.trim_end_matches(|letter| !is_spoken(letter)).len());
        Parts { opening, letters, closing }
    }

    pub fn ends_sentence(&self) -> bool {
        let text = self.text.trim_end_matches(['"', '\'', '”', '’', '»', '」', ')']);
        text.ends_with(['.', '?', '!', '…', '。', '？', '！', '؟', '।']) && !self.is_abbreviated
    }

    /// The word for comparing: in lower case, without punctuation.
    pub fn key(&self) -> String {
        self.text.chars().filter(|letter| letter.is_alphanumeric()).flat_map(char::to_lowercase).collect()
    }
}

/// Scripts without spaces between words: Thai, Lao, Myanmar, Khmer, kana and Han.
pub fn is_unspaced(letter: char) -> bool {
    matches!(letter as u32,
        0x0e00..=0x0eff | 0x1000..=0x109f | 0x1780..=0x17ff | 0x3041..=0x30ff | 0x3400..=0x9fff | 0x20000..=0x323af)
}

pub fn is_spoken(letter: char) -> bool {
    letter.is_alphanumeric() || is_unspaced(letter)
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Phrase {
        /// English, with half a second for each word.
        pub(crate) fn spoken(text: &str, channel: usize, start: f64) -> Self {
            let word = |(text, index): (&str, u16)| Word {
                text: format!(" {text}"),
                start: start + 0.5 * f64::from(index),
                end: start + 0.5 * f64::from(index + 1),
                probability: 0.5,
                is_abbreviated: false,
                tokens: vec![(index.into(), 0.5)],
            };
            let words: Vec<Word> = text.split(' ').zip(0..).map(word).collect();
            let end = words[words.len() - 1].end;
            let window = Statistics::default();
            Self {
                channel,
                speaker: None,
                start,
                end,
                words,
                segment_start: start,
                language: Language::ENGLISH,
                window,
            }
        }
    }

    #[test]
    fn each_half_of_a_split_phrase_has_its_own_times_and_tokens() {
        let mut first = Phrase::spoken("One two three", 0, 4.0);
        let second = first.split_off(2);
        assert_eq!((first.start, first.end, first.statistics().tokens), (4.0, 5.0, vec![0, 1]));
        assert_eq!((second.start, second.end, second.statistics().tokens), (5.0, 5.5, vec![2]));
    }
}
