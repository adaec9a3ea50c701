//! The part of a window that the model is given.
//!
//! Features are normalised over the window, so silence around a word or two distorts them, and the model then
//! writes nothing or drifts into another language. The model does best on such speech with the silence cut
//! off, and failing that, with the speech repeated.

use std::ops::Range;

use whisperq_model::{HOP, Window};
use whisperq_protocol::SAMPLE_RATE;

use super::model::frames::FRAME_SAMPLES;
use super::search::Emission;
use crate::ops::tensor::dot;

/// Speech of up to this many samples is brief.
const BRIEF: usize = 4 * SAMPLE_RATE;
/// Frames with less than this share of the loudest one's power, -45 dB, are silent.
const SILENT: f32 = 3e-5;
/// Kept beyond the first and the last sound, and beyond what the detector marks as speech.
const SOUND_MARGIN: usize = 3 * HOP;
const SPEECH_MARGIN: usize = 25 * HOP;
/// Samples between the two copies of repeated speech.
const PAUSE: usize = 3 * FRAME_SAMPLES;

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

    /// Whether the excerpt is the unchanged window.
    pub fn is_whole(&self, window: &Window) -> bool {
        !self.twice && self.range.len() == window.samples.len()
    }

    pub fn is_brief(&self) -> bool {
        self.range.len() <= BRIEF
    }

    /// `None` if the excerpt is the unchanged window.
    pub fn samples(&self, window: &Window) -> Option<Vec<f32>> {
        if self.is_whole(window) {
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

    /// For repeated speech, keeps the copy that the model is surer of. Frames count from the start of `range`.
    pub fn choose(&self, mut emissions: Vec<Emission>) -> Vec<Emission> {
        if !self.twice {
            return emissions;
        }
        let period = self.period() / FRAME_SAMPLES;
        let middle = (self.period() - PAUSE) / FRAME_SAMPLES;
        let split = emissions.iter().position(|it| it.frame >= middle && it.text.starts_with(' '));
        let mut second = emissions.split_off(split.unwrap_or(emissions.len()));
        second.iter_mut().for_each(|emission| emission.frame = emission.frame.saturating_sub(period));
        let confidence = |copy: &[Emission]| {
            copy.iter().map(|emission| emission.probability).sum::<f32>() / copy.len().max(1) as f32
        };
        if confidence(&second) > confidence(&emissions) { second } else { emissions }
    }

    fn period(&self) -> usize {
        self.range.len().next_multiple_of(FRAME_SAMPLES) + PAUSE
    }
}

fn trimmed(window: &Window) -> Range<usize> {
    let all = window.samples.len();
    let widened =
        |range: Range<usize>, margin: usize| range.start.saturating_sub(margin)..all.min(range.end + margin);
    let Range { start, end } = window.speech.clone().map_or(0..all, |speech| widened(speech, SPEECH_MARGIN));
    let powers: Vec<f32> = window.samples[start..end].chunks(HOP).map(|frame| dot(frame, frame)).collect();
    let threshold = SILENT * powers.iter().copied().fold(0.0, f32::max);
    let first = powers.iter().position(|power| *power > threshold).unwrap_or(0);
    let after = powers.iter().rposition(|power| *power > threshold).map_or(powers.len(), |last| last + 1);
    widened(start + first * HOP..start + after * HOP, SOUND_MARGIN)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sound_between_silences(seconds: usize) -> Window {
        Window::plain([vec![0.0; 8000], vec![0.1; seconds * SAMPLE_RATE], vec![1e-5; 8000]].concat())
    }

    #[test]
    fn only_brief_speech_is_trimmed_at_first_and_then_heard_twice() {
        let brief = sound_between_silences(1);
        let long = sound_between_silences(5);
        assert_eq!(Excerpt::first(&brief).range, 8000 - SOUND_MARGIN..24_000 + SOUND_MARGIN);
        assert_eq!(Excerpt::first(&long).samples(&long), None);
        assert_eq!(Excerpt::second(&long).samples(&long).unwrap().len(), 80_000 + 2 * SOUND_MARGIN);
        let marked = Window { speech: Some(16_000..20_000), ..long };
        assert_eq!(
            Excerpt::first(&marked).range,
            16_000 - SPEECH_MARGIN - SOUND_MARGIN..24_000 + SOUND_MARGIN
        );

        let twice = Excerpt::second(&brief);
        let once = Excerpt::first(&brief).samples(&brief).unwrap();
        let samples = twice.samples(&brief).unwrap();
        assert!(samples.starts_with(&once) && samples[twice.period()..] == once);
        let word =
            |frame, probability| Emission { token: 0, text: " a".into(), frame, duration: 1, probability };
        let chosen = |emissions| twice.choose(emissions).iter().map(|it| it.frame).collect::<Vec<_>>();
        let period = twice.period() / FRAME_SAMPLES;
        assert_eq!(chosen(vec![word(2, 0.9), word(period + 3, 0.5)]), [2]);
        assert_eq!(chosen(vec![word(2, 0.4), word(period + 3, 0.5)]), [3]);
        assert_eq!(chosen(vec![word(period + 3, 0.1)]), [3]);
    }
}
