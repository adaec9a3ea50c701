//! What every engine reports of a window. `None` means that the engine does not know.

use std::ops::Range;

use whisperq_protocol::language::Language;

use crate::{ModelIndex, TokenId, Tokens};

#[derive(Clone, Debug, PartialEq)]
pub struct Hypothesis {
    /// The model that wrote the tokens.
    pub model: ModelIndex,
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
    /// Counts timestamp tokens, and text that `resume_at` leaves to the next window.
    pub tokens: usize,
    pub avg_logprob: f32,
    /// The text's compression ratio with zlib.
    pub compression_ratio: f32,
    /// The end token's log probability. `None` if the decode was cut off.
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
    pub fn new(model: ModelIndex, language: Language, segments: Vec<Segment>) -> Self {
        Self {
            model,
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

    /// The first `count` tokens, for a later window of the same model to begin with.
    pub fn prefix(&self, count: usize) -> Tokens {
        Tokens { model: self.model, ids: self.tokens().take(count).map(|token| token.id).collect() }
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
    /// The bytes may be only part of a character.
    pub bytes: Vec<u8>,
    pub probability: f32,
    /// Set with `Window::align`.
    pub time: Option<Range<f64>>,
}
