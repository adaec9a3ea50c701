//! Parakeet's log-mel spectrogram. Each bin is normalised over the window, which has no padding.

use crate::model::mel_filters;
use crate::spectrogram::{FRAME, FeatureExtractor, Filterbank, HOP, Spectrogram};

const FFT: usize = 512;
const PRE_EMPHASIS: f32 = 0.97;
/// Added to an energy before its logarithm is taken.
const GUARD: f32 = 1.0 / (1 << 24) as f32;

pub fn frames(samples: usize) -> usize {
    (samples / HOP).max(1)
}

/// A length in time or frequency, after so many of the subsampling's three convolutions.
pub fn halved(length: usize, times: u32) -> usize {
    length.div_ceil(1 << times)
}

pub struct Mel(Filterbank);

impl Mel {
    pub fn new(bins: usize) -> Self {
        let hann = (0..FRAME).map(|at| (std::f32::consts::PI * at as f32 / (FRAME - 1) as f32).sin().powi(2));
        Self(Filterbank::new(FFT, hann.collect(), &mel_filters(bins, FFT / 2 + 1)))
    }
}

impl FeatureExtractor for Mel {
    fn bins(&self) -> usize {
        self.0.bins()
    }

    fn spectrogram(&self, samples: &[f32]) -> Spectrogram {
        let (frames, bins) = (frames(samples.len()), self.bins());
        // Frames are centred on their time.
        let mut signal = vec![0.0; FRAME / 2];
        signal.extend(samples.first());
        signal.extend(samples.windows(2).map(|pair| pair[1] - PRE_EMPHASIS * pair[0]));
        signal.resize(frames * HOP + FRAME, 0.0);
        let mut levels = vec![0.0; frames * bins];
        self.0.fill(&signal, &mut levels, |energy| (energy + GUARD).ln());
        normalise(&mut levels, bins);
        Spectrogram::new(levels, bins, samples.len())
    }
}

fn normalise(levels: &mut [f32], bins: usize) {
    let frames = (levels.len() / bins) as f64;
    let (mut sums, mut squares) = (vec![0.0; bins], vec![0.0; bins]);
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
