//! A segment's tokens as whole words. Tokens split words, and even characters.

use std::ops::Range;
use std::sync::LazyLock;

use icu_segmenter::{WordSegmenter, WordSegmenterBorrowed};

use super::stops;
use crate::session::{Evidence, Pass, Span};
use whisperq_model::{Segment, TokenId};
use whisperq_protocol::language::{Language, Script};
use whisperq_protocol::{Statistics, samples};

/// Speech may begin and end this many seconds beyond what the detector marks.
const LEAD_S: f64 = 0.15;

/// Times are seconds from the start of the audio.
#[derive(Clone, Debug, PartialEq)]
pub struct Phrase {
    pub channel: usize,
    pub start: f64,
    pub end: f64,
    pub words: Vec<Word>,
    /// As the model gave it.
    pub segment_start: f64,
    pub language: Language,
    /// Those of its window.
    window: Statistics,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Word {
    /// With the space before it, if there is one.
    pub text: String,
    pub start: f64,
    pub end: f64,
    pub probability: f32,
    /// Its full stop is its own, and ends no sentence.
    pub(super) is_abbreviated: bool,
    /// Those that begin in it, with their probabilities.
    tokens: Vec<(TokenId, f32)>,
}

impl Phrase {
    /// Tokens that were not aligned share the segment's time evenly.
    pub fn read(segment: &Segment, pass: &Pass, span: &Span) -> Self {
        let (hypothesis, offset) = (&pass.hypothesis, span.time(pass.range.start));
        // The model starts a segment where the music before it starts.
        let voice = span
            .voice_time(pass.range.start + samples(segment.start)..pass.range.start + samples(segment.end));
        let fitted = |voice: Range<f64>| {
            segment.start.max(voice.start - offset - LEAD_S)..segment.end.min(voice.end - offset + LEAD_S)
        };
        let extent =
            voice.filter(|_| span.evidence == Evidence::Speech).map_or(segment.start..segment.end, fitted);
        let share = |time: &Range<f64>, index: usize, count: usize| {
            let at = |index: usize| time.start + (time.end - time.start) * index as f64 / count as f64;
            at(index)..at(index + 1)
        };
        let mut marks = segment.tokens.iter().enumerate().flat_map(|(index, token)| {
            let time = token.time.clone().unwrap_or(share(&extent, index, segment.tokens.len()));
            (0..token.bytes.len()).map(move |byte| {
                (share(&time, byte, token.bytes.len()), token.probability, (byte == 0).then_some(token.id))
            })
        });
        let (mut text, mut by_byte) = (String::new(), Vec::new());
        // A character that the model left unfinished is dropped.
        for chunk in segment.text().utf8_chunks() {
            text += chunk.valid();
            by_byte.extend(marks.by_ref().take(chunk.valid().len()));
            marks.by_ref().take(chunk.invalid().len()).for_each(drop);
        }
        let aligned = segment.tokens.iter().all(|token| token.time.is_some());
        let word = |bytes: Range<usize>| {
            // The pause after a word is put down to its punctuation.
            let spoken = text[bytes.clone()].trim_end_matches(|letter: char| !is_spoken(letter)).len();
            let marks = &by_byte[bytes.start..if spoken > 0 { bytes.start + spoken } else { bytes.end }];
            let time = offset + marks[0].0.start..offset + marks[marks.len() - 1].0.end;
            let Range { start, end } = if aligned { without_pauses(time, &span.pauses) } else { time };
            let probability = marks.iter().map(|mark| mark.1).sum::<f32>() / marks.len() as f32;
            let tokens = by_byte[bytes.clone()].iter().filter_map(|mark| Some((mark.2?, mark.1))).collect();
            Word { text: text[bytes].to_owned(), start, end, probability, is_abbreviated: false, tokens }
        };
        let mut words: Vec<Word> = word_ranges(&text).into_iter().map(word).collect();
        for at in 0..words.len() {
            let next = words.get(at + 1).map(|next| next.text.as_str());
            words[at].is_abbreviated = stops::is_abbreviated(&words[at].text, next, pass.language);
        }
        let mut window = Statistics::default();
        window.no_speech_prob = hypothesis.no_speech_prob;
        (window.compression_ratio, window.temperature) =
            hypothesis.decode.map(|decode| (decode.compression_ratio, decode.temperature)).unzip();
        let (start, end, segment_start) =
            (offset + extent.start, offset + extent.end, offset + segment.start);
        let mut phrase =
            Self { channel: span.channel, start, end, words, segment_start, language: pass.language, window };
        if aligned {
            phrase.fit();
        }
        phrase
    }

    pub fn text(&self) -> String {
        self.words.iter().map(|word| word.text.as_str()).collect()
    }

    pub fn statistics(&self) -> Statistics {
        let (tokens, probabilities): (Vec<TokenId>, Vec<f32>) =
            self.words.iter().flat_map(|word| &word.tokens).copied().unzip();
        let mut statistics = self.window.clone();
        let total: f32 =
            probabilities.iter().map(|probability| probability.max(f32::MIN_POSITIVE).ln()).sum();
        (statistics.avg_logprob, statistics.tokens) = (total / tokens.len().max(1) as f32, tokens);
        statistics
    }

    /// The words from `at` on, as a phrase of their own.
    pub fn split_off(&mut self, at: usize) -> Self {
        let mut rest = Self { words: self.words.split_off(at), window: self.window.clone(), ..*self };
        self.fit();
        rest.fit();
        rest
    }

    /// For text without timestamps, which is one segment however long. Sentences of over ten seconds end
    /// at a comma or a pause.
    pub fn sentences(mut self) -> Vec<Self> {
        let (mut sentences, mut at) = (Vec::new(), 1);
        while let [.., last] = &self.words[..at.min(self.words.len())]
            && let Some(next) = self.words.get(at)
        {
            let is_clause = last.text.ends_with([',', '，']) || next.start - last.end > 0.3;
            if last.ends_sentence() || (is_clause && last.end - self.start > 10.0) {
                let rest = self.split_off(std::mem::take(&mut at));
                sentences.push(std::mem::replace(&mut self, rest));
            }
            at += 1;
        }
        sentences.push(self);
        sentences
    }

    pub fn write_in(&mut self, script: Script) {
        // Which traditional character is meant can depend on the words around it.
        let convert =
            |text: &str| if script == Script::Simplified { hanconv::t2s(text) } else { hanconv::s2tw(text) };
        let whole = convert(&self.text());
        let (keeps_length, mut letters) =
            (whole.chars().count() == self.text().chars().count(), whole.chars());
        for word in &mut self.words {
            word.text = if keeps_length {
                letters.by_ref().take(word.text.chars().count()).collect()
            } else {
                convert(&word.text)
            };
        }
    }

    pub fn clamp(&mut self, limits: Range<f64>) {
        self.times().for_each(|time| *time = time.clamp(limits.start, limits.end));
    }

    fn times(&mut self) -> impl Iterator<Item = &mut f64> {
        let words = self.words.iter_mut().flat_map(|word| [&mut word.start, &mut word.end]);
        [&mut self.start].into_iter().chain(words).chain([&mut self.end])
    }

    /// Takes its times from its words.
    pub fn fit(&mut self) {
        if let Some((first, last)) = self.words.first().zip(self.words.last()) {
            (self.start, self.end) = (first.start, last.end);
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
    pub(super) fn merged(words: &[Self], text: String) -> Self {
        Self {
            text,
            start: words[0].start,
            end: words[words.len() - 1].end,
            probability: words.iter().map(|word| word.probability).sum::<f32>() / words.len() as f32,
            is_abbreviated: false,
            tokens: words.iter().flat_map(|word| &word.tokens).copied().collect(),
        }
    }

    /// The space and punctuation before its letters, the letters, and the punctuation after them.
    pub(super) fn parts(&self) -> (&str, &str, &str) {
        let (opening, rest) = self.text.split_at(self.text.find(is_spoken).unwrap_or(0));
        let (letters, closing) = rest.split_at(rest.trim_end_matches(|letter| !is_spoken(letter)).len());
        (opening, letters, closing)
    }

    pub fn ends_sentence(&self) -> bool {
        self.text
            .trim_end_matches(['"', '\'', '”', '’', '»', '」', ')'])
            .ends_with(['.', '?', '!', '…', '。', '？', '！', '؟', '।'])
            && !self.is_abbreviated
    }

    /// For comparing: in lower case, without punctuation.
    pub fn key(&self) -> String {
        self.text.chars().filter(|letter| letter.is_alphanumeric()).flat_map(char::to_lowercase).collect()
    }
}

/// Thai, Lao, Myanmar, Khmer, kana and Han.
pub fn is_unspaced(letter: char) -> bool {
    matches!(letter as u32,
        0x0e00..=0x0eff | 0x1000..=0x109f | 0x1780..=0x17ff | 0x3041..=0x30ff | 0x3400..=0x9fff | 0x20000..=0x323af)
}

fn is_spoken(letter: char) -> bool {
    letter.is_alphanumeric() || is_unspaced(letter)
}

/// They cover the text, unless it is blank. Punctuation goes with its word.
fn word_ranges(text: &str) -> Vec<Range<usize>> {
    static SEGMENTER: LazyLock<WordSegmenterBorrowed> =
        LazyLock::new(|| WordSegmenter::new_auto(Default::default()));
    const OPENING: [char; 8] = ['“', '‘', '（', '《', '「', '『', '【', '〈'];
    let mut starts: Vec<usize> = text.match_indices(char::is_whitespace).map(|(at, _)| at).collect();
    if text.contains(is_unspaced) {
        starts.extend(SEGMENTER.segment_str(text).filter_map(|at| {
            let (before, after) = (text[..at].trim_end_matches(OPENING), &text[at..]);
            let is_edge =
                after.starts_with(is_unspaced) || !before.ends_with(|letter: char| letter.is_ascii());
            (after.starts_with(is_spoken) && is_edge && !before.ends_with(' ')).then_some(before.len())
        }));
    }
    starts.extend([0, text.len()]);
    starts.sort_unstable();
    starts.dedup();
    let mut ranges: Vec<Range<usize>> = Vec::new();
    for range in starts.windows(2).map(|ends| ends[0]..ends[1]) {
        match ranges.last_mut() {
            Some(last)
                if !text[range.clone()].contains(is_spoken) || !text[last.clone()].contains(is_spoken) =>
            {
                last.end = range.end
            }
            _ => ranges.push(range),
        }
    }
    ranges.retain(|range| !text[range.clone()].trim().is_empty());
    ranges
}

/// Alignment gives every moment to some token. A word keeps the longer side of a pause.
fn without_pauses(mut time: Range<f64>, pauses: &[Range<f64>]) -> Range<f64> {
    for pause in pauses {
        let (before, after) = (pause.start - time.start, time.end - pause.end);
        if pause.start < time.end && time.start < pause.end && before.max(after) > 0.0 {
            time = if after >= before { pause.end..time.end } else { time.start..pause.start };
        }
    }
    time
}
