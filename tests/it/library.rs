//! `whisperq::Transcriber`, in the test's own process.

use std::time::Duration;

use futures_util::future::join_all;
use whisperq::client::Client;
use whisperq::protocol::{ErrorCode, LiveEventKind, Reply, Utterance};
use whisperq::{Audio, Error, LiveEvents, LiveOptions, Options, Transcribe, Transcriber, TranscriberBuilder};

use crate::common::media::{ffmpeg, silence};
use crate::common::*;

fn tiny() -> TranscriberBuilder {
    Transcriber::builder().model("openai/whisper-tiny").set("audio.voice_model", &*VOICE_MODEL)
}

fn options(change: impl FnOnce(&mut Options)) -> Options {
    let mut options = Options::default();
    change(&mut options);
    options
}

fn code<T>(result: Result<T, Error>) -> ErrorCode {
    match result.err() {
        Some(Error::Refused(error)) => error.code,
        other => panic!("{other:?}"),
    }
}

async fn finals(mut events: LiveEvents) -> Vec<Utterance> {
    let mut finals = Vec::new();
    while let Some(event) = events.next().await {
        match event.unwrap().kind {
            LiveEventKind::Final(utterance) => finals.push(utterance),
            LiveEventKind::Done { .. } => return finals,
            _ => {}
        }
    }
    panic!("the stream ended without `done`")
}

#[tokio::test]
async fn every_form_of_audio_gives_the_same_words_and_calls_share_a_batch() {
    let only_full = tiny().set("batch.max_wait_ms", 600_000).set("batch.max_encode_ms", 600_000);
    let transcriber = only_full.set("batch.max_size", 7).load().await.unwrap();
    let path = fixture_path("weather.wav");
    let pcm = weather_pcm();
    let stereo: Vec<f32> = pcm
        .chunks(2)
        .flat_map(|bytes| [f32::from(i16::from_le_bytes([bytes[0], bytes[1]])) / 32768.0; 2])
        .collect();
    let mut cat =
        std::process::Command::new("cat").arg(&path).stdout(std::process::Stdio::piped()).spawn().unwrap();
    let pipe = std::fs::File::from(std::os::fd::OwnedFd::from(cat.stdout.take().unwrap()));
    let forms = [
        Audio::from(&path),
        std::fs::File::open(&path).unwrap().into(),
        pipe.into(),
        fixture("weather.wav").into(),
        ffmpeg("-i weather.wav -f wv").into(),
        Audio::from_reader(&fixture("weather.wav")[..]).await.unwrap(),
        Audio::from_samples(&stereo, 16_000, 2),
    ];
    let english = options(|options| options.language = Some("English".into()));
    for reply in join_all(forms.map(|audio| transcriber.transcribe(audio, &english))).await {
        let reply = reply.unwrap();
        assert_eq!((words(&json!(reply.text)), reply.batch_size), (WEATHER.to_owned(), 7));
    }
    cat.wait().unwrap();
}

#[tokio::test]
async fn wrong_settings_options_and_audio_are_named() {
    let wrong = tiny().set("batch.max_sise", 2).load().await.unwrap_err();
    assert!(matches!(&wrong, Error::Invalid(message) if message.contains("`batch.max_size`")), "{wrong}");
    let missing = tiny().model("/no/such/model").load().await.unwrap_err();
    assert!(
        matches!(&missing, Error::Unavailable(message) if message.contains("/no/such/model")),
        "{missing}"
    );

    let transcriber = tiny().load().await.unwrap();
    let plain = Options::default();
    let hot = options(|options| options.temperature = Some(7.0));
    let refusal = transcriber.transcribe(fixture("weather.wav"), &hot).await.unwrap_err();
    assert!(refusal.to_string().starts_with("bad_request: `temperature`"), "{refusal}");
    assert_eq!(code(transcriber.transcribe(b"no audio at all".to_vec(), &plain).await), ErrorCode::BadAudio);
    assert!(matches!(transcriber.transcribe("/no/such/file", &plain).await, Err(Error::Io(_))));
    for (count, rate, channels) in [(3, 16_000, 2), (4, 0, 1), (4, 16_000, 0)] {
        let samples = Audio::from_samples(&vec![0.0; count], rate, channels);
        assert!(matches!(transcriber.transcribe(samples, &plain).await, Err(Error::Invalid(_))));
    }
    let mut live = LiveOptions::default();
    live.channels = 0;
    assert_eq!(code(transcriber.live(&live).await), ErrorCode::BadRequest);
}

#[tokio::test]
async fn a_full_queue_is_waited_for_and_a_dropped_call_frees_its_place() {
    let held = tiny().set("queue.max_depth", 1).set("batch.max_wait_ms", 600_000).load().await.unwrap();
    let plain = Options::default();
    let depth = async || held.list_workers().await.unwrap()[0].depth;
    let mut first = Box::pin(held.transcribe(fixture("weather.wav"), &plain));
    tokio::select! {
        _ = &mut first => panic!("its batch must not leave"),
        () = until("the call to be admitted", async || depth().await == 1) => {}
    }
    let hasty = held.clone().retry_busy_for(Duration::ZERO);
    assert_eq!(code(hasty.transcribe(fixture("weather.wav"), &plain).await), ErrorCode::Busy);
    drop(first);
    assert_eq!(depth().await, 0);

    let narrow = tiny().set("queue.max_depth", 1).load().await.unwrap();
    for reply in join_all([(); 3].map(|()| narrow.transcribe(fixture("weather.wav"), &plain))).await {
        assert_eq!(words(&json!(reply.unwrap().text)), WEATHER);
    }
}

#[tokio::test]
async fn a_file_that_waits_for_the_queue_is_not_held_open() {
    let held = tiny().set("queue.max_depth", 1).set("batch.max_wait_ms", 600_000).load().await.unwrap();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, fixture("weather.wav")).unwrap();
    let plain = Options::default();
    let hasty = held.clone().retry_busy_for(Duration::ZERO);
    let open_files = || {
        let targets =
            std::fs::read_dir("/proc/self/fd").unwrap().flatten().flat_map(|fd| fd.path().read_link());
        targets.filter(|target| target == file.path()).count()
    };
    let mut blocker = Box::pin(held.transcribe(fixture("weather.wav"), &plain));
    assert!(futures_util::FutureExt::now_or_never(&mut blocker).is_none());
    tokio::select! {
        biased;
        _ = join_all((0..50).map(|_| held.transcribe(file.path(), &plain))) => panic!("the queue is full"),
        () = async {
            // Each of these takes the steps that the waiting calls take.
            for _ in 0..20 {
                assert_eq!(code(hasty.transcribe(file.path(), &plain).await), ErrorCode::Busy);
            }
            assert_eq!(open_files(), 1, "only the test itself has it open");
        } => {}
    }
}

#[tokio::test]
async fn a_stream_outlives_the_idle_limit_and_dropping_it_frees_its_place() {
    let transcriber = tiny().set("live.idle_s", 2).set("live.max_streams", 1).load().await.unwrap();
    let streams = async || transcriber.list_workers().await.unwrap()[0].streams;
    let sentence = [weather_pcm(), silence(1)].concat();
    let (mut audio, events) = transcriber.live(&LiveOptions::default()).await.unwrap();
    audio.send(&sentence).await.unwrap();
    until("the idle stream to give up its place", async || streams().await == 0).await;
    audio.send(&sentence).await.unwrap();
    drop(audio);
    let said = finals(events).await;
    assert_eq!(said.iter().map(|it| words(&json!(it.text))).collect::<Vec<_>>(), [WEATHER; 2]);
    assert!(said[1].start > sentence.len() as f64 / 32_000.0 - 0.5, "{said:?}");

    let transcriber = tiny().set("live.max_streams", 1).load().await.unwrap();
    let open = transcriber.live(&LiveOptions::default()).await.unwrap();
    let hasty = transcriber.clone().retry_busy_for(Duration::ZERO);
    assert_eq!(code(hasty.live(&LiveOptions::default()).await), ErrorCode::Busy);
    drop(open);
    transcriber.live(&LiveOptions::default()).await.unwrap();
}

/// A file's reply and progress, a stream's finals, and the models.
async fn use_all(backend: &dyn Transcribe) -> (Reply, usize, Vec<Utterance>, Vec<String>) {
    backend.check_ready().unwrap();
    let mut options = options(|options| options.id = Some("same".into()));
    options.parameters = Some(json!({"return_timestamps": "word", "language": "English", "beams": 3}));
    let file = tokio::fs::File::open(fixture_path("kitchen.opus")).await.unwrap();
    let mut chunks = 0;
    let mut reply = backend
        .transcribe_file(file, &options, &mut |progress| chunks += progress.chunks.len())
        .await
        .unwrap();
    reply.worker.clear();
    reply.timings = Default::default();

    let mut live = LiveOptions::default();
    live.partials = false;
    let (mut audio, events) = backend.open_stream(&live).await.unwrap();
    audio.send(&weather_pcm()).await.unwrap();
    drop(audio);
    (reply, chunks, finals(events).await, backend.list_models().await.unwrap())
}

#[tokio::test]
async fn a_front_end_gets_the_same_from_a_transcriber_as_from_a_pool() {
    let nats = Nats::jetstream().await;
    let _worker = Worker::real(&nats, &[]).await;
    let pool = use_all(&Client::connect(&nats.url()).await.unwrap()).await;
    assert_eq!(use_all(&tiny().load().await.unwrap()).await, pool);
    let (reply, chunks, said, models) = pool;
    assert!(
        reply.words.unwrap().len() > 5 && chunks == reply.chunks.len() && reply.warnings[0].contains("beams")
    );
    assert_eq!((words(&json!(said[0].text)), models), (WEATHER.into(), vec!["openai/whisper-tiny".into()]));
}
