//! Voice activity from the signal alone, for when there is no trained detector. It prefers false positives, which
//! the speech model then rejects.
//!
//! Speech rises above its surroundings in several bands, however quiet or breathy it is; steady noise
//! does not rise, and a tone rises as one or two lines. `earshot` then rules out clicks and thuds, but
//! cannot decide by itself: it takes pink noise, hum and ringing for a voice, and misses quiet
//! and whispered speech unless the level is raised first.

use std::ops::Range;
use std::sync::{Arc, LazyLock};

use rustfft::num_complex::Complex;
use rustfft::{Fft, FftPlanner};

use crate::level::{amplitude, quantile};
use crate::spectrum::{split_powers, window_pair};

/// Samples in a frame.
pub const HOP: usize = 256;
const SPAN: usize = 2 * HOP;
/// 16 bands of 250 Hz, from 125 Hz.
const BANDS: usize = 16;
const BINS_PER_BAND: usize = 8;
const FIRST_BIN: usize = 4;
/// A band's power in the rounding noise of 16-bit audio.
const ROUNDING: f32 = 1.5e-7;
/// Power is averaged over this many frames on each side.
const SMOOTHING: usize = 2;
/// The floor is the lowest power within about this many frames, 0.65 s.
const REACH: usize = 40;
/// Steady noise almost never exceeds its floor by this factor in two bands at once.
const RISE: f32 = 5.0;
/// A tone's start and end spread over all bands for this many frames.
const SPLASH: usize = SMOOTHING + 3;
/// The shortest word has more rising frames in a row than this.
const MIN_FRAMES: usize = 4;

type Bands = [f32; BANDS];
type Spectrum = [f32; BANDS * BINS_PER_BAND];

pub struct Activity {
    /// Each frame's power in the bands of speech.
    pub levels: Vec<f32>,
    pub voiced: Vec<bool>,
}

impl Activity {
    /// Stretches that are `gap` frames apart are judged separately.
    pub fn of(samples: &[f32], gap: usize) -> Self {
        let (bands, tones): (Vec<Bands>, Vec<Option<usize>>) =
            spectra(samples).map(|power| (by_band(&power), tone(&power))).unzip();
        let smooth: Vec<Bands> =
            (0..bands.len()).map(|at| mean(&bands[around(at, SMOOTHING, bands.len())])).collect();
        let lows: Vec<Bands> = smooth.chunks(8).map(lowest).collect();
        let floors: Vec<Bands> =
            (0..lows.len()).map(|at| lowest(&lows[around(at, REACH / 8, lows.len())])).collect();
        // Smoothing alone would stretch a click to the length of a word.
        let rises = |at: usize, band: usize| {
            smooth[at][band].min(2.0 * bands[at][band]) > RISE * (floors[at / 8][band] + ROUNDING)
        };

        let mut voiced: Vec<bool> =
            (0..bands.len()).map(|at| (0..BANDS).filter(|band| rises(at, *band)).count() >= 2).collect();
        // A tone that is always there is part of the floor, and speech may lie under it.
        for at in (0..bands.len()).filter(|at| tones[*at].is_some_and(|band| rises(*at, band))) {
            voiced[around(at, SPLASH, bands.len())].fill(false);
        }
        for run in stretches(&voiced, 1).into_iter().filter(|run| run.len() < MIN_FRAMES) {
            voiced[run].fill(false);
        }
        for stretch in stretches(&voiced, gap) {
            if !sounds_human(samples, &voiced, stretch.clone()) {
                voiced[stretch].fill(false);
            }
        }
        Self { levels: bands.iter().map(|frame| frame.iter().sum()).collect(), voiced }
    }

    /// Marks every frame as voiced.
    pub fn assumed(samples: &[f32]) -> Self {
        let levels = levels(samples);
        Self { voiced: vec![true; levels.len()], levels }
    }

    /// The peak that the louder voiced frames reach. A few clicks do not count.
    pub fn loudness(&self, samples: &[f32]) -> Option<f32> {
        let frames = samples.chunks(HOP).zip(&self.voiced).filter(|(_, voiced)| **voiced);
        quantile(frames.map(|(frame, _)| amplitude(frame)).collect(), 0.9)
    }
}

/// Each frame's power in the bands of speech.
pub fn levels(samples: &[f32]) -> Vec<f32> {
    spectra(samples).map(|power| by_band(&power).iter().sum()).collect()
}

/// The runs of true, joined where fewer than `gap` frames lie between.
pub fn stretches(marks: &[bool], gap: usize) -> Vec<Range<usize>> {
    let mut found: Vec<Range<usize>> = Vec::new();
    for at in (0..marks.len()).filter(|at| marks[*at]) {
        match found.last_mut() {
            Some(last) if at - last.end < gap => last.end = at + 1,
            _ => found.push(at..at + 1),
        }
    }
    found
}

pub fn around(at: usize, reach: usize, length: usize) -> Range<usize> {
    at.saturating_sub(reach)..(at + reach + 1).min(length)
}

fn mean(frames: &[Bands]) -> Bands {
    std::array::from_fn(|band| frames.iter().map(|frame| frame[band]).sum::<f32>() / frames.len() as f32)
}

fn lowest(frames: &[Bands]) -> Bands {
    std::array::from_fn(|band| frames.iter().map(|frame| frame[band]).fold(f32::MAX, f32::min))
}

/// Each frame's power by frequency.
fn spectra(samples: &[f32]) -> impl Iterator<Item = Spectrum> {
    static FFT: LazyLock<Arc<dyn Fft<f32>>> = LazyLock::new(|| FftPlanner::new().plan_fft_forward(SPAN));
    static HANN: LazyLock<[f32; SPAN]> = LazyLock::new(|| {
        std::array::from_fn(|at| (std::f32::consts::PI * at as f32 / SPAN as f32).sin().powi(2))
    });
    let mut values = vec![Complex::default(); SPAN];
    let mut scratch = vec![Complex::default(); FFT.get_inplace_scratch_len()];
    // Frames stay inside the samples, whose ends would otherwise look like silence.
    let frame = |index: usize| {
        &samples[(index * HOP).saturating_sub(HOP / 2).min(samples.len().saturating_sub(SPAN))..]
    };
    let two_frames = move |index: usize| {
        values[samples.len().min(SPAN)..].fill(Complex::default());
        window_pair(&*HANN, frame(index), frame(index + 1), &mut values);
        FFT.process_with_scratch(&mut values, &mut scratch);
        let [mut first, mut second] = [[0.0; _]; 2];
        split_powers(&values, FIRST_BIN, &mut first, &mut second);
        [first, second]
    };
    let count = samples.len().div_ceil(HOP);
    (0..count).step_by(2).flat_map(two_frames).take(count)
}

fn by_band(power: &Spectrum) -> Bands {
    std::array::from_fn(|band| power[band * BINS_PER_BAND..][..BINS_PER_BAND].iter().sum())
}

/// The band of a frame's strongest tone, if the frame is nothing but one or two tones.
fn tone(power: &Spectrum) -> Option<usize> {
    const PURITY: f32 = 0.96;
    // Without this tilt, a hummed or nasal sound would be all fundamental.
    let mut tilted = *power;
    tilted.iter_mut().zip(FIRST_BIN..).for_each(|(power, bin)| *power *= (bin.min(40) as f32).powi(2));
    let total: f32 = tilted.iter().sum();
    let [strongest, _] = [(); 2].map(|()| {
        let top = tilted.iter().copied().fold(0.0, f32::max);
        let line = tilted.iter().position(|power| *power == top).unwrap_or(0);
        tilted[around(line, 2, power.len())].fill(0.0);
        line
    });
    (tilted.iter().sum::<f32>() < (1.0 - PURITY) * total).then_some(strongest / BINS_PER_BAND)
}

/// Stops at the first few voiced frames that the detector accepts, so speech costs next to nothing.
fn sounds_human(samples: &[f32], voiced: &[bool], stretch: Range<usize>) -> bool {
    const WARM_UP: usize = 12;
    let amplitudes: Vec<f32> =
        samples.chunks(HOP).take(stretch.end).skip(stretch.start).map(amplitude).collect();
    let opening = &samples[stretch.start * HOP..samples.len().min((stretch.start + REACH) * HOP)];
    let middle = opening.iter().sum::<f32>() / opening.len() as f32;
    let mut detector = earshot::Detector::default_boxed();
    let frames = samples.chunks_exact(HOP).enumerate().take(stretch.end);
    let accepted = frames.skip(stretch.start.saturating_sub(WARM_UP)).filter(|(at, frame)| {
        let near = &amplitudes[around(at.saturating_sub(stretch.start), REACH, amplitudes.len())];
        let gain = 0.5 / near.iter().copied().fold(1e-5, f32::max);
        let raised: [f32; HOP] =
            std::array::from_fn(|index| ((frame[index] - middle) * gain).clamp(-1.0, 1.0));
        detector.predict_f32(&raised) > 0.5 && voiced[*at]
    });
    accepted.take(2).count() == 2
}
