//! Parakeet's forward pass, and the interface of the back ends that run it.
//!
//! A back end keeps the encoder's frames and the LSTM's states. Its caller names them by number, and gets back only
//! what the search needs.

pub mod forward;
pub mod weights;

use std::sync::Arc;

use whisperq_model::{Fault, Spectrogram, TokenId};

use super::model::frames::{MAX_FRAMES, halved};
use super::model::vocab::Scripts;

/// A window's place in the back end, from 0. Encoding another window there replaces it.
pub type Slot = usize;

/// The LSTM's states are numbered. This one is all zeros, and each slot has `STATES_PER_SLOT` of those after it.
pub const ZERO_STATE: usize = 0;
pub const STATES_PER_SLOT: usize = 16;

#[derive(Clone, Copy)]
pub struct Encoded {
    pub slot: Slot,
    pub frames: usize,
    pub is_finite: bool,
}

/// The LSTM's latest step on a path: from the state `before`, by `token`, to the state `after`.
#[derive(Clone, Copy)]
pub struct Transition {
    pub before: usize,
    pub token: TokenId,
    pub after: usize,
}

/// One row of the transducer's step.
#[derive(Clone, Copy)]
pub struct Feed {
    pub slot: Slot,
    pub frame: usize,
    pub transition: Transition,
    /// No earlier step has had this transition.
    pub is_new: bool,
    pub suppressed: Scripts,
    /// Whether `Scores::logprobs` is wanted.
    pub has_keywords: bool,
}

/// The joint network's choice for one row.
pub struct Scores {
    pub token: TokenId,
    pub logprob: f32,
    /// Index into `Config::durations`.
    pub duration: usize,
    /// For every token, or empty.
    pub logprobs: Vec<f32>,
}

pub trait Backend {
    fn encode(&mut self, windows: &[(Slot, Arc<Spectrogram>)]) -> Result<Vec<Encoded>, Fault>;

    /// Does one part of `encode`. Parts count from 0. Only the last uses the slots, and returns the result.
    fn encode_part(
        &mut self,
        windows: &[(Slot, Arc<Spectrogram>)],
        _part: usize,
    ) -> Result<Option<Vec<Encoded>>, Fault> {
        self.encode(windows).map(Some)
    }

    /// A copy of a window's frames, each as wide as the joint network.
    fn frames(&self, window: Encoded) -> Vec<f32>;

    /// Says that the next step is the first of a decode.
    fn begin_decode(&mut self) {}

    fn step(&mut self, feeds: &[Feed]) -> Result<Vec<Scores>, Fault>;

    /// The most frames that `encode` needs memory for at once.
    fn pass_frames(&self) -> usize {
        MAX_FRAMES
    }

    /// The operations in the last step's graph.
    fn step_operations(&self) -> usize {
        0
    }
}

/// The first of a slot's states, which is also the number of states before it.
pub fn first_state(slot: Slot) -> usize {
    ZERO_STATE + 1 + slot * STATES_PER_SLOT
}

pub fn encoded_frames(spectrogram: &Spectrogram) -> usize {
    halved(spectrogram.frames(), 3)
}
