//! One token for each window, by a graph that is kept from step to step.

use super::decode::{self, Group, Inputs, Row};
use super::net::{Net, Shape};
use super::ops::{GgmlOps, Span};
use crate::ggml::{Device, Error, IndexInput, Output, Program, Replay, Results, Tensor};
use crate::whisper::network::{Feed, Scores};

/// A new graph is built and then captured twice, since fusing its sums changes it. So a GPU keeps one
/// that has become too large for this many steps, in case it is needed again.
const MAX_OVERSIZED_STEPS: usize = 8;

pub struct Stepper {
    replay: Replay<Step>,
    /// Steps since the graph last fitted exactly.
    oversized: usize,
    /// Fresh memory for each step's logits would cost a page fault every 4 KiB.
    special: Vec<f32>,
}

struct Step {
    shape: Shape,
    inputs: Inputs,
    summary: Summary,
}

/// Reduces the logits on the device, so that a step copies back 6 KB a row and not 200.
struct Summary {
    /// The input that picks each row's row of `Parameters::suppress`.
    opening: IndexInput,
    /// The masked logits, with `logits` columns, of which only text tokens count.
    text: Output,
    logits: usize,
    special: Output,
    best: Output,
    best_logit: Output,
    best_probability: Output,
}

impl Shape {
    fn covers(self, other: Self) -> bool {
        self.rows >= other.rows && self.text >= other.text && self.audio >= other.audio
    }
}

impl Stepper {
    pub fn new(device: &Device) -> anyhow::Result<Self> {
        Ok(Self { replay: Replay::new(device)?, oversized: 0, special: Vec::new() })
    }

    pub fn fit_next(&mut self) {
        self.oversized = MAX_OVERSIZED_STEPS;
    }

    pub fn program(&self) -> Option<&Program> {
        self.replay.workspace.program()
    }

    /// Each feed has one token, and its sequence lies within `shape`.
    pub fn run(&mut self, net: &Net, shape: Shape, feeds: &[Feed]) -> Result<Vec<Scores>, Error> {
        let allowed = if net.device.pads() { MAX_OVERSIZED_STEPS } else { 0 };
        let serves =
            |step: &Step| step.shape == shape || (step.shape.covers(shape) && self.oversized < allowed);
        let capacity = Net::capacity(net.model.dims().decoder_layers);
        let (program, step) = self
            .replay
            .keep_or_build(serves, capacity, |graph| Step::describe(GgmlOps { net, graph }, shape))?;
        self.oversized = if step.shape == shape { 0 } else { self.oversized + 1 };
        let Step { shape, inputs, summary } = step;

        let mut rows: Vec<Row> = (0..shape.rows).map(|sequence| Row::idle(net, sequence)).collect();
        let mut opening = vec![0; shape.rows];
        for feed in feeds {
            let sequence = net.caches.entry(feed.slot).sequence;
            rows[sequence] = Row::of(net, feed, 0);
            opening[sequence] = feed.opening.into();
        }
        inputs.write(program, &rows);
        program.write_indices(summary.opening, opening);
        Ok(summary.read(net, &program.run()?, feeds, &mut self.special))
    }
}

impl Step {
    fn describe(ops: GgmlOps, shape: Shape) -> Self {
        let group = Group { rows: Span::dense(0, shape.rows, 1), sequence: 0, scored_positions: 0 };
        let decoder = decode::describe(ops, &[group], shape);
        Self { shape, inputs: decoder.inputs, summary: Summary::describe(ops, decoder.logits) }
    }
}

impl Summary {
    fn describe<'g>(GgmlOps { net, graph }: GgmlOps<'_, 'g>, logits: Tensor<'g>) -> Self {
        let [columns, rows, ..] = logits.shape();
        let special = logits.columns(net.model.vocab.special.end as usize..net.model.dims().vocab);
        let special = graph.output(special.contiguous());
        let (opening, suppressions) = graph.indices(rows, 2);
        let (text, best) =
            logits.add_rows(graph.resident(&net.parameters.suppress), suppressions).clamp_and_argmax();
        Self {
            opening,
            text: graph.output(text),
            logits: columns,
            special,
            best: best.output(),
            best_logit: graph.output(text.pick(best)),
            best_probability: graph.output(text.softmax(1.0, None).pick(best)),
        }
    }

    fn read(&self, net: &Net, results: &Results, feeds: &[Feed], special: &mut Vec<f32>) -> Vec<Scores> {
        let row = |feed: &Feed| net.caches.entry(feed.slot).sequence;
        let rows = feeds.iter().map(|feed| row(feed) + 1).max().unwrap_or(0);
        let texts = net.model.vocab.special.end as usize;
        let specials = net.model.dims().vocab - texts;
        special.resize(rows * specials, 0.0);
        results.read_into(self.special, 0, special);
        let best: Vec<u32> = results.read(self.best, 0..rows);
        let logit: Vec<f32> = results.read(self.best_logit, 0..rows);
        let probability: Vec<f32> = results.read(self.best_probability, 0..rows);
        let scores = |feed: &Feed| {
            let row = row(feed);
            let text = row * self.logits..row * self.logits + if feed.sampling { texts } else { 0 };
            Scores {
                best_text: best[row],
                best_text_logit: logit[row],
                text_total: logit[row] - probability[row].ln(),
                special: special[row * specials..][..specials].to_vec(),
                text: results.read(self.text, text),
            }
        };
        feeds.iter().map(scores).collect()
    }
}

#[cfg(test)]
mod test_support {
    impl super::Stepper {
        pub fn rows(&self) -> usize {
            self.replay.handles.as_ref().map_or(0, |step| step.shape.rows)
        }
    }
}
