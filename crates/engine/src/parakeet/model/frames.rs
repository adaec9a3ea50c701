//! Lengths in frames, before and after the subsampling.

use whisperq_model::HOP;

/// Samples in one of the encoder's frames.
pub const FRAME_SAMPLES: usize = 8 * HOP;
/// The encoder's frames in the longest window, rounded up as the kernels and graphs need it.
pub const MAX_FRAMES: usize = 384;

pub fn mel_frames(samples: usize) -> usize {
    (samples / HOP).max(1)
}

/// A length in time or frequency, after `times` of the subsampling's three convolutions.
pub fn halved(length: usize, times: u32) -> usize {
    length.div_ceil(1 << times)
}

/// The three of `count` rows that lie under a row of one of those convolutions.
pub fn under(row: usize, count: usize) -> [Option<usize>; 3] {
    [0, 1, 2].map(|tap| (2 * row + tap).checked_sub(1).filter(|row| *row < count))
}
