//! When the engine decodes a window again: with or without timestamps, without its prompt, then unfolded, then at
//! rising temperatures.

use whisperq_model::{DecodeStats, Fallback, FallbackPolicy, Hypothesis, Window};

use super::{SENTENCE, has_no_speech, is_sparse, logprob, rate, text_logprob};

// Whisper's own values.
const LOOPING_RATIO: f32 = 2.4;
const TEMPERATURE_STEP: f32 = 0.2;
const MAX_PROMPT_TEMPERATURE: f32 = 0.5;
const USUAL_TOKEN_LIMIT: usize = 224;

/// The end token's log probability, below which the model hesitated.
const HESITANT: f32 = -0.1;

/// Whisper's temperature ladder, after the cheaper remedies.
pub struct Ladder;

impl FallbackPolicy for Ladder {
    /// Whisper's usual limit cuts dense scripts short, so here it stops only a loop.
    fn is_runaway(&self, window: &Window, tokens: usize, compression_ratio: &dyn Fn() -> f32) -> bool {
        // A loop that a prompt sets off is cut as soon as it is more than anyone can have said.
        let sayable = ((rate::FAST_SPEECH * window.seconds()) as usize).clamp(64, USUAL_TOKEN_LIMIT);
        tokens >= (rate::RUNAWAY * (1.0 + window.seconds())) as usize
            || (tokens >= if window.prompt().is_empty() { USUAL_TOKEN_LIMIT } else { sayable }
                && tokens.is_multiple_of(32)
                && compression_ratio() > LOOPING_RATIO)
    }

    fn after(&self, window: &Window, attempts: &[Hypothesis]) -> Fallback {
        let stats = |index: usize| attempts[index].decode.unwrap_or_default();
        let last = attempts.len() - 1;
        let decode = stats(last);
        let is_prompted = |decode: &DecodeStats| !window.prompt().is_empty() && !decode.prompt_dropped;
        let is_repetitive = |decode: &DecodeStats| {
            let can_be_said = decode.tokens as f64 <= rate::FAST_SPEECH * window.seconds();
            !(decode.folded || is_prompted(decode))
                && decode.end_logprob.is_some()
                && decode.avg_logprob >= logprob::UNSURE
                && loops(decode)
                && can_be_said
        };
        let is_good = decode.avg_logprob >= logprob::UNSURE && !loops(&decode);
        if window.decoder.timestamps && !decode.timestamps {
            let is_better = is_good && says_more(window, &attempts[last], &attempts[last - 1]);
            Fallback::Keep(if is_better { last } else { last - 1 })
        } else if is_good && window.decoder.timestamps && may_have_skipped(window, &attempts[last]) {
            Fallback::WithoutTimestamps
        } else if may_have_ended_early(window, &decode) {
            Fallback::WithTimestamps
        } else if has_no_speech(&attempts[last]) || is_good {
            Fallback::Keep(last)
        } else if is_prompted(&decode)
            && (loops(&decode) || decode.temperature + TEMPERATURE_STEP > MAX_PROMPT_TEMPERATURE)
        {
            // A prompt can set off a loop that no temperature ends.
            Fallback::WithoutPrompt
        } else if let Some(first) = (0..last).find(|at| is_repetitive(&stats(*at)) && is_repetitive(&decode))
        {
            // People repeat themselves too, and then a second attempt agrees.
            Fallback::Keep(first)
        } else if decode.folded {
            Fallback::Unfolded
        } else if decode.temperature + TEMPERATURE_STEP <= 1.001 {
            Fallback::Temperature(decode.temperature + TEMPERATURE_STEP)
        } else {
            let score =
                |decode: DecodeStats| (!loops(&decode), decode.end_logprob.is_some(), decode.avg_logprob);
            let eligible =
                (0..=last).filter(|at| !stats(*at).folded && !may_have_ended_early(window, &stats(*at)));
            let best = eligible.reduce(|a, b| if score(stats(a)) >= score(stats(b)) { a } else { b });
            Fallback::Keep(best.unwrap_or(last))
        }
    }

    /// A detector that is not trained marks too much noise for a second attempt to be worth it.
    fn has_failed(&self, window: &Window, hypothesis: &Hypothesis) -> bool {
        window.voice_s.is_some()
            && (hypothesis.tokens().next().is_none() || text_logprob(hypothesis) < logprob::UNSURE)
    }

    /// Less audio holds no word, and a model that is given only a breath invents one.
    fn shortest_rest(&self) -> usize {
        whisperq_protocol::SAMPLE_RATE * 3 / 10
    }

    /// `no_speech_prob` is worth its cost only for short text that is sparse or unsure.
    fn needs_no_speech_prob(&self, window: &Window, hypothesis: &Hypothesis) -> bool {
        let is_doubted =
            is_sparse(hypothesis, window.seconds()) || text_logprob(hypothesis) < logprob::SUSPECT;
        let is_short =
            (hypothesis.tokens().count() as f64) < (rate::SPARSE * window.seconds()).max(SENTENCE as f64);
        !hypothesis.segments.is_empty() && is_doubted && is_short
    }
}

/// For partials and second opinions, which are not worth a second attempt.
pub struct SingleAttempt;

impl FallbackPolicy for SingleAttempt {
    fn is_runaway(&self, window: &Window, tokens: usize, compression_ratio: &dyn Fn() -> f32) -> bool {
        let is_much =
            tokens as f64 > rate::FAST_SPEECH * (1.0 + window.seconds()) && tokens.is_multiple_of(8);
        (is_much && compression_ratio() > LOOPING_RATIO)
            || Ladder.is_runaway(window, tokens, compression_ratio)
    }

    fn after(&self, _: &Window, _: &[Hypothesis]) -> Fallback {
        Fallback::Keep(0)
    }

    fn shortest_rest(&self) -> usize {
        Ladder.shortest_rest()
    }

    fn needs_no_speech_prob(&self, _: &Window, _: &Hypothesis) -> bool {
        false
    }
}

/// With timestamps, the model can jump over words that it writes without them. It then stops early, leaves
/// voice outside its segments, or has too few tokens in one of them or in all.
fn may_have_skipped(window: &Window, hypothesis: &Hypothesis) -> bool {
    let Some(voice_s) = window.voice_s else { return false };
    let lengths = || {
        hypothesis.segments.iter().map(|segment| (segment.end - segment.start, segment.tokens.len() as f64))
    };
    let share = (voice_s / window.seconds()).min(1.0);
    hypothesis.resume_at.is_some()
        || lengths().map(|(seconds, _)| seconds).sum::<f64>() < voice_s - 0.5
        || lengths().any(|(seconds, tokens)| share * seconds - tokens / rate::SLOW_SPEECH > 1.0)
        || voice_s - hypothesis.tokens().count() as f64 / rate::THIN > 0.3
}

/// Whether text without timestamps has clearly more than that with them, which may cover only a part.
fn says_more(window: &Window, untimed: &Hypothesis, timed: &Hypothesis) -> bool {
    let words = |hypothesis: &Hypothesis| {
        hypothesis.tokens().filter(|token| !token.bytes.iter().all(u8::is_ascii_punctuation)).count() as f64
    };
    let covered = timed.resume_at.map_or(1.0, |at| at as f64 / window.samples.len() as f64);
    words(untimed) >= words(timed) / covered + 3.0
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
