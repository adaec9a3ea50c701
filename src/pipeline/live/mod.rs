//! Admits live streams. `streams` counts them and watches their lag, and `driver` runs one on what its `inbox` gets.

mod driver;
mod inbox;
mod streams;

use std::time::Duration;

use bytes::Bytes;
use whisperq_core::session::Route;
use whisperq_core::session::live::{Intake, Stream};
use whisperq_model::Window;
use whisperq_protocol::live::MAX_AHEAD_S;
use whisperq_protocol::live::Open;
use whisperq_protocol::{Error, Options, samples};

use super::Pipeline;
pub use driver::Live;
pub use streams::Streams;

/// The capacity is reckoned for callers who talk without a rest, in utterances of this length.
const USUAL_UTTERANCE_S: f64 = 5.0;
/// Finals may take this share of the engine's time. The rest absorbs utterances that end together.
const UTILISATION: f64 = 0.6;
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// For discovery.
pub struct Load {
    pub streams: usize,
    pub max_streams: usize,
    pub lag_s: Option<f64>,
}

impl Pipeline {
    pub fn read_opening(&self, body: &Bytes, options_header: Option<&str>) -> Result<Open, Error> {
        // A final has its own times, and timestamp tokens would only cost steps.
        let mut defaults = Options::clone(&self.defaults);
        (defaults.return_timestamps, defaults.subtitles, defaults.channels) = (Some(false), None, None);
        Open::read(body, options_header, &defaults)
    }

    pub fn admit_stream(&self, open: &Open) -> Result<Live, Error> {
        let (format, mut warnings) = (open.format, open.warnings.clone());
        let settings = self.session_settings(&open.options, &mut warnings)?;
        let max_ahead = format.bytes(MAX_AHEAD_S);
        // What is unsettled is held as it came, or as samples.
        let bytes = (max_ahead as usize).max(samples(MAX_AHEAD_S) * size_of::<f32>() * format.channels);
        if bytes > self.settings.schedule.max_bytes {
            let most = self.settings.schedule.max_bytes;
            return Err(Error::too_large(format!(
                "a minute of such audio takes {bytes} bytes and queue.max_bytes is {most}"
            )));
        }
        let Route { template, warnings: own, .. } = settings.routes.route(settings.routes.given);
        warnings.extend(own.iter().cloned());
        let place = self.streams.admit(format.channels, self.max_streams(template))?;
        let admission = self.runner.admit_stream(bytes)?;
        let mut stream = Stream::new(settings, open);
        stream.warnings = warnings;
        let intake = Intake::new(format, open.offset, max_ahead);
        Ok(Live { admission, place, stream, intake, format, partials: open.partials, max_ahead })
    }

    pub fn live_load(&self) -> Load {
        let max_streams = self.max_streams(&Window::plain(Vec::new()));
        Load { streams: self.streams.channels(), max_streams, lag_s: self.streams.lag() }
    }

    fn max_streams(&self, template: &Window) -> usize {
        let measured = || {
            // The pace of full batches of files, or of the last streams to leave, says little about a new crowd.
            let pace = self.streams.pace().unwrap_or(self.runner.trial_pace());
            let each = pace * self.runner.cost(template, samples(USUAL_UTTERANCE_S)) as f64;
            (UTILISATION * USUAL_UTTERANCE_S / each).clamp(1.0, 100_000.0) as usize
        };
        self.settings.live.max_streams.unwrap_or_else(measured)
    }
}
