//! Finds the other side's echo in one channel of a call.
//!
//! An echo's level follows the other side's at a fixed delay and ratio. A quiet speaker's does not, however
//! faint it is. Only levels are compared, so the line's filtering and codecs do not matter.

use crate::level::quantile;
use crate::vad::{around, stretches};

/// The longest delay in frames, 0.5 s. The other side's levels begin this many frames before a channel's own.
pub const MAX_DELAY: usize = 32;
/// An echo has at most this share of its source's power: -13 dB.
const MAX_GAIN: f32 = 0.05;
/// An echo's level ratios have a median absolute deviation below this. Two speakers' is about 7 dB.
const MAX_SPREAD_DB: f32 = 3.0;
const MIN_FRAMES: usize = 30;
/// A speaker is this many times above what the echo and the line's noise explain.
const MARGIN: f32 = 6.0;

#[derive(Clone, Copy)]
pub struct EchoPath {
    delay: usize,
    gain: f32,
}

impl EchoPath {
    pub fn find(own: &[f32], others: &[f32]) -> Option<Self> {
        let loud = 0.01 * quantile(others.to_vec(), 0.98)?;
        // A few frames can follow the other side by chance.
        let least = MIN_FRAMES.max(others.iter().filter(|level| **level > loud).count() * 2 / 5);
        let fit = |delay: usize| {
            let pairs = own.iter().zip(&others[MAX_DELAY - delay..]);
            let pairs = pairs.filter(|(own, other)| **other > loud && **own > 0.0);
            let ratios = pairs.map(|(own, other)| own / other).filter(|ratio| *ratio < MAX_GAIN);
            let decibels: Vec<f32> = ratios.map(|ratio| 10.0 * ratio.log10()).collect();
            let median = quantile(decibels.clone(), 0.5).filter(|_| decibels.len() >= least)?;
            let spread = quantile(decibels.iter().map(|ratio| (ratio - median).abs()).collect(), 0.5)?;
            Some((spread, Self { delay, gain: 10f32.powf(median / 10.0) }))
        };
        let (spread, path) = (0..=MAX_DELAY).filter_map(fit).min_by(|a, b| a.0.total_cmp(&b.0))?;
        (spread < MAX_SPREAD_DB).then_some(path)
    }

    /// For each of a channel's frames, whether it has echo and no speaker of its own nearby.
    pub fn frames(self, own: &[f32], others: &[f32]) -> Vec<bool> {
        let floor = quantile(own.to_vec(), 0.1).unwrap_or(0.0);
        // A room rings on for a few frames.
        let echo = |at: usize| {
            let sources = &others[around(at + MAX_DELAY - self.delay, 5, others.len())];
            self.gain * sources.iter().copied().fold(0.0, f32::max)
        };
        let speaks: Vec<bool> = (0..own.len()).map(|at| own[at] > MARGIN * (echo(at) + floor)).collect();
        let mut is_echo = vec![false; own.len()];
        for at in (0..own.len()).filter(|at| echo(*at) > floor) {
            is_echo[around(at, 16, own.len())].fill(true);
        }
        let runs = stretches(&speaks, 1).into_iter().filter(|run| run.len() >= 3);
        runs.flatten().for_each(|at| is_echo[around(at, 10, own.len())].fill(false));
        is_echo
    }
}
