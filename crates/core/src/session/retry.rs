//! Which windows a span needs: one, and more if it changes language or its text is too short for the
//! speech in it.
//!
//! There is no state here but the hypotheses that have come back. After each one the whole plan is
//! followed again from its start, and ends in a result or in the windows that are still missing. So the
//! order in which results arrive cannot matter.

use std::ops::Range;
use std::sync::Arc;

use whisperq_engine::Hypothesis;
use whisperq_protocol::language::Language;

use super::{Evidence, Routes, Span};
use crate::quality::{self, Verdict, coverage};

/// What one window gave.
#[derive(Clone)]
pub struct Pass {
    /// The span's samples that it accounts for. Its times count from their start.
    pub range: Range<usize>,
    pub hypothesis: Arc<Hypothesis>,
    pub kept: bool,
}

/// A window of a span.
#[derive(Clone, PartialEq)]
pub struct Part {
    pub range: Range<usize>,
    /// `None` detects it.
    pub language: Option<Language>,
}

pub struct Plan<'a> {
    pub span: &'a Span,
    pub results: &'a [(Part, Arc<Hypothesis>)],
    pub routes: &'a Routes,
}

/// The error has the windows that the result waits for.
pub type Outcome<T> = Result<T, Vec<Part>>;

impl Plan<'_> {
    pub fn transcribe(&self, range: Range<usize>, language: Language) -> Outcome<Vec<Pass>> {
        let passes = self.decode(range.clone(), Some(language))?;
        // Sound that is probably no speech is not worth more windows.
        if matches!(self.span.evidence, Evidence::Assumed | Evidence::Faint) {
            return Ok(passes);
        }
        let mut passes = self.retry_in_halves(range.clone(), passes, language, coverage::MAX_HALVINGS)?;
        let gaps = coverage::gaps(self.span, range, &passes);
        let filled = all(gaps.into_iter().map(|gap| self.decode(gap, Some(language))))?.concat();
        let judge =
            |gap: Pass| Pass { kept: gap.kept && !coverage::repeats_neighbours(&gap, &passes), ..gap };
        let new: Vec<Pass> = filled.into_iter().map(judge).collect();
        passes.extend(new);
        Ok(passes)
    }

    /// One window, and one more for the rest each time that the model stops early and says so.
    pub fn decode(&self, range: Range<usize>, mut language: Option<Language>) -> Outcome<Vec<Pass>> {
        let (mut passes, mut next) = (Vec::new(), Some(range.start));
        while let Some(from) = next.filter(|from| self.span.voice_in(*from..range.end) > 0.0) {
            let hypothesis = self.result(Part { range: from..range.end, language })?;
            if language.is_none() && self.routes.hands_over(hypothesis.language) {
                passes.push(Pass { range: from..range.end, hypothesis, kept: false });
                break;
            }
            next = hypothesis.resume_at.map(|at| from + at);
            let verdict = quality::judge(
                &hypothesis,
                self.span.evidence,
                self.span.voice_in(from..next.unwrap_or(range.end)),
            );
            next = next.filter(|_| verdict != Verdict::NoSpeech);
            let kept = verdict == Verdict::Accept && hypothesis.tokens().next().is_some();
            language = language.or(kept.then_some(hypothesis.language));
            passes.push(Pass { range: from..next.unwrap_or(range.end), hypothesis, kept });
        }
        Ok(passes)
    }

    /// A window that detected a language is as good as one that was given it, unless another model writes that.
    fn result(&self, part: Part) -> Outcome<Arc<Hypothesis>> {
        let fits = |(done, hypothesis): &&(Part, Arc<Hypothesis>)| {
            let is_written = done.language.is_some() || !self.routes.hands_over(hypothesis.language);
            let is_alike = Some(hypothesis.language) == part.language || !self.routes.detects;
            *done == part || (done.range == part.range && is_written && is_alike)
        };
        self.results
            .iter()
            .find(fits)
            .map(|(_, hypothesis)| hypothesis.clone())
            .ok_or_else(|| vec![part.clone()])
    }

    fn retry_in_halves(
        &self,
        range: Range<usize>,
        passes: Vec<Pass>,
        language: Language,
        halvings: usize,
    ) -> Outcome<Vec<Pass>> {
        if halvings == 0 || !coverage::leaves_voice_out(self.span, &range, &passes) {
            return Ok(passes);
        }
        let middle = middle(self.span, &range);
        let halves = [range.start..middle, middle..range.end];
        let decoded = all(halves.iter().map(|half| self.decode(half.clone(), Some(language))))?;
        if !halves.iter().zip(&decoded).any(|(half, passes)| coverage::is_fluent(self.span, half, passes)) {
            return Ok(passes);
        }
        let retry = |(half, passes)| self.retry_in_halves(half, passes, language, halvings - 1);
        let retried = all(halves.into_iter().zip(decoded).map(retry))?.concat();
        Ok(if coverage::prefers_halves(&passes, &retried) { retried } else { passes })
    }
}

/// Waits for all that any of them waits for, so that those windows share a batch.
pub fn all<T>(outcomes: impl Iterator<Item = Outcome<T>>) -> Outcome<Vec<T>> {
    let (mut done, mut missing) = (Vec::new(), Vec::new());
    outcomes
        .for_each(|outcome| outcome.map_or_else(|parts| missing.extend(parts), |result| done.push(result)));
    if missing.is_empty() { Ok(done) } else { Err(missing) }
}

/// In the longest pause that is not near either end, if there is one.
fn middle(span: &Span, range: &Range<usize>) -> usize {
    let inner = range.start + range.len() / 5..range.end - range.len() / 5;
    let longest = span.breaks().filter(|(at, _)| inner.contains(at)).max_by(|a, b| a.1.total_cmp(&b.1));
    longest.map_or(range.start + range.len() / 2, |(at, _)| at)
}
