//! What a loaded model can do. Sessions and the scheduler ask this, and know no model family.

use std::ops::Deref;
use std::sync::Arc;

use whisperq_protocol::language::Language;

use crate::{KeywordSearch, Keywords, ModelIndex, TokenId, Tokens};

pub trait SpeechModel: Send + Sync {
    fn name(&self) -> &str;

    fn capabilities(&self) -> &Capabilities;

    /// A window's encoder positions, which stand for its time and memory. `None` detects the language.
    fn cost(&self, samples: usize, language: Option<Language>) -> usize;

    /// The text tokens of a prompt, for a model that takes one.
    fn encode_prompt(&self, _text: &str) -> Vec<TokenId> {
        Vec::new()
    }

    /// `None` if the model has no search that favours words, and must get them in its prompt. `hints` are words that
    /// may or may not be rare, and are favoured less.
    fn keyword_search(&self, _keywords: &[String], _hints: &[String]) -> Option<Arc<dyn KeywordSearch>> {
        None
    }
}

/// One of a worker's models, with its index.
#[derive(Clone, Copy)]
pub struct ModelRef<'a> {
    index: ModelIndex,
    model: &'a dyn SpeechModel,
}

impl<'a> ModelRef<'a> {
    pub fn all(models: &'a [Arc<dyn SpeechModel>]) -> impl Iterator<Item = Self> {
        models.iter().enumerate().map(|(index, model)| Self { index, model: &**model })
    }

    pub fn index(self) -> ModelIndex {
        self.index
    }

    pub fn tokenize(self, text: &str) -> Tokens {
        Tokens { model: self.index, ids: self.model.encode_prompt(text) }
    }

    pub fn keywords(self, keywords: &[String], hints: &[String]) -> Option<Keywords> {
        Some(Keywords { model: self.index, search: self.model.keyword_search(keywords, hints)? })
    }
}

impl<'a> Deref for ModelRef<'a> {
    type Target = dyn SpeechModel + 'a;

    fn deref(&self) -> &Self::Target {
        self.model
    }
}

#[derive(Clone, Debug)]
pub struct Capabilities {
    /// At least one.
    pub languages: Vec<Language>,
    /// The model tells its languages apart by their sound, and writes the one that it is told. Any other model writes
    /// the same whatever it is told, and does not know which language that is.
    pub detects_language: bool,
    pub translation: Translation,
    /// 0 if the model takes no prompt.
    pub max_prompt_tokens: usize,
    /// The engine can force a hypothesis to begin with given tokens.
    pub takes_prefix: bool,
    pub takes_temperature: bool,
    /// A short window costs less than a full one although the model pads it, at least where the language is given.
    pub folds_padding: bool,
    pub max_window_samples: usize,
}

/// Whether a model translates into English. Each text says why not, and follows the model's name in a message.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Translation {
    Supported,
    /// The model takes the task, but does not do it.
    Untrained(&'static str),
    Unsupported(&'static str),
}
