//! Every acknowledged job gets its own result, whatever crashes.

use std::time::Duration;

use crate::common::*;

const SETTINGS: [&str; 2] = ["jobs.ack_wait_s=1", "batch.max_size=2"];

/// Sends each job until the stream has acknowledged it.
async fn produce(jobs: &Jobs, lengths: std::ops::Range<usize>) {
    for samples in lengths {
        let attempt =
            async || match jobs.try_submit(&samples.to_string(), pack(&hum_request(samples)), &[]).await {
                // An earlier try arrived, and only its ack was lost.
                Err(error) => error.contains("per subject"),
                Ok(_) => true,
            };
        until("an ack", attempt).await;
    }
}

async fn check(jobs: &Jobs, lengths: std::ops::Range<usize>) {
    for id in lengths.map(|samples| samples.to_string()) {
        let result = jobs.result(&id, 0).await;
        assert!(result["id"] == id && result["text"] == id, "{result}");
    }
    acknowledged(jobs).await;
}

/// Not the same as an empty stream: a 2.9 cluster can keep acknowledged jobs after it loses a node.
async fn acknowledged(jobs: &Jobs) {
    let consumer =
        async || jobs.jetstream.get_stream("whisperq-jobs").await.ok()?.consumer_info("workers").await.ok();
    until("every ack", async || {
        consumer().await.is_some_and(|info| info.num_pending == 0 && info.num_ack_pending == 0)
    })
    .await
}

async fn working(worker: &Worker) {
    until("work", async || worker.metric("queue_depth").await > 0.0).await
}

#[tokio::test]
async fn jobs_survive_killed_and_frozen_workers_and_server_restarts() {
    let mut nats = Nats::jetstream().await;
    let mut workers = [Worker::fake(&nats, 40, &SETTINGS).await, Worker::fake(&nats, 40, &SETTINGS).await];
    let (jobs, rounds) = (Jobs::new(nats.client().await), scaled(3, 20));
    for round in 0..rounds {
        let (first, victim) = (2000 + 50 * round, round % 2);
        produce(&jobs, first..first + 25).await;
        let upset = async {
            match round % 3 {
                0 => {
                    working(&workers[victim]).await;
                    workers[victim].kill();
                    workers[victim] = Worker::fake(&nats, 40, &SETTINGS).await;
                }
                1 => {
                    working(&workers[victim]).await;
                    workers[victim].signal("STOP");
                    jobs.drained().await;
                    workers[victim].signal("CONT");
                }
                _ => nats.restart().await,
            }
        };
        tokio::join!(upset, produce(&jobs, first + 25..first + 50));
    }
    check(&jobs, 2000..2000 + 50 * rounds).await;
}

#[tokio::test]
async fn jobs_acknowledged_after_streams_are_deleted_or_the_store_is_wiped_have_their_results() {
    let mut nats = Nats::jetstream().await;
    let mut workers = [Worker::fake(&nats, 40, &SETTINGS).await, Worker::fake(&nats, 40, &SETTINGS).await];
    let jobs = Jobs::new(nats.client().await);
    let [stream, results, attempts, audio, replies] = Jobs::STREAMS;
    let losses: [&[&str]; 5] = [&[], &[stream], &[results, audio], &[attempts, replies], &Jobs::STREAMS];
    for (round, lost) in losses.into_iter().cycle().take(scaled(3, 20)).enumerate() {
        let (first, slow) = (2000 + 50 * round, format!("slow-{round}"));
        // These hold low sequences on the workers while the stream starts again from 1.
        jobs.submit(&slow, long_hum_request(40)).await;
        produce(&jobs, first..first + 25).await;
        jobs.upload("sound", &wav(&[9; 4000])).await;
        jobs.submit("last", json!({"audio": {"object": "sound"}, "prompt": round.to_string()})).await;
        // Either worker may have taken them all.
        let depth = async || workers[0].metric("queue_depth").await + workers[1].metric("queue_depth").await;
        until("work", async || depth().await > 0.0 || jobs.queued().await == Some(0)).await;
        if lost.is_empty() {
            nats.restart_with(None).await;
        }
        for name in lost {
            jobs.jetstream.delete_stream(name).await.unwrap();
        }
        let was_queued = jobs
            .jetstream
            .get_stream(stream)
            .await
            .ok()
            .filter(|_| !lost.is_empty() && !lost.contains(&stream));
        let was_queued =
            async { was_queued?.get_last_raw_message_by_subject("whisperq.jobs.last").await.ok() }.await;
        if round % 4 == 3 {
            workers[0].kill();
            workers[0] = Worker::fake(&nats, 40, &SETTINGS).await;
        }
        produce(&jobs, first + 25..first + 50).await;
        check(&jobs, first + 25..first + 50).await;
        if let Some(job) = was_queued {
            let result = jobs.result("last", job.sequence).await;
            assert!(result["text"] == "2000" || result["error"]["retryable"] == false, "{result}");
        }
        for name in Jobs::STREAMS {
            until(name, async || jobs.messages(name).await.is_some()).await;
        }
    }
}

#[tokio::test]
async fn a_job_that_crashes_the_engine_gets_one_error_and_harms_no_other() {
    let nats = Nats::jetstream().await;
    let settings = ["jobs.ack_wait_s=1", "batch.max_wait_ms=200", "jobs.max_attempts=3"];
    let (mut worker, jobs) = (Worker::fake(&nats, 0, &settings).await, Jobs::new(nats.client().await));
    worker.signal("TERM");
    worker.ended().await;
    for lengths in [2000..2003, ABORTS..ABORTS + 1, FAILS..FAILS + 1, 2003..2006] {
        produce(&jobs, lengths).await;
    }
    let mut starts = 0;
    until("the stream to drain", async || {
        if worker.has_ended() {
            worker = Worker::spawn_fake(&nats.url(), 0, &settings).await;
            starts += 1;
        }
        jobs.queued().await == Some(0)
    })
    .await;
    check(&jobs, 2000..2006).await;
    let error = &jobs.result(&ABORTS.to_string(), 0).await["error"];
    assert!(
        error["code"] == "internal" && error["retryable"] == false && starts == 4,
        "{error}, {starts} starts"
    );
    assert_eq!(jobs.result(&FAILS.to_string(), 0).await["error"]["message"], "a scripted fault");
}

#[tokio::test]
async fn jobs_survive_a_lost_leader_and_a_worker_that_is_cut_off() {
    let mut nodes = Nats::cluster("no_advertise: true").await;
    let urls: Vec<String> = nodes.iter().map(Nats::url).collect();
    let settings = [SETTINGS[0], SETTINGS[1], "jobs.replicas=3", "jobs.enabled=true"];
    let _steady = Worker::spawn_fake(&urls.join(","), 40, &settings).await.ready().await;
    let (url, switch) = link(vec![nodes[0].port]).await;
    let remote = Worker::spawn_fake(&url, 40, &settings).await.ready().await;
    let options = async_nats::ConnectOptions::new().reconnect_delay_callback(|_| Duration::from_millis(50));
    let jobs = Jobs::new(
        options
            .connect(urls.iter().map(|url| url.parse().unwrap()).collect::<Vec<async_nats::ServerAddr>>())
            .await
            .unwrap(),
    );

    let rounds = scaled(1, 5);
    for first in (0..rounds).map(|round| 2000 + 200 * round) {
        until("the remote worker", async || remote.get("/readyz").await.0 == 200).await;
        produce(&jobs, first..first + 100).await;
        working(&remote).await;
        switch.send(false).unwrap();
        let leader = async || {
            jobs.jetstream.get_stream("whisperq-jobs").await.ok()?.cached_info().cluster.clone()?.leader
        };
        let leader = &mut nodes[eventually("a leader", leader).await[1..].parse::<usize>().unwrap()];
        leader.process.kill();
        produce(&jobs, first + 100..first + 200).await;
        until("the cut to be noticed", async || remote.get("/readyz").await.0 == 503).await;
        leader.restart().await;
        switch.send(true).unwrap();
        acknowledged(&jobs).await;
    }
    check(&jobs, 2000..2000 + 200 * rounds).await;
    remote.holds(0).await;
}
