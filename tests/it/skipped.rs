//! What is left out of a transcript is listed, and what people really said is not left out.

use std::net::TcpListener;

use crate::common::media::{pcm, silence, tune};
use crate::common::*;

#[tokio::test]
async fn sound_without_words_is_listed_and_no_word_absorbs_it() {
    let nats = Nats::start("max_payload: 8MB").await;
    let (_worker, client) = (Worker::real(&nats, &[]).await, nats.client().await);
    let audio = bin(&wav(&[silence(5), tune(8), weather_pcm(), silence(5)].concat()));
    for word_timestamps in [false, true] {
        let reply =
            ask(&client, json!({"audio": audio, "word_timestamps": word_timestamps, "statistics": true}))
                .await;
        let (skipped, chunk) = (times(&reply["skipped"]), &reply["chunks"][0]);
        assert!(
            words(&reply["text"]) == WEATHER && (times(&reply["chunks"])[0] - 13.0).abs() < 0.6,
            "{reply}"
        );
        assert!((skipped[0] - 5.0).abs() < 0.5 && (12.0..13.1).contains(skipped.last().unwrap()), "{reply}");
        let (confidence, logprob) =
            (chunk["confidence"].as_f64().unwrap(), chunk["statistics"]["avg_logprob"].as_f64().unwrap());
        assert!((0.5..1.0).contains(&confidence) && (logprob.exp() - confidence).abs() < 0.002, "{reply}");
    }
    let detected = ask(&client, json!({"audio": bin(&wav(&tune(6)))})).await;
    assert!(detected["text"] == "" && detected["skipped"][0]["reason"] == "doubtful", "{detected}");
    // Without the detector, whatever the model makes of music stands.
    let everything = ask(&client, json!({"audio": bin(&wav(&tune(6))), "detect_voice": false})).await;
    assert!(everything["batch_size"] == 1 && everything["skipped"] == json!([]), "{everything}");
    assert_ne!(words(&everything["text"]), "");
}

#[tokio::test]
async fn a_sentence_said_six_times_is_there_six_times() {
    let nats = Nats::plain().await;
    let (_worker, client) =
        (Worker::real(&nats, &["model.name=openai/whisper-base"]).await, nats.client().await);
    let reply = ask(
        &client,
        json!({"audio": bin(&wav(&[weather_pcm(), vec![0; 12_000]].concat().repeat(6))), "language": "en"}),
    )
    .await;
    assert_eq!(words(&reply["text"]).matches(WEATHER).count(), 6, "{reply}");
}

#[tokio::test]
async fn an_echo_is_listed_and_not_transcribed() {
    let nats = Nats::start("max_payload: 8MB").await;
    let (_worker, client) = (Worker::real(&nats, &[]).await, nats.client().await);
    let sides = "[0]aresample=16000,apad=whole_dur=12,asplit[a][x];[1]aresample=16000,adelay=3000,apad=whole_dur=12,asplit[b][y];\
        [x]adelay=250,volume=-22dB[p];[y]adelay=90,volume=-30dB[q];[a][q]amix[l];[b][p]amix[r];[l][r]join";
    let call =
        crate::common::media::ffmpeg(&format!("-i weather.wav -i train.opus -filter_complex {sides} -f wav"));
    let reply = ask(&client, json!({"audio": bin(&call), "channels": "split", "language": "en"})).await;
    let [first, rest @ ..] = list(&reply["chunks"]) else { panic!("{reply}") };
    assert!(first["channel"] == 0 && words(&first["text"]) == WEATHER, "{reply}");
    assert!(
        rest.iter().all(|chunk| chunk["channel"] == 1 && !words(&chunk["text"]).contains("weather")),
        "{reply}"
    );
    let second = Vec::from_iter(rest.iter().map(|chunk| words(&chunk["text"]))).join(" ");
    assert!(second.starts_with("the next train") && second.ends_with("reach the station"), "{reply}");
    assert!(reply["skipped"][0]["reason"] == "echo" && reply["skipped"][0]["channel"] == 1, "{reply}");
}

#[tokio::test]
async fn a_worker_starts_without_the_voice_model_but_not_with_a_wrong_file() {
    // It accepts connections and never answers.
    let (hub, nats) = (TcpListener::bind("127.0.0.1:0").unwrap(), Nats::plain().await);
    run(command(&[]).args(["model", "pull"]));
    let mut offline = command(&["audio.voice_model=someone/detector"]);
    offline
        .env("HF_ENDPOINT", format!("http://{}", hub.local_addr().unwrap()))
        .env("HF_HUB_DOWNLOAD_TIMEOUT", "9999");
    let worker = Worker::spawn(&nats.url(), &mut offline).await.ready().await;
    assert!(worker.log().contains("until audio.voice_model"));
    let reply = ask(&nats.client().await, json!({"audio": bin(&wav(&pcm("-i weather.wav")))})).await;
    assert_eq!(words(&reply["text"]), WEATHER);

    let wrong = format!("audio.voice_model={}", fixture_path("weather.wav").display());
    let (worked, _, errors) = run(command(&[&wrong, &format!("nats.url={}", nats.url())]).arg("serve"));
    assert!(!worked && errors.contains("audio.voice_model"), "{errors}");
}
