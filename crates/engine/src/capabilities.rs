//! What a loaded model can do. Sessions and the scheduler ask this, and know no model family.

use whisperq_protocol::language::Language;

use crate::{Keywords, TokenId};

pub trait SpeechModel: Send + Sync {
    fn name(&self) -> &str;

    fn capabilities(&self) -> &Capabilities;

    /// A window's encoder positions, which stand for its time and memory. `None` detects the language.
    fn cost(&self, samples: usize, language: Option<Language>) -> usize;

    /// For prompts and prefixes. It never gives a control token.
    fn tokenize(&self, text: &str) -> Vec<TokenId>;

    /// `None` if the model has no search that favours words, and must get them in its prompt. `hints` are words that
    /// may or may not be rare, and are favoured less.
    fn keywords(&self, _keywords: &[String], _hints: &[String]) -> Option<Keywords> {
        None
    }
}

#[derive(Clone, Debug)]
pub struct Capabilities {
    /// At least one.
    pub languages: Vec<Language>,
    /// It tells its languages apart by their sound, and writes the one that it is told. Otherwise it writes
    /// the same whatever it is told, and does not know which language that is.
    pub detects_language: bool,
    pub translation: Translation,
    /// 0 if it takes no prompt.
    pub max_prompt_tokens: usize,
    pub max_window_samples: usize,
}

/// Into English. Each text says why not, after the model's name.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Translation {
    Supported,
    /// It takes the task, but does not do it.
    Untrained(&'static str),
    Unsupported(&'static str),
}
