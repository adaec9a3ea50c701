//! Matrix products for a batch of frames, in 16-bit integers, which run at twice the rate of f32.
//!
//! Each frame is rounded by itself and the sums are exact, so a result does not depend on the batch's size.

use std::ops::Range;

use multiversion::multiversion;
use multiversion::target::match_target;

const LANES: usize = 16;
/// The most panels that are summed at once.
const MAX_PANELS: usize = 4;
/// A frame's values and an output's weights are scaled to these norms. No sum is above their product, which fits 31 bits.
const INPUT_NORM: f32 = 32_000.0;
const WEIGHT_NORM: f32 = 65_000.0;

type Pair = [i16; 2];

/// Two inputs' weights for `LANES` outputs, in one cache line.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct Weights([Pair; LANES]);

/// A linear layer. A convolution's taps lie side by side in its inputs.
pub struct Layer {
    inputs: usize,
    /// A panel for every `LANES` outputs, with an entry for each pair of inputs.
    panels: Vec<Weights>,
    /// What one level of each output's weights stands for.
    steps: Vec<f32>,
    bias: Vec<f32>,
}

/// Frames in 16 bits.
struct Rounded {
    pairs: Vec<Pair>,
    /// What one level of each frame stands for.
    steps: Vec<f32>,
}

/// Which values of each frame a product reads and writes.
struct Layout {
    /// From one frame to the next.
    input_stride: usize,
    output_stride: usize,
    /// These values are the layer's inputs from `first_input` on. The others are zero.
    values: Range<usize>,
    first_input: usize,
    output_offset: usize,
}

impl Layer {
    /// `weight` takes an output and an input. A convolution's channels, and so all inputs, are even in number.
    pub fn new(inputs: usize, bias: Vec<f32>, weight: impl Fn(usize, usize) -> f32) -> Self {
        assert!(bias.len().is_multiple_of(MAX_PANELS * LANES) && inputs.is_multiple_of(2));
        let step = |output: usize| {
            let row: Vec<f32> = (0..inputs).map(|input| weight(output, input)).collect();
            let peak = row.iter().fold(f32::MIN_POSITIVE, |peak, weight| weight.abs().max(peak));
            (norm(&row) / WEIGHT_NORM).max(peak / INPUT_NORM)
        };
        let steps: Vec<f32> = (0..bias.len()).map(step).collect();
        let pair = |output: usize, input: usize| {
            [input, input + 1].map(|at| level(weight(output, at) / steps[output]))
        };
        let panels = (0..bias.len())
            .step_by(LANES)
            .flat_map(|first| (0..inputs).step_by(2).map(move |input| (first, input)))
            .map(|(first, input)| Weights(std::array::from_fn(|lane| pair(first + lane, input))))
            .collect();
        Self { inputs, panels, steps, bias }
    }

    /// The outputs for each frame of `input`.
    pub fn apply(&self, input: &[f32]) -> Vec<f32> {
        let mut output = self.bias.repeat(input.len() / self.inputs);
        self.add_product(input, &mut output);
        output
    }

    /// Adds each frame's product, without the bias, to `output`.
    pub fn add_product(&self, input: &[f32], output: &mut [f32]) {
        multiply(self, &self.dense(), &round(input, self.inputs), output);
    }

    fn dense(&self) -> Layout {
        Layout {
            input_stride: self.inputs,
            output_stride: self.bias.len(),
            values: 0..self.inputs,
            first_input: 0,
            output_offset: 0,
        }
    }

    /// A convolution of three taps with zero padding, and a ReLU. Each frame of `input` has `positions`
    /// rows of channels.
    pub fn convolve(&self, input: &[f32], positions: usize, stride: usize) -> Vec<f32> {
        let channels = self.inputs / 3;
        let input = round(input, positions * channels);
        let output_positions = positions.div_ceil(stride);
        let mut output = self.bias.repeat(input.steps.len() * output_positions);
        for position in 0..output_positions {
            let centre = position * stride;
            let layout = Layout {
                input_stride: positions * channels,
                output_stride: output_positions * self.bias.len(),
                values: centre.saturating_sub(1) * channels..positions.min(centre + 2) * channels,
                first_input: if centre == 0 { channels } else { 0 },
                output_offset: position * self.bias.len(),
            };
            multiply(self, &layout, &input, &mut output);
        }
        output.iter_mut().for_each(|value| *value = value.max(0.0));
        output
    }
}

/// In separate lanes, which the compiler can keep in vectors.
#[inline(always)]
fn norm(values: &[f32]) -> f32 {
    let (whole, rest) = values.as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    for values in whole {
        sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value * value);
    }
    sums.into_iter().chain(rest.iter().map(|value| value * value)).sum::<f32>().sqrt()
}

/// The nearest integer, which adding this constant leaves in the low bits.
#[inline(always)]
fn level(value: f32) -> i16 {
    (value + 1.5 * (1 << 23) as f32).to_bits() as i16
}

#[multiversion(targets("x86_64+avx2+fma"))]
fn round(frames: &[f32], width: usize) -> Rounded {
    let mut rounded =
        Rounded { pairs: vec![[0; 2]; frames.len() / 2], steps: Vec::with_capacity(frames.len() / width) };
    for (frame, levels) in
        frames.chunks_exact(width).zip(rounded.pairs.as_flattened_mut().chunks_exact_mut(width))
    {
        let step = norm(frame).max(1e-15) / INPUT_NORM;
        let inverse = 1.0 / step;
        for (out, value) in levels.iter_mut().zip(frame) {
            *out = level(value * inverse);
        }
        rounded.steps.push(step);
    }
    rounded
}

/// Blocks are as large as the registers allow.
#[multiversion(targets("x86_64+avx512bw+avx512vnni", "x86_64+avx2+fma"))]
fn multiply(layer: &Layer, layout: &Layout, input: &Rounded, output: &mut [f32]) {
    const BITS: usize = match_target! { "x86_64+avx512vnni" => 512, "x86_64+avx2" => 256, _ => 0 };
    let mut frames = 0..input.steps.len();
    if BITS == 512 {
        multiply_blocks::<4, MAX_PANELS, BITS>(layer, layout, &mut frames, input, output);
    } else {
        multiply_blocks::<4, 1, BITS>(layer, layout, &mut frames, input, output);
    }
    multiply_blocks::<1, MAX_PANELS, BITS>(layer, layout, &mut frames, input, output);
}

/// Takes `FRAMES` at a time from `frames`, and leaves the rest. A block's sums stay in registers.
#[inline(always)]
fn multiply_blocks<const FRAMES: usize, const PANELS: usize, const BITS: usize>(
    layer: &Layer,
    layout: &Layout,
    frames: &mut Range<usize>,
    input: &Rounded,
    output: &mut [f32],
) {
    let count = layout.values.len() / 2;
    let end = frames.end - frames.len() % FRAMES;
    for first_panel in (0..layer.bias.len() / LANES).step_by(PANELS) {
        let mut panels: [&[Weights]; PANELS] = [&[]; PANELS];
        for (index, panel) in panels.iter_mut().enumerate() {
            *panel =
                &layer.panels[((first_panel + index) * layer.inputs + layout.first_input) / 2..][..count];
        }
        let weight_steps = &layer.steps[first_panel * LANES..][..PANELS * LANES];
        for first_frame in (frames.start..end).step_by(FRAMES) {
            let mut rows: [&[Pair]; FRAMES] = [&[]; FRAMES];
            for (frame, row) in (first_frame..).zip(&mut rows) {
                *row = &input.pairs[(frame * layout.input_stride + layout.values.start) / 2..][..count];
            }
            let mut sums = [[[0; LANES]; PANELS]; FRAMES];
            for at in 0..count {
                for row in 0..FRAMES {
                    for panel in 0..PANELS {
                        sums[row][panel] =
                            multiply_add::<BITS>(panels[panel][at], rows[row][at], sums[row][panel]);
                    }
                }
            }
            for (frame, sums) in (first_frame..).zip(sums) {
                let place = frame * layout.output_stride + layout.output_offset + first_panel * LANES;
                let step = input.steps[frame];
                for ((out, sum), weight_step) in
                    output[place..][..PANELS * LANES].iter_mut().zip(sums.as_flattened()).zip(weight_steps)
                {
                    *out += *sum as f32 * (step * weight_step);
                }
            }
        }
    }
    frames.start = end;
}

/// `BITS` is the width of the x86-64 vectors that the caller is compiled for, or 0.
#[inline(always)]
fn multiply_add<const BITS: usize>(weights: Weights, pair: Pair, mut sums: [i32; LANES]) -> [i32; LANES] {
    #[cfg(target_arch = "x86_64")]
    if BITS == 512 {
        use bytemuck::cast;
        use std::arch::x86_64::_mm512_dpwssd_epi32;
        // SAFETY: as below, for the version with VNNI.
        return cast(unsafe { _mm512_dpwssd_epi32(cast(sums), cast(weights.0), cast([pair; LANES])) });
    } else if BITS == 256 {
        use std::arch::x86_64::{__m256i, _mm256_add_epi32, _mm256_madd_epi16, _mm256_set1_epi32};
        let weights: [__m256i; 2] = bytemuck::cast(weights.0);
        let sums: [__m256i; 2] = bytemuck::cast(sums);
        // SAFETY: a kernel, for an instruction that the compiler does not find by itself. Only `multiply`'s version for AVX2
        // comes here.
        return unsafe {
            let pair = _mm256_set1_epi32(bytemuck::cast(pair));
            let first = _mm256_add_epi32(sums[0], _mm256_madd_epi16(weights[0], pair));
            bytemuck::cast([first, _mm256_add_epi32(sums[1], _mm256_madd_epi16(weights[1], pair))])
        };
    }
    for (sum, weights) in sums.iter_mut().zip(weights.0) {
        let [first, second] = [0, 1].map(|at| i32::from(weights[at]) * i32::from(pair[at]));
        *sum = sum.wrapping_add(first).wrapping_add(second);
    }
    sums
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The first frames are rows of the weights, which gives the largest sums that there can be.
    #[test]
    fn every_version_gives_the_plain_product() {
        let inputs = 130;
        let outputs = 2 * MAX_PANELS * LANES;
        let frames = 7;
        let weight = |output: usize, input: usize| ((output + 1) as f32 * (input + 1) as f32).sin();
        let layer = Layer::new(inputs, vec![0.0; outputs], weight);
        let input: Vec<f32> =
            (0..frames * inputs).map(|at| -3.0 * weight(at / inputs, at % inputs)).collect();
        let found = layer.apply(&input);
        for (at, found) in found.iter().enumerate() {
            let row = &input[at / outputs * inputs..][..inputs];
            let expected: f32 =
                row.iter().enumerate().map(|(input, value)| weight(at % outputs, input) * value).sum();
            assert!((found - expected).abs() < 0.02, "{found} is not {expected} at {at}");
        }
        let mut portable = vec![0.0; frames * outputs];
        multiply_blocks::<1, 1, 0>(
            &layer,
            &layer.dense(),
            &mut (0..frames),
            &round(&input, inputs),
            &mut portable,
        );
        assert_eq!(portable, found);
    }
}
