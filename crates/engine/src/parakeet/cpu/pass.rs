//! The operations that know which rows belong to which window. Rows lie end to end, unpadded.

use std::ops::Range;
use std::sync::Arc;

use rayon::prelude::*;
use whisperq_model::Spectrogram;

use crate::ops::cpu::kernels::{self, BLOCK, Block, Cells, Filter, Head, Image, Positions, Simd, Wide};
use crate::ops::cpu::{Cpu, ROWS_PER_TASK, Table, spans, total};
use crate::parakeet::model::checkpoint::Encoder;
use crate::parakeet::model::frames::{halved, under};
use crate::parakeet::network::Slot;
use crate::parakeet::network::forward::Encoding;

/// Rows of a downsampled image in a task. Each task computes one row of the stem twice.
const IMAGE_ROWS_PER_TASK: usize = 16;

/// A layer's relative positions, by head.
pub type Heads<S> = Vec<Positions<S, BLOCK>>;

pub struct Pass<'a, S> {
    ops: &'a Cpu<S>,
    config: &'a Encoder,
    windows: &'a [(Slot, Arc<Spectrogram>)],
    frames: Vec<Range<usize>>,
}

impl<'a, S: Simd> Pass<'a, S> {
    pub fn new(ops: &'a Cpu<S>, config: &'a Encoder, windows: &'a [(Slot, Arc<Spectrogram>)]) -> Self {
        Self { ops, config, windows, frames: times(windows, 3) }
    }

    /// Each window's slot and rows.
    pub fn divide<'x>(&self, x: &'x Table<f32>) -> impl Iterator<Item = (Slot, &'x [f32])> {
        let rows = self.frames.iter().map(|span| &x.data[span.start * x.width..span.end * x.width]);
        self.windows.iter().map(|(slot, _)| *slot).zip(rows)
    }

    /// The image after `halvings` halvings. `fill` gets a window, some of its rows, a channel, and for each of
    /// those rows the blocks from that channel on.
    fn image(
        &self,
        halvings: u32,
        fill: impl Fn(usize, Range<usize>, usize, &mut dyn Iterator<Item = &mut [Block]>) + Sync,
    ) -> Table<Block> {
        let spans = times(self.windows, halvings);
        let columns = halved(self.config.num_mel_bins, halvings);
        let blocks = self.config.subsampling_conv_channels / BLOCK;
        let mut out = self.ops.table::<Block>(total(&spans) * columns, blocks);
        let mut tasks = Vec::new();
        let mut rest = &mut out.data[..];
        for (window, span) in spans.iter().enumerate() {
            let own;
            (own, rest) = rest.split_at_mut(span.len() * columns * blocks);
            let parts = own.chunks_mut(IMAGE_ROWS_PER_TASK * columns * blocks).enumerate();
            tasks.extend(parts.map(|(part, out)| (window, part * IMAGE_ROWS_PER_TASK, out)));
        }
        tasks.into_par_iter().with_max_len(2).for_each(|(window, first, out)| {
            let rows = first..first + out.len() / (columns * blocks);
            for block in 0..blocks {
                let mut out = out.chunks_mut(columns * blocks).map(|row| &mut row[block..]);
                fill(window, rows.clone(), block * BLOCK, &mut out);
            }
        });
        out
    }

    /// Runs `fill` for each window's frames and each block's first channel. `fill` hands back each frame's block.
    fn by_block(
        &self,
        fill: impl Fn(Range<usize>, usize, &mut dyn FnMut(usize, Block)) + Sync,
    ) -> Table<Block> {
        let blocks = self.config.hidden_size / BLOCK;
        let mut out = self.ops.table::<Block>(total(&self.frames), blocks);
        let cells = Cells::new(&mut out.data, blocks);
        (0..self.frames.len() * blocks).into_par_iter().with_max_len(1).for_each(|task| {
            let span = &self.frames[task / blocks];
            let block = task % blocks;
            fill(span.clone(), block * BLOCK, &mut |frame, values| {
                assert!(frame < span.len());
                // SAFETY: kernel output. The spans are disjoint, so each row's block is in one task.
                let cell = unsafe { cells.get(span.start + frame, block..block + 1) };
                cell[0] = values;
            });
        });
        out
    }
}

/// Each window's frames after `halvings` halvings.
fn times(windows: &[(Slot, Arc<Spectrogram>)], halvings: u32) -> Vec<Range<usize>> {
    spans(windows.iter().map(|(_, window)| halved(window.frames(), halvings)))
}

fn filter(table: &[f32], channels: usize, first: usize) -> Filter<'_> {
    Filter { rows: &table[first..], stride: channels, taps: table.len() / channels - 1 }
}

impl<S: Simd> Encoding<Cpu<S>> for Pass<'_, S> {
    type Table = Vec<f32>;
    type Positions = Heads<S>;

    fn stem(&mut self, stem: &Vec<f32>, depthwise: &Vec<f32>) -> Table<Block> {
        let simd = self.ops.simd;
        let bins = self.config.num_mel_bins;
        let channels = self.config.subsampling_conv_channels;
        let columns = halved(bins, 1);
        self.image(2, |window, rows, channel, out| {
            let (_, spectrogram) = &self.windows[window];
            // The stem's latest three rows, each at its index modulo 3.
            let mut ring = [(); 3].map(|()| vec![[0.0; BLOCK]; columns]);
            let mut computed = 0;
            for (row, out) in rows.zip(out) {
                let needed = under(row, halved(spectrogram.frames(), 1));
                for row in needed.into_iter().flatten().filter(move |row| *row >= computed) {
                    let rows =
                        under(row, spectrogram.frames()).map(|frame| frame.map(|at| spectrogram.row(at)));
                    let image = Image { rows, columns: bins, stride: 1 };
                    kernels::stem_row(simd, image, filter(stem, channels, channel), &mut ring[row % 3]);
                }
                computed = 2 * row + 2;
                let rows = needed.map(|row| row.map(|row| ring[row % 3].as_flattened()));
                let image = Image { rows, columns, stride: BLOCK };
                let out = out.iter_mut().step_by(channels / BLOCK);
                kernels::downsample(simd, image, filter(depthwise, channels, channel), out);
            }
        })
    }

    fn downsample(&mut self, depthwise: &Vec<f32>, x: Table<f32>) -> Table<Block> {
        let spans = times(self.windows, 2);
        let columns = halved(self.config.num_mel_bins, 2);
        self.image(3, |window, rows, channel, out| {
            let span = &spans[window];
            for (row, out) in rows.zip(out) {
                let pixels = |row: usize| &x.data[(span.start + row) * columns * x.width + channel..];
                let rows = under(row, span.len()).map(|row| row.map(pixels));
                let image = Image { rows, columns, stride: x.width };
                let out = out.iter_mut().step_by(x.width / BLOCK);
                kernels::downsample(self.ops.simd, image, filter(depthwise, x.width, channel), out);
            }
        })
    }

    fn flatten(&mut self, x: Table<Block>) -> Table<Block> {
        Table { width: x.width * halved(self.config.num_mel_bins, 3), data: x.data }
    }

    fn attend(&mut self, positions: &Heads<S>, projected: Table<f32>) -> Table<Block> {
        let simd = self.ops.simd;
        let width = self.config.hidden_size;
        let stride = projected.width;
        self.by_block(|frames, channel, out| {
            let queries = &projected.data[frames.start * stride + channel..];
            let count = frames.len();
            let memory = self.ops.recycler.take(Head::<S, Wide, BLOCK>::size(count));
            let keys = &queries[width..];
            let head = Head::<S, Wide, BLOCK>::pack(simd, keys, &keys[width..], stride, count, memory);
            let bias = kernels::padded_bias::<S>(&vec![0.0; count]);
            let mut mixed = self.ops.recycler.take(count * BLOCK);
            head.attend_from(Some(&positions[channel / BLOCK]), queries, stride, count, &bias, &mut mixed);
            for (frame, values) in mixed.as_chunks().0.iter().enumerate() {
                out(frame, Block::quantise(simd, values));
            }
        })
    }

    fn convolve(&mut self, taps: &Vec<f32>, x: Table<f32>) -> Table<Block> {
        self.by_block(|frames, channel, out| {
            let values = &x.data[frames.start * x.width + channel..];
            let filter = filter(taps, x.width / 2, channel);
            kernels::gated_convolution(self.ops.simd, values, x.width, frames.len(), filter, out);
        })
    }

    fn normalise(&mut self, norm: &Vec<f32>, mut x: Table<f32>) -> Table<f32> {
        let (gain, bias) = norm.split_at(x.width);
        let rows = x.data.par_chunks_mut(x.width).with_min_len(ROWS_PER_TASK);
        rows.for_each(|row| kernels::normalise(self.ops.simd, row, gain, bias));
        x
    }
}
