//! The innermost loops of a matrix product: rows of inputs times a slab of one panel's weights, a register tile at a time.
//!
//! Bounds are checked once for a slab. Checking them for each tile took a tenth of the product's time.

use std::ops::Range;

use super::arch::{prefetch, prefetch_far};
use super::quantise::{Block, STEPS, WORDS};
use super::simd::{Bytes, Simd};
use super::{Cells, MAX_VECTORS, TILE_ROWS};

/// With fewer tiles than this for a slab, memory is slower than the arithmetic.
const MANY_TILES: usize = 4;
/// A decoder step reads its weights from main memory, once, and prefetches this many words ahead.
const COLD_WORDS: usize = 1024;
const LINE_WORDS: usize = 16;

pub struct Slab<'a> {
    /// From the first row's first block in the slab.
    pub input: &'a [Block],
    /// Blocks from one row of the input to the next.
    pub stride: usize,
    /// The next slab's weights come right after these in memory, and are prefetched.
    pub weights: &'a [u32],
    /// The value that each of the panel's columns starts from.
    pub bias: &'a [f32],
}

/// A rectangle of results.
#[derive(Clone)]
pub struct Target<'a> {
    pub cells: &'a Cells<'a, f32>,
    pub rows: Range<usize>,
    pub column: usize,
    /// Whether results are added to what is there.
    pub adds: bool,
}

/// A slab and its target, from the next tile on.
struct Cursor<'a> {
    input: *const Block,
    input_stride: usize,
    output: *mut f32,
    output_stride: usize,
    weights: &'a [u32],
    bias: &'a [f32],
    adds: bool,
    /// The next of the following slab's weights to prefetch, and the words that it advances by in each run.
    wanted: *const u32,
    pace: usize,
}

/// The slab stays in the cache for all the rows. Meanwhile the next one is fetched a little at a time, so
/// that waiting for memory overlaps with arithmetic.
///
/// # Safety
/// Nothing else may use a panel's width of the target meanwhile.
pub unsafe fn multiply<S: Simd>(simd: S, Slab { input, stride, weights, bias }: Slab, target: Target) {
    let rows = target.rows.len();
    let tiles = rows.div_ceil(S::ROWS);
    let blocks = weights.len() / (S::PANEL * WORDS);
    assert!(rows > 0 && (rows - 1) * stride + blocks <= input.len());
    let cursor = &mut Cursor {
        input: input.as_ptr(),
        input_stride: stride,
        output: target.cells.corner(target.rows, target.column..target.column + S::PANEL),
        output_stride: target.cells.width,
        weights,
        bias: &bias[..S::PANEL],
        adds: target.adds,
        wanted: weights.as_ptr_range().end,
        pace: (S::PANEL * WORDS).div_ceil(tiles * STEPS / S::RUN),
    };
    for (rows, count) in [(S::ROWS, rows / S::ROWS), (rows % S::ROWS, 1)] {
        // SAFETY: the cursor has these rows left, by the assertions here and in `corner`, and the caller vouches for the rest.
        unsafe {
            match (rows * count, tiles < MANY_TILES) {
                (0, _) => {}
                (_, true) => with_rows!(rows, run_tiles::<S, true>(simd, cursor, count)),
                (_, false) => with_rows!(rows, run_tiles::<S, false>(simd, cursor, count)),
            }
        }
    }
}

/// # Safety
/// The cursor must have `count` tiles of `R` rows left, of which nothing else uses the outputs.
unsafe fn run_tiles<S: Simd, const COLD: bool, const R: usize>(simd: S, cursor: &mut Cursor, count: usize) {
    assert!(R <= S::ROWS);
    simd.run(
        #[inline(always)]
        || {
            let Cursor {
                mut input,
                input_stride,
                mut output,
                output_stride,
                weights,
                bias,
                adds,
                mut wanted,
                pace,
            } = *cursor;
            let mut sums = [[simd.splat(0.0); MAX_VECTORS]; R];
            // The registers are needed for a block's products, so these sums must stay in memory.
            let sums = std::hint::black_box(&mut sums);
            for _ in 0..count {
                each_row!(
                    row < R,
                    for vector in 0..S::VECTORS {
                        sums[row][vector] = simd.load(&bias[..S::PANEL][vector * S::LANES..]);
                        if (vector * S::LANES).is_multiple_of(LINE_WORDS) {
                            prefetch(output.wrapping_add(row * output_stride + vector * S::LANES));
                        }
                    }
                );
                for (block, weights) in weights.chunks_exact(S::PANEL * WORDS).enumerate() {
                    // SAFETY: the caller's promise, here and below.
                    let mut inputs = [unsafe { &*input }; R];
                    each_row!(row < R, inputs[row] = unsafe { &*input.add(row * input_stride + block) });
                    add_block::<S, COLD, R>(simd, inputs, weights, sums, &mut wanted, pace);
                }
                each_row!(
                    row < R,
                    for vector in 0..S::VECTORS {
                        let at = row * output_stride + vector * S::LANES;
                        let out = unsafe { std::slice::from_raw_parts_mut(output.add(at), S::LANES) };
                        let sum = sums[row][vector];
                        simd.store(out, if adds { simd.add(simd.load(out), sum) } else { sum });
                    }
                );
                input = input.wrapping_add(R * input_stride);
                output = output.wrapping_add(R * output_stride);
            }
            *cursor = Cursor { input, output, wanted, ..*cursor };
        },
    )
}

#[inline(always)]
fn add_block<S: Simd, const COLD: bool, const R: usize>(
    simd: S,
    inputs: [&Block; R],
    weights: &[u32],
    sums: &mut [[S::F; MAX_VECTORS]; R],
    wanted: &mut *const u32,
    pace: usize,
) {
    let (scales, offsets) = weights[STEPS * S::PANEL..].split_at(S::PANEL);
    let mut totals = [[simd.splat_int(0); MAX_VECTORS]; TILE_ROWS];
    if S::BYTES == Bytes::Bounded {
        each_row!(
            row < R,
            for vector in 0..S::VECTORS {
                totals[row][vector] = simd.load_int(&offsets[vector * S::LANES..]);
            }
        );
    }
    for run in 0..STEPS / S::RUN {
        let weights = &weights[run * S::RUN * S::PANEL..][..S::RUN * S::PANEL];
        if COLD {
            for line in 0..weights.len() / LINE_WORDS {
                prefetch(weights.as_ptr().wrapping_add(COLD_WORDS + line * LINE_WORDS));
            }
        } else {
            for line in 0..weights.len().div_ceil(MANY_TILES * LINE_WORDS) {
                prefetch_far(wanted.wrapping_add(line * LINE_WORDS));
            }
            *wanted = wanted.wrapping_add(pace);
        }
        let mut steps: [&[u32]; R] = [&[]; R];
        each_row!(row < R, steps[row] = &inputs[row].bytes[run * S::RUN..][..S::RUN]);
        simd.dot_bytes(&mut totals, steps, weights);
    }
    let scales: &[f32] = bytemuck::cast_slice(scales);
    let weight_sums: &[f32] = bytemuck::cast_slice(offsets);
    each_row!(row < R, {
        let step = simd.splat(inputs[row].step);
        let base = simd.splat(inputs[row].base);
        for vector in 0..S::VECTORS {
            let at = vector * S::LANES;
            let sum = &mut sums[row][vector];
            if S::BYTES != Bytes::Bounded {
                *sum = simd.mul_add(base, simd.load(&weight_sums[at..]), *sum);
            }
            let scale = simd.mul(step, simd.load(&scales[at..]));
            *sum = simd.mul_add(simd.to_float(simd.total(&totals, row, vector)), scale, *sum);
        }
    });
}
