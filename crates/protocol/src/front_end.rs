//! How a request option is offered outside the wire protocol. The table in `options.rs` says so for each.

/// A place that takes only some of the options. Requests and jobs take them all.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FrontEnd {
    /// The opening of a live stream.
    Live,
    /// The gateway's multipart form. Fields that the gateway itself acts on, such as `subtitles`, are not marked.
    Form,
    /// The `transcription` of a Realtime session.
    Realtime,
    /// The flags of `whisperq transcribe`.
    Transcribe,
    /// The flags of `whisperq listen`.
    Listen,
    /// The `[defaults]` settings. `config/whisperq.toml` must have the key.
    Defaults,
}

/// What front ends need of one row of the options' table.
pub struct OptionSpec {
    pub name: &'static str,
    pub(crate) type_name: &'static str,
    pub(crate) front_ends: &'static [FrontEnd],
    /// They exclude each other, except that several [`FlagForm::Entry`] flags make one map.
    pub flags: &'static [Flag],
}

impl OptionSpec {
    pub fn is_list(&self) -> bool {
        self.type_name.starts_with("Vec")
    }
}

/// A command-line flag that sets an option.
#[derive(Clone, Copy)]
pub struct Flag {
    /// `--help` lists flags by this number.
    pub order: u8,
    pub long: &'static str,
    pub form: FlagForm,
    pub help: &'static str,
    pub short: Option<char>,
    pub alias: Option<&'static str>,
    pub hidden_alias: Option<&'static str>,
}

/// What a flag takes. A single string is the value's name in `--help`.
#[derive(Clone, Copy)]
pub enum FlagForm {
    /// `--flag VALUE`
    Text(&'static str),
    /// `--flag A,B`, which may be repeated.
    List(&'static str),
    /// `--flag=VALUE`, or `--flag` alone for true.
    Optional(&'static str),
    /// `--flag 3`, `--flag=2-4`, or `--flag` alone for true.
    Count(&'static str),
    /// `--flag NAME=FILE`, which may be repeated, for a list of maps with `name` and `audio`.
    NamedFile,
    /// `--flag 10m`, for an option in milliseconds.
    Time(&'static str),
    /// `--flag` alone, which stands for `value`.
    Switch { value: &'static str },
    /// `--flag VALUE`, for one key of an option that is a map.
    Entry { key: &'static str, value_name: &'static str },
}

pub(crate) const fn flag(order: u8, long: &'static str, form: FlagForm, help: &'static str) -> Flag {
    Flag { order, long, form, help, short: None, alias: None, hidden_alias: None }
}
