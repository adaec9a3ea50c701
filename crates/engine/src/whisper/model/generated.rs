//! A model of random weights, to time a shape without downloading it.

use std::io::{BufWriter, Write};

use anyhow::Result;

use super::Model;
use super::convert::{write_header, write_tensor_header};
use super::layout::Dims;
use crate::checkpoint::conversion::write_values;

/// The number of text tokens in the multilingual models.
const TEXT_TOKENS: usize = 50_257;
/// The weights repeat after this many values. The period is prime, so no two rows are alike.
const PERIOD: usize = 1_000_003;

impl Model {
    /// The model's file is in the temporary folder, and has no name once it is mapped.
    pub fn generated(mut dims: Dims, max_layers: usize) -> Result<Self> {
        dims.encoder_layers = dims.encoder_layers.min(max_layers);
        dims.decoder_layers = dims.decoder_layers.min(max_layers);
        let mut random = fastrand::Rng::with_seed(0);
        let floats: Vec<f32> = (0..PERIOD).map(|_| (random.f32() - 0.5) / 16.0).collect();

        let file = tempfile::NamedTempFile::new()?;
        let mut out = BufWriter::new(file.as_file());
        let tokens: Vec<_> = (0..TEXT_TOKENS).map(|token| format!(" {token}").into()).collect();
        write_header(&mut out, &dims, &tokens)?;
        for tensor in dims.tensors() {
            let kind = write_tensor_header(&mut out, &tensor)?;
            let count = tensor.shape.iter().product();
            for first in (0..count).step_by(PERIOD) {
                write_values(&mut out, kind, &floats[..PERIOD.min(count - first)])?;
            }
        }
        out.flush()?;
        Self::open(&file.path().display().to_string())
    }
}
