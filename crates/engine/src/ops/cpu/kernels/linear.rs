//! Matrix products in 8 bits, with bias, activation, the residual sum and requantising fused in.

use std::cell::RefCell;
use std::ops::Range;

use rayon::prelude::*;

use super::Cells;
use super::buffer::Buffer;
use super::quantise::{BLOCK, Block, STEPS, WORDS, quantise_weights};
use super::simd::Simd;
use super::tile::{self, Slab, Target};
use crate::ops::Activation;

/// The inputs of this many rows stay in the second-level cache.
const TASK_ROWS: usize = 96;
/// The width of a task that needs no whole blocks. Outputs are padded to a multiple of it, and every `Simd::PANEL` divides it.
const NARROWEST_TASK: usize = 64;
/// Cores seldom run equally fast, and one that is done can take over only what is still divisible.
const TASKS_PER_THREAD: usize = 8;
/// The blocks of inputs that are summed before results are stored. A narrow panel's weights for them fill half of the
/// first-level cache. AVX-512's do not fit it, but storing sums more often than this takes an eighth of its speed.
const SLAB_BLOCKS: usize = 8;

thread_local! {
    /// A task's results, until they are activated.
    static SUMS: RefCell<Buffer<f32>> = RefCell::new(Buffer::zeroed(TASK_ROWS * BLOCK));
}

/// Weights in the order in which the kernel reads them: by panel of outputs, block of inputs,
/// `Simd::GROUP` steps, output and step.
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

/// A rectangle of the product.
struct Task {
    rows: Range<usize>,
    columns: Range<usize>,
}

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
                    for (index, word) in quantised.into_iter().enumerate() {
                        let group = if index < STEPS { S::GROUP } else { 1 };
                        words[(index / group * S::PANEL + column) * group + index % group] = word;
                    }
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
        let adds = matches!(output, Output::Add(_));
        match output {
            Output::Store(values) | Output::Add(values) => {
                let cells = Cells::new(values, self.outputs());
                self.for_each_task(input, NARROWEST_TASK, |task| {
                    let target =
                        Target { cells: &cells, rows: task.rows.clone(), column: task.columns.start, adds };
                    // SAFETY: tasks do not overlap.
                    unsafe { self.accumulate(input, &task, target) }
                });
            }
            Output::AddGelu(values) => {
                let cells = Cells::new(values, self.outputs());
                self.for_each_activated(
                    input,
                    Activation::Gelu,
                    #[inline(always)]
                    |row, columns, values| {
                        // SAFETY: each row's columns come here once.
                        let out = unsafe { cells.get(row, columns) };
                        out.iter_mut().zip(values).for_each(|(out, value)| *out += value);
                    },
                );
            }
            Output::Quantise(blocks, activation) => {
                let cells = Cells::new(blocks, self.outputs() / BLOCK);
                self.for_each_activated(
                    input,
                    activation,
                    #[inline(always)]
                    |row, columns, values| {
                        // SAFETY: each row's columns come here once.
                        let cell = unsafe { cells.get(row, columns.start / BLOCK..columns.end / BLOCK) };
                        cell[0] = Block::new(simd, values);
                    },
                );
            }
        }
    }

    /// Hands `finish` each block of each row of the activated product.
    fn for_each_activated(
        &self,
        input: &[Block],
        activation: Activation,
        finish: impl Fn(usize, Range<usize>, &[f32; BLOCK]) + Sync,
    ) {
        let simd = self.simd;
        self.for_each_task(input, BLOCK, |task| {
            SUMS.with_borrow_mut(|sums| {
                let target = Target {
                    cells: &Cells::new(sums, BLOCK),
                    rows: 0..task.rows.len(),
                    column: 0,
                    adds: false,
                };
                // SAFETY: the cells are this thread's own.
                unsafe { self.accumulate(input, &task, target) };
                simd.run(
                    #[inline(always)]
                    || {
                        for (row, values) in task.rows.zip(sums.as_chunks_mut().0) {
                            activate(simd, activation, values);
                            finish(row, task.columns.clone(), values);
                        }
                    },
                );
            })
        });
    }

    /// Tasks have as many rows as leaves enough of them for the threads. Those with the same weights follow one another.
    fn for_each_task(&self, input: &[Block], width: usize, run: impl Fn(Task) + Sync) {
        let rows = input.len() / self.blocks;
        let across = self.outputs().div_ceil(width);
        let wanted = (TASKS_PER_THREAD * rayon::current_num_threads()).div_ceil(across);
        let down = rows.div_ceil(TASK_ROWS).max(wanted.min(rows / (TASK_ROWS / 2)));
        let first_row = |part: usize| rows.min(part * rows.div_ceil(S::ROWS) / down * S::ROWS);
        (0..down * across).into_par_iter().with_max_len(2).for_each(|task| {
            let rows = first_row(task % down)..first_row(task % down + 1);
            let column = task / down * width;
            run(Task { rows, columns: column..self.outputs().min(column + width) });
        });
    }

    /// # Safety
    /// Nothing else may use the task's width of `target` meanwhile.
    unsafe fn accumulate(&self, input: &[Block], Task { rows, columns }: &Task, target: Target) {
        let block_words = S::PANEL * WORDS;
        for column in columns.clone().step_by(S::PANEL) {
            let panel = &self.words[column * self.blocks * WORDS..][..self.blocks * block_words];
            for (index, weights) in panel.chunks(SLAB_BLOCKS * block_words).enumerate() {
                let input = &input[rows.start * self.blocks + index * SLAB_BLOCKS..];
                let bias = if index == 0 { &self.bias[column..] } else { &[0.0; NARROWEST_TASK] };
                let column = target.column + column - columns.start;
                let target = Target { column, adds: target.adds || index > 0, ..target.clone() };
                // SAFETY: the panel is within the task.
                unsafe {
                    tile::multiply(self.simd, Slab { input, stride: self.blocks, weights, bias }, target)
                };
            }
        }
    }
}

#[inline(always)]
fn activate<S: Simd>(simd: S, activation: Activation, values: &mut [f32; BLOCK]) {
    let vectors = values.chunks_exact_mut(S::LANES);
    match activation {
        Activation::Gelu => {
            for vector in vectors {
                simd.store(vector, simd.gelu(simd.load(vector)))
            }
        }
        Activation::Silu => {
            for vector in vectors {
                simd.store(vector, simd.gate(simd.load(vector), simd.load(vector)))
            }
        }
        Activation::Relu => {
            for vector in vectors {
                simd.store(vector, simd.max(simd.splat(0.0), simd.load(vector)))
            }
        }
    }
}
