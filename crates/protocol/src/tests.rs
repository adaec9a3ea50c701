use schemars::{JsonSchema, schema_for};

use crate::request::Envelope;
use crate::value::Value;
use crate::wire::{Audio, Input, Request};
use crate::{Answer, Channels, Options, Pointer, Priority, Progress, Subtitles, Task};

/// What a request is answered with. A stored result has `v` and `seq` too.
#[derive(JsonSchema)]
#[serde(untagged)]
#[expect(dead_code, reason = "only its schema is used")]
enum Response {
    Answer(Answer),
    Pointer(Pointer),
}

/// Generates `docs/schema/` from the types, and fails if the files there differ.
#[test]
fn the_published_schemas_are_current() {
    for (name, schema) in [
        ("request", schema_for!(Request)),
        ("reply", schema_for!(Response)),
        ("progress", schema_for!(Progress)),
        ("live-event", schema_for!(crate::LiveEvent)),
    ] {
        let path = format!("{}/../../docs/schema/{name}.json", env!("CARGO_MANIFEST_DIR"));
        let text = serde_json::to_string_pretty(&schema).unwrap() + "\n";
        if std::env::var_os("WHISPERQ_WRITE_SCHEMAS").is_some() {
            std::fs::write(&path, &text).unwrap();
        }
        assert!(
            std::fs::read_to_string(&path).unwrap() == text,
            "run this test with WHISPERQ_WRITE_SCHEMAS=1"
        );
    }
}

#[test]
fn the_worker_reads_all_that_the_schema_describes() {
    let options = Options {
        id: Some("a".into()),
        language: Some("de".into()),
        languages: Some(vec!["de".into()]),
        task: Some(Task::Translate),
        prompt: Some("b".into()),
        temperature: Some(0.5),
        return_timestamps: Some(true),
        word_timestamps: Some(true),
        chunk_length_s: Some(9.0),
        channels: Some(Channels::Split),
        subtitles: Some(Subtitles::Vtt),
        timeout_ms: Some(7),
        track: Some(1),
        detect_voice: Some(false),
        subtitle_options: Some(Default::default()),
        statistics: Some(true),
        model: Some("c".into()),
        keywords: Some(vec!["d".into()]),
        priority: Some(Priority::Low),
        verbatim: Some(true),
        paragraphs: Some(true),
        speakers: Some(crate::Speakers::Between { min: 2, max: 3 }),
        speaker_names: Some(vec!["e".into()]),
        known_speakers: Some(vec![crate::KnownSpeaker::new("f", "AA")]),
        accept_object: Some(true),
        ..Options::default()
    };
    let schema = schema_for!(Options);
    for name in schema.get("properties").unwrap().as_object().unwrap().keys() {
        assert_ne!(Options::default().set(name, &Value::Nil), Ok(false), "{name}");
    }
    for input in [
        Input::Audio { audio: Audio::Array { array: vec![0.5], sampling_rate: Some(8000) } },
        Input::Inputs {
            inputs: Audio::Pcm {
                pcm: "AAA=".into(),
                encoding: "alaw".into(),
                sampling_rate: None,
                channels: Some(2),
            },
        },
        Input::Items {
            items: vec![
                Audio::File("AA".into()),
                Audio::Object { object: "c".into(), delete_after: Some(true) },
            ],
        },
    ] {
        let body = rmp_serde::to_vec_named(&Request { input, options: options.clone() }).unwrap();
        let request = Envelope::open(body.into(), None).read(&Default::default()).unwrap();
        assert!(
            request.warnings.is_empty()
                && request.options.splits()
                && request.options.subtitles == options.subtitles
        );
    }
}

/// A finished job that is sent again is recognised by these bytes.
#[test]
fn a_new_option_leaves_the_body_of_a_job_as_it_is() {
    let expected = concat!(
        r#"{"id":null,"language":null,"languages":null,"task":null,"prompt":null,"temperature":null,"#,
        r#""return_timestamps":null,"word_timestamps":null,"chunk_length_s":null,"channels":null,"#,
        r#""subtitles":null,"timeout_ms":null,"parameters":null}"#,
    );
    assert_eq!(serde_json::to_string(&Options::default()).unwrap(), expected);
}
