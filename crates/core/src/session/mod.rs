//! Wires the stages that take one recording from samples to text.
//!
//! Samples are pushed in, and `poll` gives windows to run and events to emit. The outcome depends neither on how the
//! samples are divided into pushes nor on the order in which results return. `live` makes a stream of a session.

mod channels;
pub mod live;
mod settings;
#[cfg(test)]
mod tests;
mod voices;

use std::sync::Arc;

use whisperq_model::{Hypothesis, Piece, Window, WindowId};
use whisperq_protocol::language::Language;

use crate::cut::Endpointing;
pub use crate::data::Event;
use crate::data::Span;
use crate::join::Joiner;
use crate::plan::{Planner, Step};
pub use crate::plan::{Route, Routes};
use crate::style::Style;
pub use crate::voice::Detection;
use channels::Channels;
pub use settings::Settings;
use voices::Voices;

pub enum Action {
    /// Run this window, and give its hypothesis to `on_result`.
    Submit(WindowId, Window),
    /// Run the speaker models on these samples, and give their pieces to `on_pieces`.
    FindVoices(WindowId, Arc<[f32]>),
    Emit(Event),
    /// There is room for another span: push samples until `cut` gives one, or the audio ends. Memory is
    /// bounded if that is done only when asked for.
    NeedAudio,
    /// A second opinion is wanted of a model that is not loaded yet. Call `set_routes` before the next `poll`.
    NeedModels,
    Done,
}

pub struct Session {
    channels: Channels,
    planner: Planner,
    joiner: Joiner,
    style: Style,
    /// `None` without speakers.
    voices: Option<Voices>,
    ahead: usize,
}

impl Session {
    pub fn new(settings: Settings) -> Self {
        Self::with_endpointing(settings, None)
    }

    fn with_endpointing(settings: Settings, endpointing: Option<Endpointing>) -> Self {
        let Settings { routes, detection, cutting, mixed, style, finds_voices, ahead } = settings;
        Self {
            channels: Channels::new(cutting, detection, endpointing),
            planner: Planner::new(routes, mixed, endpointing.is_some()),
            joiner: Joiner::new(endpointing.is_some()),
            style,
            voices: finds_voices.then(Voices::default),
            ahead,
        }
    }

    /// Takes the next samples of each channel, all equally many.
    pub fn push(&mut self, channels: &[Vec<f32>]) {
        self.channels.push(channels);
    }

    pub fn end(&mut self) {
        self.channels.ended = true;
    }

    /// The samples pushed so far, in each channel.
    pub fn pushed(&self) -> usize {
        self.channels.length
    }

    pub fn has_ended(&self) -> bool {
        self.channels.ended
    }

    /// Whether a file's samples so far allow a `cut`.
    pub fn can_cut(&self) -> bool {
        self.channels.has_longest()
    }

    /// Cuts one span, if the samples so far allow it. This is the only slow call: it detects the voice.
    pub fn cut(&mut self) -> bool {
        self.channels.next().map(|span| self.begin(span)).is_some()
    }

    fn begin(&mut self, span: Span) {
        self.voices.iter_mut().for_each(|voices| voices.push(&span));
        self.planner.push(span);
    }

    /// Answers `NeedModels` with the routes so far, followed by those of the models that were loaded.
    pub fn set_routes(&mut self, routes: Routes) {
        self.planner.routes = routes;
    }

    pub fn routes(&self) -> &Routes {
        &self.planner.routes
    }

    pub fn on_result(&mut self, id: WindowId, hypothesis: Hypothesis) {
        self.planner.on_result(id, hypothesis);
    }

    pub fn on_pieces(&mut self, id: WindowId, pieces: Vec<Piece>) {
        if let Some(voices) = &mut self.voices {
            voices.on_pieces(id, pieces);
        }
    }

    /// `None` until a result comes. After `NeedAudio` too there is nothing more until samples or a result come.
    pub fn poll(&mut self) -> Option<Action> {
        let is_drained = self.channels.is_drained();
        while let Some(step) = self.planner.poll(is_drained) {
            let (span, passes, other_languages) = match step {
                Step::Submit(id, window) => return Some(Action::Submit(id, window)),
                Step::NeedModels => return Some(Action::NeedModels),
                Step::Transcribed { span, passes, other_languages } => (span, passes, other_languages),
            };
            let mut event = Event { other_languages, ..self.joiner.push(&span, &passes) };
            self.style.apply(&mut event);
            match &mut self.voices {
                Some(voices) => voices.on_text(event, passes.iter().any(|pass| pass.kept)),
                None => return Some(Action::Emit(event)),
            }
        }
        if let Some(voices) = &mut self.voices {
            let submit = voices.next_to_submit().map(|(id, samples)| Action::FindVoices(id, samples));
            if let Some(action) = submit.or_else(|| voices.next_event().map(Action::Emit)) {
                return Some(action);
            }
        }
        if is_drained {
            return self.is_idle().then_some(Action::Done);
        }
        (self.planner.has_room(self.ahead) && self.unfinished() < self.ahead).then_some(Action::NeedAudio)
    }

    /// Whether every span so far has been emitted.
    fn is_idle(&self) -> bool {
        self.planner.is_empty() && self.voices.as_ref().is_none_or(Voices::is_empty)
    }

    /// The language as given or detected. `None` while that is open, and for good if there was no speech.
    pub fn language(&self) -> Option<Language> {
        self.planner.language
    }

    /// `None` unless the language was detected.
    pub fn language_probability(&self) -> Option<f64> {
        self.planner.language_probability
    }

    /// How many spans are waiting for the engine, as of the last `poll`.
    pub fn unfinished(&self) -> usize {
        self.planner.unfinished().max(self.voices.as_ref().map_or(0, Voices::unfinished))
    }
}
