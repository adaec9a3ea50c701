//! Which model gets a request's windows.

use whisperq_model::{Capabilities, SpeechModel, TokenId, Translation};
use whisperq_protocol::value::Value;
use whisperq_protocol::{Error, Options};

use super::*;
use crate::plan::{Goal, WindowSpec};

struct Described(&'static str, Capabilities);

impl SpeechModel for Described {
    fn name(&self) -> &str {
        self.0
    }

    fn capabilities(&self) -> &Capabilities {
        &self.1
    }

    fn cost(&self, samples: usize, _: Option<Language>) -> usize {
        samples
    }

    /// A token for each word, if it takes prompts.
    fn encode_prompt(&self, text: &str) -> Vec<TokenId> {
        text.split_whitespace()
            .map(|word| word.len() as TokenId)
            .filter(|_| self.1.max_prompt_tokens > 0)
            .collect()
    }
}

pub fn language(code: &str) -> Language {
    Language::parse(code).unwrap()
}

fn model(name: &'static str) -> Arc<dyn SpeechModel> {
    let whisper = Capabilities {
        languages: Language::all().collect(),
        detects_language: true,
        translation: Translation::Supported,
        max_prompt_tokens: 4,
        takes_prefix: true,
        takes_temperature: true,
        folds_padding: true,
        max_window_samples: 30 * SAMPLE_RATE,
    };
    Arc::new(Described(
        name,
        match name {
            "nvidia/parakeet" => Capabilities {
                languages: ["en", "de"].map(language).into(),
                detects_language: false,
                translation: Translation::Unsupported("cannot translate"),
                max_prompt_tokens: 0,
                takes_prefix: false,
                takes_temperature: false,
                ..whisper
            },
            "turbo" => Capabilities { translation: Translation::Untrained("cannot translate"), ..whisper },
            "base.en" => {
                Capabilities { languages: vec![Language::ENGLISH], detects_language: false, ..whisper }
            }
            _ => whisper,
        },
    ))
}

pub const BOTH: &[&str] = &["nvidia/parakeet", "openai/base"];

fn options(request: &str) -> Options {
    let Ok(Value::Map(fields)) = Value::from_json(request.as_bytes()) else { panic!("{request}") };
    let mut options = Options::default();
    fields.iter().for_each(|(name, value)| assert!(options.set(name, value).unwrap()));
    options
}

pub fn asked(models: &[&'static str], request: &str) -> Result<(Settings, Vec<String>), Error> {
    let options = options(request);
    let mut warnings = Vec::new();
    let models: Vec<_> = models.iter().map(|name| model(name)).collect();
    Ok((Settings::new(&options, &models, Detection::Signal, 4, &mut warnings)?, warnings))
}

#[test]
fn a_request_goes_to_the_first_model_that_can_do_all_of_it() {
    for (models, request, expected, warning) in [
        (BOTH, r#"{"language": "de"}"#, "nvidia/parakeet", ""),
        (BOTH, r#"{"languages": ["de", "en"]}"#, "nvidia/parakeet", ""),
        (BOTH, r#"{"language": "en", "prompt": " "}"#, "nvidia/parakeet", ""),
        (BOTH, r#"{"language": "zh"}"#, "openai/base", ""),
        (BOTH, r#"{"task": "translate"}"#, "openai/base", ""),
        (BOTH, r#"{"language": "en", "prompt": "Hello"}"#, "nvidia/parakeet", ""),
        (BOTH, r#"{"prompt": "Hello", "model": "base"}"#, "openai/base", ""),
        (BOTH, r#"{"language": "en", "model": " Base"}"#, "openai/base", ""),
        (BOTH, r#"{"model": "nvidia/parakeet"}"#, "nvidia/parakeet", ""),
        (
            BOTH,
            r#"{"model": "parakeet", "temperature": 0.5}"#,
            "nvidia/parakeet",
            "`temperature` was ignored",
        ),
        (BOTH, r#"{"language": "en", "model": "whisper-1"}"#, "nvidia/parakeet", ""),
        (
            BOTH,
            r#"{"language": "en", "model": "large"}"#,
            "nvidia/parakeet",
            "has nvidia/parakeet, openai/base",
        ),
        (
            &BOTH[..1],
            r#"{"languages": ["zh", "en"]}"#,
            "nvidia/parakeet",
            "does not know the language \"zh\"",
        ),
        (&["base.en", "nvidia/parakeet"], r#"{"language": "de"}"#, "nvidia/parakeet", ""),
        (&["nvidia/parakeet", "base.en"], "{}", "nvidia/parakeet", ""),
        (&["turbo", "openai/base"], "{}", "turbo", ""),
        (&["turbo", "openai/base"], r#"{"task": "translate"}"#, "openai/base", ""),
        (&["nvidia/parakeet", "turbo"], r#"{"task": "translate"}"#, "turbo", "cannot translate"),
    ] {
        let (Settings { routes, .. }, warnings) = asked(models, request).unwrap();
        let first = &routes.all[0];
        assert!(first.name == expected && models[first.template.model] == expected, "{request}");
        assert!(
            warnings.concat().contains(warning) && warnings.is_empty() == warning.is_empty(),
            "{warnings:?}"
        );
    }
    for (request, cause) in [
        (r#"{"model": "parakeet", "task": "translate"}"#, "nvidia/parakeet cannot translate"),
        (r#"{"model": "parakeet", "language": "zh"}"#, "nvidia/parakeet does not know the language \"zh\""),
    ] {
        assert!(asked(BOTH, request).err().unwrap().message.contains(cause), "{request}");
    }
}

#[test]
fn keywords_go_whole_before_the_prompt_as_far_as_they_fit() {
    let (settings, warnings) =
        asked(&BOTH[1..], r#"{"prompt": "Hello", "keywords": "Ann, Bo Li, Cyd"}"#).unwrap();
    assert_eq!(settings.routes.all[0].template.prompt(), [4, 2, 3, 5]);
    assert_eq!(warnings, ["only the first 2 of 3 keywords fit the prompt of openai/base"]);
}

#[test]
fn a_prompt_in_another_language_than_the_text_is_cut_down_to_its_names() {
    let prompt = "Hello, how are you doing today? I hope that you are well, and Ada too.";
    for (fields, expected) in [
        (r#""language": "en""#, &[5, 3, 3, 4][..]),
        (r#""language": "es""#, &[4]),
        (r#""language": "es", "task": "translate""#, &[5, 3, 3, 4]),
    ] {
        let routes = asked(&BOTH[1..], &format!(r#"{{"prompt": "{prompt}", {fields}}}"#)).unwrap().0.routes;
        let spec = WindowSpec { range: 0..0, route: 0, goal: Goal::Text(routes.given) };
        assert_eq!(spec.window(&Span::default(), &routes).prompt(), expected, "{fields}");
    }
}

#[test]
fn only_a_request_that_the_first_model_cannot_serve_needs_the_others_at_once() {
    for (request, suffices) in [
        (r#"{"prompt": "Hello", "model": "whisper-1"}"#, true),
        (r#"{"languages": ["de", "en"]}"#, true),
        (r#"{"languages": ["de", "zh"]}"#, false),
        (r#"{"task": "translate"}"#, false),
        (r#"{"model": "base"}"#, false),
    ] {
        assert_eq!(Routes::suffice(&options(request), &[model(BOTH[0])]), suffices, "{request}");
    }
}
