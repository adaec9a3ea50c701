//! Runs of tokens for several windows in one pass: prompts, and finished text that is to be aligned.

use super::decode::{self, Group, Row};
use super::net::Net;
use super::ops::{GgmlOps, Span};
use crate::ggml::{Error, Output, Workspace};
use crate::ops::graph::TILE;
use crate::ops::split_by_size;
use crate::whisper::network::{HeadScores, Prefill};

/// The most tokens in a pass, with padding. The limit bounds the memory that the alignment heads' scores take.
const MAX_TOKENS: usize = 1024;

pub fn passes<'a, 'f>(prefills: &'a [Prefill<'f>]) -> impl Iterator<Item = &'a [Prefill<'f>]> {
    split_by_size(prefills, MAX_TOKENS, |prefill| prefill.feed.tokens.len().next_multiple_of(TILE))
}

pub fn run(net: &Net, prefills: &[Prefill], workspace: &mut Workspace) -> Result<Vec<HeadScores>, Error> {
    let mut groups = Vec::new();
    let mut rows = Vec::new();
    for Prefill { feed, positions } in prefills {
        let first = rows.len();
        let sequence = net.caches.entry(feed.slot).sequence;
        let length = feed.tokens.len().next_multiple_of(if net.device.pads() { TILE } else { 1 });
        rows.extend((0..feed.tokens.len()).map(|index| Row::of(net, feed, index)));
        rows.resize(first + length, Row::idle(net, sequence));
        groups.push(Group { rows: Span::dense(first, 1, length), sequence, scored_positions: *positions });
    }
    let shape = net.shape(rows.len(), &prefills.iter().map(|prefill| prefill.feed).collect::<Vec<_>>());
    let layers = net.model.dims().decoder_layers + net.model.alignment_heads.len() / 8;
    let (program, (inputs, head_scores)) =
        workspace.build(groups.len() * Net::capacity(layers), |graph| {
            let decoder = decode::describe(GgmlOps { net, graph }, &groups, shape);
            (decoder.inputs, decoder.head_scores)
        })?;
    inputs.write(program, &rows);
    let results = program.run()?;

    let scale = 1.0 / (net.model.dims().head_width() as f32).sqrt();
    let read = |(prefill, heads): (&Prefill, Vec<Output>)| {
        let scores = |head| {
            let products: Vec<f32> = results.read(head, 0..prefill.feed.tokens.len() * prefill.positions);
            products.into_iter().map(|product| product * scale).collect()
        };
        heads.into_iter().map(scores).collect()
    };
    Ok(prefills.iter().zip(head_scores).map(read).collect())
}
