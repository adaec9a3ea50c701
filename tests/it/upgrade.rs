//! What the first release stored and permitted. The tests that need its binary run in `scripts/check-upgrade`.

use std::cell::Cell;
use std::process::Command;

use whisperq::client::{Client, Job};

use crate::common::*;

/// The server's folder, as `the_first_release_writes_a_store` left it. It never changes.
const STORE: &str = "v1/store.tar.gz";
const CENTURY: [&str; 2] = ["jobs.results_ttl_s=3e9", "jobs.audio_ttl_s=3e9"];

fn released(settings: &[&str]) -> Command {
    command_of(Some(&std::env::var("WHISPERQ_RELEASED").expect("scripts/check-upgrade sets it")), settings)
}

/// Newer servers must keep to the ack subjects that those permissions name.
async fn with_released_permissions() -> Nats {
    let flags =
        if Nats::plain().await.is_at_least((2, 14)) { "feature_flags { js_ack_fc_v2: false }" } else { "" };
    Nats::guarded(&format!("{flags}\n{}", include_str!("../fixtures/v1/nats-server.conf"))).await
}

#[tokio::test]
async fn a_store_of_the_first_release_opens_whole() {
    let mut nats = Nats::start("jetstream {}\nmax_payload: 16384").await;
    nats.restart_with(Some(&fixture_path(STORE))).await;
    let (jobs, client) = (Jobs::new(nats.client().await), Client::connect(&nats.url()).await.unwrap());
    assert_eq!(jobs.queued().await, Some(4));
    let stored =
        async || [jobs.stored("done").await, jobs.stored("failed").await, jobs.stored("large").await];
    let before = stored().await;
    let _worker = Worker::real(&nats, &CENTURY).await;
    for id in ["done", "interrupted", "bare", "json", "object"] {
        assert_eq!(words(&client.wait(&Job::named(id)).await.unwrap().text.into()), WEATHER, "{id}");
    }
    assert!(client.wait(&Job::named("failed")).await.unwrap_err().to_string().starts_with("bad_audio"));
    assert_eq!(list(&jobs.follow(&jobs.result("large", 0).await).await["results"]).len(), 200);
    jobs.drained().await;
    assert!(
        before.iter().all(Option::is_some) && stored().await == before && !jobs.has_audio("queued").await
    );
    assert_eq!(words(&ask(&jobs.client, json!({"audio": {"object": "kept"}})).await["text"]), WEATHER);
}

#[tokio::test]
#[ignore = "it needs the released binary"]
async fn the_first_release_writes_a_store() {
    let mut nats = Nats::start("jetstream {}\nmax_payload: 16384").await;
    let (jobs, speech) = (Jobs::new(nats.client().await), fixture("weather.opus"));
    let settings = [CENTURY[0], CENTURY[1], "jobs.ack_wait_s=2"];
    let mut worker = Worker::spawn(&nats.url(), &mut released(&settings)).await.ready().await;
    assert_eq!(words(&jobs.run("done", json!({"audio": bin(&speech)})).await["text"]), WEATHER);
    jobs.run("failed", json!({"audio": bin(b"not audio")})).await;
    assert!(jobs.run("large", json!({"items": vec![hum(9); 200]})).await["object"].is_string());
    worker.kill();
    let mut worker = Worker::spawn(&nats.url(), &mut released(&[CENTURY[1], NEVER_RUNS])).await.ready().await;
    jobs.submit("interrupted", json!({"audio": bin(&speech)})).await;
    jobs.reaches("interrupted", "running").await;
    worker.kill();
    jobs.try_submit("bare", speech.clone(), &[("Whisperq-Options", r#"{"language": "en"}"#)]).await.unwrap();
    jobs.try_submit("json", json!({"audio": bin(&speech)["$bin"]}).to_string().into(), &[]).await.unwrap();
    for name in ["queued", "kept"] {
        jobs.upload(name, &speech).await;
    }
    jobs.submit("object", json!({"audio": {"object": "queued", "delete_after": true}})).await;
    nats.process.signal("INT");
    nats.process.ended().await;
    let archive = format!("{}/store.tar.gz", env!("CARGO_TARGET_TMPDIR"));
    assert!(run(Command::new("tar").args(["czf", &archive, "jetstream"]).current_dir(&nats.folder)).0);
}

#[tokio::test]
async fn with_the_first_releases_permissions_all_but_cancelling_works() {
    let nats = with_released_permissions().await;
    let (worker, jobs) = (Worker::fake(&nats, 0, &AS_WORKER).await, Jobs::new(nats.caller().await));
    let client = Client::connect(&format!("nats://caller:c@127.0.0.1:{}", nats.port)).await.unwrap();
    let file = wav(&vec![9; 3_200_000]);
    for _ in 0..3 {
        let job = client.submit(&file[..], &Default::default()).await.unwrap();
        assert_eq!(client.wait(&job).await.unwrap().duration, 100.0);
        assert_eq!(client.transcribe(&file[..], &Default::default()).await.unwrap().duration, 100.0);
    }
    assert_eq!((jobs.chunks().await, worker.get("/readyz").await.0), (0, 200));
    let lacking = worker.log().lines().filter(|line| line.contains("lacks a permission")).collect::<String>();
    assert!(lacking.contains("whisperq.cancel.>") && lacking.matches("PURGE").count() == 1, "{lacking}");
    assert_eq!(nats.process.log().matches("PURGE.KV_whisperq-attempts").count(), 1);
}

#[tokio::test]
#[ignore = "it needs the released binary"]
async fn a_rolling_upgrade_and_its_reversal_leave_nothing_unanswered() {
    let nats = with_released_permissions().await;
    let settings = [AS_WORKER[0], AS_WORKER[1], "queue.max_depth=12"];
    let start = async |is_new: bool| {
        let mut command = if is_new { command(&settings) } else { released(&settings) };
        Worker::spawn_fake_of(&nats.url(), 10, &mut command).await.ready().await
    };
    let mut workers = [start(false).await, start(false).await, start(false).await];
    let (jobs, done) = (Jobs::new(nats.caller().await), Cell::new(false));
    let caller = async |samples: usize| {
        let mut answered = 0;
        while !done.get() {
            let id = format!("{samples}-{answered}");
            let reply = if samples.is_multiple_of(3) {
                jobs.upload(&id, &wav(&vec![9; 2 * samples])).await;
                let seq = jobs.submit(&id, json!({"audio": {"object": id, "delete_after": true}})).await;
                jobs.result(&id, seq).await
            } else {
                ask(&jobs.client, hum_request(samples)).await
            };
            let is_busy = reply["error"]["code"] == "busy" && reply["seq"].is_null();
            assert!(is_busy || reply["text"] == json!(samples.to_string()), "{reply}");
            answered += usize::from(!is_busy);
        }
        answered
    };
    let upgrade = async {
        for round in 0..12 {
            let worker = &mut workers[round % 3];
            until("load", async || worker.metric("requests_total{outcome=\"ok\"").await > 100.0).await;
            worker.signal("TERM");
            assert!(worker.ended().await.success());
            *worker = start(round / 3 % 2 == 0).await;
        }
        done.set(true);
    };
    let (answered, ()) = tokio::join!(futures_util::future::join_all((2000..2024).map(&caller)), upgrade);
    println!("{} requests and jobs answered", answered.into_iter().sum::<usize>());
}
