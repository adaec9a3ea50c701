//! Jobs when the storage under them fails: streams that go, buckets and folders that fill, replicas that lag.

use std::process::Command;

use async_nats::jetstream::{consumer, stream};

use crate::common::*;

/// Recreates the job stream as an operator would. The worker is paused, or it would race the test to create it.
async fn recreate_stream(worker: &Worker, jobs: &Jobs) {
    worker.pause().await;
    let stream = jobs.jetstream.get_stream("whisperq-jobs").await.unwrap();
    let consumer: consumer::Config = stream.consumer_info("workers").await.unwrap().config;
    jobs.jetstream.delete_stream("whisperq-jobs").await.unwrap();
    let stream = jobs.jetstream.get_or_create_stream(stream.cached_info().config.clone()).await.unwrap();
    stream.get_or_create_consumer("workers", consumer).await.unwrap();
    worker.resume();
}

#[tokio::test]
async fn a_job_of_a_deleted_stream_neither_hides_nor_removes_a_new_one_of_its_sequence() {
    // With one place, the new job is not delivered before the old one ends.
    for depth in ["queue.max_depth=8", "queue.max_depth=1"] {
        let (_nats, worker, jobs) = pool(40, &[depth]).await;
        let seq = jobs.submit("old", long_hum_request(70)).await;
        jobs.reaches("old", "running").await;
        recreate_stream(&worker, &jobs).await;
        assert_eq!(jobs.submit("new", hum_request(2000)).await, seq);
        jobs.result("old", 0).await;
        jobs.drained().await;
        assert_eq!(jobs.stored("new").await.expect("the job was lost")["text"], "2000");
    }
}

#[tokio::test]
async fn a_job_of_a_deleted_stream_does_not_replace_the_result_of_a_later_one() {
    let (_nats, worker, jobs) = pool(40, &[]).await;
    jobs.run("first", hum_request(2000)).await;
    jobs.submit("a", long_hum_request(90)).await;
    jobs.reaches("a", "running").await;
    recreate_stream(&worker, &jobs).await;
    jobs.run("a", hum_request(2001)).await;
    until("the old job to end", async || worker.metric("requests").await == 3.0).await;
    jobs.run("last", hum_request(2000)).await;
    assert_eq!(jobs.stored("a").await.unwrap()["text"], "2001");
}

#[tokio::test]
async fn deleted_buckets_come_back_unprompted_also_on_a_worker_that_is_full_or_takes_no_jobs() {
    let check = async |setting: &str, buckets: &[&str]| {
        let (_nats, worker, jobs) = pool(0, &[setting]).await;
        let _blocker = ask_later(&jobs.client, hum_request(HANGS));
        worker.holds(1).await;
        for bucket in buckets {
            jobs.jetstream.delete_stream(bucket).await.unwrap();
        }
        for bucket in buckets {
            until(bucket, async || jobs.messages(bucket).await.is_some()).await;
        }
    };
    tokio::join!(
        check("queue.max_depth=9", &Jobs::STREAMS[1..]),
        check("queue.max_depth=1", &Jobs::STREAMS),
        check("jobs.enabled=false", &Jobs::STREAMS[3..]),
    );
}

#[tokio::test]
async fn a_bucket_that_cannot_be_made_anew_stops_no_job_that_does_not_need_it() {
    let (_nats, mut worker, jobs) = pool(0, &[]).await;
    // The worker checks its storage just after start-up, and could create the bucket while the test creates `other`.
    // Server 2.15 accepts two streams with overlapping subjects if they are created at the same moment.
    worker.pause().await;
    jobs.jetstream.delete_stream("OBJ_whisperq-replies").await.unwrap();
    let subjects = vec!["$O.whisperq-replies.>".into()];
    jobs.jetstream
        .create_stream(stream::Config { name: "other".into(), subjects, ..Default::default() })
        .await
        .unwrap();
    worker.resume();
    worker.logs("cannot prepare JetStream").await;
    assert_eq!(jobs.run("a", hum_request(2000)).await["text"], "2000");
}

#[tokio::test]
async fn attempt_records_go_with_their_jobs_and_a_full_bucket_stalls_nothing() {
    let (_nats, _worker, jobs) = pool(0, &["jobs.results_max_bytes=20KB"]).await;
    let attempts = jobs.jetstream.get_key_value("whisperq-attempts").await.unwrap();
    jobs.run("a", hum_request(2000)).await;
    until("the record to go", async || attempts.entry("a").await.unwrap().is_none()).await;

    let record = pack(&json!({"v": 1, "seq": 1, "queued_at_us": 1, "count": 1, "worker": "gone"}));
    for index in 0..1000 {
        if attempts.put(format!("finished-{index}"), record.clone().into()).await.is_err() {
            return assert_eq!(jobs.run("b", hum_request(2001)).await["text"], "2001");
        }
    }
    panic!("the bucket did not fill");
}

#[tokio::test]
async fn a_job_that_is_given_up_is_not_retryable() {
    let (_nats, _worker, jobs) = pool(0, &["jobs.max_attempts=2"]).await;
    jobs.upload("sound", &wav(&[9; 4000])).await;
    let store = jobs.jetstream.get_stream("OBJ_whisperq-audio").await.unwrap();
    store.purge().filter("$O.whisperq-audio.C.>").await.unwrap();
    let error = &jobs.run("a", json!({"audio": {"object": "sound"}})).await["error"];
    assert!(error["code"] == "internal" && error["retryable"] == false, "{error}");
    assert!(error["message"].as_str().unwrap().contains("upload it again"));
    let results = &jobs.run("b", json!({"items": [hum(2000), hum(FAILS)]})).await["results"];
    assert_eq!((&results[0]["text"], &results[1]["error"]["retryable"]), (&json!("2000"), &json!(false)));
}

#[tokio::test]
async fn a_worker_whose_temporary_folder_is_missing_or_full_is_unready_and_costs_a_job_no_attempt() {
    let settings = ["jobs.max_attempts=2"];
    let mut missing = command(&settings);
    missing.env("TMPDIR", "/no/such/folder");
    // Writes past this size fail as they do on a full disk.
    let mut full = Command::new("bash");
    full.args(["-c", "trap '' XFSZ; ulimit -f 100; exec \"$@\"", "-"])
        .arg(missing.get_program())
        .args(missing.get_args());
    let check = async |mut broken: Command| {
        let nats = Nats::jetstream().await;
        let mut worker = Worker::spawn_fake_of(&nats.url(), 0, &mut broken).await.ready().await;
        let (status, cause) = worker.get("/readyz").await;
        assert!(status == 503 && cause.contains("temporary folder"), "{cause}");
        let jobs = Jobs::new(nats.client().await);
        jobs.upload("sound", &wav(&[9; 200_000])).await;
        let foreign = media::ffmpeg("-f lavfi -i sine=d=9 -c:a wmav2 -f asf");
        jobs.submit("object", json!({"items": [hum(2000), {"object": "sound"}]})).await;
        jobs.submit("foreign", json!({"audio": bin(&foreign)})).await;
        assert_eq!(ask(&jobs.client, json!({"audio": {"object": "sound"}})).await["error"]["code"], "busy");
        until("more returns than attempts", async || worker.metric("naks").await >= 6.0).await;
        assert_eq!(jobs.queued().await, Some(2));
        worker.signal("TERM");
        worker.ended().await;

        let _sound = Worker::fake(&nats, 0, &settings).await;
        assert_eq!(jobs.result("object", 0).await["results"][1]["text"], "100000");
        assert!(jobs.result("foreign", 0).await["duration"].as_f64() > Some(8.0));
    };
    tokio::join!(check(missing), check(full));
}

#[tokio::test]
async fn audio_is_found_although_the_workers_own_node_is_behind() {
    let nodes = Nats::cluster("no_advertise: true").await;
    let _worker = Worker::fake(&nodes[0], 0, &["jobs.replicas=3", "jobs.enabled=true"]).await;
    let jobs = Jobs::new(nodes[1].client().await);
    // So that the others need no election while it is paused.
    let consumer = (
        "CONSUMER.INFO.whisperq-jobs.workers".into(),
        "CONSUMER.LEADER.STEPDOWN.whisperq-jobs.workers".into(),
    );
    let streams =
        Jobs::STREAMS.map(|name| (format!("STREAM.INFO.{name}"), format!("STREAM.LEADER.STEPDOWN.{name}")));
    for (info, step_down) in streams.into_iter().chain([consumer]) {
        let call = async |subject: &String| {
            jobs.jetstream.request::<_, _, Value>(subject.clone(), &json!({})).await.ok()
        };
        until("another leader", async || {
            let leader = call(&info).await.unwrap_or_default()["cluster"]["leader"].take();
            if leader == "n0" {
                call(&step_down).await;
            }
            leader.is_string() && leader != "n0"
        })
        .await;
    }
    let padding = vec![0; 2 << 20];
    for round in 0..scaled(6, 200) {
        let lengths = 2000 + 10 * round..2010 + 10 * round;
        nodes[0].process.pause().await;
        for samples in lengths.clone() {
            let filler = if samples == lengths.start { &padding[..] } else { &[] };
            put(&jobs, &samples.to_string(), &[&wav(&vec![9; 2 * samples]), filler].concat()).await;
        }
        for id in lengths.clone().rev().map(|samples| samples.to_string()) {
            jobs.submit(&id, json!({"audio": {"object": id, "delete_after": true}})).await;
        }
        nodes[0].process.resume();
        for id in lengths.map(|samples| samples.to_string()) {
            let result = jobs.result(&id, 0).await;
            assert!(result["duration"].is_number(), "{result}");
        }
    }
}

/// The client's own first asks for the object, perhaps of the node that is paused.
async fn put(jobs: &Jobs, name: &str, file: &[u8]) {
    use base64::prelude::*;
    let publish = async |subject: String, body: Vec<u8>| {
        jobs.jetstream.publish(subject, body.into()).await.unwrap().await.unwrap()
    };
    for chunk in file.chunks(16 << 10) {
        publish(format!("$O.whisperq-audio.C.{name}"), chunk.into()).await;
    }
    let size = file.len();
    let chunks = file.len().div_ceil(16 << 10);
    let entry =
        json!({"name": name, "bucket": "whisperq-audio", "nuid": name, "size": size, "chunks": chunks});
    publish(format!("$O.whisperq-audio.M.{}", BASE64_URL_SAFE.encode(name)), entry.to_string().into()).await;
}
