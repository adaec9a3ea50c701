//! Passes over one channel's open utterance.

use std::ops::Range;

use whisperq_model::{DecoderOptions, Hypothesis, Token, Tokens, Window};
use whisperq_protocol::SAMPLE_RATE;
use whisperq_protocol::language::Language;

use crate::quality::reading::Reading;
use crate::quality::{self, Draft, Verdict, opinion};
use crate::session::join::Joiner;
use crate::session::retry::{Goal, Part};
use crate::session::{Pass, Settings, Span, window};
use crate::text_language::identify;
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
    /// The one that is running, with the language that its channel is expected to speak.
    running: Option<(Span, Part, Option<Language>)>,
    tokens: Vec<Token>,
    /// The route that wrote them, and their language. They mean nothing to another model.
    source: Option<(usize, Language)>,
    /// The first of them, which the pass before had too.
    agreed: Tokens,
}

impl Partials {
    pub fn is_due(&self, utterance: &Range<usize>) -> bool {
        utterance.len() >= FIRST
            && (self.reached <= utterance.start || utterance.end >= self.reached + INTERVAL)
    }

    /// Forcing the tokens that two passes agree on saves most of the decoder's steps.
    pub fn begin(&mut self, span: Span, expected: Option<Language>, settings: &Settings) -> Window {
        let route = settings.routes.writer(expected);
        let agreed = self.source.filter(|(source, _)| *source == route && !self.agreed.is_empty());
        let language = settings.routes.given.or(agreed.map(|(_, language)| language));
        let part = Part { range: 0..span.samples.len(), route, goal: Goal::Text(language) };
        let is_forced = settings.routes.all[route].takes_prefix && agreed.is_some();
        let prefix = if is_forced { self.agreed.clone() } else { Tokens::default() };
        let window = window(&span, &[], &part, &settings.routes);
        self.running = Some((span, part, expected));
        let decoder = DecoderOptions { prefix, timestamps: false, ..window.decoder };
        Window { decoder, fallback: Some(&Draft), align: false, ..window }
    }

    /// The text and its start, unless the pass gave none that can be believed. Then the next comes sooner.
    pub fn finish(&mut self, hypothesis: Hypothesis, settings: &Settings) -> Option<(String, f64)> {
        let (span, Part { range, route, .. }, expected) = self.running.take()?;
        let (own, voice_s) = (&settings.routes.all[route], span.voice_in(range.clone()));
        let mut pass =
            Pass { range, language: hypothesis.language, hypothesis: hypothesis.into(), kept: true };
        let is_doubted = if own.detects {
            let is_clear = quality::language::is_clear(pass.hypothesis.language_probability, voice_s);
            expected.is_some_and(|expected| expected != pass.language) && !is_clear
        } else {
            let reading = Reading::new(&span, &pass.range, std::slice::from_ref(&pass));
            pass.language = expected.unwrap_or_else(|| identify(&reading.text, &own.template.languages).0);
            // A partial gets no second opinion.
            opinion::doubts_text(&reading, pass.language)
                && (opinion::is_lost(&reading) || span.evidence.is_weak())
        };
        let (hypothesis, source) = (&pass.hypothesis, Some((route, pass.language)));
        let is_believed = !is_doubted
            && quality::judge(hypothesis, span.evidence, voice_s) == Verdict::Accept
            && !quality::is_incomplete(hypothesis);
        if std::mem::replace(&mut self.source, source) != source || !is_believed {
            (self.tokens, self.agreed) = Default::default();
        }
        if !is_believed {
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
        self.agreed = hypothesis.prefix((0..=settled).rfind(begins_word).unwrap_or(0));
        self.tokens = tokens;
        let phrases = Joiner::new(settings.style).push(&span, &[pass]).phrases;
        Some((phrases.iter().map(Phrase::text).collect::<String>().trim().to_owned(), phrases.first()?.start))
    }
}
