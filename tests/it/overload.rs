//! Full queues, faults in a batch, and hand-off between replicas.

use futures_util::{FutureExt, StreamExt};

use crate::common::*;

fn is_own_answer(reply: &Value, samples: usize) -> bool {
    reply["id"] == json!(samples.to_string()) && reply["text"] == reply["id"]
}

#[tokio::test]
async fn in_a_burst_each_request_gets_its_own_transcript_or_busy() {
    let nats = Nats::plain().await;
    let (worker, client) = (Worker::fake(&nats, 10, &["queue.max_depth=32"]).await, nats.client().await);
    let lengths = 100_000..100_320;
    let replies = ask_all(&client, lengths.clone().map(hum_request)).await;
    let mut refused = 0;
    for (reply, samples) in
        replies.iter().zip(lengths).filter(|(reply, samples)| !is_own_answer(reply, *samples))
    {
        assert!(reply["id"] == json!(samples.to_string()) && reply["error"]["code"] == "busy", "{reply}");
        assert!(reply["error"]["retryable"] == true && reply["error"]["retry_after_ms"].as_u64() > Some(0));
        refused += 1;
    }
    assert!((1..=320 - 32).contains(&refused), "{refused}");
    assert_eq!(worker.metric("requests_total{outcome=\"busy\"").await, refused as f64);
    worker.holds(0).await;
}

#[tokio::test]
async fn the_queues_bytes_grow_with_the_batches_unless_they_are_given() {
    let nats = Nats::plain().await;
    for (size, max_bytes, expected) in
        [(16, "auto", 512 << 20), (64, "auto", 16 * 32 * 1_920_000), (64, "3MB", 3_000_000)]
    {
        let settings = [&format!("batch.max_size={size}")[..], &format!("queue.max_bytes={max_bytes}")];
        let log = Worker::fake(&nats, 0, &settings).await.log();
        assert!(log.contains(&format!("queue_bytes={expected} ")), "{log}");
    }
}

#[tokio::test]
async fn busy_names_the_limit_that_was_reached() {
    for (limit, request, cause) in [
        ("queue.max_depth=1", hum_request(2000), "max_depth"),
        ("queue.max_bytes=100KB", hum_request(50_000), "max_bytes"),
        ("queue.max_depth=9", json!({"audio": hum(2000), "timeout_ms": 900}), "deadline"),
        // The audio is not opened, and its length buys no longer wait.
        ("queue.max_depth=9", json!({"audio": bin(b"not audio"), "timeout_ms": 900}), "deadline"),
        ("limits.request_timeout_s=0.9", hum_request(20 * 16_000), "deadline"),
    ] {
        let nats = Nats::plain().await;
        let (worker, client) = (Worker::fake(&nats, 1000, &[limit]).await, nats.client().await);
        let _blocker = ask_later(&client, json!({"items": [hum(HANGS)], "timeout_ms": 600_000}));
        until("the first request to run", async || worker.metric("batches").await == 1.0).await;
        let message = send(&client, pack(&request), &[]).await;
        let headers = message.headers.unwrap();
        assert_eq!(headers.get("Nats-Service-Error-Code").unwrap().as_str(), "429");
        assert!(headers.get("Nats-Service-Error").unwrap().as_str().contains(cause));
        assert!(unpack(&message.payload)["error"]["retry_after_ms"].as_u64() >= Some(900));
    }
}

#[tokio::test]
async fn work_past_its_deadline_is_dropped() {
    let nats = Nats::plain().await;
    let (worker, client) = (Worker::fake(&nats, 200, &["batch.max_size=1"]).await, nats.client().await);
    let reply =
        ask(&client, json!({"audio": hum(50 * 16_000), "chunk_length_s": 1, "timeout_ms": 300})).await;
    assert_eq!(reply["error"]["code"], "timeout");
    assert!(is_own_answer(&ask(&client, hum_request(2000)).await, 2000));
    assert!(worker.metric("batches").await <= 4.0);
}

#[tokio::test]
async fn a_bad_row_fails_alone_and_lack_of_memory_halves_the_batch() {
    let nats = Nats::plain().await;
    let (worker, client) = (
        Worker::fake(&nats, 0, &["batch.max_size=4", "batch.max_wait_ms=600000"]).await,
        nats.client().await,
    );
    let lengths = [FAILS, NEEDS_ALL_MEMORY, 2000, 2001];
    let replies = ask_all(&client, lengths.map(hum_request)).await;
    assert_eq!(replies[0]["error"]["code"], "internal");
    assert!((1..4).all(|index| is_own_answer(&replies[index], lengths[index])), "{replies:?}");
    assert_eq!((&replies[1]["batch_size"], worker.metric("oom_retries").await), (&json!(1), 2.0));
}

#[tokio::test]
async fn a_full_worker_hands_over_and_busy_means_that_all_are_full() {
    let nats = Nats::plain().await;
    let (full, client) = (Worker::fake(&nats, 0, &["queue.max_depth=1"]).await, nats.client().await);
    let _blocker = ask_later(&client, hum_request(HANGS));
    full.holds(1).await;
    let idle = Worker::fake(&nats, 0, &["queue.max_depth=2"]).await;
    for samples in 2000..2040 {
        let message = send(&client, pack(&hum_request(samples)), &[("Accept", "application/json")]).await;
        assert!(is_own_answer(&serde_json::from_slice(&message.payload).unwrap(), samples));
    }
    assert!(full.metric("handoffs_total{outcome=\"taken\"").await > 0.0);

    let _blockers = [(); 2].map(|()| ask_later(&client, hum_request(HANGS)));
    idle.holds(2).await;
    for reply in ask_all(&client, (2000..2020).map(hum_request)).await {
        assert_eq!(reply["error"]["code"], "busy");
    }
}

#[tokio::test]
async fn a_message_of_the_largest_size_can_be_handed_over() {
    let nats = Nats::start("max_payload: 4096").await;
    let (full, client) = (Worker::fake(&nats, 0, &["queue.max_depth=1"]).await, nats.client().await);
    let _blocker = ask_later(&client, hum_request(HANGS));
    full.holds(1).await;
    let _idle = Worker::fake(&nats, 0, &[]).await;
    let body = wav(&[9; 4096 - 44]);
    while full.metric("handoffs").await == 0.0 {
        assert_eq!(
            unpack(&client.request("whisperq.transcribe", body.clone().into()).await.unwrap().payload)["text"],
            "2026"
        );
    }
}

#[tokio::test]
async fn a_peer_that_would_miss_the_deadline_is_not_handed_the_request() {
    let nats = Nats::plain().await;
    let workers = [Worker::fake(&nats, 1000, &[]).await, Worker::fake(&nats, 1000, &[]).await];
    let (client, mut blockers) = (nats.client().await, Vec::new());
    for worker in &workers {
        until("a request to run", async || {
            blockers.push(ask_later(&client, hum_request(HANGS)));
            worker.metric("batches").await == 1.0
        })
        .await;
    }
    let reply = ask(&client, json!({"audio": hum(2000), "timeout_ms": 900})).await;
    assert_eq!(reply["error"]["code"], "busy");
    for worker in &workers {
        assert_eq!(worker.metric("handoffs_total{outcome=\"taken\"").await, 0.0);
    }
}

#[tokio::test]
async fn a_full_pool_is_asked_again_only_on_word_of_a_vacancy() {
    let monitor = format!("127.0.0.1:{}", free_port());
    let nats = Nats::start(&format!("http: {monitor:?}")).await;
    let published = async || {
        let figures: Value = serde_json::from_str(&get(&monitor, "/varz").await.1).unwrap();
        figures["in_msgs"].as_u64().unwrap()
    };
    let client = nats.client().await;
    let mut notices = client.subscribe("whisperq.internal.v1.vacancy").await.unwrap();
    let full = Worker::fake(&nats, 0, &["queue.max_depth=1"]).await;
    eventually("the new worker's notice", async || notices.next().now_or_never()).await;
    let _blocker = ask_later(&client, hum_request(HANGS));
    full.holds(1).await;

    let before = published().await;
    for _ in 0..100 {
        assert_eq!(ask(&client, hum_request(2000)).await["error"]["code"], "busy");
    }
    let internal = published().await - before - 2 * 100;
    assert!(internal < 50, "{internal}");

    // The test plays a peer that has got room.
    let room = client.queue_subscribe("whisperq.internal.v1.room", "whisperq".into()).await;
    client.publish("whisperq.internal.v1.vacancy", "".into()).await.unwrap();
    ask(&client, hum_request(2000)).await;
    assert!(room.unwrap().next().now_or_never().is_some());
}
