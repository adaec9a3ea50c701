//! Text in one model's vocabulary, tagged with that model.
//!
//! Only a `ModelRef` or a `Hypothesis` makes such a value, and a `Window` gives it out only if the window is that
//! model's. So one model's tokens cannot reach another.

use std::any::Any;
use std::sync::Arc;

/// Index into the worker's list of models.
pub type ModelIndex = usize;

pub type TokenId = u32;

#[derive(Clone, Debug, Default)]
pub struct Tokens {
    pub(crate) model: ModelIndex,
    pub(crate) ids: Vec<TokenId>,
}

impl Tokens {
    /// Leaves out any part that is another model's than the first part.
    pub fn concat(parts: impl IntoIterator<Item = Self>) -> Self {
        let join = |mut joined: Self, part: Self| {
            joined.ids.extend(part.ids_for(joined.model));
            joined
        };
        parts.into_iter().reduce(join).unwrap_or_default()
    }

    pub fn len(&self) -> usize {
        self.ids.len()
    }

    pub fn is_empty(&self) -> bool {
        self.ids.is_empty()
    }

    pub fn keep_last(&mut self, count: usize) {
        self.ids.drain(..self.len().saturating_sub(count));
    }

    pub(crate) fn ids_for(&self, model: ModelIndex) -> &[TokenId] {
        if model == self.model { &self.ids } else { &[] }
    }
}

/// A family's own structure for favouring words in its search.
pub trait KeywordSearch: Any + Send + Sync {
    /// The indices of the keywords that were left out, because the model cannot write one of their characters.
    fn unspellable(&self) -> &[usize];
}

#[derive(Clone)]
pub struct Keywords {
    pub(crate) model: ModelIndex,
    pub(crate) search: Arc<dyn KeywordSearch>,
}

impl Keywords {
    pub fn unspellable(&self) -> &[usize] {
        self.search.unspellable()
    }
}
