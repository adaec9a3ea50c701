//! The model on its device.

use std::sync::Arc;

use rayon::ThreadPool;

use crate::ggml::{Device, Error, Resident};
use crate::ops::graph::{Linear, upload_linear};
use crate::ops::{Affine, Matrix, Tensor};
use crate::parakeet::model::Model;
use crate::parakeet::network::weights::{Storage, Weights};

/// A patch of the spectrogram: nine taps, a 1 for the bias, and zeros up to a size that GPUs load quickly.
pub const PATCH: usize = 12;

/// What the graphs are built from.
pub struct Net {
    pub model: Arc<Model>,
    pub weights: Weights<Linear, (), Resident, Positions>,
    /// `Weights::stem` as a matrix, with a column for each tap and one for the bias.
    pub stem: Resident,
}

pub struct Positions {
    pub rows: Resident,
    pub shift: Resident,
}

impl Net {
    pub fn upload(model: Arc<Model>, device: &Device, pool: &ThreadPool) -> Result<Self, Error> {
        let weights = Weights::load(&model, &Upload(device, pool))?;
        let filter = model.file.tensor("encoder.subsampling.layers.0");
        let channels = filter.columns;
        let filter = filter.to_f32();
        let weight = |at: usize| filter.get(at % PATCH * channels + at / PATCH).copied().unwrap_or(0.0);
        let stem = Resident::from_f32(device, PATCH, &(0..channels * PATCH).map(weight).collect::<Vec<_>>())?;
        Ok(Self { model, weights, stem })
    }
}

struct Upload<'a>(&'a Device, &'a ThreadPool);

impl Storage for Upload<'_> {
    type Linear = Linear;
    type Norm = ();
    type Table = Resident;
    type Positions = Positions;
    type Error = Error;

    fn linear(&self, matrix: Matrix) -> Result<Linear, Error> {
        upload_linear(self.0, self.1, &matrix, 0)
    }

    fn norm(&self, _: Affine) {}

    fn table(&self, rows: Tensor) -> Result<Resident, Error> {
        let resident = Resident::new(self.0, rows.kind, rows.columns, rows.rows)?;
        resident.write(0, rows.bytes);
        Ok(resident)
    }

    fn positions(&self, rows: Tensor, shift: Tensor) -> Result<Positions, Error> {
        Ok(Positions { rows: self.table(rows)?, shift: self.table(shift)? })
    }
}
