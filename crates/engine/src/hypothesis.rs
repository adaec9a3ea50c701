//! What every engine reports of a window. `None` means that the engine does not know.

use std::io::Write;
use std::ops::Range;

use flate2::Compression;
use flate2::write::ZlibEncoder;
use whisperq_protocol::language::Language;

use crate::model::{TokenId, Vocab};

#[derive(Clone, Debug, PartialEq)]
pub struct Hypothesis {
    pub language: Language,
    pub language_probability: f32,
    pub no_speech_prob: Option<f32>,
    pub segments: Vec<Segment>,
    /// The model stopped early, and the samples from here on need a window of their own.
    pub resume_at: Option<usize>,
    pub decode: Option<DecodeStats>,
}

/// How the decode that gave a hypothesis went.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct DecodeStats {
    /// With timestamps, and with text that `resume_at` leaves to the next window.
    pub tokens: usize,
    pub avg_logprob: f32,
    /// Of the text, with zlib.
    pub compression_ratio: f32,
    /// Of the end token. `None` if the decode was cut off.
    pub end_logprob: Option<f32>,
    pub temperature: f32,
    pub timestamps: bool,
    /// The window's padding was folded.
    pub folded: bool,
    /// The window has a prompt, and this decode went without it.
    pub prompt_dropped: bool,
    /// The window's decodes beyond the first.
    pub fallbacks: usize,
}

impl Hypothesis {
    pub fn new(language: Language, segments: Vec<Segment>) -> Self {
        Self {
            language,
            language_probability: 1.0,
            no_speech_prob: None,
            segments,
            resume_at: None,
            decode: None,
        }
    }

    pub fn tokens(&self) -> impl Iterator<Item = &Token> {
        self.segments.iter().flat_map(|segment| &segment.tokens)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Segment {
    /// Seconds from the start of the window, and within it.
    pub start: f64,
    pub end: f64,
    pub tokens: Vec<Token>,
}

impl Segment {
    /// UTF-8, unless the model erred.
    pub fn text(&self) -> Vec<u8> {
        self.tokens.iter().flat_map(|token| &token.bytes).copied().collect()
    }
}

/// A text token.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Token {
    pub id: TokenId,
    /// They may be part of a character.
    pub bytes: Vec<u8>,
    pub probability: f32,
    /// With `Window::align`.
    pub time: Option<Range<f64>>,
}

impl Token {
    pub(crate) fn new(id: TokenId, probability: f32, vocab: &Vocab) -> Self {
        Self { id, bytes: vocab.bytes(&[id]), probability, time: None }
    }
}

pub fn compression_ratio(text: &[u8]) -> f32 {
    let mut encoder = ZlibEncoder::new(Vec::new(), Compression::best());
    let compressed = encoder.write_all(text).and_then(|()| encoder.finish());
    compressed.map_or(0.0, |compressed| text.len() as f32 / compressed.len() as f32)
}
