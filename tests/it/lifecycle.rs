//! Starting, stopping, reconnecting and reporting on it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::common::*;

#[tokio::test]
async fn a_signal_finishes_what_was_admitted() {
    for signal in ["TERM", "INT"] {
        let nats = Nats::plain().await;
        let (mut worker, client) = (Worker::fake(&nats, 300, &[]).await, nats.client().await);
        let pending: Vec<_> = (2000..2005).map(|samples| ask_later(&client, hum_request(samples))).collect();
        until("admission", async || {
            worker.metric("queue_depth").await + worker.metric("requests").await == 5.0
        })
        .await;
        worker.signal(signal);
        for reply in pending {
            let reply = reply.await.unwrap();
            assert_eq!(reply["text"], reply["id"]);
        }
        assert!(worker.ended().await.success());
    }
}

#[tokio::test]
async fn after_the_grace_period_a_request_goes_to_a_peer_or_gets_busy() {
    for has_peer in [true, false] {
        let nats = Nats::plain().await;
        let settings = ["shutdown.grace_s=1", "batch.max_wait_ms=600000"];
        let (mut worker, client) = (Worker::fake(&nats, 0, &settings).await, nats.client().await);
        let pending = ask_later(&client, hum_request(2000));
        worker.holds(1).await;
        let _peer = if has_peer { Some(Worker::fake(&nats, 0, &[]).await) } else { None };
        worker.signal("TERM");
        until("readiness to end", async || worker.get("/readyz").await == (503, "stopping".into())).await;
        let reply = pending.await.unwrap();
        assert!(if has_peer { reply["text"] == "2000" } else { reply["error"]["code"] == "busy" }, "{reply}");
        assert!(worker.ended().await.success());
    }
}

#[tokio::test]
async fn a_rolling_restart_under_load_leaves_no_request_unanswered() {
    let nats = Nats::plain().await;
    let (client, done) = (nats.client().await, Arc::new(AtomicBool::new(false)));
    let mut workers = [Worker::fake(&nats, 0, &[]).await, Worker::fake(&nats, 0, &[]).await];
    let caller = |samples: usize| {
        let (client, done) = (client.clone(), done.clone());
        tokio::spawn(async move {
            let mut answered = 0;
            while !done.load(Ordering::Relaxed) {
                assert_eq!(ask(&client, hum_request(samples)).await["text"], samples.to_string());
                answered += 1;
            }
            answered
        })
    };
    let callers: Vec<_> = (2000..2048).map(caller).collect();
    for round in 0..scaled(6, 60) {
        let worker = &mut workers[round % 2];
        until("load", async || worker.metric("requests").await > 50.0).await;
        worker.signal("TERM");
        assert!(worker.ended().await.success());
        *worker = Worker::fake(&nats, 0, &[]).await;
    }
    done.store(true, Ordering::Relaxed);
    let answered: usize = futures_util::future::try_join_all(callers).await.unwrap().into_iter().sum();
    println!("{answered} requests answered");
}

#[tokio::test]
async fn a_worker_waits_for_its_server_and_comes_back_with_it() {
    let mut nats = Nats::jetstream().await;
    nats.process.kill();
    let mut worker = Worker::spawn_fake(&nats.url(), 0, &[]).await;
    worker.logs(" loaded ").await;
    for id in ["first", "second"] {
        until("not ready", async || worker.get("/readyz").await == (503, "not connected to NATS".into()))
            .await;
        assert_eq!(worker.get("/healthz").await.0, 200);
        nats.restart().await;
        until("ready", async || worker.get("/readyz").await.0 == 200).await;
        let jobs = Jobs::new(nats.client().await);
        assert_eq!(jobs.run(id, hum_request(2000)).await["text"], "2000");
        assert_eq!(ask(&jobs.client, hum_request(2000)).await["text"], "2000");
        nats.process.kill();
    }
    worker.signal("TERM");
    assert!(worker.ended().await.success());
}

#[tokio::test]
async fn a_worker_leaves_a_server_in_lame_duck_mode() {
    let nodes = Nats::cluster("").await;
    let mut worker = Worker::fake(&nodes[0], 0, &["jobs.replicas=3", "jobs.enabled=true"]).await;
    let client = nodes[1].client().await;
    let pending = ask_later(&client, hum_request(2000));
    assert_eq!(pending.await.unwrap()["text"], "2000");
    nodes[0].process.signal("USR2");
    worker.logs("lame-duck").await;
    until("a new connection", async || worker.log().matches("connected to NATS").count() == 2).await;
    assert!(
        !nodes[0].process.log().contains("Closing existing clients"),
        "the worker waited to be thrown out"
    );
    let request = async || client.request("whisperq.transcribe", pack(&hum_request(2001)).into()).await.ok();
    assert_eq!(unpack(&eventually("an answer", request).await.payload)["text"], "2001");
}

#[tokio::test]
async fn an_engine_that_dies_or_hangs_fails_the_health_check() {
    let check = async |fault: usize, cause: &str| {
        let nats = Nats::plain().await;
        let (mut worker, client) = (Worker::fake(&nats, 0, &["engine.hang_s=1"]).await, nats.client().await);
        assert_eq!(ask(&client, hum_request(fault)).await["error"]["code"], "internal");
        let (status, text) = worker.get("/healthz").await;
        assert!(status == 503 && text.contains(cause), "{text}");
        assert_eq!(worker.ended().await.code(), Some(1));
    };
    tokio::join!(check(PANICS, "died"), check(HANGS, "hang_s"));
}

#[tokio::test]
async fn a_ready_worker_can_be_discovered() {
    let nats = Nats::plain().await;
    let (worker, client) = (Worker::fake(&nats, 0, &[]).await, nats.client().await);
    let name =
        ask_all(&client, [hum_request(2000), json!({})]).await[0]["worker"].as_str().unwrap().to_owned();
    let get = async |subject: String| {
        serde_json::from_slice::<Value>(&client.request(subject, "".into()).await.unwrap().payload).unwrap()
    };
    assert_eq!(get("$SRV.PING".into()).await["id"], name);
    assert_eq!(get("$SRV.INFO.whisperq".into()).await["endpoints"][0]["subject"], "whisperq.transcribe");
    let stats = &get(format!("$SRV.STATS.whisperq.{name}")).await["endpoints"][0];
    assert_eq!([&stats["num_requests"], &stats["num_errors"]], [2, 1]);
    assert_eq!(worker.log().matches("no JetStream").count(), 1);
}

#[tokio::test]
async fn a_callers_id_is_plain_in_json_logs_and_escaped_in_text() {
    let (nats, id) = (Nats::plain().await, "a \"b\"\n\u{1b}[2J");
    for format in ["json", "text"] {
        let setting = format!("log.format={format}");
        let mut serve = command(&[&setting, &format!("nats.url={}", nats.url())]);
        let mut worker = Process::spawn(serve.env("WHISPERQ_FAKE_ENGINE", "0").arg("serve"));
        worker.logs("ready").await;
        ask(&nats.client().await, with(hum_request(2000), "id", id)).await;
        let log = worker.log();
        let line = log.lines().find(|line| line.contains("transcribed")).unwrap();
        if format == "json" {
            assert_eq!(serde_json::from_str::<Value>(line).unwrap()["id"], id);
        } else {
            assert!(line.contains(&format!("id={id:?}")), "{line}");
        }
    }
}
