//! Windows in, text and times out.

mod batched;
mod check;
#[cfg(feature = "fake-engine")]
mod fake;
mod load;
mod memory;
mod timing;
mod whispercpp;

use std::ops::Range;
use std::sync::Arc;

use crate::model::{Token, Vocab};
use crate::protocol::language::Language;
use crate::protocol::options::Task;

pub use batched::Folding;
use batched::{Mel, Spectrogram};
pub use check::report_verdict;
pub use load::load;
pub use timing::{Workload, time};

/// The longest window, in samples.
pub const WINDOW_SAMPLES: usize = 30 * crate::protocol::SAMPLE_RATE;

pub type WindowId = u64;

/// A synchronous back end. It stays on the thread that loaded it.
pub trait Engine {
    fn about(&self) -> &About;

    /// Takes in a micro-batch, whole or not at all. At most `About::rows` windows run at once.
    fn start(&mut self, batch: &[(WindowId, Arc<Window>)]) -> Result<(), Fault>;

    /// Advances running windows a little and returns those that finished.
    fn step(&mut self, turn: Turn) -> Vec<(WindowId, Result<Heard, Fault>)>;

    fn cancel(&mut self, id: WindowId);
}

/// Which windows a step is for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Turn {
    All,
    /// Those that are not `Window::bulk`.
    Short,
}

impl Turn {
    fn includes(self, window: &Window) -> bool {
        self == Self::All || !window.bulk
    }
}

/// What the scheduler and the log need to know of an engine.
#[derive(Clone)]
pub struct About {
    pub name: &'static str,
    pub device: String,
    /// The most windows in a micro-batch, and in the engine.
    pub batch_size: usize,
    pub rows: usize,
    pub folding: Folding,
    /// If it is there, windows should come with their `spectrogram`: the device would wait for it.
    pub mel: Option<Arc<Mel>>,
    /// Bytes that running windows may take together.
    pub memory_budget: usize,
    pub bytes_per_window: usize,
    pub bytes_per_position: usize,
}

impl About {
    /// The encoder positions of a window: the unit in which work is estimated.
    pub fn positions(&self, samples: usize, language: Option<Language>) -> usize {
        batched::positions(samples, self.folding.applies(language)).len()
    }

    pub fn bytes(&self, positions: usize) -> usize {
        self.bytes_per_window + self.bytes_per_position * positions
    }
}

/// At most 30 s of finite samples.
#[derive(Clone)]
pub struct Window {
    pub samples: Arc<[f32]>,
    /// Of the samples, by `About::mel`.
    pub spectrogram: Option<Arc<Spectrogram>>,
    /// One language is taken as given; among more, or among all if empty, it is detected.
    pub languages: Vec<Language>,
    pub task: Task,
    pub prompt: Vec<Token>,
    pub temperature: f32,
    pub timestamps: bool,
    /// Find each token's time.
    pub align: bool,
    /// It is one of a long recording's many, and nobody waits for it alone.
    pub bulk: bool,
}

impl Window {
    pub fn plain(samples: Vec<f32>) -> Self {
        Self {
            samples: samples.into(),
            spectrogram: None,
            languages: vec![Language::ENGLISH],
            task: Task::Transcribe,
            prompt: Vec::new(),
            temperature: 0.0,
            timestamps: false,
            align: false,
            bulk: false,
        }
    }

    pub fn language(&self) -> Option<Language> {
        match self.languages[..] {
            [language] => Some(language),
            _ => None,
        }
    }

    /// The likeliest candidate and its probability among them. `logit` gives `None` for one that the
    /// model lacks.
    fn likeliest(&self, logit: impl Fn(Language) -> Option<f32>) -> (Language, f32) {
        let candidates =
            Language::all().filter(|language| self.languages.is_empty() || self.languages.contains(language));
        let scored: Vec<_> = candidates.filter_map(|language| Some((logit(language)?, language))).collect();
        let Some((best, language)) = scored.iter().max_by(|a, b| a.0.total_cmp(&b.0)) else {
            return (Language::ENGLISH, 1.0);
        };
        (*language, 1.0 / scored.iter().map(|(logit, _)| (logit - best).exp()).sum::<f32>())
    }
}

/// What was heard in a window. Without speech it has no segments.
#[derive(Clone, Debug, PartialEq)]
pub struct Heard {
    pub language: Language,
    /// The language's probability.
    pub certainty: f32,
    /// The model's probability that there is no speech.
    pub no_speech: f32,
    pub segments: Vec<Segment>,
    /// The model stopped early, and the samples from here on need a window of their own.
    pub resume_at: Option<usize>,
    /// The text ran into the token limit at every temperature.
    pub incomplete: bool,
    /// Decodes beyond the first.
    pub fallbacks: u32,
}

impl Heard {
    pub fn complete(language: Language, segments: Vec<Segment>) -> Self {
        Self {
            language,
            certainty: 1.0,
            no_speech: 0.0,
            segments,
            resume_at: None,
            incomplete: false,
            fallbacks: 0,
        }
    }

    /// Of the text tokens.
    pub fn mean_log_probability(&self) -> f32 {
        self.tokens().map(|spoken| spoken.probability.ln()).sum::<f32>() / self.tokens().count().max(1) as f32
    }

    /// Whether the text is short and unsure, as what the model makes up is.
    pub fn is_suspect(&self) -> bool {
        self.tokens().count() < 12 && self.mean_log_probability() < -0.3
    }

    pub fn tokens(&self) -> impl Iterator<Item = &Spoken> {
        self.segments.iter().flat_map(|segment| &segment.tokens)
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Segment {
    /// Seconds from the start of the window, and within it.
    pub start: f64,
    pub end: f64,
    pub tokens: Vec<Spoken>,
}

impl Segment {
    /// UTF-8, unless the model erred.
    pub fn text(&self) -> Vec<u8> {
        self.tokens.iter().flat_map(|token| &token.bytes).copied().collect()
    }
}

/// A text token.
#[derive(Clone, Debug, PartialEq)]
pub struct Spoken {
    pub token: Token,
    /// They may be part of a character.
    pub bytes: Vec<u8>,
    pub probability: f32,
    /// With `Window::align`.
    pub time: Option<Range<f64>>,
}

impl Spoken {
    fn new(token: Token, probability: f32, vocab: &Vocab) -> Self {
        Self { token, bytes: vocab.bytes(&[token]), probability, time: None }
    }
}

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Fault {
    #[error("the engine is out of memory")]
    OutOfMemory,
    #[error("{0}")]
    Failed(String),
}

impl From<crate::ggml::Error> for Fault {
    fn from(error: crate::ggml::Error) -> Self {
        match error {
            crate::ggml::Error::OutOfMemory => Self::OutOfMemory,
            other => Self::Failed(other.to_string()),
        }
    }
}
