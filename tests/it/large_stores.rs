//! The sweep and `whisperq jobs` on stores that hold much, or that other clients have written to.

use base64::prelude::*;
use futures_util::StreamExt;

use crate::common::*;

/// In groups, since a stream drops what comes faster than it stores.
async fn store(jobs: &Jobs, messages: impl Iterator<Item = (String, Vec<u8>)>) {
    let publish = async |(subject, body): (String, Vec<u8>)| {
        jobs.jetstream.publish(subject, body.into()).await.unwrap().await.unwrap();
    };
    futures_util::stream::iter(messages).for_each_concurrent(64, publish).await;
}

fn entry(name: &str, fields: &Value) -> (String, Vec<u8>) {
    (format!("$O.whisperq-audio.M.{}", BASE64_URL_SAFE.encode(name)), fields.to_string().into())
}

fn chunk(nuid: &str) -> (String, Vec<u8>) {
    (format!("$O.whisperq-audio.C.{nuid}"), b"sound".into())
}

#[tokio::test]
async fn the_sweep_and_the_list_cross_a_leaf_link_however_much_is_stored() {
    // The subjects of either store do not fit one message. Server 2.9 lets that pass, and later ones cut the link.
    let (count, limit) = (scaled(1500, 100_000), format!("max_payload: {}", scaled(65_536, 1 << 20)));
    let (hub, leaf) = Nats::hub_and_leaf(&limit).await;
    let settings = [AS_WORKER[0], AS_WORKER[1], "nats.jetstream_domain=hub", "jobs.enabled=true"];
    drop(Worker::fake(&leaf, 0, &settings).await);

    let jobs = Jobs::new(hub.client().await);
    let name = |index: usize| format!("{index:036}");
    let result = |index| {
        let fields = json!({"v": 1, "seq": index, "id": name(index), "text": "words"});
        (format!("$KV.whisperq-results.{}", name(index)), pack(&fields))
    };
    let object = |index| {
        let name = name(index);
        [
            chunk(&name),
            entry(
                &name,
                &json!({"name": name, "bucket": "whisperq-audio", "nuid": name, "size": 5, "chunks": 1}),
            ),
        ]
    };
    store(&jobs, (0..count).map(result).chain((0..count).flat_map(object))).await;
    jobs.submit("held", json!({"audio": {"object": name(7)}})).await;

    for user in ["caller:c", "admin:w"] {
        let mut list = command(&[&format!("nats.url=nats://{user}@127.0.0.1:{}", leaf.port), settings[2]]);
        let (worked, output, errors) = run(list.args(["jobs", "list"]));
        assert!(worked && output.lines().count() == count + 2, "{errors}");
    }
    jobs.jetstream.get_stream("whisperq-jobs").await.unwrap().purge().await.unwrap();
    let worker = Worker::fake(&leaf, 0, &[&settings[..], &["jobs.audio_ttl_s=1"]].concat()).await;
    let mut left = 2 * count as u64;
    while left > 0 {
        let fewer = async || jobs.messages("OBJ_whisperq-audio").await.filter(|now| *now < left);
        left = eventually("the sweep to go on", fewer).await;
    }
    let logs = leaf.process.log() + &worker.log();
    assert!(
        !logs.contains("Violation") && !logs.contains("connection closed") && !logs.contains("WARN"),
        "{logs}"
    );
}

#[tokio::test]
async fn an_entry_that_is_loosely_written_or_unreadable_stops_nothing() {
    let (nats, mut worker, jobs) = pool(0, &[]).await;
    let deleted_by_python =
        json!({"nuid": "a", "size": 0, "mtime": "", "chunks": 0, "digest": "", "deleted": true});
    let entries =
        [("python", deleted_by_python), ("text", json!("no entry")), ("odd", json!({"size": "large"}))];
    let url = format!("nats.url={}", nats.url());
    for (name, fields) in &entries {
        jobs.upload(name, &wav(&[9; 4000])).await;
        let request = json!({"audio": {"object": name}});
        assert_eq!(jobs.run(name, request.clone()).await["text"], "2000");
        store(&jobs, [entry(name, fields)].into_iter()).await;
        assert_eq!(jobs.run(name, request).await["error"]["code"], "bad_request");
        let (worked, _, errors) = run(command(&[&url]).args(["jobs", "delete", name]));
        assert!(worked, "{errors}");
    }
    worker.kill();
    store(&jobs, entries.iter().map(|(name, fields)| entry(name, fields))).await;
    jobs.upload("forgotten", b"sound").await;
    let _sweeper = Worker::fake(&nats, 0, &["jobs.audio_ttl_s=1"]).await;
    until("an empty store", async || jobs.messages("OBJ_whisperq-audio").await == Some(0)).await;
}
