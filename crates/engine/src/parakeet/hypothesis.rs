//! From a window's emissions to timed segments.

use std::ops::Range;

use whisperq_model::{DecodeStats, Hypothesis, ModelIndex, Segment, Token};
use whisperq_protocol::language::Language;
use whisperq_protocol::seconds;

use super::model::frames::FRAME_SAMPLES;
use super::search::Emission;
use crate::common::compression_ratio;

/// A pause of this many seconds ends a segment, so that any speech in it can be noticed and decoded again.
const PAUSE_S: f64 = 1.0;

/// The emissions are for the window's samples in `range`. The model does not know their language, and
/// `language` is only passed on.
pub fn read(
    model: ModelIndex,
    emissions: &[Emission],
    range: Range<usize>,
    language: Language,
) -> Hypothesis {
    let segments = segments(emissions, seconds(range.start)..seconds(range.end));
    let text: String = emissions.iter().map(|emission| &*emission.text).collect();
    let total: f32 = emissions.iter().map(|emission| emission.probability.ln()).sum();
    let decode = DecodeStats {
        tokens: emissions.len(),
        avg_logprob: total / (emissions.len() + 1) as f32,
        compression_ratio: compression_ratio(text.as_bytes()),
        // A transducer always reaches the end of its audio.
        end_logprob: Some(0.0),
        ..DecodeStats::default()
    };
    Hypothesis { decode: Some(decode), ..Hypothesis::new(model, language, segments) }
}

fn segments(emissions: &[Emission], extent: Range<f64>) -> Vec<Segment> {
    let time = |frame: usize| (extent.start + frame as f64 * seconds(FRAME_SAMPLES)).min(extent.end);
    let mut segments: Vec<Segment> = Vec::new();
    for emission in emissions.iter().filter(|emission| !emission.text.is_empty()) {
        let spoken = time(emission.frame)..time(emission.frame + emission.duration.max(1));
        let id = emission.token;
        let bytes = emission.text.as_bytes().to_vec();
        let probability = emission.probability;
        let token = |time| Token { id, bytes, probability, time: Some(time) };
        let begins_word = emission.text.starts_with(' ');
        match segments.last_mut().filter(|last| !begins_word || spoken.start - last.end < PAUSE_S) {
            Some(last) => {
                // Punctuation may be written only when the next word is heard.
                let is_silent = !begins_word && !emission.text.contains(char::is_alphanumeric);
                let start = if is_silent { last.end } else { spoken.start.max(last.end) };
                last.end = if is_silent { start } else { spoken.end.max(start) };
                last.tokens.push(token(start..last.end));
            }
            None => {
                segments.push(Segment { start: spoken.start, end: spoken.end, tokens: vec![token(spoken)] })
            }
        }
    }
    segments
}
