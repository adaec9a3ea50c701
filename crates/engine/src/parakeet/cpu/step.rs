//! The transducer's step: the LSTM for the rows that have a new token, and then the joint network for all.

use std::sync::Arc;

use rayon::prelude::*;

use crate::ops::Ops;
use crate::ops::cpu::kernels::{self, BLOCK, Block, Packed, Simd};
use crate::ops::cpu::{Cpu, Table, rescore};
use crate::parakeet::model::Model;
use crate::parakeet::network::weights::Weights;
use crate::parakeet::network::{Encoded, Feed, Scores, Slot, Transition, first_state};

/// Fewer rows of logits than this are not worth waking another thread for.
const ROWS_PER_TASK: usize = 4;

pub struct Transducer {
    model: Arc<Model>,
    logit_bias: Vec<f32>,
    /// The encoder's output, by slot.
    pub frames: Vec<Vec<f32>>,
    states: Vec<State>,
}

#[derive(Clone)]
struct State {
    /// `hidden` and `cell` have a row for each layer.
    hidden: Vec<f32>,
    cell: Vec<f32>,
    /// The state's input to the joint network.
    prediction: Vec<f32>,
}

impl Transducer {
    pub fn new(model: Arc<Model>) -> Self {
        let zeros = vec![0.0; model.config.num_decoder_layers * model.config.decoder_hidden_size];
        let zero = State { hidden: zeros.clone(), cell: zeros, prediction: Vec::new() };
        let logit_bias = model.file.tensor("joint.head.bias").to_f32();
        Self { model, logit_bias, frames: Vec::new(), states: vec![zero] }
    }

    pub fn admit(&mut self, slot: Slot, frames: &[f32]) -> Encoded {
        if slot >= self.frames.len() {
            self.frames.resize(slot + 1, Vec::new());
            self.states.resize(first_state(slot + 1), self.states[0].clone());
        }
        frames.clone_into(&mut self.frames[slot]);
        let is_finite = frames.iter().fold(true, |all, value| all & value.is_finite());
        Encoded { slot, frames: frames.len() / self.model.config.decoder_hidden_size, is_finite }
    }

    pub fn step<S: Simd, N, T, P>(
        &mut self,
        ops: &Cpu<S>,
        weights: &Weights<Packed<S>, N, T, P>,
        feeds: &[Feed],
    ) -> Vec<Scores> {
        let width = self.model.config.decoder_hidden_size;
        let new: Vec<Transition> =
            feeds.iter().filter(|feed| feed.is_new).map(|feed| feed.transition).collect();
        if !new.is_empty() {
            self.predict(ops, weights, &new);
        }
        let mut joined = Vec::with_capacity(feeds.len() * width);
        for feed in feeds {
            let frame = &self.frames[feed.slot][feed.frame * width..];
            let terms = frame.iter().zip(&self.states[feed.transition.after].prediction);
            joined.extend(terms.map(|(frame, prediction)| (frame + prediction).max(0.0)));
        }
        let mut logits = multiply(ops, &weights.joint, &joined, width);
        let rows = logits.data.par_chunks_mut(logits.width).zip(joined.par_chunks(width)).zip(feeds);
        let choose = |((logits, input), feed)| self.choose(ops.simd, feed, input, logits);
        rows.with_min_len(ROWS_PER_TASK).map(choose).collect()
    }

    fn predict<S: Simd, N, T, P>(
        &mut self,
        ops: &Cpu<S>,
        weights: &Weights<Packed<S>, N, T, P>,
        transitions: &[Transition],
    ) {
        let width = self.model.config.decoder_hidden_size;
        let embedding = self.model.file.tensor("decoder.embedding");
        let mut x = vec![0.0; transitions.len() * width];
        for (transition, row) in transitions.iter().zip(x.chunks_mut(width)) {
            embedding.read_row(transition.token as usize, row);
            self.states[transition.after] = self.states[transition.before].clone();
        }
        for (layer, matrix) in weights.lstm.iter().enumerate() {
            let own = layer * width..(layer + 1) * width;
            let rows = x.chunks(width).zip(transitions);
            let inputs: Vec<&[f32]> =
                rows.flat_map(|(x, it)| [x, &self.states[it.after].hidden[own.clone()]]).collect();
            let gates = multiply(ops, matrix, &inputs.concat(), 2 * width);
            for (row, (transition, out)) in transitions.iter().zip(x.chunks_mut(width)).enumerate() {
                let state = &mut self.states[transition.after];
                kernels::lstm_cell(ops.simd, gates.row(row), &mut state.cell[own.clone()], out);
                state.hidden[own.clone()].copy_from_slice(out);
            }
        }
        let predictions = multiply(ops, &weights.prediction, &x, width);
        for (row, transition) in transitions.iter().enumerate() {
            predictions.row(row).clone_into(&mut self.states[transition.after].prediction);
        }
    }

    /// The contending tokens and durations are computed again in f32, so that rounding does not change the choice.
    fn choose<S: Simd>(&self, simd: S, feed: &Feed, input: &[f32], logits: &mut [f32]) -> Scores {
        let Model { config, file, vocab, .. } = &*self.model;
        let head = file.tensor("joint.head.weight");
        let exact = |output: usize| head.dot_row(output, input) + self.logit_bias[output];
        let (tokens, durations) = logits[..config.logits()].split_at_mut(config.vocab_size);
        vocab
            .written_in(feed.suppressed)
            .iter()
            .for_each(|token| tokens[*token as usize] = f32::NEG_INFINITY);
        rescore(simd, durations, |index| exact(config.vocab_size + index));
        rescore(simd, tokens, exact);
        let (duration, _) = kernels::best_and_total(simd, durations);
        let (token, total) = kernels::best_and_total(simd, tokens);
        let logprobs =
            if feed.has_keywords { tokens.iter().map(|logit| logit - total).collect() } else { Vec::new() };
        Scores { token: token as u32, logprob: (tokens[token] - total).min(0.0), duration, logprobs }
    }
}

fn multiply<S: Simd>(ops: &Cpu<S>, matrix: &Packed<S>, rows: &[f32], width: usize) -> Table<f32> {
    let mut input = ops.table::<Block>(rows.len() / width, width / BLOCK);
    for (block, values) in input.data.iter_mut().zip(rows.as_chunks().0) {
        *block = Block::quantise(ops.simd, values);
    }
    ops.linear(matrix, &input)
}
