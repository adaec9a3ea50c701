//! Durable jobs, when nothing crashes.

use async_nats::jetstream::{consumer, stream};
use futures_util::StreamExt;

use crate::common::*;

#[tokio::test]
async fn a_job_is_transcribed_stored_and_announced() {
    let nats = Nats::jetstream().await;
    let _worker = Worker::real(&nats, &[]).await;
    let jobs = Jobs::new(nats.client().await);
    assert_eq!(jobs.status("a").await, json!({"id": "a", "seq": null, "state": "unknown"}));
    let mut inbox = jobs.client.subscribe("_INBOX.mine").await.unwrap();
    let headers = [
        ("whisperq-reply-to", "_INBOX.mine"),
        ("Whisperq-Options", r#"{"id": "other"}"#),
        ("Accept", "application/json"),
    ];
    let seq = jobs.try_submit("a", fixture("weather.mp3"), &headers).await.unwrap();
    let announced: Value = serde_json::from_slice(&inbox.next().await.unwrap().payload).unwrap();
    assert_eq!(jobs.stored("a").await.unwrap(), announced);
    assert_eq!(words(&announced["text"]), WEATHER);
    assert_eq!([&announced["id"], &announced["v"], &announced["seq"]], [&json!("a"), &json!(1), &json!(seq)]);
    assert_eq!(jobs.status("a").await, json!({"id": "a", "seq": seq, "state": "done"}));
    jobs.drained().await;
}

#[tokio::test]
async fn bad_input_gets_a_stored_error_and_no_retry() {
    let (_nats, worker, jobs) = pool(0, &[]).await;
    for (id, body, headers, code) in [
        ("text", b"not audio".to_vec(), &[][..], "bad_audio"),
        ("later", pack(&hum_request(2000)), &[("Whisperq-Version", "2")], "bad_request"),
        ("missing", pack(&json!({"audio": {"object": "nothing"}})), &[], "bad_request"),
    ] {
        let seq = jobs.try_submit(id, body, headers).await.unwrap();
        assert_eq!(jobs.result(id, seq).await["error"]["code"], code);
        assert_eq!(jobs.status(id).await["state"], "failed");
    }
    jobs.drained().await;
    assert_eq!(worker.metric("redeliveries").await, 0.0);

    let seq = jobs.submit("a.b/c", hum_request(2000)).await;
    let key = format!("sha256={:x}", <sha2::Sha256 as sha2::Digest>::digest("a.b/c"));
    assert_eq!(jobs.result(&key, seq).await["id"], "a.b/c");
    assert_eq!(jobs.status("a.b/c").await["state"], "done");
}

#[tokio::test]
async fn an_id_sent_again_runs_again_only_if_it_failed_or_changed() {
    let (_nats, worker, jobs) = pool(0, &[]).await;
    let first = jobs.run("a", hum_request(2000)).await;
    let again = jobs.run("a", hum_request(2000)).await;
    assert_eq!(
        (&again["text"], &again["seq"], worker.metric("requests").await),
        (&first["text"], &json!(2), 1.0)
    );
    assert_eq!(jobs.run("a", hum_request(2001)).await["text"], "2001");

    let request = json!({"audio": {"object": "sound"}});
    assert_eq!(jobs.run("b", request.clone()).await["error"]["code"], "bad_request");
    for samples in [3000, 3001] {
        jobs.upload("sound", &wav(&vec![9; 2 * samples])).await;
        assert_eq!(jobs.run("b", request.clone()).await["text"], samples.to_string());
    }
}

#[tokio::test]
async fn a_result_from_before_the_stream_was_made_anew_does_not_settle_a_job() {
    let (_nats, _worker, jobs) = pool(0, &[]).await;
    assert_eq!(jobs.run("a", hum_request(2000)).await["seq"], 1);
    jobs.jetstream.delete_stream("whisperq-jobs").await.unwrap();
    jobs.drained().await;
    let result = jobs.run("a", hum_request(2001)).await;
    assert_eq!((&result["seq"], &jobs.stored("a").await.unwrap()["text"]), (&json!(1), &json!("2001")));
}

#[tokio::test]
async fn a_worker_pulls_only_for_free_places_and_a_full_stream_refuses() {
    let (_nats, _worker, jobs) = pool(0, &["queue.max_depth=2", "jobs.max_count=3"]).await;
    jobs.submit("a", hum_request(HANGS)).await;
    jobs.reaches("a", "running").await;
    assert!(jobs.try_submit("a", vec![1], &[]).await.unwrap_err().contains("per subject"));
    let seq = jobs.submit("b", hum_request(2000)).await;
    jobs.submit("c", hum_request(2000)).await;
    assert!(jobs.try_submit("d", vec![1], &[]).await.unwrap_err().contains("maximum messages"));
    assert_eq!(jobs.status("b").await, json!({"id": "b", "seq": seq, "state": "queued"}));
    let consumer =
        jobs.jetstream.get_stream("whisperq-jobs").await.unwrap().consumer_info("workers").await.unwrap();
    assert_eq!((consumer.num_ack_pending, consumer.num_pending), (1, 2));
}

#[tokio::test]
async fn a_long_job_outlives_its_ack_wait_and_the_limit_for_requests() {
    let (_nats, worker, jobs) = pool(500, &["jobs.ack_wait_s=1.5", "defaults.timeout_ms=100"]).await;
    let result = jobs.run("a", json!({"items": vec![hum(2000); 8]})).await;
    assert_eq!((&result["results"][7]["text"], worker.metric("redeliveries").await), (&json!("2000"), 0.0));
}

#[tokio::test]
async fn a_job_that_cannot_be_admitted_is_given_back_and_runs_later() {
    let (_nats, worker, jobs) = pool(200, &["queue.max_bytes=700KB", "jobs.max_attempts=2"]).await;
    for id in ["a", "b", "c", "d"] {
        jobs.submit(id, hum_request(100_000)).await;
    }
    for id in ["a", "b", "c", "d"] {
        assert_eq!(jobs.result(id, 0).await["text"], "100000");
    }
    assert!(worker.metric("naks").await > 0.0);
}

#[tokio::test]
async fn a_stopping_worker_gives_its_jobs_back_and_timeouts_count_from_the_stream() {
    let (nats, mut worker, jobs) = pool(0, &["batch.max_wait_ms=600000", "jobs.ack_wait_s=3600"]).await;
    jobs.submit("a", hum_request(2000)).await;
    jobs.reaches("a", "running").await;
    worker.signal("TERM");
    worker.logs("stopping").await;
    jobs.submit("late", json!({"audio": hum(2000), "timeout_ms": 2000})).await;
    assert!(worker.ended().await.success());
    let attempts =
        jobs.jetstream.get_key_value("whisperq-attempts").await.unwrap().get("a").await.unwrap().unwrap();
    assert_eq!(unpack(&attempts)["count"], 0);
    let _next = Worker::fake(&nats, 0, &[]).await;
    assert_eq!(jobs.result("a", 0).await["text"], "2000");
    assert_eq!(jobs.result("late", 0).await["error"]["code"], "timeout");
}

#[tokio::test]
async fn what_an_operator_made_is_used_as_it_is() {
    let nats = Nats::jetstream().await;
    let jobs = Jobs::new(nats.client().await);
    let config = stream::Config {
        name: "whisperq-jobs".into(),
        subjects: vec!["whisperq.jobs.*".into()],
        max_age: PATIENCE * 9,
        ..Default::default()
    };
    let mut stream = jobs.jetstream.create_stream(config).await.unwrap();
    stream
        .create_consumer(consumer::pull::Config {
            durable_name: Some("workers".into()),
            max_batch: 1,
            ..Default::default()
        })
        .await
        .unwrap();
    let results = stream::Config {
        name: "KV_whisperq-results".into(),
        subjects: vec!["$KV.whisperq-results.>".into()],
        max_messages_per_subject: 5,
        max_message_size: 1024,
        ..Default::default()
    };
    jobs.jetstream.create_stream(results).await.unwrap();
    let seq = jobs.submit("a", json!({"items": vec![hum(2000); 20]})).await;
    let worker = Worker::fake(&nats, 0, &[]).await;
    assert_eq!(jobs.follow(&jobs.result("a", seq).await).await["results"][19]["text"], "2000");
    assert_eq!(jobs.status("a").await["state"], "done");
    assert_eq!(stream.info().await.unwrap().config.max_age, PATIENCE * 9);
    assert!(worker.log().contains("has a maximum age, so jobs can be lost"));
}

#[tokio::test]
async fn jobs_can_be_required_or_turned_off() {
    let nats = Nats::plain().await;
    let mut worker = Worker::spawn_fake(&nats.url(), 0, &["jobs.enabled=true"]).await;
    assert!(!worker.ended().await.success() && worker.log().contains("jobs.enabled"));
    let (_nats, _worker, jobs) = pool(0, &["jobs.enabled=false"]).await;
    jobs.upload("sound", &wav(&[9; 4000])).await;
    assert_eq!(ask(&jobs.client, json!({"audio": {"object": "sound"}})).await["text"], "2000");
    assert_eq!(jobs.queued().await, None);
}

/// The fixtures are what the first release stored. They never change.
#[tokio::test]
async fn a_job_and_a_result_of_version_1_are_understood() {
    let nats = Nats::jetstream().await;
    let worker = Worker::real(&nats, &[]).await;
    let jobs = Jobs::new(nats.client().await);
    let seq = jobs.try_submit("fresh", fixture("v1/job.msgpack"), &[]).await.unwrap();
    assert_eq!(words(&jobs.result("fresh", seq).await["text"]), WEATHER);

    let mut stored = unpack(&fixture("v1/result.msgpack"));
    jobs.jetstream
        .get_key_value("whisperq-results")
        .await
        .unwrap()
        .put("kept", fixture("v1/result.msgpack").into())
        .await
        .unwrap();
    assert_eq!(jobs.status("kept").await, json!({"id": "kept", "seq": 1, "state": "done"}));
    let seq = jobs.try_submit("kept", fixture("v1/job.msgpack"), &[]).await.unwrap();
    let again = jobs.result("kept", seq).await;
    (stored["seq"], stored["queued_at_us"]) = (seq.into(), again["queued_at_us"].clone());
    assert_eq!((again, worker.metric("requests").await), (stored, 1.0));
}

#[tokio::test]
async fn the_client_waits_for_the_latest_job_of_an_id_without_polling_its_status() {
    use whisperq::client::{Client, Job};
    let (nats, _worker, jobs) = pool(1000, &[]).await;
    jobs.run("a", hum_request(2000)).await;
    let questions = jobs.client.subscribe("whisperq.status.a").await.unwrap();
    jobs.submit("a", hum_request(2001)).await;
    let client = Client::connect(&nats.url()).await.unwrap();
    assert_eq!(client.wait(&Job::named("a")).await.unwrap().text, "2001");
    jobs.client.publish("whisperq.status.a", "end".into()).await.unwrap();
    let asked =
        questions.take_while(|question| std::future::ready(question.payload.is_empty())).count().await;
    assert!((1..=2).contains(&asked), "{asked}");
}

#[tokio::test]
async fn a_job_whose_deadline_passes_on_a_busy_worker_gets_a_stored_timeout() {
    let (_nats, worker, jobs) = pool(1000, &[]).await;
    let _blocker = ask_later(&jobs.client, json!({"audio": hum(HANGS), "timeout_ms": 600_000}));
    until("the request to run", async || worker.metric("batches").await == 1.0).await;
    let result = jobs.run("a", json!({"audio": hum(2000), "timeout_ms": 900})).await;
    assert_eq!(result["error"]["code"], "timeout");
}
