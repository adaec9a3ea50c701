//! Audio files, through symphonia and libopus. The format is judged from the bytes.

use std::sync::LazyLock;
use std::time::Duration;

use symphonia::core::codecs::audio::{AudioCodecParameters, AudioDecoder, AudioDecoderOptions};
use symphonia::core::codecs::registry::CodecRegistry;
use symphonia::core::errors::Error as MediaError;
use symphonia::core::formats::probe::Hint;
use symphonia::core::formats::{FormatReader, Track, TrackType};
use symphonia::core::io::MediaSourceStream;
use symphonia::core::packet::Packet;

use super::source::Source;
use super::{Block, Decoder, bad_audio, check_format};
use crate::protocol::Error;

/// After this many errors in a row, the rest of a file is given up.
const PATIENCE: usize = 100;

static CODECS: LazyLock<CodecRegistry> = LazyLock::new(|| {
    let mut codecs = CodecRegistry::new();
    symphonia::default::register_enabled_codecs(&mut codecs);
    codecs.register_audio_decoder::<symphonia_adapter_libopus::OpusDecoder>();
    codecs
});

pub struct Container {
    packets: Packets,
    codec: Box<dyn AudioDecoder>,
    duration: f64,
    /// The length that the header promises, if it makes a promise.
    promised: Option<f64>,
    decoded: f64,
    damaged: bool,
}

/// The packets of a file's audio track.
struct Packets {
    format: Box<dyn FormatReader>,
    track: Track,
    /// A chained stream has begun, with parameters of its own.
    restarted: bool,
    damaged: bool,
}

impl Container {
    /// Counting stops at `longest`.
    pub fn open(source: Source, longest: Duration) -> Result<Self, Error> {
        let mut survey = Packets::open(&source)?;
        let codec = survey.codec()?;
        let promised = survey.promised(&source);
        // Headers lie, and walking the packets costs little beside decoding them.
        let mut duration = 0.0;
        while let Some(packet) = survey.next().filter(|_| duration <= longest.as_secs_f64()) {
            duration = match survey.seconds(packet.dur.get()) {
                0.0 => survey
                    .seconds(packet.pts.get().saturating_sub(survey.track.start_ts.get()).max(0) as u64)
                    .max(duration),
                length => duration + length,
            };
        }
        Ok(Self {
            packets: Packets::open(&source)?,
            codec,
            duration,
            promised,
            decoded: 0.0,
            damaged: ends_inside_ogg_page(&source),
        })
    }

    fn decode(&mut self, packet: &Packet) -> Option<Block> {
        let buffer = self.codec.decode(packet).ok()?;
        let mut channels = Vec::new();
        buffer.copy_to_vecs_planar(&mut channels);
        Some(Block { rate: buffer.spec().rate() as usize, channels })
    }
}

impl Decoder for Container {
    fn duration(&self) -> f64 {
        self.duration
    }

    fn next(&mut self) -> Result<Option<Block>, Error> {
        while let Some(packet) = self.packets.next() {
            if std::mem::take(&mut self.packets.restarted) {
                self.codec = self.packets.codec()?;
            }
            let mut block = self.decode(&packet);
            if block.is_none() {
                // A decoder refuses a change of rate or channels, which a new one accepts.
                self.codec = self.packets.codec()?;
                block = self.decode(&packet);
            }
            match block {
                Some(block) if block.channels.first().is_none_or(Vec::is_empty) => {}
                Some(block) => {
                    self.decoded += block.channels[0].len() as f64 / block.rate as f64;
                    return Ok(Some(block));
                }
                None => self.damaged = true,
            }
        }
        Ok(None)
    }

    fn warnings(&self) -> Vec<String> {
        match self.promised {
            Some(promised) if promised > self.decoded + 0.25 => vec![format!(
                "the file is cut off or damaged: its header promises {promised:.1} s, and {:.1} s could be decoded",
                self.decoded
            )],
            _ if self.damaged || self.packets.damaged => {
                vec!["the file is cut off or damaged, and parts of it could not be decoded".into()]
            }
            _ => Vec::new(),
        }
    }
}

/// Ogg promises no length, so this is the only sign that a file is cut off.
fn ends_inside_ogg_page(source: &Source) -> bool {
    const MARK: &[u8] = b"OggS\0";
    const HEADER: usize = 27;
    const LONGEST_PAGE: usize = HEADER + 255 * 256;
    if !source.bytes(0, MARK.len()).is_ok_and(|head| head == MARK) {
        return false;
    }
    let tail =
        source.bytes(source.len().saturating_sub(LONGEST_PAGE as u64), LONGEST_PAGE).unwrap_or_default();
    let page = &tail[tail.windows(MARK.len()).rposition(|bytes| bytes == MARK).unwrap_or(0)..];
    let sizes = page.get(HEADER - 1).and_then(|count| page[HEADER..].get(..usize::from(*count)));
    sizes.is_none_or(|sizes| {
        page.len() < HEADER + sizes.iter().map(|size| 1 + usize::from(*size)).sum::<usize>()
    })
}

impl Packets {
    fn open(source: &Source) -> Result<Self, Error> {
        let stream = MediaSourceStream::new(Box::new(source.reader()), Default::default());
        let format = symphonia::default::get_probe().probe(
            &Hint::new(),
            stream,
            Default::default(),
            Default::default(),
        );
        let format = format.map_err(|_| bad_audio("this is not audio, or it is cut off or in a format that cannot be read; send WAV, FLAC, MP3, M4A or Ogg"))?;
        let track = format
            .default_track(TrackType::Audio)
            .ok_or_else(|| bad_audio("the file has no audio track"))?
            .clone();
        Ok(Self { format, track, restarted: false, damaged: false })
    }

    fn parameters(&self) -> Option<&AudioCodecParameters> {
        self.track.codec_params.as_ref()?.audio()
    }

    fn codec(&self) -> Result<Box<dyn AudioDecoder>, Error> {
        let unreadable = || bad_audio("the audio's codec cannot be decoded; send WAV, FLAC, MP3, M4A or Ogg");
        let parameters = self.parameters().ok_or_else(unreadable)?;
        if let (Some(rate), Some(channels)) = (parameters.sample_rate, &parameters.channels) {
            check_format(rate as usize, channels.count())?;
        }
        // Gapless decoding would drop whatever lies past the length in a header.
        CODECS
            .make_audio_decoder(parameters, &AudioDecoderOptions::default().gapless(false))
            .map_err(|_| unreadable())
    }

    fn seconds(&self, ticks: u64) -> f64 {
        self.track
            .time_base
            .map_or(0.0, |base| ticks as f64 * f64::from(base.numer.get()) / f64::from(base.denom.get()))
    }

    fn promised(&self, source: &Source) -> Option<f64> {
        let head = source.bytes(0, 8).ok()?;
        // A writer to a pipe cannot know the size, and puts the largest there is.
        let streamed = head.starts_with(b"RIFF") && head.get(7).is_some_and(|byte| *byte >= 0x7f);
        // Without a Xing frame, which also gives the delay, an MPEG stream's length is a guess.
        let guessed = matches!(self.format.format_info().short_name, "mp1" | "mp2" | "mp3" | "aac")
            && self.track.delay.is_none();
        Some(self.seconds(self.track.duration?.get())).filter(|_| !streamed && !guessed)
    }

    fn next(&mut self) -> Option<Packet> {
        let mut errors = 0;
        while errors < PATIENCE {
            match self.format.next_packet() {
                Ok(Some(packet)) if packet.track_id != self.track.id => {}
                Ok(packet) => return packet,
                // Complete streams end this way too, where a length was not known in advance.
                Err(MediaError::IoError(_)) => return None,
                Err(MediaError::ResetRequired) => {
                    self.track = self.format.default_track(TrackType::Audio)?.clone();
                    self.restarted = true;
                    errors += 1;
                }
                Err(_) => {
                    self.damaged = true;
                    errors += 1;
                }
            }
        }
        None
    }
}
