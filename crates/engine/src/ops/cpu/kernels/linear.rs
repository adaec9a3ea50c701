//! Matrix products in 8 bits, with bias, activation, the residual sum and requantising fused in.

use std::ops::Range;

use rayon::prelude::*;

use super::rowwise::{BLOCK, Block};
use super::simd::{ROUNDER, Simd};
use super::x86::prefetch;
use super::{Cells, MAX_VECTORS, with_rows};
use crate::ops::Activation;
use crate::ops::cpu::buffer::Buffer;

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

/// Weights in the order in which the kernel reads them: by panel of outputs, block of inputs,
/// step and output.
pub struct Packed<S> {
    simd: S,
    words: Buffer<u32>,
    bias: Vec<f32>,
    blocks: usize,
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

    /// Including padding.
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
        let tasks = (0..rows.div_ceil(TASK_ROWS) * across).into_par_iter().with_max_len(16);
        let scratch = || Sums([[0.0; BLOCK]; TASK_ROWS]);
        tasks.for_each_init(scratch, |Sums(sums), task| {
            let (first_row, first_column) = (task / across * TASK_ROWS, task % across * task_width);
            let columns = first_column..self.outputs().min(first_column + task_width);
            let sums = &mut sums[..TASK_ROWS.min(rows - first_row)];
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

    fn accumulate(&self, input: &[Block], columns: Range<usize>, sums: &mut [[f32; BLOCK]]) {
        let panel_words = S::PANEL * self.blocks * WORDS;
        for column in columns.clone().step_by(S::PANEL) {
            let weights = &self.words[column / S::PANEL * panel_words..][..panel_words];
            for (index, sums) in sums.chunks_mut(S::ROWS).enumerate() {
                let input = &input[index * S::ROWS * self.blocks..];
                let bias = &self.bias[column..];
                with_rows!(
                    sums.len(),
                    tile::<S>(self.simd, input, weights, bias, sums, column - columns.start)
                );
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

/// Writes the product of `R` rows and one panel to `sums`, from `column` on.
fn tile<S: Simd, const R: usize>(
    simd: S,
    input: &[Block],
    weights: &[u32],
    bias: &[f32],
    sums: &mut [[f32; BLOCK]],
    column: usize,
) {
    simd.run(
        #[inline(always)]
        || {
            let blocks = weights.len() / (S::PANEL * WORDS);
            assert!(sums.len() == R && column <= BLOCK - S::PANEL);
            let mut inputs = [&input[..blocks]; R];
            for row in 0..R {
                inputs[row] = &input[row * blocks..][..blocks];
                sums[row][column..][..S::PANEL].copy_from_slice(&bias[..S::PANEL]);
            }
            for (block, weights) in (0..blocks).zip(weights.chunks_exact(S::PANEL * WORDS)) {
                let mut rows = [&inputs[0][block]; R];
                for row in 0..R {
                    rows[row] = &inputs[row][block];
                }
                let mut totals = [[simd.splat_int(0); MAX_VECTORS]; R];
                for run in 0..STEPS / S::RUN {
                    let weights = &weights[run * S::RUN * S::PANEL..][..S::RUN * S::PANEL];
                    for line in 0..weights.len() / 16 {
                        prefetch(weights.as_ptr().wrapping_add(PREFETCH_WORDS + line * 16));
                    }
                    for row in 0..R {
                        simd.dot_bytes(&mut totals[row], &rows[row].bytes[run * S::RUN..], weights);
                    }
                }
                let (scales, weight_sums) =
                    bytemuck::cast_slice(&weights[STEPS * S::PANEL..]).split_at(S::PANEL);
                for row in 0..R {
                    let (step, base) = (simd.splat(rows[row].step), simd.splat(rows[row].base));
                    for vector in 0..S::VECTORS {
                        let at = vector * S::LANES;
                        let out = &mut sums[row][column + at..];
                        let offset = simd.mul_add(base, simd.load(&weight_sums[at..]), simd.load(out));
                        let scale = simd.mul(step, simd.load(&scales[at..]));
                        simd.store(out, simd.mul_add(simd.to_float(totals[row][vector]), scale, offset));
                    }
                }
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
        let (mut size, mut sum) = ([0.0; 4], [0.0; 4]);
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
