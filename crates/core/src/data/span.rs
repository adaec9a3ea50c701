//! A stretch of one channel that is transcribed by itself or skipped, and the results of its windows.

use std::ops::Range;
use std::sync::Arc;

use whisperq_audio::vad::{HOP, stretches};
use whisperq_model::Hypothesis;
use whisperq_protocol::language::Language;
use whisperq_protocol::{Skipped, samples, seconds};

use super::{Evidence, MIN_WORD_FRAMES};

#[derive(Default)]
pub struct Span {
    pub channel: usize,
    /// In samples from the start of the audio, as are `shared_until` and `settled`.
    pub offset: usize,
    /// The samples before this position are also in the previous span.
    pub shared_until: usize,
    /// Empty for a stretch without a voice.
    pub samples: Arc<[f32]>,
    /// By frame.
    pub voiced: Vec<bool>,
    pub evidence: Evidence,
    /// In seconds from the start of the audio.
    pub pauses: Vec<Range<f64>>,
    /// Ranges of `samples` that are quiet, and in which the trained detector finds not even a faint voice.
    pub silences: Vec<Range<usize>>,
    /// Ranges of `samples` that were far quieter than the rest, and have been raised.
    pub quiet_turns: Vec<Range<usize>>,
    /// Sound that is echo, or that has no voice.
    pub skipped: Vec<Skipped>,
    /// The span shares samples with a neighbour.
    pub overlaps: bool,
    /// The span ends at a commit or at the end of the audio.
    pub closes: bool,
    /// No later span starts before this position: in a file none of any channel, in a stream none of this one.
    pub settled: usize,
}

/// One window's result.
#[derive(Clone)]
pub struct Pass {
    /// The span's samples that the hypothesis accounts for. Its times count from their start.
    pub range: Range<usize>,
    pub hypothesis: Arc<Hypothesis>,
    pub language: Language,
    /// The text has passed the quality rules.
    pub kept: bool,
}

/// Ranges are of the span's own samples.
impl Span {
    /// The seconds in which there may be a voice.
    pub fn voice_in(&self, range: Range<usize>) -> f64 {
        let frames = self.voiced.iter().take(range.end.div_ceil(HOP)).skip(range.start / HOP);
        if range.is_empty() { 0.0 } else { seconds(HOP * frames.filter(|voiced| **voiced).count()) }
    }

    /// From the first voice in a range to the last, in samples from the range's start.
    pub fn voice_range(&self, range: Range<usize>) -> Option<Range<usize>> {
        let frames = range.start / HOP..range.end.div_ceil(HOP).min(self.voiced.len());
        let mut voiced = frames.filter(|frame| self.voiced[*frame]);
        let first = voiced.next()?;
        let place = |frame: usize| (frame * HOP).clamp(range.start, range.end) - range.start;
        Some(place(first)..place(voiced.next_back().unwrap_or(first) + 1))
    }

    /// The `silences` in a range, in samples from the range's start.
    pub fn silences_in(&self, range: Range<usize>) -> Vec<Range<usize>> {
        let place = |sample: usize| sample.clamp(range.start, range.end) - range.start;
        let placed = self.silences.iter().map(|silence| place(silence.start)..place(silence.end));
        placed.filter(|silence| !silence.is_empty()).collect()
    }

    /// From the first voice in a range to the last, in seconds from the start of the audio. Beside words,
    /// a blip that is too short for one does not count.
    pub fn voice_time(&self, range: Range<usize>) -> Option<Range<f64>> {
        let mut runs = stretches(&self.voiced, 1);
        runs.retain(|run| run.start * HOP < range.end && range.start < run.end * HOP);
        if runs.iter().any(|run| run.len() >= MIN_WORD_FRAMES) {
            runs.retain(|run| run.len() >= MIN_WORD_FRAMES);
        }
        let start = (runs.first()?.start * HOP).max(range.start);
        let end = (runs.last()?.end * HOP).min(range.end);
        Some(self.time(start)..self.time(end))
    }

    pub fn time(&self, sample: usize) -> f64 {
        seconds(self.offset + sample)
    }

    /// The sample in the middle of one of `pauses`.
    pub fn middle_of(&self, pause: &Range<f64>) -> usize {
        samples((pause.start + pause.end) / 2.0 - self.time(0))
    }
}
