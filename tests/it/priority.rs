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

#[tokio::test]
async fn low_priority_gets_its_share_beside_a_flood_whichever_limit_is_full() {
    for limit in ["queue.max_depth=24", "queue.max_bytes=3MB", "queue.max_temp_bytes=500KB"] {
        let (_nats, _worker, jobs) = pool(8, &[limit, "batch.max_size=4"]).await;
        jobs.upload("sound", &wav(&[9; 20_000])).await;
        let served = std::cell::RefCell::new(Vec::new());
        let call = async |priority: &'static str| {
            while served.borrow().len() < scaled(500, 3000) {
                let request = json!({"audio": {"object": "sound"}, "language": "en", "priority": priority});
                match ask(&jobs.client, request).await["error"]["message"].as_str() {
                    None => served.borrow_mut().push(priority),
                    Some(message) => {
                        assert!(message.contains(limit.split('=').next().unwrap()), "{message}");
                        tokio::time::sleep(std::time::Duration::from_millis(fastrand::u64(20..60))).await;
                    }
                }
            }
        };
        let callers = [("high", 30), ("normal", 30), ("low", 4)];
        futures_util::future::join_all(
            callers.iter().flat_map(|(name, count)| (0..*count).map(|_| call(name))),
        )
        .await;
        let served = served.take();
        let share = served.iter().filter(|priority| **priority == "low").count() as f64 / served.len() as f64;
        println!("{limit}: {share:.3}");
        assert!(share >= 0.08, "{limit}: {share}");
    }
}
