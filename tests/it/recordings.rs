//! Silence, long audio, word times, subtitles and calls, with a real model.

use futures_util::{FutureExt, StreamExt};

use crate::common::media::{breathless, ffmpeg, pcm, silence, tune};
use crate::common::*;

const BASE: &str = "model.name=openai/whisper-base";

#[tokio::test]
async fn only_speech_gives_text() {
    let noise = pcm("-f lavfi -i anoisesrc=c=pink:a=0.2:d=6:seed=3");
    let ringing = pcm("-f lavfi -i sine=425:d=12 -af volume=0:enable=gt(mod(t\\,5)\\,1)");
    let word = [silence(20), pcm("-i weather.wav -t 0.5"), silence(20)].concat();
    for engine in [ENGINES[0], ENGINES[1], "audio.voice_model=off"] {
        let nats = Nats::start("max_payload: 8MB").await;
        let (_worker, client) = (Worker::real(&nats, &[engine]).await, nats.client().await);
        for sound in [&silence(40), &noise, &ringing, &tune(12)] {
            for language in [Value::Null, json!("en")] {
                let reply = ask(
                    &client,
                    json!({"audio": bin(&wav(sound)), "language": language, "subtitles": "VTT"}),
                )
                .await;
                assert!(
                    reply["text"] == ""
                        && reply["language"] == language
                        && reply["subtitles"] == "WEBVTT\n\n",
                    "{engine}: {reply}"
                );
                assert_eq!(reply["duration"], sound.len() as f64 / 32_000.0);
            }
        }
        let reply = ask(&client, json!({"audio": bin(&wav(&word))})).await;
        assert!(
            words(&reply["text"]).contains("weather") && times(&reply["chunks"])[0] > 19.0,
            "{engine}: {reply}"
        );
        let reply = ask(&client, json!({"audio": bin(&fixture("whispered.opus"))})).await;
        assert!(words(&reply["text"]).contains("baby"), "{engine}: {reply}");
    }
}

#[tokio::test]
async fn the_language_comes_from_speech_and_progress_comes_in_order() {
    let nats = Nats::start("max_payload: 8MB").await;
    let (_worker, client) = (Worker::real(&nats, &[BASE]).await, nats.client().await);
    let german = [pcm("-i german.opus"), silence(4)].concat().repeat(3);
    let audio =
        [silence(31), tune(10), silence(3), pcm("-i weather.wav -t 0.5"), silence(3), german].concat();
    let mut news = client.subscribe("_INBOX.progress").await.unwrap();
    let headers = [("whisperq-progress-to", "_INBOX.progress"), ("Accept", "application/json")];
    let reply: Value = serde_json::from_slice(&send(&client, wav(&audio), &headers).await.payload).unwrap();
    assert!(
        reply["language"] == "de" && words(&reply["text"]).matches("guten morgen").count() == 3,
        "{reply}"
    );

    let news: Vec<Value> = std::iter::from_fn(|| news.next().now_or_never().flatten())
        .map(|message| serde_json::from_slice(&message.payload).unwrap())
        .collect();
    assert!(
        news.len() > 4
            && news.iter().zip(1..).all(|(each, seq)| each["seq"] == seq && each["id"] == reply["id"])
    );
    assert!(news.iter().map(|each| each["done_s"].as_f64()).is_sorted());
    assert_eq!([&news[news.len() - 1]["done_s"], &news[0]["duration"]], [&reply["duration"]; 2]);
    assert!(news.iter().flat_map(|each| list(&each["chunks"])).eq(list(&reply["chunks"])));

    let refused =
        send(&client, fixture("weather.opus"), &[("Whisperq-Progress-To", "$KV.whisperq-results.a")]).await;
    assert!(unpack(&refused.payload)["warnings"][0].as_str().unwrap().contains("Whisperq-Progress-To"));
}

#[tokio::test]
async fn speech_without_pauses_keeps_every_word_at_the_cuts() {
    let speech = ["../../samples/hello.ogg", "weather.wav", "kitchen.opus"].map(breathless);
    let audio = bin(&wav(&speech.concat()));
    for (engine, lengths) in ENGINES.into_iter().zip([&[6.0, 7.0, 8.3, 9.5][..], &[8.3]]) {
        let nats = Nats::plain().await;
        let (worker, client) = (Worker::real(&nats, &[engine, BASE]).await, nats.client().await);
        let whole = ask(&client, json!({"audio": audio, "language": "en"})).await;
        for length in lengths {
            let reply =
                ask(&client, json!({"audio": audio, "language": "en", "chunk_length_s": length})).await;
            let [whole, cut] = [&whole, &reply].map(|reply| words(&reply["text"]));
            let [whole, cut] = [&whole, &cut].map(|text| text.split(' ').collect::<Vec<_>>());
            assert!(
                whole.len() == cut.len() && strsim::generic_levenshtein(&whole, &cut) <= 5,
                "{engine} {length}:\n{whole:?}\n{cut:?}"
            );
            assert!(times(&reply["chunks"]).is_sorted());
        }
        assert!(worker.metric("batch_size_sum").await > 2.0 * lengths.len() as f64);
    }
}

/// Times in milliseconds and text, as ffmpeg reads them.
fn read_back(subtitles: &Value) -> Vec<(String, String)> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, subtitles.as_str().unwrap()).unwrap();
    let srt =
        String::from_utf8(ffmpeg(&format!("-i {} -f srt", file.path().display()))).unwrap().replace('\r', "");
    let cue = |cue: &str| {
        (cue.lines().nth(1).unwrap().to_owned(), cue.lines().skip(2).collect::<Vec<_>>().join(" "))
    };
    srt.split_terminator("\n\n").map(cue).collect()
}

#[tokio::test]
async fn words_and_subtitles_lie_where_the_speech_is() {
    let audio =
        bin(&wav(&[silence(3), weather_pcm(), silence(1), pcm("-i ../../samples/hello.ogg")].concat()));
    let pause = 3.0 + weather_pcm().len() as f64 / 32_000.0;
    for engine in ENGINES {
        let nats = Nats::plain().await;
        let (_worker, client) = (Worker::real(&nats, &[engine]).await, nats.client().await);
        let request = |format| json!({"audio": audio, "language": "en", "word_timestamps": "true", "subtitles": format});
        let [srt, vtt] = &ask_all(&client, ["srt", "vtt"].map(request)).await[..] else { unreachable!() };
        let spelled: Vec<&str> =
            list(&srt["words"]).iter().map(|word| word["word"].as_str().unwrap()).collect();
        assert_eq!(spelled.join(" "), srt["text"]);
        let times = times(&srt["words"]);
        assert!(times.is_sorted() && times[times.len() - 1] <= srt["duration"].as_f64().unwrap());
        // The first word's start, the ninth's end and the tenth's start.
        for (time, expected) in [(times[0], 3.0), (times[17], pause - 0.1), (times[18], pause + 1.0)] {
            assert!((time - expected).abs() < 0.25, "{engine}: {time} for {expected}: {}", srt["words"]);
        }
        assert!(
            list(&srt["words"])
                .iter()
                .all(|word| (0.0..=1.0).contains(&word["probability"].as_f64().unwrap()))
        );

        let cues = read_back(&srt["subtitles"]);
        assert!(cues.len() >= 3 && cues == read_back(&vtt["subtitles"]), "{cues:?}");
        assert_eq!(cues.iter().map(|cue| cue.1.as_str()).collect::<Vec<_>>().join(" "), srt["text"]);
        assert!(cues.iter().all(|cue| srt["subtitles"].as_str().unwrap().contains(&cue.0)));
    }
}

#[tokio::test]
async fn the_sides_of_a_call_are_heard_apart_and_merged_by_time() {
    let mut left = [weather_pcm(), silence(5), weather_pcm()].concat();
    let mut right = [silence(2), pcm("-i train.opus -af volume=0.05")].concat();
    let length = left.len().max(right.len());
    [&mut left, &mut right].into_iter().for_each(|side| side.resize(length, 0));
    let call: Vec<u8> =
        left.chunks(2).zip(right.chunks(2)).flat_map(|(left, right)| [left, right].concat()).collect();
    let audio = json!({"pcm": bin(&call), "encoding": "s16le", "channels": 2});
    for engine in ENGINES {
        let nats = Nats::plain().await;
        let (_worker, client) = (Worker::real(&nats, &[engine]).await, nats.client().await);
        let reply = ask(
            &client,
            json!({"audio": audio, "channels": "Split", "word_timestamps": true, "language": "en"}),
        )
        .await;
        let side = |channel: usize| {
            let own = list(&reply["words"]).iter().filter(|word| word["channel"] == channel);
            own.map(|word| words(&word["word"])).collect::<Vec<_>>().join(" ")
        };
        assert!(
            side(0) == [WEATHER; 2].join(" ") && side(1).ends_with("until you reach the station"),
            "{engine}: {reply}"
        );
        let mut turns: Vec<_> =
            list(&reply["chunks"]).iter().map(|chunk| chunk["channel"].as_u64().unwrap()).collect();
        turns.dedup();
        assert!(
            turns == [0, 1, 0] && times(&reply["words"]).iter().step_by(2).is_sorted(),
            "{engine}: {reply}"
        );
    }
}
