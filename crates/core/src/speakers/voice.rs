//! A voice as the sum of its pieces' prints, and how alike two voices are.
//!
//! A print is its speaker's true voice plus noise, which is greater for a short piece and on a telephone line. So the cosine
//! of two prints says little by itself. But the prints within a voice show how much of them is noise, and dividing by the
//! rest gives the cosine of the true voices. That is near 1 for one person and at most about 0.7 for two, in any recording.

use ndarray::{Array1, ArrayView1};
use whisperq_model::Piece;

/// The share of a print's power that is voice is usually `CLEAREST * seconds / (seconds + HALF_CLEAR_S)`.
const CLEAREST: f32 = 0.8;
const HALF_CLEAR_S: f32 = 0.55;
/// The usual share counts for as much as one pair of pieces, so that a voice of one piece has a length too.
const PRIOR: f32 = 8.0;
/// No voice is taken to be noisier than this, against the usual.
const LEAST_CLARITY: f32 = 0.3;
/// Nor clearer than this. Prints that agree more are of a sound that is played again, and share their noise.
const MOST_CLARITY: f32 = 1.25;

/// A piece's weight is how much it says of the voice, against its noise.
#[derive(Clone, PartialEq)]
pub struct Voice {
    pub channel: usize,
    /// The weighted prints.
    pub sum: Array1<f32>,
    /// The usual length of the true voice in `sum`.
    pub usual_length: f32,
    /// The squares of the weights, and the usual share of that which is voice.
    pub squares: f32,
    pub usual_squares: f32,
    pub seconds: f32,
}

pub fn weight(piece: &Piece) -> f32 {
    clarity(piece).sqrt() / (1.0 - clarity(piece))
}

fn clarity(piece: &Piece) -> f32 {
    CLEAREST * piece.alone_s / (piece.alone_s + HALF_CLEAR_S)
}

impl Voice {
    pub fn of(piece: &Piece, channel: usize) -> Self {
        let weight = weight(piece);
        Self {
            channel,
            sum: &ArrayView1::from(&piece.print) * weight,
            usual_length: weight * clarity(piece).sqrt(),
            squares: weight * weight,
            usual_squares: weight * weight * clarity(piece),
            seconds: piece.alone_s,
        }
    }

    /// A speaker who has no print yet.
    pub fn unheard(channel: usize) -> Self {
        Self::of(&Piece::default(), channel)
    }

    pub fn is_heard(&self) -> bool {
        !self.sum.is_empty()
    }

    pub fn add(&mut self, other: &Self) {
        self.sum = if self.sum.len() == other.sum.len() { &self.sum + &other.sum } else { other.sum.clone() };
        self.usual_length += other.usual_length;
        self.squares += other.squares;
        self.usual_squares += other.usual_squares;
        self.seconds += other.seconds;
    }

    /// `sum`, scaled so that the true voice in it has a length of 1.
    pub fn direction(&self) -> Array1<f32> {
        let between_pieces = self.sum.dot(&self.sum) - self.squares;
        let usual = self.usual_length.powi(2) - self.usual_squares;
        let clarity = ((between_pieces + PRIOR) / (usual + PRIOR)).clamp(LEAST_CLARITY, MOST_CLARITY);
        &self.sum / (self.usual_length * clarity.sqrt())
    }

    /// The cosine of the true voices, or 0 if one is unheard.
    pub fn likeness(&self, other: &Self) -> f32 {
        if self.sum.len() == other.sum.len() { self.direction().dot(&other.direction()) } else { 0.0 }
    }
}
