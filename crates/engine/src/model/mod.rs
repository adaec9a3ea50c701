//! Finding, checking, converting and caching weights.
//!
//! A Whisper model ends up as one checked whisper.cpp file, which both of its engines read. `parakeet` has a
//! file of its own.

mod alignment;
mod checkpoint;
pub mod conversion;
mod convert;
mod file;
pub mod folder;
mod foreign;
mod generated;
mod hub;
mod layout;
mod lock;
mod mel_filters;
pub mod tensor;
mod vocab;

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail};

use crate::parakeet;
use crate::settings::ModelSettings;
use checkpoint::Checkpoint;
pub use file::ModelFile;
use folder::Family;
pub use hub::{Freshness, fetch_file, is_id};
pub use layout::{Dims, POSITIONS};
pub use mel_filters::mel_filters;
pub use tensor::Tensor;
pub use vocab::{Special, TokenId, Vocab};

/// A model of either family, ready for an engine to load.
#[derive(Clone)]
pub enum Prepared {
    Whisper(Arc<Model>),
    Parakeet(Arc<parakeet::Model>),
}

impl Prepared {
    /// Downloads and converts as needed.
    pub fn new(settings: &ModelSettings, freshness: Freshness) -> Result<Self> {
        let ModelSettings { name, revision, cache_dir } = settings;
        let path = Path::new(name);
        if path.is_file() {
            return Ok(Self::Whisper(Model::open(name)?.into()));
        }
        let folder = if path.is_dir() {
            path.to_owned()
        } else if hub::is_id(name) {
            hub::fetch(name, revision, freshness)?
        } else {
            bail!(
                "the model's name is {name:?}, which is no file, no folder and no Hugging Face id such as \"openai/whisper-small\""
            );
        };
        let unusable = || format!("the checkpoint {} cannot be used", folder.display());
        folder::check_weights(&folder).with_context(unusable)?;
        match folder::family(&folder).with_context(unusable)? {
            Family::Parakeet => {
                let checkpoint = parakeet::Checkpoint::read(&folder).with_context(unusable)?;
                Ok(Self::Parakeet(parakeet::Model::convert(checkpoint, name, cache_dir)?.into()))
            }
            Family::Whisper => {
                let checkpoint = Checkpoint::read(&folder).with_context(unusable)?;
                let file = convert::cached(&checkpoint, name, cache_dir)?;
                Ok(Self::Whisper(
                    Model::new(name, file, checkpoint.special, checkpoint.alignment_heads)?.into(),
                ))
            }
        }
    }

    pub fn generated_parakeet(layers: usize) -> Result<Self> {
        Ok(Self::Parakeet(parakeet::Model::generated(layers)?.into()))
    }

    /// Of the file that engines read.
    pub fn path(&self) -> &Path {
        match self {
            Self::Whisper(model) => &model.file.path,
            Self::Parakeet(model) => &model.file.path,
        }
    }
}

/// A Whisper model.
pub struct Model {
    pub name: String,
    pub file: ModelFile,
    pub vocab: Vocab,
    pub alignment_heads: Vec<alignment::Head>,
}

impl Model {
    /// Of a whisper.cpp file.
    fn open(path: &str) -> Result<Self> {
        let file = ModelFile::open(path.as_ref())?;
        let special = Special::of_whisper_cpp(&file);
        Self::new(path, file, special, Vec::new())
    }

    fn new(name: &str, file: ModelFile, special: Special, heads: Vec<alignment::Head>) -> Result<Self> {
        let vocab = Vocab::new(&file, special).with_context(|| format!("the model {name} cannot be used"))?;
        let alignment_heads = alignment::heads(heads, &file.dims, vocab.special.multilingual);
        Ok(Self { name: name.to_owned(), file, vocab, alignment_heads })
    }

    pub fn dims(&self) -> &Dims {
        &self.file.dims
    }

    #[cfg(test)]
    pub fn tiny() -> Arc<Self> {
        match Prepared::new(&crate::Settings::tiny(crate::Kernels::Auto).model, Freshness::Cached).unwrap() {
            Prepared::Whisper(model) => model,
            Prepared::Parakeet(_) => unreachable!(),
        }
    }
}
