//! `whisperq jobs`, with the shipped permissions.

use async_nats::ConnectOptions;

use crate::common::*;

struct Pool {
    nats: Nats,
    jobs: Jobs,
}

impl Pool {
    /// The test itself is a user who may do anything.
    async fn start() -> Self {
        let users = PERMISSIONS.replace("users: [", "users: [{ user: test, password: t }\n");
        let nats = Nats::guarded(&format!("max_payload: 20000\n{users}")).await;
        let client = ConnectOptions::with_user_and_password("test".into(), "t".into()).connect(nats.url());
        Self { jobs: Jobs::new(client.await.unwrap()), nats }
    }

    async fn worker(&self, settings: &[&str]) -> Worker {
        Worker::fake(&self.nats, 1, &[&AS_WORKER, settings].concat()).await
    }

    fn run(&self, user: &str, arguments: &str) -> (bool, String, String) {
        let password = if user == "caller" { "c" } else { "w" };
        let url = format!("nats.url=nats://{user}:{password}@127.0.0.1:{}", self.nats.port);
        run(command(&[&url]).arg("jobs").args(arguments.split(' ')))
    }

    fn json(&self, user: &str, arguments: &str) -> Value {
        let (_, output, errors) = self.run(user, &format!("{arguments} --json"));
        serde_json::from_str(&output).unwrap_or_else(|_| panic!("{output}{errors}"))
    }

    fn states(&self) -> Vec<String> {
        let state =
            |job: &Value| format!("{} {}", job["id"].as_str().unwrap(), job["state"].as_str().unwrap());
        list(&self.json("caller", "list")).iter().map(state).collect()
    }
}

fn naming(object: &str, delete_after: bool) -> Value {
    json!({"audio": {"object": object, "delete_after": delete_after}})
}

#[tokio::test]
async fn jobs_are_listed_shown_and_withdrawn_with_or_without_a_worker() {
    let pool = Pool::start().await;
    assert!(pool.run("caller", "list").2.contains("whisperq serve"));
    let mut worker = pool.worker(&[]).await;
    let jobs = &pool.jobs;
    jobs.run("good", hum_request(2000)).await;
    jobs.run("bad", json!({"audio": bin(b"text")})).await;
    worker.signal("TERM");
    worker.ended().await;
    jobs.upload("sound", &fixture("weather.wav")).await;
    jobs.submit("unwanted", naming("sound", true)).await;
    jobs.submit("held", hum_request(2001)).await;
    assert_eq!(pool.states(), ["good done", "bad failed", "unwanted queued", "held queued"]);
    let listed = pool.run("caller", "list --state FAILED").1;
    assert!(listed.lines().count() == 2 && listed.contains("bad_audio"), "{listed}");
    assert!(pool.json("caller", "show good")["result"]["text"].as_str().unwrap().contains("2000"));
    assert!(pool.run("caller", "show held").1.contains("queued"));
    assert!(pool.run("caller", "show absent").2.contains("no such job"));
    assert!(pool.run("admin", "delete held").2.contains("not finished"));

    let (worked, _, errors) = pool.run("caller", "cancel unwanted");
    assert!(
        !worked && errors.contains("permission for the subject $KV.whisperq-results.unwanted"),
        "{errors}"
    );
    assert_eq!(pool.json("admin", "cancel unwanted")["cancelled"], true);
    assert!(jobs.queued().await == Some(1) && !jobs.has_audio("sound").await);

    let worker = pool.worker(&[NEVER_RUNS]).await;
    jobs.reaches("held", "running").await;
    assert_eq!(jobs.status("unwanted").await["state"], "failed");
    assert_eq!(pool.states()[2..], ["unwanted failed", "held running"]);
    // Neither a request nor a job that no worker can be told of is reported as cancelled.
    let request = ask_later(&jobs.client, with(hum_request(2002), "id", "request"));
    jobs.submit("with.dots", hum_request(2003)).await;
    worker.holds(3).await;
    assert!(pool.run("admin", "cancel request with.dots").2.contains("2 of 2") && !request.is_finished());
    let (worked, output, errors) = pool.run("caller", "cancel held good");
    assert!(
        !worked && output == "held: cancelled\n" && errors.contains("good: the job has finished"),
        "{errors}"
    );
    assert_eq!(pool.json("caller", "show held")["error"]["code"], "cancelled");
}

#[tokio::test]
async fn deleting_a_job_takes_its_transcript_and_its_audio() {
    let pool = Pool::start().await;
    let mut worker = pool.worker(&[]).await;
    let jobs = &pool.jobs;
    jobs.upload("damaged", b"text").await;
    for name in ["kept", "shared"] {
        jobs.upload(name, &fixture("weather.wav")).await;
    }
    assert_eq!(jobs.run("failed", naming("damaged", true)).await["error"]["code"], "bad_audio");
    let many = json!({"items": vec![naming("kept", false)["audio"].clone(); 100]});
    assert!(jobs.run("large", many).await["object"].is_string());
    jobs.run("first", naming("shared", false)).await;
    worker.signal("TERM");
    worker.ended().await;
    jobs.submit("second", naming("shared", false)).await;
    assert_eq!(list(&pool.json("caller", "show large")["result"]["results"]).len(), 100);

    let (worked, _, errors) = pool.run("caller", "delete failed");
    assert!(!worked && errors.contains("lacks permission for the subject $JS.API."), "{errors}");
    assert!(jobs.has_audio("damaged").await);
    let (worked, output, errors) = pool.run("admin", "delete failed large first");
    assert!(worked && output.contains("first: deleted; its audio stays"), "{output}{errors}");
    assert_eq!(pool.states(), ["second queued"]);
    assert!(
        !jobs.has_audio("damaged").await && !jobs.has_audio("kept").await && jobs.has_audio("shared").await
    );
    // What is left of the large reply is the entry that says that it was deleted.
    assert_eq!(jobs.messages("OBJ_whisperq-replies").await, Some(1));
    assert_eq!(jobs.messages("KV_whisperq-results").await, Some(0));
    assert_eq!(pool.json("admin", "delete first")["deleted"], false);

    assert!(pool.run("admin", "cancel second").0 && pool.run("admin", "delete second").0);
    assert_eq!(jobs.chunks().await, 0);
}
