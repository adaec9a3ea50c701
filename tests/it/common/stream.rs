//! A live stream, as a caller over NATS has it.

use async_nats::{Client, Subscriber};
use futures_util::StreamExt;

use super::*;

pub struct Stream {
    client: Client,
    pub opened: Value,
    inbox: Subscriber,
    events: Vec<Value>,
    pub sent: usize,
}

impl Stream {
    pub async fn open(client: &Client, fields: Value) -> Result<Self, Value> {
        let subject = client.new_inbox();
        let inbox = client.subscribe(subject.clone()).await.unwrap();
        let opening = if fields["events"].is_null() { with(fields, "events", subject) } else { fields };
        let opened = unpack(&client.request("whisperq.live", pack(&opening).into()).await.unwrap().payload);
        match opened.get("error") {
            Some(error) => Err(error.clone()),
            None => Ok(Self { client: client.clone(), opened, inbox, events: Vec::new(), sent: 0 }),
        }
    }

    pub async fn publish(&self, message: Value) {
        let subject = self.opened["subject"].as_str().unwrap().to_owned();
        self.client.publish(subject, pack(&message).into()).await.unwrap();
    }

    /// As fast as the window allows.
    pub async fn send(&mut self, audio: &[u8], frame: usize) {
        for frame in audio.chunks(frame) {
            while self.sent + frame.len()
                > self.offset() + self.opened["max_ahead_bytes"].as_u64().unwrap() as usize
            {
                assert_ne!(self.next().await["type"], "error");
            }
            self.publish(json!({"offset": self.sent, "pcm": bin(frame)})).await;
            self.sent += frame.len();
        }
    }

    fn offset(&self) -> usize {
        self.events.last().map_or(0, |event| event["offset"].as_u64().unwrap() as usize)
    }

    pub async fn next(&mut self) -> Value {
        let event =
            unpack(&tokio::time::timeout(PATIENCE, self.inbox.next()).await.unwrap().unwrap().payload);
        assert!(event["seq"] == self.events.len() + 1 && event["id"] == self.opened["id"], "{event}");
        assert!(event["offset"].as_u64().unwrap() as usize >= self.offset(), "{event}");
        self.events.push(event.clone());
        event
    }

    pub async fn until(&mut self, kind: &str) -> Value {
        loop {
            match self.next().await {
                event if event["type"] == kind => return event,
                event => assert!(event["type"] != "error" && event["type"] != "done", "{event}"),
            }
        }
    }

    pub async fn end(&mut self) -> Value {
        self.publish(json!({"end": true})).await;
        self.until("done").await
    }

    pub fn all(&self, kind: &str) -> Vec<&Value> {
        self.events.iter().filter(|event| event["type"] == kind).collect()
    }
}
