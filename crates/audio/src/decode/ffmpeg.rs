//! The fallback for formats that are not decoded in process: ffmpeg turns them into a WAV file.
//!
//! ffmpeg gets the bytes as an open file and never a caller's name, may use only plain media formats and common audio
//! decoders, and is bounded in time and output. It exits with 0 on cut-off files and logs errors on good ones, so
//! only a few of its messages are believed.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::sync::Weak;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use whisperq_protocol::language::Language;
use whisperq_protocol::{Error, SAMPLE_RATE, quoted};

use super::limits::{DAMAGED, Limits, NO_TRACK, UNDECODABLE, bad_audio, check_length};
use super::source::Source;
use super::tracks::{Tags, Track};

/// None of these formats can name another file or an address.
const FORMATS: &str = "aac,ac3,aiff,amr,amrnb,amrwb,ape,asf,au,avi,caf,dss,dts,eac3,flac,flv,gsm,ilbc,ircam,loas,\
    matroska,mov,mp3,mpc,mpc8,mpeg,mpegts,mxf,nistsphere,ogg,oma,qcp,rm,sox,truehd,tta,voc,w64,wav,wv";
/// The decoders for what those formats carry in recordings. Video and game codecs never see a caller's bytes.
const DECODERS: &str = "aac,aac_fixed,aac_latm,ac3,ac3_fixed,adpcm_ct,adpcm_ima_oki,adpcm_ima_qt,adpcm_ima_wav,adpcm_ms,\
    adpcm_sbpro_2,adpcm_sbpro_3,adpcm_sbpro_4,adpcm_swf,adpcm_yamaha,alac,als,amrnb,amrwb,ape,atrac3,atrac3plus,cook,dca,\
    dss_sp,dvaudio,eac3,evrc,flac,g722,g723_1,g726,g726le,g729,gsm,gsm_ms,ilbc,libgsm,libgsm_ms,libopencore_amrnb,\
    libopencore_amrwb,libopus,libspeex,libvorbis,mace3,mace6,mlp,mp1,mp1float,mp2,mp2float,mp3,mp3float,mpc7,mpc8,\
    msnsiren,nellymoser,opus,pcm_alaw,pcm_bluray,pcm_dvd,pcm_f16le,pcm_f24le,pcm_f32be,pcm_f32le,pcm_f64be,pcm_f64le,\
    pcm_mulaw,pcm_s16be,pcm_s16le,pcm_s24be,pcm_s24le,pcm_s32be,pcm_s32le,pcm_s64be,pcm_s64le,pcm_s8,pcm_u8,qcelp,qdm2,\
    real_144,real_288,s302m,shorten,sipr,siren,speex,truehd,truespeech,tta,vorbis,wavpack,wmalossless,wmapro,wmav1,wmav2,\
    wmavoice";
const DECODING_ERRORS: [&str; 3] = ["Error while decoding", "Decoding error", "Error submitting packet"];
const TRUNCATION_MESSAGES: [&str; 2] = ["partial file", "ended prematurely"];
/// Times are counted from the samples, plus the gaps of under an hour that the file's own times show.
/// So false ones can neither drop samples nor end the output early.
const TIMELINE: &str = "asetpts='st(1,T-N/SR-ld(0));if(between(ld(1),0.15,3600),st(0,ld(0)+ld(1)));(N/SR+ld(0))/TB',\
    aresample=async=1:first_pts=0";
const NO_SPACE_MESSAGES: [&str; 2] = ["No space left", "Disk quota exceeded"];
/// ffmpeg's exit code says nothing of the cause: from version 6.1 on, bad input gives 255 and many others.
const SIGNAL_MESSAGES: [&str; 2] = ["Exiting normally, received signal", "system signals, hard exiting"];
const LOG_BYTES: u64 = 256 << 10;
const LOG_END_BYTES: usize = 4 << 10;
/// A conversion that takes this long is checked for audio that is too long anyway.
const MEASURE_AFTER: Duration = Duration::from_millis(400);

/// One request's ffmpeg. Its conversions share the limits of time and space and run one at a time.
pub struct Ffmpeg {
    program: String,
    timeout: Duration,
    waiter: Weak<()>,
    done: Mutex<Conversions>,
}

#[derive(Default)]
struct Conversions {
    time: Duration,
    /// Each input and its result. Items that name one object share them.
    files: Vec<(Source, Converted)>,
}

#[derive(Clone)]
pub struct Converted {
    pub wav: Source,
    log: String,
    /// ffmpeg exited with an error after it had written some audio.
    failed: bool,
    warning: Option<String>,
}

struct KillOnDrop(Child);

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Ffmpeg {
    /// Whoever waits for the results holds `waiter`. A conversion stops when nobody does.
    pub fn new(program: String, timeout: Duration, waiter: Weak<()>) -> Self {
        Self { program, timeout, waiter, done: Mutex::default() }
    }

    /// Turns a stream on its standard input into 16 kHz mono s16le on its standard output, as the bytes come.
    pub fn filter(program: &str) -> Command {
        let mut command = Command::new(program);
        command.args(["-v", "fatal", "-protocol_whitelist", "pipe", "-format_whitelist", FORMATS]);
        command.args(["-codec_whitelist", DECODERS]);
        command.args(["-analyzeduration", "500000", "-i", "pipe:0", "-map", "0:a:0", "-ac", "1"]);
        command.args(["-ar", &SAMPLE_RATE.to_string(), "-flush_packets", "1", "-f", "s16le", "pipe:1"]);
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        command
    }

    /// The total size of the converted files.
    pub fn bytes(&self) -> u64 {
        self.done.lock().bytes()
    }

    /// `None` if the program is not installed.
    pub(super) fn convert(
        &self,
        source: &Source,
        wanted: Track,
        limits: &Limits,
    ) -> Result<Option<Converted>, Error> {
        let mut done = self.done.lock();
        if let Some((_, converted)) = done.files.iter().find(|(input, _)| input.is_same_file(source)) {
            return Ok(Some(converted.clone()));
        }
        let began = Instant::now().checked_sub(done.time).unwrap_or_else(Instant::now);
        // To ffmpeg a limit of 0 is none.
        let max_bytes = (limits.max_object_bytes as u64).saturating_sub(done.bytes()).max(1);
        let converted = self.run(source, wanted, limits, max_bytes, began);
        done.time = began.elapsed();
        done.files.extend(converted.iter().flatten().map(|converted| (source.clone(), converted.clone())));
        converted
    }

    /// ffmpeg may write `max_bytes`, and its timeout counts from `began`.
    fn run(
        &self,
        source: &Source,
        wanted: Track,
        limits: &Limits,
        max_bytes: u64,
        began: Instant,
    ) -> Result<Option<Converted>, Error> {
        self.check_time(began)?;
        let failed = |error: io::Error| Error::internal(format!("cannot run ffmpeg: {error}"));
        let input = spool(source).map_err(Error::no_temporary_space)?;
        let output = tempfile::tempfile().map_err(Error::no_temporary_space)?;
        let description = self.report(&input, &[], began)?;
        let tracks: Vec<Tags> = description.lines().filter_map(tags).collect();
        let track = if tracks.is_empty() { 0 } else { wanted.choose(&tracks)? };
        let map = format!("0:a:{track}");
        let warning = wanted.warning(track, tracks.len());
        let longest = (limits.max_audio.as_secs() + 2).to_string();
        // Matroska's video has no known start until a decoder has opened, and this one only copies bytes.
        let is_matroska = description.lines().any(|line| line.starts_with("Input #0, matroska"));
        let options: &[&str] = if is_matroska { &["-c:v", "rawvideo"] } else { &[] };
        let mut command = self.command(options, &input, &output).map_err(failed)?;
        // AMR's silent frames count as errors.
        command.args(["-max_error_rate", "1", "-map", &map, "-map_metadata", "-1", "-t", &longest]);
        // Channels are kept apart, because ffmpeg's mixing can cancel them.
        command.args(["-af", TIMELINE, "-ar", &SAMPLE_RATE.to_string(), "-c:a", "pcm_s16le"]);
        command.args(["-fs", &max_bytes.to_string(), "-f", "wav", "pipe:1"]);
        // Unless the video is used too, a transport stream's clock starts with its audio. This muxer does not need
        // the picture's size, which only a decoder would find.
        let is_video = |line: &str| line.trim_start().starts_with("Stream #0:") && line.contains(": Video: ");
        if description.contains("Input #0, mpeg") && description.lines().any(is_video) {
            command.args(["-map", "0:V:0", "-c", "copy", "-frames:v", "0"]);
            command.args(["-f", "mpegts", "-y", "/dev/null"]);
        }
        let mut running = match command.stderr(Stdio::piped()).spawn() {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            child => KillOnDrop(child.map_err(failed)?),
        };
        let mut errors = running.0.stderr.take().expect("it was piped");
        let log = std::thread::spawn(move || {
            let mut log = Vec::new();
            let mut end = Vec::new();
            let _ = errors.by_ref().take(LOG_BYTES).read_to_end(&mut log);
            while let Ok(1..) = errors.by_ref().take(LOG_BYTES).read_to_end(&mut end) {
                end.drain(..end.len().saturating_sub(LOG_END_BYTES));
            }
            String::from_utf8_lossy(&[log, end].concat()).into_owned()
        });
        // Elsewhere, two programs that open /dev/stdin would move one offset.
        if cfg!(target_os = "linux") && !self.wait(&mut running, began, began.elapsed() + MEASURE_AFTER)? {
            check_length(self.measure(&input, &map, &longest, began)?.unwrap_or(0.0), limits)?;
        }
        self.wait(&mut running, began, Duration::MAX)?;
        let wav = Source::from(output);
        let log = log.join().unwrap_or_default();
        let status = running.0.wait().map_err(failed)?;
        // A file's own names and tags are printed on indented lines.
        let own_lines = || log.lines().filter(|line| !line.starts_with(' '));
        let logged =
            |messages: &[&str]| own_lines().any(|line| messages.iter().any(|message| line.contains(message)));
        // Any other signal is ffmpeg's own crash, on a file that it cannot read.
        let is_killed =
            matches!(status.signal(), Some(libc::SIGKILL | libc::SIGTERM | libc::SIGINT | libc::SIGHUP));
        let limit = limits.max_object_bytes as u64;
        match wav.len() {
            _ if is_killed || logged(&SIGNAL_MESSAGES) => {
                Err(Error::internal("ffmpeg was stopped from outside; send the request again"))
            }
            _ if logged(&NO_SPACE_MESSAGES) => Err(
                // A crafted file can put that in the log too, and a job would then be redelivered for ever.
                match tempfile::tempfile().and_then(|mut probe| probe.write_all(&vec![1; 1 << 20])) {
                    Err(error) => Error::no_temporary_space(error),
                    Ok(()) => Error::internal("ffmpeg could not write its output; send the request again"),
                },
            ),
            length if length >= max_bytes => Err(Error::too_large(format!(
                "the request's decoded audio has {} bytes or more and limits.max_object_bytes is {limit}; send it in parts",
                limit + length - max_bytes
            ))),
            0 if log.contains("matches no streams") => Err(bad_audio(NO_TRACK)),
            0 => Err(forbidden_codec(&description, track).unwrap_or_else(|| bad_audio(UNDECODABLE))),
            _ => Ok(Some(Converted { wav, log, failed: !status.success(), warning })),
        }
    }

    /// `options` are for the input.
    fn command(&self, options: &[&str], mut input: &File, output: &File) -> io::Result<Command> {
        // On macOS, /dev/stdin opens at the offset where the last program left this file.
        input.rewind()?;
        let mut command = Command::new(&self.program);
        // Ctrl-C is for the worker, which finishes its work first.
        command.process_group(0);
        // The worker's variables may hold secrets.
        let kept = std::env::vars_os().filter(|(name, _)| name == "PATH" || name == "LD_LIBRARY_PATH");
        command.env_clear().envs(kept);
        command.stdin(input.try_clone()?).stdout(output.try_clone()?).stderr(Stdio::null());
        command.args(["-nostdin", "-hide_banner", "-nostats", "-max_alloc", "268435456", "-threads", "1"]);
        // By default ffmpeg closes a transport stream's gaps from ten seconds on.
        command.args(["-dts_delta_threshold", "3600"]);
        command.args(["-codec_whitelist", DECODERS]).args(options);
        // ffmpeg seeks in a file that it opens by name, and not in `pipe:0`.
        command.args(["-protocol_whitelist", "file", "-format_whitelist", FORMATS, "-i", "file:/dev/stdin"]);
        Ok(command)
    }

    /// What ffmpeg prints with these arguments, or nothing if it cannot be run.
    fn report(&self, input: &File, arguments: &[&str], began: Instant) -> Result<String, Error> {
        let start = |report: File| {
            let mut command = self.command(&[], input, &report)?;
            Ok((KillOnDrop(command.args(arguments).stderr(report.try_clone()?).spawn()?), report))
        };
        let Ok((mut running, report)) = tempfile::tempfile().and_then(start) else {
            return Ok(String::new());
        };
        self.wait(&mut running, began, Duration::MAX)?;
        let mut text = Vec::new();
        let _ = Source::from(report).reader().take(LOG_BYTES).read_to_end(&mut text);
        Ok(String::from_utf8_lossy(&text).into_owned())
    }

    /// The audio's length by its packets, without decoding them.
    fn measure(&self, input: &File, map: &str, longest: &str, began: Instant) -> Result<Option<f64>, Error> {
        let copy = ["-v", "quiet", "-map", map, "-t", longest, "-c", "copy"];
        let progress = ["-progress", "pipe:1", "-f", "null", "-"];
        let report = self.report(input, &[&copy[..], &progress].concat(), began)?;
        Ok(report.rsplit_once("out_time=").and_then(|(_, time)| parse_time(time)))
    }

    fn check_time(&self, began: Instant) -> Result<(), Error> {
        if began.elapsed() > self.timeout || self.waiter.strong_count() == 0 {
            return Err(Error::too_large(format!(
                "decoding was stopped after {:.1} s and audio.ffmpeg_timeout_s is {}; send it in parts",
                began.elapsed().as_secs_f64(),
                self.timeout.as_secs_f64()
            )));
        }
        Ok(())
    }

    /// Waits until `max_wait` after `began` at most, and returns whether ffmpeg has ended.
    fn wait(&self, running: &mut KillOnDrop, began: Instant, max_wait: Duration) -> Result<bool, Error> {
        while matches!(running.0.try_wait(), Ok(None)) {
            self.check_time(began)?;
            if began.elapsed() > max_wait {
                return Ok(false);
            }
            std::thread::sleep(Duration::from_millis(4));
        }
        Ok(true)
    }
}

impl Conversions {
    fn bytes(&self) -> u64 {
        self.files.iter().map(|(_, converted)| converted.wav.len()).sum()
    }
}

impl Converted {
    /// `decoded` is in seconds.
    pub fn warnings(&self, decoded: f64) -> Vec<String> {
        let input = self.log.split("Stream mapping").next().unwrap_or_default();
        // With several tracks, the length is that of the longest.
        let is_promise = !input.contains("Estimating duration") && input.matches("Stream #0:").count() == 1;
        let promised =
            input.split_once("Duration: ").and_then(|(_, time)| parse_time(time)).filter(|_| is_promise);
        let logged = |messages: &[&str]| messages.iter().any(|message| self.log.contains(message));
        let damaged = self.failed
            || promised.is_some_and(|promised| promised > decoded + 0.5)
            || logged(&TRUNCATION_MESSAGES)
            // ffmpeg cannot decode the frames that AMR sends in silence.
            || (logged(&DECODING_ERRORS) && !input.contains(": Audio: amr_"));
        let damage = damaged.then(|| DAMAGED.to_owned());
        damage.into_iter().chain(self.warning.clone()).collect()
    }
}

/// Reads a line such as `Stream #0:2(ger): Audio: ac3, 48000 Hz (default)`.
fn tags(line: &str) -> Option<Tags> {
    let (stream, rest) = line.trim_start().strip_prefix("Stream #0:")?.split_once(": Audio:")?;
    let language = stream.split_once('(').and_then(|(_, code)| Language::parse(code.trim_end_matches(')')));
    Some(Tags { language, is_default: rest.contains("(default)") })
}

/// The refusal for a track whose decoder is not among `DECODERS`.
fn forbidden_codec(description: &str, track: usize) -> Option<Error> {
    let line = description.lines().filter(|line| tags(line).is_some()).nth(track)?;
    let codec = line.split_once(": Audio: ")?.1.split([' ', ',']).next()?;
    let is_refused = description.contains(&format!("Codec ({codec}) not on whitelist"));
    is_refused.then(|| {
        bad_audio(format!("the codec {} is not taken; convert the file to FLAC or Opus", quoted(codec)))
    })
}

fn spool(source: &Source) -> io::Result<File> {
    match source {
        Source::File(file, _) if file.metadata()?.len() == source.len() => file.try_clone(),
        _ => {
            let mut file = tempfile::tempfile()?;
            io::copy(&mut source.reader(), &mut file).map(|_| file)
        }
    }
}

/// Seconds, from text that starts with `01:02:03.45`.
fn parse_time(text: &str) -> Option<f64> {
    let mut parts = text.split([',', '\n']).next()?.split(':');
    parts.try_fold(0.0, |total, part| Some(60.0 * total + part.trim().parse::<f64>().ok()?))
}
