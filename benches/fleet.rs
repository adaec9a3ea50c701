//! Measures a pool on this machine: `cargo bench --bench fleet [-- NAME...]`.
//! It needs Linux, two cores and nothing else running, and takes about 40 minutes.

#[path = "../tests/it/common/mod.rs"]
mod common;

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_nats::Client;
use common::*;
use futures_util::{StreamExt, stream};

const MODEL: &str = "model.name=openai/whisper-base";
/// The default, which the tests' workers do not have.
const TIMEOUT: &str = "limits.request_timeout_s=45";
/// Overload is measured from when the queue and the engine are full.
const FILLING_S: u64 = 20;

/// When it ended, how long it took, and the error's code if it failed.
struct Outcome {
    at: Duration,
    took: Duration,
    error: Option<String>,
}

fn speech() -> Vec<Vec<u8>> {
    let request =
        |name| pack(&json!({"audio": bin(&fixture(name)), "language": "en", "return_timestamps": false}));
    ["weather.wav", "train.opus", "kitchen.opus", "../../samples/hello.ogg"].map(request).into()
}

async fn call(client: Client, body: Vec<u8>, began: Instant) -> Outcome {
    let sent = Instant::now();
    let reply = unpack(&send(&client, body, &[]).await.payload);
    Outcome {
        at: began.elapsed(),
        took: sent.elapsed(),
        error: reply["error"]["code"].as_str().map(str::to_owned),
    }
}

/// Requests a second, with a fixed number in flight.
async fn closed_loop(client: &Client, count: usize, in_flight: usize) -> f64 {
    let began = Instant::now();
    let calls =
        stream::iter(speech().into_iter().cycle().take(count)).map(|body| call(client.clone(), body, began));
    assert!(calls.buffer_unordered(in_flight).all(async |outcome| outcome.error.is_none()).await);
    count as f64 / began.elapsed().as_secs_f64()
}

/// Sends at a steady rate, whatever comes back.
async fn open_loop(client: &Client, bodies: &[Vec<u8>], rate: f64, seconds: f64) -> Vec<Outcome> {
    let (began, mut calls) = (Instant::now(), Vec::new());
    for (index, body) in bodies.iter().cycle().take((rate * seconds) as usize).enumerate() {
        tokio::time::sleep_until((began + Duration::from_secs_f64(index as f64 / rate)).into()).await;
        calls.push(tokio::spawn(call(client.clone(), body.clone(), began)));
    }
    futures_util::future::try_join_all(calls).await.unwrap()
}

fn failed(outcomes: &[Outcome]) -> usize {
    outcomes.iter().filter(|outcome| outcome.error.is_some()).count()
}

async fn replicas() {
    let nats = Nats::plain().await;
    let (mut workers, mut rates) = (Vec::new(), Vec::new());
    for core in ["0", "1"] {
        let worker = command(&[MODEL]);
        let mut pinned = std::process::Command::new("taskset");
        pinned.args(["-c", core]).arg(worker.get_program()).args(worker.get_args());
        workers.push(Worker::spawn(&nats.url(), &mut pinned).await.ready().await);
        rates.push(closed_loop(&nats.client().await, 160 * workers.len(), 32 * workers.len()).await);
    }
    println!(
        "replicas on a core each: one {:.2} and two {:.2} requests/s, {:.2}x",
        rates[0],
        rates[1],
        rates[1] / rates[0]
    );

    workers.clear();
    workers.extend([Worker::real(&nats, &[MODEL]).await, Worker::real(&nats, &[MODEL]).await]);
    println!(
        "two workers that share all cores: {:.2} requests/s",
        closed_loop(&nats.client().await, 320, 64).await
    );
    let ticks = || {
        workers[0]
            .proc_file("stat")
            .split(' ')
            .skip(13)
            .take(2)
            .map(|ticks| ticks.parse::<u64>().unwrap())
            .sum::<u64>()
    };
    let before = ticks();
    tokio::time::sleep(Duration::from_secs(10)).await;
    println!("an idle worker: {} ms of CPU in 10 s", 10 * (ticks() - before));
}

async fn uneven() {
    for depth in ["queue.max_depth=16", "queue.max_depth=256"] {
        let nats = Nats::plain().await;
        let _workers = [
            Worker::fake(&nats, 20, &[depth, TIMEOUT]).await,
            Worker::fake(&nats, 100, &[depth, TIMEOUT]).await,
        ];
        let outcomes =
            open_loop(&nats.client().await, &[pack(&hum_request(16_000))], 0.8 * (50.0 + 10.0), 40.0).await;
        println!(
            "one worker 5x slower, at 80% load, {depth}: {} of {} refused or failed",
            failed(&outcomes),
            outcomes.len()
        );
    }
}

/// Sends clips in random order, so that admission cannot fall into step with the mix. At each of `rate`
/// ticks a second, `wanted` is told the time and how many are unanswered, and says whether to send.
async fn paced(
    client: &Client,
    rate: f64,
    seconds: u64,
    mut wanted: impl FnMut(u64, usize) -> bool,
) -> Vec<Outcome> {
    let (speech, began, waiting, mut calls) = (speech(), Instant::now(), Arc::new(()), Vec::new());
    let mut ticks = tokio::time::interval(Duration::from_secs_f64(1.0 / rate));
    while began.elapsed().as_secs() < seconds {
        ticks.tick().await;
        if wanted(began.elapsed().as_secs(), Arc::strong_count(&waiting) - 1) {
            let body = speech[fastrand::usize(..speech.len())].clone();
            let (call, place) = (call(client.clone(), body, began), waiting.clone());
            calls.push(tokio::spawn(async move { (call.await, drop(place)).0 }));
        }
    }
    futures_util::future::try_join_all(calls).await.unwrap()
}

/// Transcripts a second.
fn served(outcomes: &[Outcome], seconds: Range<u64>) -> f64 {
    let within = outcomes.iter().filter(|outcome| seconds.contains(&outcome.at.as_secs()));
    within.filter(|outcome| outcome.error.is_none()).count() as f64 / (seconds.end - seconds.start) as f64
}

/// The peak is that of `count` requests, 32 at a time, before and after.
async fn overload(model: &str, count: usize, minutes: u64) {
    let nats = Nats::plain().await;
    let (worker, client) = (Worker::real(&nats, &[model, TIMEOUT]).await, nats.client().await);
    let before = closed_loop(&client, count, 32).await;
    let (end, mut megabytes) = (FILLING_S + 60 * minutes, Vec::new());
    let outcomes = paced(&client, 10.0 * before, end, |second, _| {
        if (second + 1 - FILLING_S.min(second)) / 60 > megabytes.len() as u64 {
            megabytes.push(worker.megabytes("VmRSS") as u64);
        }
        true
    })
    .await;
    let (rate, after) = (served(&outcomes, FILLING_S..end), closed_loop(&client, count, 32).await);
    let refused = outcomes.iter().filter(|outcome| outcome.error.as_deref() == Some("busy"));
    let mut busy: Vec<_> = refused.map(|outcome| outcome.took).collect();
    busy.sort();
    println!("{minutes} minutes at 10x, {model}: {rate:.2} requests/s");
    println!("  peak {before:.2} before and {after:.2} after: {:.0}%", 200.0 * rate / (before + after));
    println!("  MB by minute: {megabytes:?}");
    println!(
        "  {} busy, median {:?}, p99 {:?}; {} other errors",
        busy.len(),
        busy[busy.len() / 2],
        busy[busy.len() * 99 / 100],
        failed(&outcomes) - busy.len()
    );
}

/// A shared machine's speed drifts by more than overload costs. So here overload takes short turns
/// with the peak: a queue that is kept almost as long, so that as much audio is decoded, and no refusals.
async fn turns() {
    const TURN_S: u64 = 10;
    const PAIRS: u64 = 36;
    let nats = Nats::plain().await;
    // The depth is reached before any deadline is near, so the load can stay just under it.
    let (_worker, client) = (Worker::real(&nats, &[MODEL]).await, nats.client().await);
    let rate = 10.0 * closed_loop(&client, 320, 32).await;
    let is_calm = |second: u64| second.saturating_sub(FILLING_S) / TURN_S % 2 == 1;
    let end = FILLING_S + 2 * PAIRS * TURN_S;
    let outcomes = paced(&client, rate, end, |second, waiting| !is_calm(second) || waiting < 254).await;
    let turn = |index: u64| served(&outcomes, FILLING_S + index * TURN_S..FILLING_S + (index + 1) * TURN_S);
    let pairs: Vec<(f64, f64)> = (0..PAIRS).map(|pair| (turn(2 * pair), turn(2 * pair + 1))).collect();
    let mean = |value: &dyn Fn(&(f64, f64)) -> f64| pairs.iter().map(value).sum::<f64>() / PAIRS as f64;
    let (overloaded, peak) = (mean(&|pair| pair.0), mean(&|pair| pair.1));
    let share = overloaded / peak;
    let error = (mean(&|pair| (pair.0 - share * pair.1).powi(2)) / (PAIRS - 1) as f64).sqrt() / peak;
    println!(
        "10x in turns with the peak: {overloaded:.2} against {peak:.2} requests/s, {:.1}%, standard error {:.1}",
        100.0 * share,
        100.0 * error
    );
}

async fn many() {
    for count in [5, 50] {
        let (nats, mut workers) = (Nats::plain().await, Vec::new());
        for _ in 0..count {
            workers.push(Worker::fake(&nats, 200, &["queue.max_depth=2"]).await);
        }
        let client = nats.client().await;
        let mut traffic = client.subscribe("whisperq.internal.>").await.unwrap();
        for load in [0.8, 3.0] {
            let outcomes =
                open_loop(&client, &[pack(&hum_request(2000))], load * 5.0 * count as f64, 8.0).await;
            let messages =
                traffic.by_ref().take_until(tokio::time::sleep(Duration::from_millis(500))).count().await;
            let each = messages as f64 / outcomes.len() as f64;
            println!(
                "{count} workers at {load}x capacity: {each:.2} internal messages a request, {} of {} refused",
                failed(&outcomes),
                outcomes.len()
            );
        }
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let names: Vec<String> = std::env::args().skip(1).filter(|name| !name.starts_with('-')).collect();
    for name in ["replicas", "uneven", "many", "overload", "turns", "deadlines"] {
        match name {
            _ if !names.is_empty() && !names.iter().any(|wanted| wanted == name) => {}
            "replicas" => replicas().await,
            "uneven" => uneven().await,
            "many" => many().await,
            "overload" => overload(MODEL, 320, 10).await,
            "turns" => turns().await,
            // This model's queue fills in time before it does in depth.
            _ => overload("model.name=openai/whisper-small", 128, 4).await,
        }
    }
}
