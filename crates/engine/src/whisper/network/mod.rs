//! Whisper's forward pass, and the interface of the back ends that run it.

pub mod features;
pub mod forward;
pub mod mel;
pub mod weights;

use whisperq_model::{Fault, TokenId};

use features::Features;

/// A row's place in a backend's caches.
pub type Slot = usize;

pub trait Backend {
    /// Encodes windows and keeps what the decoder needs of each in its slot.
    fn encode(&mut self, windows: &[(Slot, Features)]) -> Result<(), Fault>;

    /// Does the next part of `encode` for one window, and returns whether that was the last.
    fn encode_part(&mut self, window: &(Slot, Features)) -> Result<bool, Fault> {
        self.encode(std::slice::from_ref(window)).map(|()| true)
    }

    /// Returns, for each feed, the scores for the token after its last.
    fn decode(&mut self, feeds: &[Feed]) -> Result<Vec<Scores>, Fault>;

    /// Feeds runs of tokens in one pass, and returns the alignment heads' scores for each.
    fn prefill(&mut self, prefills: &[Prefill]) -> Result<Vec<HeadScores>, Fault>;

    fn release(&mut self, slot: Slot);

    /// Runs of fewer tokens than this are cheaper fed one a step.
    fn shortest_run(&self) -> usize;

    /// Runs the largest passes that `rows` rows can cause, from the features of a full window.
    fn warm_up(&mut self, _full: &Features, _rows: usize) -> Result<(), Fault> {
        Ok(())
    }

    /// Makes the next step run in a graph of its own size, and not in a larger one that was kept.
    fn fit_next_step(&mut self) {}

    /// The operations in the last step's graph, or 0 without a graph.
    fn step_operations(&self) -> usize {
        0
    }
}

/// For each alignment head, its attention scores: a row of `Prefill::positions` for each token.
pub type HeadScores = Vec<Vec<f32>>;

pub struct Prefill<'a> {
    pub feed: Feed<'a>,
    /// The encoder positions whose attention scores are wanted, from the first on.
    pub positions: usize,
}

#[derive(Clone, Copy)]
pub struct Feed<'a> {
    pub slot: Slot,
    /// Where `tokens` go. Whatever the slot holds from there on is forgotten.
    pub position: usize,
    pub tokens: &'a [TokenId],
    /// The next token opens the transcript, so a blank is suppressed too.
    pub opening: bool,
    /// Sampling needs every text token's logit.
    pub sampling: bool,
}

/// A step's logits, cut down on the device to what the rules need. Suppressed tokens are left out.
#[derive(Debug)]
pub struct Scores {
    pub best_text: TokenId,
    pub best_text_logit: f32,
    /// The log of the summed exponentials of all text logits.
    pub text_total: f32,
    /// The logits from the end token on: controls, languages and times.
    pub special: Vec<f32>,
    /// Empty unless sampling.
    pub text: Vec<f32>,
}
