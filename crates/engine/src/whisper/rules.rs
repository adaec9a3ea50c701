//! Whisper's rules for choosing the next token.

use std::ops::Range;

use whisperq_model::TokenId;

use super::model::{POSITIONS, Special};
use super::network::Scores;

/// The first timestamp is at most 1 s.
const MAX_INITIAL_TIMESTAMP: TokenId = 50;

/// The tokens that may come next.
#[derive(Clone, Debug, PartialEq)]
pub struct Allowed {
    text: bool,
    end: bool,
    times: Range<TokenId>,
}

impl Allowed {
    /// Timestamps open and close each segment, and never go back.
    pub fn after(written: &[TokenId], timestamps: bool, special: &Special) -> Self {
        let first = special.first_time();
        let beyond = first + POSITIONS as TokenId + 1;
        let is_time = |token: &TokenId| *token >= first;
        let latest = written.iter().copied().rfind(is_time).unwrap_or(first);
        match written {
            _ if !timestamps => Self { text: true, end: !written.is_empty(), times: first..first },
            [] => Self { text: false, end: false, times: first..first + MAX_INITIAL_TIMESTAMP + 1 },
            [.., before, last] if is_time(last) && !is_time(before) => {
                Self { text: false, end: true, times: latest..beyond }
            }
            [.., last] if is_time(last) => Self { text: true, end: true, times: first..first },
            _ => Self { text: true, end: true, times: (latest + 1).min(beyond)..beyond },
        }
    }

    /// Returns a token and its log probability among those allowed.
    pub fn choose(
        mut self,
        scores: &Scores,
        special: &Special,
        temperature: f32,
        random: &mut fastrand::Rng,
    ) -> (TokenId, f32) {
        let times = &scores.special
            [(self.times.start - special.end) as usize..(self.times.end - special.end) as usize];
        let times_total = log_sum_exp(times);
        let if_allowed = |allowed: bool, logit: f32| if allowed { logit } else { f32::NEG_INFINITY };
        // Times share their probability out among neighbours, so they compete as one.
        if times_total
            > if_allowed(self.text, scores.best_text_logit).max(if_allowed(self.end, scores.special[0]))
        {
            self.text = false;
            self.end = false;
        }
        let end = (special.end, if_allowed(self.end, scores.special[0]));
        let total = log_sum_exp(&[times_total, end.1, if_allowed(self.text, scores.text_total)]);
        let others = self.times.zip(times.iter().copied()).chain([end]);
        let best = if temperature == 0.0 {
            let text = (scores.best_text, if_allowed(self.text, scores.best_text_logit));
            others.chain([text]).max_by(|a, b| a.1.total_cmp(&b.1))
        } else {
            let text = (0..).zip(scores.text.iter().copied()).filter(|_| self.text);
            // The maximum after adding Gumbel noise is a sample of the softmax.
            let likely = others.chain(text).filter(|(_, logit)| *logit > total - 20.0);
            let noisy = likely.map(|choice| (choice.1 - temperature * (-random.f32().ln()).ln(), choice));
            noisy.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, choice)| choice)
        };
        let (token, logit) = best.unwrap_or(end);
        (token, logit - total)
    }
}

pub fn log_sum_exp(logits: &[f32]) -> f32 {
    let peak = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let noticeable = logits.iter().filter(|logit| **logit > peak - 20.0);
    peak + noticeable.map(|logit| (logit - peak).exp()).sum::<f32>().ln()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::whisper::Model;

    const ZERO: TokenId = 50_364;
    const END: TokenId = 50_257;
    const WORD: TokenId = 7;

    /// Text token 7 has the logit 5, and those not listed have next to nothing.
    fn choose(
        written: &[TokenId],
        timestamps: bool,
        logits: &[(TokenId, f32)],
        special: &Special,
    ) -> TokenId {
        let mut scores = Scores {
            best_text: WORD,
            best_text_logit: 5.0,
            text_total: 5.1,
            special: vec![-30.0; 1608],
            text: vec![],
        };
        logits.iter().for_each(|(token, logit)| scores.special[(token - END) as usize] = *logit);
        Allowed::after(written, timestamps, special)
            .choose(&scores, special, 0.0, &mut fastrand::Rng::new())
            .0
    }

    #[test]
    fn each_rule_overrides_the_highest_logit() {
        let special = &Model::tiny().vocab.special;
        let cases: [(&[TokenId], bool, &[_], TokenId); 9] = [
            (&[], false, &[(END, 9.0), (ZERO, 9.0)], WORD),
            (&[WORD], false, &[(END, 6.0), (special.start, 9.0)], END),
            (&[], true, &[(ZERO + 51, 9.0), (ZERO + 50, 1.0)], ZERO + 50),
            (&[ZERO], true, &[(ZERO + 9, 9.0)], WORD),
            (&[ZERO + 9, WORD], true, &[(ZERO + 9, 9.0), (ZERO + 8, 9.0)], WORD),
            (&[ZERO, WORD], true, &[(ZERO + 8, 4.5), (ZERO + 9, 4.6)], ZERO + 9),
            (&[ZERO, WORD, ZERO + 9], true, &[(ZERO + 9, 1.0), (ZERO + 8, 9.0)], ZERO + 9),
            (&[ZERO, WORD, ZERO + 9, ZERO + 9], true, &[(ZERO + 10, 9.0)], WORD),
            (&[ZERO, WORD, ZERO + 1500, ZERO + 1500, WORD], true, &[(ZERO + 1500, 9.0)], WORD),
        ];
        for (written, timestamps, logits, expected) in cases {
            assert_eq!(choose(written, timestamps, logits, special), expected, "{written:?}");
        }
    }

    #[test]
    fn sampling_follows_the_softmax() {
        let special = &Model::tiny().vocab.special;
        let text = vec![0.0, 3f32.ln(), f32::NEG_INFINITY];
        let scores = Scores {
            best_text: 1,
            best_text_logit: text[1],
            text_total: 4f32.ln(),
            special: vec![9.0; 1608],
            text,
        };
        let mut random = fastrand::Rng::with_seed(1);
        let mut counts = [0; 2];
        for _ in 0..4000 {
            counts[Allowed::after(&[], false, special).choose(&scores, special, 0.5, &mut random).0
                as usize] += 1;
        }
        assert!((340..460).contains(&counts[0]), "{counts:?}");
    }
}
