//! The model on its device, and how shapes are rounded there.

use std::sync::Arc;

use super::cache::Caches;
use super::upload::Parameters;
use crate::ggml::Device;
use crate::ops::graph::{TILE, Target};
use crate::whisper::model::Model;
use crate::whisper::network::Feed;

/// What the graphs are built from.
pub struct Net {
    pub model: Arc<Model>,
    pub device: Device,
    /// Whether shapes are rounded as a GPU needs them.
    pub pads: bool,
    pub is_cuda: bool,
    pub parameters: Parameters,
    pub caches: Caches,
}

impl Net {
    /// CUDA's fused attention for a single query wants multiples of 256 keys.
    pub fn round_keys(&self, keys: usize) -> usize {
        keys.next_multiple_of(if self.pads { 256 } else { TILE })
    }

    /// A GPU keeps a step's graph while a few rows come and go.
    pub fn round_rows(&self, rows: usize) -> usize {
        let rounded = if self.pads { rows.next_power_of_two().min(rows.next_multiple_of(16)) } else { rows };
        rounded.min(self.caches.sequences())
    }

    /// The keys that `feeds` attend to: of text, and of audio.
    pub fn keys(&self, feeds: &[Feed]) -> (usize, usize) {
        let longest =
            |length: &dyn Fn(&Feed) -> usize| self.round_keys(feeds.iter().map(length).max().unwrap_or(1));
        (
            longest(&|feed| feed.position + feed.tokens.len()),
            longest(&|feed| self.caches.entry(feed.slot).positions),
        )
    }

    /// Room for the tensors of a pass through `layers` layers.
    pub fn capacity(layers: usize) -> usize {
        96 * (layers + 2)
    }
}

impl Target for Net {
    fn is_cuda(&self) -> bool {
        self.is_cuda
    }
}
