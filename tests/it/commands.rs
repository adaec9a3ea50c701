//! The command line.

use tempfile::TempDir;

use crate::common::*;

fn caller(nats: &Nats) -> std::process::Command {
    command(&[&format!("nats.url={}", nats.url())])
}

#[tokio::test]
async fn transcribe_prints_text_and_fails_if_any_file_does() {
    let mut nats = Nats::start("jetstream {}\nmax_payload: 32768").await;
    let [small, large] = ["weather.opus", "weather.wav"].map(fixture_path);
    assert!(run(caller(&nats).arg("transcribe").arg(&small)).2.contains("no worker"));
    let _worker = Worker::real(&nats, &["queue.max_depth=1"]).await;
    let (worked, text, _) = run(caller(&nats).arg("transcribe").arg(&large));
    assert!(worked && words(&text.into()) == WEATHER);

    let (worked, text, errors) =
        run(caller(&nats).arg("transcribe").args([&small, &large, &small]).args([file!(), "absent.wav"]));
    assert_eq!(text.matches("windy").count(), 3, "{errors}");
    assert!(
        !worked && errors.contains("bad_audio") && errors.contains("absent.wav") && errors.contains("2 of 5"),
        "{errors}"
    );
    nats.process.kill();
    assert!(run(caller(&nats).arg("transcribe").arg(&small)).2.contains("cannot connect"));
}

#[tokio::test]
async fn folders_standard_input_and_jobs_give_files_in_each_format() {
    let (nats, folder) = (Nats::start("jetstream {}\nmax_payload: 32768").await, TempDir::new().unwrap());
    let at = |path: &str| folder.path().join(path);
    std::fs::create_dir_all(at("in/deeper")).unwrap();
    for (name, from) in [
        ("a.WAV", "weather.wav"),
        ("a.opus", "train.opus"),
        ("deeper/b.mp3", "weather.mp3"),
        ("deeper/unnamed", "weather.mp3"),
        ("code.ts", "accuracy/manifest.tsv"),
    ] {
        std::fs::write(at("in").join(name), fixture(from)).unwrap();
    }
    let whisperq = |arguments: &str, input: &str| {
        let input = std::fs::File::open(at(input)).unwrap();
        run(caller(&nats).current_dir(folder.path()).args(arguments.split(' ')).stdin(input))
    };
    for arguments in ["status", "transcribe in/a.WAV", "transcribe --submit in/a.opus"] {
        let (worked, _, errors) = whisperq(arguments, "in/a.WAV");
        assert!(!worked && errors.contains("whisperq serve"), "{errors}");
    }
    let mut worker = Worker::real(&nats, &[]).await;

    let reply: Value = serde_json::from_str(&whisperq("transcribe - -f JSON --words", "in/a.WAV").1).unwrap();
    assert!(
        words(&reply["text"]) == WEATHER && reply["words"][1]["word"] == "weather" && reply["file"] == "-"
    );
    assert!(whisperq("transcribe in -f srt", "in/a.WAV").2.contains("--output-dir"));
    let (worked, _, errors) = whisperq("transcribe in -f srt -o out", "in/a.WAV");
    assert!(worked && errors.contains("passed over 1") && at("out/deeper/unnamed.srt").exists(), "{errors}");
    let holds = |path: &str, start: &str, word: &str| {
        std::fs::read_to_string(at(path)).is_ok_and(|text| text.starts_with(start) && text.contains(word))
    };
    assert!(
        holds("out/a.WAV.srt", "1\n00:", "windy")
            && holds("out/a.opus.srt", "1", "platform")
            && holds("out/deeper/b.srt", "1", "windy")
    );
    let status = whisperq("status", "in/a.WAV").1;
    assert!(["openai/whisper-tiny", "batched", "0/256"].iter().all(|part| status.contains(part)), "{status}");
    let status: Value = serde_json::from_str(&whisperq("status --json", "in/a.WAV").1).unwrap();
    assert!(status[0]["audio_s_per_s"].as_f64() > Some(0.0) && status[0]["requests"] == 5, "{status}");

    worker.kill();
    std::fs::write(at("jobs.tsv"), whisperq("transcribe --submit in -f vtt", "in/a.WAV").1).unwrap();
    assert!(whisperq("collect --no-wait", "jobs.tsv").2.contains("4 of 4"));
    let _worker = Worker::real(&nats, &[]).await;
    let (worked, _, errors) = whisperq("collect -f vtt -o later", "jobs.tsv");
    assert!(
        worked
            && holds("later/a.WAV.vtt", "WEBVTT", "windy")
            && holds("later/deeper/b.vtt", "WEBVTT", "windy"),
        "{errors}"
    );
    assert!(whisperq("collect absent", "jobs.tsv").2.contains("no job absent"));
    assert!(whisperq("completions bash", "jobs.tsv").1.contains("--split-channels"));
}

#[tokio::test]
async fn the_library_client_tells_its_failures_apart() {
    use whisperq::client::{Client, Error, Options};
    let nats = Nats::jetstream().await;
    let (client, mut options) = (Client::connect(&nats.url()).await.unwrap(), Options::default());
    let file = fixture("weather.opus");
    assert!(matches!(client.transcribe(&file[..], &options).await, Err(Error::Unavailable(_))));
    let _worker = Worker::real(&nats, &[]).await;
    let mut done = 0.0;
    let reply =
        client.transcribe_with_progress(&file[..], &options, |news| done = news.done_s).await.unwrap();
    assert!(words(&reply.text.into()) == WEATHER && done == reply.duration);
    options.id = Some("own-id".into());
    let failed = client.wait(&client.submit(&b"text"[..], &options).await.unwrap()).await;
    assert!(
        matches!(failed, Err(Error::Refused(error)) if error.code == whisperq::protocol::ErrorCode::BadAudio)
    );
    options.headers.push(("traceparent".into(), "a\r\nNats-Msg-Id: b".into()));
    assert!(matches!(client.transcribe(&file[..], &options).await, Err(Error::Invalid(_))));
}

#[tokio::test]
async fn bench_scores_a_manifest_and_checks_folding() {
    let (nats, folder) = (Nats::plain().await, TempDir::new().unwrap());
    let manifest = folder.path().join("manifest.tsv");
    std::fs::write(folder.path().join("a.wav"), fixture("weather.wav")).unwrap();
    std::fs::write(&manifest, format!("text\tfile\tlanguage\r\n{WEATHER} again\ta.wav\ten\r\n")).unwrap();
    let bench = |flags: &[&str]| run(caller(&nats).arg("bench").arg(&manifest).args(flags)).1;
    let report: Value = serde_json::from_str(&bench(&["--check-folding", "--json", "--repeat=2"])).unwrap();
    assert_eq!([&report["folded"]["word_error_rate"], &report["words_differing_percent"]], [10.0, 0.0]);
    let _worker = Worker::real(&nats, &[]).await;
    let text = bench(&[]);
    assert!(
        ["audio seconds a second", "p99", "batch sizes      1 (1)", "10.00%"]
            .iter()
            .all(|part| text.contains(part)),
        "{text}"
    );
}

#[test]
fn a_wrong_setting_stops_the_start_by_name() {
    for (setting, named) in [
        ("batch.max_size=many", "batch.max_size"),
        ("engine.device=gpu", "engine.device"),
        ("batch.memory=1MB", "batch.memory"),
        ("defaults.language=yue", "[defaults]"),
        ("nats.token_file=/absent", "nats.token_file"),
    ] {
        let (worked, _, errors) =
            run(command(&[setting, &format!("nats.url=127.0.0.1:{}", free_port())]).arg("serve"));
        assert!(!worked && errors.contains(named), "{errors}");
    }
}

#[test]
fn the_engines_agree_in_the_start_up_check() {
    let (worked, text, errors) = run(command(&["engine.kernels=ggml"]).arg("check-engines"));
    assert!(worked && text.contains("agree"), "{errors}");
}
