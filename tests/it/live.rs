//! Live streams on the wire.

use std::time::Duration;

use crate::common::stream::Stream;
use crate::common::*;

const BASE: &str = "model.name=openai/whisper-base";

fn sentence() -> Vec<u8> {
    [weather_pcm(), vec![0; 32_000]].concat()
}

#[tokio::test]
async fn a_stream_gives_partials_and_finals_after_pauses_and_commits_with_the_documented_permissions() {
    let nats = Nats::guarded(PERMISSIONS).await;
    for engine in ENGINES {
        let worker = Worker::real(&nats, &[BASE, engine, AS_WORKER[0], AS_WORKER[1]]).await;
        let mut stream =
            Stream::open(&nats.caller().await, json!({"word_timestamps": true, "colour": 1})).await.unwrap();
        let (audio, length) = (sentence(), sentence().len() as f64 / 32_000.0);
        stream.send(&audio[..48_001], 333).await;
        assert!(stream.until("speech_started").await["at"].as_f64().unwrap() < 0.4);
        // whisper.cpp on a busy machine is too slow for one.
        if engine == ENGINES[0] {
            assert!(words(&stream.until("partial").await["text"]).starts_with("the"));
        }
        stream.send(&audio[48_001..], 50_000).await;
        let first = stream.until("final").await;
        assert_eq!((words(&first["text"]), list(&first["words"]).len()), (WEATHER.into(), 9));
        assert!(first["language"] == "en" && first["confidence"].as_f64().unwrap() > 0.5, "{first}");
        assert!((first["end"].as_f64().unwrap() - (length - 1.0)).abs() < 0.4, "{first}");

        // Bytes that it has are ignored, and a gap is silence.
        stream.publish(json!({"offset": 0, "pcm": bin(&audio)})).await;
        stream.sent += 64_000;
        stream.send(&weather_pcm(), 3200).await;
        stream.publish(json!({"commit": true})).await;
        let second = stream.until("final").await;
        assert!(words(&second["text"]) == WEATHER && second["offset"] == stream.sent, "{second}");
        assert!((second["start"].as_f64().unwrap() - length - 2.0).abs() < 0.4, "{second}");
        let done = stream.end().await;
        assert!(list(&done["warnings"]).len() == 2 && stream.all("final").len() == 2, "{done}");
        assert!((done["duration"].as_f64().unwrap() - stream.sent as f64 / 32_000.0).abs() < 0.002);
        assert!(!worker.log().contains("weather") && !nats.process.log().contains("Violation"));
    }
}

#[tokio::test]
async fn telephone_channels_are_heard_apart_and_silence_and_noise_never_reach_the_model() {
    let nats = Nats::plain().await;
    let (worker, client) = (Worker::real(&nats, &[BASE]).await, nats.client().await);
    let call = "[0]apad=pad_dur=5[a];[0]adelay=4000,apad[b];[a][b]join=channel_layout=stereo";
    let call = media::ffmpeg(&format!("-i weather.wav -filter_complex {call} -ar 8000 -f mulaw"));
    let fields = json!({"encoding": "mulaw", "sampling_rate": 8000, "channels": 2, "partials": false});
    let mut stream = Stream::open(&client, fields).await.unwrap();
    stream.send(&call, 321).await;
    stream.end().await;
    let turn = |turn: &Value| {
        (turn["channel"].clone(), turn["start"].as_f64().unwrap().round(), words(&turn["text"]))
    };
    let turns: Vec<_> = stream.all("final").into_iter().map(turn).collect();
    assert_eq!(turns, [(json!(0), 0.0, WEATHER.into()), (json!(1), 4.0, WEATHER.into())]);

    let (batches, mut stream) =
        (worker.metric("batches").await, Stream::open(&client, json!({})).await.unwrap());
    stream
        .send(
            &media::ffmpeg(
                "-f lavfi -i anoisesrc=d=70:c=pink:r=16000:a=0.1:seed=1 -af apad=pad_dur=70 -f s16le",
            ),
            64_000,
        )
        .await;
    assert_eq!(stream.end().await["duration"], 140.0);
    assert!(stream.all("final").is_empty() && worker.metric("batches").await == batches);
}

#[tokio::test]
async fn a_long_stream_that_is_sent_fast_keeps_its_times_in_flat_memory() {
    let nats = Nats::plain().await;
    let worker = Worker::real(&nats, &[]).await;
    let mut stream = Stream::open(&nats.client().await, json!({"language": "en"})).await.unwrap();
    let (mut minute, minutes, mut early) = (sentence().repeat(2), scaled(20, 480), 0.0);
    minute.resize(60 * 32_000, 0);
    for count in 0..minutes {
        stream.send(&minute, 100_000).await;
        early = if count < 10 { worker.megabytes("VmHWM") } else { early };
    }
    assert_eq!(stream.end().await["duration"], 60.0 * minutes as f64);
    let (finals, late) = (stream.all("final"), worker.megabytes("VmHWM"));
    println!("the peak was {early:.0} MB after ten minutes, and {late:.0} MB after {minutes}");
    assert!(late < early + 20.0 && finals.len() == 2 * minutes, "{early} {late} {}", finals.len());
    for (index, utterance) in finals.iter().enumerate() {
        let expected = (index / 2) as f64 * 60.0 + (index % 2 * sentence().len()) as f64 / 32_000.0;
        assert!((utterance["start"].as_f64().unwrap() - expected).abs() < 0.4, "{utterance}");
        assert_eq!(words(&utterance["text"]), WEATHER);
    }
}

#[tokio::test]
async fn a_wrong_opening_or_message_an_ignored_window_idleness_and_a_cancellation_each_get_their_error() {
    let nats = Nats::plain().await;
    let (worker, client) =
        (Worker::fake(&nats, 0, &["live.idle_s=3", "live.max_streams=9"]).await, nats.client().await);
    for (fields, cause) in [
        (json!({"events": "whisperq.transcribe"}), "nats.reply_prefixes"),
        (json!({"encoding": "mp3"}), "encoding"),
        (json!({"language": "klingon"}), "klingon"),
        (json!({"sampling_rate": 384_000, "channels": 8, "encoding": "f32le"}), "queue.max_bytes"),
    ] {
        let error = Stream::open(&client, fields).await.err().unwrap();
        assert!(error["retryable"] == false && error["message"].as_str().unwrap().contains(cause), "{error}");
    }
    let open = async |id: &str| Stream::open(&client, json!({"id": id, "language": "en"})).await.unwrap();
    let error = async |mut stream: Stream| stream.until("error").await["error"].clone();
    for (message, code) in [
        (json!({"audio": 1}), "bad_request"),
        (json!({"offset": 1u64 << 40, "pcm": bin(&[0; 2])}), "too_large"),
    ] {
        let stream = open("a").await;
        stream.publish(message).await;
        assert_eq!(error(stream).await["code"], code);
    }
    let (flood, before) = (open("flood").await, worker.megabytes("VmHWM"));
    let frame = bytes::Bytes::from(pack(&json!({"pcm": bin(&vec![1; 500_000])})));
    for _ in 0..400 {
        client.publish(flood.opened["subject"].as_str().unwrap().to_owned(), frame.clone()).await.unwrap();
    }
    assert!(error(flood).await["message"].as_str().unwrap().contains("max_ahead_bytes"));
    assert!(worker.megabytes("VmHWM") < before + 60.0, "{before} {}", worker.megabytes("VmHWM"));

    let (mut idle, cancelled) = (open("idle").await, open("b").await);
    idle.send(&[9; 6000], 6000).await;
    assert_eq!(cancel(&client, "b").await["cancelled"], true);
    assert_eq!(error(cancelled).await["code"], "cancelled");
    let last = idle.until("error").await;
    assert!(last["error"]["code"] == "timeout" && last["offset"] == 6000 && !idle.all("alive").is_empty());
    assert_eq!(idle.all("final")[0]["text"], "3000");
    assert_eq!(worker.metric("live_streams").await, 0.0);
}

#[tokio::test]
async fn a_full_worker_hands_a_stream_to_a_peer_and_a_full_pool_is_busy_but_takes_files() {
    let nats = Nats::plain().await;
    let mut workers = Vec::new();
    for most in ["live.max_streams=0", "live.max_streams=1", "live.max_streams=5"] {
        workers.push(Worker::fake(&nats, 0, &[most]).await);
    }
    let client = nats.client().await;
    let mut streams = Vec::new();
    for _ in 0..6 {
        // A peer on a busy machine may miss its turn to offer.
        streams.push(eventually("room", async || Stream::open(&client, json!({})).await.ok()).await);
    }
    let mut refused = 0.0;
    for worker in &workers {
        refused += worker.metric("live_ended_total{outcome=\"busy\"}").await;
    }
    assert!(refused <= 1.0, "{refused}");
    let busy = Stream::open(&client, json!({})).await.err().unwrap();
    assert!(busy["code"] == "busy" && busy["retry_after_ms"].as_u64().unwrap() > 0, "{busy}");
    assert_eq!(ask(&client, hum_request(2000)).await["text"], "2000");
    let status = run(command(&[]).args(["status", "--nats-url", &nats.url()])).1;
    assert!(["STREAMS", " 0/0 ", " 1/1 ", " 5/5 "].iter().all(|cell| status.contains(cell)), "{status}");
    streams[0].end().await;
    eventually("room again", async || Stream::open(&client, json!({})).await.ok()).await;
}

#[tokio::test]
async fn a_worker_that_falls_behind_sends_away_the_stream_that_causes_it() {
    let nats = Nats::plain().await;
    let (_worker, client) = (Worker::fake(&nats, 3000, &["live.max_streams=9"]).await, nats.client().await);
    let open = async || Stream::open(&client, json!({"language": "en", "partials": false})).await.unwrap();
    let (mut hasty, mut calm) = (open().await, open().await);
    let speak = async |stream: &mut Stream| {
        stream.send(&[9; 6000], 6000).await;
        stream.publish(json!({"commit": true})).await;
    };
    for _ in 0..4 {
        speak(&mut hasty).await;
    }
    speak(&mut calm).await;
    assert_eq!(hasty.until("error").await["error"]["code"], "busy");
    calm.end().await;
    assert_eq!(calm.all("final").len(), 1);
}

#[tokio::test]
async fn a_caller_that_stops_sending_gets_its_final_but_one_that_sends_bursts_or_commits_is_not_cut() {
    let nats = Nats::plain().await;
    let (_worker, client) = (Worker::real(&nats, &[BASE, "live.idle_s=3600"]).await, nats.client().await);
    let open = async |silence_ms: u64| {
        let fields = json!({"language": "en", "partials": false, "silence_ms": silence_ms});
        Stream::open(&client, fields).await.unwrap()
    };
    let (mut stopping, mut committing, speech) = (open(500).await, open(0).await, weather_pcm());
    committing.send(&speech[..32_000], 640).await;
    // Two seconds at once, and the rest when it would have been spoken.
    stopping.send(&speech[..64_000], 640).await;
    client.flush().await.unwrap();
    tokio::time::sleep(Duration::from_secs(2)).await;
    stopping.send(&speech[64_000..], 640).await;
    assert_eq!(words(&stopping.until("final").await["text"]), WEATHER);
    committing.send(&speech[32_000..], 640).await;
    committing.publish(json!({"commit": true})).await;
    assert_eq!(words(&committing.until("final").await["text"]), WEATHER);
}

#[tokio::test]
async fn a_stream_follows_a_change_of_language_also_after_resuming() {
    let nats = Nats::plain().await;
    let (_worker, client) = (Worker::real(&nats, &[BASE]).await, nats.client().await);
    for last_language in [json!(null), json!(["de"])] {
        let mut stream = Stream::open(&client, json!({"last_language": last_language})).await.unwrap();
        stream
            .send(&[sentence(), media::pcm("-i german.opus"), media::silence(1), sentence()].concat(), 3200)
            .await;
        assert_eq!(stream.end().await["warnings"], json!([]));
        let [first, german @ .., last] = &stream.all("final")[..] else { panic!() };
        assert!([first, last].iter().all(|said| said["language"] == "en" && words(&said["text"]) == WEATHER));
        assert!(german.iter().all(|said| said["language"] == "de"), "{german:?}");
        assert!(words(&german[0]["text"]).contains("guten morgen"), "{german:?}");
    }
}
