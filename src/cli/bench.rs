//! `whisperq bench`

use std::collections::BTreeMap;
use std::io::Write;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use serde::Serialize;
use serde_json::json;
use tokio_util::sync::CancellationToken;

use super::score::word_error_rate;
use super::serve::serve;
use crate::settings::Settings;
use whisperq_client::{Client, Options};
use whisperq_engine::EngineKind;
use whisperq_protocol::Word;

#[derive(clap::Args)]
pub struct Arguments {
    /// A tab-separated file with a header: `file`, and optionally `language` and `text`
    manifest: PathBuf,
    /// Requests in flight
    #[arg(long, default_value = "32")]
    concurrency: NonZeroUsize,
    /// Ask for timestamps
    #[arg(long)]
    timestamps: bool,
    /// Ask for word times, and list them with --json
    #[arg(long)]
    word_timestamps: bool,
    /// Detect the language instead of sending the manifest's
    #[arg(long)]
    detect: bool,
    /// Send the manifest this many times
    #[arg(long, default_value = "1")]
    repeat: NonZeroUsize,
    /// Start two workers of its own in turn, with and without engine.fold_padding, and compare them
    #[arg(long)]
    check_folding: bool,
    /// Print JSON, with every transcript
    #[arg(long)]
    json: bool,
    #[arg(skip)]
    pub named_model: Option<String>,
}

struct Clip {
    file: String,
    audio: Vec<u8>,
    language: Option<String>,
    reference: Option<String>,
}

#[derive(Serialize)]
struct Report {
    audio_s: f64,
    wall_s: f64,
    audio_s_per_s: f64,
    latency_ms: BTreeMap<String, f64>,
    /// How many requests ran in a batch of each size.
    batch_sizes: BTreeMap<usize, usize>,
    word_error_rate: Option<f64>,
    transcripts: Vec<Transcript>,
}

#[derive(Serialize)]
struct Transcript {
    file: String,
    language: Option<String>,
    text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    words: Option<Vec<Word>>,
}

pub async fn run(arguments: Arguments, settings: &Settings) -> Result<()> {
    let clips = read_manifest(&arguments.manifest)
        .with_context(|| format!("the manifest {}", arguments.manifest.display()))?;
    let output = if arguments.check_folding {
        let folded = with_own_worker(true, &clips, &arguments, settings).await?;
        let unfolded = with_own_worker(false, &clips, &arguments, settings).await?;
        let pairs = || unfolded.transcripts.iter().zip(&folded.transcripts);
        let words = word_error_rate(pairs().map(|(a, b)| (a.text.as_str(), b.text.as_str()))).unwrap_or(0.0);
        let languages = pairs().filter(|(a, b)| a.language != b.language).count();
        if arguments.json {
            json!({"folded": folded, "unfolded": unfolded, "words_differing_percent": words, "languages_differing": languages}).to_string()
        } else {
            format!(
                "Folded\n{folded}\n\nUnfolded\n{unfolded}\n\n{words:.2}% of the words differ, and the language of {languages} clips."
            )
        }
    } else {
        let report = replay(&clips, &arguments, settings).await?;
        if arguments.json { serde_json::to_string(&report)? } else { report.to_string() }
    };
    Ok(writeln!(std::io::stdout(), "{output}")?)
}

fn read_manifest(path: &Path) -> Result<Vec<Clip>> {
    let text = std::fs::read_to_string(path)?;
    let mut lines = text.trim_start_matches('\u{feff}').lines().filter(|line| !line.trim().is_empty());
    let columns: Vec<&str> = lines.next().unwrap_or_default().split('\t').collect();
    let clip = |line: &str| {
        let cell = |name: &str| {
            let column = columns.iter().position(|column| column.trim().eq_ignore_ascii_case(name))?;
            Some(line.split('\t').nth(column)?.trim().to_owned())
        };
        let file = cell("file").context("it needs a `file` column, with tabs between columns")?;
        let audio =
            std::fs::read(path.with_file_name(&file)).with_context(|| format!("cannot read {file}"))?;
        Ok(Clip { file, audio, language: cell("language"), reference: cell("text") })
    };
    let clips = lines.map(clip).collect::<Result<Vec<_>>>()?;
    ensure!(!clips.is_empty(), "it lists no files");
    Ok(clips)
}

async fn with_own_worker(
    fold: bool,
    clips: &[Clip],
    arguments: &Arguments,
    settings: &Settings,
) -> Result<Report> {
    // A worker would wait for a server for ever.
    Client::with_settings(&settings.pool, false).await?;
    let mut settings = settings.clone();
    settings.pool.nats.prefix = format!("bench-{}", whisperq_protocol::names::new_id());
    settings.runtime.engine.kind = EngineKind::Batched;
    settings.runtime.engine.fold_padding = Some(fold);
    settings.http_listen = None;
    let stop = CancellationToken::new();
    let ready = CancellationToken::new();
    let measure = async {
        ready.cancelled().await;
        let _stop_worker = stop.clone().drop_guard();
        replay(clips, arguments, &settings).await
    };
    Ok(tokio::try_join!(serve(settings.clone(), stop.clone(), stop.clone(), || ready.cancel()), measure)?.1)
}

async fn replay(clips: &[Clip], arguments: &Arguments, settings: &Settings) -> Result<Report> {
    let client = Client::with_settings(&settings.pool, false).await?;
    let send = async |(index, clip): (usize, &Clip)| {
        let language = if arguments.detect { Some("auto") } else { clip.language.as_deref() };
        let mut options = Options::default();
        options.language = language.map(str::to_owned);
        options.model = arguments.named_model.clone();
        // References are scored as they are spelt.
        options.verbatim = Some(true);
        options.return_timestamps = Some(arguments.timestamps);
        options.word_timestamps = arguments.word_timestamps.then_some(true);
        let sent = Instant::now();
        let reply = client.transcribe(&clip.audio[..], &options).await.with_context(|| clip.file.clone())?;
        anyhow::Ok((index, sent.elapsed(), reply))
    };
    let requests = clips.iter().cycle().take(clips.len() * arguments.repeat.get()).enumerate();
    let began = Instant::now();
    let mut replies: Vec<_> =
        stream::iter(requests).map(send).buffer_unordered(arguments.concurrency.get()).try_collect().await?;
    let wall_s = began.elapsed().as_secs_f64();

    replies.sort_by_key(|(_, latency, _)| *latency);
    let percentile = |percent: usize| {
        (format!("p{percent}"), replies[(replies.len() * percent).div_ceil(100) - 1].1.as_secs_f64() * 1000.0)
    };
    let latency_ms = [50, 90, 99].map(percentile).into();
    replies.sort_by_key(|(index, ..)| *index);
    let replies: Vec<_> = clips.iter().cycle().zip(replies.into_iter().map(|(.., reply)| reply)).collect();
    let mut batch_sizes = BTreeMap::new();
    replies.iter().for_each(|(_, reply)| *batch_sizes.entry(reply.batch_size).or_default() += 1);
    let audio_s: f64 = replies.iter().map(|(_, reply)| reply.duration).sum();
    Ok(Report {
        audio_s,
        wall_s,
        audio_s_per_s: audio_s / wall_s,
        latency_ms,
        batch_sizes,
        word_error_rate: word_error_rate(
            replies
                .iter()
                .filter_map(|(clip, reply)| Some((clip.reference.as_deref()?, reply.text.as_str()))),
        ),
        transcripts: replies
            .into_iter()
            .map(|(clip, reply)| Transcript {
                file: clip.file.clone(),
                language: reply.language,
                text: reply.text,
                words: reply.words,
            })
            .collect(),
    })
}

impl std::fmt::Display for Report {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        let latencies: Vec<_> =
            self.latency_ms.iter().map(|(name, ms)| format!("{name} {ms:.0} ms")).collect();
        let sizes: Vec<_> =
            self.batch_sizes.iter().map(|(size, requests)| format!("{size} ({requests})")).collect();
        writeln!(
            out,
            "requests         {}, with {:.0} s of audio, in {:.2} s",
            self.transcripts.len(),
            self.audio_s,
            self.wall_s
        )?;
        writeln!(out, "throughput       {:.1} audio seconds a second", self.audio_s_per_s)?;
        writeln!(out, "latency          {}", latencies.join(", "))?;
        writeln!(out, "batch sizes      {} (requests in brackets)", sizes.join(", "))?;
        write!(
            out,
            "word error rate  {}",
            self.word_error_rate.map_or("no references".into(), |rate| format!("{rate:.2}%"))
        )
    }
}
