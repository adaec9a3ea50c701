//! Live streams. This file admits one, `inbox` takes its frames, and `driver` runs it against the engine.

mod driver;
mod in_process;
mod inbox;
mod tally;

use std::time::Instant;

use whisperq_core::session::live::{Intake, Stream};
use whisperq_model::Window;
use whisperq_protocol::live::{MAX_AHEAD_S, Open};
use whisperq_protocol::{Error, Options, samples};

use crate::pipeline::Pipeline;
pub use driver::Live;
pub(crate) use in_process::InProcess;
use inbox::Inbox;
pub use tally::Tally;

impl Pipeline {
    /// The options that an opening begins with.
    pub fn stream_defaults(&self) -> Options {
        let mut defaults = self.settings.defaults.clone();
        // A final has its own times, and timestamp tokens would only cost steps.
        defaults.return_timestamps = Some(false);
        defaults.subtitles = None;
        defaults.channels = None;
        defaults.paragraphs = None;
        defaults
    }

    pub fn admit_stream(&self, open: &Open) -> Result<Live, Error> {
        let format = open.format;
        if open.options.speaker_count(format.channels > 1).is_some() {
            self.check_speakers()?;
        }
        let mut warnings = open.warnings.clone();
        let settings = self.session_settings(&open.options, &mut warnings)?;
        let max_ahead = format.bytes(MAX_AHEAD_S);
        // Audio that is not settled is held as it came, or as samples.
        let bytes = (max_ahead as usize).max(samples(MAX_AHEAD_S) * size_of::<f32>() * format.channels);
        let limit = self.runner.queue_bytes();
        if bytes > limit {
            return Err(Error::too_large(format!(
                "a minute of such audio takes {bytes} bytes and queue.max_bytes is {limit}"
            )));
        }
        let route = settings.routes.route(settings.routes.given);
        warnings.extend(route.warnings.iter().cloned());
        let slot = self.streams.admit(format.channels, self.max_streams_like(&route.template))?;
        let admission = self.runner.admit_stream(bytes)?;
        let mut stream = Stream::new(settings, open);
        stream.warnings = warnings;
        let inbox = Inbox::new(format, Intake::new(format, open.offset, max_ahead));
        Ok(Live { admission, slot, stream, inbox, max_ahead })
    }

    /// Each channel counts.
    pub fn open_streams(&self) -> usize {
        self.streams.policy().channels()
    }

    /// `live.max_streams`, or what the first model can keep up with.
    pub fn max_streams(&self) -> usize {
        self.max_streams_like(&Window::plain(Vec::new()))
    }

    /// The lag that 95% of the last minute's finals stayed under.
    pub fn lag_s(&self) -> Option<f64> {
        self.streams.policy().lag_s(Instant::now())
    }

    fn max_streams_like(&self, template: &Window) -> usize {
        let cost = |samples| self.runner.cost(template, samples);
        self.settings
            .live
            .max_streams
            .unwrap_or_else(|| self.streams.policy().capacity(self.runner.trial_pace(), cost))
    }
}
