//! Measures a pool on this machine: `cargo bench --bench fleet [-- NAME...]`.
//! It needs Linux, two cores and nothing else running, and takes about 35 minutes.

#[path = "../tests/it/common/mod.rs"]
mod common;

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_nats::Client;
use common::*;
use futures_util::{StreamExt, stream};

const MODEL: &str = "model.name=openai/whisper-base";
/// The default, which the tests' workers do not have.
const TIMEOUT: &str = "limits.request_timeout_s=45";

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

/// A shared machine's speed drifts by more than overload costs. So after each minute of it, the
/// load falls for a while to what the worker can take, with its queue still long; that is the peak.
/// `count` requests, 32 at a time, set the rate beforehand.
async fn overload(model: &str, count: usize) {
    const MINUTES: u64 = 10;
    const CYCLE_S: u64 = 75;
    let is_calm = |at: Duration| at.as_secs() % CYCLE_S >= 60;
    let nats = Nats::plain().await;
    let (worker, client) = (Worker::real(&nats, &[model, TIMEOUT]).await, nats.client().await);
    let first_peak = closed_loop(&client, count, 32).await;

    let (speech, began, waiting) = (speech(), Instant::now(), Arc::new(()));
    let (mut calls, mut megabytes, mut full) = (Vec::new(), Vec::new(), 0);
    let mut ticks = tokio::time::interval(Duration::from_secs_f64(0.1 / first_peak));
    while began.elapsed().as_secs() < MINUTES * CYCLE_S {
        ticks.tick().await;
        let (calm, queued) = (is_calm(began.elapsed()), Arc::strong_count(&waiting));
        if !calm {
            full = queued;
        }
        if !calm || queued < full * 4 / 5 {
            // In random order, so that admission cannot fall into step with the mix.
            let (call, place) = (
                call(client.clone(), speech[fastrand::usize(..speech.len())].clone(), began),
                waiting.clone(),
            );
            calls.push(tokio::spawn(async move { (call.await, drop(place)).0 }));
        }
        if (began.elapsed().as_secs() + 16) / CYCLE_S > megabytes.len() as u64 {
            megabytes.push(worker.megabytes("VmRSS") as u64);
        }
    }
    let outcomes = futures_util::future::try_join_all(calls).await.unwrap();
    let served =
        outcomes.iter().filter(|outcome| outcome.error.is_none() && outcome.at.as_secs() < MINUTES * CYCLE_S);
    let rate = |calm: bool, seconds: u64| {
        served.clone().filter(|outcome| is_calm(outcome.at) == calm).count() as f64
            / (MINUTES * seconds) as f64
    };
    let (overloaded, peak) = (rate(false, 60), rate(true, CYCLE_S - 60));
    let refused = outcomes.iter().filter(|outcome| outcome.error.as_deref() == Some("busy"));
    let mut busy: Vec<_> = refused.map(|outcome| outcome.took).collect();
    busy.sort();
    println!(
        "10x overload, {model}: {overloaded:.2} requests/s, {:.0}% of the peak, {peak:.2}",
        100.0 * overloaded / peak
    );
    println!(
        "  with 32 in flight: {first_peak:.2} before, {:.2} after",
        closed_loop(&client, count, 32).await
    );
    println!("  MB by minute: {megabytes:?}");
    println!(
        "  {} busy, median {:?}, p99 {:?}; {} other errors",
        busy.len(),
        busy[busy.len() / 2],
        busy[busy.len() * 99 / 100],
        failed(&outcomes) - busy.len()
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
    for name in ["replicas", "uneven", "many", "overload", "deadlines"] {
        match name {
            _ if !names.is_empty() && !names.iter().any(|wanted| wanted == name) => {}
            "replicas" => replicas().await,
            "uneven" => uneven().await,
            "many" => many().await,
            "overload" => overload(MODEL, 320).await,
            // This model's queue fills in time before it does in depth.
            _ => overload("model.name=openai/whisper-small", 96).await,
        }
    }
}
