//! A converted checkpoint: the matrices of `layout`, end to end and without a header.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::checkpoint::Config;
use super::layout::{self, Entry, Source};
use crate::checkpoint::conversion::{Conversion, write_values};
use crate::ops::tensor::{Location, TensorFile, map};

pub fn cached(config: &Config, conversion: &Conversion) -> Result<TensorFile> {
    let sizes = (config.vocab_size, config.logits(), config.decoder_hidden_size, config.num_decoder_layers);
    let key = format!("parakeet {} {sizes:?} {:?}", layout::VERSION, config.encoder);
    let open = |path: &Path| open(path, config);
    conversion.cached(key.as_bytes(), open, |tensors, out| {
        let source = Source(tensors);
        layout::entries(config).into_iter().try_for_each(|Entry { name, kind, recipe, .. }| {
            write_values(out, kind, &recipe(&source)?).with_context(|| format!("the tensor {name}"))
        })
    })
}

pub fn open(path: &Path, config: &Config) -> Result<TensorFile> {
    let map = map(path)?;
    let mut locations = HashMap::new();
    let mut end = 0;
    for Entry { name, kind, rows, columns, .. } in layout::entries(config) {
        let start = end;
        end += rows * kind.row_size(columns).context("a row is not whole blocks")?;
        locations.insert(name, Location { kind, rows, columns, bytes: start..end });
    }
    ensure!(map.len() == end, "{} has {} bytes, and not {end}", path.display(), map.len());
    Ok(TensorFile { path: path.to_owned(), locations, map })
}
