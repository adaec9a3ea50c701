//! Windows in, text and times out.

mod batched;
mod check;
#[cfg(feature = "fake-engine")]
mod fake;
mod load;
mod memory;
mod whispercpp;

use std::sync::Arc;

use crate::model::Token;
use crate::protocol::language::Language;
use crate::protocol::options::Task;

pub use check::compare_engines;
pub use load::load;

/// The longest window, in samples.
pub const WINDOW_SAMPLES: usize = 30 * crate::protocol::SAMPLE_RATE;

pub type WindowId = u64;

/// A synchronous back end. It stays on the thread that loaded it.
pub trait Engine {
    fn about(&self) -> &About;

    /// Takes in a micro-batch, whole or not at all. At most `About::rows` windows run at once.
    fn start(&mut self, batch: &[(WindowId, Arc<Window>)]) -> Result<(), Fault>;

    /// Advances all running windows a little and returns those that finished.
    fn step(&mut self) -> Vec<(WindowId, Result<Heard, Fault>)>;

    fn cancel(&mut self, id: WindowId);
}

/// What the scheduler and the log need to know of an engine.
#[derive(Clone, Debug)]
pub struct About {
    pub name: &'static str,
    pub device: String,
    pub rows: usize,
    pub folds: bool,
    /// Bytes that running windows may take together.
    pub memory_budget: usize,
    pub bytes_per_window: usize,
    pub bytes_per_position: usize,
}

impl About {
    /// The encoder positions of a window: the unit in which work is estimated.
    pub fn positions(&self, samples: usize) -> usize {
        batched::positions(samples, self.folds).len()
    }

    pub fn bytes(&self, positions: usize) -> usize {
        self.bytes_per_window + self.bytes_per_position * positions
    }
}

/// At most 30 s of finite samples.
#[derive(Clone)]
pub struct Window {
    pub samples: Vec<f32>,
    /// One language is taken as given; among more, or among all if empty, it is detected.
    pub languages: Vec<Language>,
    pub task: Task,
    pub prompt: Vec<Token>,
    pub temperature: f32,
    pub timestamps: bool,
}

impl Window {
    pub fn plain(samples: Vec<f32>) -> Self {
        Self {
            samples,
            languages: vec![Language::ENGLISH],
            task: Task::Transcribe,
            prompt: Vec::new(),
            temperature: 0.0,
            timestamps: false,
        }
    }

    pub fn language(&self) -> Option<Language> {
        match self.languages[..] {
            [language] => Some(language),
            _ => None,
        }
    }

    /// The candidate with the highest score. `score` gives `None` for one that the model lacks.
    fn likeliest(&self, score: impl Fn(Language) -> Option<f32>) -> Language {
        let candidates =
            Language::all().filter(|language| self.languages.is_empty() || self.languages.contains(language));
        let scored = candidates.filter_map(|language| Some((score(language)?, language)));
        scored.max_by(|a, b| a.0.total_cmp(&b.0)).map_or(Language::ENGLISH, |best| best.1)
    }
}

/// What was heard in a window. Without speech it has no segments.
#[derive(Clone, Debug, PartialEq)]
pub struct Heard {
    pub language: Language,
    pub segments: Vec<Segment>,
    /// The model stopped early, and the samples from here on need a window of their own.
    pub resume_at: Option<usize>,
    /// The text ran into the token limit at every temperature.
    pub incomplete: bool,
    /// Decodes beyond the first.
    pub fallbacks: u32,
}

impl Heard {
    fn complete(language: Language, segments: Vec<Segment>) -> Self {
        Self { language, segments, resume_at: None, incomplete: false, fallbacks: 0 }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Segment {
    /// Seconds from the start of the window, and within it.
    pub start: f64,
    pub end: f64,
    /// UTF-8, unless the model erred.
    pub text: Vec<u8>,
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
