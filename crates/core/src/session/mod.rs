//! One recording's way from samples to text.
//!
//! Samples are pushed in, and `poll` gives windows to run and events to emit. `cut` divides the samples into
//! spans by what `voice` finds, `retry` says which windows a span needs, `language` settles what is spoken,
//! `route` which model writes it, `review` asks for a second opinion, and `join` makes final phrases of the results.
//! The outcome depends neither on how the samples are divided into pushes nor on the order in which results return.
//! `endpoint` finds the utterances of live audio, and `live` makes a stream of a session.

mod cut;
mod endpoint;
mod join;
mod language;
pub mod live;
mod prompt;
mod retry;
mod review;
mod route;
mod seam;
mod settings;
mod span;
#[cfg(test)]
mod tests;
mod turns;
mod voice;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use whisperq_model::{DecoderOptions, Hypothesis, Tokens, Window, WindowId};
use whisperq_protocol::language::Language;

use crate::quality::{self, Draft};
use cut::Cutter;
pub use cut::Cutting;
pub use endpoint::Endpointing;
pub use join::Event;
use join::Joiner;
use language::{Expected, Stretch, Votes};
pub use retry::Pass;
use retry::{Goal, Outcome, Part, Plan};
pub use route::{Route, Routes};
pub use settings::Settings;
pub use span::Span;
pub use voice::{Detection, Evidence};

/// For each span that may wait for the engine, this many may wait for an earlier one to finish.
const BACKLOG: usize = 8;

pub enum Action {
    /// Run this window, and give its hypothesis to `on_result`.
    Submit(WindowId, Window),
    Emit(Event),
    /// There is room for another span: push samples until `cut` gives one, or the audio ends. Memory is
    /// bounded if that is done only when asked for.
    NeedAudio,
    /// A second opinion is wanted of a model that is not loaded yet. Call `set_routes` before the next `poll`.
    NeedModels,
    Done,
}

pub struct Session {
    settings: Settings,
    cutter: Cutter,
    /// Those that have been cut and not yet joined, in order.
    spans: VecDeque<OpenSpan>,
    /// `None` once the language is known.
    votes: Option<Votes>,
    /// How many of `spans` have voted.
    voted: usize,
    language: Option<Language>,
    language_probability: Option<f64>,
    /// For live audio, by channel: the language that it last clearly spoke.
    speaking: BTreeMap<usize, Language>,
    /// One for all channels, or for live audio one for each.
    joiners: BTreeMap<usize, Joiner>,
    actions: VecDeque<Action>,
    next_id: WindowId,
}

#[derive(Default)]
struct OpenSpan {
    span: Span,
    running: Vec<(WindowId, Part)>,
    results: Vec<(Part, Arc<Hypothesis>)>,
    /// The language that its stretches are found with in mind.
    expected: Option<Language>,
    /// `None` until its languages are known.
    stretches: Option<Vec<Stretch>>,
    /// `None` until it is known which language holds for it. Then, that language, if any does.
    held: Option<Option<Language>>,
    /// `None` while it needs more windows.
    passes: Option<Vec<Pass>>,
}

impl OpenSpan {
    fn expect(&mut self, language: Option<Language>) {
        if std::mem::replace(&mut self.expected, language) != language {
            self.stretches = None;
        }
    }
}

impl Session {
    pub fn new(settings: Settings) -> Self {
        let language = settings.routes.given;
        Self {
            cutter: Cutter::new(settings.cutting.clone()),
            spans: VecDeque::new(),
            votes: (language.is_none() && settings.cutting.live.is_none()).then(Votes::default),
            voted: 0,
            language,
            language_probability: None,
            speaking: BTreeMap::new(),
            joiners: BTreeMap::new(),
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
        let open =
            |span: Span| OpenSpan { expected: self.expected(span.channel), span, ..OpenSpan::default() };
        span.map(open).map(|open| self.spans.push_back(open)).is_some()
    }

    /// Those that it had, and any more that were loaded for `NeedModels`.
    pub fn set_routes(&mut self, routes: Routes) {
        self.settings.routes = routes;
    }

    pub fn routes(&self) -> &Routes {
        &self.settings.routes
    }

    pub fn on_result(&mut self, id: WindowId, hypothesis: Hypothesis) {
        for open in &mut self.spans {
            if let Some(at) = open.running.iter().position(|(running, _)| *running == id) {
                return open.results.push((open.running.swap_remove(at).1, hypothesis.into()));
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

    /// If the language was detected.
    pub fn language_probability(&self) -> Option<f64> {
        self.language_probability
    }

    /// How many spans are waiting for the engine, as of the last `poll`.
    pub fn unfinished(&self) -> usize {
        self.spans.iter().filter(|open| !open.running.is_empty()).count()
    }

    fn has_room(&self) -> bool {
        self.unfinished() < self.settings.ahead
            && self.spans.len() - self.voted < BACKLOG * self.settings.ahead
    }

    fn expected(&self, channel: usize) -> Option<Language> {
        self.language.or(self.speaking.get(&channel).copied()).filter(|_| !self.settings.mixed)
    }

    fn advance(&mut self) {
        (0..self.spans.len()).for_each(|index| self.find_languages(index));
        self.vote();
        self.hold_languages();
        (0..self.spans.len()).for_each(|index| self.transcribe(index));
        while self.spans.front().is_some_and(|open| open.passes.is_some())
            && (self.votes.is_none() || self.voted > 0)
        {
            self.emit_first();
        }
    }

    fn find_languages(&mut self, index: usize) {
        if self.spans[index].stretches.is_none() {
            let expected = Expected { language: self.spans[index].expected, changes: self.settings.mixed };
            self.spans[index].stretches = self.follow(index, |plan| plan.stretches(expected));
        }
    }

    /// Spans vote in their order, and wait for the result.
    fn vote(&mut self) {
        let Some(votes) = &mut self.votes else { return };
        while let Some(OpenSpan { span, stretches: Some(stretches), held, .. }) =
            self.spans.get_mut(self.voted).filter(|_| !votes.is_settled())
        {
            if !votes.add(span, stretches) {
                *held = Some(None);
            }
            self.voted += 1;
        }
        if votes.is_settled() || (self.cutter.is_drained() && self.voted == self.spans.len()) {
            (self.language, self.language_probability) = votes.leader().unzip();
            // Later spans are heard with that language in mind, whether or not they were cut before it was known. So are
            // those that would be written in another, which takes more against a known language.
            let is_first_writer = self.settings.routes.writer(self.language) == 0;
            for (index, open) in self.spans.iter_mut().enumerate().filter(|(_, open)| open.held.is_none()) {
                let differs =
                    |stretch: &Stretch| stretch.is_independent && Some(stretch.language) != self.language;
                if index >= self.voted || (is_first_writer && open.stretches.iter().flatten().any(differs)) {
                    open.expect(self.language.filter(|_| !self.settings.mixed));
                }
            }
            (self.votes, self.voted) = (None, 0);
            (0..self.spans.len()).for_each(|index| self.find_languages(index));
        }
    }

    /// Live audio cannot wait for a vote. Each channel keeps its language until it clearly speaks another.
    fn hold_languages(&mut self) {
        let follows = self.settings.cutting.live.is_some() && self.language.is_none();
        let mut waiting_channels = Vec::new();
        for index in 0..self.spans.len() {
            let channel = self.spans[index].span.channel;
            let expected = self.expected(channel);
            let is_due =
                self.settings.mixed || (self.votes.is_none() && !waiting_channels.contains(&channel));
            // An earlier utterance may have changed the language since this one was cut.
            if follows && is_due && self.spans[index].held.is_none() {
                self.spans[index].expect(expected);
                self.find_languages(index);
            }
            let OpenSpan { stretches, held, .. } = &mut self.spans[index];
            let Some(stretches) = stretches.as_mut().filter(|_| is_due) else {
                waiting_channels.extend(follows.then_some(channel));
                continue;
            };
            for stretch in stretches.iter_mut().filter(|_| follows && held.is_none()) {
                stretch.is_independent |= quality::language::is_clear(stretch.probability, stretch.weight);
                self.speaking.extend(stretch.is_sure.then_some((channel, stretch.language)));
            }
            held.get_or_insert(expected);
        }
    }

    fn transcribe(&mut self, index: usize) {
        let open = &self.spans[index];
        let Some((stretches, held)) = open.stretches.clone().zip(open.held).filter(|_| open.passes.is_none())
        else {
            return;
        };
        self.spans[index].passes = self.follow(index, |plan| {
            let transcribe = |stretch: Stretch| {
                plan.transcribe(
                    stretch.range,
                    held.filter(|_| !stretch.is_independent).unwrap_or(stretch.language),
                )
            };
            Ok(retry::all(stretches.into_iter().map(transcribe))?.concat())
        });
        let open = &mut self.spans[index];
        // The vote counts a span's samples.
        if open.passes.is_some() && (self.votes.is_none() || index < self.voted) {
            open.span.samples = Arc::default();
        }
    }

    /// Gives what `plan` makes of a span, or else submits the windows that it lacks.
    fn follow<T>(&mut self, index: usize, plan: impl FnOnce(Plan) -> Outcome<T>) -> Option<T> {
        let open = &mut self.spans[index];
        // The plan is followed again once all that it asked for has come.
        if !open.running.is_empty() {
            return None;
        }
        let submit = |missing: Vec<Part>| {
            if missing.iter().any(|part| part.route == self.settings.routes.all.len()) {
                if !self.actions.iter().any(|action| matches!(action, Action::NeedModels)) {
                    self.actions.push_back(Action::NeedModels);
                }
                return;
            }
            for part in missing {
                let window = window(&open.span, &open.results, &part, &self.settings.routes);
                self.actions.push_back(Action::Submit(self.next_id, window));
                open.running.push((self.next_id, part));
                self.next_id += 1;
            }
        };
        plan(Plan { span: &open.span, results: &open.results, routes: &self.settings.routes })
            .map_err(submit)
            .ok()
    }

    fn emit_first(&mut self) {
        let Some(OpenSpan {
            span, stretches: Some(stretches), passes: Some(passes), held: Some(held), ..
        }) = self.spans.pop_front()
        else {
            return;
        };
        self.voted = self.voted.saturating_sub(1);
        let (is_live, style) = (self.settings.cutting.live.is_some(), self.settings.style);
        let joiner =
            self.joiners.entry(if is_live { span.channel } else { 0 }).or_insert_with(|| Joiner::new(style));
        let mut event = if is_live { joiner.push_live(&span, &passes) } else { joiner.push(&span, &passes) };
        for stretch in stretches {
            let is_other = stretch.is_sure && held.is_some_and(|held| held != stretch.language);
            let time = span.voice_time(stretch.range).filter(|_| is_other || stretch.is_unknown);
            event
                .other_languages
                .extend(time.map(|time| (time, Some(stretch.language).filter(|_| is_other))));
        }
        self.actions.push_back(Action::Emit(event));
    }
}

fn window(span: &Span, earlier: &[(Part, Arc<Hypothesis>)], part: &Part, routes: &Routes) -> Window {
    let Route { template, prompt, .. } = &routes.all[part.route];
    let is_whole = part.range.len() == span.samples.len();
    let drops_prompt =
        earlier.iter().any(|(_, hypothesis)| hypothesis.decode.is_some_and(|decode| decode.prompt_dropped));
    let language = if let Goal::Text(language) = part.goal { language } else { None };
    let substitute = language.and_then(|language| prompt.substitute(language, template.task));
    let prompt =
        if drops_prompt { Tokens::default() } else { substitute.unwrap_or(&template.decoder.prompt).clone() };
    Window {
        decoder: DecoderOptions { prompt, ..template.decoder.clone() },
        samples: if is_whole { span.samples.clone() } else { span.samples[part.range.clone()].into() },
        languages: language.map_or_else(|| template.languages.clone(), |language| vec![language]),
        detect_only: part.goal == Goal::Language,
        voice_s: (span.evidence == Evidence::Speech).then(|| span.voice_in(part.range.clone())),
        speech: span.voice_range(part.range.clone()).filter(|_| span.evidence == Evidence::Speech),
        // Trying again cannot make a second opinion surer, only costlier.
        fallback: if routes.is_second_opinion(part.route, language) {
            Some(&Draft)
        } else {
            template.fallback
        },
        // A seam is found by the times of words.
        align: template.align || span.overlaps,
        ..template.clone()
    }
}
