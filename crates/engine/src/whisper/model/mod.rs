//! A Whisper model as one checked whisper.cpp file, which both engines read.

mod alignment;
mod checkpoint;
mod convert;
mod file;
mod generated;
mod layout;
mod vocab;

use anyhow::{Context, Result};

use crate::checkpoint::Conversion;
use crate::ops::TensorFile;
use checkpoint::Checkpoint;
use file::Header;
pub use layout::{Dims, POSITIONS, SAMPLES_PER_POSITION, WINDOW_SAMPLES};
pub use vocab::{Special, Vocab};

pub struct Model {
    pub name: String,
    pub header: Header,
    pub file: TensorFile,
    pub vocab: Vocab,
    pub alignment_heads: Vec<alignment::Head>,
}

impl Model {
    /// Opens a whisper.cpp file.
    pub fn open(path: &str) -> Result<Self> {
        let (header, file) = file::open(path.as_ref())?;
        let special = Special::of_whisper_cpp(&header.dims);
        Self::new(path, header, file, special, Vec::new())
    }

    pub fn convert(conversion: &Conversion) -> Result<Self> {
        let checkpoint = conversion.read(Checkpoint::read)?;
        let (header, file) = convert::cached(&checkpoint, conversion)?;
        Self::new(&conversion.settings.name, header, file, checkpoint.special, checkpoint.alignment_heads)
    }

    fn new(
        name: &str,
        header: Header,
        file: TensorFile,
        special: Special,
        heads: Vec<alignment::Head>,
    ) -> Result<Self> {
        let vocab =
            Vocab::new(&header, special).with_context(|| format!("the model {name} cannot be used"))?;
        let alignment_heads = alignment::heads(heads, &header.dims, vocab.special.multilingual);
        Ok(Self { name: name.to_owned(), header, file, vocab, alignment_heads })
    }

    pub fn dims(&self) -> &Dims {
        &self.header.dims
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::{Freshness, Kernels, Settings};

    impl Model {
        pub fn tiny() -> Arc<Self> {
            let settings = Settings::tiny(Kernels::Auto).model;
            let folder = crate::checkpoint::find(&settings, Freshness::Cached, |_| Ok(())).unwrap();
            Self::convert(&Conversion::new(&settings, folder).unwrap()).unwrap().into()
        }
    }
}
