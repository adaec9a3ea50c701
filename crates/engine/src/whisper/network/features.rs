//! The encoder's input for one window, with its padding folded.
//!
//! Whisper expects 30 s, and small models loop if the padding is cut off. So of each run of padded
//! positions one is kept, and attention weighs it as the whole run.

use std::ops::Range;
use std::sync::Arc;

use whisperq_model::Spectrogram;
use whisperq_protocol::language::Language;

use super::mel::{FRAMES, row_of, sounding_frames};
use crate::whisper::model::{Dims, POSITIONS, WINDOW_SAMPLES};

/// Positions after the sound that are all kept.
const MARGIN: usize = 64;
const RUN: usize = 16;

/// Which windows are folded.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Folding {
    Never,
    /// Windows that need no language detection.
    LanguageGiven,
    Always,
}

impl Folding {
    /// Without a setting, the choice follows the measurements in docs/performance.md.
    pub fn new(setting: Option<bool>, dims: &Dims) -> Self {
        match (setting, dims.width, dims.encoder_layers) {
            (Some(true), ..) | (None, 384, 4) | (None, 512, 6) | (None, 768, 12) => Self::Always,
            // Folded, turbo writes the right words but takes other languages for English, and is sure of it.
            (None, ..) if *dims == Dims::TURBO => Self::LanguageGiven,
            _ => Self::Never,
        }
    }

    pub fn applies(self, language: Option<Language>) -> bool {
        self == Self::Always || (self == Self::LanguageGiven && language.is_some())
    }
}

#[derive(Clone)]
pub struct Features {
    pub spectrogram: Arc<Spectrogram>,
    /// For each result of the first convolution, the spectrogram's rows under its three taps.
    pub frames: Vec<[usize; 3]>,
    /// For each position, the rows of `frames` under the second convolution's three taps.
    /// `None` lies before the window and reads as zeros.
    pub taps: Vec<[Option<usize>; 3]>,
    /// Each position's index among the 1,500, for its embedding.
    pub position_ids: Vec<usize>,
    /// Added to the attention scores for each position: the log of how many it stands for.
    pub bias: Vec<f32>,
}

/// For each position that is kept, the run that it stands for.
pub fn positions(samples: usize, fold: bool) -> impl ExactSizeIterator<Item = Range<usize>> {
    let sounding = samples.div_ceil(WINDOW_SAMPLES / POSITIONS);
    let whole = if fold { (sounding + MARGIN).min(POSITIONS) } else { POSITIONS };
    (0..whole + (POSITIONS - whole).div_ceil(RUN)).map(move |index| match index.checked_sub(whole) {
        None => index..index + 1,
        Some(run) => whole + run * RUN..(whole + (run + 1) * RUN).min(POSITIONS),
    })
}

impl Features {
    pub fn new(spectrogram: Arc<Spectrogram>, fold: bool) -> Self {
        // From this frame on, the first convolution sees only padding and gives one result, except
        // in the window's last frame, which has zeros to its right.
        let constant = (sounding_frames(&spectrogram) + 1).min(FRAMES - 2);
        let around = |centre: usize| {
            [centre.wrapping_sub(1), centre, centre + 1].map(|frame| row_of(&spectrogram, frame))
        };
        let frames = (0..=constant).chain([FRAMES - 1]).map(around).collect();
        let row = |frame: usize| if frame == FRAMES - 1 { constant + 1 } else { frame.min(constant) };
        let runs = positions(spectrogram.samples, fold);
        let (position_ids, bias): (Vec<usize>, _) =
            runs.map(|run| (run.start + run.len() / 2, (run.len() as f32).ln())).unzip();
        let taps = |id: &usize| {
            [(2 * id).checked_sub(1), Some(2 * id), Some(2 * id + 1)].map(|frame| frame.map(row))
        };
        Self { spectrogram, frames, taps: position_ids.iter().map(taps).collect(), position_ids, bias }
    }

    pub fn len(&self) -> usize {
        self.position_ids.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn auto_folds_only_where_it_was_measured_to_do_no_harm() {
        assert_eq!(Folding::new(None, crate::whisper::Model::tiny().dims()), Folding::Always);
        assert_eq!(Folding::new(None, &Dims::TURBO), Folding::LanguageGiven);
        assert_eq!(Folding::new(None, &Dims::LARGE_V3), Folding::Never);
        assert_eq!(Folding::new(Some(true), &Dims::TURBO), Folding::Always);
        assert_eq!(Folding::new(Some(false), &Dims::TURBO), Folding::Never);
    }

    #[test]
    fn folded_positions_stand_for_the_whole_window() {
        for samples in (0..=WINDOW_SAMPLES).step_by(1999).chain([WINDOW_SAMPLES]) {
            let runs: Vec<_> = positions(samples, true).collect();
            assert!(runs.iter().cloned().flatten().eq(0..POSITIONS));
            assert!(runs.iter().take(samples / 320 + MARGIN).all(|run| run.len() == 1));
            assert_eq!(positions(samples, false).len(), POSITIONS);
        }
        assert_eq!(positions(160_000, true).len(), 500 + 64 + 59);
    }
}
