//! Matrix products in 8 bits, with bias, activation, the residual sum and requantising fused in.

use std::ops::Range;

use rayon::prelude::*;

use super::arch::{prefetch, prefetch_far};
use super::buffer::Buffer;
use super::rowwise::{BLOCK, Block};
use super::simd::{ROUNDER, Simd};
use super::{Cells, MAX_VECTORS, with_rows};
use crate::ops::Activation;

/// Groups of four inputs in a block.
const STEPS: usize = BLOCK / 4;
/// 32-bit words for one output and one block: its weights, their scale and their sum.
const WORDS: usize = STEPS + 2;
/// A task's results stay in the first-level cache until they are finished.
const TASK_ROWS: usize = 48;
/// Outputs are padded to a multiple of this, which every `Simd::PANEL` divides.
const NARROWEST_TASK: usize = 64;
/// A decoder step reads its weights from main memory, once.
const PREFETCH_WORDS: usize = 1024;

/// Weights are taken 17 KB at a time, which is about half of the first-level cache.
const SLAB_WORDS: usize = 2 * NARROWEST_TASK * WORDS;
/// With fewer tiles than this in a task, memory is slower than the arithmetic.
const MANY_TILES: usize = 4;

/// Weights in the order in which the kernel reads them: by panel of outputs, block of inputs,
/// step and output.
pub struct Packed<S> {
    simd: S,
    words: Buffer<u32>,
    bias: Vec<f32>,
    blocks: usize,
}

/// The approximate size of this many weights once they are packed.
pub fn packed_bytes(weights: usize) -> usize {
    weights.div_ceil(BLOCK) * WORDS * size_of::<u32>()
}

/// Where a product goes. Each has a row for each input row.
pub enum Output<'a> {
    Store(&'a mut [f32]),
    Add(&'a mut [f32]),
    AddGelu(&'a mut [f32]),
    Quantise(&'a mut [Block], Activation),
}

#[repr(align(64))]
struct Sums([[f32; BLOCK]; TASK_ROWS]);

impl<S: Simd> Packed<S> {
    pub fn new(
        simd: S,
        outputs: usize,
        inputs: usize,
        read_row: impl Fn(usize, &mut [f32]) + Sync,
        bias: Option<&[f32]>,
    ) -> Self {
        let blocks = inputs.div_ceil(BLOCK);
        let mut bias = bias.unwrap_or_default().to_vec();
        bias.resize(outputs.next_multiple_of(NARROWEST_TASK), 0.0);
        let mut words = Buffer::zeroed(bias.len() * blocks * WORDS);
        words.par_chunks_mut(S::PANEL * blocks * WORDS).enumerate().for_each(|(panel, words)| {
            let mut row = vec![0.0; blocks * BLOCK];
            for (column, output) in (panel * S::PANEL..outputs).take(S::PANEL).enumerate() {
                read_row(output, &mut row[..inputs]);
                for (weights, words) in row.as_chunks().0.iter().zip(words.chunks_mut(S::PANEL * WORDS)) {
                    let quantised = simd.run(
                        #[inline(always)]
                        || quantise_weights::<S>(weights),
                    );
                    words[column..]
                        .iter_mut()
                        .step_by(S::PANEL)
                        .zip(quantised)
                        .for_each(|(word, value)| *word = value);
                }
            }
        });
        Self { simd, words, bias, blocks }
    }

    /// The number of outputs, with padding.
    pub fn outputs(&self) -> usize {
        self.bias.len()
    }

    pub fn multiply(&self, input: &[Block], output: Output) {
        let simd = self.simd;
        let (values, add, gelu) = match output {
            Output::Store(values) => (values, false, false),
            Output::Add(values) => (values, true, false),
            Output::AddGelu(values) => (values, true, true),
            Output::Quantise(blocks, activation) => {
                let cells = Cells::new(blocks, self.outputs() / BLOCK);
                return self.for_each_row(
                    input,
                    BLOCK,
                    #[inline(always)]
                    |row, columns, sums| {
                        activate(simd, activation, sums);
                        // SAFETY: each row's columns come here once.
                        let cell = unsafe { cells.get(row, columns.start / BLOCK..columns.end / BLOCK) };
                        cell[0] = Block::new(simd, sums);
                    },
                );
            }
        };
        let cells = Cells::new(values, self.outputs());
        // With few rows, narrower tasks keep more threads busy.
        let task_width = if input.len() <= TASK_ROWS * self.blocks { NARROWEST_TASK } else { BLOCK };
        self.for_each_row(
            input,
            task_width,
            #[inline(always)]
            |row, columns, sums| {
                // SAFETY: each row's columns come here once.
                let out = unsafe { cells.get(row, columns) };
                if gelu {
                    activate(simd, Activation::Gelu, sums);
                }
                for (out, sums) in out.chunks_exact_mut(S::LANES).zip(sums.chunks_exact(S::LANES)) {
                    let value = if add { simd.add(simd.load(out), simd.load(sums)) } else { simd.load(sums) };
                    simd.store(out, value);
                }
            },
        );
    }

    /// Computes the product in parallel, and hands `finish` each task's part of each row.
    fn for_each_row(
        &self,
        input: &[Block],
        task_width: usize,
        finish: impl Fn(usize, Range<usize>, &mut [f32; BLOCK]) + Sync,
    ) {
        let rows = input.len() / self.blocks;
        let across = self.outputs().div_ceil(task_width);
        let down = rows.div_ceil(TASK_ROWS);
        let task_rows = rows.div_ceil(down.max(1)).next_multiple_of(S::ROWS);
        // Cores seldom run equally fast, and one that is done can take over only what is still divisible.
        let tasks = (0..down * across).into_par_iter().with_max_len(2);
        let scratch = || Sums([[0.0; BLOCK]; TASK_ROWS]);
        tasks.for_each_init(scratch, |Sums(sums), task| {
            let first_row = task / across * task_rows;
            let first_column = task % across * task_width;
            let columns = first_column..self.outputs().min(first_column + task_width);
            let sums = &mut sums[..task_rows.min(rows - first_row)];
            self.accumulate(&input[first_row * self.blocks..], columns.clone(), sums);
            self.simd.run(
                #[inline(always)]
                || {
                    for (row, sums) in (first_row..).zip(sums) {
                        finish(row, columns.clone(), sums);
                    }
                },
            );
        });
    }

    /// A slab of weights stays in the first-level cache for all of the task's rows. Meanwhile the next one is
    /// fetched a little at a time, so that waiting for memory overlaps with arithmetic.
    fn accumulate(&self, input: &[Block], columns: Range<usize>, sums: &mut [[f32; BLOCK]]) {
        let block_words = S::PANEL * WORDS;
        let depth = SLAB_WORDS / block_words;
        sums.iter_mut().for_each(|sums| sums[..columns.len()].copy_from_slice(&self.bias[columns.clone()]));
        let tiles = sums.len().div_ceil(S::ROWS);
        for column in columns.clone().step_by(S::PANEL) {
            let panel = &self.words[column * self.blocks * WORDS..][..self.blocks * block_words];
            for (slab, weights) in panel.chunks(depth * block_words).enumerate() {
                for (index, sums) in sums.chunks_mut(S::ROWS).enumerate() {
                    let input = &input[index * S::ROWS * self.blocks + slab * depth..];
                    let at = Place { stride: self.blocks, column: column - columns.start };
                    if tiles < MANY_TILES {
                        with_rows!(
                            sums.len(),
                            tile::<S, true>(self.simd, input, weights, sums, at, PREFETCH_WORDS)
                        );
                    } else {
                        let ahead = weights.len() + index * (weights.len() / tiles);
                        with_rows!(sums.len(), tile::<S, false>(self.simd, input, weights, sums, at, ahead));
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn activate<S: Simd>(simd: S, activation: Activation, values: &mut [f32; BLOCK]) {
    for vector in values.chunks_exact_mut(S::LANES) {
        let x = simd.load(vector);
        let activated = match activation {
            Activation::Gelu => simd.gelu(x),
            Activation::Silu => simd.gate(x, x),
            Activation::Relu => simd.max(x, simd.splat(0.0)),
        };
        simd.store(vector, activated);
    }
}

#[derive(Clone, Copy)]
struct Place {
    /// Blocks from one row of the input to the next.
    stride: usize,
    /// The tile's first column in the sums.
    column: usize,
}

/// Repeats `$body` for each `$row` below `$rows`. The compiler does not unroll so long a loop by itself, and
/// would then keep the sums in memory.
macro_rules! each_row {
    ($row:ident < $rows:expr, $body:expr) => {
        each_row!($row < $rows, $body, 0 1 2 3 4 5)
    };
    ($row:ident < $rows:expr, $body:expr, $($index:literal)*) => {$(
        let $row: usize = std::convert::identity($index);
        if $row < $rows {
            $body
        }
    )*};
}

/// Adds the product of `R` rows and a slab to `sums`. Prefetches weights from `ahead` words on: as many as it
/// reads if `COLD`, and otherwise its share.
fn tile<S: Simd, const COLD: bool, const R: usize>(
    simd: S,
    input: &[Block],
    weights: &[u32],
    sums: &mut [[f32; BLOCK]],
    Place { stride, column }: Place,
    ahead: usize,
) {
    simd.run(
        #[inline(always)]
        || {
            let blocks = weights.len() / (S::PANEL * WORDS);
            assert!(sums.len() == R && column <= BLOCK - S::PANEL);
            let mut inputs = [&input[..blocks]; R];
            for row in 0..R {
                inputs[row] = &input[row * stride..][..blocks];
            }
            let mut wanted = weights.as_ptr().wrapping_add(ahead);
            for (block, weights) in (0..blocks).zip(weights.chunks_exact(S::PANEL * WORDS)) {
                let mut rows = [&inputs[0][block]; R];
                for row in 0..R {
                    rows[row] = &inputs[row][block];
                    // The next tile's inputs.
                    if !COLD {
                        let next = std::ptr::from_ref(rows[row]).wrapping_add(R * stride).cast::<u8>();
                        for line in 0..size_of::<Block>().div_ceil(64) {
                            prefetch(next.wrapping_add(line * 64));
                        }
                    }
                }
                if COLD {
                    wanted = weights.as_ptr().wrapping_add(ahead);
                }
                let mut totals = [[simd.splat_int(0); MAX_VECTORS]; R];
                for run in 0..STEPS / S::RUN {
                    let weights = &weights[run * S::RUN * S::PANEL..][..S::RUN * S::PANEL];
                    let words = if COLD { weights.len() } else { weights.len() / (TASK_ROWS / S::ROWS) };
                    for line in 0..words.div_ceil(16) {
                        let line = wanted.wrapping_add(line * 16);
                        if COLD { prefetch(line) } else { prefetch_far(line) }
                    }
                    wanted = wanted.wrapping_add(words);
                    each_row!(
                        row < R,
                        simd.dot_bytes(&mut totals[row], &rows[row].bytes[run * S::RUN..], weights)
                    );
                }
                let (scales, weight_sums) =
                    bytemuck::cast_slice(&weights[STEPS * S::PANEL..]).split_at(S::PANEL);
                each_row!(row < R, {
                    let step = simd.splat(rows[row].step);
                    let base = simd.splat(rows[row].base);
                    for vector in 0..S::VECTORS {
                        let at = vector * S::LANES;
                        let out = &mut sums[row][column + at..];
                        let offset = simd.mul_add(base, simd.load(&weight_sums[at..]), simd.load(out));
                        let scale = simd.mul(step, simd.load(&scales[at..]));
                        simd.store(out, simd.mul_add(simd.to_float(totals[row][vector]), scale, offset));
                    }
                });
            }
        },
    )
}

/// Where products are summed in 16 bits, the scale is widened until no input can overflow them:
/// the weights of one sign that meet in a sum may add up to 128, since 128 × 255 < 2¹⁵.
#[inline(always)]
fn quantise_weights<S: Simd>(weights: &[f32; BLOCK]) -> [u32; WORDS] {
    let peak = weights.iter().fold(0, |peak, weight| weight.abs().to_bits().max(peak));
    let mut scale = (f32::from_bits(peak) / 127.0).max(heaviest_sum::<S>(weights) / 128.0).max(1e-30);
    let mut levels = [0.0; BLOCK];
    loop {
        let inverse = 1.0 / scale;
        for index in 0..BLOCK {
            levels[index] = (weights[index] * inverse).round_ties_even();
        }
        if heaviest_sum::<S>(&levels) <= 128.0 {
            break;
        }
        scale *= 1.01;
    }
    let mut bytes = [0i8; BLOCK];
    let mut sum = 0;
    for index in 0..BLOCK {
        bytes[index] = (levels[index] + ROUNDER).to_bits() as i8;
        sum += i32::from(bytes[index]);
    }
    let mut words = [0; WORDS];
    words[..STEPS].copy_from_slice(&bytemuck::cast::<_, [u32; STEPS]>(bytes));
    words[STEPS..].copy_from_slice(&[scale.to_bits(), (scale * sum as f32).to_bits()]);
    words
}

#[inline(always)]
fn heaviest_sum<S: Simd>(weights: &[f32; BLOCK]) -> f32 {
    if S::RUN == 1 {
        return 0.0;
    }
    let mut heaviest = 0f32;
    for weights in weights.chunks_exact(4 * S::RUN) {
        let mut size = [0.0; 4];
        let mut sum = [0.0; 4];
        for step in weights.chunks_exact(4) {
            for at in 0..4 {
                size[at] += step[at].abs();
                sum[at] += step[at];
            }
        }
        for at in [0, 2] {
            heaviest = heaviest.max((size[at] + size[at + 1] + (sum[at] + sum[at + 1]).abs()) / 2.0);
        }
    }
    heaviest
}
