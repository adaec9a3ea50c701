//! The part of a window that the model is given.
//!
//! Features are normalised over the window, so silence around a word or two distorts them, and the model then
//! writes nothing or drifts into another language. It does best on such speech with the silence cut off, and
//! failing that, on hearing it twice.

use std::ops::Range;

use whisperq_protocol::SAMPLE_RATE;

use super::search::Emission;
use crate::Window;
use crate::model::tensor::dot;
use crate::spectrogram::HOP;

/// Speech of up to this many samples is brief.
const BRIEF: usize = 4 * SAMPLE_RATE;
/// Frames with less than this share of the loudest one's power, -45 dB, are silent.
const SILENT: f32 = 3e-5;
/// Kept beyond the first and the last sound, and beyond what the detector marks as speech.
const SOUND_MARGIN: usize = 3 * HOP;
const SPEECH_MARGIN: usize = 25 * HOP;
/// Samples in one of the encoder's frames.
const FRAME: usize = 8 * HOP;
/// Between the two hearings.
const PAUSE: usize = 3 * FRAME;

pub struct Excerpt {
    pub range: Range<usize>,
    twice: bool,
}

impl Excerpt {
    pub fn first(window: &Window) -> Self {
        let trimmed = trimmed(window);
        Self { range: if trimmed.len() <= BRIEF { trimmed } else { 0..window.samples.len() }, twice: false }
    }

    pub fn second(window: &Window) -> Self {
        let range = trimmed(window);
        Self { twice: range.len() <= BRIEF, range }
    }

    /// Whether the second differs from the first.
    pub fn has_second(window: &Window) -> bool {
        let second = Self::second(window);
        second.twice || second.range.len() < window.samples.len()
    }

    pub fn is_brief(&self) -> bool {
        self.range.len() <= BRIEF
    }

    /// `None` if they are all of the window's.
    pub fn samples(&self, window: &Window) -> Option<Vec<f32>> {
        if !self.twice && self.range.len() == window.samples.len() {
            return None;
        }
        let mut samples = window.samples[self.range.clone()].to_vec();
        if self.twice {
            // Faint noise, because zeros would lie far below all else in the spectrogram.
            let level = samples.iter().fold(0.0, |peak, sample| sample.abs().max(peak)) / 100.0;
            let mut random = fastrand::Rng::with_seed(0);
            samples.resize_with(self.period(), || (random.f32() - 0.5) * level);
            samples.extend_from_within(..self.range.len());
        }
        Some(samples)
    }

    /// Of two hearings, the one that the model is surer of. Frames count from the start of `range`.
    pub fn choose(&self, mut emissions: Vec<Emission>) -> Vec<Emission> {
        if !self.twice {
            return emissions;
        }
        let (period, middle) = (self.period() / FRAME, (self.period() - PAUSE) / FRAME);
        let split = emissions.iter().position(|it| it.frame >= middle && it.text.starts_with(' '));
        let mut second = emissions.split_off(split.unwrap_or(emissions.len()));
        second.iter_mut().for_each(|emission| emission.frame = emission.frame.saturating_sub(period));
        let merit = |hearing: &[Emission]| {
            hearing.iter().map(|emission| emission.probability).sum::<f32>() / hearing.len().max(1) as f32
        };
        if merit(&second) > merit(&emissions) { second } else { emissions }
    }

    fn period(&self) -> usize {
        self.range.len().next_multiple_of(FRAME) + PAUSE
    }
}

fn trimmed(window: &Window) -> Range<usize> {
    let all = window.samples.len();
    let widened =
        |range: Range<usize>, margin: usize| range.start.saturating_sub(margin)..all.min(range.end + margin);
    let Range { start, end } = window.speech.clone().map_or(0..all, |speech| widened(speech, SPEECH_MARGIN));
    let powers: Vec<f32> = window.samples[start..end].chunks(HOP).map(|frame| dot(frame, frame)).collect();
    let least = SILENT * powers.iter().copied().fold(0.0, f32::max);
    let first = powers.iter().position(|power| *power > least).unwrap_or(0);
    let after = powers.iter().rposition(|power| *power > least).map_or(powers.len(), |last| last + 1);
    widened(start + first * HOP..start + after * HOP, SOUND_MARGIN)
}
