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

use super::route::{Route, Routes};
use super::window::{Goal, WindowSpec};
use crate::data::{Evidence, Pass, Span};
use crate::quality::{self, Verdict, coverage};

#[derive(Clone, Copy)]
pub struct Plan<'a> {
    pub span: &'a Span,
    pub results: &'a [(WindowSpec, Arc<Hypothesis>)],
    pub routes: &'a Routes,
    /// Index into `routes` of the model that decodes.
    pub route: usize,
    /// The language that detection has to disprove.
    pub expected: Option<Language>,
}

/// The error has the windows that the result waits for.
pub type Outcome<T> = Result<T, Vec<WindowSpec>>;

impl Plan<'_> {
    /// The same plan for another model.
    pub fn on(self, route: usize) -> Self {
        Self { route, ..self }
    }

    pub fn route(&self) -> &Route {
        &self.routes.all[self.route]
    }

    pub fn transcribe(&self, range: Range<usize>, language: Language) -> Outcome<Vec<Pass>> {
        let writer = self.on(self.routes.writer(Some(language)));
        let passes = writer.cover(range.clone(), language)?;
        let missed = coverage::missed_turns(self.span, &range, &passes);
        if missed.is_empty() {
            return Ok(passes);
        }
        let inner = missed.into_iter().flat_map(|turn| [turn.start, turn.end]);
        let edges: Vec<usize> = [range.start].into_iter().chain(inner).chain([range.end]).collect();
        let turns = all(edges.windows(2).map(|edges| writer.cover(edges[0]..edges[1], language)))?.concat();
        Ok(if coverage::prefers_parts(&passes, &turns) { turns } else { passes })
    }

    /// Text for all the voice in a range.
    fn cover(&self, range: Range<usize>, language: Language) -> Outcome<Vec<Pass>> {
        let review = |pass: Pass| if self.route().detects { Ok(vec![pass]) } else { self.review(pass) };
        let whole = self.decode_in_halves(range.clone(), Some(language))?;
        let reviewed = all(whole.iter().cloned().map(review))?;
        // A second opinion answers for all of its range, and its tokens are another model's.
        let own = |(pass, reviewed): (Pass, &Vec<Pass>)| {
            let stands = reviewed.iter().any(|it| it.kept && Arc::ptr_eq(&it.hypothesis, &pass.hypothesis));
            Pass { kept: stands, ..pass }
        };
        let passes: Vec<Pass> = whole.into_iter().zip(&reviewed).map(own).collect();
        let gaps = coverage::gaps(self.span, range, &passes);
        let filled = all(gaps.into_iter().map(|gap| self.decode(gap, Some(language))))?.concat();
        let judge = |gap: Pass| match gap.kept {
            true if coverage::repeats_neighbours(&gap, &passes) => Ok(vec![Pass { kept: false, ..gap }]),
            // A short gap without words is most often a laugh or a breath.
            false if self.span.voice_in(gap.range.clone()) < coverage::UNEXPLAINED_S => Ok(vec![gap]),
            _ => review(gap),
        };
        Ok([reviewed, all(filled.into_iter().map(judge))?].concat().concat())
    }

    /// Like `decode`, but in halves if the text of the whole is too short for its voice.
    pub fn decode_in_halves(&self, range: Range<usize>, language: Option<Language>) -> Outcome<Vec<Pass>> {
        let passes = self.decode(range.clone(), language)?;
        // Sound that is probably no speech is not worth more windows.
        let is_likely = matches!(self.span.evidence, Evidence::Speech | Evidence::Signal);
        self.retry_in_halves(range, passes, language, if is_likely { coverage::MAX_HALVINGS } else { 0 })
    }

    /// One window, and one more for the rest each time that the model stops early and says so.
    pub fn decode(&self, range: Range<usize>, mut language: Option<Language>) -> Outcome<Vec<Pass>> {
        let mut passes = Vec::new();
        let mut next = Some(range.start);
        while let Some(from) = next.filter(|from| self.span.voice_in(*from..range.end) > 0.0) {
            let hypothesis = self.result(from..range.end, Goal::Text(language))?;
            next = hypothesis.resume_at.map(|at| from + at);
            let voice_s = self.span.voice_in(from..next.unwrap_or(range.end));
            let verdict = quality::judge(&hypothesis, self.span.evidence, voice_s);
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
    pub fn result(&self, range: Range<usize>, goal: Goal) -> Outcome<Arc<Hypothesis>> {
        let fits = |(done, hypothesis): &&(WindowSpec, Arc<Hypothesis>)| {
            let found = hypothesis.language;
            let is_alike = || {
                let Route { detects, prompt, template, .. } = self.route();
                let was_found = done.goal == Goal::Text(None) && goal == Goal::Text(Some(found));
                !detects || (was_found && prompt.substitute(found, template.task).is_none())
            };
            done.range == range && done.route == self.route && (done.goal == goal || is_alike())
        };
        let found = self.results.iter().find(fits).map(|(_, hypothesis)| hypothesis.clone());
        found.ok_or_else(|| vec![WindowSpec { range, route: self.route, goal }])
    }

    fn retry_in_halves(
        &self,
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
        let decoded = all(halves.iter().map(|half| self.decode(half.clone(), language)))?;
        if !halves.iter().zip(&decoded).any(|(half, passes)| coverage::is_fluent(self.span, half, passes)) {
            return Ok(passes);
        }
        let retry = |(half, passes)| self.retry_in_halves(half, passes, language, halvings - 1);
        let retried = all(halves.into_iter().zip(decoded).map(retry))?.concat();
        Ok(if coverage::prefers_parts(&passes, &retried) { retried } else { passes })
    }
}

/// Waits for all the windows that any outcome waits for, so that they share a batch.
pub fn all<T>(outcomes: impl Iterator<Item = Outcome<T>>) -> Outcome<Vec<T>> {
    let mut done = Vec::new();
    let mut missing = Vec::new();
    outcomes.for_each(|outcome| outcome.map_or_else(|specs| missing.extend(specs), |it| done.push(it)));
    if missing.is_empty() { Ok(done) } else { Err(missing) }
}

/// Where to halve a range: in the longest pause that is not near either end, if there is one.
fn middle(span: &Span, range: &Range<usize>) -> usize {
    let inner = range.start + range.len() / 5..range.end - range.len() / 5;
    let pauses = span.pauses.iter().filter(|pause| inner.contains(&span.middle_of(pause)));
    let longest = pauses.max_by(|a, b| (a.end - a.start).total_cmp(&(b.end - b.start)));
    longest.map_or(range.start + range.len() / 2, |pause| span.middle_of(pause))
}
