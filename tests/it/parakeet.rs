//! Parakeet with its real weights. They are 2.5 GB, so only `.ci/run` runs these: `scripts/test --test it --
//! --ignored parakeet::`.

use crate::common::media::{breathless, ffmpeg, pcm, silence, tune};
use crate::common::stream::Stream;
use crate::common::*;

const PARAKEET: &str = "nvidia/parakeet-tdt-0.6b-v3";
const SMALL: &str = "openai/whisper-small";
const AUTO: &str = "model.name=auto";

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
    // Its file is larger than this, and what is held of it is not.
    let (worker, client) = (worker(&nats, &["batch.memory=1000MB"]).await, nats.client().await);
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

    let chinese = with(&fixture("chinese.opus"), json!({})).await;
    assert!(
        chinese["warnings"][0].as_str().unwrap().contains("a language that the model lacks"),
        "{chinese}"
    );
    for (file, word) in [("greek.opus", "τους ανθρώπους"), ("russian.opus", "ёжик живёт")]
    {
        let reply = with(&fixture(file), json!({})).await;
        assert!(words(&reply["text"]).contains(word), "{reply}");
    }
    for request in [json!({"task": "translate"}), json!({"language": "zh"})] {
        assert!(with(&weather, request).await["error"]["message"].as_str().unwrap().contains(PARAKEET));
    }
    let favoured = with(&weather, json!({"keywords": ["Windey", "Lovelace", "C++"]})).await;
    assert!(favoured["warnings"][0].as_str().unwrap().contains("C++"), "{favoured}");
    assert_eq!(words(&favoured["text"]).replace("windey", "windy"), WEATHER);
    for (request, heard) in [
        (json!({}), "kept peas"),
        (json!({"keywords": ["Lovelace", "bees"]}), "kept bees"),
        (json!({"prompt": "Today we talk about Bees."}), "kept bees"),
    ] {
        let reply = with(&fixture("accuracy/02.opus"), request).await;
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
async fn by_default_it_writes_its_own_languages_and_whisper_the_rest() {
    assert!(run(command(&[AUTO]).args(["model", "pull"])).0);
    let nats = Nats::plain().await;
    let (worker, client) = (Worker::real(&nats, &[AUTO]).await, nats.client().await);
    let with = async |audio: &[u8], request: Value| {
        ask(&client, json!({"audio": bin(audio), "parameters": request})).await
    };
    let weather = fixture("weather.wav");
    for request in
        [json!({}), json!({"language": "en"}), json!({"keywords": "Lovelace"}), json!({"prompt": "Forecast"})]
    {
        let reply = with(&weather, request).await;
        assert!(
            reply["model"] == PARAKEET && reply["language"] == "en" && words(&reply["text"]) == WEATHER,
            "{reply}"
        );
    }
    assert_eq!(worker.metric(&format!("model_inference_seconds_total{{model=\"{SMALL}\"")).await, 0.0);
    for request in [json!({"task": "translate"}), json!({"model": "whisper-small"})] {
        let reply = with(&weather, request).await;
        assert!(reply["model"] == SMALL && words(&reply["text"]) == WEATHER, "{reply}");
    }
    let chinese = with(&fixture("chinese.opus"), json!({})).await;
    assert!(chinese["model"] == SMALL && chinese["language"] == "zh", "{chinese}");
    // These words are the same in both scripts.
    for word in ["今天", "一起去", "散步", "回家"] {
        assert!(words(&chinese["text"]).contains(word), "{chinese}");
    }

    let call = fixture("telephone.wav");
    assert_eq!(
        with(&call, json!({"language": "en"})).await["text"],
        "Yes. It is 820 people, but one of them is late."
    );
    let verbatim = with(&call, json!({"verbatim": true})).await;
    assert!(words(&verbatim["text"]).contains("eight hundred"), "{verbatim}");

    let yes = pcm("-i telephone.wav -t 0.9");
    assert_eq!(words(&with(&wav(&yes), json!({})).await["text"]), "yes");
    let mut stream = Stream::open(&client, json!({})).await.unwrap();
    stream.send(&[silence(3), yes, silence(3), tune(4), silence(1)].concat(), 640).await;
    stream.end().await;
    assert_eq!(Vec::from_iter(stream.all("final").iter().map(|said| words(&said["text"]))), ["yes"]);
    assert_eq!(stream.all("speech_started").len(), 1);

    let (worked, _, errors) =
        run(command(&[AUTO, "batch.memory=900MB", &format!("nats.url={}", nats.url())]).arg("serve"));
    assert!(!worked && errors.contains("batch.memory") && errors.contains("set model.name"), "{errors}");
}

#[test]
#[ignore = "downloads 2.5 GB"]
fn local_fetches_whisper_only_when_it_is_needed() {
    assert!(run(command(&[AUTO]).args(["model", "pull"])).0);
    // A cache that has only Parakeet, and no network.
    let home = std::env::var_os("HF_HOME")
        .map_or(std::env::home_dir().unwrap().join(".cache/huggingface"), Into::into);
    let (cache, folder) = (tempfile::tempdir().unwrap(), format!("models--{}", PARAKEET.replace('/', "--")));
    std::os::unix::fs::symlink(home.join("hub").join(&folder), cache.path().join(&folder)).unwrap();
    let local = |is_offline: bool, flags: &[&str]| {
        let mut command = command(&[AUTO]);
        if is_offline {
            command.env("HF_HUB_CACHE", cache.path()).env("HF_HUB_OFFLINE", "1");
        }
        run(command
            .current_dir(fixture_path(""))
            .args(["transcribe", "--local", "--format=json"])
            .args(flags))
    };
    let (worked, reply, errors) = local(true, &["weather.wav"]);
    assert!(worked && reply.contains("windy") && !errors.contains(SMALL), "{errors}");
    let (worked, reply, _) = local(true, &["chinese.opus"]);
    assert!(worked && reply.contains("no second opinion") && reply.contains("the model lacks"), "{reply}");
    let (worked, _, errors) = local(true, &["--translate", "weather.wav"]);
    assert!(!worked && errors.contains("HF_HUB_OFFLINE") && errors.contains("model.name"), "{errors}");
    let reply: Value = serde_json::from_str(&local(false, &["chinese.opus"]).1).unwrap();
    assert!(reply["model"] == SMALL && reply["language"] == "zh", "{reply}");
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
