//! The model on its device, and how shapes are rounded there.

use std::sync::Arc;

use super::cache::Caches;
use super::upload::Parameters;
use crate::ggml::Device;
use crate::ops::graph::TILE;
use crate::whisper::model::Model;
use crate::whisper::network::Feed;

/// What the graphs are built from.
pub struct Net {
    pub model: Arc<Model>,
    pub device: Device,
    pub parameters: Parameters,
    pub caches: Caches,
}

/// The size of a decoder's graph.
#[derive(Clone, Copy, PartialEq)]
pub struct Shape {
    /// In a step, row `i` is sequence `i`.
    pub rows: usize,
    /// Keys to attend to.
    pub text: usize,
    pub audio: usize,
}

impl Net {
    /// CUDA's fused attention for a single query wants multiples of 256 keys.
    pub fn round_keys(&self, keys: usize) -> usize {
        keys.next_multiple_of(if self.device.pads() { 256 } else { TILE })
    }

    /// A GPU keeps a step's graph while a few rows come and go.
    pub fn round_rows(&self, rows: usize) -> usize {
        let rounded =
            if self.device.pads() { rows.next_power_of_two().min(rows.next_multiple_of(16)) } else { rows };
        rounded.min(self.caches.sequences())
    }

    /// A graph of `rows` rows with enough keys for `feeds`.
    pub fn shape(&self, rows: usize, feeds: &[Feed]) -> Shape {
        let longest =
            |length: &dyn Fn(&Feed) -> usize| self.round_keys(feeds.iter().map(length).max().unwrap_or(1));
        let text = longest(&|feed| feed.position + feed.tokens.len());
        Shape { rows, text, audio: longest(&|feed| self.caches.entry(feed.slot).positions) }
    }

    /// Room for the tensors of a pass through `layers` layers.
    pub fn capacity(layers: usize) -> usize {
        96 * (layers + 2)
    }
}
