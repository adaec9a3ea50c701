//! A program that uses every public Rust item as it was released. Add to it, and change nothing in it.

use std::fmt::Debug;
use std::process::ExitCode;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use whisperq::client::{Client, Error, Job, Options};
use whisperq::protocol::{self, Channels, Chunk, ErrorCode, Progress, Reply, Subtitles, Task, Timings, Word};

use crate::common::{Nats, WEATHER, Worker, fixture, words};

fn shared<T: Debug + Send + Sync + Unpin + 'static>() {}
fn message<T: Clone + Debug + PartialEq + Serialize + DeserializeOwned + Send + Sync>() {}
fn choice<T: Copy + Debug + Eq + Serialize + Send + Sync>() {}
fn error<T: std::error::Error + Send + Sync + 'static>() {}
fn cloned<T: Clone>() {}
fn default<T: Default>() {}
fn copied<T: Copy>() {}
fn ordered<T: Ord>() {}
fn equal<T: Eq>() {}

fn sent<F: Future + Send>(future: F) -> F {
    future
}

const _: fn() -> ExitCode = whisperq::run;
const _: &[fn()] = &[
    shared::<Client>,
    cloned::<Client>,
    shared::<Options>,
    cloned::<Options>,
    shared::<Job>,
    cloned::<Job>,
    equal::<Job>,
    error::<Error>,
    error::<protocol::Error>,
    message::<protocol::Error>,
    message::<ErrorCode>,
    message::<Reply>,
    message::<Chunk>,
    message::<Word>,
    message::<Progress>,
    message::<Timings>,
    choice::<ErrorCode>,
    choice::<Task>,
    choice::<Channels>,
    choice::<Subtitles>,
    default::<Reply>,
    default::<Timings>,
    default::<Task>,
    default::<Channels>,
    copied::<Timings>,
    ordered::<Task>,
];

#[tokio::test]
async fn a_program_written_against_the_first_release_still_works() {
    let nats = Nats::jetstream().await;
    let _worker = Worker::real(&nats, &[]).await;
    let client: Client =
        sent(Client::connect(&nats.url())).await.unwrap().retry_busy_for(Duration::from_secs(9));
    let audio = fixture("weather.wav");

    let mut options = Options::default();
    options.id = Some(String::from("first"));
    options.language = Some(String::from("auto"));
    options.languages = Some(vec![String::from("en"), String::from("de")]);
    options.task = [Task::Transcribe, Task::Translate].first().copied();
    options.prompt = Some(String::from("The forecast."));
    options.temperature = Some(0f64);
    options.return_timestamps = Some(true);
    options.word_timestamps = Some(true);
    options.chunk_length_s = Some(20f64);
    options.channels = [Channels::Split, Channels::Mix].first().copied();
    options.subtitles = [Subtitles::Vtt, Subtitles::Srt].first().copied();
    options.timeout_ms = Some(600_000u64);
    options.headers = vec![(String::from("X-Caller"), String::from("test"))];
    assert_eq!(serde_json::to_value(&options).unwrap()["subtitles"], "vtt");

    let mut news: Vec<Progress> = Vec::new();
    let reply: Reply =
        sent(client.transcribe_with_progress(&audio[..], &options, |progress| news.push(progress)))
            .await
            .unwrap();
    let Reply {
        id,
        text,
        language,
        duration,
        chunks,
        words: timed,
        subtitles,
        warnings,
        model,
        worker,
        batch_size,
        timings,
        ..
    } = reply;
    assert_eq!(
        (id, words(&text.as_str().into()), language),
        ("first".into(), WEATHER.into(), Some("en".to_owned()))
    );
    assert_eq!(
        (warnings, model, batch_size),
        (Vec::<String>::new(), "openai/whisper-tiny".to_owned(), 1usize)
    );
    assert!(!worker.is_empty() && subtitles.is_some_and(|text: String| text.starts_with("WEBVTT")));
    let Timings { queue_ms, inference_ms, total_ms, .. } = timings;
    assert!([0u64, queue_ms + inference_ms, total_ms].is_sorted());
    let Chunk { text: chunk, start, end, timestamp, channel, .. } = chunks[0].clone();
    assert_eq!((chunk, timestamp, channel), (text.clone(), [start, end] as [f64; 2], Some(0usize)));
    let Word { word, start, end, probability, channel, .. } = timed.unwrap().remove(1);
    assert_eq!((word, channel), ("weather".to_owned(), Some(0usize)));
    assert!([0f64, start, end, duration].is_sorted() && (0f64..=1.0).contains(&probability));
    let Progress { id, seq, item, done_s, duration: total, chunks: new, .. } = news.pop().unwrap();
    assert_eq!(
        (id, seq, item, done_s, total, new),
        ("first".to_owned(), 2u64, None::<usize>, duration, Some(duration), chunks)
    );

    let job: Job = sent(client.submit(&audio[..], &options)).await.unwrap();
    assert_eq!((job.id.clone(), job.seq), ("first".to_owned(), 1u64));
    assert_eq!(sent(client.wait(&job)).await.unwrap().text, text);
    let stored: Option<Reply> = sent(client.result(&Job::named("first"))).await.unwrap();
    assert_eq!(stored.unwrap().text, text);

    let Err(Error::Refused(refusal)) =
        sent(client.transcribe(&b"RIFF, and no more"[..], &Options::default())).await
    else {
        panic!("it was not refused")
    };
    let protocol::Error { code, message, retryable, retry_after_ms, .. } = refusal.clone();
    assert_eq!((code, retryable, retry_after_ms), (ErrorCode::BadAudio, false, None::<u64>));
    assert_eq!(Error::from(refusal).to_string(), format!("bad_audio: {message}"));
    let others = [
        ErrorCode::BadRequest,
        ErrorCode::TooLarge,
        ErrorCode::Busy,
        ErrorCode::Timeout,
        ErrorCode::Internal,
    ];
    assert!(!others.contains(&code));
    assert!(matches!(Error::from(std::io::Error::other("lost")), Error::Io(_)));

    let file = tempfile::NamedTempFile::new().unwrap();
    let settings = format!(
        "[nats]\nurl = {:?}\nprefix = \"nobody\"\n[batch]\nmax_size = 4\n[model]\nname = \"x\"",
        nats.url()
    );
    std::fs::write(&file, settings).unwrap();
    let lonely = sent(Client::from_settings(Some(file.path()))).await.unwrap();
    assert!(
        matches!(lonely.transcribe(&audio[..], &options).await, Err(Error::Unavailable(text)) if text.contains("nobody"))
    );
    std::fs::write(&file, "nats.prefix = \"a.b\"").unwrap();
    assert!(
        matches!(Client::from_settings(Some(file.path())).await, Err(Error::Invalid(text)) if text.contains("nats.prefix"))
    );
}

const _: &[fn()] = &[
    shared::<whisperq::Transcriber>,
    cloned::<whisperq::Transcriber>,
    shared::<whisperq::TranscriberBuilder>,
    shared::<whisperq::Audio>,
    shared::<whisperq::LiveAudio>,
    shared::<whisperq::LiveEvents>,
    default::<whisperq::LiveOptions>,
];

/// Only compiled: `library.rs` runs these.
#[expect(dead_code)]
async fn use_the_library() -> Result<Reply, whisperq::Error> {
    use whisperq::{Audio, Transcriber};
    let builder = Transcriber::builder().file("own.toml").model("folder").set("engine.threads", 2);
    let transcriber = sent(builder.load()).await?.retry_busy_for(Duration::ZERO);
    let options = whisperq::Options::default();
    sent(transcriber.live(&Default::default())).await?;
    sent(transcriber.transcribe(Audio::from_samples(&[0.0], 16_000, 1), &options)).await?;
    let audio = sent(Audio::from_reader(tokio::io::empty())).await?;
    sent(transcriber.transcribe_with_progress(audio, &options, |_: Progress| ())).await?;
    sent(sent(Transcriber::load()).await?.transcribe("a.wav", &options)).await
}
