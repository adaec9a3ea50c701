//! Work that nobody waits for stops.

use futures_util::{FutureExt, StreamExt};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use whisperq::client::{Client, Job, Options};
use whisperq::protocol::ErrorCode;

use crate::common::*;

async fn is_cancelled(client: &async_nats::Client, id: &str) -> bool {
    let answer = cancel(client, id).await;
    assert_eq!(answer["id"], id);
    answer["cancelled"].as_bool().unwrap()
}

/// An hour in 3.6 MB.
fn hour() -> Vec<u8> {
    media::ffmpeg("-f lavfi -i aevalsrc=0.1:s=1000:d=3600 -c:a pcm_u8 -f wav")
}

async fn leaves_nothing(worker: &Worker, jobs: &Jobs) {
    worker.holds(0).await;
    until("the files to go", async || worker.temporary_bytes() == 0 && jobs.chunks().await == 0).await;
    // The engine goes straight to the next request.
    let before = worker.metric("batches").await;
    assert_eq!(ask(&jobs.client, hum_request(2000)).await["text"], "2000");
    assert_eq!(worker.metric("batches").await, before + 1.0);
}

#[tokio::test]
async fn all_requests_of_an_id_are_cancelled_wherever_they_are_and_no_others() {
    let nats = Nats::plain().await;
    let workers = [Worker::fake(&nats, 0, &[NEVER_RUNS]).await, Worker::fake(&nats, 0, &[NEVER_RUNS]).await];
    let client = nats.client().await;
    let other = ask_later(&client, with(hum_request(2000), "id", "other"));
    let mut pending = Vec::new();
    let depths = async || [workers[0].metric("queue_depth").await, workers[1].metric("queue_depth").await];
    while depths().await.iter().any(|depth| *depth < 2.0) {
        pending.push(ask_later(&client, json!({"audio": hum(2000), "parameters": {"id": "a"}})));
        until("admission", async || depths().await.iter().sum::<f64>() == 1.0 + pending.len() as f64).await;
    }
    let mut answers = client.subscribe("_INBOX.mine").await.unwrap();
    let json = headers(&[("Accept", "application/json")]);
    client.publish_with_reply_and_headers("whisperq.cancel.a", "_INBOX.mine", json, "".into()).await.unwrap();
    assert_eq!(&answers.next().await.unwrap().payload[..], br#"{"id":"a","cancelled":true}"#);
    for reply in pending {
        let reply = reply.await.unwrap();
        assert!(
            reply["id"] == "a"
                && reply["error"]["code"] == "cancelled"
                && reply["error"]["retryable"] == false
        );
    }
    assert!(!is_cancelled(&client, "a").await && answers.next().now_or_never().is_none());
    assert_eq!(cancel(&client, "a.b").await["error"]["code"], "bad_request");

    let again = tokio::spawn({
        let client = client.clone();
        async move { send(&client, pack(&with(hum_request(2000), "id", "a")), &[]).await }
    });
    until("admission", async || depths().await.iter().sum::<f64>() == 2.0).await;
    client.publish("whisperq.cancel.a", "".into()).await.unwrap();
    assert_eq!(again.await.unwrap().headers.unwrap().get("Nats-Service-Error-Code").unwrap().as_str(), "499");
    assert!(!other.is_finished());
}

#[tokio::test]
async fn a_job_is_cancelled_whether_it_runs_or_is_queued_and_its_id_is_free_again() {
    let (nats, worker, jobs) = pool(1000, &["queue.max_depth=1"]).await;
    let client = Client::connect(&nats.url()).await.unwrap();
    let file = hour();
    let mut announced = jobs.client.subscribe("_INBOX.mine").await.unwrap();
    let mut options = Options::default();
    options.headers.push(("Whisperq-Reply-To".into(), "_INBOX.mine".into()));
    let mut submitted = Vec::new();
    for id in ["running", "queued"] {
        options.id = Some(id.into());
        submitted.push(client.submit(&file[..], &options).await.unwrap());
        jobs.reaches(id, id).await;
    }
    until("the engine", async || worker.metric("batches").await > 0.0).await;
    let mut without_jobs = Worker::fake(&nats, 0, &["jobs.enabled=false"]).await;
    for Job { id, seq, .. } in submitted.iter().rev() {
        assert!(is_cancelled(&jobs.client, id).await);
        assert_eq!(jobs.status(id).await, json!({"id": id, "seq": seq, "state": "failed"}));
        let stored = jobs.stored(id).await.unwrap();
        assert!(stored["error"]["code"] == "cancelled" && stored["error"]["retryable"] == false, "{stored}");
        assert_eq!(unpack(&announced.next().await.unwrap().payload), stored);
    }
    let waited = client.wait(&submitted[0]).await;
    assert!(
        matches!(waited, Err(whisperq::client::Error::Refused(error)) if error.code == ErrorCode::Cancelled)
    );
    jobs.drained().await;
    without_jobs.signal("TERM");
    without_jobs.ended().await;
    leaves_nothing(&worker, &jobs).await;
    assert_eq!(jobs.run("queued", hum_request(2000)).await["text"], "2000");
    assert!(!is_cancelled(&jobs.client, "queued").await && announced.next().now_or_never().is_none());
    assert_eq!(jobs.status("queued").await["state"], "done");
}

#[tokio::test]
async fn a_dropped_future_cancels_its_own_request_and_not_a_job_of_the_same_id() {
    let (nats, worker, jobs) = pool(0, &[NEVER_RUNS, "batch.max_size=1000"]).await;
    let client = Client::connect(&nats.url()).await.unwrap();
    let mut options = Options::default();
    options.id = Some("a".into());
    let small = fixture("weather.wav");
    let large = wav(&vec![9; 2_000_000]);
    let job = client.submit(&small[..], &options).await.unwrap();
    tokio::select! {
        _ = client.transcribe(&large[..], &options) => unreachable!(),
        _ = client.wait(&job) => unreachable!(),
        () = until("its file", async || worker.temporary_bytes() > 2_000_000) => {}
    }
    until("the cancellation", async || worker.metric("requests_total{outcome=\"cancelled\"").await == 1.0)
        .await;
    until("the files to go", async || worker.temporary_bytes() == 0 && jobs.chunks().await == 0).await;
    jobs.reaches("a", "running").await;
}

#[tokio::test]
async fn ctrl_c_cancels_what_transcribe_has_sent() {
    let (nats, worker, jobs) = pool(1000, &[]).await;
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, hour()).unwrap();
    let mut caller =
        Process::spawn(command(&[&format!("nats.url={}", nats.url())]).arg("transcribe").arg(file.path()));
    until("the engine", async || worker.metric("batches").await > 0.0).await;
    caller.signal("INT");
    assert_eq!(caller.ended().await.code(), Some(130));
    leaves_nothing(&worker, &jobs).await;
}

#[tokio::test]
async fn an_upload_that_overflows_fails_or_is_dropped_leaves_no_chunks() {
    let (nats, _worker, jobs) =
        pool(0, &["jobs.objects_max_bytes=3MB", "jobs.max_count=1", "queue.max_depth=1"]).await;
    let client = Client::connect(&nats.url()).await.unwrap();
    let options = Options::default();
    let fits = wav(&vec![9; 2_000_000]);
    let overflows = wav(&vec![9; 4_000_000]);
    let error = client.transcribe(&overflows[..], &options).await.unwrap_err().to_string();
    assert!(error.contains("jobs.objects_max_bytes") && jobs.chunks().await == 0, "{error}");
    assert_eq!(client.transcribe(&fits[..], &options).await.unwrap().duration, 62.5);

    let folder = tokio::fs::File::open("/").await.unwrap();
    let unreadable = client.submit(fits.as_slice().chain(folder), &options).await;
    assert!(matches!(unreadable, Err(whisperq::client::Error::Io(_))) && jobs.chunks().await == 0);

    let (mut writer, stalling) = tokio::io::duplex(fits.len());
    writer.write_all(&fits).await.unwrap();
    tokio::select! {
        _ = client.submit(stalling, &options) => unreachable!(),
        () = until("some chunks", async || jobs.chunks().await > 2) => {}
    }
    until("the chunks to go", async || jobs.chunks().await == 0).await;

    jobs.submit("filling", hum_request(HANGS)).await;
    assert!(client.submit(&fits[..], &options).await.is_err() && jobs.chunks().await == 0);
}
