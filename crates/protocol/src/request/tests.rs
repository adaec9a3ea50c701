use serde_json::json;

use super::*;
use crate::ErrorCode;
use crate::Task;

fn read(body: impl Into<Bytes>) -> Result<Request, Error> {
    Envelope::open(body.into(), None).read(&Options::default())
}

fn audio(request: Request) -> Audio {
    match request.input {
        Input::One(audio) => audio,
        Input::Items(_) => panic!("expected one audio value"),
    }
}

#[test]
fn the_three_body_forms_agree() {
    let fields = json!({"id": "a", "language": "de-DE", "task": "Translate", "temperature": "0.5"});
    let mut body = fields.clone();
    body["audio"] = json!("data:audio/webm;codecs=opus,vp8;base64,Uklm\r\nZg");
    for envelope in [
        Envelope::open(format!("\u{feff}\r\n{body}").into(), None),
        Envelope::open(rmp_serde::to_vec(&body).unwrap().into(), None),
        Envelope::open("RIff".into(), Some(&fields.to_string())),
    ] {
        assert_eq!(envelope.id.as_deref(), Some("a"));
        let request = envelope.read(&Options::default()).unwrap();
        assert_eq!(request.options.language.as_deref(), Some("de"));
        assert_eq!((request.options.task, request.options.temperature), (Some(Task::Translate), Some(0.5)));
        assert_eq!(audio(request), Audio::File("RIff".into()));
    }
}

#[test]
fn outer_fields_win_over_parameters_and_unknown_ones_are_named() {
    let body = json!({
        "task": "transcribe", "prompt": null, "inputs": {"array": [[0, 0.5]], "path": "x"},
        "parameters": {"task": "translate", "beams": 2, "generate_kwargs": {"language": "french"}},
    });
    let request = read(body.to_string()).unwrap();
    assert_eq!(request.options.task, Some(Task::Transcribe));
    assert_eq!(request.options.language.as_deref(), Some("fr"));
    assert_eq!(
        request.warnings,
        ["unknown field \"beams\" was ignored", "unknown field \"inputs.path\" was ignored"]
    );
    let Audio::Pcm(pcm) = audio(request) else { panic!() };
    assert_eq!((pcm.rate, &pcm.bytes[4..]), (16_000, &0.5f32.to_le_bytes()[..]));
}

#[test]
fn errors_name_their_cause() {
    let cases: Vec<(Vec<u8>, &str)> = vec![
        (b"".to_vec(), "empty"),
        (b"\x81\xa5audio\xc6\xff\xff\xff\xffab".to_vec(), "length"),
        (b"\x81\xa5audio\xdd\xff\xff\xff\xff\x01".to_vec(), "length"),
        (b"\x81\xa5audio\xc4\x01abc".to_vec(), "more bytes follow"),
        (b"\x81\xa5audio\xc4\x01a\x91".to_vec(), "more bytes follow"),
        (b"\x81\xa5audio\xc4\x01a\xd9".to_vec(), "more bytes follow"),
        (b"\x81\x01\x01".to_vec(), "key"),
        (b"\x81\xa1a".repeat(100_000), "nested"),
        (b"[".repeat(100_000), "nested"),
        ([&b"\xdd\x00\x10\x00\x00"[..], &[0xc0; 0x10_0000]].concat(), "more than 100000"),
        (br#"{"audio": "AAAA""#.to_vec(), "EOF"),
        (br#"["AAAA"]"#.to_vec(), "must be a map"),
        (br#"{"audio": 3}"#.to_vec(), "`audio` must be"),
        (br#"{"audoi": "AAAA"}"#.to_vec(), "\"audoi\""),
        (br#"{"audio": "https://example.com/a.wav"}"#.to_vec(), "never a path or URL"),
        (br#"{"audio": "AAAA", "items": ["AAAA"]}"#.to_vec(), "only one"),
        (br#"{"audio": {"pcm": "AAAA", "encoding": "s16le"}}"#.to_vec(), "whole number of samples"),
        (br#"{"audio": {"pcm": "AAAA"}}"#.to_vec(), "`audio.encoding`"),
        (br#"{"audio": {"array": [0, null]}}"#.to_vec(), "holds nil"),
        (br#"{"audio": "AAAA", "temperature": "NaN"}"#.to_vec(), "`temperature`"),
        (br#"{"audio": "AAAA", "languages": ["en", "xx"]}"#.to_vec(), "\"xx\""),
    ];
    for (body, cause) in cases {
        let error = read(body).unwrap_err();
        assert_eq!(error.code, ErrorCode::BadRequest);
        assert!(error.message.contains(cause), "{cause}: {error}");
    }
}

#[test]
fn damaged_bodies_are_read_or_refused_in_one_short_line() {
    let body = json!({
        "id": 7, "languages": "en, de", "timeout_ms": 1e3, "chunk_length_s": 9,
        "items": [{"array": [0.1, -1]}, {"pcm": "AAAAAA==", "encoding": "s16le", "channels": 2}, "AA"],
    });
    let originals = [body.to_string().into_bytes(), rmp_serde::to_vec(&body).unwrap()];
    let mut accepted = 0;
    let mut refused = 0;
    for seed in 0..40_000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut bytes = originals[random.usize(..2)].clone();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..bytes.len());
            match random.u8(..4) {
                0 => bytes.truncate(at + 1),
                1 => bytes.insert(at, random.u8(..)),
                _ => bytes[at] = random.u8(..),
            }
        }
        match read(bytes) {
            Ok(_) => accepted += 1,
            Err(error) => {
                assert!(error.message.len() < 600 && !error.message.contains(['\r', '\n']), "seed {seed}");
                refused += 1;
            }
        }
    }
    assert!(accepted > 100 && refused > 100);
}
