//! Cuts a stream of samples into windows, at pauses.

use crate::protocol::SAMPLE_RATE;

const FRAME: usize = SAMPLE_RATE / 100;
/// A cut goes in the middle of the quietest stretch of this many frames.
const PAUSE: usize = 30;
/// Below the smallest step of 16-bit audio.
const SILENT: f32 = 2e-5;

pub struct Piece {
    /// In samples from the start of the audio.
    pub offset: usize,
    /// Empty if the window is silent.
    pub samples: Vec<f32>,
}

pub struct Cutter {
    window: usize,
    offset: usize,
    pending: Vec<f32>,
}

impl Cutter {
    pub fn new(window: usize) -> Self {
        Self { window, offset: 0, pending: Vec::new() }
    }

    pub fn push(&mut self, samples: &[f32]) {
        self.pending.extend_from_slice(samples);
    }

    /// `None` until more is pushed, or for good if the stream has `ended`.
    pub fn next(&mut self, ended: bool) -> Option<Piece> {
        let length = match self.pending.len() {
            length if length > self.window => quietest(&self.pending[..self.window]),
            length if length > 0 && ended => length,
            _ => return None,
        };
        let mut piece = Piece { offset: self.offset, samples: self.pending.drain(..length).collect() };
        self.offset += length;
        if ended {
            self.pending.shrink_to_fit();
        }
        match piece.samples.iter().fold(0f32, |peak, sample| peak.max(sample.abs())) {
            peak if peak <= SILENT => piece.samples = Vec::new(),
            peak if peak > 1.0 => piece.samples.iter_mut().for_each(|sample| *sample /= peak),
            _ => {}
        }
        Some(piece)
    }
}

/// Looks in the last two fifths of the window.
fn quietest(window: &[f32]) -> usize {
    let energies: Vec<f32> =
        window.chunks_exact(FRAME).map(|frame| frame.iter().map(|sample| sample * sample).sum()).collect();
    let stretches = energies.windows(PAUSE).map(|stretch| stretch.iter().sum::<f32>()).enumerate();
    let best = stretches.skip(energies.len() * 3 / 5).rev().min_by(|a, b| a.1.total_cmp(&b.1));
    best.map_or(window.len(), |(first, _)| (first + PAUSE / 2) * FRAME)
}
