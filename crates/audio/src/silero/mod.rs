//! Silero VAD (Silero Team, MIT): a short-time transform, four convolutions and an LSTM cell for every 32 ms.

mod file;

use std::sync::Arc;

use multiversion::multiversion;
use realfft::{RealFftPlanner, RealToComplex};

use crate::level::amplitude;

/// Samples for each probability.
pub const FRAME: usize = 512;
/// The model also reads this many samples before a frame, and as many mirrored after it.
const CONTEXT: usize = 64;
const FFT: usize = 256;
const BINS: usize = FFT / 2 + 1;
const STATE: usize = 128;
/// Outputs that are summed at once, in registers.
const TILE: usize = 64;

/// The model misses speech that is much quieter than this, so the signal is raised to it.
const LEAST_PEAK: f32 = 0.1;
const MAX_GAIN: f32 = 1000.0;
/// In each frame. The remembered peak halves in 11 s.
const PEAK_DECAY: f32 = 0.998;

pub struct Silero {
    fft: Arc<dyn RealToComplex<f32>>,
    hann: Vec<f32>,
    convolutions: [Layer; 4],
    /// From the last convolution and the hidden state to the four gates.
    lstm: Layer,
    output: Vec<f32>,
    output_bias: f32,
}

/// A matrix product, over the taps of a convolution side by side.
struct Layer {
    inputs: usize,
    /// For each tile of outputs, a row for each input.
    weights: Vec<[f32; TILE]>,
    bias: Vec<f32>,
}

impl Layer {
    fn new(inputs: usize, bias: Vec<f32>, weight: impl Fn(usize, usize) -> f32) -> Self {
        let rows =
            (0..bias.len()).step_by(TILE).flat_map(|first| (0..inputs).map(move |input| (first, input)));
        let weights =
            rows.map(|(first, input)| std::array::from_fn(|lane| weight(first + lane, input))).collect();
        Self { inputs, weights, bias }
    }

    /// A convolution of three taps with zeros on both sides, and a ReLU. Rows are `out`'s positions.
    fn convolve(&self, rows: &[f32], stride: usize, out: &mut [f32]) {
        let width = self.inputs / 3;
        for (position, out) in out.chunks_mut(self.bias.len()).enumerate() {
            let centre = position * stride;
            let taps = &rows[centre.saturating_sub(1) * width..rows.len().min((centre + 2) * width)];
            multiply(self, if centre == 0 { width } else { 0 }, taps, out);
            out.iter_mut().for_each(|value| *value = value.max(0.0));
        }
    }
}

/// `values` are the layer's inputs from `first` on, and the others are zero.
#[multiversion(targets("x86_64+avx512f", "x86_64+avx2"))]
fn multiply(layer: &Layer, first: usize, values: &[f32], out: &mut [f32]) {
    for ((out, rows), bias) in
        out.chunks_mut(TILE).zip(layer.weights.chunks(layer.inputs)).zip(layer.bias.as_chunks::<TILE>().0)
    {
        let mut sums = *bias;
        for (row, value) in rows[first..].iter().zip(values) {
            for lane in 0..TILE {
                sums[lane] += row[lane] * value;
            }
        }
        out.copy_from_slice(&sums);
    }
}

fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + (-x).exp())
}

fn tanh(x: f32) -> f32 {
    2.0 * sigmoid(2.0 * x) - 1.0
}

/// The model's state for one channel.
pub struct Detector {
    model: Arc<Silero>,
    /// The context, and the samples of a frame that is not whole yet.
    pending: Vec<f32>,
    peak: f32,
    hidden: [f32; STATE],
    cell: [f32; STATE],
}

impl Detector {
    pub fn new(model: Arc<Silero>) -> Self {
        Self { model, pending: vec![0.0; CONTEXT], peak: 0.0, hidden: [0.0; STATE], cell: [0.0; STATE] }
    }

    /// The probability of speech in each frame that these samples complete.
    pub fn push(&mut self, samples: &[f32]) -> Vec<f32> {
        let mut pending = std::mem::take(&mut self.pending);
        pending.extend_from_slice(samples);
        let probabilities: Vec<f32> =
            pending.windows(CONTEXT + FRAME).step_by(FRAME).map(|frame| self.step(frame)).collect();
        self.pending = pending[probabilities.len() * FRAME..].to_vec();
        probabilities
    }

    fn step(&mut self, frame: &[f32]) -> f32 {
        let (model, amplitude) = (&*self.model, amplitude(frame));
        self.peak = (self.peak * PEAK_DECAY).max(amplitude);
        if amplitude == 0.0 {
            (self.hidden, self.cell) = ([0.0; STATE], [0.0; STATE]);
            return 0.0;
        }
        let gain = (self.peak.clamp(LEAST_PEAK, 1.0) / self.peak).min(MAX_GAIN);
        let signal: [f32; FRAME + 2 * CONTEXT] =
            std::array::from_fn(|at| gain * frame[at.min(2 * (frame.len() - 1) - at)]);

        let (mut spectra, mut bins, mut scratch) =
            ([0.0; 4 * BINS], [Default::default(); BINS], model.fft.make_scratch_vec());
        for (samples, magnitudes) in signal.windows(FFT).step_by(FFT / 2).zip(spectra.chunks_mut(BINS)) {
            let mut windowed: [f32; FFT] = std::array::from_fn(|at| samples[at] * model.hann[at]);
            model
                .fft
                .process_with_scratch(&mut windowed, &mut bins, &mut scratch)
                .expect("the sizes are the plan's");
            magnitudes.iter_mut().zip(&bins).for_each(|(magnitude, bin)| *magnitude = bin.norm_sqr().sqrt());
        }
        let (mut first, mut second, mut third, mut inputs) =
            ([0.0; 4 * 128], [0.0; 2 * 64], [0.0; 64], [0.0; 2 * STATE]);
        model.convolutions[0].convolve(&spectra, 1, &mut first);
        model.convolutions[1].convolve(&first, 2, &mut second);
        model.convolutions[2].convolve(&second, 2, &mut third);
        model.convolutions[3].convolve(&third, 1, &mut inputs[..STATE]);

        inputs[STATE..].copy_from_slice(&self.hidden);
        let mut gates = [[0.0; STATE]; 4];
        multiply(&model.lstm, 0, &inputs, gates.as_flattened_mut());
        let [input, forget, candidate, output] = &gates;
        let mut logit = model.output_bias;
        for at in 0..STATE {
            self.cell[at] = sigmoid(forget[at]) * self.cell[at] + sigmoid(input[at]) * tanh(candidate[at]);
            self.hidden[at] = sigmoid(output[at]) * tanh(self.cell[at]);
            logit += self.hidden[at].max(0.0) * model.output[at];
        }
        sigmoid(logit)
    }
}

impl Silero {
    /// From the makers' safetensors or whisper.cpp's ggml file.
    pub fn read(file: &[u8]) -> anyhow::Result<Self> {
        let tensors = file::tensors(file)?;
        let convolution = |number: usize, width: usize, outputs: usize| {
            let weights = tensors.get(&format!("conv{number}.weight"), outputs * width * 3)?;
            let bias = tensors.get(&format!("conv{number}.bias"), outputs)?.to_vec();
            anyhow::Ok(Layer::new(3 * width, bias, |output, input| {
                weights[(output * width + input % width) * 3 + input / width]
            }))
        };
        let lstm = |name: &str, count: usize| tensors.get(&format!("lstm_cell.{name}"), 4 * STATE * count);
        let weights = [lstm("weight_ih", STATE)?, lstm("weight_hh", STATE)?];
        let bias = lstm("bias_ih", 1)?.iter().zip(lstm("bias_hh", 1)?).map(|(a, b)| a + b).collect();
        Ok(Self {
            fft: RealFftPlanner::new().plan_fft_forward(FFT),
            // The file's transform is Fourier's under a window, which is its first row.
            hann: tensors.get("stft_conv.weight", 2 * BINS * FFT)?[..FFT].to_vec(),
            convolutions: [
                convolution(1, BINS, 128)?,
                convolution(2, 128, 64)?,
                convolution(3, 64, 64)?,
                convolution(4, 64, STATE)?,
            ],
            lstm: Layer::new(2 * STATE, bias, |gate, input| {
                weights[input / STATE][gate * STATE + input % STATE]
            }),
            output: tensors.get("final_conv.weight", STATE)?.to_vec(),
            output_bias: tensors.get("final_conv.bias", 1)?[0],
        })
    }
}
