//! Talks to workers with nothing but NATS and MessagePack libraries, as any caller would.

use std::time::Duration;

use async_nats::{Client, HeaderMap, Message, jetstream};
use base64::prelude::*;
use futures_util::StreamExt;
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;
use tokio::task::JoinHandle;

use super::eventually;

/// Marks bytes that `pack` writes as bin.
pub fn bin(bytes: &[u8]) -> Value {
    json!({"$bin": BASE64_STANDARD.encode(bytes)})
}

pub fn pack(value: &Value) -> Vec<u8> {
    fn convert(value: &Value) -> rmpv::Value {
        match value {
            Value::Object(map) if map.contains_key("$bin") => {
                BASE64_STANDARD.decode(map["$bin"].as_str().unwrap()).unwrap().into()
            }
            Value::Object(map) => rmpv::Value::Map(
                map.iter().map(|(key, value)| (key.as_str().into(), convert(value))).collect(),
            ),
            Value::Array(list) => list.iter().map(convert).collect(),
            other => rmpv::ext::to_value(other).unwrap(),
        }
    }
    rmp_serde::to_vec(&convert(value)).unwrap()
}

/// Gives bin as `bin` marks it.
pub fn unpack(bytes: &[u8]) -> Value {
    fn convert(value: &rmpv::Value) -> Value {
        match value {
            rmpv::Value::Binary(bytes) => bin(bytes),
            rmpv::Value::Map(map) => {
                map.iter().map(|(key, value)| (key.as_str().unwrap(), convert(value))).collect()
            }
            rmpv::Value::Array(list) => list.iter().map(convert).collect(),
            other => serde_json::to_value(other).unwrap(),
        }
    }
    convert(&rmp_serde::from_slice(bytes).unwrap())
}

/// Audio that the fake engine hears as `samples`.
pub fn hum(samples: usize) -> Value {
    json!({"pcm": bin(&vec![0x20; samples]), "encoding": "mulaw"})
}

pub fn hum_request(samples: usize) -> Value {
    json!({"id": samples.to_string(), "audio": hum(samples), "language": "en"})
}

/// It has about one window for each second.
pub fn long_hum_request(seconds: usize) -> Value {
    let audio = json!({"pcm": bin(&vec![0x20; 1000 * seconds]), "encoding": "mulaw", "sampling_rate": 1000});
    json!({"audio": audio, "language": "en", "chunk_length_s": 1, "task": "translate", "return_timestamps": false})
}

/// `request`, with one more field.
pub fn with(mut request: Value, name: &str, value: impl Into<Value>) -> Value {
    request[name] = value.into();
    request
}

pub async fn cancel(client: &Client, id: &str) -> Value {
    unpack(&client.request(format!("whisperq.cancel.{id}"), "".into()).await.unwrap().payload)
}

pub fn headers(pairs: &[(&str, &str)]) -> HeaderMap {
    let mut headers = HeaderMap::new();
    pairs.iter().for_each(|(name, value)| headers.insert(*name, *value));
    headers
}

pub async fn send(client: &Client, body: Vec<u8>, pairs: &[(&str, &str)]) -> Message {
    client.request_with_headers("whisperq.transcribe", headers(pairs), body.into()).await.unwrap()
}

pub async fn ask(client: &Client, request: Value) -> Value {
    unpack(&send(client, pack(&request), &[]).await.payload)
}

pub fn ask_later(client: &Client, request: Value) -> JoinHandle<Value> {
    let client = client.clone();
    tokio::spawn(async move { ask(&client, request).await })
}

pub async fn ask_all(client: &Client, requests: impl IntoIterator<Item = Value>) -> Vec<Value> {
    futures_util::future::join_all(requests.into_iter().map(|request| ask(client, request))).await
}

/// A connection's view of durable jobs and objects.
pub struct Jobs {
    pub client: Client,
    pub jetstream: jetstream::Context,
}

impl Jobs {
    pub fn new(client: Client) -> Self {
        Self::with(client.clone(), jetstream::new(client))
    }

    pub fn with(client: Client, mut jetstream: jetstream::Context) -> Self {
        jetstream.set_timeout(Duration::from_secs(5));
        Self { client, jetstream }
    }

    pub async fn try_submit(&self, id: &str, body: Vec<u8>, pairs: &[(&str, &str)]) -> Result<u64, String> {
        let sent = self
            .jetstream
            .publish_with_headers(format!("whisperq.jobs.{id}"), headers(pairs), body.into())
            .await;
        Ok(sent.map_err(|error| error.to_string())?.await.map_err(|error| error.to_string())?.sequence)
    }

    pub async fn submit(&self, id: &str, request: Value) -> u64 {
        self.try_submit(id, pack(&request), &[]).await.unwrap()
    }

    pub async fn stored(&self, key: &str) -> Option<Value> {
        Some(unpack(&self.jetstream.get_key_value("whisperq-results").await.ok()?.get(key).await.ok()??))
    }

    pub async fn result(&self, key: &str, seq: u64) -> Value {
        eventually(key, async || {
            self.stored(key).await.filter(|result| result["seq"].as_u64().unwrap() >= seq)
        })
        .await
    }

    /// Submits a job, and waits until it has left the stream.
    pub async fn run(&self, id: &str, request: Value) -> Value {
        let result = self.result(id, self.submit(id, request).await).await;
        self.drained().await;
        result
    }

    pub async fn queued(&self) -> Option<u64> {
        self.messages("whisperq-jobs").await
    }

    /// `None` if there is no such stream.
    pub async fn messages(&self, stream: &str) -> Option<u64> {
        Some(self.jetstream.get_stream(stream).await.ok()?.cached_info().state.messages)
    }

    /// Of all audio objects and uploads.
    pub async fn chunks(&self) -> usize {
        let store = self.jetstream.get_stream("OBJ_whisperq-audio").await.unwrap();
        let subjects = store.info_with_subjects("$O.whisperq-audio.C.>").await.unwrap();
        subjects.map(|subject| subject.unwrap().1).collect::<Vec<_>>().await.into_iter().sum()
    }

    pub async fn drained(&self) {
        super::until("the stream to drain", async || self.queued().await == Some(0)).await
    }

    pub async fn status(&self, id: &str) -> Value {
        unpack(&self.client.request(format!("whisperq.status.{id}"), "".into()).await.unwrap().payload)
    }

    pub async fn reaches(&self, id: &str, state: &str) {
        super::until(state, async || self.status(id).await["state"] == state).await
    }

    pub async fn audio(&self) -> jetstream::object_store::ObjectStore {
        self.jetstream.get_object_store("whisperq-audio").await.unwrap()
    }

    pub async fn upload(&self, name: &str, mut bytes: &[u8]) {
        let metadata = jetstream::object_store::ObjectMetadata {
            name: name.into(),
            chunk_size: Some(16 << 10),
            ..Default::default()
        };
        self.audio().await.put(metadata, &mut bytes).await.unwrap();
    }

    pub async fn has_audio(&self, name: &str) -> bool {
        self.audio().await.info(name).await.is_ok_and(|info| !info.deleted)
    }

    /// Every stream of the pool.
    pub const STREAMS: [&str; 5] = [
        "whisperq-jobs",
        "KV_whisperq-results",
        "KV_whisperq-attempts",
        "OBJ_whisperq-audio",
        "OBJ_whisperq-replies",
    ];

    pub async fn follow(&self, pointer: &Value) -> Value {
        let replies = self.jetstream.get_object_store("whisperq-replies").await.unwrap();
        let mut body = Vec::new();
        replies
            .get(pointer["object"].as_str().expect("a pointer"))
            .await
            .unwrap()
            .read_to_end(&mut body)
            .await
            .unwrap();
        unpack(&body)
    }
}
