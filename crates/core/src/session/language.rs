//! Which language a recording is in.

use std::collections::BTreeMap;

use whisperq_engine::Hypothesis;
use whisperq_protocol::language::Language;

/// Seconds of sure speech that settle the language.
const CONVINCING: f64 = 4.0;
/// The audio of this many windows is held at most, in case they must be decoded again.
const MAX_WINDOWS: usize = 6;

/// A jingle or a one-word greeting must not decide the language of an hour.
#[derive(Default)]
pub struct Votes {
    seconds: BTreeMap<Language, f64>,
    windows: usize,
}

impl Votes {
    pub fn add(&mut self, hypothesis: &Hypothesis) {
        *self.seconds.entry(hypothesis.language).or_default() +=
            crate::quality::language_evidence(hypothesis);
        self.windows += 1;
    }

    pub fn is_settled(&self) -> bool {
        self.windows >= MAX_WINDOWS || self.seconds.values().any(|seconds| *seconds >= CONVINCING)
    }

    pub fn leader(&self) -> Option<Language> {
        self.seconds.iter().max_by(|a, b| a.1.total_cmp(b.1)).map(|(language, _)| *language)
    }
}
