//! Makes an engine's window of a part of a span.

use std::ops::Range;

use whisperq_model::{DecoderOptions, Window};
use whisperq_protocol::language::Language;

use super::route::{Route, Routes};
use crate::data::{Evidence, Span};
use crate::quality::SingleAttempt;

#[derive(Clone, PartialEq)]
pub struct WindowSpec {
    /// A range of the span's samples.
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

impl WindowSpec {
    pub fn window(&self, span: &Span, routes: &Routes) -> Window {
        let Self { range, route, goal } = self.clone();
        let Route { template, prompt, .. } = &routes.all[route];
        let language = if let Goal::Text(language) = goal { language } else { None };
        let substitute = language.and_then(|language| prompt.substitute(language, template.task));
        let prompt = substitute.unwrap_or(&template.decoder.prompt).clone();
        let is_whole = range.len() == span.samples.len();
        let is_second_opinion = language.is_some() && route != routes.writer(language);
        Window {
            decoder: DecoderOptions { prompt, ..template.decoder.clone() },
            samples: if is_whole { span.samples.clone() } else { span.samples[range.clone()].into() },
            languages: language.map_or_else(|| template.languages.clone(), |language| vec![language]),
            detect_only: goal == Goal::Language,
            voice_s: (span.evidence == Evidence::Speech).then(|| span.voice_in(range.clone())),
            silences: span.silences_in(range.clone()),
            speech: span.voice_range(range).filter(|_| span.evidence == Evidence::Speech),
            // Trying again cannot make a second opinion surer, only costlier.
            fallback: if is_second_opinion { Some(&SingleAttempt) } else { template.fallback },
            // A seam is found by the times of words.
            align: template.align || span.overlaps,
            ..template.clone()
        }
    }
}
