//! Resamples a stream to 16 kHz, and keeps its length and timing.

use rubato::audioadapter_buffers::direct::SequentialSliceOfVecs;
use rubato::{Async, Fft, FixedAsync, FixedSync, Indexing, SincInterpolationParameters, WindowFunction};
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
            out.iter_mut().zip(channels).for_each(|(out, mut samples)| match out.is_empty() {
                true => *out = samples,
                false => out.append(&mut samples),
            });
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
    /// Each channel's input that does not fill a chunk yet.
    pending: Vec<Vec<f32>>,
    output: Vec<Vec<f32>>,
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
        let output = vec![vec![0.0; filter.output_frames_max()]; channels];
        Self { rate, channels, filter, pending: vec![Vec::new(); channels], output, taken: 0, produced: 0 }
    }

    fn push(&mut self, channels: &[Vec<f32>], out: &mut [Vec<f32>]) {
        self.taken += channels[0].len();
        self.pending
            .iter_mut()
            .zip(channels)
            .for_each(|(pending, samples)| pending.extend_from_slice(samples));
        self.filter(out);
    }

    fn finish(mut self, out: &mut [Vec<f32>]) {
        while self.produced < self.filter.output_delay() + self.due() {
            self.pending.iter_mut().for_each(|pending| pending.resize(CHUNK, 0.0));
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
        let held = self.pending[0].len();
        let input = SequentialSliceOfVecs::new(&self.pending, self.channels, held).expect(FITS);
        let room = self.output[0].len();
        for input_offset in (0..held / CHUNK).map(|chunk| chunk * CHUNK) {
            let mut output =
                SequentialSliceOfVecs::new_mut(&mut self.output, self.channels, room).expect(FITS);
            let indexing = Indexing { input_offset, ..Indexing::default() };
            let (_, count) =
                self.filter.process_into_buffer(&input, &mut output, Some(&indexing)).expect(FITS);
            let [start, end] = [delay, delay + due].map(|at| at.saturating_sub(self.produced).min(count));
            out.iter_mut()
                .zip(&self.output)
                .for_each(|(out, samples)| out.extend_from_slice(&samples[start..end]));
            self.produced += count;
        }
        self.pending.iter_mut().for_each(|pending| drop(pending.drain(..held / CHUNK * CHUNK)));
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
