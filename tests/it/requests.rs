//! Request-reply with a real model.

use base64::prelude::*;

use crate::common::*;

fn weather_floats() -> Vec<f32> {
    weather_pcm().chunks(2).map(|pair| f32::from(i16::from_le_bytes([pair[0], pair[1]])) / 32768.0).collect()
}

#[tokio::test]
async fn every_format_and_audio_value_gives_the_same_words() {
    let nats = Nats::plain().await;
    let (_worker, client) = (Worker::real(&nats, &[]).await, nats.client().await);
    let seconds = weather_pcm().len() as f64 / 32_000.0;
    let stereo_48k: Vec<u8> = weather_pcm().chunks(2).flat_map(|sample| sample.repeat(6)).collect();
    let files =
        ["wav", "flac", "mp3", "m4a", "ogg", "opus"].map(|kind| bin(&fixture(&format!("weather.{kind}"))));
    let others = [
        json!(format!("data:audio/mpeg;base64,{}", BASE64_STANDARD.encode(fixture("weather.mp3")))),
        json!({"array": weather_floats()}),
        json!({"array": [weather_floats()], "sampling_rate": "16000"}),
        json!({"pcm": bin(&weather_pcm()), "encoding": "s16le"}),
        json!({"pcm": bin(bytemuck::cast_slice(&weather_floats())), "encoding": "f32le"}),
        json!({"pcm": bin(&stereo_48k), "encoding": "s16le", "sampling_rate": 48000, "channels": 2}),
    ];
    let replies =
        ask_all(&client, files.into_iter().chain(others).map(|audio| json!({"audio": audio}))).await;
    for (index, reply) in replies.iter().enumerate() {
        assert_eq!(words(&reply["text"]), WEATHER, "{index}: {reply}");
        assert!((reply["duration"].as_f64().unwrap() - seconds).abs() < 0.1, "{index}: {reply}");
        assert_eq!((&reply["language"], &reply["warnings"]), (&json!("en"), &json!([])), "{index}");
    }
}

#[tokio::test]
async fn the_three_body_forms_get_the_whole_reply() {
    let nats = Nats::plain().await;
    let (_worker, client) = (Worker::real(&nats, &[]).await, nats.client().await);
    let reply = ask(&client, json!({"id": "a", "audio": bin(&fixture("train.opus")), "beam": 5})).await;
    let fields: Vec<&String> = reply.as_object().unwrap().keys().collect();
    assert_eq!(
        fields,
        [
            "id",
            "text",
            "language",
            "language_probability",
            "duration",
            "chunks",
            "skipped",
            "warnings",
            "model",
            "worker",
            "batch_size",
            "timings"
        ]
    );
    assert_eq!(
        (&reply["id"], &reply["model"], &reply["batch_size"]),
        (&json!("a"), &json!("openai/whisper-tiny"), &json!(1))
    );
    assert!(reply["warnings"][0].as_str().unwrap().contains("beam"));
    assert!(reply["timings"]["total_ms"].as_u64() >= reply["timings"]["inference_ms"].as_u64());
    let chunks = reply["chunks"].as_array().unwrap();
    assert_eq!(
        chunks.iter().map(|chunk| chunk["text"].as_str().unwrap()).collect::<Vec<_>>().join(" "),
        reply["text"]
    );
    assert_eq!(chunks[0]["timestamp"], json!([chunks[0]["start"], chunks[0]["end"]]));

    let body = json!({"inputs": BASE64_STANDARD.encode(fixture("weather.mp3")), "parameters": {"return_timestamps": false}});
    let message = send(&client, body.to_string().into(), &[("accept", "application/json")]).await;
    let reply: Value = serde_json::from_slice(&message.payload).unwrap();
    assert_eq!((words(&reply["text"]), &reply["chunks"]), (WEATHER.into(), &json!([])));

    let message = send(
        &client,
        fixture("weather.flac"),
        &[("WHISPERQ-OPTIONS", r#"{"id": "b", "language": "en_US"}"#)],
    )
    .await;
    let reply = unpack(&message.payload);
    assert_eq!((words(&reply["text"]), &reply["id"]), (WEATHER.into(), &json!("b")));
}

#[tokio::test]
async fn options_steer_both_engines() {
    for engine in ENGINES {
        let nats = Nats::plain().await;
        let (_worker, client) =
            (Worker::real(&nats, &[engine, "model.name=openai/whisper-base"]).await, nats.client().await);
        let (german, weather) = (bin(&fixture("german.opus")), bin(&fixture("weather.wav")));
        let replies = ask_all(
            &client,
            [
                json!({"audio": german}),
                json!({"audio": german, "language": "German", "task": "translate"}),
                json!({"audio": weather, "languages": ["de", "nl"], "return_timestamps": false, "temperature": 1}),
                json!({"audio": weather, "language": "en", "return_timestamps": false, "prompt": "Glossary:\0 cold & wyndy, to-morrow morning, to-day, to-night."}),
                json!({"audio": weather, "language": "en", "temperature": "0.2", "prompt": "Forecast for the coast. ".repeat(99)}),
                json!({"audio": {"array": vec![0; 16_000]}}),
                json!({"audio": {"array": [0.5, -0.5]}, "language": "en"}),
            ],
        )
        .await;
        assert!(
            replies[0]["language"] == "de" && words(&replies[0]["text"]).contains("guten morgen"),
            "{}",
            replies[0]
        );
        assert!(words(&replies[1]["text"]).contains("good morning"), "{}", replies[1]);
        assert_ne!(replies[2]["language"], "en");
        assert!(replies[3]["text"].as_str().unwrap().contains("cold & "), "{}", replies[3]);
        assert!(replies[4]["warnings"][0].as_str().unwrap().contains("last 223"), "{}", replies[4]);
        assert_eq!(
            [&replies[5]["text"], &replies[5]["language"], &replies[5]["duration"]],
            [&json!(""), &Value::Null, &json!(1.0)]
        );
        assert!(replies[6]["text"].is_string(), "{}", replies[6]);
    }
}

#[tokio::test]
async fn long_audio_is_heard_to_its_end() {
    let sentence = [weather_pcm(), vec![0; 8 * 32_000]].concat();
    let narrowband: Vec<u8> = sentence.repeat(4).chunks(4).flat_map(|pair| [pair[0], pair[1]]).collect();
    let audio = json!({"pcm": bin(&narrowband), "encoding": "s16le", "sampling_rate": 8000});
    let period = sentence.len() as f64 / 32_000.0;
    for engine in ENGINES {
        let nats = Nats::plain().await;
        let (_worker, client) = (Worker::real(&nats, &[engine]).await, nats.client().await);
        let reply = ask(&client, json!({"audio": audio, "chunk_length_s": 12})).await;
        assert_eq!(words(&reply["text"]), [WEATHER; 4].join(" "), "{engine}");
        let times: Vec<f64> = reply["chunks"]
            .as_array()
            .unwrap()
            .iter()
            .flat_map(|chunk| ["start", "end"].map(|key| chunk[key].as_f64().unwrap()))
            .collect();
        assert!(
            times.is_sorted() && (3.0 * period..=4.0 * period).contains(times.last().unwrap()),
            "{times:?}"
        );
    }
}

#[tokio::test]
async fn a_batch_keeps_each_callers_words_apart_and_follows_the_defaults() {
    let nats = Nats::plain().await;
    let settings = [
        "batch.max_size=3",
        "batch.max_wait_ms=600000",
        "batch.starvation_s=600",
        "batch.max_encode_ms=600000",
        "defaults.language=en",
        "defaults.return_timestamps=false",
    ];
    let (_worker, client) = (Worker::real(&nats, &settings).await, nats.client().await);
    let items = [bin(&fixture("train.opus")), bin(b"not audio"), json!(7), bin(&fixture("kitchen.opus"))];
    let replies =
        ask_all(&client, [json!({"items": items}), json!({"audio": bin(&fixture("weather.wav"))})]).await;
    let results = &replies[0]["results"];
    for (reply, word) in [(&results[0], "platform"), (&results[3], "garden"), (&replies[1], "windy")] {
        assert!(
            words(&reply["text"]).contains(word) && reply["batch_size"] == 3 && reply["chunks"] == json!([]),
            "{reply}"
        );
    }
    assert_eq!([&results[1]["error"]["code"], &results[2]["error"]["code"]], ["bad_audio", "bad_request"]);
}

#[tokio::test]
async fn bad_input_gets_an_error_that_names_it_and_the_next_request_is_served() {
    let nats = Nats::plain().await;
    let settings = ["limits.max_audio_seconds=4", "limits.min_audio_seconds=0.1", "limits.max_items=2"];
    let (worker, client) = (Worker::real(&nats, &settings).await, nats.client().await);
    let good = pack(&json!({"audio": bin(&fixture("weather.wav")), "prompt": "Marmalade"}));
    let with = |key: &str, value: Value| pack(&json!({"audio": bin(&fixture("weather.opus")), key: value}));
    let floats = |value: f32| {
        pack(&json!({"audio": {"pcm": bin(&value.to_le_bytes().repeat(8000)), "encoding": "f32le"}}))
    };
    let cases = [
        (good[..good.len() / 2].to_vec(), "bad_request", "400", "cut off"),
        (b"\x81\xa5audio\xc6\xff\xff\xff\xff".to_vec(), "bad_request", "400", "length"),
        (b"\x81\xa1a".repeat(200_000), "bad_request", "400", "nested"),
        (with("temperature", json!([1])), "bad_request", "400", "`temperature`"),
        (with("language", json!("xx\r\nNats-Msg-Id: é")), "bad_request", "400", "unknown language"),
        (with("language", json!("yue")), "bad_request", "400", "does not know"),
        (pack(&json!({"audio": {"object": "a"}})), "bad_request", "400", "JetStream"),
        (floats(f32::NAN), "bad_audio", "422", "NaN"),
        (floats(f32::INFINITY), "bad_audio", "422", "infinite"),
        (b"Notes from the meeting".to_vec(), "bad_audio", "422", "not audio"),
        (wav(&[]), "bad_audio", "422", "no samples"),
        (wav(&[1; 100]), "bad_audio", "422", "min_audio_seconds"),
        (fixture("kitchen.opus"), "too_large", "413", "max_audio_seconds"),
        (pack(&json!({"items": ["", "", ""]})), "too_large", "413", "max_items"),
        (pack(&json!({"audio": {"array": [0], "sampling_rate": 1e18}})), "too_large", "413", "sample rate"),
        (with("timeout_ms", json!(1)), "timeout", "504", "deadline"),
    ];
    for (body, code, status, cause) in cases {
        let message = send(&client, body, &[]).await;
        let (reply, headers) = (unpack(&message.payload), message.headers.unwrap());
        assert!(reply["id"].is_string() && reply["error"]["code"] == code, "{cause}: {reply}");
        assert!(reply["error"]["message"].as_str().unwrap().contains(cause), "{reply}");
        assert_eq!(reply["error"]["retryable"], code == "timeout");
        assert_eq!((headers.get("Nats-Service-Error-Code").unwrap().as_str(), headers.len()), (status, 3));
        assert!(headers.get("Nats-Service-Error").unwrap().as_str().contains(cause));
    }
    assert_eq!(words(&unpack(&send(&client, good, &[]).await.payload)["text"]), WEATHER);
    assert!(!worker.log().contains("windy") && !worker.log().contains("Marmalade"));
}

#[tokio::test]
async fn damaged_files_are_heard_or_refused_and_never_fail_the_worker() {
    let nats = Nats::plain().await;
    let (_worker, client) = (Worker::fake(&nats, 0, &[]).await, nats.client().await);
    let mut random = fastrand::Rng::with_seed(5);
    for kind in ["wav", "flac", "mp3", "m4a", "ogg", "opus"] {
        let file = fixture(&format!("weather.{kind}"));
        let half = ask(&client, json!({"audio": bin(&file[..file.len() * 2 / 3])})).await;
        assert!(half["error"]["code"] == "bad_audio" || half["warnings"][0].is_string(), "{kind}: {half}");
        for _ in 0..60 {
            let mut file = file.clone();
            let (length, reach) = (file.len(), [100, 1500, file.len()][random.usize(..3)]);
            for _ in 0..3 {
                let at = random.usize(..reach);
                file[if random.bool() { at } else { length - 1 - at }] = random.u8(..);
            }
            let reply = ask(&client, json!({"audio": bin(&file)})).await;
            assert!(
                reply["text"].is_string()
                    || ["bad_audio", "too_large"].contains(&reply["error"]["code"].as_str().unwrap()),
                "{reply}"
            );
        }
    }
}
