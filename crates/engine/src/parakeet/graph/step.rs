//! The transducer's step as one graph: the LSTM, the joint network, and the choice of a token and a duration.
//!
//! Every row runs the LSTM, so that the graph is the same from step to step. A row without a new token repeats its
//! last transition, and writes what is there already.

use std::iter::repeat;

use super::net::{GgmlOps, Net};
use crate::ggml::{Device, Error, IndexInput, Indices, Output, Program, Replay, Results, Tensor};
use crate::ops::Ops;
use crate::ops::graph::FEW_ROWS;
use crate::parakeet::model::frames::MAX_FRAMES;
use crate::parakeet::model::vocab::Scripts;
use crate::parakeet::network::{Feed, Scores, ZERO_STATE};

pub struct Stepper {
    replay: Replay<Step>,
    /// Set at the start of a decode, to shrink the graph to its rows. As rows end, a GPU keeps the larger graph.
    pub fits_next: bool,
}

struct Step {
    rows: usize,
    before: IndexInput,
    last_token: IndexInput,
    after: IndexInput,
    frame: IndexInput,
    suppressed: IndexInput,
    /// With `columns` columns, of which only the tokens count.
    logits: Output,
    columns: usize,
    token: Output,
    probability: Output,
    duration: Output,
}

impl Stepper {
    pub fn new(device: &Device) -> anyhow::Result<Self> {
        Ok(Self { replay: Replay::new(device)?, fits_next: true })
    }

    pub fn program(&self) -> Option<&Program> {
        self.replay.workspace.program()
    }

    pub fn run(&mut self, net: &Net, feeds: &[Feed]) -> Result<Vec<Scores>, Error> {
        let pads = net.device.pads();
        let rows = feeds.len().next_multiple_of(if pads { FEW_ROWS } else { 1 });
        let must_fit = std::mem::take(&mut self.fits_next) || !pads;
        let serves = |step: &Step| step.rows == rows || (step.rows > rows && !must_fit);
        let capacity = 48 * (net.states.len() + 1);
        let (program, step) = self
            .replay
            .keep_or_build(serves, capacity, |graph| Step::describe(GgmlOps { net, graph }, rows))?;
        // Idle rows read the first of everything, and write to the spare state.
        let mut write = |input: IndexInput, idle: usize, index: fn(&Feed) -> usize| {
            program.write_indices(input, feeds.iter().map(index).chain(repeat(idle)).take(step.rows))
        };
        write(step.before, ZERO_STATE, |feed| feed.transition.before);
        write(step.last_token, 0, |feed| feed.transition.token as usize);
        write(step.after, Net::states(net.slots) - 1, |feed| feed.transition.after);
        write(step.frame, 0, |feed| feed.slot * MAX_FRAMES + feed.frame);
        write(step.suppressed, 0, |feed| feed.suppressed.index());
        Ok(step.read(net, &program.run()?, feeds))
    }
}

impl Step {
    fn describe(ops: GgmlOps, rows: usize) -> Self {
        let GgmlOps { net, graph } = ops;
        let config = &net.model.config;
        let states = Net::states(net.slots);
        let (before, before_rows) = graph.indices(rows, states);
        let (last_token, token_rows) = graph.indices(rows, config.vocab_size);
        let (after, after_rows) = graph.indices(rows, states);
        let (frame, frame_rows) = graph.indices(rows, net.slots * MAX_FRAMES);
        let (suppressed, suppress_rows) = graph.indices(rows, Scripts::all().len());
        let mut x = graph.resident(&net.tokens).get_rows(token_rows);
        for layer in 0..net.states.len() {
            x = lstm(ops, layer, x, before_rows, after_rows);
        }
        let joined =
            ops.linear(&net.weights.prediction, &x).add_rows(graph.resident(&net.frames), frame_rows);
        let logits = ops.linear(&net.weights.joint, &joined.relu());
        let (_, duration) =
            logits.columns(config.vocab_size..config.logits()).contiguous().clamp_and_argmax();
        let (logits, token) =
            logits.add_rows(graph.resident(&net.suppress), suppress_rows).clamp_and_argmax();
        Self {
            rows,
            before,
            last_token,
            after,
            frame,
            suppressed,
            logits: graph.output(logits),
            columns: logits.shape()[0],
            token: token.output(),
            probability: graph.output(logits.softmax(1.0, None).pick(token)),
            duration: duration.output(),
        }
    }

    fn read(&self, net: &Net, results: &Results, feeds: &[Feed]) -> Vec<Scores> {
        let vocab = net.model.config.vocab_size;
        let tokens: Vec<u32> = results.read(self.token, 0..feeds.len());
        let probabilities: Vec<f32> = results.read(self.probability, 0..feeds.len());
        let durations: Vec<u32> = results.read(self.duration, 0..feeds.len());
        let scores = |(row, feed): (usize, &Feed)| {
            // Logits that were all NaN are all equal by now, and padding may have won.
            let token = tokens[row].min(net.model.vocab.blank());
            let logprob = probabilities[row].ln();
            let mut logprobs: Vec<f32> = Vec::new();
            if feed.has_keywords {
                logprobs = results.read(self.logits, row * self.columns..row * self.columns + vocab);
                let total = logprobs[token as usize] - logprob;
                logprobs.iter_mut().for_each(|logit| *logit -= total);
            }
            Scores { token, logprob, duration: durations[row] as usize, logprobs }
        };
        feeds.iter().enumerate().map(scores).collect()
    }
}

/// Takes one layer from the states `before` to those `after`, and returns its output.
fn lstm<'g>(
    ops: GgmlOps<'_, 'g>,
    layer: usize,
    x: Tensor<'g>,
    before: Indices<'g>,
    after: Indices<'g>,
) -> Tensor<'g> {
    let GgmlOps { net, graph } = ops;
    let [width, rows, ..] = x.shape();
    // ggml does not capture a CUDA graph in which one matrix is added to another.
    let stacked = |x: Tensor<'g>| x.reshape([width, 1, rows, 1]);
    let tables = net.states[layer].each_ref().map(|table| graph.resident(table));
    let [hidden, cell] = tables.map(|table| stacked(table.get_rows(before)));
    let gates =
        ops.linear(&net.weights.lstm[layer], &stacked(x).concat(hidden).reshape([2 * width, rows, 1, 1]));
    let candidate = stacked(gates.columns(2 * width..3 * width).contiguous().tanh());
    let opened = gates.sigmoid();
    let [input, forget, output] = [0, 1, 3]
        .map(|gate| opened.view([width, 1, rows, 1], [4 * width, 4 * width, 4 * width * rows], gate * width));
    let cell = cell.mul(forget).add(candidate.mul(input));
    let states = [cell.tanh().mul(output), cell].map(|state| state.reshape([width, rows, 1, 1]));
    tables.into_iter().zip(states).for_each(|(table, state)| graph.compute(table.set_rows(after, state)));
    states[0]
}
