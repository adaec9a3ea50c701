//! Sounds lie where a player has them. The files hold a steady sound, so that silence shows a gap.

use std::ops::Range;
use std::process::Command;

use super::*;
use crate::vad::stretches;

const FRAGMENTED: &str = "-frag_duration 1000000 -f mp4 -movflags default_base_moof";

fn ffmpeg(arguments: &str) -> Vec<u8> {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut command = Command::new("ffmpeg");
    command.args(["-nostdin", "-v", "error", "-y"]).args(arguments.split_whitespace()).arg(file.path());
    let output = command.output().expect("ffmpeg runs; scripts/test installs it");
    assert!(output.status.success(), "{arguments}: {}", String::from_utf8_lossy(&output.stderr));
    std::fs::read(file).unwrap()
}

/// Eight seconds.
fn tone(output: &str) -> Vec<u8> {
    ffmpeg(&format!("-f lavfi -i sine=r=48000:d=8 {output}"))
}

/// The stretches that have sound, in seconds.
fn assert_sound_at(name: &str, file: Vec<u8>, expected: &[(f64, f64)], tolerance: f64) {
    let samples = crate::samples(file).unwrap_or_else(|error| panic!("{name}: {error:?}"));
    let loud: Vec<bool> = samples.chunks(160).map(|frame| crate::level::amplitude(frame) > 0.01).collect();
    let found: Vec<_> =
        stretches(&loud, 30).iter().map(|run| (run.start as f64 / 100.0, run.end as f64 / 100.0)).collect();
    let is_near = |(a, b): (&(f64, f64), &(f64, f64))| (a.0 - b.0).abs().max((a.1 - b.1).abs()) < tolerance;
    assert!(found.len() == expected.len() && found.iter().zip(expected).all(is_near), "{name}: {found:?}");
}

/// Where the boxes with this name begin.
fn box_starts(file: &[u8], name: &str) -> Vec<usize> {
    memchr::memmem::find_iter(file, name).map(|at| at - 4).collect()
}

fn without_fragments(mut file: Vec<u8>, lost: Range<usize>) -> Vec<u8> {
    let starts = box_starts(&file, "moof");
    file.drain(starts[lost.start]..starts[lost.end]);
    file
}

#[test]
fn a_gap_between_mp4_fragments_keeps_its_place() {
    let after_video = "-f lavfi -i testsrc=s=32x32:r=25:d=8 -map 1 -map 0 -c:v mpeg4";
    for (name, output, lost) in [
        ("AAC", format!("{FRAGMENTED}+empty_moov"), 2..5),
        ("Opus", format!("-c:a libopus {FRAGMENTED}+empty_moov"), 2..5),
        ("an edit list", format!("{FRAGMENTED}+delay_moov"), 2..5),
        ("segment indexes", format!("{FRAGMENTED}+dash"), 2..5),
        ("the second track", format!("{after_video} {FRAGMENTED}+empty_moov"), 2..5),
        ("a first second in the index", format!("{FRAGMENTED}+frag_keyframe"), 1..4),
        ("Smooth Streaming", "-frag_duration 1000000 -f ismv".to_owned(), 2..5),
    ] {
        let file = tone(&output);
        assert_sound_at(name, file.clone(), &[(0.0, 8.0)], 0.1);
        assert_sound_at(name, without_fragments(file, lost), &[(0.0, 2.0), (5.0, 8.0)], 0.1);
    }
    let many = tone("-f mp4 -movflags default_base_moof+empty_moov+frag_every_frame");
    assert_sound_at("many fragments", without_fragments(many, 281..328), &[(0.0, 6.0), (7.0, 8.0)], 0.1);
}

#[test]
fn mp4_fragments_from_the_middle_of_a_stream_begin_with_their_first_track() {
    for flags in ["empty_moov", "delay_moov"] {
        let file = without_fragments(tone(&format!("{FRAGMENTED}+{flags}")), 0..2);
        assert_sound_at(flags, without_fragments(file, 1..3), &[(0.0, 1.0), (3.0, 6.0)], 0.1);
    }
    for start in [0, 3600] {
        let late = ffmpeg(&format!(
            "-f lavfi -i testsrc=s=32x32:r=25:d=8 -itsoffset 4 -f lavfi -i sine=r=48000:d=4 -c:v mpeg4 \
            -output_ts_offset {start} {FRAGMENTED}+delay_moov+frag_discont"
        ));
        assert_sound_at(&format!("after a video that starts at {start} s"), late, &[(4.0, 8.0)], 0.1);
    }
}

#[test]
fn false_times_of_mp4_fragments_are_ignored() {
    let file = tone(&format!("{FRAGMENTED}+empty_moov"));
    for (fragment, time) in [0, 3, 7].into_iter().flat_map(|at| [0, 1 << 40, i64::MIN].map(|time| (at, time)))
    {
        let at = box_starts(&file, "tfdt")[fragment] + 12;
        let mut file = file.clone();
        file[at..at + 8].copy_from_slice(&time.to_be_bytes());
        assert_sound_at(&format!("{time} in fragment {fragment}"), file, &[(0.0, 8.0)], 0.1);
    }
}

#[test]
fn no_mutation_of_mp4_fragments_panics_their_parser() {
    let original = tone("-t 0.1 -b:a 8k -f mp4 -movflags delay_moov+frag_every_frame");
    let mut placed = 0;
    for seed in 0..5000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut file = original.clone();
        for _ in 0..random.usize(1..6) {
            let at = random.usize(..file.len());
            let byte = random.choice([0, 1, 0x80, 0xff]).unwrap();
            file.iter_mut().skip(at).take(random.usize(1..9)).for_each(|old| *old = byte);
        }
        for mut track in mp4::tracks(&mut Source::Bytes(file.into()).view()).into_values() {
            for time in (0..5).filter_map(|index| track.timeline.place(index, index as f64 * 0.02, 0.02)) {
                assert!(time.is_finite(), "seed {seed}");
                placed += 1;
            }
        }
    }
    assert!(placed > 5000);
}

/// Eight seconds of noise, which takes as many bytes in every second.
fn noise(output: &str) -> Vec<u8> {
    ffmpeg(&format!("-f lavfi -i anoisesrc=d=8:a=0.3:seed=1 {output}"))
}

/// With these of its eight seconds overwritten.
fn holed(file: &[u8], seconds: Range<usize>, byte: impl FnMut() -> u8) -> Vec<u8> {
    let mut holed = file.to_vec();
    holed[file.len() * seconds.start / 8..file.len() * seconds.end / 8].fill_with(byte);
    holed
}

#[test]
fn a_hole_keeps_its_place_when_the_format_changes() {
    let adts = "-aac_pns 0 -aac_coder fast -f adts";
    let mp3 = "-write_xing 0 -id3v2_version 0 -f mp3";
    for (name, formats) in [
        ("ADTS rate", [("-ar 48000 -b:a 96k", adts), ("-ar 22050 -b:a 32k", adts)]),
        ("ADTS channels", [("-ac 1 -b:a 48k", adts), ("-ac 2 -b:a 96k", adts)]),
        ("MP3 rate", [("-ar 48000 -b:a 96k", mp3), ("-ar 22050 -b:a 32k", mp3)]),
    ] {
        let [first, second] = formats.map(|(format, codec)| noise(&format!("{format} {codec}")));
        let zeroed = |file: &[u8], seconds| holed(file, seconds, || 0);
        for (place, parts, expected) in [
            ("before", [zeroed(&first, 2..5), second.clone()], &[(0.0, 2.0), (5.0, 16.0)][..]),
            ("after", [first.clone(), zeroed(&second, 2..5)], &[(0.0, 10.0), (13.0, 16.0)]),
            (
                "on both sides",
                [zeroed(&first, 2..5), zeroed(&second, 1..3)],
                &[(0.0, 2.0), (5.0, 9.0), (11.0, 16.0)],
            ),
        ] {
            assert_sound_at(&format!("{name}, {place}"), parts.concat(), expected, 0.25);
        }
    }
    for codec in [adts, mp3] {
        let [first, second] = [48_000, 22_050].map(|rate| noise(&format!("-ar {rate} -b:a 48k {codec}")));
        let file = [holed(&first, 6..8, || 0), holed(&second, 0..1, || 0)].concat();
        assert_sound_at(&format!("across, {codec}"), file, &[(0.0, 6.0), (9.0, 16.0)], 0.25);
    }
}

#[test]
fn false_frames_in_a_hole_do_not_move_what_follows() {
    let file = noise("-b:a 64k -aac_pns 0 -aac_coder fast -f adts");
    // Each header claims the greatest length.
    let mut junk = [&b"\xff\xf1\x4c\x43\xff\xff\xfc"[..], &[0; 90]].concat().into_iter().cycle();
    let file = holed(&file, 2..5, || junk.next().unwrap());
    assert_sound_at("false headers", file, &[(0.0, 2.0), (5.0, 8.0)], 0.25);
}

#[test]
fn frames_that_cannot_be_decoded_keep_their_place() {
    let mut file = tone("-f adts");
    let mut at = 0;
    // 375 frames make eight seconds.
    for frame in 0..234 {
        let length = (source::big_endian(&file[at + 3..at + 6]) >> 5 & 0x1fff) as usize;
        if frame >= 94 {
            file[at + 7..at + length].fill(0x55);
        }
        at += length;
    }
    assert_sound_at("damaged frames", file, &[(0.0, 2.0), (5.0, 8.0)], 0.1);
}
