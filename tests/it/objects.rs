//! Audio and replies that do not fit a message.

use crate::common::*;

#[tokio::test]
async fn audio_comes_from_an_object_and_is_deleted_only_after_success() {
    let nats = Nats::start("jetstream {}\nmax_payload: 32768").await;
    let (_worker, jobs) =
        (Worker::real(&nats, &["limits.max_object_bytes=1MB"]).await, Jobs::new(nats.client().await));
    let request =
        |name: &str, delete_after: bool| json!({"audio": {"object": name, "delete_after": delete_after}});
    jobs.upload("a b/ü.wav", &fixture("weather.wav")).await;
    for delete_after in [false, true] {
        assert_eq!(words(&ask(&jobs.client, request("a b/ü.wav", delete_after)).await["text"]), WEATHER);
        assert_eq!(jobs.has_audio("a b/ü.wav").await, !delete_after);
    }
    jobs.upload("memo", &fixture("weather.m4a")).await;
    for _ in 0..2 {
        assert_eq!(words(&jobs.run("job", request("memo", true)).await["text"]), WEATHER);
        assert!(!jobs.has_audio("memo").await);
    }

    jobs.upload("text", b"not audio").await;
    jobs.upload("empty", b"").await;
    jobs.upload("huge", &[0; 1_000_001]).await;
    let other = jobs
        .jetstream
        .create_object_store(async_nats::jetstream::object_store::Config {
            bucket: "private".into(),
            ..Default::default()
        })
        .await
        .unwrap();
    let secret = other.put("secret", &mut &fixture("weather.opus")[..]).await.unwrap();
    jobs.audio().await.add_link("link", &secret).await.unwrap();
    for (name, code, cause) in [
        ("text", "bad_audio", "not audio"),
        ("empty", "bad_audio", "empty"),
        ("huge", "too_large", "max_object_bytes"),
        ("link", "bad_request", "link"),
        ("memo", "bad_request", "does not exist"),
    ] {
        let error = &ask(&jobs.client, request(name, true)).await["error"];
        assert!(error["code"] == code && error["message"].as_str().unwrap().contains(cause), "{error}");
        assert_eq!(jobs.has_audio(name).await, name != "memo");
    }
}

#[tokio::test]
async fn a_reply_that_does_not_fit_is_an_object_or_an_error() {
    let nats = Nats::start("jetstream {}\nmax_payload: 8192").await;
    let (worker, jobs) = (Worker::fake(&nats, 0, &[]).await, Jobs::new(nats.client().await));
    let request =
        |accept_object: Value| json!({"id": "a", "items": vec![hum(9); 100], "accept_object": accept_object});
    assert_eq!(ask(&jobs.client, request(Value::Null)).await["error"]["code"], "too_large");
    let pointer = ask(&jobs.client, request(json!(true))).await;
    assert_eq!(
        (&pointer["id"], &jobs.follow(&pointer).await["results"][99]["text"]),
        (&json!("a"), &json!("9"))
    );

    for seq in [1, 2] {
        let pointer = jobs.run("job", request(Value::Null)).await;
        let whole = jobs.follow(&pointer).await;
        assert_eq!([&pointer["seq"], &whole["seq"], &whole["v"]], [seq, seq, 1]);
        assert_eq!((&whole["results"][99]["text"], worker.metric("requests").await), (&json!("9"), 3.0));
    }
    assert_eq!(jobs.run("job", request(json!(false))).await["error"]["code"], "too_large");
}

#[tokio::test]
async fn old_audio_is_deleted_unless_a_queued_job_names_it() {
    let nats = Nats::jetstream().await;
    let settings = ["jobs.audio_ttl_s=2", "queue.max_depth=1"];
    let (mut worker, jobs) = (Worker::fake(&nats, 0, &settings).await, Jobs::new(nats.client().await));
    let _blocker = ask_later(&jobs.client, hum_request(HANGS));
    worker.holds(1).await;
    jobs.submit("job", json!({"items": [{"object": "named"}]})).await;
    jobs.jetstream.publish("$O.whisperq-audio.C.unfinished", "chunk".into()).await.unwrap().await.unwrap();
    for name in ["named", "forgotten"] {
        jobs.upload(name, &wav(&[9; 4000])).await;
    }
    let mut store = jobs.jetstream.get_stream("OBJ_whisperq-audio").await.unwrap();
    until("one entry and one chunk to be left", async || store.info().await.unwrap().state.messages == 2)
        .await;
    assert!(jobs.has_audio("named").await && !jobs.has_audio("forgotten").await);
    worker.kill();
    let _next = Worker::fake(&nats, 0, &settings).await;
    assert_eq!(jobs.result("job", 0).await["results"][0]["text"], "2000");
    until("the rest to go", async || store.info().await.unwrap().state.messages == 0).await;
}
