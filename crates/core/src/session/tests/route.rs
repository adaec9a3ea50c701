//! Which model gets a request's windows.

use whisperq_engine::{Capabilities, SpeechModel, TokenId, Translation};
use whisperq_protocol::value::Value;
use whisperq_protocol::{Error, Options};

use super::*;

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
    fn tokenize(&self, text: &str) -> Vec<TokenId> {
        text.split_whitespace()
            .map(|word| word.len() as TokenId)
            .filter(|_| self.1.max_prompt_tokens > 0)
            .collect()
    }
}

fn language(code: &str) -> Language {
    Language::parse(code).unwrap()
}

fn model(name: &'static str) -> Arc<dyn SpeechModel> {
    let whisper = Capabilities {
        languages: Language::all().collect(),
        detects_language: true,
        translation: Translation::Supported,
        max_prompt_tokens: 4,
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

const BOTH: &[&str] = &["nvidia/parakeet", "openai/base"];

fn asked(models: &[&'static str], request: &str) -> Result<(Settings, Vec<String>), Error> {
    let (mut options, mut warnings) = (Options::default(), Vec::new());
    let Ok(Value::Map(fields)) = Value::from_json(request.as_bytes()) else { panic!("{request}") };
    fields.iter().for_each(|(name, value)| assert!(options.set(name, value).unwrap()));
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
        (BOTH, r#"{"language": "en", "prompt": "Hello"}"#, "openai/base", ""),
        (BOTH, r#"{"language": "en", "model": " Base"}"#, "openai/base", ""),
        (BOTH, r#"{"model": "nvidia/parakeet"}"#, "nvidia/parakeet", ""),
        (BOTH, r#"{"model": "parakeet", "prompt": "Hello"}"#, "nvidia/parakeet", "`prompt` was ignored"),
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
        (&["nvidia/parakeet", "base.en"], r#"{"prompt": "Hello"}"#, "base.en", ""),
        (&["nvidia/parakeet", "base.en"], "{}", "nvidia/parakeet", ""),
        (&["turbo", "openai/base"], "{}", "turbo", ""),
        (&["turbo", "openai/base"], r#"{"task": "translate"}"#, "openai/base", ""),
        (&["nvidia/parakeet", "turbo"], r#"{"task": "translate"}"#, "turbo", "cannot translate"),
    ] {
        let (Settings { routes, .. }, warnings) = asked(models, request).unwrap();
        assert!(routes.first.name == expected && routes.others.is_empty(), "{request}");
        assert_eq!(models[routes.first.template.model], expected);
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
    assert_eq!(settings.routes.first.template.prompt, [4, 2, 3, 5]);
    assert_eq!(warnings, ["only the first 2 of 3 keywords fit the prompt of openai/base"]);
}

/// Gives the model of each window in turn, the language and the text. `spoken` is what each window is found to be in.
fn windows_for(models: &[&'static str], spoken: &[&str]) -> (Vec<usize>, Option<Language>, Transcript) {
    let (mut session, mut transcript) = (Session::new(asked(models, "{}").unwrap().0), Transcript::default());
    session.push(&[spoken.iter().flat_map(|_| [speech(), vec![0.0; 5 * SAMPLE_RATE]].concat()).collect()]);
    session.end();
    while session.cut() {}
    let (mut used, mut spoken, mut random) = (Vec::new(), spoken.iter(), fastrand::Rng::with_seed(0));
    loop {
        match session.poll().unwrap() {
            Action::Submit(id, window) => {
                used.push(window.model);
                let found = window.language().unwrap_or_else(|| language(spoken.next().unwrap()));
                let mut hypothesis =
                    words(found, 5 * window.seconds() as usize, window.seconds(), &mut random);
                hypothesis.segments.retain(|_| !window.detect_only.contains(&found));
                session.on_result(id, hypothesis);
            }
            Action::Emit(event) => drop(transcript.add(event)),
            _ => return (used, session.language(), transcript),
        }
    }
}

#[test]
fn whisper_detects_and_then_the_first_model_for_that_language_writes() {
    let (used, found, transcript) = windows_for(BOTH, &["de"]);
    assert_eq!((used, found, transcript.chunks().len()), (vec![1, 0], Some(language("de")), 1));
    assert_eq!(windows_for(BOTH, &["zh"]).0, [1]);

    let (used, found, transcript) = windows_for(BOTH, &["zh", "en", "en"]);
    assert_eq!((used, found), (vec![1, 1, 1, 0, 0, 0], Some(Language::ENGLISH)));
    assert!(
        transcript.skipped().is_empty() && transcript.warnings().any(|warning| warning.contains("\"zh\""))
    );
}

#[test]
fn a_model_that_cannot_be_told_a_language_runs_each_window_once() {
    let (used, found, transcript) = windows_for(&BOTH[..1], &["de", "en", "en"]);
    assert_eq!((used, found, transcript.warnings().count()), (vec![0; 3], Some(Language::ENGLISH), 0));
}
