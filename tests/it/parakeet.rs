//! Parakeet with its real weights. They are 2.5 GB, so only `.ci/run` runs these: `scripts/test --test it --
//! --ignored parakeet::`.

use crate::common::media::{breathless, ffmpeg, silence};
use crate::common::*;

const PARAKEET: &str = "nvidia/parakeet-tdt-0.6b-v3";
const TINY: &str = "openai/whisper-tiny";

async fn worker(nats: &Nats, settings: &[&str]) -> Worker {
    // The download may take longer than a worker is waited for.
    let (succeeded, _, errors) = run(command(&[]).args(["model", "pull", PARAKEET]));
    assert!(succeeded, "{errors}");
    Worker::real(nats, &[&[&*format!("model.name={PARAKEET}")], settings].concat()).await
}

#[tokio::test]
#[ignore = "downloads 2.5 GB"]
async fn alone_it_gives_all_that_whisper_does_or_says_why_not() {
    let nats = Nats::jetstream().await;
    let (worker, client) = (worker(&nats, &[]).await, nats.client().await);
    let with = async |audio: &[u8], mut request: Value| {
        request["audio"] = bin(audio);
        ask(&client, request).await
    };
    let weather = fixture("weather.wav");

    let two = wav(&[weather_pcm(), silence(1), weather_pcm()].concat());
    let reply = with(&two, json!({"word_timestamps": true, "subtitles": "srt"})).await;
    assert!(
        reply["model"] == PARAKEET && reply["language"] == "en" && reply["warnings"] == json!([]),
        "{reply}"
    );
    assert_eq!(words(&reply["text"]), [WEATHER; 2].join(" "));
    let word_times = times(&reply["words"]);
    assert!(
        word_times.is_sorted() && word_times[17] < 2.8 && (3.2..3.9).contains(&word_times[18]),
        "{reply}"
    );
    assert!(reply["chunks"][0]["confidence"].as_f64().unwrap() > 0.8, "{reply}");
    assert!(reply["subtitles"].as_str().unwrap().contains("\n2\n00:00:0"), "{reply}");
    let hello = with(&fixture("../../samples/hello.ogg"), json!({})).await;
    assert!(
        list(&hello["chunks"]).len() == 3 && hello["chunks"][0]["text"] == "Hello and welcome.",
        "{hello}"
    );

    let german = with(&fixture("german.opus"), json!({})).await;
    assert!(german["language"] == "de" && words(&german["text"]).contains("guten morgen"), "{german}");
    for samples in [6400, 8000, 9600] {
        let late = wav(&[vec![0; 2 * samples], weather_pcm()].concat());
        assert_eq!(words(&with(&late, json!({})).await["text"]), WEATHER);
    }

    let prompted = with(&weather, json!({"prompt": "Forecast"})).await;
    assert!(prompted["warnings"][0].as_str().unwrap().contains("`keywords`"), "{prompted}");
    for request in [json!({"task": "translate"}), json!({"language": "zh"})] {
        assert!(with(&weather, request).await["error"]["message"].as_str().unwrap().contains(PARAKEET));
    }
    let favoured = with(&weather, json!({"keywords": ["Windey", "Lovelace", "C++"]})).await;
    assert!(favoured["warnings"][0].as_str().unwrap().contains("C++"), "{favoured}");
    assert_eq!(words(&favoured["text"]).replace("windey", "windy"), WEATHER);
    for (keywords, heard) in [(json!([]), "kept peas"), (json!(["Lovelace", "bees"]), "kept bees")] {
        let reply = with(&fixture("accuracy/02.opus"), json!({"keywords": keywords})).await;
        assert!(words(&reply["text"]).contains(heard), "{reply}");
    }

    let sides =
        "[0]apad=pad_dur=3[first];[1]adelay=3000[late];[first][late]join=inputs=2:channel_layout=stereo";
    let call = ffmpeg(&format!("-i weather.wav -i weather.wav -filter_complex {sides} -f wav"));
    let turns = with(&call, json!({"channels": "split"})).await;
    let said = |chunk: &Value| (chunk["channel"].clone(), words(&chunk["text"]));
    assert_eq!(
        list(&turns["chunks"]).iter().map(said).collect::<Vec<_>>(),
        [0, 1].map(|side| (json!(side), WEATHER.into()))
    );

    // Over a minute without a pause to cut at, as a job.
    let long = ffmpeg_opus(&wav(&breathless("weather.wav").repeat(30)));
    let result =
        Jobs::new(client.clone()).run("long", json!({"audio": bin(&long), "chunk_length_s": 12})).await;
    assert_eq!(words(&result["text"]), [WEATHER; 30].join(" "));
    assert!(worker.megabytes("VmHWM") < 1300.0);
}

fn ffmpeg_opus(wav: &[u8]) -> Vec<u8> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, wav).unwrap();
    ffmpeg(&format!("-i {} -f opus", file.path().display()))
}

#[tokio::test]
#[ignore = "downloads 2.5 GB"]
async fn beside_whisper_it_gets_its_own_languages() {
    let nats = Nats::plain().await;
    let (_worker, client) = (worker(&nats, &[&format!("model.also={TINY}")]).await, nats.client().await);
    let requests = [
        (json!({}), PARAKEET),
        (json!({"language": "en"}), PARAKEET),
        (json!({"keywords": "Lovelace"}), PARAKEET),
        (json!({"prompt": "Forecast"}), TINY),
        (json!({"task": "translate"}), TINY),
        (json!({"model": "whisper-tiny"}), TINY),
    ];
    let send =
        |(request, _): &(Value, &str)| json!({"audio": bin(&fixture("weather.wav")), "parameters": request});
    for (reply, (_, model)) in ask_all(&client, requests.iter().map(send)).await.iter().zip(&requests) {
        assert!(
            reply["model"] == *model && reply["language"] == "en" && words(&reply["text"]) == WEATHER,
            "{reply}"
        );
    }
    let chinese = ask(&client, json!({"audio": bin(&fixture("weather.wav")), "language": "zh"})).await;
    assert_eq!(chinese["model"], TINY);
}

/// Transformers in f32 gets 5.1% of this set's words wrong. A word is 0.57 points.
#[tokio::test]
#[ignore = "downloads 2.5 GB"]
async fn word_errors_are_those_of_transformers_on_both_back_ends() {
    for kernels in ["engine.kernels=auto", "engine.kernels=ggml"] {
        let nats = Nats::plain().await;
        let _worker = worker(&nats, &[kernels]).await;
        let mut bench = command(&[&format!("nats.url={}", nats.url())]);
        let (_, report, errors) =
            run(bench.args(["bench", "--json"]).arg(fixture_path("accuracy/manifest.tsv")));
        let report: Value = serde_json::from_str(&report).expect(&errors);
        assert!(report["word_error_rate"].as_f64().unwrap() <= 5.7, "{report:#}");
    }
}
