//! Parakeet's log-mel spectrogram. Each bin is normalised over the window, which has no padding.

use std::ops::Range;

use whisperq_model::{FeatureExtractor, HOP, Spectrogram, Window};

use super::excerpt::Excerpt;
use super::model::frames::mel_frames;
use crate::common::mel_filters;
use crate::common::spectrogram::{FRAME, Filterbank};

const FFT: usize = 512;
const PRE_EMPHASIS: f32 = 0.97;
/// Added to an energy before its logarithm is taken.
const GUARD: f32 = 1.0 / (1 << 24) as f32;
/// Audio is narrow-band if its energy above 4.5 kHz is under this share, -25 dB, of that from 2 to 3.3 kHz. Both bands
/// are given in hundredths of the mel scale.
const NARROW: f32 = 0.003;
const UPPER_BAND: Range<usize> = 82..98;
const TELEPHONE_BAND: Range<usize> = 55..72;
/// The amplitude of the mirror image that then fills the upper half of the spectrum.
const MIRROR: f32 = 0.1;

pub struct Mel(Filterbank);

impl Mel {
    pub fn new(bins: usize) -> Self {
        let hann = (0..FRAME).map(|at| (std::f32::consts::PI * at as f32 / (FRAME - 1) as f32).sin().powi(2));
        Self(Filterbank::new(FFT, hann.collect(), &mel_filters(bins, FFT / 2 + 1)))
    }

    /// Mel energies by frame and bin.
    fn energies(&self, samples: &[f32]) -> Vec<f32> {
        let frames = mel_frames(samples.len());
        // Frames are centred on their time.
        let mut signal = vec![0.0; FRAME / 2];
        signal.extend(samples.first());
        signal.extend(samples.windows(2).map(|pair| pair[1] - PRE_EMPHASIS * pair[0]));
        signal.resize(frames * HOP + FRAME, 0.0);
        let mut energies = vec![0.0; frames * self.bins()];
        self.0.fill(&signal, &mut energies);
        energies
    }
}

impl FeatureExtractor for Mel {
    fn bins(&self) -> usize {
        self.0.bins()
    }

    fn of_window(&self, window: &Window) -> Spectrogram {
        self.spectrogram(&Excerpt::first(window).samples(window))
    }

    fn spectrogram(&self, samples: &[f32]) -> Spectrogram {
        let bins = self.bins();
        let mut levels = self.energies(samples);
        // The model takes an empty upper band for a sign of Spanish, and writes Spanish words into English calls.
        if is_narrow_band(&levels, bins) {
            let gains = [1.0 + MIRROR, 1.0 - MIRROR].into_iter().cycle();
            levels = self
                .energies(&samples.iter().zip(gains).map(|(sample, gain)| sample * gain).collect::<Vec<_>>());
        }
        levels.iter_mut().for_each(|energy| *energy = (*energy + GUARD).ln());
        normalise(&mut levels, bins);
        Spectrogram::new(levels, bins, samples.len())
    }
}

fn is_narrow_band(energies: &[f32], bins: usize) -> bool {
    let mean = |band: Range<usize>| {
        let band = band.start * bins / 100..band.end * bins / 100;
        energies.chunks(bins).flat_map(|frame| &frame[band.clone()]).sum::<f32>() / band.len() as f32
    };
    mean(UPPER_BAND) < NARROW * mean(TELEPHONE_BAND)
}

fn normalise(levels: &mut [f32], bins: usize) {
    let frames = (levels.len() / bins) as f64;
    let mut sums = vec![0.0; bins];
    let mut squares = vec![0.0; bins];
    for row in levels.chunks(bins) {
        for ((sum, square), level) in sums.iter_mut().zip(&mut squares).zip(row) {
            *sum += f64::from(*level);
            *square += f64::from(*level).powi(2);
        }
    }
    let scale = |(sum, square): (&f64, &f64)| {
        let variance = (square - sum * sum / frames).max(0.0) / (frames - 1.0).max(1.0);
        ((sum / frames) as f32, (1.0 / (variance.sqrt() + 1e-5)) as f32)
    };
    let scales: Vec<(f32, f32)> = sums.iter().zip(&squares).map(scale).collect();
    for row in levels.chunks_mut(bins) {
        row.iter_mut().zip(&scales).for_each(|(level, (mean, inverse))| *level = (*level - mean) * inverse);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_telephones_band_is_mirrored() {
        let speech =
            whisperq_audio::samples(&include_bytes!("../../../../tests/fixtures/weather.wav")[..]).unwrap();
        let telephone =
            whisperq_audio::samples(&include_bytes!("../../../../tests/fixtures/telephone.wav")[..]).unwrap();
        for bins in [80, 128] {
            let is_narrow = |samples| is_narrow_band(&Mel::new(bins).energies(samples), bins);
            assert_eq!([&speech[..], &telephone, &[0.0; 9]].map(is_narrow), [false, true, false]);
        }
    }
}
