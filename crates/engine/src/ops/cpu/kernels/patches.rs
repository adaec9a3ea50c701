//! Convolutions in 16-bit integers, for networks whose layers are too narrow for blocks of 8 bits.
//!
//! A patch of inputs and an output's weights are scaled to norms whose product fits 31 bits, so no sum can overflow. An
//! image has one scale, and runs on one thread.

use super::buffer::{Buffer, Recycler};
use super::simd::{ROUNDER, Simd};
use crate::ops::{Convolution, Taps};

const INPUT_NORM: f32 = 32_000.0;
const WEIGHT_NORM: f32 = 65_000.0;
/// Vectors across a panel of outputs. Many layers have only 32 outputs.
const VECTORS: usize = 2;
/// A lone patch takes this many panels at once, so that its sums do not wait for one another.
const LONE_PANELS: usize = 4;

/// Values by time, bin and channel.
pub struct Frames {
    pub values: Buffer<f32>,
    pub bins: usize,
    pub channels: usize,
}

impl Frames {
    pub fn new(recycler: &Recycler, times: usize, bins: usize, channels: usize) -> Self {
        Self { values: recycler.take(times * bins * channels), bins, channels }
    }

    /// The values at one time.
    pub fn width(&self) -> usize {
        self.bins * self.channels
    }

    pub fn times(&self) -> usize {
        self.values.len() / self.width()
    }
}

pub struct PatchFilter<S> {
    simd: S,
    taps: Taps,
    outputs: usize,
    /// By panel, pair of inputs and output.
    pairs: Buffer<u32>,
    /// What one level of each output's weights stands for. Like `bias`, it fills whole panels.
    steps: Vec<f32>,
    bias: Vec<f32>,
}

/// A padded image in 16 bits. Distances count pairs.
struct Rounded<'a> {
    pairs: &'a [u32],
    step: f32,
    /// From one tap in time to the next.
    tap_distance: usize,
}

impl<S: Simd> PatchFilter<S> {
    const PANEL: usize = VECTORS * S::LANES;

    /// The layer's input channels are even in number.
    pub fn new(simd: S, layer: &Convolution) -> Self {
        let outputs = layer.bias.len();
        let inputs = layer.weights.len() / outputs;
        let padded = outputs.next_multiple_of(Self::PANEL);
        let mut pairs = Buffer::zeroed(padded * inputs / 2);
        let mut steps = vec![0.0; padded];
        for (output, row) in layer.weights.chunks(inputs).enumerate() {
            let peak = row.iter().fold(1e-20, |peak, weight| weight.abs().max(peak));
            let step = (squares(simd, row).sqrt() / WEIGHT_NORM).max(peak / INPUT_NORM);
            steps[output] = step;
            let first = output / Self::PANEL * Self::PANEL * inputs / 2 + output % Self::PANEL;
            for (index, pair) in row.as_chunks::<2>().0.iter().enumerate() {
                pairs[first + index * Self::PANEL] = bytemuck::cast(pair.map(|weight| level(weight / step)));
            }
        }
        let mut bias = layer.bias.clone();
        bias.resize(padded, 0.0);
        Self { simd, taps: layer.taps, outputs, pairs, steps, bias }
    }

    pub fn apply(&self, x: &Frames, recycler: &Recycler) -> Frames {
        let Self { simd, taps, .. } = *self;
        let [times, bins] = taps.output_size([x.times(), x.bins]);
        let [above, beside] = taps.padding();
        let width = (x.bins + 2 * beside) * x.channels;
        let mut pairs = recycler.take::<u32>((x.times() + 2 * above) * width / 2);
        let step = simd.run(
            #[inline(always)]
            || {
                let mut loudest = 1e-20;
                for row in x.values.chunks_exact(x.width()) {
                    loudest = squares(simd, row).max(loudest);
                }
                let step = (loudest * taps.size[0] as f32).sqrt() / INPUT_NORM;
                let levels: &mut [i16] = bytemuck::cast_slice_mut(&mut pairs);
                if above + beside > 0 {
                    levels.fill(0);
                }
                for (row, out) in
                    x.values.chunks_exact(x.width()).zip(levels[above * width..].chunks_mut(width))
                {
                    round(row, step, &mut out[beside * x.channels..]);
                }
                step
            },
        );
        let image = Rounded { pairs: &pairs, step, tap_distance: taps.dilation * width / 2 };
        let start = |patch: usize| {
            (patch / bins * taps.stride[0] * width + patch % bins * taps.stride[1] * x.channels) / 2
        };
        let mut out = Frames::new(recycler, times, bins, self.outputs);
        match (times * bins, S::ROWS * S::VECTORS / VECTORS) {
            (1, _) => self.multiply_lone(&image, &mut out.values),
            (_, 8..) => self.multiply::<8>(&image, start, &mut out.values),
            _ => self.multiply::<6>(&image, start, &mut out.values),
        }
        out
    }

    /// A layer of one tap, for one row of inputs within ±1. `pairs` is scratch memory for them.
    pub fn apply_to_state(&self, state: &[f32], pairs: &mut [u32], out: &mut [f32]) {
        let step = (state.len() as f32).sqrt() / INPUT_NORM;
        self.simd.run(
            #[inline(always)]
            || round(state, step, bytemuck::cast_slice_mut(pairs)),
        );
        self.multiply_lone(&Rounded { pairs, step, tap_distance: 0 }, out);
    }

    fn multiply_lone(&self, image: &Rounded, out: &mut [f32]) {
        let panels = self.bias.len() / Self::PANEL;
        let grouped = panels - panels % LONE_PANELS;
        (0..grouped)
            .step_by(LONE_PANELS)
            .for_each(|panel| self.tile::<1, LONE_PANELS>(image, [0], panel, out));
        (grouped..panels).for_each(|panel| self.tile::<1, 1>(image, [0], panel, out));
    }

    /// The last tile repeats the last patch.
    fn multiply<const R: usize>(&self, image: &Rounded, start: impl Fn(usize) -> usize, out: &mut [f32]) {
        let patches = out.len() / self.outputs;
        for (tile, out) in out.chunks_mut(R * self.outputs).enumerate() {
            let starts = std::array::from_fn(|row| start((tile * R + row).min(patches - 1)));
            (0..self.bias.len() / Self::PANEL).for_each(|panel| self.tile::<R, 1>(image, starts, panel, out));
        }
    }

    /// `R` patches times `P` panels. Only the rows that `out` has are stored.
    fn tile<const R: usize, const P: usize>(
        &self,
        image: &Rounded,
        starts: [usize; R],
        first_panel: usize,
        out: &mut [f32],
    ) {
        let simd = self.simd;
        let depth = self.pairs.len() / self.bias.len();
        let run = depth / self.taps.size[0];
        let all_pairs = &self.pairs[..];
        simd.run(
            #[inline(always)]
            || {
                let mut sums = [[[simd.splat_int(0); VECTORS]; P]; R];
                for tap in 0..self.taps.size[0] {
                    let mut rows = [&image.pairs[..0]; R];
                    for row in 0..R {
                        rows[row] = &image.pairs[starts[row] + tap * image.tap_distance..][..run];
                    }
                    let mut panels: [&[[S::I; VECTORS]]; P] = [&[]; P];
                    for panel in 0..P {
                        let pairs = &all_pairs[((first_panel + panel) * depth + tap * run) * Self::PANEL..];
                        panels[panel] = &bytemuck::cast_slice(pairs)[..run];
                    }
                    for at in 0..run {
                        for panel in 0..P {
                            let weights = panels[panel][at];
                            for row in 0..R {
                                for vector in 0..VECTORS {
                                    let sum = &mut sums[row][panel][vector];
                                    *sum = simd.dot_pairs(*sum, rows[row][at], weights[vector]);
                                }
                            }
                        }
                    }
                }
                // A copy, because indexing the sums by a variable would keep them in memory all along.
                let sums = std::hint::black_box(sums);
                for (sums, out) in sums.iter().zip(out.chunks_exact_mut(self.outputs)) {
                    for (index, sum) in sums.as_flattened().iter().enumerate() {
                        let at = first_panel * Self::PANEL + index * S::LANES;
                        let scale = simd.mul(simd.splat(image.step), simd.load(&self.steps[at..]));
                        let value = simd.mul_add(simd.to_float(*sum), scale, simd.load(&self.bias[at..]));
                        match out.get_mut(at..) {
                            Some(out) if out.len() >= S::LANES => simd.store(out, value),
                            Some(out) => out.copy_from_slice(&bytemuck::cast_slice(&[value])[..out.len()]),
                            None => {}
                        }
                    }
                }
            },
        )
    }
}

#[inline(always)]
fn level(value: f32) -> i16 {
    (value + ROUNDER).to_bits() as i16
}

#[inline(always)]
fn round(values: &[f32], step: f32, levels: &mut [i16]) {
    let inverse = 1.0 / step;
    for (out, value) in levels.iter_mut().zip(values) {
        *out = level(value * inverse);
    }
}

#[inline(always)]
fn squares<S: Simd>(simd: S, values: &[f32]) -> f32 {
    let mut sum = simd.splat(0.0);
    let vectors = values.chunks_exact(S::LANES);
    let rest: f32 = vectors.remainder().iter().map(|value| value * value).sum();
    for vector in vectors {
        sum = simd.mul_add(simd.load(vector), simd.load(vector), sum);
    }
    simd.sum(sum) + rest
}
