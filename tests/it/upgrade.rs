//! What earlier releases stored, and a pool that has workers of the latest one.

use std::cell::Cell;

use whisperq::client::{Client, Job};

use crate::common::*;

/// The server's folder, as workers of the first release left it: three results, and four queued jobs of which one had
/// begun to run. It never changes.
const STORE: &str = "v1/store.tar.gz";
const CENTURY: [&str; 2] = ["jobs.results_ttl_s=3e9", "jobs.audio_ttl_s=3e9"];

#[tokio::test]
async fn a_store_of_the_first_release_opens_whole() {
    let mut nats = Nats::start("jetstream {}\nmax_payload: 16384").await;
    nats.restart_with(Some(&fixture_path(STORE))).await;
    let jobs = Jobs::new(nats.client().await);
    let client = Client::connect(&nats.url()).await.unwrap();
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
#[ignore = "it needs the released binary, and runs in scripts/check-upgrade"]
async fn a_rolling_upgrade_and_its_reversal_leave_nothing_unanswered() {
    let released = std::env::var("WHISPERQ_RELEASED").expect("scripts/check-upgrade sets it");
    let nats = Nats::guarded(PERMISSIONS).await;
    let settings = [AS_WORKER[0], AS_WORKER[1], "queue.max_depth=12"];
    let start = async |is_new: bool| {
        let mut command = if is_new { command(&settings) } else { command_of(&released, &settings) };
        Worker::spawn_fake_of(&nats.url(), 10, &mut command).await.ready().await
    };
    let mut workers = [start(false).await, start(false).await, start(false).await];
    let jobs = Jobs::new(nats.caller().await);
    let done = Cell::new(false);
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
