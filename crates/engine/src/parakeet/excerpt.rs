//! The part of a window that the model is given.
//!
//! Features are normalised over the window, so silence around a word or two distorts them, and the model then
//! writes nothing or drifts into another language. The model does best on such speech with the silence cut
//! off, and failing that, with the speech repeated.
//!
//! Longer speech has its pauses shortened, which spares the encoder their frames. A retry has them whole.

use std::borrow::Cow;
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
/// The least that is kept of a silence, which begins about 0.1 s after the speech. With less, the model writes a sentence's
/// last word earlier and ends fewer sentences, as word times on `english/` show.
const KEPT_AFTER_SPEECH: usize = 8 * HOP;
const KEPT_BEFORE_SPEECH: usize = 16 * HOP;
/// Samples between the two copies of repeated speech.
const PAUSE: usize = 3 * FRAME_SAMPLES;

#[derive(PartialEq)]
pub struct Excerpt {
    pub range: Range<usize>,
    /// The frames that are left out, counted from the start of `range`.
    cuts: Vec<Range<usize>>,
    twice: bool,
}

impl Excerpt {
    /// Only whole frames are left out of longer speech, so its words keep the times that they would have had.
    pub fn first(window: &Window) -> Self {
        // A spectrogram that came with the window spares the inference thread a pass over long speech.
        let may_be_brief = window.spectrogram.as_ref().is_none_or(|given| given.samples <= BRIEF);
        if let Some(range) = may_be_brief.then(|| trimmed(window)).filter(|range| range.len() <= BRIEF) {
            return Self { range, cuts: Vec::new(), twice: false };
        }
        let length = window.samples.len();
        let cut = |pause: &Range<usize>| {
            let start = if pause.start == 0 { 0 } else { pause.start + KEPT_AFTER_SPEECH };
            let end = if pause.end >= length { length } else { pause.end.saturating_sub(KEPT_BEFORE_SPEECH) };
            Some(start.div_ceil(FRAME_SAMPLES)..end / FRAME_SAMPLES).filter(|cut| !cut.is_empty())
        };
        Self { range: 0..length, cuts: window.silences.iter().filter_map(cut).collect(), twice: false }
    }

    pub fn second(window: &Window) -> Self {
        let range = trimmed(window);
        Self { twice: range.len() <= BRIEF, range, cuts: Vec::new() }
    }

    pub fn is_brief(&self) -> bool {
        self.range.len() <= BRIEF
    }

    pub fn samples<'a>(&self, window: &'a Window) -> Cow<'a, [f32]> {
        let whole = &window.samples[self.range.clone()];
        if self.cuts.is_empty() && !self.twice {
            return whole.into();
        }
        let mut samples = Vec::with_capacity(whole.len());
        let mut from = 0;
        for cut in &self.cuts {
            samples.extend_from_slice(&whole[from..cut.start * FRAME_SAMPLES]);
            from = cut.end * FRAME_SAMPLES;
        }
        samples.extend_from_slice(&whole[from..]);
        if self.twice {
            // Faint noise, because zeros would lie far below all else in the spectrogram.
            let level = samples.iter().fold(0.0, |peak, sample| sample.abs().max(peak)) / 100.0;
            let mut random = fastrand::Rng::with_seed(0);
            samples.resize_with(self.period(), || (random.f32() - 0.5) * level);
            samples.extend_from_within(..self.range.len());
        }
        samples.into()
    }

    /// Makes the frames of emissions count from the start of `range`, as if nothing had been left out or repeated.
    pub fn place(&self, mut emissions: Vec<Emission>) -> Vec<Emission> {
        for cut in &self.cuts {
            let mut first = emissions.partition_point(|emission| emission.frame < cut.start);
            // A word may be begun early, and its pieces stay together.
            while first > 0
                && emissions.get(first).is_some_and(|it| it.text.starts_with(char::is_alphanumeric))
            {
                first -= 1;
            }
            for emission in &mut emissions[first..] {
                emission.frame += cut.len();
            }
        }
        if self.twice { self.surer_copy(emissions) } else { emissions }
    }

    fn surer_copy(&self, mut emissions: Vec<Emission>) -> Vec<Emission> {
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
    fn silences_are_shortened_by_whole_frames_and_times_are_mapped_back() {
        let frames = |range: Range<usize>| range.start * FRAME_SAMPLES..range.end * FRAME_SAMPLES;
        // Each sample is the number of its frame, from 1000 on.
        let samples = frames(0..100).map(|at| (1000 + at / FRAME_SAMPLES) as f32).collect();
        let silences = [0..10, 20..23, 40..60, 90..100].map(frames).into();
        let window = Window { silences, ..Window::plain(samples) };
        let excerpt = Excerpt::first(&window);
        let kept: Vec<usize> =
            excerpt.samples(&window).chunks(FRAME_SAMPLES).map(|frame| frame[0] as usize - 1000).collect();
        assert!(kept.iter().copied().eq((8..41).chain(58..91)));
        let word = |frame| Emission { token: 0, text: " a".into(), frame, duration: 1, probability: 1.0 };
        let placed = excerpt.place((0..kept.len()).map(word).collect());
        assert!(placed.iter().map(|emission| emission.frame).eq(kept));
        let split = vec![word(20), word(32), Emission { text: "b".into(), ..word(33) }];
        assert!(excerpt.place(split).iter().map(|emission| emission.frame).eq([28, 57, 58]));
        assert_eq!(*Excerpt::second(&window).samples(&window), *window.samples);
    }

    #[test]
    fn only_brief_speech_is_trimmed_at_first_and_then_heard_twice() {
        let brief = sound_between_silences(1);
        let long = sound_between_silences(5);
        assert_eq!(Excerpt::first(&brief).range, 8000 - SOUND_MARGIN..24_000 + SOUND_MARGIN);
        assert_eq!(*Excerpt::first(&long).samples(&long), *long.samples);
        assert_eq!(Excerpt::second(&long).samples(&long).len(), 80_000 + 2 * SOUND_MARGIN);
        let marked = Window { speech: Some(16_000..20_000), ..long };
        assert_eq!(
            Excerpt::first(&marked).range,
            16_000 - SPEECH_MARGIN - SOUND_MARGIN..24_000 + SOUND_MARGIN
        );

        let twice = Excerpt::second(&brief);
        let once = Excerpt::first(&brief).samples(&brief);
        let samples = twice.samples(&brief);
        assert!(samples.starts_with(&once) && samples[twice.period()..] == *once);
        let word =
            |frame, probability| Emission { token: 0, text: " a".into(), frame, duration: 1, probability };
        let chosen = |emissions| twice.place(emissions).iter().map(|it| it.frame).collect::<Vec<_>>();
        let period = twice.period() / FRAME_SAMPLES;
        assert_eq!(chosen(vec![word(2, 0.9), word(period + 3, 0.5)]), [2]);
        assert_eq!(chosen(vec![word(2, 0.4), word(period + 3, 0.5)]), [3]);
        assert_eq!(chosen(vec![word(period + 3, 0.1)]), [3]);
    }
}
