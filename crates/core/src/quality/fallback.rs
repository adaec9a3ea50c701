//! When the engine decodes a window again: with timestamps, then unfolded, then at rising temperatures.

use whisperq_engine::{DecodeStats, Fallback, FallbackPolicy, Hypothesis, Window};

use super::{has_no_speech, is_sparse, is_suspect, logprob, rate};

// Whisper's own values.
const LOOPING_RATIO: f32 = 2.4;
const TEMPERATURE_STEP: f32 = 0.2;
const USUAL_TOKEN_LIMIT: usize = 224;

/// The end token's log probability, below which the model hesitated.
const HESITANT: f32 = -0.1;

pub struct Ladder;

impl FallbackPolicy for Ladder {
    /// Whisper's usual limit cuts dense scripts short, so here it stops only a loop.
    fn is_runaway(&self, window: &Window, tokens: usize, compression_ratio: &dyn Fn() -> f32) -> bool {
        tokens >= (rate::RUNAWAY * (1.0 + window.seconds())) as usize
            || (tokens >= USUAL_TOKEN_LIMIT
                && tokens.is_multiple_of(32)
                && compression_ratio() > LOOPING_RATIO)
    }

    fn after(&self, window: &Window, attempts: &[Hypothesis]) -> Fallback {
        let stats = |index: usize| attempts[index].decode.unwrap_or_default();
        let last = attempts.len() - 1;
        let decode = stats(last);
        if may_have_ended_early(window, &decode) {
            Fallback::WithTimestamps
        } else if has_no_speech(&attempts[last]) || (decode.avg_logprob >= logprob::UNSURE && !loops(&decode))
        {
            Fallback::Keep(last)
        } else if decode.folded {
            Fallback::Unfolded
        } else if decode.temperature + TEMPERATURE_STEP <= 1.001 {
            Fallback::Temperature(decode.temperature + TEMPERATURE_STEP)
        } else {
            let merit =
                |decode: DecodeStats| (!loops(&decode), decode.end_logprob.is_some(), decode.avg_logprob);
            let eligible =
                (0..=last).filter(|at| !stats(*at).folded && !may_have_ended_early(window, &stats(*at)));
            let best = eligible.reduce(|a, b| if merit(stats(a)) >= merit(stats(b)) { a } else { b });
            Fallback::Keep(best.unwrap_or(last))
        }
    }

    /// Less holds no word, and a model that is given only a breath invents one.
    fn shortest_rest(&self) -> usize {
        whisperq_protocol::SAMPLE_RATE * 3 / 10
    }

    /// `judge` reads it only for text that is sparse or suspect.
    fn needs_no_speech_prob(&self, window: &Window, hypothesis: &Hypothesis) -> bool {
        !hypothesis.segments.is_empty() && (is_sparse(hypothesis, window.seconds()) || is_suspect(hypothesis))
    }
}

/// Without timestamps, nothing else shows that the model took a pause for the end.
fn may_have_ended_early(window: &Window, decode: &DecodeStats) -> bool {
    !decode.timestamps
        && decode.tokens as f64 / window.seconds() < rate::SPARSE
        && decode.end_logprob.is_some_and(|logprob| logprob < HESITANT)
}

fn loops(decode: &DecodeStats) -> bool {
    decode.end_logprob.is_none() || decode.compression_ratio > LOOPING_RATIO
}
