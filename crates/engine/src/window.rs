//! An engine's unit of work.

use std::ops::Range;
use std::sync::Arc;

use whisperq_protocol::Task;
use whisperq_protocol::language::Language;

use crate::spectrogram::Spectrogram;
use crate::{FallbackPolicy, Keywords, TokenId};

pub type WindowId = u64;

#[derive(Clone)]
pub struct Window {
    /// Its place among the worker's models.
    pub model: usize,
    /// Finite, and at most `Capabilities::max_window_samples`.
    pub samples: Arc<[f32]>,
    /// Of the samples, by `EngineInfo::mel`.
    pub spectrogram: Option<Arc<Spectrogram>>,
    /// One language is taken as given; among more, or among all if empty, it is detected.
    pub languages: Vec<Language>,
    /// Only the language is wanted, and no text.
    pub detect_only: bool,
    pub task: Task,
    /// Text that came before the audio.
    pub prompt: Vec<TokenId>,
    pub keywords: Option<Arc<Keywords>>,
    /// Text that the hypothesis must begin with.
    pub prefix: Vec<TokenId>,
    pub temperature: f32,
    /// Seconds of speech in it, if a trained detector says so. Only `fallback` reads it.
    pub voice_s: Option<f64>,
    /// The samples from the first of that speech to the last.
    pub speech: Option<Range<usize>>,
    /// Without one, the first decode stands.
    pub fallback: Option<&'static dyn FallbackPolicy>,
    pub timestamps: bool,
    /// Find each token's time.
    pub align: bool,
    /// It stands still in a `Turn::Foreground`.
    pub background: bool,
}

impl Window {
    /// English, decoded once and without times.
    pub fn plain(samples: Vec<f32>) -> Self {
        Self {
            model: 0,
            samples: samples.into(),
            spectrogram: None,
            languages: vec![Language::ENGLISH],
            detect_only: false,
            task: Task::Transcribe,
            prompt: Vec::new(),
            keywords: None,
            prefix: Vec::new(),
            temperature: 0.0,
            voice_s: None,
            speech: None,
            fallback: None,
            timestamps: false,
            align: false,
            background: false,
        }
    }

    /// `None` if it is to be detected.
    pub fn language(&self) -> Option<Language> {
        match self.languages[..] {
            [language] => Some(language),
            _ => None,
        }
    }

    pub fn seconds(&self) -> f64 {
        whisperq_protocol::seconds(self.samples.len())
    }

    /// The likeliest candidate and its probability among them. `logit` gives `None` for one that the
    /// model lacks.
    pub(crate) fn likeliest(&self, logit: impl Fn(Language) -> Option<f32>) -> (Language, f32) {
        let candidates =
            Language::all().filter(|language| self.languages.is_empty() || self.languages.contains(language));
        let scored: Vec<_> = candidates.filter_map(|language| Some((logit(language)?, language))).collect();
        let Some((best, language)) = scored.iter().max_by(|a, b| a.0.total_cmp(&b.0)) else {
            return (Language::ENGLISH, 1.0);
        };
        (*language, 1.0 / scored.iter().map(|(logit, _)| (logit - best).exp()).sum::<f32>())
    }
}
