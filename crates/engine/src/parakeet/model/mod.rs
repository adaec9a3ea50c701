//! A converted Parakeet model, and what it can do.

pub mod checkpoint;
mod file;
pub mod frames;
mod generated;
pub mod keywords;
pub mod layout;
pub mod vocab;

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use whisperq_model::{Capabilities, KeywordSearch, SpeechModel, Translation};
use whisperq_protocol::SAMPLE_RATE;
use whisperq_protocol::language::Language;

use crate::checkpoint::Conversion;
use crate::ops::TensorFile;
use checkpoint::{Checkpoint, Config};
use keywords::{Keywords, Spellings};
use vocab::Vocab;

/// The languages of version 3.
const EUROPEAN: [&str; 25] = [
    "bg", "cs", "da", "de", "el", "en", "es", "et", "fi", "fr", "hr", "hu", "it", "lt", "lv", "mt", "nl",
    "pl", "pt", "ro", "ru", "sk", "sl", "sv", "uk",
];

pub struct Model {
    pub name: String,
    pub config: Config,
    pub vocab: Vocab,
    pub file: TensorFile,
    pub spellings: Spellings,
    capabilities: Capabilities,
}

impl Model {
    pub fn convert(conversion: &Conversion) -> Result<Self> {
        let Checkpoint { config, vocab } = conversion.read(Checkpoint::read)?;
        Self::new(&conversion.settings.name, file::cached(&config, conversion)?, vocab, config)
    }

    fn new(name: &str, file: TensorFile, vocab: Vocab, config: Config) -> Result<Self> {
        let capabilities = Capabilities {
            languages: languages(&config, &vocab)
                .with_context(|| format!("the model {name} cannot be used"))?,
            detects_language: false,
            translation: Translation::Unsupported("cannot translate"),
            max_prompt_tokens: 0,
            takes_prefix: false,
            takes_temperature: false,
            folds_padding: false,
            max_window_samples: 30 * SAMPLE_RATE,
        };
        let spellings = Spellings::new(&vocab);
        Ok(Self { name: name.to_owned(), config, vocab, file, spellings, capabilities })
    }
}

/// A checkpoint seldom names its languages. The English models have no Greek letters among their tokens.
fn languages(config: &Config, vocab: &Vocab) -> Result<Vec<Language>> {
    let codes: Vec<&str> = match &config.languages {
        Some(codes) => codes.iter().map(String::as_str).collect(),
        None if vocab.texts().any(|(_, text)| text.contains('λ')) => EUROPEAN.into(),
        None => vec!["en"],
    };
    let parse = |code| {
        Language::parse(code).with_context(|| format!("config.json names an unknown language, {code:?}"))
    };
    let mut languages = codes.into_iter().map(parse).collect::<Result<Vec<_>>>()?;
    ensure!(!languages.is_empty(), "`languages` in config.json is empty");
    languages.sort_unstable();
    languages.dedup();
    Ok(languages)
}

impl SpeechModel for Model {
    fn name(&self) -> &str {
        &self.name
    }

    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn cost(&self, samples: usize, _: Option<Language>) -> usize {
        frames::halved(frames::mel_frames(samples), 3)
    }

    fn keyword_search(&self, keywords: &[String], hints: &[String]) -> Option<Arc<dyn KeywordSearch>> {
        Some(Arc::new(Keywords::new(keywords, hints, &self.spellings)))
    }
}
