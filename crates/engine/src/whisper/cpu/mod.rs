//! Whisper's forward pass on the CPU, run eagerly by the tuned kernels.

mod passes;
mod scores;

use std::convert::Infallible;
use std::sync::Arc;

use half::f16;
use rayon::ThreadPool;
use rayon::prelude::*;
use whisperq_model::Fault;

use super::model::Model;
use super::network::features::Features;
use super::network::weights::Weights;
use super::network::{Backend, Feed, HeadScores, Prefill, Scores, Slot, forward};
use crate::ops::cpu::kernels::{BLOCK, HEAD, Norm, Packed, Simd, WithSimd, packed_bytes};
use crate::ops::cpu::{Cpu, Load};
use crate::ops::{Affine, Matrix, split_by_size};
use passes::{Cache, Decode, Encode};

/// The most positions encoded at once. More would push the activations out of the caches.
const POSITIONS_PER_PASS: usize = 1600;

/// `None` if the model's shape rules the kernels out. Rows of the token embedding are also read from the file.
pub fn weight_bytes(model: &Model) -> Option<usize> {
    let fits = model.dims().head_width() == HEAD && model.dims().width.is_multiple_of(BLOCK);
    let parameters = model.file.locations.values().map(|tensor| tensor.rows * tensor.columns).sum();
    fits.then(|| packed_bytes(parameters) + model.file.tensor("decoder.token_embedding.weight").bytes.len())
}

struct Tuned<S: Simd> {
    ops: Cpu<S>,
    model: Arc<Model>,
    pool: Arc<ThreadPool>,
    weights: Weights<Packed<S>, Norm>,
    slots: Vec<Cache<S>>,
}

impl WithSimd for Load<'_, Model> {
    type Output = Box<dyn Backend>;

    fn with_simd<S: Simd>(self, simd: S) -> Box<dyn Backend> {
        let Load { model, pool, info } = self;
        let dims = model.dims();
        info.device = format!("{} ({})", info.device, S::NAME);
        info.bytes_per_position = 2 * dims.decoder_layers * dims.width;
        info.bytes_per_window = info.bytes_per_position * dims.context * size_of::<f16>();
        let ops = Cpu::new(simd);
        let Ok(weights) = pool.install(|| {
            let pack = |matrix: Matrix| {
                let packed = ops.pack(&matrix);
                model.file.release_pages();
                Ok::<_, Infallible>(packed)
            };
            Weights::load(model, pack, |Affine { gain, bias }| Norm { gain, bias })
        });
        let slots = (0..info.rows).map(|_| Cache::EMPTY).collect();
        Box::new(Tuned { ops, model: model.clone(), pool: pool.clone(), weights, slots })
    }
}

impl<S: Simd> Backend for Tuned<S> {
    fn encode(&mut self, windows: &[(Slot, Features)]) -> Result<(), Fault> {
        let Self { ops, model, pool, weights, slots } = self;
        pool.install(|| {
            for windows in split_by_size(windows, POSITIONS_PER_PASS, |(_, features)| features.len()) {
                let mut pass = Encode::new(ops, model, windows, slots);
                forward::encode(ops, weights, &mut pass);
                pass.finish()?;
            }
            Ok(())
        })
    }

    fn encode_part(&mut self, window: &(Slot, Features)) -> Result<bool, Fault> {
        let Self { ops, model, pool, weights, slots } = self;
        let unfinished = slots[window.0].unfinished.take();
        let unfinished = pool.install(|| {
            let mut pass = Encode::new(ops, model, std::slice::from_ref(window), slots);
            let next = match unfinished {
                None => Some((0, forward::embed(ops, weights, &mut pass))),
                Some((index, x)) if index < weights.encoder.len() => {
                    Some((index + 1, forward::encoder_layer(ops, &weights.encoder[index], &mut pass, x)))
                }
                Some((_, x)) => {
                    forward::project_cross_kv(ops, weights, &mut pass, &x);
                    None
                }
            };
            pass.finish().map(|()| next)
        })?;
        slots[window.0].unfinished = unfinished;
        Ok(slots[window.0].unfinished.is_none())
    }

    fn prefill(&mut self, prefills: &[Prefill]) -> Result<Vec<HeadScores>, Fault> {
        let Self { ops, model, pool, weights, slots } = self;
        let feeds: Vec<Feed> = prefills.iter().map(|prefill| prefill.feed).collect();
        pool.install(|| {
            let mut step = Decode::new(ops, model, &feeds, slots);
            step.head_scores = prefills.iter().map(|prefill| (prefill.positions, Vec::new())).collect();
            forward::decode(ops, weights, &mut step);
            Ok(step.head_scores.into_iter().map(|(_, heads)| heads).collect())
        })
    }

    fn decode(&mut self, feeds: &[Feed]) -> Result<Vec<Scores>, Fault> {
        let Self { ops, model, pool, weights, slots } = self;
        pool.install(|| {
            let mut step = Decode::new(ops, model, feeds, slots);
            let mut logits = forward::decode(ops, weights, &mut step);
            let states = step.last_states.par_chunks(model.dims().width);
            let states = states.map(|state| weights.decoder_norm.exact(state));
            let rows = logits.data.par_chunks_mut(logits.width).zip(states).zip(feeds);
            Ok(rows
                .map(|((logits, state), feed)| scores::summarise(ops.simd, model, feed, &state, logits))
                .collect())
        })
    }

    fn release(&mut self, slot: Slot) {
        self.slots[slot] = Cache::EMPTY;
    }

    fn shortest_run(&self) -> usize {
        1
    }
}
