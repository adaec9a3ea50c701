//! Silero VAD (Silero Team, MIT): a short-time transform, four convolutions and an LSTM cell for every 32 ms.
//!
//! All but the LSTM's recurrent half runs on batches of frames. The results do not depend on how the
//! samples are divided among calls.

mod file;
mod layer;
mod lstm;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use rustfft::num_complex::Complex;
use rustfft::{Fft, FftPlanner};

use crate::level::amplitude;
use crate::spectrum::{split_powers, window_pair};
use layer::Layer;
use lstm::{STATE, State, sigmoid};

/// Samples for each probability.
pub const FRAME: usize = 512;
/// The model also reads this many samples before a frame, and as many mirrored after it.
const CONTEXT: usize = 64;
const FFT: usize = 256;
const BINS: usize = FFT / 2 + 1;
/// The bins and a zero, because layers take pairs of inputs.
const CHANNELS: usize = BINS + 1;
/// Spectra in a frame.
const POSITIONS: usize = 4;
/// The strides of the four convolutions.
const STRIDES: [usize; 4] = [1, 2, 2, 1];
/// The most frames in a batch.
const BATCH: usize = 24;

/// The model misses speech that is much quieter than this, so the signal is raised to it.
const MIN_PEAK: f32 = 0.1;
const MAX_GAIN: f32 = 1000.0;
/// The remembered peak's decay in each frame, which halves it in 11 s.
const PEAK_DECAY: f32 = 0.998;

pub struct Silero {
    fft: Arc<dyn Fft<f32>>,
    hann: Vec<f32>,
    convolutions: [Layer; 4],
    /// From the last convolution to the four gates, with both of the LSTM's biases.
    lstm_input: Layer,
    /// From the hidden state to the four gates.
    lstm_recurrent: Layer,
    output: Vec<f32>,
    output_bias: f32,
}

/// The model's state for one channel.
pub struct Detector {
    model: Arc<Silero>,
    /// The context, and the samples of a frame that is not whole yet.
    pending: Vec<f32>,
    peak: f32,
    state: State,
}

impl Detector {
    pub fn new(model: Arc<Silero>) -> Self {
        Self { model, pending: vec![0.0; CONTEXT], peak: 0.0, state: State::ZERO }
    }

    /// The probability of speech in each frame that these samples complete.
    pub fn push(&mut self, samples: &[f32]) -> Vec<f32> {
        let mut probabilities = Vec::with_capacity(samples.len().div_ceil(FRAME));
        for samples in samples.chunks(BATCH * FRAME) {
            self.pending.extend_from_slice(samples);
            self.run_batch(&mut probabilities);
        }
        probabilities
    }

    /// Takes the whole frames out of `pending`.
    fn run_batch(&mut self, probabilities: &mut Vec<f32>) {
        let model = &*self.model;
        let frames = self.pending.windows(CONTEXT + FRAME).step_by(FRAME);
        let gains: Vec<Option<f32>> = frames.clone().map(|frame| gain(&mut self.peak, frame)).collect();
        let sounding: Vec<_> =
            frames.zip(&gains).filter_map(|(frame, gain)| Some((frame, (*gain)?))).collect();
        let mut gates = model.lstm_input.apply(&model.encode(&sounding));
        let mut gates = gates.as_chunks_mut().0.as_chunks_mut().0.iter_mut();
        for gain in &gains {
            probabilities.push(match gain.and_then(|_| gates.next()) {
                Some(gates) => model.decode(&mut self.state, gates),
                None => {
                    self.state = State::ZERO;
                    0.0
                }
            });
        }
        self.pending.drain(..gains.len() * FRAME);
    }
}

/// Updates the remembered peak. `None` for digital silence, which resets the model instead of running it.
fn gain(peak: &mut f32, frame: &[f32]) -> Option<f32> {
    let amplitude = amplitude(frame);
    *peak = (*peak * PEAK_DECAY).max(amplitude);
    (amplitude != 0.0).then(|| (peak.clamp(MIN_PEAK, 1.0) / *peak).min(MAX_GAIN))
}

impl Silero {
    /// Reads the makers' safetensors or whisper.cpp's ggml file.
    pub fn read(file: &[u8]) -> anyhow::Result<Self> {
        let tensors = file::tensors(file)?;
        let convolution = |number: usize, width: usize, outputs: usize| {
            let weights = tensors.get(&format!("conv{number}.weight"), outputs * width * 3)?;
            let bias = tensors.get(&format!("conv{number}.bias"), outputs)?.to_vec();
            let padded = width.next_multiple_of(2);
            anyhow::Ok(Layer::new(3 * padded, bias, |output, input| {
                let channel = input % padded;
                if channel < width { weights[(output * width + channel) * 3 + input / padded] } else { 0.0 }
            }))
        };
        let lstm = |name: &str, count: usize| tensors.get(&format!("lstm_cell.{name}"), 4 * STATE * count);
        let gates =
            |weights: &[f32], bias| Layer::new(STATE, bias, |gate, input| weights[gate * STATE + input]);
        let input = lstm("weight_ih", STATE)?;
        let recurrent = lstm("weight_hh", STATE)?;
        let bias = lstm("bias_ih", 1)?.iter().zip(lstm("bias_hh", 1)?).map(|(a, b)| a + b).collect();
        Ok(Self {
            fft: FftPlanner::new().plan_fft_forward(FFT),
            // The file's transform is Fourier's under a window, which is its first row.
            hann: tensors.get("stft_conv.weight", 2 * BINS * FFT)?[..FFT].to_vec(),
            convolutions: [
                convolution(1, BINS, 128)?,
                convolution(2, 128, 64)?,
                convolution(3, 64, 64)?,
                convolution(4, 64, STATE)?,
            ],
            lstm_input: gates(input, bias),
            lstm_recurrent: gates(recurrent, vec![0.0; 4 * STATE]),
            output: tensors.get("final_conv.weight", STATE)?.to_vec(),
            output_bias: tensors.get("final_conv.bias", 1)?[0],
        })
    }

    /// The LSTM's inputs for frames with their context and their gain.
    fn encode(&self, frames: &[(&[f32], f32)]) -> Vec<f32> {
        let mut values = self.spectra(frames);
        let mut positions = POSITIONS;
        for (layer, stride) in self.convolutions.iter().zip(STRIDES) {
            values = layer.convolve(&values, positions, stride);
            positions = positions.div_ceil(stride);
        }
        values
    }

    /// `POSITIONS` rows of `CHANNELS` magnitudes for each frame. Two positions share a transform, as its real and imaginary parts.
    fn spectra(&self, frames: &[(&[f32], f32)]) -> Vec<f32> {
        let mut spectra = vec![[0.0; CHANNELS]; frames.len() * POSITIONS];
        let mut signal = [0.0; FRAME + 2 * CONTEXT];
        let mut values = [Complex::default(); FFT];
        let mut scratch = vec![Complex::default(); self.fft.get_inplace_scratch_len()];
        for ((frame, gain), rows) in frames.iter().zip(spectra.chunks_exact_mut(POSITIONS)) {
            let (body, mirror) = signal.split_at_mut(CONTEXT + FRAME);
            body.iter_mut().zip(*frame).for_each(|(out, sample)| *out = gain * sample);
            mirror.copy_from_slice(&body[FRAME - 1..][..CONTEXT]);
            mirror.reverse();
            for (pair, [first, second]) in rows.as_chunks_mut().0.iter_mut().enumerate() {
                let samples = &signal[pair * FFT..];
                window_pair(&self.hann, samples, &samples[FFT / 2..], &mut values);
                self.fft.process_with_scratch(&mut values, &mut scratch);
                split_powers(&values, 0, &mut first[..BINS], &mut second[..BINS]);
            }
        }
        let mut spectra = spectra.into_flattened();
        spectra.iter_mut().for_each(|power| *power = power.sqrt());
        spectra
    }

    /// A frame's probability. `gates` has the LSTM's input half.
    fn decode(&self, state: &mut State, gates: &mut lstm::Gates) -> f32 {
        self.lstm_recurrent.add_product(&state.hidden, gates.as_flattened_mut());
        lstm::step(state, gates);
        let products = state.hidden.iter().zip(&self.output).map(|(hidden, weight)| hidden.max(0.0) * weight);
        sigmoid(products.fold(self.output_bias, |logit, product| logit + product))
    }
}
