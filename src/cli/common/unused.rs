//! Warns of flags and settings that can have no effect.

use whisperq_client::settings as client;
use whisperq_settings::Layers;

use super::terminal::report;
use crate::settings::Settings;

/// The settings that decide what a worker writes and how fast, and that a caller may hope to change.
const TRANSCRIBING_SECTIONS: &[&str] =
    &["model.", "engine.", "audio.", "speakers.", "batch.", "queue.", "limits.", "defaults."];

/// What a command does, which decides the settings that it reads.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Worker,
    Gateway,
    /// A gateway with the models in its own process.
    LocalGateway,
    /// Has the pool transcribe files.
    Caller,
    /// Has the pool transcribe a live stream.
    Listener,
    /// Transcribes in its own process.
    Local,
    /// Asks the pool about workers or jobs.
    Observer,
    /// May read any setting.
    Tool,
}

impl Role {
    fn reads(self, key: &str) -> bool {
        let is_among = |starts: &[&str]| starts.iter().any(|start| key.starts_with(start));
        is_among(&["log."])
            || match self {
                Self::Worker => !is_among(&["gateway."]),
                Self::Gateway => is_among(&[
                    "nats.",
                    "gateway.",
                    "shutdown.",
                    "jobs.replicas",
                    "jobs.results_",
                    "limits.request_timeout_s",
                    "limits.max_audio_seconds",
                    "limits.max_object_bytes",
                    "audio.ffmpeg_timeout_s",
                ]),
                Self::LocalGateway => Self::Local.reads(key) || is_among(&["gateway.", "live.", "shutdown."]),
                Self::Caller | Self::Observer => is_among(&["nats."]),
                Self::Listener => is_among(&["nats."]) || key == "audio.ffmpeg",
                Self::Local => {
                    let pool_only = [
                        "limits.request_timeout_s",
                        "limits.max_items",
                        "defaults.timeout_ms",
                        "defaults.accept_object",
                    ];
                    is_among(TRANSCRIBING_SECTIONS) && !is_among(&pool_only)
                }
                Self::Tool => true,
            }
    }

    /// `flags` are the keys on the command line, and `ambient` those in the file and the environment. Several
    /// commands may share the latter, so those are named only if they look as if they would change a transcript.
    pub fn warn_of_settings(self, flags: &[String], ambient: &[String]) {
        let is_misleading = |key: &&String| {
            matches!(self, Self::Caller | Self::Listener)
                && TRANSCRIBING_SECTIONS.iter().any(|start| key.starts_with(start))
        };
        let given = flags.iter().chain(ambient.iter().filter(is_misleading));
        let unread: std::collections::BTreeSet<_> =
            given.filter(|key| !self.reads(key)).map(String::as_str).collect();
        let why = match self {
            Self::Caller => {
                "here, because the workers have their own settings; --local would use this process's"
            }
            Self::Listener | Self::Gateway => "here, because the workers have their own settings",
            Self::Local | Self::LocalGateway => "with --local",
            _ => "on this command",
        };
        match &Vec::from_iter(unread)[..] {
            [] => {}
            [key] => warn(&format!("the setting {key}"), why),
            keys => warn(&format!("each of the settings {}", keys.join(", ")), why),
        }
    }

    /// Resets a caller's copy of the workers' limits to the defaults, because it is warned that they have no effect.
    pub fn drop_worker_limits(self, settings: &mut Settings) -> anyhow::Result<()> {
        if matches!(self, Self::Caller | Self::Listener | Self::Observer) {
            let defaults = client::Settings::read(&Layers::new(None, [], &[])?)?;
            settings.pool = client::Settings { nats: settings.pool.nats.clone(), ..defaults };
        }
        Ok(())
    }
}

pub fn warn(what: &str, when: &str) {
    report(format_args!("whisperq: warning: {what} has no effect {when}"));
}
