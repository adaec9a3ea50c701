//! Cuts a stream of samples into windows: around long silences, at pauses, and with an overlap where
//! speech has none.

use std::ops::Range;
use std::sync::Arc;

use super::voice::{Activity, HOP, quantile, stretches, swing};
use crate::protocol::{SAMPLE_RATE, seconds};

const FRAMES_PER_SECOND: usize = SAMPLE_RATE / HOP;
/// Kept on both sides of a voice.
const MARGIN: usize = SAMPLE_RATE * 4 / 10;
/// Less silence than this, beyond the margin, is not worth a cut.
const SCRAP: usize = SAMPLE_RATE;
/// Heard beyond a window's end, to see how speech goes on.
const LOOKAHEAD: usize = 3 * SAMPLE_RATE;
const OVERLAP: usize = 4 * SAMPLE_RATE;
/// A pause has this many frames, 160 ms, which no gap inside a word has.
const PAUSE: usize = 10;
/// Its power is under this share of the speech's.
const QUIET: f32 = 0.01;
/// Below the smallest step of 16-bit audio.
const SILENT: f32 = 1e-5;

#[derive(Clone, Copy)]
pub struct Cutting {
    pub window_s: f64,
    /// Each channel is cut apart.
    pub split: bool,
    pub detect_voice: bool,
    /// Whether windows may overlap. Two translations of one stretch cannot be matched.
    pub overlap: bool,
}

#[derive(Default)]
pub struct Piece {
    pub channel: usize,
    /// In samples from the start of the audio.
    pub offset: usize,
    pub end: usize,
    /// Empty for a stretch without a voice.
    pub samples: Arc<[f32]>,
    /// By frame.
    pub voiced: Vec<bool>,
    /// In seconds from the start of the audio.
    pub pauses: Vec<Range<f64>>,
    /// It shares samples with a neighbour.
    pub overlaps: bool,
    /// No later piece of any channel starts before this sample.
    pub settled: usize,
    pub is_last: bool,
}

impl Piece {
    /// The seconds in which there may be a voice, among these of its samples.
    pub fn voice_in(&self, span: Range<usize>) -> f64 {
        let frames = self.voiced.iter().take(span.end.div_ceil(HOP)).skip(span.start / HOP);
        seconds(HOP * frames.filter(|voiced| **voiced).count())
    }
}

pub struct Cutter {
    cutting: Cutting,
    channel: usize,
    offset: usize,
    /// Where the latest window ended.
    covered: usize,
    pending: Vec<f32>,
    /// The sum of the other channels over the same samples, once there are any.
    others: Vec<f32>,
}

impl Cutter {
    pub fn new(cutting: Cutting, channel: usize, offset: usize) -> Self {
        Self { cutting, channel, offset, covered: offset, pending: Vec::new(), others: Vec::new() }
    }

    pub fn offset(&self) -> usize {
        self.offset
    }

    pub fn is_empty(&self) -> bool {
        self.pending.is_empty()
    }

    /// Takes its own channel's samples from among all.
    pub fn push(&mut self, channels: &[Vec<f32>]) {
        let held = self.pending.len();
        self.pending.extend_from_slice(&channels[self.channel]);
        for (_, samples) in channels.iter().enumerate().filter(|(channel, _)| *channel != self.channel) {
            self.others.resize(self.pending.len(), 0.0);
            self.others[held..].iter_mut().zip(samples).for_each(|(sum, sample)| *sum += sample);
        }
    }

    /// `None` until more is pushed, or for good if the stream has `ended`.
    pub fn next(&mut self, ended: bool) -> Option<Piece> {
        let window = (self.cutting.window_s * SAMPLE_RATE as f64) as usize;
        if self.pending.is_empty() || (self.pending.len() < window + LOOKAHEAD && !ended) {
            return None;
        }
        let seen = &self.pending[..self.pending.len().min(window + LOOKAHEAD)];
        // The turns of a call are short, and must not run together across the other side's.
        let gap = FRAMES_PER_SECOND * if self.cutting.split { 1 } else { 2 };
        let mut activity =
            if self.cutting.detect_voice { Activity::of(seen, gap) } else { Activity::assumed(seen) };
        if self.cutting.detect_voice && !self.others.is_empty() {
            activity.discount_leaks(&self.others[..seen.len()]);
        }
        let voice = stretches(&activity.voiced, gap).into_iter().next();
        let voice =
            voice.map(|frames| (frames.start * HOP).saturating_sub(MARGIN)..frames.end * HOP + MARGIN);

        let mut piece = Piece { channel: self.channel, offset: self.offset, ..Piece::default() };
        let (length, shared) = match voice {
            None if seen.len() < window + LOOKAHEAD => (seen.len(), None),
            None => (window + LOOKAHEAD - SCRAP, None),
            Some(voice) if voice.start >= SCRAP.min(window / 2) => (voice.start, None),
            Some(voice) if seen.len() <= window.min(voice.end + SCRAP) => (seen.len(), Some(0)),
            Some(voice) if voice.end <= window => (voice.end, Some(0)),
            Some(_) => match pause(&activity.levels[..window / HOP]) {
                Err(_) if self.cutting.overlap => (window, Some(OVERLAP.min(window / 3))),
                Ok(at) | Err(at) => (at * HOP, Some(0)),
            },
        };
        let samples = &seen[..length];
        if let Some(shared) = shared.filter(|_| samples.iter().any(|sample| sample.abs() > SILENT)) {
            let frames = length.div_ceil(HOP);
            let time = |frame: usize| seconds(self.offset + frame * HOP);
            piece.samples = audible(samples, activity.loudness(samples).unwrap_or(swing(samples)));
            piece.voiced = activity.voiced[..frames].to_vec();
            piece.pauses =
                pauses(&activity, frames).map(|pause| time(pause.start)..time(pause.end)).collect();
            piece.overlaps = shared > 0 || self.offset < self.covered;
            self.covered = self.offset + length;
        }
        piece.end = self.offset + length;
        let advance = length - shared.unwrap_or(0);
        self.offset += advance;
        self.pending.drain(..advance);
        self.others.drain(..advance.min(self.others.len()));
        if ended {
            self.pending.shrink_to_fit();
            self.others.shrink_to_fit();
        }
        Some(piece)
    }
}

/// The frame at which to cut, in the last two fifths of the window: the middle of the quietest
/// stretch, the longer the better. It is an error if that is no pause.
fn pause(levels: &[f32]) -> Result<usize, usize> {
    let loud = quantile(levels.to_vec(), 0.8).unwrap_or(0.0);
    let mut quietest = levels.len();
    for length in [3 * PAUSE, 2 * PAUSE, PAUSE] {
        let stretches = levels.windows(length).map(|stretch| stretch.iter().sum::<f32>()).enumerate();
        if let Some((first, power)) =
            stretches.skip(levels.len() * 3 / 5).rev().min_by(|a, b| a.1.total_cmp(&b.1))
        {
            quietest = first + length / 2;
            if power <= QUIET * loud * length as f32 {
                return Ok(quietest);
            }
        }
    }
    Err(quietest)
}

fn pauses(activity: &Activity, frames: usize) -> impl Iterator<Item = Range<usize>> {
    let levels = &activity.levels[..frames];
    let loud = quantile(levels.to_vec(), 0.9).unwrap_or(0.0);
    let is_quiet =
        |(level, voiced): (&f32, &bool)| *level < loud * if *voiced { QUIET / 30.0 } else { 10.0 * QUIET };
    let quiet: Vec<bool> = levels.iter().zip(&activity.voiced).map(is_quiet).collect();
    stretches(&quiet, 1).into_iter().filter(|pause| pause.len() >= PAUSE)
}

/// Whisper's features follow the level, and it was trained on audio of ordinary loudness.
fn audible(samples: &[f32], loudness: f32) -> Arc<[f32]> {
    if (0.03..=1.5).contains(&loudness) || loudness == 0.0 {
        return samples.iter().map(|sample| sample.clamp(-1.0, 1.0)).collect();
    }
    let middle = (samples.iter().copied().map(f64::from).sum::<f64>() / samples.len() as f64) as f32;
    samples.iter().map(|sample| ((sample - middle) * 0.2 / loudness).clamp(-1.0, 1.0)).collect()
}
