//! Partials: passes over one channel's open utterance.

use std::ops::Range;

use whisperq_model::{DecoderOptions, Hypothesis, Token, TokenId, Tokens, Window};
use whisperq_protocol::SAMPLE_RATE;
use whisperq_protocol::language::Language;

use crate::data::{Event, Pass, Span};
use crate::join::Joiner;
use crate::plan::{Goal, Routes, WindowSpec};
use crate::quality::{self, Candidate, SingleAttempt, Verdict, opinion};
use crate::text_language::identify;

/// The first partial comes after this many samples of an utterance, and the others at this interval.
const FIRST: usize = SAMPLE_RATE * 6 / 10;
const INTERVAL: usize = SAMPLE_RATE;
/// Passes over less than this are cheap and come at a shorter interval, so that the first words are soon confirmed.
const EARLY: usize = SAMPLE_RATE * 18 / 10;
const EARLY_INTERVAL: usize = SAMPLE_RATE * 4 / 10;
/// The last tokens of a pass may belong to a word that was cut off.
const UNSETTLED_TOKENS: usize = 2;

#[derive(Default)]
pub struct Partials {
    /// How far the latest pass reached.
    pub reached: usize,
    was_dropped: bool,
    running: Option<Running>,
    /// The latest pass, unless it was dropped.
    previous: Option<Previous>,
}

struct Running {
    span: Span,
    route: usize,
    expected: Option<Language>,
}

struct Previous {
    route: usize,
    language: Language,
    tokens: Vec<TokenId>,
    /// The first of `tokens`, which the pass before had too.
    agreed: Tokens,
}

impl Partials {
    pub fn is_due(&self, utterance: &Range<usize>) -> bool {
        let interval = match self.was_dropped {
            _ if self.reached < utterance.start + EARLY => EARLY_INTERVAL,
            true => INTERVAL / 2,
            false => INTERVAL,
        };
        utterance.len() >= FIRST
            && (self.reached <= utterance.start || utterance.end >= self.reached + interval)
    }

    /// Forcing the tokens that two passes agree on saves most of the decoder's steps.
    pub fn begin(&mut self, span: Span, expected: Option<Language>, routes: &Routes) -> Window {
        let route = routes.writer(expected);
        let previous = self.previous.as_ref().filter(|it| it.route == route && !it.agreed.is_empty());
        let goal = Goal::Text(routes.given.or(previous.map(|it| it.language)));
        let prefix = previous.filter(|_| routes.all[route].takes_prefix).map(|it| it.agreed.clone());
        let window = WindowSpec { range: 0..span.samples.len(), route, goal }.window(&span, routes);
        self.running = Some(Running { span, route, expected });
        let decoder =
            DecoderOptions { prefix: prefix.unwrap_or_default(), timestamps: false, ..window.decoder };
        Window { decoder, fallback: Some(&SingleAttempt), align: false, ..window }
    }

    /// The pass's phrases, unless the quality rules drop it. Then the next pass comes sooner.
    pub fn finish(&mut self, hypothesis: Hypothesis, routes: &Routes) -> Option<Event> {
        let Running { span, route, expected } = self.running.take()?;
        let range = 0..span.samples.len();
        let voice_s = span.voice_in(range.clone());
        let mut pass =
            Pass { range, language: hypothesis.language, hypothesis: hypothesis.into(), kept: true };
        let is_doubted = if routes.all[route].detects {
            let is_clear = quality::language::is_clear(pass.hypothesis.language_probability, voice_s);
            expected.is_some_and(|expected| expected != pass.language) && !is_clear
        } else {
            let candidate = Candidate::new(&span, &pass.range, std::slice::from_ref(&pass));
            let known = &routes.all[route].template.languages;
            pass.language = expected.unwrap_or_else(|| identify(&candidate.text, known).language);
            // A partial gets no second opinion.
            opinion::doubts_text(&candidate, pass.language)
                && (opinion::is_garbled(&candidate) || span.evidence.is_weak())
        };
        let Pass { hypothesis, language, .. } = &pass;
        let previous = self.previous.take().filter(|it| it.route == route && it.language == *language);
        let verdict = quality::judge(hypothesis, span.evidence, voice_s);
        self.was_dropped = is_doubted || verdict != Verdict::Accept || quality::is_incomplete(hypothesis);
        if self.was_dropped {
            return None;
        }
        let agreed = agreed(hypothesis, previous.as_ref().map_or(&[], |it| &it.tokens));
        let tokens = hypothesis.tokens().map(|token| token.id).collect();
        self.previous = Some(Previous { route, language: *language, tokens, agreed });
        Some(Joiner::default().push(&span, &[pass]))
    }
}

/// The beginning that two passes have in common. It ends before a word, and so never inside a character.
fn agreed(hypothesis: &Hypothesis, previous: &[TokenId]) -> Tokens {
    let tokens: Vec<&Token> = hypothesis.tokens().collect();
    let common = tokens.iter().zip(previous).take_while(|(new, old)| new.id == **old).count();
    let settled = common.min(tokens.len().saturating_sub(UNSETTLED_TOKENS));
    let begins_word = |token: &&Token| matches!(token.bytes.first(), Some(b' ' | 0xe0..));
    hypothesis.prefix(tokens.iter().take(settled + 1).rposition(begins_word).unwrap_or(0))
}
