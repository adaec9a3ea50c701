//! `priority`, from the request to the engine. The scheduler's own tests have the shares.

use crate::common::*;

#[tokio::test]
async fn a_flood_of_low_requests_leaves_room_and_a_high_one_overtakes_it() {
    let nats = Nats::plain().await;
    let settings =
        ["queue.max_depth=40", "batch.max_size=2", "batch.starvation_s=0", "defaults.priority=low"];
    let (worker, client) = (Worker::fake(&nats, 150, &settings).await, nats.client().await);
    let flood: Vec<_> = (2000..2200).map(|samples| ask_later(&client, hum_request(samples))).collect();
    until("refusals", async || worker.metric("requests_total{outcome=\"busy\"").await > 0.0).await;
    let options = [("Whisperq-Options", r#"{"priority": "High"}"#)];
    assert_eq!(unpack(&send(&client, wav(&[9; 4000]), &options).await.payload)["text"], "2000");
    assert!(worker.metric("queue_depth").await > 10.0);

    let replies = futures_util::future::try_join_all(flood).await.unwrap();
    let (served, refused): (Vec<_>, Vec<_>) = replies.iter().partition(|reply| reply["text"] == reply["id"]);
    assert!(served.len() >= 30, "{}", served.len());
    assert!(refused.iter().all(|reply| reply["error"]["message"].as_str().unwrap().contains("low priority")));
    let wrong = ask(&client, with(hum_request(2000), "priority", "urgent")).await;
    assert_eq!(wrong["error"]["code"], "bad_request");
}
