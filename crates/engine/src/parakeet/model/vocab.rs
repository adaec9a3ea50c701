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

/// The text of each token. A word's first token begins with a space. The blank and controls such as `<unk>`
/// have no text.
pub struct Vocab {
    texts: Vec<Arc<str>>,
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
        Ok(Self { texts: texts.into_iter().flatten().collect(), unknown: ids.get("<unk>").copied() })
    }

    pub fn text(&self, token: TokenId) -> &Arc<str> {
        &self.texts[token as usize]
    }

    pub fn blank(&self) -> TokenId {
        self.texts.len() as TokenId - 1
    }

    /// The Greek and Cyrillic tokens, if none of these languages is written in them.
    pub fn foreign_to(&self, languages: &[Language]) -> Vec<TokenId> {
        const CYRILLIC: [&str; 11] = ["ba", "be", "bg", "kk", "mk", "mn", "ru", "sr", "tg", "tt", "uk"];
        let lacks = |codes: &[&str]| languages.iter().all(|language| !codes.contains(&language.code()));
        let lacks_greek = lacks(&["el"]);
        let lacks_cyrillic = lacks(&CYRILLIC);
        let is_foreign =
            |letter| (lacks_greek && is_greek(letter)) || (lacks_cyrillic && is_cyrillic(letter));
        self.texts().filter(|(_, text)| text.contains(is_foreign)).map(|(token, _)| token).collect()
    }

    pub fn texts(&self) -> impl Iterator<Item = (TokenId, &str)> {
        (0..).zip(self.texts.iter().map(|text| &**text))
    }
}
