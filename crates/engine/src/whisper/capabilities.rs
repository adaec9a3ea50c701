//! What a Whisper model can do, as an engine runs it.

use std::sync::Arc;

use whisperq_model::{Capabilities, SpeechModel, TokenId, Translation};
use whisperq_protocol::language::Language;

use super::model::{Model, WINDOW_SAMPLES};
use super::network::features::{Folding, positions};

pub struct Whisper {
    model: Arc<Model>,
    folding: Folding,
    capabilities: Capabilities,
}

impl Whisper {
    pub fn new(model: Arc<Model>, folding: Folding, takes_prefix: bool) -> Self {
        let special = &model.vocab.special;
        let capabilities = Capabilities {
            languages: Language::all().filter(|language| special.language(*language).is_some()).collect(),
            detects_language: special.multilingual,
            translation: match (special.multilingual, model.dims().is_turbo()) {
                (false, _) => Translation::Unsupported("knows only English"),
                (true, true) => Translation::Untrained(
                    "is a turbo model, which was not trained to translate and answers in the language spoken",
                ),
                (true, false) => Translation::Supported,
            },
            max_prompt_tokens: model.dims().context / 2 - 1,
            takes_prefix,
            takes_temperature: true,
            folds_padding: folding.applies(Some(Language::ENGLISH)),
            max_window_samples: WINDOW_SAMPLES,
        };
        Self { model, folding, capabilities }
    }
}

impl SpeechModel for Whisper {
    fn name(&self) -> &str {
        &self.model.name
    }

    fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    fn cost(&self, samples: usize, language: Option<Language>) -> usize {
        positions(samples, self.folding.applies(language)).len()
    }

    fn encode_prompt(&self, text: &str) -> Vec<TokenId> {
        self.model.vocab.encode(text)
    }
}
