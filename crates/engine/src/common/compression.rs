//! How well a text compresses, which shows a decode that loops.

use std::io::Write;

use flate2::Compression;
use flate2::write::ZlibEncoder;

pub fn compression_ratio(text: &[u8]) -> f32 {
    let mut encoder = ZlibEncoder::new(Vec::new(), Compression::best());
    let compressed = encoder.write_all(text).and_then(|()| encoder.finish());
    compressed.map_or(0.0, |compressed| text.len() as f32 / compressed.len() as f32)
}
