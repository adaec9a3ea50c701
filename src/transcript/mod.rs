//! From the results of windows to text and chunks.

use crate::engine::Heard;
use crate::protocol::{Chunk, seconds};

#[derive(Default)]
pub struct Transcript {
    text: String,
    chunks: Vec<Chunk>,
    warnings: Vec<String>,
}

impl Transcript {
    /// Windows come in order. `offset` is in samples.
    pub fn push(&mut self, offset: usize, heard: &Heard) {
        let offset = seconds(offset);
        for segment in &heard.segments {
            // A character that the model left unfinished is dropped.
            let text: String = segment.text.utf8_chunks().map(|chunk| chunk.valid()).collect();
            if text.trim().is_empty() {
                continue;
            }
            // The model writes the space before a word, in the scripts that have one.
            self.text += &text;
            let start =
                rounded(offset + segment.start).max(self.chunks.last().map_or(0.0, |chunk| chunk.end));
            let end = rounded(offset + segment.end).max(start);
            self.chunks.push(Chunk { text: text.trim().to_owned(), start, end, timestamp: [start, end] });
        }
        if heard.incomplete {
            self.warnings.push(format!(
                "the model did not finish the window at {offset:.1} s, so words may be missing or repeated"
            ));
        }
    }

    /// The text, the chunks and the warnings.
    pub fn finish(self) -> (String, Vec<Chunk>, Vec<String>) {
        (self.text.trim().to_owned(), self.chunks, self.warnings)
    }
}

/// To milliseconds, downwards, so that no time lies past the end of the audio.
pub fn rounded(time: f64) -> f64 {
    (time * 1000.0 + 1e-6).floor() / 1000.0
}
