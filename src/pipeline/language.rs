//! Which languages a request may be in, and which one a recording is in.

use std::collections::BTreeMap;

use crate::engine::Heard;
use crate::model::Model;
use crate::protocol::Error;
use crate::protocol::language::Language;
use crate::protocol::options::{Options, Task};

/// Seconds of speech, at full certainty, that settle the language.
const CONVINCING: f64 = 4.0;
/// The audio of this many windows is held at most, in case they must be heard again.
const MOST_WINDOWS: usize = 6;

/// A jingle or a one-word greeting must not decide the language of an hour.
#[derive(Default)]
pub struct Votes {
    seconds: BTreeMap<Language, f64>,
    windows: usize,
}

impl Votes {
    pub fn add(&mut self, heard: &Heard) {
        // Sound that gives few words counts for little, however long it is.
        let spoken = heard.tokens().count() as f64 / 4.0;
        let weight = f64::from(heard.certainty * (1.0 - heard.no_speech)).powi(2);
        *self.seconds.entry(heard.language).or_default() += spoken * weight;
        self.windows += 1;
    }

    pub fn is_settled(&self) -> bool {
        self.windows >= MOST_WINDOWS || self.seconds.values().any(|seconds| *seconds >= CONVINCING)
    }

    pub fn leader(&self) -> Option<Language> {
        self.seconds.iter().max_by(|a, b| a.1.total_cmp(b.1)).map(|(language, _)| *language)
    }
}

/// The languages to choose among, as `Window` takes them.
pub fn candidates(model: &Model, options: &Options) -> Result<Vec<Language>, Error> {
    let special = &model.vocab.special;
    if options.task == Task::Translate && !special.multilingual {
        return Err(Error::bad_request(format!(
            "`task` is translate, but the model {} knows only English",
            model.name
        )));
    }
    let asked = options.language.map_or_else(|| options.languages.clone(), |language| vec![language]);
    let known: Vec<Language> =
        asked.iter().copied().filter(|language| special.language(*language).is_some()).collect();
    match asked.first() {
        Some(language) if known.is_empty() => Err(Error::bad_request(format!(
            "the model {} does not know the language {:?}",
            model.name,
            language.code()
        ))),
        _ => Ok(known),
    }
}
