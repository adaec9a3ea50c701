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
