//! Which windows a span needs: one, and more if it changes language or its text is too short for the
//! speech in it.
//!
//! There is no state here but the hypotheses that have come back. After each one the whole plan is
//! followed again from its start, and ends in a result or in the windows that are still missing. So the
//! order in which results arrive cannot matter.

use std::ops::Range;
use std::sync::Arc;

use whisperq_model::Hypothesis;
use whisperq_protocol::language::Language;

use super::{Evidence, Routes, Span};
use crate::quality::{self, Verdict, coverage};

/// What one window gave.
#[derive(Clone)]
pub struct Pass {
    /// The span's samples that it accounts for. Its times count from their start.
    pub range: Range<usize>,
    pub hypothesis: Arc<Hypothesis>,
    pub language: Language,
    pub kept: bool,
}

/// A window of a span.
#[derive(Clone, PartialEq)]
pub struct Part {
    pub range: Range<usize>,
    /// Index into `Routes::all`.
    pub route: usize,
    pub goal: Goal,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Goal {
    /// Text in this language, or with `None` in the one that the model finds.
    Text(Option<Language>),
    /// Only the language.
    Language,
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
        let route = self.routes.writer(Some(language));
        let passes = self.cover(route, range.clone(), language)?;
        let missed = coverage::missed_turns(self.span, &range, &passes);
        if missed.is_empty() {
            return Ok(passes);
        }
        let inner = missed.into_iter().flat_map(|turn| [turn.start, turn.end]);
        let edges: Vec<usize> = [range.start].into_iter().chain(inner).chain([range.end]).collect();
        let turns =
            all(edges.windows(2).map(|edges| self.cover(route, edges[0]..edges[1], language)))?.concat();
        Ok(if coverage::prefers_parts(&passes, &turns) { turns } else { passes })
    }

    /// Text for all the voice in a range.
    fn cover(&self, route: usize, range: Range<usize>, language: Language) -> Outcome<Vec<Pass>> {
        let review =
            |pass: Pass| if self.routes.all[route].detects { Ok(vec![pass]) } else { self.review(pass) };
        let whole = self.decode_in_halves(route, range.clone(), Some(language))?;
        let reviewed = all(whole.iter().cloned().map(review))?;
        // A second opinion answers for all of its range, and its tokens are another model's.
        let own = |(pass, reviewed): (Pass, &Vec<Pass>)| {
            let stands = reviewed.iter().any(|it| it.kept && Arc::ptr_eq(&it.hypothesis, &pass.hypothesis));
            Pass { kept: stands, ..pass }
        };
        let passes: Vec<Pass> = whole.into_iter().zip(&reviewed).map(own).collect();
        let gaps = coverage::gaps(self.span, range, &passes);
        let filled = all(gaps.into_iter().map(|gap| self.decode(route, gap, Some(language))))?.concat();
        let judge = |gap: Pass| match gap.kept {
            true if coverage::repeats_neighbours(&gap, &passes) => Ok(vec![Pass { kept: false, ..gap }]),
            // A short gap without words is most often a laugh or a breath.
            false if self.span.voice_in(gap.range.clone()) < coverage::UNEXPLAINED_S => Ok(vec![gap]),
            _ => review(gap),
        };
        Ok([reviewed, all(filled.into_iter().map(judge))?].concat().concat())
    }

    /// Like `decode`, but in halves if the text of the whole is too short for its voice.
    pub fn decode_in_halves(
        &self,
        route: usize,
        range: Range<usize>,
        language: Option<Language>,
    ) -> Outcome<Vec<Pass>> {
        let passes = self.decode(route, range.clone(), language)?;
        // Sound that is probably no speech is not worth more windows.
        if self.span.evidence == Evidence::Assumed || self.span.evidence.is_weak() {
            return Ok(passes);
        }
        self.retry_in_halves(route, range, passes, language, coverage::MAX_HALVINGS)
    }

    /// One window, and one more for the rest each time that the model stops early and says so.
    pub fn decode(
        &self,
        route: usize,
        range: Range<usize>,
        mut language: Option<Language>,
    ) -> Outcome<Vec<Pass>> {
        let (mut passes, mut next) = (Vec::new(), Some(range.start));
        while let Some(from) = next.filter(|from| self.span.voice_in(*from..range.end) > 0.0) {
            let hypothesis =
                self.result(Part { range: from..range.end, route, goal: Goal::Text(language) })?;
            next = hypothesis.resume_at.map(|at| from + at);
            let verdict = quality::judge(
                &hypothesis,
                self.span.evidence,
                self.span.voice_in(from..next.unwrap_or(range.end)),
            );
            next = next.filter(|_| verdict != Verdict::NoSpeech);
            let kept = verdict == Verdict::Accept && hypothesis.tokens().next().is_some();
            let own = language.unwrap_or(hypothesis.language);
            language = language.or(Some(own).filter(|_| kept));
            passes.push(Pass { range: from..next.unwrap_or(range.end), hypothesis, language: own, kept });
        }
        Ok(passes)
    }

    /// A window that found a language is as good as one that was given it, if its prompt suited that. A model
    /// that cannot be told the language runs each window once.
    pub fn result(&self, part: Part) -> Outcome<Arc<Hypothesis>> {
        let fits = |(done, hypothesis): &&(Part, Arc<Hypothesis>)| {
            let is_alike = || {
                let (route, found) = (&self.routes.all[part.route], hypothesis.language);
                let was_found = (done.goal, part.goal) == (Goal::Text(None), Goal::Text(Some(found)));
                !route.detects || (was_found && route.prompt.substitute(found, route.template.task).is_none())
            };
            (&done.range, done.route) == (&part.range, part.route) && (done.goal == part.goal || is_alike())
        };
        self.results
            .iter()
            .find(fits)
            .map(|(_, hypothesis)| hypothesis.clone())
            .ok_or_else(|| vec![part.clone()])
    }

    fn retry_in_halves(
        &self,
        route: usize,
        range: Range<usize>,
        passes: Vec<Pass>,
        language: Option<Language>,
        halvings: usize,
    ) -> Outcome<Vec<Pass>> {
        if halvings == 0 || !coverage::leaves_voice_out(self.span, &range, &passes) {
            return Ok(passes);
        }
        let middle = middle(self.span, &range);
        let halves = [range.start..middle, middle..range.end];
        let decoded = all(halves.iter().map(|half| self.decode(route, half.clone(), language)))?;
        if !halves.iter().zip(&decoded).any(|(half, passes)| coverage::is_fluent(self.span, half, passes)) {
            return Ok(passes);
        }
        let retry = |(half, passes)| self.retry_in_halves(route, half, passes, language, halvings - 1);
        let retried = all(halves.into_iter().zip(decoded).map(retry))?.concat();
        Ok(if coverage::prefers_parts(&passes, &retried) { retried } else { passes })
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
