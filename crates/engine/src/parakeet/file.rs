//! A converted checkpoint: the matrices of `layout`, end to end and without a header.

use std::collections::HashMap;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use memmap2::Mmap;

use super::checkpoint::{Checkpoint, Config};
use super::layout::{self, Entry, Source};
use crate::ggml::Type;
use crate::model::Tensor;
use crate::model::conversion::{Conversion, write_values};
use crate::model::tensor::{map, release_pages};
use crate::ops::{Affine, Matrix, Role};

pub struct File {
    pub path: PathBuf,
    /// Each one's type, rows, columns and bytes.
    tensors: HashMap<String, (Type, usize, usize, Range<usize>)>,
    map: Mmap,
}

impl File {
    pub fn cached(checkpoint: &Checkpoint, name: &str, cache_dir: &Path) -> Result<Self> {
        let Checkpoint { folder, config, weights, .. } = checkpoint;
        let sizes =
            (config.vocab_size, config.logits(), config.decoder_hidden_size, config.num_decoder_layers);
        let key = format!("parakeet {} {sizes:?} {:?}", layout::VERSION, config.encoder);
        let conversion = Conversion { name, folder, weights, key: key.as_bytes() };
        conversion.cached(
            cache_dir,
            |path| Self::open(path, config),
            |tensors, out| {
                let source = Source(tensors);
                layout::entries(config).into_iter().try_for_each(|Entry { name, kind, recipe, .. }| {
                    write_values(out, kind, &recipe(&source)?).with_context(|| format!("the tensor {name}"))
                })
            },
        )
    }

    pub fn open(path: &Path, config: &Config) -> Result<Self> {
        let (map, mut tensors, mut end) = (map(path)?, HashMap::new(), 0);
        for Entry { name, kind, rows, columns, .. } in layout::entries(config) {
            let start = end;
            end += rows * kind.row_size(columns).context("a row is not whole blocks")?;
            tensors.insert(name, (kind, rows, columns, start..end));
        }
        ensure!(map.len() == end, "{} has {} bytes, and not {end}", path.display(), map.len());
        Ok(Self { path: path.to_owned(), tensors, map })
    }

    /// `name` must be in the layout.
    pub fn tensor(&self, name: &str) -> Tensor<'_> {
        let (kind, rows, columns, bytes) = self.tensors[name].clone();
        Tensor { kind, rows, columns, bytes: &self.map[bytes] }
    }

    pub fn tensors(&self) -> impl Iterator<Item = (&str, Tensor<'_>)> {
        self.tensors.keys().map(|name| (name.as_str(), self.tensor(name)))
    }

    /// `norm` is the one whose result it multiplies.
    pub fn matrix<'a>(&'a self, layer: &str, norm: Option<&'a Affine>) -> Matrix<'a> {
        let bias = self.tensor(&format!("{layer}.bias")).to_f32();
        let bias = bias.iter().any(|value| *value != 0.0).then_some(bias);
        Matrix { parts: vec![self.tensor(&format!("{layer}.weight"))], bias, norm, role: Role::Other }
    }

    pub fn affine(&self, norm: &str) -> Affine {
        let mut gain = self.tensor(norm).to_f32();
        let bias = gain.split_off(gain.len() / 2);
        Affine { gain, bias }
    }

    pub fn bytes(&self) -> usize {
        self.map.len()
    }

    pub fn release_pages(&self) {
        release_pages(&self.map);
    }
}
