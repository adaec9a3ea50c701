//! The stage from spans to passes: which windows each span needs, in which language and of which model.
//!
//! `retry`, `language` and `review` plan one span, and `route` says which model does what. The `Planner` holds the spans
//! that are under way, and settles the language between them.

mod language;
mod prompt;
mod retry;
mod review;
mod route;
#[cfg(test)]
mod tests;
mod vote;
mod window;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use whisperq_model::{Hypothesis, Tokens, Window, WindowId};
use whisperq_protocol::language::Language;

use crate::data::{OtherLanguage, Pass, Span};
use crate::quality::language::is_clear;
use retry::{Outcome, Plan};
pub use route::{Route, Routes};
pub use vote::MAX_HELD_SAMPLES;
use vote::{LanguageRun, Votes};
pub use window::{Goal, WindowSpec};

/// For each span that may wait for the engine, this many may wait for an earlier one to finish.
pub const BACKLOG: usize = 8;

/// Spans are `Transcribed` in the order in which they went in.
pub enum Step {
    Submit(WindowId, Window),
    NeedModels,
    Transcribed { span: Span, passes: Vec<Pass>, other_languages: Vec<OtherLanguage> },
}

#[derive(Default)]
pub struct Planner {
    pub routes: Routes,
    /// Each stretch of speech is transcribed in its own language.
    mixed: bool,
    is_live: bool,
    spans: VecDeque<OpenSpan>,
    /// `None` once the language is known, and in a stream, which cannot wait for a vote.
    votes: Option<Votes>,
    /// How many of `spans` have voted.
    voted: usize,
    /// The recording's language, as given or voted for.
    pub language: Option<Language>,
    pub language_probability: Option<f64>,
    /// In a stream, the language that each channel last clearly spoke.
    pub speaking: BTreeMap<usize, Language>,
    steps: VecDeque<Step>,
    next_id: WindowId,
}

#[derive(Default)]
struct OpenSpan {
    span: Span,
    running: BTreeMap<WindowId, WindowSpec>,
    results: Vec<(WindowSpec, Arc<Hypothesis>)>,
    expected: Option<Language>,
    /// `None` until the span's languages are detected.
    runs: Option<Vec<LanguageRun>>,
    /// `None` until it is decided whether a language is imposed on the span's runs. Then that language, if any is.
    imposed: Option<Option<Language>>,
    /// `None` while the span needs more windows.
    passes: Option<Vec<Pass>>,
}

impl OpenSpan {
    fn expect(&mut self, language: Option<Language>) {
        if std::mem::replace(&mut self.expected, language) != language {
            self.runs = None;
        }
    }

    fn finish(self) -> Step {
        let other = |run: LanguageRun| {
            let is_other = run.is_sure && self.imposed.flatten().is_some_and(|it| it != run.language);
            let time = self.span.voice_time(run.range).filter(|_| is_other || run.is_unknown)?;
            Some(OtherLanguage { time, language: is_other.then_some(run.language) })
        };
        let other_languages = self.runs.into_iter().flatten().filter_map(other).collect();
        Step::Transcribed { span: self.span, passes: self.passes.unwrap_or_default(), other_languages }
    }
}

impl Planner {
    pub fn new(routes: Routes, mixed: bool, is_live: bool) -> Self {
        let language = routes.given;
        let votes = (language.is_none() && !is_live).then(Votes::default);
        Self { routes, mixed, is_live, votes, language, ..Self::default() }
    }

    pub fn push(&mut self, span: Span) {
        self.spans.push_back(OpenSpan { expected: self.expected(span.channel), span, ..OpenSpan::default() });
    }

    pub fn on_result(&mut self, id: WindowId, hypothesis: Hypothesis) {
        let found = self.spans.iter_mut().find_map(|open| Some((open.running.remove(&id)?, open)));
        if let Some((spec, open)) = found {
            open.results.push((spec, hypothesis.into()));
        }
    }

    /// `None` until a span or a result comes. `ended` says that no more spans will.
    pub fn poll(&mut self, ended: bool) -> Option<Step> {
        if self.steps.is_empty() {
            (0..self.spans.len()).for_each(|index| self.detect_languages(index));
            self.vote(ended);
            self.impose_languages();
            (0..self.spans.len()).for_each(|index| self.transcribe(index));
            let done = self.spans.iter().take_while(|open| open.passes.is_some()).count();
            let done = if self.votes.is_some() { done.min(self.voted) } else { done };
            self.steps.extend(self.spans.drain(..done).map(OpenSpan::finish));
            self.voted = self.voted.saturating_sub(done);
        }
        self.steps.pop_front()
    }

    pub fn is_empty(&self) -> bool {
        self.spans.is_empty()
    }

    pub fn unfinished(&self) -> usize {
        self.spans.iter().filter(|open| !open.running.is_empty()).count()
    }

    /// Whether another span fits, if `ahead` may wait for the engine at once.
    pub fn has_room(&self, ahead: usize) -> bool {
        self.unfinished() < ahead && self.spans.len() - self.voted < BACKLOG * ahead
    }

    pub fn expected(&self, channel: usize) -> Option<Language> {
        self.language.or(self.speaking.get(&channel).copied()).filter(|_| !self.mixed)
    }

    fn detect_languages(&mut self, index: usize) {
        if self.spans[index].runs.is_none() {
            let mixed = self.mixed;
            self.spans[index].runs = self.follow(index, |plan| plan.language_runs(mixed));
        }
    }

    /// Spans vote in their order, and wait for the result.
    fn vote(&mut self, ended: bool) {
        let Some(votes) = &mut self.votes else { return };
        while let Some(OpenSpan { span, runs: Some(runs), imposed, .. }) =
            self.spans.get_mut(self.voted).filter(|_| !votes.is_settled())
        {
            if !votes.add(span, runs) {
                *imposed = Some(None);
            }
            self.voted += 1;
        }
        if votes.is_settled() || (ended && self.voted == self.spans.len()) {
            (self.language, self.language_probability) = votes.leader().unzip();
            // Spans that did not vote are detected again with the result in mind, whenever they were cut. So are those
            // that would be written in another language, which takes more evidence against a known one.
            let is_first_writer = self.routes.writer(self.language) == 0;
            for (index, open) in self.spans.iter_mut().enumerate().filter(|(_, it)| it.imposed.is_none()) {
                let differs = |run: &LanguageRun| run.is_independent && Some(run.language) != self.language;
                if index >= self.voted || (is_first_writer && open.runs.iter().flatten().any(differs)) {
                    open.expect(self.language.filter(|_| !self.mixed));
                }
            }
            self.votes = None;
            self.voted = 0;
            (0..self.spans.len()).for_each(|index| self.detect_languages(index));
        }
    }

    /// In a stream with no language given, each channel keeps its language until it clearly speaks another.
    fn impose_languages(&mut self) {
        let follows_channels = self.is_live && self.language.is_none();
        let mut waiting_channels = Vec::new();
        for index in 0..self.spans.len() {
            let channel = self.spans[index].span.channel;
            let expected = self.expected(channel);
            let is_due = self.mixed || (self.votes.is_none() && !waiting_channels.contains(&channel));
            let follows = follows_channels && self.spans[index].imposed.is_none();
            // An earlier utterance may have changed the language since this one was cut.
            if follows && is_due {
                self.spans[index].expect(expected);
                self.detect_languages(index);
            }
            let OpenSpan { runs, imposed, .. } = &mut self.spans[index];
            let Some(runs) = runs.as_mut().filter(|_| is_due) else {
                waiting_channels.extend(follows_channels.then_some(channel));
                continue;
            };
            for run in runs.iter_mut().filter(|_| follows) {
                run.is_independent |= is_clear(run.probability, run.weight);
                self.speaking.extend(run.is_sure.then_some((channel, run.language)));
            }
            imposed.get_or_insert(expected);
        }
    }

    fn transcribe(&mut self, index: usize) {
        let OpenSpan { runs: Some(runs), imposed: Some(imposed), passes: None, .. } = &self.spans[index]
        else {
            return;
        };
        let language = |run: &LanguageRun| imposed.filter(|_| !run.is_independent).unwrap_or(run.language);
        let parts: Vec<_> = runs.iter().map(|run| (run.range.clone(), language(run))).collect();
        let passes = self.follow(index, |plan| {
            retry::all(parts.into_iter().map(|(range, language)| plan.transcribe(range, language)))
        });
        // The vote counts a span's samples, so they stay until it has voted.
        if passes.is_some() && (self.votes.is_none() || index < self.voted) {
            self.spans[index].span.samples = Arc::default();
        }
        self.spans[index].passes = passes.map(|passes| passes.concat());
    }

    /// Returns what `plan` makes of a span, or else submits the windows that it lacks.
    fn follow<T>(&mut self, index: usize, plan: impl FnOnce(Plan) -> Outcome<T>) -> Option<T> {
        // The plan is followed again once all that it asked for has come.
        let OpenSpan { span, running, results, expected, .. } =
            self.spans.get_mut(index).filter(|it| it.running.is_empty())?;
        let route = self.routes.writer(*expected);
        let missing = match plan(Plan { span, results, routes: &self.routes, route, expected: *expected }) {
            Ok(result) => return Some(result),
            Err(missing) => missing,
        };
        if missing.iter().any(|spec| spec.route == self.routes.all.len()) {
            if !self.steps.iter().any(|step| matches!(step, Step::NeedModels)) {
                self.steps.push_back(Step::NeedModels);
            }
            return None;
        }
        for spec in missing {
            let mut window = spec.window(span, &self.routes);
            if results.iter().any(|(_, earlier)| earlier.decode.is_some_and(|decode| decode.prompt_dropped)) {
                window.decoder.prompt = Tokens::default();
            }
            self.steps.push_back(Step::Submit(self.next_id, window));
            running.insert(self.next_id, spec);
            self.next_id += 1;
        }
        None
    }
}
