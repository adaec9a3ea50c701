//! The flags for a request's options, made from the protocol's table. The worker's own reader checks their values.

use std::ffi::OsString;
use std::io::Read;
use std::path::Path;

use anyhow::{Result, anyhow};
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};
use whisperq_protocol::front_end::{Flag, FlagForm, FrontEnd, OptionSpec};
use whisperq_protocol::value::Value;
use whisperq_protocol::{Error, Options};

pub type FileFields = Fields<false>;
pub type LiveFields = Fields<true>;

pub struct Fields<const IS_LIVE: bool>(ArgMatches);

impl<const IS_LIVE: bool> Fields<IS_LIVE> {
    /// The command's options that have flags, in the order of `--help`.
    fn specs() -> Vec<&'static OptionSpec> {
        let front_end = if IS_LIVE { FrontEnd::Listen } else { FrontEnd::Transcribe };
        let mut specs = Vec::from_iter(front_end.options());
        specs.sort_by_key(|spec| spec.flags.first().map(|flag| flag.order));
        specs
    }

    pub fn options(&self) -> Result<Options> {
        let mut options = Options::default();
        for spec in Self::specs() {
            if let Some(value) = self.option_value(spec) {
                options.set(spec.name, &value).map_err(|error| with_flag_name(spec, error))?;
            }
        }
        if options.given_language().is_some() && options.languages.is_some() {
            super::unused::warn("--languages", "with --language");
        }
        // The reader takes "auto" for no language, which on the wire would mean the pool's default.
        options.language = self.0.get_one("language").cloned();
        Ok(options)
    }

    fn option_value(&self, spec: &OptionSpec) -> Option<Value> {
        let mut entries = Vec::new();
        for flag in spec.flags {
            match (flag.form, self.flag_value(flag)) {
                (_, None) => {}
                (FlagForm::Entry { key, .. }, Some(value)) => entries.push((key.to_owned(), value)),
                (_, value) => return value,
            }
        }
        (!entries.is_empty()).then_some(Value::Map(entries))
    }

    fn flag_value(&self, flag: &Flag) -> Option<Value> {
        match flag.form {
            FlagForm::Switch { value } => self.0.get_flag(flag.long).then(|| Value::Text(value.into())),
            FlagForm::Time(_) => Some(Value::Integer((*self.0.get_one::<u64>(flag.long)?).into())),
            FlagForm::NamedFile => Some(Value::List(self.0.get_many(flag.long)?.cloned().collect())),
            FlagForm::List(_) => {
                let texts = self.0.get_many::<String>(flag.long)?.map(|text| text.trim());
                let values = Vec::from_iter(
                    texts.filter(|text| !text.is_empty()).map(|text| Value::Text(text.into())),
                );
                (!values.is_empty()).then_some(Value::List(values))
            }
            _ => self.0.get_one(flag.long).cloned().map(Value::Text),
        }
    }
}

impl<const IS_LIVE: bool> Args for Fields<IS_LIVE> {
    fn augment_args(command: Command) -> Command {
        let is_entry = |flag: &Flag| matches!(flag.form, FlagForm::Entry { .. });
        let mut command = command.next_help_heading("What to ask for");
        for spec in Self::specs() {
            for (index, flag) in spec.flags.iter().enumerate() {
                let excluded =
                    spec.flags[..index].iter().filter(|earlier| !(is_entry(earlier) && is_entry(flag)));
                command =
                    command.arg(argument(flag).conflicts_with_all(excluded.map(|earlier| earlier.long)));
            }
        }
        command
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl<const IS_LIVE: bool> FromArgMatches for Fields<IS_LIVE> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self(matches.clone()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.0.clone_from(matches);
        Ok(())
    }
}

fn argument(flag: &Flag) -> Arg {
    let named = Arg::new(flag.long).long(flag.long).short(flag.short).help(flag.help);
    let named = named.visible_aliases(flag.alias).aliases(flag.hidden_alias);
    match flag.form {
        FlagForm::Text(name) | FlagForm::Entry { value_name: name, .. } => named.value_name(name),
        FlagForm::List(name) => named.value_name(name).value_delimiter(',').action(ArgAction::Append),
        FlagForm::Optional(name) | FlagForm::Count(name) => {
            named.value_name(name).num_args(0..=1).require_equals(true).default_missing_value("true")
        }
        FlagForm::NamedFile => {
            named.value_name("NAME=FILE").value_parser(named_file).action(ArgAction::Append)
        }
        FlagForm::Time(name) => named.value_name(name).value_parser(milliseconds),
        FlagForm::Switch { .. } => named.action(ArgAction::SetTrue),
    }
}

/// The reader's error, with the flag in place of the field that it names.
fn with_flag_name(spec: &OptionSpec, Error { message, .. }: Error) -> anyhow::Error {
    let renamed = spec.flags.iter().find_map(|flag| {
        let field = match flag.form {
            FlagForm::Entry { key, .. } => format!("`{}.{key}`", spec.name),
            _ => format!("`{}`", spec.name),
        };
        let (before, after) = message.split_once(&field)?;
        Some(format!("{before}--{}{after}", flag.long))
    });
    anyhow!(renamed.unwrap_or(message))
}

/// A count may follow its flag after a space, as in `--speakers 3 call.mp3`. Clap would take any file there for the count
/// too, so the two are joined with `=` first.
pub fn with_counts_joined(arguments: impl Iterator<Item = OsString>) -> Vec<OsString> {
    let flags = FrontEnd::Transcribe.options().flat_map(|spec| spec.flags);
    let counted: Vec<OsString> = flags
        .filter(|flag| matches!(flag.form, FlagForm::Count(_)))
        .map(|flag| format!("--{}", flag.long).into())
        .collect();
    let is_count = |text: &str| {
        let is_number = text.contains(|letter: char| letter.is_ascii_digit())
            && text.chars().all(|letter| letter.is_ascii_digit() || letter == '-');
        (is_number || ["true", "false"].contains(&text)) && !Path::new(text).exists()
    };
    let mut joined: Vec<OsString> = Vec::new();
    for argument in arguments {
        match joined
            .last_mut()
            .filter(|last| counted.contains(last))
            .zip(argument.to_str().filter(|text| is_count(text)))
        {
            Some((flag, count)) => flag.push(format!("={count}")),
            None => joined.push(argument),
        }
    }
    joined
}

fn named_file(text: &str) -> Result<Value, String> {
    /// Half a minute of any usual format takes less.
    const MAX_BYTES: u64 = 64 << 20;
    let (name, path) = text.split_once('=').ok_or("give a name and a file, such as Ann=ann.wav")?;
    // A shell leaves a ~ after the = as it is.
    let path = if path.starts_with("~/") { whisperq_hub::expanded(path) } else { path.into() };
    let mut audio = Vec::new();
    let read = std::fs::File::open(&path).and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut audio));
    if read.map_err(|error| format!("cannot read {}: {error}", path.display()))? as u64 > MAX_BYTES {
        return Err(format!("{} is too large for 30 s of a voice", path.display()));
    }
    Ok(Value::Map(vec![
        ("name".into(), Value::Text(name.into())),
        ("audio".into(), Value::Bytes(audio.into())),
    ]))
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
    use super::*;

    fn options(flags: &str) -> Result<Options> {
        let command = FileFields::augment_args(clap::Command::new("transcribe").no_binary_name(true));
        FileFields::from_arg_matches(
            &command.try_get_matches_from(with_counts_joined(flags.split(' ').map(Into::into)))?,
        )?
        .options()
    }

    #[test]
    fn every_field_has_a_flag() {
        let given = options(
            "-l auto --languages de,French --translate --prompt p --keywords a,b --words --return-timestamps no \
             --verbatim --statistics --split-channels --track 1 --detect-voice false --temperature 0.2 --chunk-length-s 9 \
             --subtitles VTT --max-lines 1 --max-seconds 3 --priority LOW --timeout 1.5m --id a \
             --paragraphs --speakers 2-3 --speaker-names x,y --known-speaker z=/dev/null",
        );
        let given = serde_json::to_value(given.unwrap()).unwrap();
        let schema = schemars::schema_for!(Options);
        let fields = schema.get("properties").and_then(|fields| fields.as_object()).unwrap().keys();
        let has_flag =
            |name: &&String| FrontEnd::Transcribe.option(name).is_some_and(|spec| !spec.flags.is_empty());
        // The client sets the first, and --model is a flag of every command.
        assert_eq!(Vec::from_iter(fields.filter(|name| !has_flag(name))), ["accept_object", "model"]);
        let expected = serde_json::json!({
            "language": "auto", "languages": ["de", "fr"], "task": "translate", "prompt": "p", "keywords": ["a", "b"],
            "word_timestamps": true, "return_timestamps": false, "verbatim": true, "statistics": true,
            "channels": "split", "track": 1, "detect_voice": false, "temperature": 0.2, "chunk_length_s": 9.0,
            "subtitles": "vtt", "subtitle_options": {"max_columns": 42, "max_lines": 1, "max_seconds": 3.0},
            "priority": "low", "timeout_ms": 90_000, "id": "a", "parameters": null, "paragraphs": true,
            "speakers": {"min": 2, "max": 3}, "speaker_names": ["x", "y"], "known_speakers": [{"name": "z", "audio": ""}],
        });
        assert_eq!(given, expected);
    }

    #[test]
    fn a_wrong_value_is_named_by_its_flag() {
        for flags in [
            "--max-lines 0",
            "--chunk-length-s x",
            "--language klingon",
            "--speakers 33",
            "--known-speaker Ann",
            "--timeout nan",
            "--timeout 0",
            "--translate --task translate",
            &format!("--keywords {}", "a".repeat(101)),
        ] {
            let error = options(flags).unwrap_err().to_string();
            assert!(error.contains(flags.split(' ').next().unwrap()), "{error}");
        }
    }
}
