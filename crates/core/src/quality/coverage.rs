//! Whether a span's text accounts for the voice in it. Whisper may leave speech out and give no sign:
//! it can write a heading for twenty seconds of reading.

use std::ops::Range;

use whisperq_protocol::samples;

use super::{is_incomplete, rate};
use crate::session::{Pass, Span};

pub const MAX_HALVINGS: usize = 3;
/// Seconds of voice without words, from which a stretch is suspect.
const UNEXPLAINED_S: f64 = 2.5;

/// Whether the whole range, the stretch up to some segment's end or that after the last has too few
/// tokens for its voice.
pub fn leaves_voice_out(span: &Span, range: &Range<usize>, passes: &[Pass]) -> bool {
    let segments = passes.iter().flat_map(|&(from, hypothesis)| {
        hypothesis.segments.iter().map(move |segment| (from + samples(segment.end), segment.tokens.len()))
    });
    let is_sparse = |stretch: Range<usize>, tokens: f64| {
        let voice = span.voice_in(stretch);
        voice - tokens / rate::SLOW_SPEECH > UNEXPLAINED_S.max(0.3 * voice)
    };
    let mut start = range.start;
    is_sparse(range.clone(), tokens(passes))
        || segments.chain([(range.end, 0)]).any(|(end, tokens)| {
            let stretch = start..end;
            start = start.max(end);
            is_sparse(stretch, tokens as f64)
        })
}

/// Music leaves its voice unexplained too, but no half of it gives fluent text.
pub fn is_fluent(span: &Span, range: &Range<usize>, passes: &[Pass]) -> bool {
    tokens(passes) >= (rate::FLUENT * span.voice_in(range.clone())).max(7.0)
}

/// A whole window is transcribed better than its halves, unless they have clearly more.
pub fn prefers_halves(whole: &[Pass], halves: &[Pass]) -> bool {
    tokens(halves) > 1.1 * tokens(whole) + 3.0
}

fn tokens(passes: &[Pass]) -> f64 {
    let complete = passes.iter().filter(|(_, hypothesis)| !is_incomplete(hypothesis));
    complete.map(|(_, hypothesis)| hypothesis.tokens().count() as f64).sum()
}
