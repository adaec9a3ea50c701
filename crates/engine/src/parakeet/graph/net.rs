//! The model on its device.

use std::sync::Arc;

use half::f16;
use rayon::ThreadPool;

use crate::ggml::{Device, Error, Resident, Type};
use crate::ops::graph::{Linear, TILE, upload_linear};
use crate::ops::{Affine, Matrix, Tensor};
use crate::parakeet::model::Model;
use crate::parakeet::model::checkpoint::Config;
use crate::parakeet::model::frames::{MAX_FRAMES, halved};
use crate::parakeet::model::vocab::Scripts;
use crate::parakeet::network::weights::{Storage, Weights};
use crate::parakeet::network::{STATES_PER_SLOT, ZERO_STATE, first_state};

/// A patch of the spectrogram: nine taps, a 1 for the bias, and zeros up to a size that GPUs load quickly.
pub const PATCH: usize = 12;
const BIAS_TAP: usize = 9;

pub type GgmlOps<'a, 'g> = crate::ops::graph::GgmlOps<'g, &'a Net>;

/// What the graphs are built from.
pub struct Net {
    pub model: Arc<Model>,
    pub device: Device,
    pub weights: Weights<Linear, (), Resident, Positions>,
    /// `Weights::stem` as a matrix, with a column for each tap and one for the bias.
    pub stem: Resident,
    /// A product with this matrix lays out three frames of a spectrogram as a patch for each pixel of the stem's row.
    pub unfolding: Resident,
    /// Added to those patches: a row of zeros for padding, and one with the biases' 1s.
    pub bias_taps: Resident,
    /// As wide as a head.
    pub zeros: Resident,
    pub tokens: Resident,
    /// Added to the logits: a row for each of `Scripts::all`, which leaves only the tokens that may be chosen.
    pub suppress: Resident,
    pub slots: usize,
    /// The encoder's output, with `MAX_FRAMES` rows for each slot.
    pub frames: Resident,
    /// Each LSTM layer's hidden states and cells. The last row takes what idle rows of a step write.
    pub states: Vec<[Resident; 2]>,
}

pub struct Positions {
    /// Scaled as attention's scores are. A last row of zeros makes their number even, which cuBLAS's fast kernels need.
    pub rows: Resident,
    pub shift: Resident,
}

impl Net {
    pub fn upload(model: Arc<Model>, device: Device, pool: &ThreadPool, slots: usize) -> Result<Self, Error> {
        let Model { config, file, .. } = &*model;
        let upload = Upload { device: &device, pool, head_width: config.encoder.head_width() };
        let width = config.decoder_hidden_size;
        let bins = config.encoder.num_mel_bins;
        let patches = halved(bins, 1) * PATCH;
        let bias_taps: Vec<f32> =
            (0..2 * patches).map(|at| f32::from(at >= patches && at % PATCH == BIAS_TAP)).collect();
        let states = || {
            let states = Resident::new(&device, Type::F32, width, Self::states(slots))?;
            states.clear(ZERO_STATE..ZERO_STATE + 1);
            Ok(states)
        };
        let states = (0..config.num_decoder_layers).map(|_| Ok([states()?, states()?]));
        Ok(Self {
            weights: Weights::load(&model, &upload)?,
            stem: Resident::from_f32(&device, PATCH, &stem(file.tensor("encoder.subsampling.layers.0")))?,
            unfolding: Resident::from_f32(&device, 3 * bins, &unfolding(bins))?,
            bias_taps: Resident::from_f32(&device, patches, &bias_taps)?,
            zeros: Resident::from_f32(&device, upload.head_width, &vec![0.0; upload.head_width])?,
            tokens: upload.table(file.tensor("decoder.embedding"))?,
            suppress: Resident::from_f32(&device, config.logits().next_multiple_of(TILE), &suppress(&model))?,
            slots,
            frames: Resident::new(&device, Type::F32, width, slots * MAX_FRAMES)?,
            states: states.collect::<Result<_, Error>>()?,
            model,
            device,
        })
    }

    /// The rows in each table of states.
    pub fn states(slots: usize) -> usize {
        first_state(slots) + 1
    }

    pub fn bytes_per_slot(config: &Config) -> usize {
        let rows = MAX_FRAMES + 2 * config.num_decoder_layers * STATES_PER_SLOT;
        rows * config.decoder_hidden_size * size_of::<f32>()
    }
}

fn stem(filter: Tensor) -> Vec<f32> {
    let channels = filter.columns;
    let filter = filter.to_f32();
    let weight = |at: usize| filter.get(at % PATCH * channels + at / PATCH).copied().unwrap_or(0.0);
    (0..channels * PATCH).map(weight).collect()
}

fn unfolding(bins: usize) -> Vec<f32> {
    let mut matrix = vec![0.0; halved(bins, 1) * PATCH * 3 * bins];
    for (output, row) in matrix.chunks_mut(3 * bins).enumerate() {
        let tap = output % PATCH;
        let bin = (2 * (output / PATCH) + tap % 3).wrapping_sub(1);
        if tap < BIAS_TAP && bin < bins {
            row[tap / 3 * bins + bin] = 1.0;
        }
    }
    matrix
}

fn suppress(Model { config, vocab, .. }: &Model) -> Vec<f32> {
    let row = |scripts| {
        let mut row = vec![0.0; config.vocab_size];
        row.resize(config.logits().next_multiple_of(TILE), f32::NEG_INFINITY);
        vocab.written_in(scripts).iter().for_each(|token| row[*token as usize] = f32::NEG_INFINITY);
        row
    };
    Scripts::all().map(row).concat()
}

struct Upload<'a> {
    device: &'a Device,
    pool: &'a ThreadPool,
    head_width: usize,
}

impl Storage for Upload<'_> {
    type Linear = Linear;
    type Norm = ();
    type Table = Resident;
    type Positions = Positions;
    type Error = Error;

    fn linear(&self, matrix: Matrix) -> Result<Linear, Error> {
        upload_linear(self.device, self.pool, &matrix, 0)
    }

    fn norm(&self, _: Affine) {}

    fn table(&self, rows: Tensor) -> Result<Resident, Error> {
        let resident = Resident::new(self.device, rows.kind, rows.columns, rows.rows)?;
        resident.write(0, rows.bytes);
        Ok(resident)
    }

    fn positions(&self, rows: Tensor, shift: Tensor) -> Result<Positions, Error> {
        let scale = 1.0 / (self.head_width as f32).sqrt();
        let mut scaled = Vec::from_iter(rows.to_f32().iter().map(|value| f16::from_f32(value * scale)));
        scaled.resize((rows.rows + 1) * rows.columns, f16::ZERO);
        let resident = Resident::new(self.device, Type::F16, rows.columns, rows.rows + 1)?;
        resident.write(0, &scaled);
        Ok(Positions { rows: resident, shift: self.table(shift)? })
    }
}
