//! Planning from given spans, without a cutter.

use whisperq_audio::vad::HOP;
use whisperq_model::{Segment, Token};
use whisperq_protocol::{samples, seconds};

use super::*;
use crate::data::Evidence;

impl Planner {
    /// The spans that have not come out yet.
    pub(crate) fn held(&self) -> impl Iterator<Item = &Span> {
        self.spans.iter().map(|open| &open.span)
    }
}

/// One model that knows all languages.
fn planner(given: Option<Language>, is_live: bool) -> Planner {
    let route = Route {
        template: Window { languages: Vec::from_iter(given), ..Window::plain(Vec::new()) },
        name: String::new(),
        detects: true,
        takes_prefix: true,
        writes: Language::all().collect(),
        prompt: prompt::Prompt::default(),
        warnings: Vec::new(),
    };
    Planner::new(Routes { all: vec![route], given, has_more: false }, false, is_live)
}

/// Speech throughout.
fn span(seconds: f64) -> Span {
    let length = samples(seconds);
    Span {
        samples: vec![0.1; length].into(),
        voiced: vec![true; length / HOP],
        evidence: Evidence::Speech,
        ..Span::default()
    }
}

fn text(language: Language, end: f64, tokens_a_second: f64) -> Hypothesis {
    let tokens = vec![Token { probability: 0.9, ..Token::default() }; (tokens_a_second * end) as usize];
    Hypothesis::new(0, language, vec![Segment { start: 0.0, end, tokens }])
}

/// Each span's passes.
fn run(mut planner: Planner, spans: Vec<Span>, model: impl Fn(&Window) -> Hypothesis) -> Vec<Vec<Pass>> {
    spans.into_iter().for_each(|span| planner.push(span));
    let mut all = Vec::new();
    while let Some(step) = planner.poll(true) {
        match step {
            Step::Submit(id, window) => planner.on_result(id, model(&window)),
            Step::NeedModels => panic!("the one model needs no second opinion"),
            Step::Transcribed { passes, .. } => all.push(passes),
        }
    }
    assert!(planner.is_empty());
    all
}

fn ends(passes: &[Pass]) -> Vec<f64> {
    passes.iter().map(|pass| seconds(pass.range.end)).collect()
}

#[test]
fn the_rest_of_a_window_that_stops_early_gets_another() {
    let model = |window: &Window| {
        let resume_at = (window.seconds() > 6.0).then_some(samples(6.0));
        Hypothesis { resume_at, ..text(Language::ENGLISH, window.seconds().min(6.0), 4.0) }
    };
    let passes = run(planner(Some(Language::ENGLISH), false), vec![span(16.0)], model);
    assert_eq!(ends(&passes[0]), [6.0, 12.0, 16.0]);
}

#[test]
fn a_span_with_too_little_text_is_halved_at_its_longest_pause() {
    let model = |window: &Window| {
        text(Language::ENGLISH, window.seconds(), if window.seconds() > 12.0 { 0.5 } else { 4.0 })
    };
    let span = Span { pauses: vec![5.5..6.5, 8.0..8.25], ..span(16.0) };
    let passes = run(planner(Some(Language::ENGLISH), false), vec![span], model);
    assert_eq!(ends(&passes[0]), [6.0, 16.0]);
}

#[test]
fn a_file_is_written_in_the_language_of_most_of_it_and_a_stream_follows_its_speaker() {
    let german = Language::parse("de").unwrap();
    let model = |window: &Window| {
        let spoken = if window.seconds() > 5.0 { german } else { Language::ENGLISH };
        text(window.language().unwrap_or(spoken), window.seconds(), 4.0)
    };
    for (is_live, expected) in [(false, ["de", "de"]), (true, ["en", "de"])] {
        let passes = run(planner(None, is_live), vec![span(4.0), span(8.0)], model);
        assert_eq!(Vec::from_iter(passes.concat().iter().map(|pass| pass.language.code())), expected);
    }
}
