//! Resamples a stream to 16 kHz, and keeps its length and timing.

use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{Async, Fft, FixedAsync, FixedSync, SincInterpolationParameters, WindowFunction};
use whisperq_protocol::SAMPLE_RATE;

use crate::decode::Block;

const CHUNK: usize = 1024;
/// A transform is as long as the period in which both rates have whole samples. The usual rates have a period
/// under this many samples; 383,999 Hz has one of a second, and would take 13 MB for each channel.
const MAX_PERIOD: usize = 1024;

/// All channels of audio whose rate and number of channels may change part-way.
#[derive(Default)]
pub struct Channels {
    resampler: Option<Resampler>,
    count: usize,
}

impl Channels {
    /// `None` ends the stream. The result has every channel seen so far, all of one length.
    pub fn push(&mut self, block: Option<Block>) -> Vec<Vec<f32>> {
        let (rate, channels) = block.map(|block| (block.rate, block.channels)).unwrap_or_default();
        self.count = self.count.max(channels.len());
        let mut out = vec![Vec::new(); self.count];
        let level = |out: &mut Vec<Vec<f32>>| {
            let length = out.first().map_or(0, Vec::len);
            out.iter_mut().for_each(|samples| samples.resize(length, 0.0));
        };
        if let Some(old) = self.resampler.take_if(|old| (old.rate, old.channels) != (rate, channels.len())) {
            old.finish(&mut out);
            level(&mut out);
        }
        if rate == SAMPLE_RATE {
            out.iter_mut().zip(channels).for_each(|(out, samples)| out.extend(samples));
        } else if !channels.is_empty() {
            self.resampler
                .get_or_insert_with(|| Resampler::new(rate, channels.len()))
                .push(&channels, &mut out);
        }
        level(&mut out);
        out
    }
}

struct Resampler {
    rate: usize,
    channels: usize,
    filter: Box<dyn rubato::Resampler<f32>>,
    /// Interleaved input that does not fill a chunk yet.
    pending: Vec<f32>,
    taken: usize,
    /// Counts from the filter's first output, which is early by its delay.
    produced: usize,
}

impl Resampler {
    fn new(rate: usize, channels: usize) -> Self {
        const CHECKED: &str = "the rate was checked";
        let has_short_period = (rate.max(SAMPLE_RATE).div_ceil(MAX_PERIOD)..=SAMPLE_RATE)
            .any(|count| rate.is_multiple_of(count) && SAMPLE_RATE.is_multiple_of(count));
        let filter: Box<dyn rubato::Resampler<f32>> = if has_short_period {
            Box::new(Fft::new(rate, SAMPLE_RATE, CHUNK, channels, FixedSync::Input).expect(CHECKED))
        } else {
            let taps = 64 * rate.div_ceil(SAMPLE_RATE);
            let sinc = SincInterpolationParameters::new(taps, WindowFunction::BlackmanHarris2);
            let sinc = SincInterpolationParameters { oversampling_factor: 16, ..sinc };
            let ratio = SAMPLE_RATE as f64 / rate as f64;
            Box::new(Async::new_sinc(ratio, 1.0, &sinc, CHUNK, channels, FixedAsync::Input).expect(CHECKED))
        };
        Self { rate, channels, filter, pending: Vec::new(), taken: 0, produced: 0 }
    }

    fn push(&mut self, channels: &[Vec<f32>], out: &mut [Vec<f32>]) {
        let held = self.pending.len();
        let frames = channels[0].len();
        self.taken += frames;
        self.pending.resize(held + frames * self.channels, 0.0);
        for (index, samples) in channels.iter().enumerate() {
            let frames = self.pending[held..].chunks_exact_mut(self.channels);
            frames.zip(samples).for_each(|(frame, sample)| frame[index] = *sample);
        }
        self.filter(out);
    }

    fn finish(mut self, out: &mut [Vec<f32>]) {
        while self.produced < self.filter.output_delay() + self.due() {
            self.pending.resize(CHUNK * self.channels, 0.0);
            self.filter(out);
        }
    }

    fn due(&self) -> usize {
        (self.taken * SAMPLE_RATE).div_ceil(self.rate)
    }

    fn filter(&mut self, out: &mut [Vec<f32>]) {
        const FITS: &str = "the buffers have the sizes that the filter asks for";
        let due = self.due();
        let delay = self.filter.output_delay();
        let chunk = CHUNK * self.channels;
        for input in self.pending.chunks_exact(chunk) {
            let input = InterleavedSlice::new(input, self.channels, CHUNK).expect(FITS);
            let output = self.filter.process(&input, None).expect(FITS).take_data();
            let frames = output.chunks_exact(self.channels);
            let wanted = frames
                .take((delay + due).saturating_sub(self.produced))
                .skip(delay.saturating_sub(self.produced));
            for (index, out) in out.iter_mut().take(self.channels).enumerate() {
                out.extend(wanted.clone().map(|frame| frame[index]));
            }
            self.produced += output.len() / self.channels;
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
        for rate in [1001, 8000, 11_025, 11_127, 16_000, 22_050, 44_100, 44_101, 48_000, 383_999] {
            let high = if rate > 20_000 { 1.0 } else { 0.0 };
            let input: Vec<f32> =
                (0..rate).map(|at| tone(30.0, rate, at) + high * tone(9000.0, rate, at)).collect();
            let block = |part: &[f32]| Block::new(rate, vec![vec![0.0; part.len()], part.to_vec()]);
            let mut resampled = Channels::default();
            let parts: Vec<_> =
                input.chunks(777).map(block).map(Some).chain([None]).map(|it| resampled.push(it)).collect();
            let [silent, out] =
                [0, 1].map(|index| parts.iter().flat_map(|part| part[index].clone()).collect::<Vec<_>>());
            assert!(out.len() == SAMPLE_RATE && silent == [0.0; SAMPLE_RATE], "{rate}");
            assert!((900..15_100).all(|at| (out[at] - tone(30.0, SAMPLE_RATE, at)).abs() < 0.02), "{rate}");
        }
    }
}
