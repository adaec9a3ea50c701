//! One window's way through the decoder: detect the language, write, and write again for as long as the
//! window's fallback policy asks for it.

use std::sync::Arc;

use whisperq_model::{DecodeStats, Fallback, FallbackPolicy, Fault, Hypothesis, TokenId, Window};
use whisperq_protocol::Task;
use whisperq_protocol::language::Language;

use super::model::{Model, Special, Vocab};
use super::network::{Feed, Scores, Slot};
use super::rules::{Allowed, log_sum_exp};
use super::segments;
use crate::common::compression_ratio;

pub enum Next {
    Continue,
    /// Encode the window again without folding, then continue.
    Unfold,
    Done(Hypothesis),
}

pub struct Row {
    pub window: Arc<Window>,
    folded: bool,
    prompt_dropped: bool,
    timestamps: bool,
    temperature: f32,
    context: usize,
    /// The opening, the prefix, and what the model has chosen.
    tokens: Vec<TokenId>,
    /// How many of `tokens` the decoder has seen.
    fed: usize,
    /// `None` until the start token's scores have given the language and the chance of speech.
    opening: Option<Opening>,
    /// The log probability of each token chosen in this attempt.
    logprobs: Vec<f32>,
    attempts: Vec<Hypothesis>,
    random: fastrand::Rng,
}

/// The prompt and the control tokens.
#[derive(Clone, Copy)]
struct Opening {
    len: usize,
    /// The number of prefix tokens that follow the opening.
    forced: usize,
    language: Language,
    language_probability: f32,
    no_speech_prob: f32,
}

impl Opening {
    /// A hypothesis without text.
    fn detected(self, window: &Window) -> Hypothesis {
        let Self { language, language_probability, no_speech_prob, .. } = self;
        let empty = Hypothesis::new(window.model, language, Vec::new());
        Hypothesis { language_probability, no_speech_prob: Some(no_speech_prob), ..empty }
    }
}

impl Row {
    pub fn new(window: Arc<Window>, folded: bool, model: &Model) -> Self {
        Self {
            folded,
            prompt_dropped: false,
            timestamps: window.decoder.timestamps,
            temperature: window.decoder.temperature,
            context: model.dims().context,
            tokens: vec![model.vocab.special.start],
            fed: 0,
            opening: None,
            logprobs: Vec::new(),
            attempts: Vec::new(),
            // The same audio gives the same text, whatever else is running.
            random: fastrand::Rng::with_seed(0),
            window,
        }
    }

    pub fn feed(&self, slot: Slot, shortest_run: usize) -> Feed<'_> {
        let unseen = &self.tokens[self.fed..];
        Feed {
            slot,
            position: self.fed,
            tokens: if unseen.len() < shortest_run { &unseen[..1] } else { unseen },
            opening: self.opening.is_some_and(|opening| opening.len == self.tokens.len()),
            sampling: self.opening.is_some() && self.temperature > 0.0,
        }
    }

    pub fn advance(&mut self, fed: usize, scores: &Scores, vocab: &Vocab) -> Result<Next, Fault> {
        self.fed += fed;
        if !(scores.text_total + scores.special[0]).is_finite() {
            return Err(Fault::not_a_number());
        }
        if self.fed < self.tokens.len() {
            return Ok(Next::Continue);
        }
        let Some(opening) = self.opening else {
            let opening = self.open(scores, vocab);
            return Ok(if self.window.detect_only {
                Next::Done(opening.detected(&self.window))
            } else {
                Next::Continue
            });
        };
        let special = &vocab.special;
        let allowed = Allowed::after(&self.tokens[opening.len..], self.timestamps, special);
        let (token, logprob) = allowed.choose(scores, special, self.temperature, &mut self.random);
        self.logprobs.push(logprob);
        if token == special.end {
            return Ok(self.end_attempt(opening, Some(logprob), vocab));
        }
        self.tokens.push(token);
        let window = &self.window;
        let written = &self.tokens[opening.len..];
        let ratio = || compression_ratio(&vocab.bytes(written));
        let is_cut_off = self.tokens.len() >= self.context
            || window.fallback.is_some_and(|policy| policy.is_runaway(window, written.len(), &ratio));
        Ok(if is_cut_off { self.end_attempt(opening, None, vocab) } else { Next::Continue })
    }

    fn open(&mut self, scores: &Scores, vocab: &Vocab) -> Opening {
        let special = &vocab.special;
        let window = &self.window;
        let logit = |token: TokenId| scores.special[(token - special.end) as usize];
        let total = log_sum_exp(&[scores.text_total, log_sum_exp(&scores.special)]);
        let (language, language_probability) =
            window.likeliest(|language| special.language(language).map(logit));
        if !window.prompt().is_empty() && !self.prompt_dropped {
            self.tokens = [&[special.previous][..], window.prompt(), &[special.start]].concat();
            self.fed = 0;
        }
        self.tokens.extend(instruction(language, window.task, special));
        if !self.timestamps {
            self.tokens.push(special.no_timestamps);
        }
        let len = self.tokens.len();
        let first_time = (self.timestamps && !window.prefix().is_empty()).then(|| special.first_time());
        let prefix = first_time.iter().chain(window.prefix());
        self.tokens.extend(prefix.take(self.context.saturating_sub(len + 1)));
        self.fed = self.fed.min(self.tokens.len() - 1);
        *self.opening.insert(Opening {
            len,
            forced: self.tokens.len() - len,
            language,
            language_probability,
            no_speech_prob: (logit(special.no_speech) - total).exp(),
        })
    }

    /// Ends an attempt, and begins the next if the policy asks for one.
    fn end_attempt(&mut self, opening: Opening, end_logprob: Option<f32>, vocab: &Vocab) -> Next {
        self.attempts.push(self.hypothesis(opening, end_logprob, vocab));
        self.logprobs.clear();
        let fallback = self.window.fallback.map(|policy| policy.after(&self.window, &self.attempts));
        match fallback.unwrap_or(Fallback::Keep(0)) {
            Fallback::Keep(index) => {
                let mut kept = self.attempts.swap_remove(index);
                kept.decode.iter_mut().for_each(|decode| decode.fallbacks = self.attempts.len());
                return Next::Done(kept);
            }
            Fallback::Temperature(temperature) => {
                self.tokens.truncate(opening.len + opening.forced);
                self.temperature = temperature;
                self.fed = self.tokens.len() - 1;
                return Next::Continue;
            }
            Fallback::WithTimestamps => self.timestamps = true,
            Fallback::WithoutTimestamps => self.timestamps = false,
            Fallback::WithoutPrompt => self.prompt_dropped = true,
            Fallback::Unfolded => self.folded = false,
        }
        self.tokens = vec![vocab.special.start];
        self.fed = 0;
        self.opening = None;
        if fallback == Some(Fallback::Unfolded) { Next::Unfold } else { Next::Continue }
    }

    fn hypothesis(&self, opening: Opening, end_logprob: Option<f32>, vocab: &Vocab) -> Hypothesis {
        let written = &self.tokens[opening.len..];
        let chosen = self.logprobs.iter().map(|logprob| logprob.exp());
        let probabilities: Vec<f32> = std::iter::repeat_n(1.0, opening.forced).chain(chosen).collect();
        let shortest_rest = self.window.fallback.map_or(1, FallbackPolicy::shortest_rest);
        let (segments, resume_at) =
            segments::read(written, &probabilities, self.window.samples.len(), shortest_rest, vocab);
        let decode = DecodeStats {
            tokens: written.len(),
            avg_logprob: self.logprobs.iter().sum::<f32>() / (written.len() - opening.forced + 1) as f32,
            compression_ratio: compression_ratio(&vocab.bytes(written)),
            end_logprob,
            temperature: self.temperature,
            timestamps: self.timestamps,
            folded: self.folded,
            prompt_dropped: self.prompt_dropped,
            fallbacks: self.attempts.len(),
        };
        Hypothesis { segments, resume_at, decode: Some(decode), ..opening.detected(&self.window) }
    }
}

/// The language and task tokens, which follow the start token.
pub fn instruction(language: Language, task: Task, special: &Special) -> Vec<TokenId> {
    let task = if task == Task::Translate { special.translate } else { special.transcribe };
    special.language(language).into_iter().chain([task]).filter(|_| special.multilingual).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Asks for each kind of fallback in turn, keeps the third attempt, and cuts off at 100 tokens.
    struct EveryFallback;

    impl FallbackPolicy for EveryFallback {
        fn is_runaway(&self, _: &Window, tokens: usize, _: &dyn Fn() -> f32) -> bool {
            tokens >= 100
        }

        fn after(&self, _: &Window, attempts: &[Hypothesis]) -> Fallback {
            [Fallback::Unfolded, Fallback::Temperature(0.4), Fallback::WithTimestamps, Fallback::Keep(2)]
                [attempts.len() - 1]
        }

        fn shortest_rest(&self) -> usize {
            1
        }

        fn needs_no_speech_prob(&self, _: &Window, _: &Hypothesis) -> bool {
            false
        }
    }

    /// Runs a row against a scripted model, which gives the next text token (or `None` to end) from the
    /// count of tokens written. Also returns how often the row was unfolded.
    fn run(
        window: Window,
        logprob: f32,
        script: impl Fn(usize) -> Option<TokenId>,
    ) -> Result<(Hypothesis, usize), Fault> {
        let model = Model::tiny();
        let mut row = Row::new(Arc::new(window), true, &model);
        let mut unfolds = 0;
        loop {
            let token = script(row.opening.map_or(0, |opening| row.tokens.len() - opening.len));
            let mut scores = Scores {
                best_text: token.unwrap_or(0),
                best_text_logit: 0.0,
                text_total: -logprob,
                special: vec![-50.0; 1608],
                text: vec![-50.0; 2000],
            };
            scores.text[scores.best_text as usize] = 0.0;
            scores.special[0] = if token.is_none() { 50.0 } else { -50.0 };
            match row.advance(row.feed(0, 1).tokens.len(), &scores, &model.vocab)? {
                Next::Continue => {}
                Next::Unfold => unfolds += 1,
                Next::Done(hypothesis) => return Ok((hypothesis, unfolds)),
            }
        }
    }

    use crate::whisper::tests::beginning_with;

    fn silence() -> Window {
        Window::plain(vec![0.0; 160_000])
    }

    #[test]
    fn a_row_does_what_the_policy_asks_and_reports_the_attempt_that_is_kept() {
        let window = Window { fallback: Some(&EveryFallback), ..silence() };
        let (hypothesis, unfolds) = run(window, -0.5, |_| Some(1002)).unwrap();
        let decode = hypothesis.decode.unwrap();
        assert_eq!((unfolds, decode.fallbacks, decode.tokens, decode.end_logprob), (1, 3, 100, None));
        assert_eq!((decode.folded, decode.temperature, decode.timestamps), (false, 0.4, false));
        assert!(decode.compression_ratio > 10.0 && (decode.avg_logprob + 0.5).abs() < 0.01, "{decode:?}");
    }

    #[test]
    fn a_prefix_survives_fallbacks_and_never_overruns_the_context() {
        let ids = |window| {
            let (hypothesis, _) = run(window, -0.1, |written| (written < 4).then_some(1002)).unwrap();
            hypothesis.tokens().map(|token| token.id).collect::<Vec<_>>()
        };
        assert_eq!(
            ids(Window { decoder: beginning_with(&[7, 8]), fallback: Some(&EveryFallback), ..silence() }),
            [7, 8, 1002, 1002]
        );
        assert_eq!(ids(Window { decoder: beginning_with(&[7; 999]), ..silence() }), [7; 443]);
    }

    #[test]
    fn scores_that_are_not_numbers_fail_the_row() {
        assert!(run(silence(), f32::NAN, |_| Some(1002)).is_err());
    }
}
