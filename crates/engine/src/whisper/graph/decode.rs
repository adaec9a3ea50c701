//! The decoder's graph, for a step of one token in each sequence or for runs of tokens in a few.

use super::cache::AUDIO_ROOM;
use super::net::{Net, Shape};
use super::ops::{GgmlOps, Span};
use crate::ggml::{IndexInput, Indices, Output, Program, Tensor};
use crate::ops::graph::Projected;
use crate::whisper::network::Feed;
use crate::whisper::network::forward::{self, Decoding};

/// Rows that attend together, to the sequences from `sequence` on.
pub struct Group {
    pub rows: Span,
    pub sequence: usize,
    /// For a single sequence: the positions for which the alignment heads' scores are kept.
    pub scored_positions: usize,
}

/// What a row reads and writes.
#[derive(Clone, Copy)]
pub struct Row {
    token: usize,
    position: usize,
    /// The token's row in the text caches.
    destination: usize,
    slot: usize,
}

pub struct Inputs([IndexInput; 4]);

pub struct Decoder<'g> {
    pub inputs: Inputs,
    pub logits: Tensor<'g>,
    /// The alignment heads' scores, by group and head.
    pub head_scores: Vec<Vec<Output>>,
}

struct Pass<'a, 'g> {
    ops: GgmlOps<'a, 'g>,
    groups: &'a [Group],
    embedded: Tensor<'g>,
    destinations: Indices<'g>,
    text_mask: Tensor<'g>,
    audio_mask: Tensor<'g>,
    head_scores: Vec<Vec<Output>>,
}

impl Row {
    /// An idle row attends to one key of text and one of audio.
    pub fn idle(net: &Net, sequence: usize) -> Self {
        let destination = (sequence + 1) * net.caches.text_room - 1;
        Self { token: 0, position: 0, destination, slot: net.caches.idle_slot() }
    }

    pub fn of(net: &Net, feed: &Feed, index: usize) -> Self {
        let position = feed.position + index;
        let destination = net.caches.entry(feed.slot).sequence * net.caches.text_room + position;
        Self { token: feed.tokens[index] as usize, position, destination, slot: feed.slot }
    }
}

impl Inputs {
    pub fn write(&self, program: &mut Program, rows: &[Row]) {
        let [tokens, positions, destinations, slots] = self.0;
        program.write_indices(tokens, rows.iter().map(|row| row.token));
        program.write_indices(positions, rows.iter().map(|row| row.position));
        program.write_indices(destinations, rows.iter().map(|row| row.destination));
        program.write_indices(slots, rows.iter().map(|row| row.slot));
    }
}

/// The groups lie end to end.
pub fn describe<'g>(ops: GgmlOps<'_, 'g>, groups: &[Group], shape: Shape) -> Decoder<'g> {
    let GgmlOps { net, graph } = ops;
    let dims = net.model.dims();
    let caches = &net.caches;
    let parameters = &net.parameters;
    let Shape { rows, text, audio } = shape;
    let inputs = [dims.vocab, dims.context, caches.text_room * caches.sequences(), caches.idle_slot() + 1]
        .map(|bound| graph.indices(rows, bound));
    let [tokens, positions, destinations, slots] = inputs.map(|(_, indices)| indices);
    let embedded = graph.resident(&parameters.tokens).get_rows(tokens);
    let embedded = embedded.add_rows(graph.resident(&parameters.text_positions), positions);
    let is_step = matches!(groups, [group] if group.rows.length == 1);
    let mut pass = Pass {
        ops,
        groups,
        embedded: if is_step { embedded.reshape([dims.width, 1, rows, 1]) } else { embedded },
        destinations,
        text_mask: ops.mask(&parameters.causal_mask, text, positions),
        audio_mask: ops.mask(&caches.audio_bias, audio, slots),
        head_scores: vec![Vec::new(); groups.len()],
    };
    let logits = forward::decode(&ops, &parameters.weights, &mut pass);
    Decoder { inputs: Inputs(inputs.map(|(input, _)| input)), logits, head_scores: pass.head_scores }
}

impl<'g> Pass<'_, 'g> {
    fn attend_to(
        &self,
        projected: Tensor<'g>,
        cache: Tensor<'g>,
        room: usize,
        mask: Tensor<'g>,
    ) -> Tensor<'g> {
        let ops = self.ops;
        let attend = |Group { rows, sequence, .. }: &Group| {
            let cached =
                Span { first: sequence * room, windows: rows.windows, room, length: mask.shape()[0] };
            let [keys, values] = [0, 1].map(|part| ops.heads(cache, part, cached));
            ops.attention(ops.heads(projected, 0, *rows), keys, values, mask.rows(rows.rows()))
        };
        concat(&self.groups.iter().map(attend).collect::<Vec<_>>())
    }
}

/// Joins the parts by halves, so that no row is copied many times.
fn concat<'g>(parts: &[Tensor<'g>]) -> Tensor<'g> {
    match parts.split_at(parts.len() / 2) {
        ([], [part]) => *part,
        (first, second) => concat(first).concat(concat(second)),
    }
}

impl<'a, 'g> Decoding<GgmlOps<'a, 'g>> for Pass<'_, 'g> {
    fn tokens(&mut self) -> Tensor<'g> {
        self.embedded
    }

    fn attend(&mut self, layer: usize, projected: Projected<'g>) -> Tensor<'g> {
        let projected = projected.rows();
        let GgmlOps { net, graph } = self.ops;
        let keys_values = projected.columns(net.model.dims().width..projected.shape()[0]);
        let written = graph.resident(&net.caches.text[layer]).set_rows(self.destinations, keys_values);
        graph.compute(written);
        self.attend_to(projected, written, net.caches.text_room, self.text_mask)
    }

    fn cross_attention(&mut self, layer: usize, queries: Projected<'g>) -> Tensor<'g> {
        let queries = queries.rows();
        let GgmlOps { net, graph } = self.ops;
        let cache = graph.resident(&net.caches.audio[layer]);
        let head_width = net.model.dims().head_width();
        // Fused attention exposes no weights, so these heads' products are computed apart.
        for (group, head_scores) in self.groups.iter().zip(&mut self.head_scores) {
            let first = group.sequence * AUDIO_ROOM;
            let positions = group.scored_positions;
            for (_, head) in net.model.alignment_heads.iter().filter(|head| positions > 0 && head.0 == layer)
            {
                let of_head =
                    |rows: Tensor<'g>| rows.columns(head * head_width..(head + 1) * head_width).contiguous();
                let keys = of_head(cache.rows(first..first + positions));
                head_scores.push(graph.output(of_head(queries.rows(group.rows.rows())).times(keys)));
            }
        }
        self.attend_to(queries, cache, AUDIO_ROOM, self.audio_mask)
    }

    /// Logits are only computed in a step, where each row is its window's last.
    fn last(&mut self, x: Tensor<'g>) -> Tensor<'g> {
        x
    }
}
