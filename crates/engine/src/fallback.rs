//! How an engine asks whether a decode will do. It decodes again by itself, because it still holds the
//! encoder's output, but the rules are its caller's.

use crate::{Hypothesis, Window};

pub trait FallbackPolicy: Sync {
    /// Whether to cut off a decode that has written this many tokens.
    fn is_runaway(&self, window: &Window, tokens: usize, compression_ratio: &dyn Fn() -> f32) -> bool;

    /// What follows the latest of a window's decodes, each of which has its `DecodeStats`.
    fn after(&self, window: &Window, attempts: &[Hypothesis]) -> Fallback;

    /// Asked by an engine that has no ladder: whether a hypothesis is as good as none.
    fn has_failed(&self, _window: &Window, _hypothesis: &Hypothesis) -> bool {
        false
    }

    /// The fewest samples that get a window of their own when the model stops early.
    fn shortest_rest(&self) -> usize;

    /// Asked by an engine for which `no_speech_prob` costs a second encoding.
    fn needs_no_speech_prob(&self, window: &Window, hypothesis: &Hypothesis) -> bool;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fallback {
    /// End with the attempt at this index.
    Keep(usize),
    WithTimestamps,
    /// If this attempt is kept, its tokens are timed by alignment.
    WithoutTimestamps,
    /// For this attempt and all after it.
    WithoutPrompt,
    /// Encode the window again without folding its padding.
    Unfolded,
    Temperature(f32),
}
