//! Who said what, with the real speaker models, on a dialogue of two synthetic voices.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use whisperq::client::{Client, LiveOptions};
use whisperq::protocol::{KnownSpeaker, LiveEventKind, Speakers};

use crate::common::media::{ffmpeg, pcm, silence};
use crate::common::stream::Stream;
use crate::common::*;

static FOLDER: LazyLock<String> = LazyLock::new(|| {
    run(&mut Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/speaker-models"))).1.trim().to_owned()
});
const DIALOGUE: &str = "speakers/dialogue.opus";

fn models() -> String {
    format!("speakers.models={}", *FOLDER)
}

fn known(name: &str, person: &str) -> Value {
    json!({"name": name, "audio": bin(&fixture(&format!("speakers/{person}.opus")))})
}

/// The entries' speakers, each once for a run of them.
fn speakers<'a>(entries: impl IntoIterator<Item = &'a Value>) -> Vec<&'a str> {
    let mut all: Vec<&str> = entries
        .into_iter()
        .map(|entry| entry["speaker"].as_str().unwrap_or_else(|| panic!("{entry}")))
        .collect();
    all.dedup();
    all
}

#[tokio::test]
async fn a_dialogue_gets_its_speakers_in_every_field_and_the_same_text() {
    let nats = Nats::jetstream().await;
    let worker = Worker::real(&nats, &[&models(), "log.level=debug"]).await;
    let client = nats.client().await;
    let plain = json!({"audio": bin(&fixture(DIALOGUE)), "word_timestamps": true, "paragraphs": true, "subtitles": "srt"});
    let [without, reply] =
        [ask(&client, plain.clone()).await, ask(&client, with(plain.clone(), "speakers", true)).await];
    assert!(reply["text"] == without["text"] && !without.to_string().contains("speaker\""), "{without}");
    for field in ["turns", "chunks", "words", "paragraphs"] {
        assert_eq!(speakers(list(&reply[field])), ["A", "B", "A", "B"], "{field}");
    }
    assert!(words(&reply["paragraphs"][2]["text"]).starts_with("then please send"), "{reply}");
    assert_eq!(speakers(list(&reply["speakers"])), ["A", "B"]);
    assert!(list(&reply["speakers"]).iter().all(|it| (5.0..12.0).contains(&it["seconds"].as_f64().unwrap())));
    let srt = reply["subtitles"].as_str().unwrap();
    assert!(srt.contains("\nB: ") && srt.lines().all(|line| line.chars().count() <= 42), "{srt}");

    let named = with(with(plain.clone(), "speaker_names", json!(["<b>Ann</b>"])), "subtitles", "vtt");
    let job = Jobs::new(client.clone()).run("named", named).await;
    assert_eq!(speakers(list(&job["speakers"])), ["<b>Ann</b>", "B"]);
    assert!(job["subtitles"].as_str().unwrap().contains("\n<v &lt;b&gt;Ann&lt;/b&gt;>"), "{job}");
    let one = ask(&client, with(plain.clone(), "speakers", 1)).await;
    assert_eq!(speakers(list(&one["words"])), ["A"]);
    let references = json!([known("Cori", "cori"), known("Secret John", "john")]);
    let recognised = ask(&client, with(plain, "known_speakers", references)).await;
    assert_eq!(speakers(list(&recognised["speakers"])), ["A", "Secret John"]);
    assert!(!worker.log().contains("Secret John"));

    let lone = |audio: Vec<u8>| ask(&client, json!({"audio": bin(&audio), "speakers": true}));
    assert_eq!(speakers(list(&lone(fixture("kitchen.opus")).await["turns"])), ["A"]);
    assert_eq!(lone(wav(&silence(3))).await["turns"], json!([]));
    let sides = ffmpeg(
        "-i speakers/dialogue.opus -i speakers/cori.opus -filter_complex [1]adelay=23000[b];[0]apad=whole_dur=32[a];[a][b]join=map=0.0-FL|1.0-FR -f flac -ar 16000",
    );
    let split = ask(&client, json!({"audio": bin(&sides), "channels": "split", "speakers": true})).await;
    assert_eq!(speakers(list(&split["chunks"])), ["A", "B", "A", "B", "C"]);
    let by_channel =
        ask(&client, json!({"audio": bin(&sides), "channels": "split", "speaker_names": "Room,Phone"})).await;
    assert!(speakers(list(&by_channel["chunks"])) == ["Room", "Phone"] && by_channel["turns"].is_null());
}

#[tokio::test]
async fn wrong_references_and_missing_models_get_clear_errors_and_the_rest_is_served() {
    let empty = tempfile::tempdir().unwrap();
    let audio = || json!({"audio": bin(&fixture("weather.opus"))});
    for (setting, cause) in
        [("off", "speakers.models is"), (empty.path().to_str().unwrap(), "pytorch_model.bin")]
    {
        let nats = Nats::plain().await;
        let _worker = Worker::real(&nats, &[&format!("speakers.models={setting}")]).await;
        let client = nats.client().await;
        let refusal = ask(&client, with(audio(), "speakers", true)).await;
        assert!(refusal["error"]["message"].as_str().unwrap().contains(cause), "{refusal}");
        assert_eq!(words(&ask(&client, audio()).await["text"]), WEATHER);
    }
    let nats = Nats::plain().await;
    let _worker = Worker::real(&nats, &[&models()]).await;
    let client = nats.client().await;
    let long = ffmpeg("-stream_loop 9 -i speakers/ann.opus -f ogg -c:a libopus");
    for (file, cause) in [
        (wav(&silence(5)), "silent"),
        (wav(&weather_pcm()[..32_000]), "1.0 s long"),
        (long, "2 to 30 s"),
        (b"text".repeat(99), "not audio"),
    ] {
        let references = json!([known("Ann", "ann"), {"name": "Other", "audio": bin(&file)}]);
        let error = &ask(&client, with(audio(), "known_speakers", references)).await["error"];
        let message = error["message"].as_str().unwrap();
        assert!(
            error["code"] == "bad_audio" && message.contains("known_speakers[1]") && message.contains(cause),
            "{error}"
        );
    }
}

#[tokio::test]
async fn a_stream_keeps_its_labels_on_another_worker() {
    let nats = Nats::plain().await;
    let mut worker = Worker::real(&nats, &[&models()]).await;
    let client = nats.client().await;
    let opening = json!({"speakers": true, "language": "en", "partials": false});
    let mut first = Stream::open(&client, opening.clone()).await.unwrap();
    first.send(&pcm(&format!("-i {DIALOGUE}")), 32_000).await;
    first.end().await;
    assert_eq!(speakers(first.all("final")), ["A", "B", "A", "B"]);
    let state = first.all("final").last().unwrap()["speaker_state"].clone();
    worker.kill();

    let _next = Worker::real(&nats, &[&models()]).await;
    // Without a pause that ends an utterance, this is one with three speakers.
    let resumed = with(with(opening.clone(), "speaker_state", state), "silence_ms", 0);
    let mut second = Stream::open(&client, resumed).await.unwrap();
    second
        .send(
            &["john", "cori", "ann"].map(|person| pcm(&format!("-i speakers/{person}.opus"))).concat(),
            32_000,
        )
        .await;
    second.end().await;
    assert_eq!(speakers(second.all("final")), ["B", "C", "A"]);
    let mut wrong = Stream::open(&client, with(opening, "speaker_state", bin(b"other bytes"))).await.unwrap();
    assert!(wrong.until("error").await["error"]["message"].as_str().unwrap().contains("speaker_state"));
}

#[tokio::test]
async fn references_too_large_for_a_message_go_through_the_store_and_are_deleted() {
    let nats = Nats::jetstream().await;
    let _worker = Worker::real(&nats, &[&models()]).await;
    let client = Client::connect(&nats.url()).await.unwrap();
    let large = |person: &str| {
        KnownSpeaker::new(person, ffmpeg(&format!("-i speakers/{person}.opus -ac 2 -ar 48000 -f wav")))
    };
    let mut live = LiveOptions::default();
    live.options.known_speakers = Some(vec![large("john"), large("ann")]);
    live.options.speakers = Some(Speakers::Any);
    let file = fixture(DIALOGUE);
    let job = client.submit(&file[..], &live.options).await.unwrap();
    for reply in
        [client.transcribe(&file[..], &live.options).await.unwrap(), client.wait(&job).await.unwrap()]
    {
        assert_eq!(Vec::from_iter(reply.speakers.unwrap().into_iter().map(|it| it.speaker)), ["ann", "john"]);
    }
    let (mut audio, mut events) = client.live(&live).await.unwrap();
    audio.send(&pcm(&format!("-i {DIALOGUE}"))).await.unwrap();
    drop(audio);
    let mut heard = Vec::new();
    while let Some(event) = events.next().await {
        if let LiveEventKind::Final(utterance) = event.unwrap().kind {
            heard.extend(utterance.speaker);
        }
    }
    heard.dedup();
    assert_eq!(heard, ["ann", "john", "ann", "john"]);
    let store = Jobs::new(nats.client().await);
    until("the references are deleted", async || store.chunks().await == 0).await;
}

#[test]
fn the_command_writes_turns_as_text_subtitles_and_rttm() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = command(&[&models()]);
    command.current_dir(fixture_path("speakers")).args([
        "transcribe",
        "--local",
        "--speakers",
        "2",
        "dialogue.opus",
    ]);
    command
        .args(["--known-speaker", "Ann Lee=ann.opus", "--format=text,srt,vtt,rttm", "-o"])
        .arg(folder.path());
    let (is_ok, _, errors) = run(&mut command);
    assert!(is_ok, "{errors}");
    let read = |extension: &str| {
        std::fs::read_to_string(folder.path().join("dialogue").with_extension(extension)).unwrap()
    };
    let text = read("txt");
    let labels = Vec::from_iter(text.split("\n\n").map(|paragraph| paragraph.split_once(": ").unwrap().0));
    assert_eq!(labels, ["Ann Lee", "A", "Ann Lee", "A"]);
    assert!(read("srt").contains("\nAnn Lee: Good") && read("vtt").contains("\n<v Ann Lee>Good"));
    let rttm = read("rttm");
    let first = Vec::from_iter(rttm.lines().next().unwrap().split(' '));
    assert_eq!((first.len(), first[1], first[7]), (10, "dialogue", "Ann_Lee"));
}

#[test]
fn the_models_are_downloaded_once_and_only_with_their_checksums() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut socket in listener.incoming().flatten() {
            let lines = Vec::from_iter(
                BufReader::new(&socket).lines().map_while(Result::ok).take_while(|it| !it.is_empty()),
            );
            let path = lines[0].split(' ').nth(1).unwrap();
            let mut file = std::fs::read(Path::new(&*FOLDER).join(path.rsplit('/').next().unwrap())).unwrap();
            file[99] ^= u8::from(path.starts_with("/damaged/") || lines.concat().contains("secret"));
            let head =
                format!("HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: {}\r\n\r\n", file.len());
            let _ = socket.write_all(&[head.as_bytes(), &file].concat());
        }
    });
    let cache = tempfile::tempdir().unwrap();
    // A converted file needs no hub.
    let model = run(command(&[]).args(["model", "pull"])).1.trim().to_owned();
    let pull = |path: &str| {
        let mut command = command(&[
            &format!("model.cache_dir={}", cache.path().display()),
            &format!("model.name={model}"),
        ]);
        command.env("HF_ENDPOINT", &address).env("MODELSCOPE_ENDPOINT", format!("{address}/{path}"));
        run(command.env("HF_TOKEN", "secret").env("NO_PROXY", "*").args(["model", "pull", "--speakers"]))
    };
    let (is_ok, _, errors) = pull("damaged");
    assert!(!is_ok && errors.contains("campplus_cn_en_common.pt") && errors.contains("damaged"), "{errors}");
    assert!(pull("whole").0 && pull("damaged").0);
}
