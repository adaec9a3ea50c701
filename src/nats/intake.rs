//! From a message's bytes to the pipeline's typed call, and from its result to an answer.

use std::time::Duration;

use tokio::sync::mpsc;
use tracing::{Instrument, info_span};
use whisperq_core::schedule::Class;
use whisperq_protocol::request::{self, Audio, Envelope, Object};
use whisperq_protocol::{Answer, Error, Priority, Progress, names};
use whisperq_runtime::files::{self, Input, ObjectStore};
use whisperq_runtime::pipeline::Pipeline;
use whisperq_runtime::runner::Admission;

use super::call::{Answered, Call, UsedObject};

/// Never blocks, so a full worker refuses at once.
pub fn admit(pipeline: &Pipeline, call: &Call) -> Result<Admission, Error> {
    let _span = info_span!(parent: &call.span, "admit");
    pipeline.runner.admit(pipeline.priority(call.priority), call.class, held_bytes(call.body.len()))
}

pub fn has_room(pipeline: &Pipeline, priority: Priority, body_bytes: usize) -> bool {
    pipeline.runner.has_room(priority, held_bytes(body_bytes))
}

/// Whether a request that came now could begin within `max_wait`.
pub fn has_time(pipeline: &Pipeline, priority: Priority, max_wait: Duration) -> bool {
    pipeline.runner.check_wait(priority, Class::Request, max_wait).is_ok()
}

/// A body may be held twice: as it came, and as its fields.
fn held_bytes(body_bytes: usize) -> usize {
    body_bytes.saturating_mul(2)
}

/// `warnings` are about the message's headers.
pub async fn answer(
    pipeline: &Pipeline,
    admission: Admission,
    call: &Call,
    store: &dyn ObjectStore,
    warnings: Vec<String>,
    progress: Option<mpsc::UnboundedSender<Progress>>,
) -> Answered {
    let priority = pipeline.priority(call.priority);
    let defaults = pipeline.defaults(call.class);
    let Call { body, options_header, .. } = call.clone();
    let permits = pipeline.decode_permits.for_request(priority);
    let reading = permits.run(move || {
        let envelope = Envelope::open(body, options_header.as_deref());
        Ok((envelope.id.clone(), envelope.read(&defaults)))
    });
    let (id, request) =
        reading.instrument(info_span!("read")).await.unwrap_or_else(|error| (None, Err(error)));
    let id = call.id.clone().or(id).unwrap_or_else(names::new_id);
    let request = match request {
        Ok(request) => request,
        Err(error) => return Answered::failure(id, error),
    };
    let is_list = matches!(request.input, request::Input::Items(_));
    let audios = match request.input {
        request::Input::One(audio) => vec![Ok(audio)],
        request::Input::Items(items) => items,
    };
    let named: Vec<Option<Object>> = audios.iter().map(|audio| object(audio.as_ref().ok()?)).collect();
    let references = request.options.known_speakers.iter().flatten();
    let references: Vec<Option<Object>> = references.map(|known| object(&known.audio)).collect();
    let accept_object = request.options.accept_object == Some(true);
    let typed = files::Call {
        id: id.clone(),
        inputs: audios.into_iter().map(|audio| Input::new(audio?, Some(store))).collect(),
        is_list,
        store: Some(store),
        options: request.options,
        warnings: [request.warnings, warnings].concat(),
        arrived: call.arrived,
        class: call.class,
        priority,
        keep_alive: call.keep_alive,
        progress,
    };
    let max_wait = pipeline.max_wait(&typed);
    match pipeline.answer(admission, typed).await {
        Ok(answer) => Answered {
            objects: transcribed(call, named, references, &answer),
            answer,
            accept_object,
            max_wait: None,
        },
        Err(error) => Answered { max_wait, ..Answered::failure(id, error) },
    }
}

fn object(audio: &Audio) -> Option<Object> {
    if let Audio::Object(object) = audio { Some(object.clone()) } else { None }
}

/// The uploads behind the items that got a transcript. `named` has each item's object. The known speakers' count
/// once no item has failed.
fn transcribed(
    call: &Call,
    named: Vec<Option<Object>>,
    references: Vec<Option<Object>>,
    answer: &Answer,
) -> Vec<UsedObject> {
    let entries =
        if let Answer::Results(list) = answer { &list.results } else { std::slice::from_ref(answer) };
    let succeeded = named.into_iter().zip(entries).filter(|(_, entry)| entry.error().is_none());
    let fetched = call.fetched.lock();
    let upload = |Object { name, delete_after }| {
        Some(UsedObject { delete_after, ..fetched.iter().rfind(|upload| upload.name == name)?.clone() })
    };
    let references = references.into_iter().filter(|_| entries.iter().all(|entry| entry.error().is_none()));
    succeeded.map(|(object, _)| object).chain(references).filter_map(|object| upload(object?)).collect()
}
