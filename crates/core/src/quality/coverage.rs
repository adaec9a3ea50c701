//! Whether a span's text accounts for the voice in it. Whisper may leave speech out and give no sign:
//! it can write a heading for twenty seconds of reading.

use std::ops::Range;

use whisperq_model::{Segment, TokenId};
use whisperq_protocol::{SAMPLE_RATE, samples};

use super::{is_incomplete, rate};
use crate::data::{Evidence, Pass, Span};

pub const MAX_HALVINGS: usize = 3;
/// Seconds of voice without words, from which a stretch is suspect.
pub const UNEXPLAINED_S: f64 = 2.5;
/// Less voice than this outside the segments is only an error in their times.
const MIN_GAP_S: f64 = 1.0;

/// Whether the whole range, the stretch up to some segment's end or that after the last has too few
/// tokens for its voice.
pub fn leaves_voice_out(span: &Span, range: &Range<usize>, passes: &[Pass]) -> bool {
    let segments = segments(passes).map(|(range, segment)| (range.end, segment.tokens.len()));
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

/// Music leaves its voiced frames unexplained too, but no half of it gives fluent text.
pub fn is_fluent(span: &Span, range: &Range<usize>, passes: &[Pass]) -> bool {
    tokens(passes) >= (rate::FLUENT * span.voice_in(range.clone())).max(7.0)
}

/// A whole window is transcribed better than its parts, unless they have clearly more.
pub fn prefers_parts(whole: &[Pass], parts: &[Pass]) -> bool {
    tokens(parts) > 1.1 * tokens(whole) + 3.0
}

/// The quiet turns in a range that have no text of their own. Whisper skips a voice that sounds unlike those
/// around it, and stretches their segments across it.
pub fn missed_turns(span: &Span, range: &Range<usize>, passes: &[Pass]) -> Vec<Range<usize>> {
    let has_text = |turn: &Range<usize>| {
        let inside = |part: &Range<usize>| part.end.min(turn.end).saturating_sub(part.start.max(turn.start));
        let timed = passes.iter().filter(|pass| pass.kept).flat_map(|pass| {
            let times = pass.hypothesis.tokens().filter_map(|token| token.time.as_ref());
            times.map(|time| pass.range.start + samples(time.start))
        });
        timed.filter(|start| turn.contains(start)).count() as f64
            >= rate::FLUENT * span.voice_in(turn.clone())
            || segments(passes).any(|(segment, _)| 4 * inside(&segment) > 3 * segment.len())
    };
    let within = span.quiet_turns.iter().filter(|turn| range.start <= turn.start && turn.end <= range.end);
    within.filter(|turn| !has_text(turn)).cloned().collect()
}

/// The stretches of speech that lie outside all segments. Only the trained detector knows that well enough.
pub fn gaps(span: &Span, range: Range<usize>, passes: &[Pass]) -> Vec<Range<usize>> {
    let dropped = passes.iter().filter(|pass| !pass.kept).map(|pass| pass.range.clone());
    let mut covered: Vec<Range<usize>> = segments(passes).map(|(range, _)| range).chain(dropped).collect();
    covered.sort_by_key(|range| range.start);
    covered.push(range.end..range.end);
    let mut start = range.start;
    let gaps = covered.into_iter().map(|next| {
        let gap = start..next.start;
        start = start.max(next.end);
        gap
    });
    gaps.filter(|gap| span.evidence == Evidence::Speech && span.voice_in(gap.clone()) >= MIN_GAP_S).collect()
}

/// Whether the text for a gap is what the segments beside it have already. Their times can be that far off.
pub fn repeats_neighbours(gap: &Pass, passes: &[Pass]) -> bool {
    let around = gap.range.start.saturating_sub(SAMPLE_RATE)..gap.range.end + SAMPLE_RATE;
    let near = segments(passes).filter(|(range, _)| range.start < around.end && around.start < range.end);
    let known: Vec<TokenId> =
        near.flat_map(|(_, segment)| segment.tokens.iter().map(|token| token.id)).collect();
    let new: Vec<TokenId> = gap.hypothesis.tokens().map(|token| token.id).collect();
    let pairs = new.windows(2).filter(|pair| known.windows(2).any(|old| old == *pair)).count();
    let is_known = |id: &TokenId| known.contains(id);
    if new.len() < 4 { new.iter().all(is_known) } else { pairs >= 2 && 4 * pairs >= new.len() - 1 }
}

/// The segments of the passes that are kept, each with its samples in the span.
fn segments(passes: &[Pass]) -> impl Iterator<Item = (Range<usize>, &Segment)> {
    passes.iter().filter(|pass| pass.kept).flat_map(|pass| {
        let place = |time: f64| pass.range.start + samples(time);
        pass.hypothesis.segments.iter().map(move |it| (place(it.start)..place(it.end), it))
    })
}

fn tokens(passes: &[Pass]) -> f64 {
    let complete = passes.iter().filter(|pass| pass.kept && !is_incomplete(&pass.hypothesis));
    complete.map(|pass| pass.hypothesis.tokens().count() as f64).sum()
}
