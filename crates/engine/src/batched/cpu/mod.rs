//! Whisper's forward pass on x86-64, run eagerly by the tuned kernels.

mod passes;
mod scores;

use std::convert::Infallible;
use std::sync::Arc;

use half::f16;
use rayon::ThreadPool;
use rayon::prelude::*;

use super::features::Features;
use super::weights::Weights;
use super::{Backend, Feed, HeadScores, Prefill, Scores, Slot, forward};
use crate::model::Model;
use crate::ops::cpu::kernels::{BLOCK, HEAD, Head, Narrow, Norm, Packed, Simd, packed_bytes};
use crate::ops::cpu::{Cpu, InstructionSet, Table};
use crate::ops::{Affine, Matrix};
use crate::settings::Kernels;
use crate::{EngineInfo, Fault};
use passes::{Decode, Encode};

/// The most positions encoded at once. More would push the activations out of the caches.
const POSITIONS_PER_PASS: usize = 1600;

/// `None` if the processor or the model's shape rules the kernels out.
fn instruction_set(model: &Model, kernels: Kernels) -> Option<InstructionSet> {
    let dims = model.dims();
    InstructionSet::choose(kernels).filter(|_| dims.head_width() == HEAD && dims.width.is_multiple_of(BLOCK))
}

/// Of the weights, if the kernels will run them. Rows of the token embedding are also read from the file.
pub(super) fn held_bytes(model: &Model, kernels: Kernels) -> Option<usize> {
    instruction_set(model, kernels)?;
    Some(
        packed_bytes(model.file.parameters())
            + model.file.tensor("decoder.token_embedding.weight").bytes.len(),
    )
}

pub(super) fn load(
    model: &Arc<Model>,
    kernels: Kernels,
    pool: &Arc<ThreadPool>,
    info: &mut EngineInfo,
) -> Option<Box<dyn Backend>> {
    Some(match instruction_set(model, kernels)? {
        InstructionSet::Avx512Vnni(simd) => Box::new(Tuned::load(simd, model, pool, info)),
        InstructionSet::Avx512(simd) => Box::new(Tuned::load(simd, model, pool, info)),
        InstructionSet::Avx2(simd) => Box::new(Tuned::load(simd, model, pool, info)),
    })
}

struct Tuned<S: Simd> {
    ops: Cpu<S>,
    model: Arc<Model>,
    pool: Arc<ThreadPool>,
    weights: Weights<Packed<S>, Norm>,
    slots: Vec<Cache<S>>,
}

/// What the decoder keeps of one window, sized by its real length.
struct Cache<S: Simd> {
    /// By layer and head.
    audio: Vec<Vec<Head<S, Narrow>>>,
    audio_bias: Vec<f32>,
    /// By layer: each token's keys and values.
    text: Vec<Vec<f16>>,
    /// While it is encoded in parts: the next layer and its input.
    unfinished: Option<(usize, Table<f32>)>,
}

impl<S: Simd> Cache<S> {
    const EMPTY: Self =
        Self { audio: Vec::new(), audio_bias: Vec::new(), text: Vec::new(), unfinished: None };
}

impl<S: Simd> Tuned<S> {
    fn load(simd: S, model: &Arc<Model>, pool: &Arc<ThreadPool>, info: &mut EngineInfo) -> Self {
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
            Weights::load(&model.file, pack, |Affine { gain, bias }| Norm { gain, bias })
        });
        let slots = (0..info.rows).map(|_| Cache::EMPTY).collect();
        Self { ops, model: model.clone(), pool: pool.clone(), weights, slots }
    }
}

impl<S: Simd> Backend for Tuned<S> {
    fn encode(&mut self, mut windows: &[(Slot, Features)]) -> Result<(), Fault> {
        let Self { ops, model, pool, weights, slots } = self;
        pool.install(|| {
            while !windows.is_empty() {
                let mut positions = 0;
                let fitting = windows.iter().take_while(|(_, features)| {
                    positions += features.len();
                    positions <= POSITIONS_PER_PASS
                });
                let (now, later) = windows.split_at(fitting.count());
                let mut pass = Encode::new(ops, model, now, slots);
                forward::encode(ops, weights, &mut pass);
                pass.finish()?;
                windows = later;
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
            let states = step
                .last_states
                .par_chunks(model.dims().width)
                .map(|state| weights.decoder_norm.exact(state));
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
