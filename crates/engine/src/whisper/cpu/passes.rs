//! The operations that know which rows belong to which window. Rows lie end to end, unpadded.

use std::ops::Range;

use bytemuck::Zeroable;
use half::f16;
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;
use whisperq_model::Fault;

use crate::ops::cpu::kernels::{self, BLOCK, Block, Buffer, HEAD, Head, Narrow, Pair, Simd, Wide};
use crate::ops::cpu::{Cpu, ROWS_PER_TASK, Table, spans, total};
use crate::whisper::model::Model;
use crate::whisper::network::features::Features;
use crate::whisper::network::forward::{Decoding, Encoding};
use crate::whisper::network::{Feed, HeadScores, Slot};

/// Queries that are run while a head's keys and values stay in the cache.
const QUERIES_PER_TASK: usize = 96;

/// What the decoder keeps of one window, sized by its real length.
pub struct Cache<S: Simd> {
    /// By layer and head.
    audio: Vec<Vec<Head<S, Narrow>>>,
    audio_bias: Vec<f32>,
    /// By layer: each token's keys and values.
    text: Vec<Vec<f16>>,
    /// While the window is encoded in parts: the next layer and its input.
    pub unfinished: Option<(usize, Table<f32>)>,
}

impl<S: Simd> Cache<S> {
    pub const EMPTY: Self =
        Self { audio: Vec::new(), audio_bias: Vec::new(), text: Vec::new(), unfinished: None };
}

/// Runs `head(window, rows, head, out)` for all rows and heads, and quantises the results.
/// `out` has `BLOCK` values to a row, of which a head fills the first `HEAD`.
fn by_head<S: Simd>(
    ops: &Cpu<S>,
    spans: &[Range<usize>],
    width: usize,
    head: impl Fn(usize, Range<usize>, usize, &mut [f32]) + Sync,
) -> Table<Block> {
    let blocks = width / BLOCK;
    let mut tasks = Vec::new();
    for (window, span) in spans.iter().enumerate() {
        for block in 0..blocks {
            let starts = span.clone().step_by(QUERIES_PER_TASK);
            tasks.extend(starts.map(|start| (window, block, start..span.end.min(start + QUERIES_PER_TASK))));
        }
    }
    let mut out = ops.table::<Block>(total(spans), blocks);
    let cells = kernels::Cells::new(&mut out.data, blocks);
    tasks.into_par_iter().with_max_len(4).for_each(|(window, block, rows)| {
        let mut values = vec![0.0; rows.len() * BLOCK];
        for part in 0..BLOCK / HEAD {
            head(window, rows.clone(), block * (BLOCK / HEAD) + part, &mut values[part * HEAD..]);
        }
        for (row, values) in rows.zip(values.as_chunks().0) {
            // SAFETY: kernel output. The spans are disjoint, so each row's block is in one task.
            let cell = unsafe { cells.get(row, block..block + 1) };
            cell[0] = Block::quantise(ops.simd, values);
        }
    });
    out
}

pub struct Encode<'a, S: Simd> {
    ops: &'a Cpu<S>,
    model: &'a Model,
    windows: &'a [(Slot, Features)],
    slots: &'a mut [Cache<S>],
    frames: Vec<Range<usize>>,
    positions: Vec<Range<usize>>,
    fault: Option<Fault>,
}

impl<'a, S: Simd> Encode<'a, S> {
    pub fn new(
        ops: &'a Cpu<S>,
        model: &'a Model,
        windows: &'a [(Slot, Features)],
        slots: &'a mut [Cache<S>],
    ) -> Self {
        for (slot, features) in windows {
            let text = vec![Vec::new(); model.dims().decoder_layers];
            let audio_bias = kernels::padded_bias::<S>(&features.bias);
            slots[*slot] = Cache { audio_bias, text, ..Cache::EMPTY };
        }
        let frames = spans(windows.iter().map(|(_, features)| features.frames.len()));
        let positions = spans(windows.iter().map(|(_, features)| features.len()));
        Self { ops, model, windows, slots, frames, positions, fault: None }
    }

    pub fn finish(self) -> Result<(), Fault> {
        self.fault.map_or(Ok(()), Err)
    }

    /// Packs each window's heads from the last two column groups of `projected`.
    fn pack<P: Pair>(
        &self,
        projected: &Table<f32>,
        allocate: impl Fn(usize) -> Result<Buffer<P>, Fault> + Sync,
    ) -> Result<Vec<Vec<Head<S, P>>>, Fault> {
        let width = self.model.dims().width;
        let heads = self.model.dims().heads;
        let simd = self.ops.simd;
        let head = |span: &Range<usize>, head: usize| {
            let keys = &projected.data[(span.start + 1) * projected.width - 2 * width + head * HEAD..];
            let memory = allocate(Head::<S, P>::size(span.len()))?;
            Ok(Head::pack(simd, keys, &keys[width..], projected.width, span.len(), memory))
        };
        let window = |span| (0..heads).into_par_iter().map(|index| head(span, index)).collect();
        self.positions.par_iter().map(window).collect()
    }
}

impl<S: Simd> Encoding<Cpu<S>> for Encode<'_, S> {
    fn frames(&mut self) -> Table<Block> {
        let inputs = 3 * self.model.dims().mels;
        let windows = self.windows.iter().map(|(_, features)| features);
        let frames: Vec<[&[f32]; 3]> = windows
            .flat_map(|features| {
                features.frames.iter().map(|taps| taps.map(|row| features.spectrogram.row(row)))
            })
            .collect();
        let mut out = self.ops.table::<Block>(frames.len(), inputs.div_ceil(BLOCK));
        out.data.par_chunks_mut(out.width).zip(frames).with_min_len(ROWS_PER_TASK).for_each_init(
            Vec::new,
            |frame, (blocks, taps)| {
                frame.clear();
                taps.iter().for_each(|tap| frame.extend_from_slice(tap));
                for (block, values) in blocks.iter_mut().zip(frame.chunks(BLOCK)) {
                    // The filler meets weights of zero, and must only not widen the block's range.
                    let mut filled = [values[0]; BLOCK];
                    filled[..values.len()].copy_from_slice(values);
                    *block = Block::quantise(self.ops.simd, &filled);
                }
            },
        );
        out
    }

    fn taps(&mut self, frames: Table<Block>) -> Table<Block> {
        let mut out = self.ops.table::<Block>(total(&self.positions), 3 * frames.width);
        let windows = self.windows.iter().zip(&self.frames);
        let rows = windows.flat_map(|((_, features), span)| {
            features.taps.iter().flatten().map(|tap| tap.map(|row| span.start + row))
        });
        for (out, row) in out.data.chunks_mut(frames.width).zip(rows) {
            match row {
                Some(row) => out.copy_from_slice(frames.row(row)),
                None => out.fill(Block::zeroed()),
            }
        }
        out
    }

    fn position_embeddings(&mut self) -> Table<f32> {
        let mut out = self.ops.table(total(&self.positions), self.model.dims().width);
        let table = self.model.file.tensor("encoder.positional_embedding");
        let ids = self.windows.iter().flat_map(|(_, features)| &features.position_ids);
        ids.zip(out.data.chunks_mut(out.width)).for_each(|(id, row)| table.read_row(*id, row));
        out
    }

    fn attend(&mut self, projected: Table<f32>) -> Table<Block> {
        let heads = self
            .pack::<Wide>(&projected, |size| Ok(self.ops.recycler.take(size)))
            .expect("scratch memory does not fail");
        by_head(self.ops, &self.positions, self.model.dims().width, |window, rows, head, out| {
            let queries = &projected.data[rows.start * projected.width + head * HEAD..];
            let bias = &self.slots[self.windows[window].0].audio_bias;
            heads[window][head].attend(queries, projected.width, rows.len(), bias, out);
        })
    }

    fn store_cross_kv(&mut self, _layer: usize, keys_values: Table<f32>) {
        let allocate = |size| Buffer::try_zeroed(size).map_err(|_| Fault::OutOfMemory);
        match self.pack::<Narrow>(&keys_values, allocate) {
            Ok(packed) => {
                for ((slot, _), heads) in self.windows.iter().zip(packed) {
                    self.slots[*slot].audio.push(heads);
                }
            }
            Err(fault) => self.fault = Some(fault),
        }
    }
}

pub struct Decode<'a, S: Simd> {
    ops: &'a Cpu<S>,
    model: &'a Model,
    feeds: &'a [Feed<'a>],
    slots: &'a mut [Cache<S>],
    rows: Vec<Range<usize>>,
    /// Each feed's last row, before the final norm.
    pub last_states: Vec<f32>,
    /// Empty, or for each feed: how many positions to keep, and the alignment heads' scores for them.
    pub head_scores: Vec<(usize, HeadScores)>,
}

impl<'a, S: Simd> Decode<'a, S> {
    pub fn new(ops: &'a Cpu<S>, model: &'a Model, feeds: &'a [Feed], slots: &'a mut [Cache<S>]) -> Self {
        let rows = spans(feeds.iter().map(|feed| feed.tokens.len()));
        Self { ops, model, feeds, slots, rows, last_states: Vec::new(), head_scores: Vec::new() }
    }
}

impl<S: Simd> Decoding<Cpu<S>> for Decode<'_, S> {
    fn tokens(&mut self) -> Table<f32> {
        let mut out = self.ops.table(total(&self.rows), self.model.dims().width);
        let tokens = self.model.file.tensor("decoder.token_embedding.weight");
        let positions = self.model.file.tensor("decoder.positional_embedding");
        let mut embedding = vec![0.0; out.width];
        let fed = self.feeds.iter().flat_map(|feed| feed.tokens.iter().zip(feed.position..));
        for ((token, position), row) in fed.zip(out.data.chunks_mut(out.width)) {
            tokens.read_row(*token as usize, row);
            positions.read_row(position, &mut embedding);
            row.iter_mut().zip(&embedding).for_each(|(value, embedding)| *value += embedding);
        }
        out
    }

    fn attend(&mut self, layer: usize, projected: Table<f32>) -> Table<Block> {
        let width = self.model.dims().width;
        for (feed, rows) in self.feeds.iter().zip(&self.rows) {
            let cache = &mut self.slots[feed.slot].text[layer];
            cache.resize((feed.position + rows.len()) * 2 * width, f16::ZERO);
            for (kept, row) in cache.chunks_mut(2 * width).skip(feed.position).zip(rows.clone()) {
                kept.convert_from_f32_slice(&projected.row(row)[width..]);
            }
        }
        by_head(self.ops, &self.rows, width, |index, rows, head, out| {
            let feed = &self.feeds[index];
            let keys = &self.slots[feed.slot].text[layer][head * HEAD..];
            for (row, out) in rows.zip(out.chunks_mut(BLOCK)) {
                let seen = feed.position + row - self.rows[index].start + 1;
                let query = &projected.row(row)[head * HEAD..];
                kernels::attend_to_text(self.ops.simd, query, keys, &keys[width..], 2 * width, seen, out);
            }
        })
    }

    fn cross_attention(&mut self, layer: usize, queries: Table<f32>) -> Table<Block> {
        for (((positions, head_scores), feed), rows) in
            self.head_scores.iter_mut().zip(self.feeds).zip(&self.rows)
        {
            let cache = &self.slots[feed.slot];
            let heads = self.model.alignment_heads.par_iter().filter(|head| head.0 == layer);
            head_scores.par_extend(heads.map(|(_, head)| {
                let rows = rows.clone().map(|row| queries.row(row));
                let scores =
                    rows.map(|row| cache.audio[layer][*head].scores(&row[head * HEAD..], &cache.audio_bias));
                scores.flat_map(|scores| scores.into_iter().take(*positions)).collect()
            }));
        }
        by_head(self.ops, &self.rows, queries.width, |index, rows, head, out| {
            let cache = &self.slots[self.feeds[index].slot];
            let first = &queries.data[rows.start * queries.width + head * HEAD..];
            cache.audio[layer][head].attend(first, queries.width, rows.len(), &cache.audio_bias, out);
        })
    }

    fn last(&mut self, x: Table<f32>) -> Table<f32> {
        let mut out = self.ops.table(self.rows.len(), x.width);
        for (out, rows) in out.data.chunks_mut(x.width).zip(&self.rows) {
            out.copy_from_slice(x.row(rows.end - 1));
        }
        self.last_states = out.data.to_vec();
        out
    }
}
