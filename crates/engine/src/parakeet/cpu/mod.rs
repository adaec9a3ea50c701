//! Parakeet on the CPU, run eagerly by the tuned kernels.

mod feed_forward;
mod pass;
mod step;

use std::convert::Infallible;
use std::sync::Arc;

use rayon::ThreadPool;
use rayon::prelude::*;
use whisperq_model::{Fault, Spectrogram};

use super::model::Model;
use super::model::layout::DISTANCES;
use super::network::weights::{Storage, Weights};
use super::network::{Backend, Encoded, Feed, Scores, Slot, encoded_frames, forward};
use crate::ops::cpu::kernels::{BLOCK, Norm, Packed, Positions, Simd, WithSimd, packed_bytes};
use crate::ops::cpu::{Cpu, Load, Table};
use crate::ops::tensor::Location;
use crate::ops::{Affine, Matrix, Sublayer, Tensor};
use pass::{Heads, Pass};
use step::Transducer;

/// About this many frames are encoded at once. More would push the activations out of the caches.
const FRAMES_PER_PASS: usize = 800;

/// `None` if the model's shape rules the kernels out. Matrices are packed, and all else takes what it does in the file.
pub fn weight_bytes(model: &Model) -> Option<usize> {
    let encoder = &model.config.encoder;
    let widths =
        [encoder.intermediate_size, encoder.subsampling_conv_channels, model.config.decoder_hidden_size];
    let fits = encoder.head_width() == BLOCK && widths.iter().all(|width| width.is_multiple_of(BLOCK));
    let bytes = |(name, tensor): (&String, &Location)| {
        if name.ends_with(".weight") {
            packed_bytes(tensor.rows * tensor.columns)
        } else {
            tensor.bytes.len()
        }
    };
    fits.then(|| model.file.locations.iter().map(bytes).sum())
}

impl<S: Simd> Storage for Cpu<S> {
    type Linear = Packed<S>;
    type Norm = Norm;
    type Table = Vec<f32>;
    type Positions = Heads<S>;
    type Error = Infallible;

    fn linear(&self, matrix: Matrix) -> Result<Packed<S>, Infallible> {
        Ok(self.pack(&matrix))
    }

    fn norm(&self, Affine { gain, bias }: Affine) -> Norm {
        Norm { gain, bias }
    }

    fn feed_forward(
        &self,
        norm: &Affine,
        into: Matrix,
        out: Matrix,
    ) -> Result<Sublayer<Packed<S>, Norm>, Infallible> {
        Ok(feed_forward::pack(self.simd, norm, &into, &out))
    }

    fn table(&self, rows: Tensor) -> Result<Vec<f32>, Infallible> {
        Ok(rows.to_f32())
    }

    fn positions(&self, rows: Tensor, shift: Tensor) -> Result<Heads<S>, Infallible> {
        let width = rows.columns;
        let rows = rows.to_f32();
        let shift = shift.to_f32();
        let head = |at: usize| Positions::pack(self.simd, &rows[at..], width, DISTANCES, &shift[at..]);
        Ok((0..width).into_par_iter().step_by(BLOCK).map(head).collect())
    }
}

struct Tuned<S: Simd> {
    ops: Cpu<S>,
    model: Arc<Model>,
    pool: Arc<ThreadPool>,
    weights: Weights<Packed<S>, Norm, Vec<f32>, Heads<S>>,
    transducer: Transducer,
    /// The input of the next part, while windows are encoded in parts.
    unfinished: Option<Table<f32>>,
}

impl WithSimd for Load<'_, Model> {
    type Output = Box<dyn Backend>;

    fn with_simd<S: Simd>(self, simd: S) -> Box<dyn Backend> {
        let Load { model, pool, info } = self;
        info.device = format!("{} ({})", info.device, S::NAME);
        let ops = Cpu::new(simd);
        let Ok(weights) = pool.install(|| Weights::load(model, &ops));
        let transducer = Transducer::new(model.clone());
        let model = model.clone();
        let pool = pool.clone();
        Box::new(Tuned { ops, model, pool, weights, transducer, unfinished: None })
    }
}

impl<S: Simd> Backend for Tuned<S> {
    fn encode(&mut self, mut windows: &[(Slot, Arc<Spectrogram>)]) -> Result<Vec<Encoded>, Fault> {
        let Self { ops, model, pool, weights, transducer, .. } = self;
        let mut encoded = Vec::new();
        pool.install(|| {
            while !windows.is_empty() {
                // Passes of like size, so that the last is not a short one.
                let left: usize = windows.iter().map(|(_, window)| encoded_frames(window)).sum();
                let wanted = left / left.div_ceil(FRAMES_PER_PASS);
                let mut frames = 0;
                let fitting = windows.iter().take_while(|(_, window)| {
                    let before = frames;
                    frames += encoded_frames(window);
                    before == 0 || (before + frames) / 2 <= wanted
                });
                let (now, later) = windows.split_at(fitting.count());
                let mut pass = Pass::new(ops, &model.config.encoder, now);
                let frames = forward::encode(ops, weights, &mut pass);
                encoded.extend(pass.divide(&frames).map(|(slot, frames)| transducer.admit(slot, frames)));
                windows = later;
            }
        });
        Ok(encoded)
    }

    fn encode_part(
        &mut self,
        windows: &[(Slot, Arc<Spectrogram>)],
        part: usize,
    ) -> Result<Option<Vec<Encoded>>, Fault> {
        let Self { ops, model, pool, weights, transducer, unfinished } = self;
        Ok(pool.install(|| {
            let mut pass = Pass::new(ops, &model.config.encoder, windows);
            let x = unfinished.take().filter(|_| part > 0);
            let x = x.unwrap_or_else(|| forward::subsample(ops, weights, &mut pass));
            let x = forward::conformer_layer(ops, &weights.layers[part], &mut pass, x);
            if part + 1 == weights.layers.len() {
                let frames = forward::project(ops, weights, &x);
                return Some(
                    pass.divide(&frames).map(|(slot, frames)| transducer.admit(slot, frames)).collect(),
                );
            }
            *unfinished = Some(x);
            None
        }))
    }

    fn frames(&self, window: Encoded) -> Vec<f32> {
        self.transducer.frames[window.slot].clone()
    }

    fn step(&mut self, feeds: &[Feed]) -> Result<Vec<Scores>, Fault> {
        let Self { ops, pool, weights, transducer, .. } = self;
        Ok(pool.install(|| transducer.step(ops, weights, feeds)))
    }
}
