//! The decoder's graph: one token for each of a range of slots, or a prompt for one slot.

use std::ops::Range;

use super::ops::{self, Stock};
use super::{AUDIO_ROOM, Net};
use crate::engine::batched::forward::{self, Decoding};
use crate::engine::batched::{Feed, Scores, Slot, weights};
use crate::ggml::{Context, Error, Program, Scratch, Tensor, Type};

#[derive(Clone, PartialEq)]
pub struct Shape {
    pub slots: Range<Slot>,
    /// For each slot. With more than one, the graph only fills the cache.
    pub tokens: usize,
    /// Keys to attend to.
    pub text: usize,
    pub audio: usize,
    /// Keep the alignment heads' scores, for a single slot.
    pub watch: bool,
}

pub struct Step {
    pub shape: Shape,
    program: Program,
    inputs: Inputs,
    summary: Option<Summary>,
    watched: Vec<Tensor>,
}

#[derive(Clone)]
struct Inputs {
    embedded: Tensor,
    /// Each token's row in the caches.
    destinations: Tensor,
    text_bias: Tensor,
}

/// Reduces the logits on the device, so that a step copies back 6 KB a row and not 200.
struct Summary {
    /// In: each slot's row of `Net::suppress`.
    opening: Tensor,
    text: Tensor,
    special: Tensor,
    best: Tensor,
    best_logit: Tensor,
    best_probability: Tensor,
}

struct Pass<'a> {
    net: &'a Net,
    context: &'a Context,
    shape: &'a Shape,
    inputs: Inputs,
    text_mask: Tensor,
    audio_mask: Tensor,
    effects: Vec<Tensor>,
    watched: Vec<Tensor>,
}

impl Step {
    pub fn build(net: &Net, shape: Shape, scratch: Scratch) -> Result<Self, Error> {
        let context = &net.context();
        let (slots, rows) = (shape.slots.len(), shape.slots.len() * shape.tokens);
        let inputs = Inputs {
            embedded: context.input(Type::F32, &[net.model.dims().width, rows]),
            destinations: context.input(Type::I32, &[rows]),
            text_bias: context.input(Type::F32, &[shape.text, shape.tokens, 1, slots]),
        };
        let audio_bias = context.adopt(&net.caches.audio_bias).view(
            [shape.audio, 1, 1, slots],
            [AUDIO_ROOM; 3],
            shape.slots.start * AUDIO_ROOM,
        );
        let mut pass = Pass {
            net,
            context,
            shape: &shape,
            text_mask: ops::mask(&inputs.text_bias, shape.tokens),
            audio_mask: ops::mask(&audio_bias.contiguous(), shape.tokens),
            inputs: inputs.clone(),
            effects: Vec::new(),
            watched: Vec::new(),
        };
        let logits = forward::decode(&Stock, &net.weights, &mut pass);
        let summary = (shape.tokens == 1).then(|| Summary::new(net, context, &logits));
        let outputs = match &summary {
            Some(summary) => vec![
                &summary.special,
                &summary.text,
                &summary.best,
                &summary.best_logit,
                &summary.best_probability,
            ],
            // With a single layer, nothing else would keep the mask in the graph.
            None => pass.watched.iter().chain([&pass.text_mask]).collect(),
        };
        let program = Program::new(context, &pass.effects, &outputs, scratch)?;
        let watched = pass.watched;
        Ok(Self { shape, program, inputs, summary, watched })
    }

    pub fn run(&self, net: &Net, feeds: &[Feed]) -> Result<(), Error> {
        let Shape { slots, tokens, text, .. } = &self.shape;
        let (width, room) = (net.model.dims().width, net.caches.text_room);
        let rows = slots.len() * tokens;
        let mut embedded = vec![0.0; rows * width];
        let mut destinations: Vec<i32> =
            (0..rows).map(|row| ((slots.start + row / tokens + 1) * room - 1) as i32).collect();
        // Idle rows see the first key, because a row that is masked throughout gives NaN.
        let mut bias: Vec<f32> =
            (0..rows * text).map(|at| if at % text == 0 { 0.0 } else { f32::NEG_INFINITY }).collect();
        let mut opening = vec![0i32; slots.len()];
        for feed in feeds {
            let first = (feed.slot - slots.start) * tokens;
            weights::embed_tokens(&net.model, feed, &mut embedded[first * width..]);
            for (row, position) in (first..).zip(feed.position..).take(feed.tokens.len()) {
                destinations[row] = (feed.slot * room + position) as i32;
                bias[row * text..][..=position].fill(0.0);
            }
            opening[feed.slot - slots.start] = feed.opening.into();
        }
        self.program.write(&self.inputs.embedded, &embedded);
        self.program.write(&self.inputs.destinations, &destinations);
        self.program.write(&self.inputs.text_bias, &bias);
        if let Some(summary) = &self.summary {
            self.program.write(&summary.opening, &opening);
        }
        self.program.run()
    }

    /// After a run with one token a slot.
    pub fn scores(&self, net: &Net, feeds: &[Feed]) -> Vec<Scores> {
        let summary = self.summary.as_ref().expect("a step of single tokens has a summary");
        let (slots, texts, specials) =
            (self.shape.slots.len(), net.model.vocab.special.end as usize, summary.special.shape()[0]);
        let special: Vec<f32> = self.program.read(&summary.special, 0..slots * specials);
        let best: Vec<u32> = self.program.read(&summary.best, 0..slots);
        let logit: Vec<f32> = self.program.read(&summary.best_logit, 0..slots);
        let probability: Vec<f32> = self.program.read(&summary.best_probability, 0..slots);
        let scores = |feed: &Feed| {
            let row = feed.slot - self.shape.slots.start;
            Scores {
                best_text: best[row],
                best_text_logit: logit[row],
                text_total: logit[row] - probability[row].ln(),
                special: special[row * specials..][..specials].to_vec(),
                text: if feed.sampling {
                    self.program.read(&summary.text, row * texts..(row + 1) * texts)
                } else {
                    Vec::new()
                },
            }
        };
        feeds.iter().map(scores).collect()
    }

    /// After a run with `watch`, as `Backend::watch` gives them.
    pub fn watched(&self, net: &Net, tokens: usize, positions: usize) -> Vec<Vec<f32>> {
        let scale = 1.0 / (net.model.dims().head_width() as f32).sqrt();
        let read = |products: &Tensor| {
            let products: Vec<f32> = self.program.read(products, 0..tokens * self.shape.audio);
            products
                .chunks(self.shape.audio)
                .flat_map(|row| &row[..positions])
                .map(|product| product * scale)
                .collect()
        };
        self.watched.iter().map(read).collect()
    }

    pub fn into_scratch(self) -> Scratch {
        self.program.into_scratch()
    }
}

impl Summary {
    fn new(net: &Net, context: &Context, logits: &Tensor) -> Self {
        let [vocab, slots, ..] = logits.shape();
        let texts = net.model.vocab.special.end as usize;
        let opening = context.input(Type::I32, &[slots]);
        let suppress = context.adopt(&net.suppress).get_rows(&opening);
        // Clamping also removes NaN, for which argmax gives an index out of range.
        let text = ops::add_flat(&logits.columns(0, texts).contiguous(), &suppress).clamp(-1e4, 1e4);
        let best = text.argmax();
        let at_best =
            |values: &Tensor| values.reshape([1, texts, slots, 1]).get_rows(&best.reshape([1, slots, 1, 1]));
        Self {
            special: logits.columns(texts, vocab - texts).contiguous(),
            best_logit: at_best(&text),
            best_probability: at_best(&text.softmax(1.0, None)),
            opening,
            text,
            best,
        }
    }
}

impl Pass<'_> {
    fn attend_to(
        &self,
        projected: &Tensor,
        cache: &[Tensor; 2],
        room: usize,
        length: usize,
        mask: &Tensor,
    ) -> Tensor {
        let Shape { slots, tokens, .. } = self.shape;
        let queries = self.net.heads(projected, 0, 0..slots.len(), *tokens, *tokens);
        let [keys, values] = cache
            .each_ref()
            .map(|rows| self.net.heads(&self.context.adopt(rows), 0, slots.clone(), room, length));
        self.net.attention(&queries, &keys, &values, mask)
    }
}

impl Decoding<Stock> for Pass<'_> {
    fn tokens(&mut self) -> Tensor {
        self.inputs.embedded.clone()
    }

    fn attend(&mut self, layer: usize, projected: Tensor) -> Tensor {
        let (caches, width) = (&self.net.caches, self.net.model.dims().width);
        // Reading through the results of the writes puts the writes first.
        let written = [0, 1].map(|part| {
            let cache = self.context.adopt(&caches.text[layer][part]);
            cache.set_rows(&self.inputs.destinations, &projected.columns((part + 1) * width, width))
        });
        self.effects.extend(written.clone());
        self.attend_to(&projected, &written, caches.text_room, self.shape.text, &self.text_mask)
    }

    fn attend_to_audio(&mut self, layer: usize, queries: Tensor) -> Tensor {
        // Fused attention exposes no weights, so these heads' products are computed apart.
        let (model, Shape { slots, audio, watch, .. }) = (&self.net.model, self.shape);
        let (width, head_width) = (model.dims().width, model.dims().head_width());
        for (_, head) in model.alignment_heads.iter().filter(|head| *watch && head.0 == layer) {
            let keys = self.context.adopt(&self.net.caches.audio[layer][0]).view(
                [head_width, *audio, 1, 1],
                [width, width * audio, width * audio],
                slots.start * AUDIO_ROOM * width + head * head_width,
            );
            self.watched
                .push(queries.columns(head * head_width, head_width).contiguous().times(&keys.contiguous()));
        }
        self.attend_to(
            &queries,
            &self.net.caches.audio[layer],
            AUDIO_ROOM,
            self.shape.audio,
            &self.audio_mask,
        )
    }

    /// Logits are only used when each slot has one row.
    fn last(&mut self, x: Tensor) -> Tensor {
        x
    }
}
