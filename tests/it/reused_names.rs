//! Jobs that use one id and one object's name again: no result may be of other audio.

use std::time::Duration;

use futures_util::StreamExt;

use crate::common::*;

fn naming(delete_after: bool) -> Value {
    json!({"audio": {"object": "sound", "delete_after": delete_after}, "language": "en"})
}

/// The fake engine hears it as its number of samples.
async fn upload(jobs: &Jobs, samples: usize) {
    jobs.upload("sound", &wav(&vec![9; 2 * samples])).await
}

/// An id stays queued for a moment after its result.
async fn submit_when_free(jobs: &Jobs, request: &Value) -> u64 {
    eventually("a free id", async || jobs.try_submit("job", pack(request), &[]).await.ok()).await
}

#[tokio::test]
async fn a_caller_that_uses_its_names_again_at_once_gets_each_recordings_own_transcript() {
    for delay in [Duration::ZERO, Duration::from_millis(5)] {
        let nats = Nats::jetstream().await;
        let url = if delay.is_zero() { nats.url() } else { slow_link(nats.port, delay).await };
        let mut workers = Vec::new();
        for _ in 0..2 {
            workers.push(Worker::spawn_fake(&url, 0, &[]).await.ready().await);
        }
        let jobs = Jobs::new(nats.client().await);
        let mut stored = jobs.client.subscribe("$KV.whisperq-results.job").await.unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        for round in 0..scaled(40, 2000) {
            // The same bytes come twice in a row too.
            let samples = 2000 + round * 2 / 3;
            upload(&jobs, samples).await;
            submit_when_free(&jobs, &naming(true)).await;
            let result = unpack(&stored.next().await.unwrap().payload);
            assert_eq!(result["text"], samples.to_string(), "round {round}: {result}");
            // So that the next upload meets each step of the worker's deletion.
            tokio::time::sleep(delay.mul_f64(6.0 * random.f64())).await;
        }
        jobs.drained().await;
        assert!(!jobs.has_audio("sound").await && jobs.chunks().await == 0);
    }
}

#[tokio::test]
async fn only_a_resend_whose_audio_the_worker_deleted_keeps_its_result() {
    let (_nats, _worker, jobs) = pool(0, &[]).await;
    upload(&jobs, 2000).await;
    for _ in 0..2 {
        assert_eq!(jobs.run("job", naming(true)).await["text"], "2000");
    }
    upload(&jobs, 2001).await;
    jobs.jetstream.delete_stream("OBJ_whisperq-audio").await.unwrap();
    until("a new bucket", async || jobs.messages("OBJ_whisperq-audio").await.is_some()).await;
    assert_eq!(jobs.run("job", naming(true)).await["error"]["code"], "bad_request");

    upload(&jobs, 2002).await;
    assert_eq!(jobs.run("job", naming(false)).await["text"], "2002");
    upload(&jobs, 2003).await;
    jobs.audio().await.delete("sound").await.unwrap();
    assert_eq!(jobs.run("job", naming(false)).await["error"]["code"], "bad_request");
}

/// What the name stands for, as its caller knows it.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Audio {
    Stored(usize),
    /// A job that was told to delete it has transcribed it.
    Used(usize),
    Gone,
}

#[tokio::test]
async fn through_uploads_deletions_lost_buckets_and_crashes_no_result_is_of_other_audio() {
    let run = async |seed: usize| {
        let settings = ["jobs.ack_wait_s=1", "jobs.max_attempts=100"];
        let (nats, mut worker, jobs) = pool(5, &settings).await;
        let (mut random, mut audio) = (fastrand::Rng::with_seed(seed as u64), Audio::Gone);
        for step in 0..scaled(40, 200) {
            if random.u8(..3) > 0 {
                let samples = random.usize(2000..2004);
                upload(&jobs, samples).await;
                audio = Audio::Stored(samples);
            }
            match random.u8(..16) {
                0 | 1 if matches!(audio, Audio::Stored(_)) => {
                    jobs.audio().await.delete("sound").await.unwrap();
                    audio = Audio::Gone;
                }
                kind @ (2 | 3) => {
                    // With its result gone, a job that has not left the stream would rightly run again.
                    jobs.drained().await;
                    let name = ["OBJ_whisperq-audio", "KV_whisperq-results"][kind as usize - 2];
                    let config = jobs.jetstream.get_stream(name).await.unwrap().cached_info().config.clone();
                    // Otherwise the worker would race the test to create the bucket.
                    worker.pause().await;
                    jobs.jetstream.delete_stream(name).await.unwrap();
                    jobs.jetstream.get_or_create_stream(config).await.unwrap();
                    worker.resume();
                    audio = if kind == 2 { Audio::Gone } else { audio };
                }
                _ => {}
            }
            let delete_after = random.u8(..4) > 0;
            let seq = submit_when_free(&jobs, &naming(delete_after)).await;
            if random.u8(..12) == 0 {
                tokio::time::sleep(Duration::from_millis(random.u64(..30))).await;
                worker.kill();
                worker = Worker::fake(&nats, 5, &settings).await;
            }
            let result = jobs.result("job", seq).await;
            let heard = result["text"].as_str().map(|text| text.parse::<usize>().unwrap());
            let is_right = match audio {
                Audio::Stored(samples) => heard == Some(samples),
                Audio::Used(samples) => heard.is_none_or(|heard| heard == samples),
                Audio::Gone => heard.is_none(),
            };
            assert!(is_right, "seed {seed}, step {step}: {result} for {audio:?}");
            if let (Audio::Stored(samples), true) = (audio, delete_after) {
                audio = Audio::Used(samples);
            }
        }
    };
    for seeds in Vec::from_iter(0..scaled(3, 24)).chunks(3) {
        futures_util::future::join_all(seeds.iter().copied().map(run)).await;
    }
}

#[tokio::test]
async fn without_a_worker_collect_tells_a_queued_id_and_an_unknown_one_from_a_finished_one() {
    let (nats, mut worker, jobs) = pool(0, &[]).await;
    for id in ["done", "again"] {
        jobs.run(id, hum_request(2000)).await;
    }
    worker.kill();
    jobs.submit("again", hum_request(2001)).await;
    let collect = |arguments: &[&str]| {
        let mut command = command(&[&format!("nats.url={}", nats.url())]);
        command.arg("collect").args(arguments);
        command
    };
    assert_eq!(run(&mut collect(&["done"])).1, "2000\n");
    assert!(run(&mut collect(&["again", "--no-wait"])).2.contains("has not finished"));
    assert!(run(&mut collect(&["mistyped"])).2.contains("there is no job mistyped"));

    let folder = tempfile::tempdir().unwrap();
    let mut waiting = Process::spawn(collect(&["again", "-o"]).arg(folder.path()));
    waiting.logs("no worker is running").await;
    let _next = Worker::fake(&nats, 0, &[]).await;
    assert!(waiting.ended().await.success());
    assert_eq!(std::fs::read_to_string(folder.path().join("again.txt")).unwrap(), "2001\n");
}

#[tokio::test]
async fn cancelling_leaves_a_later_upload_under_the_same_name() {
    let (_nats, worker, jobs) = pool(0, &[NEVER_RUNS]).await;
    upload(&jobs, 2000).await;
    let request = ask_later(&jobs.client, with(naming(true), "id", "request"));
    let seq = jobs.submit("job", naming(true)).await;
    worker.holds(2).await;
    upload(&jobs, 2001).await;
    for id in ["request", "job"] {
        assert_eq!(cancel(&jobs.client, id).await["cancelled"], true);
    }
    assert_eq!(request.await.unwrap()["error"], jobs.result("job", seq).await["error"]);
    jobs.drained().await;
    assert!(jobs.has_audio("sound").await);
}
