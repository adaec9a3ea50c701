//! To 16 kHz, as a stream, with length and timing kept.

use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{Fft, FixedSync, Resampler as _};

use super::decode::Block;
use whisperq_protocol::SAMPLE_RATE;

/// All channels of audio whose rate and number of channels may change part-way.
#[derive(Default)]
pub struct Tracks {
    resamplers: Vec<Resampler>,
    most: usize,
}

impl Tracks {
    /// `None` ends the stream. The result has every channel seen so far, all of one length.
    pub fn push(&mut self, block: Option<Block>) -> Vec<Vec<f32>> {
        let (rate, channels) = block.map(|block| (block.rate, block.channels)).unwrap_or_default();
        self.most = self.most.max(channels.len());
        let mut out = vec![Vec::new(); self.most];
        let level = |out: &mut Vec<Vec<f32>>| {
            let length = out.first().map_or(0, Vec::len);
            out.iter_mut().for_each(|samples| samples.resize(length, 0.0));
        };
        if self.resamplers.len() != channels.len() || self.resamplers.iter().any(|old| old.rate != rate) {
            let new = channels.iter().map(|_| Resampler::new(rate)).collect();
            let old = std::mem::replace(&mut self.resamplers, new);
            old.into_iter().zip(&mut out).for_each(|(old, out)| old.finish(out));
            level(&mut out);
        }
        for ((resampler, samples), out) in self.resamplers.iter_mut().zip(&channels).zip(&mut out) {
            resampler.push(samples, out);
        }
        level(&mut out);
        out
    }
}

struct Resampler {
    rate: usize,
    /// `None` when the rate is right already.
    filter: Option<Fft<f32>>,
    pending: Vec<f32>,
    taken: usize,
    /// Counts from the filter's first output, which is early by its delay.
    produced: usize,
}

impl Resampler {
    fn new(rate: usize) -> Self {
        let filter = (rate != SAMPLE_RATE)
            .then(|| Fft::new(rate, SAMPLE_RATE, 1024, 1, FixedSync::Input).expect("the rate was checked"));
        Self { rate, filter, pending: Vec::new(), taken: 0, produced: 0 }
    }

    fn push(&mut self, samples: &[f32], out: &mut Vec<f32>) {
        self.taken += samples.len();
        self.filter(samples, out);
    }

    fn finish(mut self, out: &mut Vec<f32>) {
        while self.filter.as_ref().is_some_and(|filter| self.produced < filter.output_delay() + self.due()) {
            self.filter(&[0.0; 1024], out);
        }
    }

    fn due(&self) -> usize {
        (self.taken * SAMPLE_RATE).div_ceil(self.rate)
    }

    fn filter(&mut self, samples: &[f32], out: &mut Vec<f32>) {
        const FITS: &str = "the buffers have the sizes that the filter asks for";
        let due = self.due();
        let Some(filter) = &mut self.filter else { return out.extend_from_slice(samples) };
        self.pending.extend_from_slice(samples);
        let (chunk, delay) = (filter.input_frames_next(), filter.output_delay());
        for input in self.pending.chunks_exact(chunk) {
            let output = filter
                .process(&InterleavedSlice::new(input, 1, chunk).expect(FITS), None)
                .expect(FITS)
                .take_data();
            let wanted = output
                .iter()
                .take((delay + due).saturating_sub(self.produced))
                .skip(delay.saturating_sub(self.produced));
            out.extend(wanted);
            self.produced += output.len();
        }
        self.pending.drain(..self.pending.len() / chunk * chunk);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tone_keeps_its_length_and_phase_and_aliases_are_removed() {
        let tone = |hz: f64, rate: usize, at: usize| {
            (at as f64 * hz * std::f64::consts::TAU / rate as f64).sin() as f32
        };
        for rate in [8000, 11_025, 16_000, 22_050, 44_100, 44_101, 48_000] {
            let high = if rate > 20_000 { 1.0 } else { 0.0 };
            let input: Vec<f32> =
                (0..rate).map(|at| tone(100.0, rate, at) + high * tone(9000.0, rate, at)).collect();
            let (mut resampler, mut out) = (Resampler::new(rate), Vec::new());
            input.chunks(777).for_each(|part| resampler.push(part, &mut out));
            resampler.finish(&mut out);
            assert_eq!(out.len(), SAMPLE_RATE);
            assert!((500..15_500).all(|at| (out[at] - tone(100.0, SAMPLE_RATE, at)).abs() < 0.04), "{rate}");
        }
    }
}
