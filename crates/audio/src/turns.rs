//! Evens out the levels of speakers' turns in a window. A model passes over a voice that is far quieter than those
//! around it, such as the far side of a call.

use std::ops::Range;

use crate::level::{amplitude, quantile};
use crate::vad::{HOP, around, stretches};

/// A turn is quiet if it stays under this share of the window's loudness, -16 dB. Soft words within a sentence
/// reach more.
const QUIET: f32 = 0.16;
/// A turn has a voice in at least this many frames, 0.8 s. The fading end of a sentence has fewer.
const MIN_VOICE: usize = 50;
/// The gain rises and falls over this many frames, and stays as far from louder sound.
const RAMP: usize = 4;
const MAX_GAIN: f32 = 50.0;

/// `voiced` is by frame, and `loudness` is the peak that the louder voiced frames reach. Returns the samples of
/// each turn that was raised.
pub fn raise_quiet_turns(samples: &mut [f32], voiced: &[bool], loudness: f32) -> Vec<Range<usize>> {
    let mut raised = Vec::new();
    let peaks: Vec<f32> = samples.chunks(HOP).map(amplitude).collect();
    let is_quiet =
        |at: usize| peaks[around(at, RAMP, peaks.len())].iter().all(|peak| *peak < QUIET * loudness);
    for turn in stretches(&(0..peaks.len()).map(is_quiet).collect::<Vec<_>>(), 1) {
        let voice: Vec<f32> = turn.clone().filter(|at| voiced[*at]).map(|at| peaks[at]).collect();
        let is_long = voice.len() >= MIN_VOICE;
        let Some(own) = quantile(voice, 0.9).filter(|_| is_long) else { continue };
        let gain = (0.7 * loudness / own).min(MAX_GAIN);
        let end = samples.len().min(turn.end * HOP);
        let quiet = &mut samples[turn.start * HOP..end];
        let length = quiet.len();
        let middle = quiet.iter().sum::<f32>() / quiet.len() as f32;
        for (at, sample) in quiet.iter_mut().enumerate() {
            let ramp = (at.min(length - at) as f32 / (RAMP * HOP) as f32).min(1.0);
            *sample += (*sample - middle) * (gain - 1.0) * ramp;
        }
        raised.push(turn.start * HOP..end);
    }
    raised
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quiet_voice_is_raised_and_quiet_sound_without_one_is_not() {
        let tone = |level: f32| (0..100 * HOP).map(move |at| level * (at as f32).sin());
        let mut samples: Vec<f32> = [0.5, 0.02, 0.5, 0.02, 0.2].into_iter().flat_map(tone).collect();
        let voiced: Vec<bool> = (0..500).map(|frame| frame / 100 != 3).collect();
        assert_eq!(raise_quiet_turns(&mut samples, &voiced, 0.5), vec![104 * HOP..196 * HOP; 1]);
        let peaks = samples.chunks(100 * HOP).map(|turn| (100.0 * amplitude(turn)).round());
        assert_eq!(peaks.collect::<Vec<_>>(), [50.0, 35.0, 50.0, 2.0, 20.0]);
    }
}
