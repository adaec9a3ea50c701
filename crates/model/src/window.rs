//! An engine's unit of work.

use std::any::Any;
use std::ops::Range;
use std::sync::Arc;

use whisperq_protocol::Task;
use whisperq_protocol::language::Language;

use crate::{Hypothesis, KeywordSearch, Keywords, ModelIndex, Spectrogram, TokenId, Tokens};

pub type WindowId = u64;

#[derive(Clone)]
pub struct Window {
    pub model: ModelIndex,
    /// Finite, and at most `Capabilities::max_window_samples`.
    pub samples: Arc<[f32]>,
    /// From `FeatureExtractor::of_window` of `EngineInfo::mel`.
    pub spectrogram: Option<Arc<Spectrogram>>,
    /// One language is taken as given; among more, or among all if empty, the language is detected.
    pub languages: Vec<Language>,
    /// Only the language is wanted, and no text.
    pub detect_only: bool,
    pub task: Task,
    /// Seconds of speech, if a trained detector found them.
    pub voice_s: Option<f64>,
    /// The samples from the first of that speech to the last.
    pub speech: Option<Range<usize>>,
    /// The samples, in order, that are quiet, and in which that detector finds not even a faint voice. An engine may shorten them.
    pub silences: Vec<Range<usize>>,
    /// Find each token's time.
    pub align: bool,
    /// Background windows are skipped by foreground-only steps.
    pub background: bool,
    pub keywords: Option<Keywords>,
    /// Decides whether to decode again. `None` never retries.
    pub fallback: Option<&'static dyn FallbackPolicy>,
    pub decoder: DecoderOptions,
}

/// For a decoder that continues a text, as Whisper's does. A transducer reads none of them.
#[derive(Clone, Default)]
pub struct DecoderOptions {
    /// Text that came before the audio.
    pub prompt: Tokens,
    /// Text that the hypothesis must begin with, if `Capabilities::takes_prefix`.
    pub prefix: Tokens,
    pub temperature: f32,
    /// Write timestamp tokens.
    pub timestamps: bool,
}

impl Window {
    /// English for the first model, decoded once and without times.
    pub fn plain(samples: Vec<f32>) -> Self {
        Self {
            model: 0,
            samples: samples.into(),
            spectrogram: None,
            languages: vec![Language::ENGLISH],
            detect_only: false,
            task: Task::Transcribe,
            voice_s: None,
            speech: None,
            silences: Vec::new(),
            align: false,
            background: false,
            keywords: None,
            fallback: None,
            decoder: DecoderOptions::default(),
        }
    }

    /// `None` if the language is to be detected.
    pub fn language(&self) -> Option<Language> {
        match self.languages[..] {
            [language] => Some(language),
            _ => None,
        }
    }

    pub fn seconds(&self) -> f64 {
        whisperq_protocol::seconds(self.samples.len())
    }

    pub fn prompt(&self) -> &[TokenId] {
        self.decoder.prompt.ids_for(self.model)
    }

    pub fn prefix(&self) -> &[TokenId] {
        self.decoder.prefix.ids_for(self.model)
    }

    pub fn keyword_search<T: KeywordSearch>(&self) -> Option<&T> {
        let keywords = self.keywords.as_ref().filter(|keywords| keywords.model == self.model)?;
        (&*keywords.search as &dyn Any).downcast_ref()
    }

    /// The likeliest of the window's languages, and its probability among them. `logit` gives `None` for a language
    /// that the model lacks.
    pub fn likeliest(&self, logit: impl Fn(Language) -> Option<f32>) -> (Language, f32) {
        let candidates =
            Language::all().filter(|language| self.languages.is_empty() || self.languages.contains(language));
        let scored: Vec<_> = candidates.filter_map(|language| Some((logit(language)?, language))).collect();
        let Some((best, language)) = scored.iter().max_by(|a, b| a.0.total_cmp(&b.0)) else {
            return (Language::ENGLISH, 1.0);
        };
        (*language, 1.0 / scored.iter().map(|(logit, _)| (logit - best).exp()).sum::<f32>())
    }
}

/// The caller's rules for decoding again. The engine applies them itself, because it still holds the encoder's output.
pub trait FallbackPolicy: Sync {
    /// Whether to cut off a decode that has written this many tokens.
    fn is_runaway(&self, window: &Window, tokens: usize, compression_ratio: &dyn Fn() -> f32) -> bool;

    /// What follows the latest of a window's decodes, each of which has its `DecodeStats`.
    fn after(&self, window: &Window, attempts: &[Hypothesis]) -> Fallback;

    /// Asked by an engine that does not ask `after`: whether a hypothesis is as good as none.
    fn has_failed(&self, _window: &Window, _hypothesis: &Hypothesis) -> bool {
        false
    }

    /// The fewest samples that get a window of their own when the model stops early.
    fn shortest_rest(&self) -> usize;

    /// Asked by an engine for which `no_speech_prob` costs a second encoding.
    fn needs_no_speech_prob(&self, window: &Window, hypothesis: &Hypothesis) -> bool;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fallback {
    /// End with the attempt at this index.
    Keep(usize),
    WithTimestamps,
    /// If this attempt is kept, its tokens are timed by alignment.
    WithoutTimestamps,
    /// For this attempt and all after it.
    WithoutPrompt,
    /// Encode the window again without folding its padding.
    Unfolded,
    Temperature(f32),
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Segment, Token};

    #[test]
    fn a_window_gives_out_only_its_own_models_tokens() {
        let tokens = [7, 8, 9].map(|id| Token { id, ..Token::default() }).into();
        let hypothesis =
            Hypothesis::new(1, Language::ENGLISH, vec![Segment { start: 0.0, end: 1.0, tokens }]);
        let foreign = Tokens { model: 0, ids: vec![5] };
        let prompt = Tokens::concat([hypothesis.prefix(1), foreign, hypothesis.prefix(2)]);
        let decoder = DecoderOptions { prompt, prefix: hypothesis.prefix(2), ..DecoderOptions::default() };
        let own = Window { model: 1, decoder, ..Window::plain(Vec::new()) };
        assert_eq!((own.prompt(), own.prefix()), (&[7, 7, 8][..], &[7, 8][..]));
        let other = Window { model: 0, ..own };
        assert!(other.prompt().is_empty() && other.prefix().is_empty());
    }
}
