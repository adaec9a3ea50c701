//! Compressed audio, through symphonia and libopus.

use std::collections::HashMap;
use std::sync::LazyLock;
use std::time::Duration;

use symphonia::core::codecs::audio::{AudioCodecParameters, AudioDecoder, AudioDecoderOptions, well_known};
use symphonia::core::codecs::registry::CodecRegistry;
use symphonia::core::errors::Error as MediaError;
use symphonia::core::formats::probe::Hint;
use symphonia::core::formats::{FormatReader, Track, TrackType};
use symphonia::core::io::MediaSourceStream;
use symphonia::core::packet::Packet;
use whisperq_protocol::language::Language;
use whisperq_protocol::{Error, SAMPLE_RATE};

use super::block::{Block, Decoder};
use super::frames::Hole;
use super::layout::{Kind, Part};
use super::limits::{DAMAGED, NO_AUDIO, NO_TRACK, UNDECODABLE, Unopened, bad_audio, check_format};
use super::matroska;
use super::mp4::{self, Timeline};
use super::tracks::{self, Tags};

/// This many packets are decoded on opening, to see that they can be.
const TRIAL_PACKETS: usize = 8;
const MAX_TRACKS: usize = 64;
/// After this many errors in a row, the rest of a file is given up.
const MAX_ERRORS: usize = 100;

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
    channels: usize,
    decoded: f64,
    damaged: bool,
    /// `None` if the packets' times are not believed.
    origin: Option<f64>,
    /// The holes still to come, last first.
    holes: Vec<Hole>,
    /// The seconds in the holes and the damaged frames so far.
    lost: f64,
    kind: Kind,
    /// Where the latest packet ends, in the track's own time.
    reached: f64,
}

/// The packets of a file's audio track.
struct Packets {
    format: Box<dyn FormatReader>,
    track: Track,
    timeline: Timeline,
    count: u64,
    /// The earliest time of any track so far. In MP4 it is 0.
    earliest: f64,
    damaged: bool,
    warning: Option<String>,
}

impl Container {
    /// Measuring stops past `max_length`.
    pub fn open(part: &Part, wanted: tracks::Track, max_length: Duration) -> Result<Self, Unopened> {
        let mut probe = Self::unmeasured(part, wanted)?;
        let mut claimed = 0.0;
        let mut count = 0.0;
        let mut decoded = Vec::new();
        let mut latest = f64::MIN;
        let mut is_ordered = true;
        // Headers lie, and walking the packets costs little beside decoding them.
        while let Some((packet, time)) = probe.packets.next() {
            if decoded.len() < TRIAL_PACKETS
                && count < (MAX_ERRORS + TRIAL_PACKETS) as f64
                && let Some(block) = probe.decode(&packet)?
            {
                probe.channels = block.channels.len();
                decoded.push(block.seconds());
            }
            let packets = &probe.packets;
            let since_start = packet.pts.get().saturating_sub(packets.track.start_ts.get()).max(0) as u64;
            claimed = match packets.seconds(packet.dur.get()) {
                0.0 => packets.seconds(since_start).max(claimed),
                length => claimed + length,
            };
            count += 1.0;
            if let Some(time) = time {
                is_ordered = is_ordered && time > latest - 1.0;
                latest = latest.max(time);
            }
            // Packets vary in length by a factor of about 8; far beyond that their times are false.
            let counted = count * decoded.iter().sum::<f64>() / decoded.len().max(1) as f64;
            probe.duration =
                if (counted / 16.0..=counted * 16.0).contains(&claimed) { claimed } else { counted };
            if probe.duration > max_length.as_secs_f64() {
                break;
            }
        }
        if decoded.is_empty() {
            let is_empty = count == 0.0 && !probe.packets.damaged;
            return Err(Unopened::Foreign(bad_audio(if is_empty { NO_AUDIO } else { UNDECODABLE })));
        }
        // Times that go back, reach past the limit or hide everything are false.
        let origin = Some(probe.packets.earliest)
            .filter(|origin| is_ordered && (-1.0..max_length.as_secs_f64()).contains(&(latest - origin)));
        let duration = origin.map_or(0.0, |origin| latest - origin).max(probe.duration);
        Ok(Self { duration, origin, channels: probe.channels, ..Self::unmeasured(part, wanted)? })
    }

    fn unmeasured(part: &Part, wanted: tracks::Track) -> Result<Self, Unopened> {
        let packets = Packets::open(part, wanted)?;
        Ok(Self {
            codec: packets.codec()?,
            packets,
            duration: 0.0,
            channels: 1,
            decoded: 0.0,
            origin: None,
            holes: part.holes.iter().rev().cloned().collect(),
            lost: 0.0,
            kind: part.kind,
            reached: 0.0,
            damaged: false,
        })
    }

    /// `None` for a packet that is damaged or has no samples.
    fn decode(&mut self, packet: &Packet) -> Result<Option<Block>, Unopened> {
        let attempt = |codec: &mut dyn AudioDecoder| {
            let buffer = codec.decode(packet).ok()?;
            let mut channels = Vec::new();
            buffer.copy_to_vecs_planar(&mut channels);
            Some(Block { rate: buffer.spec().rate() as usize, channels, time: None })
        };
        let mut block = attempt(&mut *self.codec);
        if block.is_none() {
            // A decoder refuses a change of rate or channels, which a new one accepts.
            self.codec = self.packets.codec()?;
            block = attempt(&mut *self.codec);
        }
        self.damaged |= block.is_none();
        Ok(block.filter(|block| block.seconds() > 0.0))
    }
}

impl Decoder for Container {
    fn duration(&self) -> f64 {
        self.duration
    }

    fn channels(&self) -> usize {
        self.channels
    }

    fn origin(&self) -> f64 {
        self.origin.unwrap_or(0.0)
    }

    fn next(&mut self) -> Result<Option<Block>, Error> {
        let mut undecoded = 0.0;
        while let Some((packet, mut time)) = self.packets.next() {
            let Some(block) = self.decode(&packet).map_err(Unopened::into_error)? else {
                undecoded += 1.0;
                continue;
            };
            self.reached = media_time(&self.packets.track, &packet) + self.packets.seconds(packet.dur.get());
            // MP3 and ADTS frames carry no times, and symphonia's are wrong after a change of rate.
            if self.kind == Kind::Frames {
                self.lost += undecoded * block.seconds();
                while let Some(hole) = self.holes.pop_if(|hole| hole.frames_before < self.packets.count) {
                    self.lost += hole.seconds;
                }
                time = Some(self.origin() + self.decoded + self.lost);
            }
            self.decoded += block.seconds();
            if self.origin.is_none() || time.is_some() {
                return Ok(Some(Block { time: self.origin.and(time), ..block }));
            }
        }
        Ok(None)
    }

    fn warnings(&self) -> Vec<String> {
        // An MP4 track's length includes its gaps.
        let present = if self.kind == Kind::Mp4 { self.reached } else { self.decoded };
        let damage = match self.packets.promised() {
            Some(promised) if promised > present + 0.25 => Some(format!(
                "{DAMAGED}: its header promises {promised:.1} s, and {:.1} s could be decoded",
                self.decoded
            )),
            _ => (self.damaged || self.packets.damaged).then(|| DAMAGED.to_owned()),
        };
        damage.into_iter().chain(self.packets.warning.clone()).collect()
    }
}

impl Packets {
    fn open(part: &Part, wanted: tracks::Track) -> Result<Self, Unopened> {
        let stream = MediaSourceStream::new(Box::new(part.source.reader()), Default::default());
        let format = symphonia::default::get_probe()
            .probe(&Hint::new(), stream, Default::default(), Default::default())
            .map_err(|_| Unopened::Foreign(bad_audio(UNDECODABLE)))?;
        // A track in a codec that symphonia has never heard of does not count as audio.
        let audible = format.tracks().iter().filter(|track| track.track_type() == Some(TrackType::Audio));
        let audible: Vec<&Track> = audible.collect();
        let view = &mut part.source.view();
        if audible.is_empty() {
            return Err(Unopened::Foreign(bad_audio(format!(
                "{NO_TRACK}, or it needs ffmpeg, which the worker lacks"
            ))));
        }
        let not_default = if part.kind == Kind::Matroska { matroska::not_default(view) } else { Vec::new() };
        let mut mp4_tracks = if part.kind == Kind::Mp4 { mp4::tracks(view) } else { HashMap::new() };
        let tags = |track: &&Track| match mp4_tracks.get(&track.id) {
            Some(track) => track.tags,
            None => Tags {
                language: track.language.as_deref().and_then(Language::parse),
                is_default: !not_default.contains(&track.id.into()),
            },
        };
        let tags: Vec<Tags> = audible.iter().take(MAX_TRACKS).map(tags).collect();
        let chosen = wanted.choose(&tags).map_err(Unopened::Foreign)?;
        let track = audible[chosen].clone();
        let warning = wanted.warning(chosen, tags.len());
        let timeline = mp4_tracks.remove(&track.id).map(|track| track.timeline).unwrap_or_default();
        Ok(Self { format, track, timeline, count: 0, earliest: f64::MAX, damaged: false, warning })
    }

    fn parameters(&self) -> Option<&AudioCodecParameters> {
        self.track.codec_params.as_ref()?.audio()
    }

    fn codec(&self) -> Result<Box<dyn AudioDecoder>, Unopened> {
        let parameters = self.parameters().ok_or_else(|| Unopened::foreign("this codec's"))?;
        if let (Some(rate @ 1..), Some(channels)) = (parameters.sample_rate, &parameters.channels) {
            check_format(rate as usize, channels.count())?;
        }
        let name = match parameters.codec {
            well_known::CODEC_ID_AAC => "multichannel or extended AAC",
            well_known::CODEC_ID_OPUS => "multichannel Opus",
            well_known::CODEC_ID_AC3 | well_known::CODEC_ID_EAC3 => "AC-3",
            well_known::CODEC_ID_DCA => "DTS",
            well_known::CODEC_ID_SPEEX => "Speex",
            _ => "this codec's",
        };
        // Gapless decoding would drop whatever lies past the length in a header.
        let options = AudioDecoderOptions::default().gapless(false);
        let mut parameters = parameters.clone();
        if is_opus(&parameters) {
            // Opus decodes at any rate, which saves resampling.
            parameters.sample_rate = Some(SAMPLE_RATE as u32);
        }
        CODECS.make_audio_decoder(&parameters, &options).map_err(|_| Unopened::foreign(name))
    }

    fn seconds(&self, ticks: u64) -> f64 {
        ticks as f64 * tick(&self.track)
    }

    /// The length that the header promises, if it makes a promise.
    fn promised(&self) -> Option<f64> {
        // Without a Xing frame, which also gives the delay, an MPEG stream's length is a guess.
        let guessed = matches!(self.format.format_info().short_name, "mp1" | "mp2" | "mp3" | "aac")
            && self.track.delay.is_none();
        Some(self.seconds(self.track.duration?.get())).filter(|_| !guessed)
    }

    /// The next packet, with the time at which it is played, or `None` if an edit list hides it.
    fn next(&mut self) -> Option<(Packet, Option<f64>)> {
        let mut packet = self.read()?;
        if self.parameters().is_some_and(is_opus) {
            // Opus's trims count at 48 kHz, and the decoder skips the start by itself.
            packet.trim_start = 0u64.into();
            packet.trim_end = (packet.trim_end.get() / 3).into();
        }
        let start = media_time(&self.track, &packet);
        let length = self.seconds(packet.dur.get());
        let time = self.timeline.place(self.count, start, length);
        self.count += 1;
        Some((packet, time))
    }

    /// Passes over damage and the packets of other tracks.
    fn read(&mut self) -> Option<Packet> {
        let mut errors = 0;
        while errors < MAX_ERRORS {
            match self.format.next_packet() {
                Ok(Some(packet)) => {
                    let mut tracks = self.format.tracks().iter().take(MAX_TRACKS);
                    if let Some(track) = tracks.find(|track| track.id == packet.track_id) {
                        self.earliest = self.earliest.min(media_time(track, &packet));
                    }
                    if packet.track_id == self.track.id {
                        return Some(packet);
                    }
                }
                // Complete streams end with an I/O error too, where a length was not known in advance.
                Ok(None) | Err(MediaError::IoError(_)) => return None,
                Err(_) => {
                    self.damaged = true;
                    errors += 1;
                }
            }
        }
        None
    }
}

/// The unit of a track's times, in seconds.
fn tick(track: &Track) -> f64 {
    track.time_base.map_or(0.0, |base| f64::from(base.numer.get()) / f64::from(base.denom.get()))
}

fn media_time(track: &Track, packet: &Packet) -> f64 {
    packet.pts.get() as f64 * tick(track)
}

fn is_opus(parameters: &AudioCodecParameters) -> bool {
    parameters.codec == well_known::CODEC_ID_OPUS
}
