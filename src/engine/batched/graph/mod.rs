//! The forward pass as graphs of stock ggml operations: on GPUs, and on CPUs without tuned kernels.
//!
//! Each slot has a fixed place in the caches, and lengths are rounded up and masked, so that one
//! step's graph serves for many and a GPU can replay it.

mod decode;
mod encode;
mod ops;

use std::cell::RefCell;
use std::sync::Arc;

use half::f16;

use super::features::Features;
use super::weights::{Matrix, Weights};
use super::{Backend, Feed, Scores, Slot};
use crate::engine::{About, Fault};
use crate::ggml::{self, Context, Device, Scratch, Tensor, Type};
use crate::model::{Dims, Model, POSITIONS};
use decode::{Shape, Step};
use ops::{Linear, MASK_ROWS, Norm};

const AUDIO_ROOM: usize = POSITIONS.next_multiple_of(256);

pub struct Graphs {
    net: Net,
    /// Each slot's number of encoder positions.
    lengths: Vec<usize>,
    /// Slots from here on have never been used, and hold anything.
    cleared: usize,
    /// The memory of the last encoder or prompt graph.
    scratch: Option<Scratch>,
    step: Option<Step>,
}

/// What the graphs are built from.
struct Net {
    model: Arc<Model>,
    device: Device,
    weights: Weights<Linear, Norm>,
    /// Two rows to add to the text logits: the usual suppressions, and those for the first token.
    suppress: Tensor,
    caches: Caches,
}

struct Caches {
    context: Context,
    slots: usize,
    /// The last place of each slot is never read: idle rows and padding are written there.
    text_room: usize,
    /// By layer, keys and values, with a row for each place of each slot.
    audio: Vec<[Tensor; 2]>,
    text: Vec<[Tensor; 2]>,
    /// A row for each slot.
    audio_bias: Tensor,
}

impl Graphs {
    /// Lowers `about.rows` to what fits the memory budget and the device.
    pub fn load(model: Arc<Model>, device: Device, about: &mut About) -> Result<Self, ggml::Error> {
        let dims = model.dims();
        let (weights, suppress) = upload(&model, &device)?;
        let text_room = (dims.context + 1).next_multiple_of(256);
        let cache = (AUDIO_ROOM + text_room) * 2 * dims.decoder_layers * dims.width * size_of::<f16>();
        // The encoder's widest moment, and its mask.
        let activations = AUDIO_ROOM * (12 * dims.width + 2 * AUDIO_ROOM) * size_of::<f32>();
        about.bytes_per_window = cache + activations;
        about.rows = about.rows.min(about.memory_budget / about.bytes_per_window).max(1);
        let caches = loop {
            match Caches::new(&device, dims, about.rows, text_room) {
                Err(ggml::Error::OutOfMemory) if about.rows > 1 => about.rows /= 2,
                result => break result?,
            }
        };
        if !device.is_gpu() {
            about.device += " (ggml)";
        }
        let net = Net { model, device, weights, suppress, caches };
        Ok(Self { net, lengths: vec![0; about.rows], cleared: 0, scratch: None, step: None })
    }

    fn clear_up_to(&mut self, slots: usize) {
        (self.cleared..slots).for_each(|slot| self.net.caches.clear(slot));
        self.cleared = self.cleared.max(slots);
    }

    fn scratch(&mut self) -> Scratch {
        self.scratch.take().unwrap_or_else(|| Scratch::new(&self.net.device))
    }

    fn shape(&self, feeds: &[Feed], slots: std::ops::Range<Slot>, tokens: usize) -> Shape {
        let longest =
            |length: &dyn Fn(&Feed) -> usize| self.net.round(feeds.iter().map(length).max().unwrap_or(1));
        Shape {
            slots,
            tokens,
            text: longest(&|feed| feed.position + feed.tokens.len()),
            audio: longest(&|feed| self.lengths[feed.slot]),
            watch: false,
        }
    }

    /// Feeds a run of tokens through a graph of its own.
    fn prefill(&mut self, feed: Feed, watch: bool) -> Result<Step, ggml::Error> {
        let padded = feed.tokens.len().next_multiple_of(MASK_ROWS);
        let feeds = [feed];
        let shape = self.shape(&feeds, feeds[0].slot..feeds[0].slot + 1, padded);
        let scratch = self.scratch();
        let step = Step::build(&self.net, Shape { watch, ..shape }, scratch)?;
        step.run(&self.net, &feeds)?;
        Ok(step)
    }
}

impl Net {
    /// CUDA's fused attention wants multiples of 256 keys.
    fn round(&self, length: usize) -> usize {
        length.next_multiple_of(if self.device.is_gpu() { 256 } else { MASK_ROWS })
    }
}

impl Backend for Graphs {
    fn encode(&mut self, windows: &[(Slot, Features)]) -> Result<(), Fault> {
        self.clear_up_to(windows.iter().map(|(slot, _)| slot + 1).max().unwrap_or(0));
        // A CPU gains nothing from padding short windows to the length of long ones.
        for windows in windows.chunks(if self.net.device.is_gpu() { windows.len().max(1) } else { 1 }) {
            let scratch = self.scratch();
            self.scratch = Some(encode::run(&self.net, windows, scratch)?);
            windows.iter().for_each(|(slot, features)| self.lengths[*slot] = features.len());
        }
        Ok(())
    }

    fn decode(&mut self, feeds: &[Feed]) -> Result<Vec<Scores>, Fault> {
        let mut last_tokens = Vec::with_capacity(feeds.len());
        for feed in feeds {
            let (earlier, last) = feed.tokens.split_at(feed.tokens.len() - 1);
            if !earlier.is_empty() {
                self.scratch = Some(self.prefill(Feed { tokens: earlier, ..*feed }, false)?.into_scratch());
            }
            last_tokens.push(Feed { tokens: last, position: feed.position + earlier.len(), ..*feed });
        }
        let used = feeds.iter().map(|feed| feed.slot + 1).max().unwrap_or(1);
        let slots =
            if self.net.device.is_gpu() { used.next_power_of_two().min(self.net.caches.slots) } else { used };
        self.clear_up_to(slots);
        let shape = self.shape(&last_tokens, 0..slots, 1);
        let step = match self.step.take() {
            Some(step) if step.shape == shape => step,
            Some(step) => Step::build(&self.net, shape, step.into_scratch())?,
            None => Step::build(&self.net, shape, Scratch::new(&self.net.device))?,
        };
        let step = self.step.insert(step);
        step.run(&self.net, &last_tokens)?;
        let scores = step.scores(&self.net, &last_tokens);
        for (feed, _) in feeds.iter().zip(&scores).filter(|(_, scores)| !scores.special[0].is_finite()) {
            // A mask does not hide NaN from the slot's next row.
            self.net.caches.clear(feed.slot);
        }
        Ok(scores)
    }

    fn watch(&mut self, feed: Feed, positions: usize) -> Result<Vec<Vec<f32>>, Fault> {
        let tokens = feed.tokens.len();
        let step = self.prefill(feed, true)?;
        let watched = step.watched(&self.net, tokens, positions);
        self.scratch = Some(step.into_scratch());
        Ok(watched)
    }

    fn release(&mut self, slot: Slot) {
        self.lengths[slot] = 0;
    }

    fn shortest_run(&self) -> usize {
        8
    }
}

impl Caches {
    fn new(device: &Device, dims: &Dims, slots: usize, text_room: usize) -> Result<Self, ggml::Error> {
        let context = Context::new(device, 4 * dims.decoder_layers + 1);
        let layers = |room: usize| -> Vec<[Tensor; 2]> {
            (0..dims.decoder_layers)
                .map(|_| [(); 2].map(|()| context.tensor(Type::F16, &[dims.width, room * slots])))
                .collect()
        };
        let (audio, text) = (layers(AUDIO_ROOM), layers(text_room));
        let audio_bias = context.tensor(Type::F32, &[AUDIO_ROOM, slots]);
        context.allocate()?;
        Ok(Self { context, slots, text_room, audio, text, audio_bias })
    }

    fn clear(&self, slot: Slot) {
        for tensor in self.audio.iter().chain(&self.text).flatten().chain([&self.audio_bias]) {
            self.context.clear(tensor, slot, self.slots);
        }
    }
}

/// Matrices keep the file's type, quantised ones too.
fn upload<'a>(model: &'a Model, device: &Device) -> Result<(Weights<Linear, Norm>, Tensor), ggml::Error> {
    let context = Context::new(device, model.dims().tensors().len() + 2 * model.dims().decoder_layers + 8);
    let (vectors, matrices) = (RefCell::new(Vec::new()), RefCell::new(Vec::new()));
    let vector = |values: Vec<f32>, rows: usize| {
        let tensor = context.tensor(Type::F32, &[values.len() / rows, rows]);
        vectors.borrow_mut().push((tensor.clone(), values));
        tensor
    };
    let linear = |mut matrix: Matrix<'a>| {
        let kind = if matrix.is_convolution { Type::F16 } else { matrix.parts[0].kind };
        let weight = context.tensor(kind, &[matrix.inputs(), matrix.outputs()]);
        let bias = matrix.bias.take().map(|bias| vector(bias, 1));
        matrices.borrow_mut().push((weight.clone(), matrix));
        Linear { weight, bias }
    };
    let weights = Weights::load(&model.file, linear, |gain, bias| Norm {
        gain: vector(gain, 1),
        bias: vector(bias, 1),
    });

    let vocab = &model.vocab;
    let mut usual = vec![0.0; vocab.special.end as usize];
    vocab.suppressed.iter().for_each(|token| usual[*token as usize] = f32::NEG_INFINITY);
    let mut opening = usual.clone();
    vocab.blank.iter().for_each(|token| opening[*token as usize] = f32::NEG_INFINITY);
    let suppress = vector([usual, opening].concat(), 2);

    context.allocate()?;
    vectors.take().iter().for_each(|(tensor, values)| context.write(tensor, values));
    for (tensor, matrix) in matrices.take() {
        if matrix.is_convolution {
            let mut values = vec![0.0; matrix.outputs() * matrix.inputs()];
            values
                .chunks_mut(matrix.inputs())
                .enumerate()
                .for_each(|(output, row)| matrix.read_row(output, row));
            context.write(&tensor, &values.into_iter().map(f16::from_f32).collect::<Vec<_>>());
        } else {
            context.write(&tensor, &matrix.parts.iter().map(|part| part.bytes).collect::<Vec<_>>().concat());
        }
        model.file.release_pages();
    }
    Ok((weights, suppress))
}
