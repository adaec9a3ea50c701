//! Runs of tokens for several windows in one pass: prompts, and finished text that is to be aligned.

use super::decode::{self, Group, Row};
use super::net::Net;
use super::ops::{GgmlOps, Span};
use crate::ggml::{Error, Output, Program, Scratch};
use crate::ops::graph::TILE;
use crate::whisper::network::{HeadScores, Prefill};

/// The tokens in a pass, with padding. It bounds the memory that the alignment heads' scores take.
const MOST_TOKENS: usize = 1024;

pub fn passes<'a, 'f>(mut prefills: &'a [Prefill<'f>]) -> impl Iterator<Item = &'a [Prefill<'f>]> {
    std::iter::from_fn(move || {
        let mut tokens = 0;
        let fitting = prefills.iter().take_while(|prefill| {
            tokens += prefill.feed.tokens.len().next_multiple_of(TILE);
            tokens <= MOST_TOKENS
        });
        prefills.split_off(..fitting.count().max(1))
    })
}

pub fn run(net: &Net, prefills: &[Prefill], scratch: Scratch) -> Result<(Scratch, Vec<HeadScores>), Error> {
    let (mut groups, mut rows) = (Vec::new(), Vec::new());
    for Prefill { feed, positions } in prefills {
        let (first, sequence) = (rows.len(), net.caches.entry(feed.slot).sequence);
        let length = feed.tokens.len().next_multiple_of(if net.pads { TILE } else { 1 });
        rows.extend((0..feed.tokens.len()).map(|index| Row::of(net, feed, index)));
        rows.resize(first + length, Row::idle(net, sequence));
        groups.push(Group { rows: Span::dense(first, 1, length), sequence, scored_positions: *positions });
    }
    let keys = net.keys(&prefills.iter().map(|prefill| prefill.feed).collect::<Vec<_>>());
    let layers = net.model.dims().decoder_layers + net.model.alignment_heads.len() / 8;
    let (mut program, (inputs, head_scores)) =
        Program::build(scratch, groups.len() * Net::capacity(layers), |graph| {
            let decoder = decode::describe(GgmlOps { net, graph }, &groups, keys);
            (decoder.inputs, decoder.head_scores)
        })?;
    inputs.write(&mut program, &rows);
    let results = program.run()?;

    let scale = 1.0 / (net.model.dims().head_width() as f32).sqrt();
    let read = |(prefill, heads): (&Prefill, Vec<Output>)| {
        let scores = |head| {
            let products: Vec<f32> = results.read(head, 0..prefill.feed.tokens.len() * prefill.positions);
            products.into_iter().map(|product| product * scale).collect()
        };
        heads.into_iter().map(scores).collect()
    };
    let head_scores = prefills.iter().zip(head_scores).map(read).collect();
    Ok((program.into_scratch(), head_scores))
}
