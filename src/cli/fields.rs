//! Flags for a request's fields. Each has its field's name, and the worker's own reader judges it.

use anyhow::{Result, bail};
use whisperq_client::Options;
use whisperq_protocol::value::Value;

/// Those that files and live streams share.
#[derive(clap::Args)]
#[command(next_help_heading = "What to ask for")]
pub struct SpeechFields {
    /// A code or an English name, or auto to detect it. For files also mixed [default: the pool's, or auto]
    #[arg(long, short)]
    language: Option<String>,
    /// Detect only among these, with commas between them
    #[arg(long, value_delimiter = ',')]
    languages: Vec<String>,
    /// transcribe, or translate into English
    #[arg(long)]
    task: Option<String>,
    /// The same as --task translate
    #[arg(long, conflicts_with = "task")]
    translate: bool,
    /// Text with names to expect. It also sets Whisper's style
    #[arg(long)]
    prompt: Option<String>,
    /// Names and jargon to expect, with commas between them
    #[arg(long, value_delimiter = ',')]
    keywords: Vec<String>,
    /// Keep hesitation sounds, and numbers as the model writes them
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    verbatim: Option<String>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "What to ask for")]
pub struct FileFields {
    #[command(flatten)]
    speech: SpeechFields,
    /// Time each word, for --format json
    #[arg(long, visible_alias = "words", value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    word_timestamps: Option<String>,
    /// False gives no chunks, and is faster
    #[arg(long, value_name = "BOOL")]
    return_timestamps: Option<String>,
    /// Add the decoder's statistics to each chunk, for --format json
    #[arg(long)]
    statistics: bool,
    /// mix, or split to transcribe each channel apart, as for the two sides of a call
    #[arg(long, value_name = "HOW")]
    channels: Option<String>,
    /// The same as --channels split
    #[arg(long, conflicts_with = "channels")]
    split_channels: bool,
    /// Which of a file's audio tracks, from 0
    #[arg(long, value_name = "NUMBER")]
    track: Option<String>,
    /// False transcribes everything, singing too, and drops nothing as doubtful
    #[arg(long, value_name = "BOOL")]
    detect_voice: Option<String>,
    /// Where Whisper's fallback ladder starts, from 0 to 1
    #[arg(long, value_name = "NUMBER")]
    temperature: Option<String>,
    /// The longest window that audio is cut into, from 1 to 30
    #[arg(long, alias = "chunk-length", value_name = "SECONDS")]
    chunk_length_s: Option<String>,
    /// srt or vtt: add subtitles to --format json, or to a job's result
    #[arg(long, value_name = "FORMAT")]
    subtitles: Option<String>,
    /// The most columns in a line of subtitles [default: 42]
    #[arg(long, value_name = "COUNT")]
    max_columns: Option<String>,
    /// The most lines in a cue [default: 2]
    #[arg(long, value_name = "COUNT")]
    max_lines: Option<String>,
    /// The longest that a cue is shown [default: 7]
    #[arg(long, value_name = "SECONDS")]
    max_seconds: Option<String>,
    /// high, normal or low: go before other callers' work, or after it
    #[arg(long)]
    priority: Option<String>,
    /// Fail a file that takes longer: seconds, or such as 10m or 2h [default: wait while a worker has it]
    #[arg(long, value_name = "TIME", value_parser = milliseconds)]
    timeout: Option<u64>,
    /// The request's id in the worker's log, or the job's id
    #[arg(long)]
    id: Option<String>,
}

impl SpeechFields {
    pub fn options(&self) -> Result<Options> {
        let mut options = Options::default();
        let task = self.task.as_deref().or(self.translate.then_some("translate"));
        set(&mut options, "language", text(self.language.as_deref()))?;
        set(&mut options, "languages", list(&self.languages))?;
        set(&mut options, "task", text(task))?;
        set(&mut options, "prompt", text(self.prompt.as_deref()))?;
        set(&mut options, "keywords", list(&self.keywords))?;
        set(&mut options, "verbatim", text(self.verbatim.as_deref()))?;
        if options.given_language().is_some() && options.languages.is_some() {
            super::unused::warn("--languages", "with --language");
        }
        // The reader takes "auto" for no language, which on the wire would mean the pool's default.
        options.language.clone_from(&self.language);
        Ok(options)
    }
}

impl FileFields {
    pub fn options(&self) -> Result<Options> {
        let mut options = self.speech.options()?;
        for (name, value) in [
            ("word_timestamps", self.word_timestamps.as_deref()),
            ("return_timestamps", self.return_timestamps.as_deref()),
            ("statistics", self.statistics.then_some("true")),
            ("channels", self.channels.as_deref().or(self.split_channels.then_some("split"))),
            ("track", self.track.as_deref()),
            ("detect_voice", self.detect_voice.as_deref()),
            ("temperature", self.temperature.as_deref()),
            ("chunk_length_s", self.chunk_length_s.as_deref()),
            ("subtitles", self.subtitles.as_deref()),
            ("priority", self.priority.as_deref()),
            ("id", self.id.as_deref()),
        ] {
            set(&mut options, name, text(value))?;
        }
        let cue = [
            ("max_columns", &self.max_columns),
            ("max_lines", &self.max_lines),
            ("max_seconds", &self.max_seconds),
        ];
        let cue: Vec<_> = cue
            .into_iter()
            .filter_map(|(name, value)| Some((name.to_owned(), text(value.as_deref())?)))
            .collect();
        set(&mut options, "subtitle_options", (!cue.is_empty()).then_some(Value::Map(cue)))?;
        options.timeout_ms = self.timeout;
        Ok(options)
    }
}

fn set(options: &mut Options, name: &str, value: Option<Value>) -> Result<()> {
    if let Some(Err(error)) = value.map(|value| options.set(name, &value)) {
        // Its message begins with the field's name.
        let (field, rest) = error.message.split_once(' ').unwrap_or_default();
        let flag = field.trim_matches('`').trim_start_matches("subtitle_options.").replace('_', "-");
        bail!("--{flag} {rest}");
    }
    Ok(())
}

fn text(text: Option<&str>) -> Option<Value> {
    Some(Value::Text(text?.to_owned()))
}

fn list(texts: &[String]) -> Option<Value> {
    let texts = texts.iter().map(|text| text.trim()).filter(|text| !text.is_empty());
    let values: Vec<_> = texts.map(|text| Value::Text(text.to_owned())).collect();
    (!values.is_empty()).then_some(Value::List(values))
}

fn milliseconds(text: &str) -> Result<u64, &'static str> {
    let units = [("ms", 1.0), ("s", 1e3), ("m", 60e3), ("min", 60e3), ("h", 3600e3), ("", 1e3)];
    let read =
        |(unit, ms): (&str, f64)| Some(text.trim().strip_suffix(unit)?.trim().parse::<f64>().ok()? * ms);
    let ms = units.into_iter().find_map(read).filter(|ms| ms.is_finite() && *ms > 0.0);
    ms.map(|ms| ms.ceil() as u64).ok_or("give a time above 0, such as 90, 90s, 10m or 2h")
}

#[cfg(test)]
mod tests {
    use clap::{Args, FromArgMatches};

    use super::*;

    fn options(flags: &str) -> Result<Options> {
        let command = FileFields::augment_args(clap::Command::new("transcribe").no_binary_name(true));
        FileFields::from_arg_matches(&command.try_get_matches_from(flags.split(' '))?)?.options()
    }

    #[test]
    fn every_field_has_a_flag() {
        let given = options(
            "-l auto --languages de,French --translate --prompt p --keywords a,b --words --return-timestamps no \
             --verbatim --statistics --split-channels --track 1 --detect-voice false --temperature 0.2 --chunk-length-s 9 \
             --subtitles VTT --max-lines 1 --priority LOW --timeout 1.5m --id a",
        );
        let given = serde_json::to_value(given.unwrap()).unwrap();
        let schema = schemars::schema_for!(Options);
        let fields = schema.get("properties").and_then(|fields| fields.as_object()).unwrap().keys();
        let unset: Vec<_> = fields.filter(|name| given[name].is_null()).collect();
        // The client sets the first, and --model is a flag of every command.
        assert_eq!(unset, ["accept_object", "model"]);
        assert_eq!(
            serde_json::json!([given["language"], given["languages"], given["timeout_ms"]]),
            serde_json::json!(["auto", ["de", "fr"], 90_000])
        );
    }

    #[test]
    fn a_wrong_value_is_named_by_its_flag() {
        for flags in
            ["--max-lines 0", "--chunk-length-s x", "--language klingon", "--timeout nan", "--timeout 0"]
        {
            let error = options(flags).unwrap_err().to_string();
            assert!(error.contains(flags.split(' ').next().unwrap()), "{error}");
        }
    }
}
