//! One token for each window, by a graph that is kept from step to step.
//!
//! On CUDA, ggml captures a stream's graph and replays it for as long as the same one follows. After
//! four in a row that it could capture and that all differed, it gives that up for good. So steps have
//! a stream to themselves, and each new graph comes after one that cannot be captured.

use super::decode::{self, Group, Inputs, Row};
use super::net::{Net, Shape};
use super::ops::{GgmlOps, Span};
use crate::ggml::{Device, Error, IndexInput, Output, Program, Resident, Results, Scratch, Tensor, Type};
use crate::ops::graph::TILE;
use crate::whisper::network::{Feed, Scores};

/// A new graph is built and then captured twice, since fusing its sums changes it. So a GPU keeps one
/// that has become too large for this many steps, in case it is needed again.
const MAX_OVERSIZED_STEPS: usize = 8;

pub struct Stepper {
    stream: Device,
    pub(super) uncapturable: Program,
    step: Option<Step>,
    /// Steps since the graph last fitted exactly.
    oversized: usize,
    /// Fresh memory for each step's logits would cost a page fault every 4 KiB.
    special: Vec<f32>,
}

struct Step {
    shape: Shape,
    program: Program,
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
        let stream = device.new_stream()?;
        let zeros =
            |kind: Type| Resident::new(&stream, kind, TILE, TILE).inspect(|zeros| zeros.clear(0..TILE));
        let rows = zeros(Type::F32)?;
        let matrix = zeros(Type::F16)?;
        let (uncapturable, ()) = Program::build(Scratch::new(&stream), 16, |graph| {
            let rows = graph.resident(&rows);
            let matrix = graph.resident(&matrix);
            // The product sets up cuBLAS for this stream, which is better done outside a capture.
            graph.compute(if stream.is_cuda() { rows.times_in_halves(matrix) } else { rows }.add(rows));
        })?;
        Ok(Self { stream, uncapturable, step: None, oversized: 0, special: Vec::new() })
    }

    pub fn fit_next(&mut self) {
        self.oversized = MAX_OVERSIZED_STEPS;
    }

    pub fn program(&self) -> Option<&Program> {
        self.step.as_ref().map(|step| &step.program)
    }

    /// Each feed has one token, and its sequence lies within `shape`.
    pub fn run(&mut self, net: &Net, shape: Shape, feeds: &[Feed]) -> Result<Vec<Scores>, Error> {
        let allowed = if net.pads { MAX_OVERSIZED_STEPS } else { 0 };
        let step = match self.step.take() {
            Some(step) if step.shape == shape || (step.shape.covers(shape) && self.oversized < allowed) => {
                step
            }
            old => {
                self.uncapturable.run()?;
                let scratch =
                    old.map_or_else(|| Scratch::new(&self.stream), |step| step.program.into_scratch());
                Step::build(net, shape, scratch)?
            }
        };
        self.oversized = if step.shape == shape { 0 } else { self.oversized + 1 };
        let Step { shape, program, inputs, summary } = self.step.insert(step);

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
    fn build(net: &Net, shape: Shape, scratch: Scratch) -> Result<Self, Error> {
        let capacity = Net::capacity(net.model.dims().decoder_layers);
        let (program, (inputs, summary)) = Program::build(scratch, capacity, |graph| {
            let group = Group { rows: Span::dense(0, shape.rows, 1), sequence: 0, scored_positions: 0 };
            let ops = GgmlOps { net, graph };
            let decoder = decode::describe(ops, &[group], shape);
            (decoder.inputs, Summary::describe(ops, decoder.logits))
        })?;
        Ok(Self { shape, program, inputs, summary })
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
            self.step.as_ref().map_or(0, |step| step.shape.rows)
        }
    }
}
