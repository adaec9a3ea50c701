//! One recording's way from samples to text.
//!
//! Samples are pushed in, and `poll` gives windows to run and events to emit. `cut` divides the samples
//! into spans, `retry` says which windows a span needs, `language` settles what is spoken, and `join`
//! makes final phrases of the results. The outcome depends neither on how the samples are divided into
//! pushes nor on the order in which results return.

mod cut;
mod join;
mod language;
mod retry;
mod seam;
mod settings;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;

use whisperq_engine::{Hypothesis, Window, WindowId};
use whisperq_protocol::language::Language;

use cut::Cutter;
pub use cut::{Cutting, Span};
pub use join::Event;
use join::Joiner;
use language::Votes;
pub use retry::Pass;
use retry::{Part, Plan};
pub use settings::Settings;

/// For each span that may wait for the engine, this many may wait for an earlier one to finish.
const BACKLOG: usize = 8;

pub enum Action {
    /// Run this window, and give its hypothesis to `on_result`.
    Submit(WindowId, Window),
    Emit(Event),
    /// There is room for another span: push samples until `cut` gives one, or the audio ends. Memory is
    /// bounded if that is done only when asked for.
    NeedAudio,
    Done,
}

pub struct Session {
    settings: Settings,
    cutter: Cutter,
    /// Those that have been cut and not yet joined, in order.
    spans: VecDeque<OpenSpan>,
    /// `None` once the language is known.
    votes: Option<Votes>,
    /// How many of `spans` have voted, and are held in case the language turns out to be another.
    held: usize,
    language: Option<Language>,
    joiner: Joiner,
    actions: VecDeque<Action>,
    next_id: WindowId,
}

#[derive(Default)]
struct OpenSpan {
    span: Span,
    running: Vec<(WindowId, Part)>,
    results: Vec<(Part, Hypothesis)>,
    /// Its accepted hypotheses. `None` while it needs more windows.
    passes: Option<Vec<(usize, Hypothesis)>>,
}

impl OpenSpan {
    fn is_wordless(&self) -> bool {
        self.passes.as_ref().is_some_and(Vec::is_empty)
    }
}

impl Session {
    pub fn new(settings: Settings) -> Self {
        let language = settings.template.language();
        Self {
            cutter: Cutter::new(settings.cutting),
            spans: VecDeque::new(),
            votes: language.is_none().then(Votes::default),
            held: 0,
            language,
            joiner: Joiner::default(),
            actions: VecDeque::new(),
            next_id: 0,
            settings,
        }
    }

    /// Takes the next samples of each channel, all equally many.
    pub fn push(&mut self, channels: &[Vec<f32>]) {
        self.cutter.push(channels);
    }

    pub fn end(&mut self) {
        self.cutter.end();
    }

    /// Cuts one span, if the samples so far allow it. This is the only slow call: it detects the voice.
    pub fn cut(&mut self) -> bool {
        let span = self.cutter.next();
        span.map(|span| self.spans.push_back(OpenSpan { span, ..OpenSpan::default() })).is_some()
    }

    pub fn on_result(&mut self, id: WindowId, hypothesis: Hypothesis) {
        for open in &mut self.spans {
            if let Some(at) = open.running.iter().position(|(running, _)| *running == id) {
                return open.results.push((open.running.swap_remove(at).1, hypothesis));
            }
        }
    }

    /// `None` until a result comes. After `NeedAudio` too there is nothing more until samples or a result come.
    pub fn poll(&mut self) -> Option<Action> {
        if self.actions.is_empty() {
            self.advance();
        }
        self.actions.pop_front().or_else(|| match self.cutter.is_drained() {
            true => self.spans.is_empty().then_some(Action::Done),
            false => self.has_room().then_some(Action::NeedAudio),
        })
    }

    /// As given or detected. `None` while that is open, and for good if there was no speech.
    pub fn language(&self) -> Option<Language> {
        self.language
    }

    /// How many spans need the engine.
    pub fn unfinished(&self) -> usize {
        self.spans.iter().filter(|open| open.passes.is_none()).count()
    }

    fn has_room(&self) -> bool {
        let ahead = if self.votes.is_some() { 1 } else { self.settings.ahead };
        self.unfinished() < ahead && self.spans.len() - self.held < BACKLOG * ahead
    }

    fn advance(&mut self) {
        self.detect_language();
        if self.votes.is_some() {
            return;
        }
        for index in 0..self.spans.len() {
            if self.follow_plan(index) {
                self.spans[index].span.samples = Default::default();
            }
        }
        while self.spans.front().is_some_and(|open| open.passes.is_some()) {
            self.emit_first();
        }
    }

    /// Until the language is known, spans go to the engine one by one.
    fn detect_language(&mut self) {
        while self.votes.is_some() && self.held < self.spans.len() && self.follow_plan(self.held) {
            let first = self.spans[self.held].passes.iter().flatten().next();
            match (first, &mut self.votes) {
                (Some((_, hypothesis)), Some(votes)) => {
                    votes.add(hypothesis);
                    self.held += 1;
                    if votes.is_settled() {
                        self.settle_language();
                    }
                }
                _ if self.held == 0 => self.emit_first(),
                // Only the last of several wordless spans is kept, so a long silence takes no memory.
                _ if self.spans[self.held - 1].is_wordless() => drop(self.spans.remove(self.held - 1)),
                _ => self.held += 1,
            }
        }
        if self.cutter.is_drained() && self.held == self.spans.len() {
            self.settle_language();
        }
    }

    /// Spans that were decoded in another language begin again.
    fn settle_language(&mut self) {
        let Some(votes) = self.votes.take() else { return };
        (self.language, self.held) = (votes.leader(), 0);
        let differs = |(_, hypothesis): &(usize, Hypothesis)| Some(hypothesis.language) != self.language;
        for open in &mut self.spans {
            open.passes.take_if(|passes| passes.iter().any(differs));
        }
    }

    /// Submits the windows that a span lacks, and returns whether it has all its passes.
    fn follow_plan(&mut self, index: usize) -> bool {
        let (open, Settings { template, cutting, .. }) = (&mut self.spans[index], &self.settings);
        if open.passes.is_some() {
            return true;
        }
        let OpenSpan { span, results, .. } = &*open;
        match (Plan { span, results, language: self.language, detect_voice: cutting.detect_voice }).follow() {
            Ok(passes) => {
                open.passes =
                    Some(passes.into_iter().map(|(from, hypothesis)| (from, hypothesis.clone())).collect())
            }
            Err(mut missing) => {
                missing.retain(|part| open.running.iter().all(|(_, running)| running != part));
                for part in missing {
                    self.actions.push_back(Action::Submit(self.next_id, window(&open.span, &part, template)));
                    open.running.push((self.next_id, part));
                    self.next_id += 1;
                }
            }
        }
        open.passes.is_some()
    }

    fn emit_first(&mut self) {
        if let Some(OpenSpan { span, passes: Some(passes), .. }) = self.spans.pop_front() {
            self.actions.push_back(Action::Emit(self.joiner.push(&span, &passes)));
        }
    }
}

fn window(span: &Span, part: &Part, template: &Window) -> Window {
    let is_whole = part.range.len() == span.samples.len();
    Window {
        samples: if is_whole { span.samples.clone() } else { span.samples[part.range.clone()].into() },
        languages: part.language.map_or_else(|| template.languages.clone(), |language| vec![language]),
        // A seam is found by the times of words.
        align: template.align || span.overlaps,
        ..template.clone()
    }
}
