//! Finding, checking, converting and caching weights.
//!
//! Whatever `model.name` names ends up as one checked whisper.cpp file, which both engines read.

mod alignment;
mod checkpoint;
mod convert;
mod file;
mod foreign;
mod generated;
mod hub;
mod layout;
mod mel_filters;
mod vocab;

use std::path::Path;

use anyhow::{Context, Result, bail};

use crate::settings::ModelSettings;
use checkpoint::Checkpoint;
pub use file::{ModelFile, Tensor};
pub use hub::{Freshness, fetch_file, is_id};
pub use layout::{Dims, FFT_BINS, POSITIONS};
pub use vocab::{Special, TokenId, Vocab};

pub struct Model {
    pub name: String,
    pub file: ModelFile,
    pub vocab: Vocab,
    pub alignment_heads: Vec<alignment::Head>,
}

impl Model {
    /// Downloads and converts as needed.
    pub fn prepare(settings: &ModelSettings, freshness: Freshness) -> Result<Self> {
        let name = &settings.name;
        let path = Path::new(name);
        let (file, special, heads) = if path.is_file() {
            let file = ModelFile::open(path)?;
            let special = Special::of_whisper_cpp(&file);
            (file, special, Vec::new())
        } else {
            let folder = if path.is_dir() {
                path.to_owned()
            } else if hub::is_id(name) {
                hub::fetch(name, &settings.revision, freshness)?
            } else {
                bail!(
                    "model.name is {name:?}, which is no file, no folder and no Hugging Face id such as \"openai/whisper-small\""
                );
            };
            let checkpoint = Checkpoint::open(&folder)?;
            (
                convert::cached(&checkpoint, name, &settings.cache_dir)?,
                checkpoint.special,
                checkpoint.alignment_heads,
            )
        };
        let vocab = Vocab::new(&file, special).with_context(|| format!("the model {name} cannot be used"))?;
        let alignment_heads = alignment::heads(heads, &file.dims, vocab.special.multilingual);
        Ok(Self { name: name.clone(), file, vocab, alignment_heads })
    }

    pub fn dims(&self) -> &Dims {
        &self.file.dims
    }

    #[cfg(test)]
    pub fn tiny() -> std::sync::Arc<Self> {
        Self::prepare(&crate::Settings::tiny(crate::Kernels::Auto).model, Freshness::Cached).unwrap().into()
    }
}
