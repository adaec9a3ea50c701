//! The Rust client's streams outlive their workers and their server.

use std::time::Duration;

use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use whisperq::client::{Client, LiveOptions};
use whisperq::protocol::{LiveEventKind, Utterance};

use crate::common::*;

const SETTINGS: [&str; 2] = ["live.max_streams=16", "engine.threads=1"];
/// The sentence comes this often, in seconds.
const PERIOD: usize = 6;

/// Says the sentence again and again in real time until `stop`, on a second channel half a period later.
/// Gives how often, and the finals.
async fn caller(
    client: &Client,
    channels: usize,
    stop: CancellationToken,
) -> JoinHandle<(usize, Vec<Utterance>)> {
    let mut options = LiveOptions::default();
    (options.channels, options.partials) = (channels as u16, channels == 1);
    let (mut audio, mut events) = client.live(&options).await.unwrap();
    let mut mono = weather_pcm();
    mono.resize(PERIOD * 32_000, 0);
    let sample = |at: usize| {
        [
            mono[at],
            mono[at + 1],
            mono[(at + mono.len() / 2) % mono.len()],
            mono[(at + 1 + mono.len() / 2) % mono.len()],
        ]
    };
    let period: Vec<u8> =
        (0..mono.len()).step_by(2).flat_map(|at| sample(at).into_iter().take(2 * channels)).collect();
    let speak = async move {
        let (mut count, mut clock) = (0, tokio::time::interval(Duration::from_millis(100)));
        while !stop.is_cancelled() {
            for frame in period.chunks(3200 * channels + 1) {
                clock.tick().await;
                audio.send(frame).await.unwrap();
            }
            count += 1;
        }
        count
    };
    let listen = async move {
        let (mut finals, mut seq, mut speaking) = (Vec::new(), 0, [false; 2]);
        loop {
            let event = events.next().await.unwrap().unwrap();
            seq += 1;
            assert_eq!(event.seq, seq);
            match event.kind {
                LiveEventKind::Final(utterance) => finals.push(utterance),
                LiveEventKind::SpeechStarted { channel, .. } => {
                    assert!(!std::mem::replace(&mut speaking[channel], true))
                }
                LiveEventKind::SpeechStopped { channel, .. } => {
                    assert!(std::mem::take(&mut speaking[channel]))
                }
                LiveEventKind::Done { warnings, .. } => {
                    return warnings
                        .iter()
                        .all(|warning| !warning.contains("never came"))
                        .then_some(finals)
                        .expect("no gap");
                }
                _ => {}
            }
        }
    };
    tokio::spawn(async { tokio::join!(speak, listen) })
}

async fn said_all_once(caller: JoinHandle<(usize, Vec<Utterance>)>, channels: usize) {
    let (count, finals) = caller.await.unwrap();
    for channel in 0..channels {
        let own = finals.iter().filter(|utterance| utterance.channel == channel);
        let heard = |utterance: &Utterance| ((utterance.start + 0.5) as usize, words(&json!(utterance.text)));
        let said = (0..count).map(|turn| (turn * PERIOD + channel * PERIOD / 2, WEATHER.to_owned()));
        assert_eq!(own.map(heard).collect::<Vec<_>>(), said.collect::<Vec<_>>());
    }
}

#[tokio::test]
async fn streams_outlive_killed_and_stopped_workers_with_nothing_missing_or_doubled() {
    let nats = Nats::plain().await;
    let mut worker = Worker::real(&nats, &SETTINGS).await;
    let (client, stop, mut callers) =
        (Client::connect(&nats.url()).await.unwrap(), CancellationToken::new(), Vec::new());
    let mut random = fastrand::Rng::with_seed(1);
    for index in 0..scaled(4, 8) {
        callers.push((caller(&client, 1 + index % 2, stop.clone()).await, 1 + index % 2));
        tokio::time::sleep(Duration::from_millis(random.u64(..700))).await;
    }
    for round in 0..scaled(6, 40) {
        let next = Worker::real(&nats, &SETTINGS).await;
        tokio::time::sleep(Duration::from_millis(random.u64(..2000))).await;
        worker.signal(["KILL", "TERM"][round % 2]);
        assert_eq!(worker.ended().await.success(), round % 2 == 1);
        worker = next;
    }
    stop.cancel();
    for (caller, channels) in callers {
        said_all_once(caller, channels).await;
    }
}

#[tokio::test]
async fn a_stream_outlives_a_frozen_worker_and_a_restarted_server_and_dropping_one_cancels_it() {
    let mut nats = Nats::plain().await;
    let frozen = Worker::real(&nats, &SETTINGS).await;
    let (client, stop) = (Client::connect(&nats.url()).await.unwrap(), CancellationToken::new());
    let caller = caller(&client, 2, stop.clone()).await;
    let worker = Worker::real(&nats, &SETTINGS).await;
    frozen.signal("STOP");
    until("the stream to move", async || worker.metric("live_streams").await == 2.0).await;
    drop(frozen);
    nats.restart().await;
    until("the stream to resume", async || worker.metric("live_ended").await >= 1.0).await;
    stop.cancel();
    said_all_once(caller, 2).await;

    let cancelled = async || worker.metric("live_ended_total{outcome=\"cancelled\"}").await;
    let (before, (_audio, events)) = (cancelled().await, client.live(&LiveOptions::default()).await.unwrap());
    drop(events);
    until("the cancellation", async || cancelled().await > before).await;
}
