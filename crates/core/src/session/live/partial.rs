//! Passes over one channel's open utterance.

use std::ops::Range;

use whisperq_engine::{Hypothesis, Token, Window};
use whisperq_protocol::SAMPLE_RATE;
use whisperq_protocol::language::Language;

use crate::quality::{self, Draft, Verdict};
use crate::session::join::Joiner;
use crate::session::retry::Part;
use crate::session::{Pass, Settings, Span, window};
use crate::transcript::Phrase;

/// The first comes after this much of an utterance, and the others at this interval.
const FIRST: usize = SAMPLE_RATE * 6 / 10;
const INTERVAL: usize = SAMPLE_RATE;
/// The last tokens of a pass may belong to a word that was cut off.
const UNSETTLED_TOKENS: usize = 2;

#[derive(Default)]
pub struct Partials {
    /// How far the latest pass reached.
    pub reached: usize,
    /// The one that is running.
    span: Option<Span>,
    tokens: Vec<Token>,
    /// How many of them the pass before had too.
    agreed: usize,
    /// As an earlier pass detected it, for another model to write.
    language: Option<Language>,
}

impl Partials {
    pub fn is_due(&self, utterance: &Range<usize>) -> bool {
        utterance.len() >= FIRST
            && (self.reached <= utterance.start || utterance.end >= self.reached + INTERVAL)
    }

    /// Forcing the tokens that two passes agree on saves most of the decoder's steps.
    pub fn begin(
        &mut self,
        span: Span,
        language: Option<Language>,
        settings: &Settings,
        forces_prefix: bool,
    ) -> Window {
        let part = Part { range: 0..span.samples.len(), language: language.or(self.language) };
        let prefix =
            self.tokens[..self.agreed].iter().filter(|_| forces_prefix).map(|token| token.id).collect();
        let window = window(&span, &[], &part, &settings.routes);
        self.span = Some(span);
        Window { prefix, fallback: Some(&Draft), timestamps: false, align: false, ..window }
    }

    /// The text and its start, unless the pass gave none that can be believed. Then the next comes sooner.
    pub fn finish(&mut self, hypothesis: Hypothesis, settings: &Settings) -> Option<(String, f64)> {
        let span = self.span.take()?;
        if self.language.is_none()
            && hypothesis.decode.is_none()
            && settings.routes.hands_over(hypothesis.language)
        {
            (self.language, self.reached) = (Some(hypothesis.language), 0);
            return None;
        }
        let range = 0..span.samples.len();
        let verdict = quality::judge(&hypothesis, span.evidence, span.voice_in(range.clone()));
        if verdict != Verdict::Accept || quality::is_incomplete(&hypothesis) {
            (self.tokens, self.agreed) = (Vec::new(), 0);
            self.reached = self.reached.saturating_sub(INTERVAL / 2);
            return None;
        }
        let tokens: Vec<Token> = hypothesis.tokens().cloned().collect();
        let common = tokens.iter().zip(&self.tokens).take_while(|(new, old)| new.id == old.id).count();
        let settled = common.min(tokens.len().saturating_sub(UNSETTLED_TOKENS));
        // It ends before a word, and so never inside a character.
        let begins_word = |at: &usize| {
            tokens
                .get(*at)
                .is_some_and(|token| token.bytes.first().is_some_and(|byte| *byte == b' ' || *byte >= 0xe0))
        };
        (self.agreed, self.tokens) = ((0..=settled).rfind(begins_word).unwrap_or(0), tokens.clone());
        let phrases = Joiner::new(settings.script)
            .push(&span, &[Pass { range, hypothesis: hypothesis.into(), kept: true }])
            .phrases;
        Some((phrases.iter().map(Phrase::text).collect::<String>().trim().to_owned(), phrases.first()?.start))
    }
}
