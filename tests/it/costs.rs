//! Small requests that ask for much.

use std::time::Duration;

use crate::common::*;

/// Gives the reply, and the most megabytes of memory and bytes of temporary files that it added. Other requests
/// must be served meanwhile.
async fn cost(worker: &Worker, jobs: &Jobs, request: Value) -> (Value, f64, u64) {
    ask(&jobs.client, hum_request(2000)).await;
    let (before, reply, mut disk) = (worker.megabytes("VmHWM"), ask_later(&jobs.client, request), 0);
    while !reply.is_finished() {
        disk = disk.max(worker.temporary_bytes());
        let other = ask(&jobs.client, with(hum_request(2000), "timeout_ms", 20_000)).await;
        assert_eq!(other["text"], "2000", "{other}");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
    (reply.await.unwrap(), worker.megabytes("VmHWM") - before, disk)
}

#[tokio::test]
async fn an_odd_sample_rate_on_many_channels_takes_little_memory() {
    let (_nats, worker, jobs) = pool(0, &[]).await;
    let audio =
        json!({"pcm": bin(&[0x20; 256]), "encoding": "mulaw", "sampling_rate": 383_999, "channels": 32});
    jobs.upload("sound", &media::ffmpeg("-f lavfi -i aevalsrc=0.1:s=383975:d=0.5 -f wav")).await;
    for items in [vec![audio; 16], vec![json!({"object": "sound"}); 256]] {
        let (reply, megabytes, _) = cost(&worker, &jobs, json!({"items": items})).await;
        assert!(
            reply["results"][15]["duration"].is_number() && megabytes < 75.0,
            "{megabytes} MB, {}",
            reply["error"]
        );
    }
}

#[tokio::test]
async fn an_object_that_is_named_many_times_is_on_disk_once() {
    let (_nats, worker, jobs) = pool(2, &[]).await;
    let (plain, foreign) = (wav(&vec![9; 900_000]), media::ffmpeg("-f lavfi -i sine=d=28 -c:a wmav2 -f asf"));
    for (file, most) in [(&plain, plain.len()), (&foreign, foreign.len() + 1_000_000)] {
        jobs.upload("sound", file).await;
        let request = json!({"items": vec![json!({"object": "sound", "delete_after": true}); 128]});
        let (reply, megabytes, disk) = cost(&worker, &jobs, request).await;
        assert!(list(&reply["results"]).iter().all(|item| item["duration"].as_f64() > Some(27.0)), "{reply}");
        assert!(
            (file.len()..=most).contains(&(disk as usize)) && megabytes < 150.0,
            "{disk} bytes, {megabytes} MB"
        );
        assert_eq!((worker.temporary_bytes(), jobs.chunks().await), (0, 0));
    }
}

#[tokio::test]
async fn temporary_files_are_limited_for_a_request_and_for_the_worker() {
    let (_nats, worker, jobs) = pool(0, &["limits.max_object_bytes=1MB", "queue.max_temp_bytes=1MB"]).await;
    for name in ["a", "b"] {
        jobs.upload(name, &wav(&vec![9; 600_000])).await;
    }
    let foreign = bin(&media::ffmpeg("-f lavfi -i sine=d=20 -c:a wmav2 -b:a 32k -f asf"));
    for items in [json!([{"object": "a"}, {"object": "b"}]), json!([foreign, foreign])] {
        let results = &ask(&jobs.client, json!({"items": items})).await["results"];
        assert!(
            results[0]["duration"].is_number() && results[1]["error"]["code"] == "too_large",
            "{results}"
        );
    }
    let _blocker = ask_later(&jobs.client, json!({"items": [{"object": "a"}, hum(HANGS)]}));
    until("the first to be fetched", async || worker.temporary_bytes() > 600_000).await;
    let error = &ask(&jobs.client, json!({"audio": {"object": "b"}})).await["error"];
    assert!(
        error["code"] == "busy" && error["message"].as_str().unwrap().contains("max_temp_bytes"),
        "{error}"
    );
}

#[tokio::test]
async fn many_items_with_split_channels_stay_within_the_queues_bytes() {
    let (_nats, worker, jobs) = pool(0, &["queue.max_bytes=50MB"]).await;
    let file = media::ffmpeg("-f lavfi -i aevalsrc=0.1|0.2|0.3|0.4:s=8000:d=35 -frame_size 32768 -f flac");
    let request = json!({"items": vec![bin(&file); 64], "channels": "split", "return_timestamps": false});
    let (reply, megabytes, _) = cost(&worker, &jobs, request).await;
    assert!(
        reply["results"][63]["duration"] == 35.0 && megabytes < 75.0,
        "{megabytes} MB, {}",
        reply["error"]
    );
}

#[tokio::test]
async fn a_prompt_that_sets_off_a_loop_is_dropped() {
    let nats = Nats::plain().await;
    let (worker, client) = (Worker::real(&nats, &[]).await, nats.client().await);
    let request =
        json!({"audio": bin(&fixture("weather.wav")), "language": "en", "prompt": "the ".repeat(300)});
    assert_eq!(words(&ask(&client, request).await["text"]), WEATHER);
    assert!(worker.metric("fallbacks").await <= 2.0 && worker.metric("batches").await == 1.0);
}
