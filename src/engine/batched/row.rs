//! One window's way through the decoder: detect, write, judge, and if need be write again.

use std::io::Write;
use std::sync::Arc;

use flate2::Compression;
use flate2::write::ZlibEncoder;

use super::rules::{Allowed, log_sum_exp};
use super::{Feed, Scores, Slot, segments};
use crate::engine::{Fault, Heard, Window};
use crate::model::{Model, Special, Token, Vocab};
use crate::protocol::language::Language;
use crate::protocol::options::Task;
use crate::protocol::seconds;

// Whisper's own thresholds.
const LOOPING_RATIO: f32 = 2.4;
const UNSURE_LOG_PROBABILITY: f32 = -1.0;
const NO_SPEECH_PROBABILITY: f32 = 0.6;
const TEMPERATURE_STEP: f32 = 0.2;

/// More than any script needs for fast speech.
const TOKENS_PER_SECOND: f64 = 50.0;

/// Speech rarely has fewer tokens a second than this.
const SPARSE_TOKENS_PER_SECOND: f64 = 1.5;
/// The model's doubt about ending, from which sparse text is suspect.
const HESITANT_LOG_PROBABILITY: f32 = -0.1;

pub enum Next {
    Continue,
    /// Encode the window again without folding, then continue.
    Unfold,
    Done(Heard),
}

pub struct Row {
    pub window: Arc<Window>,
    folded: bool,
    timestamps: bool,
    context: usize,
    /// The opening and then what has been written.
    tokens: Vec<Token>,
    /// How many of `tokens` the decoder has seen.
    fed: usize,
    /// `None` until the start token's scores have given the language and the chance of speech.
    opening: Option<Opening>,
    temperature: f32,
    /// Of each token written in this attempt.
    log_probabilities: Vec<f32>,
    best: Option<Attempt>,
    fallbacks: u32,
    random: fastrand::Rng,
}

#[derive(Clone, Copy)]
struct Opening {
    len: usize,
    language: Language,
    certainty: f32,
    no_speech: f32,
}

struct Attempt {
    written: Vec<Token>,
    probabilities: Vec<f32>,
    mean_log_probability: f32,
    ended: bool,
    loops: bool,
}

impl Row {
    pub fn new(window: Arc<Window>, folded: bool, model: &Model) -> Self {
        Self {
            folded,
            timestamps: window.timestamps,
            context: model.dims().context,
            tokens: vec![model.vocab.special.start],
            fed: 0,
            opening: None,
            temperature: window.temperature,
            log_probabilities: Vec::new(),
            best: None,
            fallbacks: 0,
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
            return Err(Fault::Failed("the model's output for this audio is not a number".into()));
        }
        if self.fed < self.tokens.len() {
            return Ok(Next::Continue);
        }
        let Some(opening) = self.opening else {
            self.open(scores, vocab);
            return Ok(Next::Continue);
        };
        let special = &vocab.special;
        let allowed = Allowed::after(&self.tokens[opening.len..], self.timestamps, special);
        let (token, log_probability) = allowed.choose(scores, special, self.temperature, &mut self.random);
        self.log_probabilities.push(log_probability);
        if token == special.end {
            let rate = (self.tokens.len() - opening.len) as f64 / seconds(self.window.samples.len());
            if !self.timestamps
                && rate < SPARSE_TOKENS_PER_SECOND
                && log_probability < HESITANT_LOG_PROBABILITY
            {
                // Without timestamps, nothing shows that the model took a pause for the end.
                self.timestamps = true;
                self.restart(vocab);
                return Ok(Next::Continue);
            }
            return Ok(self.judge(opening, true, vocab));
        }
        self.tokens.push(token);
        Ok(if self.is_at_limit(opening, vocab) { self.judge(opening, false, vocab) } else { Next::Continue })
    }

    fn restart(&mut self, vocab: &Vocab) {
        (self.tokens, self.fed, self.opening) = (vec![vocab.special.start], 0, None);
        self.log_probabilities.clear();
        self.fallbacks += 1;
    }

    fn open(&mut self, scores: &Scores, vocab: &Vocab) {
        let (special, window) = (&vocab.special, &self.window);
        let logit = |token: Token| scores.special[(token - special.end) as usize];
        let total = log_sum_exp(&[scores.text_total, log_sum_exp(&scores.special)]);
        let (language, certainty) = window.likeliest(|language| special.language(language).map(logit));
        if !window.prompt.is_empty() {
            self.tokens = [&[special.previous][..], &window.prompt, &[special.start]].concat();
            self.fed = 0;
        }
        self.tokens.extend(instruction(language, window.task, special));
        if !self.timestamps {
            self.tokens.push(special.no_timestamps);
        }
        self.fed = self.fed.min(self.tokens.len() - 1);
        self.opening = Some(Opening {
            len: self.tokens.len(),
            language,
            certainty,
            no_speech: (logit(special.no_speech) - total).exp(),
        });
    }

    /// Whisper stops at half the context, which cuts dense scripts short. Here only a loop does.
    fn is_at_limit(&self, opening: Opening, vocab: &Vocab) -> bool {
        let written = &self.tokens[opening.len..];
        let plausible = (TOKENS_PER_SECOND * (1.0 + seconds(self.window.samples.len()))) as usize;
        self.tokens.len() >= self.context
            || written.len() >= plausible
            || (written.len() >= self.context / 2
                && written.len().is_multiple_of(32)
                && loops(&vocab.bytes(written)))
    }

    fn judge(&mut self, opening: Opening, ended: bool, vocab: &Vocab) -> Next {
        let written = self.tokens.split_off(opening.len);
        let attempt = Attempt {
            mean_log_probability: self.log_probabilities.iter().sum::<f32>() / (written.len() + 1) as f32,
            probabilities: self.log_probabilities.drain(..).map(f32::exp).collect(),
            loops: !ended || loops(&vocab.bytes(&written)),
            ended,
            written,
        };
        let unsure = attempt.mean_log_probability < UNSURE_LOG_PROBABILITY;
        if unsure && opening.no_speech > NO_SPEECH_PROBABILITY {
            return self.finish(opening, &Attempt { written: Vec::new(), ended: true, ..attempt }, vocab);
        }
        if !unsure && !attempt.loops {
            return self.finish(opening, &attempt, vocab);
        }
        if std::mem::take(&mut self.folded) {
            self.restart(vocab);
            return Next::Unfold;
        }
        let merit = |attempt: &Attempt| (!attempt.loops, attempt.ended, attempt.mean_log_probability);
        let best = self.best.take().filter(|best| merit(best) >= merit(&attempt)).unwrap_or(attempt);
        self.temperature += TEMPERATURE_STEP;
        if self.temperature > 1.001 {
            return self.finish(opening, &best, vocab);
        }
        (self.best, self.fed) = (Some(best), opening.len - 1);
        self.fallbacks += 1;
        Next::Continue
    }

    fn finish(&self, opening: Opening, attempt: &Attempt, vocab: &Vocab) -> Next {
        let (segments, resume_at) =
            segments::read(&attempt.written, &attempt.probabilities, self.window.samples.len(), vocab);
        let incomplete = !attempt.ended && resume_at.is_none();
        Next::Done(Heard {
            language: opening.language,
            certainty: opening.certainty,
            no_speech: opening.no_speech,
            segments,
            resume_at,
            incomplete,
            fallbacks: self.fallbacks,
        })
    }
}

/// What follows the start token.
pub fn instruction(language: Language, task: Task, special: &Special) -> Vec<Token> {
    let task = if task == Task::Translate { special.translate } else { special.transcribe };
    special.language(language).into_iter().chain([task]).filter(|_| special.multilingual).collect()
}

fn loops(text: &[u8]) -> bool {
    // zlib's framing alone keeps the ratio of shorter text under the threshold.
    if text.len() < 24 {
        return false;
    }
    let mut encoder = ZlibEncoder::new(Vec::new(), Compression::best());
    let compressed = encoder.write_all(text).and_then(|()| encoder.finish());
    compressed.is_ok_and(|compressed| text.len() as f32 > LOOPING_RATIO * compressed.len() as f32)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs a row against a scripted model, which gives the next text token (or `None` to end) and
    /// its log probability from the attempt's number and the count of tokens written.
    fn run(
        no_speech: bool,
        script: impl Fn(u32, usize) -> (Option<Token>, f32),
    ) -> (Result<Heard, Fault>, usize) {
        let model = Model::tiny();
        let special = &model.vocab.special;
        let mut row = Row::new(Arc::new(Window::plain(vec![0.0; 160_000])), true, &model);
        let mut unfolds = 0;
        loop {
            let written = row.opening.map_or(0, |opening| row.tokens.len() - opening.len);
            let (token, log_probability) = script(row.fallbacks, written);
            let mut scores = Scores {
                best_text: token.unwrap_or(0),
                best_text_logit: 0.0,
                text_total: -log_probability,
                special: vec![-50.0; 1608],
                text: vec![-50.0; 2000],
            };
            scores.text[scores.best_text as usize] = 0.0;
            scores.special[0] = if token.is_none() { 50.0 } else { -50.0 };
            scores.special[(special.no_speech - special.end) as usize] = if no_speech { 50.0 } else { -50.0 };
            match row.advance(row.feed(0, 1).tokens.len(), &scores, &model.vocab) {
                Ok(Next::Continue) => {}
                Ok(Next::Unfold) => unfolds += 1,
                Ok(Next::Done(heard)) => return (Ok(heard), unfolds),
                Err(fault) => return (Err(fault), unfolds),
            }
        }
    }

    fn varied(count: usize, written: usize) -> Option<Token> {
        (written < count).then_some(1000 + written as Token * 3)
    }

    #[test]
    fn a_loop_is_retried_unfolded_and_then_warmer() {
        let (heard, unfolds) =
            run(false, |attempt, written| (if attempt < 3 { Some(1002) } else { varied(5, written) }, -0.1));
        let heard = heard.unwrap();
        assert_eq!((unfolds, heard.fallbacks, heard.incomplete), (1, 3, false));
        assert!(heard.segments[0].text().len() < 50);
    }

    #[test]
    fn the_surest_attempt_is_kept_when_all_are_unsure() {
        let (heard, _) =
            run(
                false,
                |attempt, written| {
                    if attempt == 2 { (varied(4, written), -2.0) } else { (varied(9, written), -3.0) }
                },
            );
        let heard = heard.unwrap();
        assert_eq!(heard.fallbacks, 6);
        assert_eq!(heard.segments[0].text(), Model::tiny().vocab.bytes(&[1000, 1003, 1006, 1009]));
    }

    #[test]
    fn no_speech_needs_an_unsure_model_too() {
        assert_eq!(run(true, |_, written| (varied(5, written), -2.0)).0.unwrap().segments, []);
        assert_eq!(run(true, |_, written| (varied(5, written), -0.1)).0.unwrap().segments.len(), 1);
    }

    #[test]
    fn dense_text_runs_past_half_the_context_and_endless_text_is_flagged() {
        let heard = run(false, |_, written| (varied(300, written), -0.1)).0.unwrap();
        assert_eq!((heard.fallbacks, heard.incomplete), (0, false));
        assert!(run(false, |_, _| (Some(1002), -0.1)).0.unwrap().incomplete);
    }

    #[test]
    fn a_hesitant_end_to_sparse_text_is_retried_with_timestamps() {
        let model = Model::tiny();
        for (words, end_logit, retried) in [(2, 0.5, true), (2, 9.0, false), (30, 0.5, false)] {
            let mut row = Row::new(Arc::new(Window::plain(vec![0.0; 160_000])), true, &model);
            for step in 0..words + 2 {
                let mut scores = Scores {
                    best_text: 1000 + step,
                    best_text_logit: 0.0,
                    text_total: 0.0,
                    special: vec![-50.0; 1608],
                    text: vec![],
                };
                scores.special[0] = if step == words + 1 { end_logit } else { -50.0 };
                row.advance(row.feed(0, 1).tokens.len(), &scores, &model.vocab).unwrap();
            }
            assert_eq!(row.timestamps, retried);
        }
    }

    #[test]
    fn scores_that_are_not_numbers_fail_the_row() {
        assert!(run(false, |_, _| (Some(1002), f32::NAN)).0.is_err());
    }
}
