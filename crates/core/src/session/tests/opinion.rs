//! Second opinions, with two scripted models.

use whisperq_protocol::SkipReason;

use super::route::{BOTH, asked};
use super::text::by_word;
use super::*;

const ENGLISH: &str =
    "We are going to walk along the river this evening, and then we will have something to eat with them.";
const GERMAN: &str =
    "Wir gehen heute Abend am Fluss spazieren, und danach werden wir mit ihnen noch etwas essen gehen.";
const NONSENSE: &str = "Tong din yang cash when do your chambiant if hu tru dress yo sho shi chang go wo.";
const CHINESE: &str = "我 们 今 天 晚 上 沿 着 河 边 散 步 然 后 吃 饭";

/// What a model makes of any window: its text, each token's probability, and for Whisper the language.
#[derive(Clone, Copy)]
pub struct Script(pub &'static str, pub f32, pub &'static str);

impl Script {
    pub fn hypothesis(self, window: &Window) -> Hypothesis {
        let Self(text, probability, spoken) = self;
        let mut hypothesis = by_word(text, 0.0, window.seconds() / text.split(' ').count() as f64);
        hypothesis.segments[0].end = window.seconds();
        hypothesis.segments[0].tokens.iter_mut().for_each(|token| token.probability = probability);
        hypothesis.segments.retain(|_| !window.detect_only && !text.is_empty());
        let no_speech_prob = (window.model == 1).then_some(if spoken.is_empty() { 0.9 } else { 0.1 });
        let language = window.language().or(Language::parse(spoken)).unwrap_or(Language::ENGLISH);
        Hypothesis { model: window.model, language, no_speech_prob, ..hypothesis }
    }
}

#[derive(Debug)]
struct Heard {
    /// Of each window in turn.
    models: Vec<usize>,
    language: &'static str,
    text: String,
    warnings: String,
    skipped: Vec<SkipReason>,
}

/// The first `length` samples of a sentence. With `is_lazy` the second model is loaded only when it is asked for.
fn hear(models: &[&'static str], request: &str, scripts: [Script; 2], length: usize, is_lazy: bool) -> Heard {
    let mut settings = asked(&models[..if is_lazy { 1 } else { models.len() }], request).unwrap().0;
    settings.detection = silero();
    settings.routes.has_more = is_lazy;
    let sentence =
        whisperq_audio::samples(&include_bytes!("../../../../../tests/fixtures/weather.wav")[..]).unwrap();
    let mut session = Session::new(settings);
    let mut transcript = Transcript::default();
    let mut used = Vec::new();
    session.push(&[sentence[..length.min(sentence.len())].to_vec()]);
    session.end();
    while session.cut() {}
    loop {
        match session.poll().unwrap() {
            Action::Submit(id, window) => {
                used.push(window.model);
                session.on_result(id, scripts[window.model].hypothesis(&window));
            }
            Action::NeedModels => session.set_routes(asked(models, request).unwrap().0.routes),
            Action::Emit(event) => drop(transcript.add(event)),
            Action::FindVoices(..) | Action::NeedAudio | Action::Done => break,
        }
    }
    Heard {
        models: used,
        language: session.language().map_or("", Language::code),
        text: transcript.text(),
        warnings: transcript.warnings().collect(),
        skipped: transcript.skipped().iter().map(|skipped| skipped.reason).collect(),
    }
}

#[test]
fn whisper_is_asked_only_in_doubt_and_writes_what_parakeet_cannot() {
    let english = Script(ENGLISH, 0.9, "en");
    let german = Script(GERMAN, 0.9, "de");
    let chinese = Script(CHINESE, 0.9, "zh");
    for (request, parakeet, whisper, models, found, text) in [
        ("{}", Script(ENGLISH, 0.95, ""), chinese, &[0][..], "en", ENGLISH),
        ("{}", Script(GERMAN, 0.95, ""), chinese, &[0], "de", GERMAN),
        ("{}", Script(ENGLISH, 0.7, ""), Script("Other words.", 0.9, "en"), &[0, 1], "en", ENGLISH),
        ("{}", Script(NONSENSE, 0.4, ""), chinese, &[0, 1], "zh", CHINESE),
        (r#"{"language": "en"}"#, Script(ENGLISH, 0.7, ""), chinese, &[0], "en", ENGLISH),
        // Parakeet has translated it.
        (r#"{"language": "de"}"#, Script(ENGLISH, 0.95, ""), german, &[0, 1], "de", GERMAN),
        ("{}", Script(ENGLISH, 0.7, ""), german, &[0, 1, 1], "de", GERMAN),
        // It was spoken so.
        (r#"{"language": "en"}"#, Script(GERMAN, 0.7, ""), german, &[0, 1], "en", GERMAN),
        (r#"{"language": "de"}"#, Script(ENGLISH, 0.95, ""), english, &[0, 1], "de", ENGLISH),
        // Parakeet writes nothing for some clear speech, whole or in halves.
        (r#"{"language": "en"}"#, Script("", 0.0, ""), english, &[0, 0, 0, 1], "en", ENGLISH),
    ] {
        for is_lazy in [false, true] {
            let heard = hear(BOTH, request, [parakeet, whisper], usize::MAX, is_lazy);
            assert_eq!((&heard.models[..], heard.language, &*heard.text), (models, found, text), "{request}");
            assert_eq!(
                heard.warnings.contains("another language"),
                [("de", ENGLISH), ("en", GERMAN)].contains(&(found, text)),
                "{heard:?}"
            );
        }
    }
}

#[test]
fn alone_parakeet_warns_of_speech_that_makes_no_sense_to_it() {
    for request in ["{}", r#"{"language": "en"}"#] {
        for (script, warns) in [(Script(NONSENSE, 0.4, ""), true), (Script(ENGLISH, 0.7, ""), false)] {
            let heard = hear(&BOTH[..1], request, [script; 2], usize::MAX, false);
            assert_eq!(
                (heard.models.len(), heard.warnings.contains("the model lacks")),
                (1, warns),
                "{heard:?}"
            );
        }
    }
}

#[test]
fn an_unsure_word_stands_unless_whisper_finds_no_speech_or_it_is_in_the_wrong_language() {
    for (code, parakeet, whisper, text) in [
        ("en", Script("No.", 0.3, ""), Script("no", 0.1, "en"), "No."),
        ("en", Script("Two.", 0.45, ""), Script("too", 0.6, "en"), "Two."),
        ("en", Script("Yeah.", 0.45, ""), Script("you", 0.1, ""), ""),
        ("en", Script("AHHHHH", 0.9, ""), Script("Hush!", 0.3, "en"), ""),
        ("en", Script("ACHOO!", 0.7, ""), Script("Hush!", 0.3, "en"), ""),
        ("en", Script("BMW.", 0.7, ""), Script("B.M.W.", 0.3, "en"), "BMW."),
        ("en", Script("Sí.", 0.7, ""), Script("Three.", 0.5, "en"), "Three."),
        ("de", Script("When the", 0.7, ""), Script("Wenn Sie", 0.5, "de"), "Wenn Sie"),
    ] {
        let heard = hear(BOTH, &format!(r#"{{"language": "{code}"}}"#), [parakeet, whisper], 9000, false);
        assert_eq!(
            (&*heard.text, heard.skipped == [SkipReason::Doubtful]),
            (text, text.is_empty()),
            "{heard:?}"
        );
    }
}
