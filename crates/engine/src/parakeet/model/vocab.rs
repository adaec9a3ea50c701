//! The text of each token.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Result, ensure};
use whisperq_model::TokenId;
use whisperq_protocol::language::Language;

pub fn is_greek(letter: char) -> bool {
    ('\u{370}'..='\u{3ff}').contains(&letter)
}

pub fn is_cyrillic(letter: char) -> bool {
    ('\u{400}'..='\u{4ff}').contains(&letter)
}

/// A set of the scripts that the model has beside Latin.
#[derive(Clone, Copy, Default)]
pub struct Scripts {
    greek: bool,
    cyrillic: bool,
}

impl Scripts {
    /// In the order of `index`.
    pub fn all() -> [Self; 4] {
        [0, 1, 2, 3].map(|index| Self { greek: index & 1 != 0, cyrillic: index & 2 != 0 })
    }

    /// Those that none of these languages is written in.
    pub fn foreign_to(languages: &[Language]) -> Self {
        const CYRILLIC: [&str; 11] = ["ba", "be", "bg", "kk", "mk", "mn", "ru", "sr", "tg", "tt", "uk"];
        let lacks = |codes: &[&str]| languages.iter().all(|language| !codes.contains(&language.code()));
        Self { greek: lacks(&["el"]), cyrillic: lacks(&CYRILLIC) }
    }

    pub fn index(self) -> usize {
        usize::from(self.greek) + 2 * usize::from(self.cyrillic)
    }

    fn contains(self, letter: char) -> bool {
        (self.greek && is_greek(letter)) || (self.cyrillic && is_cyrillic(letter))
    }
}

/// The text of each token. A word's first token begins with a space. The blank and controls such as `<unk>`
/// have no text.
pub struct Vocab {
    texts: Vec<Arc<str>>,
    by_scripts: [Vec<TokenId>; 4],
    /// The token that stands for a letter with no token of its own.
    pub unknown: Option<TokenId>,
}

impl Vocab {
    pub fn new(ids: &HashMap<String, TokenId>, size: usize) -> Result<Self> {
        let mut texts = vec![None; size];
        for (spelling, id) in ids {
            let is_control = spelling.starts_with('<') && spelling.ends_with('>');
            if let Some(text) = texts.get_mut(*id as usize) {
                *text = Some(if is_control { "".into() } else { spelling.replace('▁', " ").into() });
            }
        }
        texts[size - 1] = Some("".into());
        ensure!(texts.iter().all(Option::is_some), "its tokenizer is smaller than its vocab_size");
        let texts: Vec<Arc<str>> = texts.into_iter().flatten().collect();
        let by_scripts = Scripts::all().map(|scripts| {
            let tokens =
                (0..).zip(&texts).filter(|(_, text)| text.contains(|letter| scripts.contains(letter)));
            tokens.map(|(token, _)| token).collect()
        });
        Ok(Self { texts, by_scripts, unknown: ids.get("<unk>").copied() })
    }

    pub fn text(&self, token: TokenId) -> &Arc<str> {
        &self.texts[token as usize]
    }

    pub fn blank(&self) -> TokenId {
        self.texts.len() as TokenId - 1
    }

    /// The tokens with a letter of these scripts.
    pub fn written_in(&self, scripts: Scripts) -> &[TokenId] {
        &self.by_scripts[scripts.index()]
    }

    pub fn texts(&self) -> impl Iterator<Item = (TokenId, &str)> {
        (0..).zip(self.texts.iter().map(|text| &**text))
    }
}
