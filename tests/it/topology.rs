//! NATS as it is run: leaf nodes, WebSockets, load balancers, private inboxes and accounts with limits.

use crate::common::*;

/// `whisperq transcribe`, and a job through `--submit` and `collect`, with a file that needs the object store.
async fn check_commands(settings: &[&str]) {
    let file = tempfile::NamedTempFile::new().unwrap();
    // The second just fits a message.
    for (bytes, seconds) in [(3_200_000, 100.0), (1_040_000, 32.5)] {
        std::fs::write(&file, wav(&vec![9; bytes])).unwrap();
        let whisperq = async |arguments: &[&str]| {
            let mut command = command(settings);
            command.args(arguments);
            let (worked, output, errors) =
                tokio::task::spawn_blocking(move || run(&mut command)).await.unwrap();
            assert!(worked, "{errors}");
            output
        };
        let path = file.path().to_str().unwrap();
        let job = whisperq(&["transcribe", "--submit", path]).await;
        for arguments in
            [["collect", "-fjson", job.split('\t').next().unwrap()], ["transcribe", "-fjson", path]]
        {
            assert_eq!(
                serde_json::from_str::<Value>(&whisperq(&arguments).await).unwrap()["duration"],
                seconds
            );
        }
    }
}

#[tokio::test]
async fn workers_and_callers_on_a_leaf_node_use_the_hubs_domain() {
    let (hub, leaf) = Nats::hub_and_leaf("").await;
    let settings = ["nats.jetstream_domain=hub", "jobs.enabled=true", "jobs.audio_ttl_s=600"];
    let worker = Worker::fake(&leaf, 200, &[&settings[..], &AS_WORKER].concat()).await;
    let url = format!("nats.url=nats://caller:c@127.0.0.1:{}", leaf.port);
    check_commands(&[&url, settings[0]]).await;

    let jobs = Jobs::new(hub.client().await);
    let seq = jobs
        .try_submit("large", wav(&vec![9; 1_000_000]), &[("Whisperq-Options", r#"{"chunk_length_s": 1}"#)])
        .await;
    jobs.reaches("large", "running").await;
    assert_eq!(cancel(&jobs.client, "large").await["cancelled"], true);
    assert_eq!(jobs.result("large", seq.unwrap()).await["error"]["code"], "cancelled");
    jobs.drained().await;
    let logs = leaf.process.log() + &worker.log();
    assert!(
        !logs.contains("Violation") && !logs.contains("connection closed") && !logs.contains("WARN"),
        "{logs}"
    );
}

#[tokio::test]
async fn a_websocket_url_serves_workers_and_callers() {
    let port = free_port();
    let _nats =
        Nats::start(&format!("jetstream {{}}\nwebsocket {{ listen: \"127.0.0.1:{port}\", no_tls: true }}"))
            .await;
    let url = format!("ws://127.0.0.1:{port}");
    let _worker = Worker::spawn_fake(&url, 0, &[]).await.ready().await;
    check_commands(&[&format!("nats.url={url}")]).await;
}

#[tokio::test]
async fn an_inbox_prefix_is_used_in_place_of_the_usual_one() {
    let permissions =
        PERMISSIONS.replace("_INBOX.>", "mine.>").replacen("subscribe: [", "subscribe: [\"mine.>\",", 1);
    let nats = Nats::guarded(&permissions).await;
    let worker = Worker::fake(&nats, 0, &[AS_WORKER[0], AS_WORKER[1], "nats.inbox_prefix=mine"]).await;
    check_commands(&[
        &format!("nats.url=nats://caller:c@127.0.0.1:{}", nats.port),
        "nats.inbox_prefix=mine.",
    ])
    .await;
    assert!(!nats.process.log().contains("Violation") && !worker.log().contains("WARN"), "{}", worker.log());
}

#[tokio::test]
async fn an_account_that_requires_sizes_and_caps_consumers_is_served_or_told_what_to_set() {
    let limits = "max_file: 100MB, max_consumers: 1, max_bytes_required: true";
    let account =
        format!("accounts {{ A {{ jetstream: {{ {limits} }}, users: [{{ user: a, password: a }}] }} }}");
    let nats = Nats::start(&format!("jetstream {{}}\n{account}\nno_auth_user: a")).await;
    let sizes = ["jobs.max_bytes=10MB", "jobs.results_max_bytes=10MB", "jobs.objects_max_bytes=10MB"];
    for (settings, advice) in [
        (&[][..], "jobs.results_max_bytes"),
        (&["jobs.objects_max_bytes=1GB"], "lower jobs.objects_max_bytes"),
    ] {
        let mut worker = Worker::spawn_fake(&nats.url(), 0, settings).await;
        assert!(worker.logs("cannot prepare JetStream").await.contains(advice), "{}", worker.log());
    }
    let _worker = Worker::fake(&nats, 0, &sizes).await;
    check_commands(&[&format!("nats.url={}", nats.url())]).await;
}

#[tokio::test]
async fn a_worker_that_knows_one_address_moves_through_it_when_its_server_is_in_lame_duck_mode() {
    let nodes = Nats::cluster("no_advertise: true").await;
    let (url, _switch) = link(nodes.iter().map(|node| node.port).collect()).await;
    let worker = Worker::spawn_fake(&url, 0, &["jobs.replicas=3", "jobs.enabled=true"]).await.ready().await;
    nodes[0].process.signal("USR2");
    until("a new connection", async || worker.log().matches("connected to NATS").count() == 2).await;
    assert!(
        !nodes[0].process.log().contains("Closing existing clients"),
        "the worker waited to be thrown out"
    );
    let client = nodes[1].client().await;
    assert_eq!(
        worker.log().contains("needs NATS server 2.10"),
        client.server_info().version.starts_with("2.9.")
    );
    let request = async || client.request("whisperq.transcribe", pack(&hum_request(2001)).into()).await.ok();
    assert_eq!(unpack(&eventually("an answer", request).await.payload)["text"], "2001");
}

#[tokio::test]
async fn a_worker_stays_with_its_only_server_in_lame_duck_mode_and_answers() {
    let nats = Nats::plain().await;
    let (mut worker, client) =
        (Worker::fake(&nats, 0, &["batch.max_wait_ms=2000"]).await, nats.client().await);
    let pending = ask_later(&client, hum_request(2000));
    worker.holds(1).await;
    nats.process.signal("USR2");
    worker.logs("lame-duck").await;
    assert_eq!(pending.await.unwrap()["text"], "2000");
}

#[tokio::test]
async fn the_gateway_notices_a_dead_connection_and_answers_what_was_waiting() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    let nats = Nats::plain().await;
    let (worker, (url, switch)) = (Worker::fake(&nats, 0, &[NEVER_RUNS]).await, link(vec![nats.port]).await);
    let mut gateway =
        Process::spawn(command(&[&format!("nats.url={url}"), "gateway.listen=127.0.0.1:0"]).arg("gateway"));
    let address = gateway.logs("listening for HTTP address=").await;
    until("readiness", async || get(&address, "/readyz").await.0 == 200).await;
    let (mut socket, file) = (tokio::net::TcpStream::connect(&address).await.unwrap(), wav(&[9; 4000]));
    let head = format!("POST / HTTP/1.0\r\nContent-Length: {}\r\n\r\n", file.len());
    socket.write_all(&[head.as_bytes(), &file].concat()).await.unwrap();
    worker.holds(1).await;

    switch.send(false).unwrap();
    let mut response = String::new();
    tokio::time::timeout(PATIENCE / 4, socket.read_to_string(&mut response)).await.unwrap().unwrap();
    assert!(response.contains(" 503 ") && get(&address, "/readyz").await.0 == 503, "{response}");
    switch.send(true).unwrap();
    until("readiness", async || get(&address, "/readyz").await.0 == 200).await;
    worker.holds(0).await;
}
