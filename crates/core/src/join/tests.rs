//! Joining from given passes, without a planner.

use whisperq_model::{Hypothesis, Segment, Token};
use whisperq_protocol::language::Language;
use whisperq_protocol::{SkipReason, samples};

use super::*;

/// One segment, with a second for each word.
fn pass(text: &str) -> Pass {
    let token = |(word, start): (&str, u8)| Token {
        id: 0,
        bytes: format!(" {word}").into(),
        probability: 0.9,
        time: Some(start.into()..(start + 1).into()),
    };
    let tokens: Vec<Token> = text.split(' ').zip(0..).map(token).collect();
    let end = tokens.len() as f64;
    let hypothesis = Hypothesis::new(0, Language::ENGLISH, vec![Segment { start: 0.0, end, tokens }]);
    Pass { range: 0..samples(end), hypothesis: hypothesis.into(), language: Language::ENGLISH, kept: true }
}

#[test]
fn across_an_overlap_a_file_waits_for_the_whole_phrase_and_a_stream_gets_the_settled_words() {
    let first = Span { settled: samples(2.0), ..Span::default() };
    let second =
        Span { offset: samples(2.0), shared_until: samples(5.0), settled: samples(7.0), ..Span::default() };
    for (is_live, expected) in [(false, ["", " a b c d e f g"]), (true, [" a b", " c d e f g"])] {
        let mut joiner = Joiner::new(is_live);
        let events = [joiner.push(&first, &[pass("a b c d x")]), joiner.push(&second, &[pass("y d e f g")])];
        assert_eq!(events.map(|event| event.phrases.iter().map(Phrase::text).collect::<String>()), expected);
    }
}

#[test]
fn a_pass_that_was_not_kept_is_listed_with_its_text() {
    let span = Span { voiced: vec![true; samples(2.0) / HOP], settled: samples(2.0), ..Span::default() };
    let event = Joiner::default().push(&span, &[Pass { kept: false, ..pass("Thank you.") }]);
    assert_eq!(event.phrases, []);
    assert_eq!(
        event.skipped,
        [whisperq_protocol::Skipped::new(0.0..2.0, SkipReason::Doubtful, Some("Thank you."), 0)]
    );
}
