//! Matrix products for a batch of frames.
//!
//! Every output is summed in the order of its inputs, so it does not depend on the batch's size.

use std::ops::Range;

use multiversion::multiversion;
use multiversion::target::match_target;

const LANES: usize = 16;
/// The most panels that are summed at once.
const MAX_PANELS: usize = 4;

/// One input's weights for `LANES` outputs, in one cache line.
#[derive(Clone, Copy)]
#[repr(align(64))]
struct Weights([f32; LANES]);

/// A linear layer. A convolution's taps lie side by side in its inputs.
pub struct Layer {
    inputs: usize,
    /// A panel for every `LANES` outputs, with an entry for each input.
    panels: Vec<Weights>,
    bias: Vec<f32>,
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
    /// `weight` takes an output and an input.
    pub fn new(inputs: usize, bias: Vec<f32>, weight: impl Fn(usize, usize) -> f32) -> Self {
        assert!(bias.len().is_multiple_of(MAX_PANELS * LANES));
        let panels = (0..bias.len())
            .step_by(LANES)
            .flat_map(|first| (0..inputs).map(move |input| (first, input)))
            .map(|(first, input)| Weights(std::array::from_fn(|lane| weight(first + lane, input))))
            .collect();
        Self { inputs, panels, bias }
    }

    /// The outputs for each frame of `input`.
    pub fn apply(&self, input: &[f32]) -> Vec<f32> {
        let mut output = self.bias.repeat(input.len() / self.inputs);
        self.add_product(input, &mut output);
        output
    }

    /// Adds each frame's product, without the bias, to `output`.
    pub fn add_product(&self, input: &[f32], output: &mut [f32]) {
        let layout = Layout {
            input_stride: self.inputs,
            output_stride: self.bias.len(),
            values: 0..self.inputs,
            first_input: 0,
            output_offset: 0,
        };
        multiply(self, &layout, input, output);
    }

    /// A convolution of three taps with zero padding, and a ReLU. Each frame of `input` has `positions`
    /// rows of channels.
    pub fn convolve(&self, input: &[f32], positions: usize, stride: usize) -> Vec<f32> {
        let channels = self.inputs / 3;
        let output_positions = positions.div_ceil(stride);
        let mut output = self.bias.repeat(input.len() / (positions * channels) * output_positions);
        for position in 0..output_positions {
            let centre = position * stride;
            let layout = Layout {
                input_stride: positions * channels,
                output_stride: output_positions * self.bias.len(),
                values: centre.saturating_sub(1) * channels..positions.min(centre + 2) * channels,
                first_input: if centre == 0 { channels } else { 0 },
                output_offset: position * self.bias.len(),
            };
            multiply(self, &layout, input, &mut output);
        }
        output.iter_mut().for_each(|value| *value = value.max(0.0));
        output
    }
}

/// Blocks are as large as the processor's registers allow. `multiversion` chooses AVX-512 only from Ice Lake
/// on, because earlier processors lower their clock for it.
#[multiversion(targets("x86_64+avx512f+fma", "x86_64+avx2+fma"))]
fn multiply(layer: &Layer, layout: &Layout, input: &[f32], output: &mut [f32]) {
    // Without the instruction, `mul_add` is a slow library call.
    const FMA: bool = match_target! { "x86_64+fma" | "aarch64+neon" => true, _ => false };
    const PANELS: usize = match_target! { "x86_64+avx512f" => MAX_PANELS, _ => 1 };
    let mut frames = 0..input.len() / layout.input_stride;
    multiply_blocks::<6, PANELS, FMA>(layer, layout, &mut frames, input, output);
    multiply_blocks::<4, PANELS, FMA>(layer, layout, &mut frames, input, output);
    multiply_blocks::<1, MAX_PANELS, FMA>(layer, layout, &mut frames, input, output);
}

/// Takes `FRAMES` at a time from `frames`, and leaves the rest. A block's sums stay in registers.
#[inline(always)]
fn multiply_blocks<const FRAMES: usize, const PANELS: usize, const FMA: bool>(
    layer: &Layer,
    layout: &Layout,
    frames: &mut Range<usize>,
    input: &[f32],
    output: &mut [f32],
) {
    let count = layout.values.len();
    let end = frames.end - frames.len() % FRAMES;
    for first_panel in (0..layer.bias.len() / LANES).step_by(PANELS) {
        let mut panels: [&[Weights]; PANELS] = [&[]; PANELS];
        for (index, panel) in panels.iter_mut().enumerate() {
            *panel = &layer.panels[(first_panel + index) * layer.inputs + layout.first_input..][..count];
        }
        for first_frame in (frames.start..end).step_by(FRAMES) {
            let place =
                |row| (first_frame + row) * layout.output_stride + layout.output_offset + first_panel * LANES;
            let mut rows: [&[f32]; FRAMES] = [&[]; FRAMES];
            let mut sums = [[[0.0; LANES]; PANELS]; FRAMES];
            for row in 0..FRAMES {
                rows[row] =
                    &input[(first_frame + row) * layout.input_stride + layout.values.start..][..count];
                sums[row].as_flattened_mut().copy_from_slice(&output[place(row)..][..PANELS * LANES]);
            }
            for at in 0..count {
                for row in 0..FRAMES {
                    for panel in 0..PANELS {
                        sums[row][panel] =
                            multiply_add::<FMA>(panels[panel][at], rows[row][at], sums[row][panel]);
                    }
                }
            }
            for (row, sums) in sums.iter().enumerate() {
                output[place(row)..][..PANELS * LANES].copy_from_slice(sums.as_flattened());
            }
        }
    }
    frames.start = end;
}

#[inline(always)]
fn multiply_add<const FMA: bool>(weights: Weights, value: f32, mut sums: [f32; LANES]) -> [f32; LANES] {
    for (sum, weight) in sums.iter_mut().zip(weights.0) {
        *sum = if FMA { weight.mul_add(value, *sum) } else { weight * value + *sum };
    }
    sums
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A processor runs only some of the shapes through `multiply`.
    #[test]
    fn every_shape_of_block_gives_the_plain_product() {
        let inputs = 5;
        let outputs = 2 * MAX_PANELS * LANES;
        let frames = 12;
        let weight = |output: usize, input: usize| (output * 7 + input) as f32;
        let layer = Layer::new(inputs, vec![0.0; outputs], weight);
        let input: Vec<f32> = (0..frames * inputs).map(|at| at as f32).collect();
        let product = |row: &[f32], output| (0..inputs).map(|at| weight(output, at) * row[at]).sum::<f32>();
        let expected: Vec<f32> =
            input.chunks(inputs).flat_map(|row| (0..outputs).map(move |at| product(row, at))).collect();
        let layout = Layout {
            input_stride: inputs,
            output_stride: outputs,
            values: 0..inputs,
            first_input: 0,
            output_offset: 0,
        };
        for multiply in [
            multiply_blocks::<6, MAX_PANELS, true>,
            multiply_blocks::<4, MAX_PANELS, true>,
            multiply_blocks::<6, 1, false>,
            multiply_blocks::<1, MAX_PANELS, false>,
        ] {
            let mut output = vec![0.0; frames * outputs];
            multiply(&layer, &layout, &mut (0..frames), &input, &mut output);
            assert_eq!(output, expected);
        }
    }
}
