mod timeline;

use super::*;

fn fixture(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/../../tests/fixtures/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

/// The seconds decoded, and whether there was a warning.
fn decode(file: Vec<u8>) -> Result<(f64, bool), Error> {
    let mut blocks =
        Blocks::open(&Sound::File(Source::Bytes(file.into())), Track::default(), &Limits::GENEROUS, None)
            .map_err(Unopened::into_error)?;
    let mut seconds = 0.0;
    while let Some(block) = blocks.next()? {
        seconds += block.seconds();
    }
    Ok(((seconds * 100.0).round() / 100.0, !blocks.warnings.is_empty()))
}

/// One second at 8 kHz, with the size field and the chunks around the samples as given.
fn wav(size: u32, before: &[u8], after: &[u8]) -> Vec<u8> {
    let format = b"fmt \x10\0\0\0\x01\0\x01\0\x40\x1f\0\0\x80\x3e\0\0\x02\0\x10\0";
    let samples: Vec<u8> = (0..16_000).map(|at| (at * 7) as u8).collect();
    [b"RIFF\0\0\0\0WAVE", &format[..], before, b"data", &size.to_le_bytes(), &samples, after].concat()
}

#[test]
fn a_wav_size_is_believed_only_if_no_audio_follows() {
    let tag = b"LIST\xa0\x0f\0\0".iter().copied().chain([7; 4000]).collect::<Vec<u8>>();
    let mut false_rates = wav(16_000, b"", b"");
    false_rates[28..34].fill(9);
    for (name, file, expected) in [
        ("true", wav(16_000, b"", &tag), (1.0, false)),
        ("zero", wav(0, b"", b""), (1.0, false)),
        ("too small", wav(4096, b"", b""), (1.0, false)),
        ("a placeholder", wav(0x7fff_f000, b"", b""), (1.0, false)),
        ("too large", wav(32_000, b"", b""), (1.0, true)),
        ("an unpadded chunk", wav(16_000, b"note\x01\0\0\0a", b""), (1.0, false)),
        ("a chunk of false size", wav(16_000, b"LIST\xff\xff\0\0", b""), (1.0, false)),
        ("a false byte rate", false_rates, (1.0, false)),
        ("behind ID3", [b"ID3\x03\0\0\0\0\0\x02\0\0".to_vec(), wav(16_000, b"", b"")].concat(), (1.0, false)),
        (
            "joined",
            [wav(u32::MAX, b"", b""), wav(16_000, b"", &tag), wav(0, b"", b"")].concat(),
            (3.0, false),
        ),
    ] {
        assert_eq!(decode(file), Ok(expected), "{name}");
    }
}

#[test]
fn joined_files_are_read_to_the_end_and_a_hole_is_reported() {
    for kind in ["flac", "mp3", "m4a", "ogg", "opus"] {
        let mut file = fixture(&format!("weather.{kind}"));
        let (once, _) = decode(file.clone()).unwrap();
        let (twice, warned) = decode(file.repeat(2)).unwrap();
        assert!((twice - 2.0 * once).abs() < 0.06 && !warned, "{kind}: {once} and {twice}");
        // Nearly all of the Vorbis file is one page.
        let hole = file.len() * if kind == "ogg" { 9 } else { 5 } / 10;
        let size = file.len() / 16;
        file[hole..hole + size].fill(0);
        assert!(decode(file).is_ok_and(|(seconds, warned)| seconds > 0.2 && warned), "{kind}");
    }
}

/// `Blocks` would catch a panic, so the project's own parsers are called directly.
#[test]
fn no_mutation_panics_a_parser() {
    let webm =
        b"\x1a\x45\xdf\xa3\x87\x42\x82\x84webm\x18\x53\x80\x67\xff\x1f\x43\xb6\x75\xff\xa3\x82ab".to_vec();
    let mut originals = ["flac", "mp3", "m4a", "ogg", "wav"]
        .map(|kind| fixture(&format!("weather.{kind}"))[..1500].to_vec())
        .to_vec();
    originals.extend([
        webm,
        b"FORM\0\0\0\0AIFFCOMM\0\0\0\x12\0\x01\0\0\0\0\0\x10SSND\0\0\0\0".repeat(2),
        b"\xff\xf1\x50\x80\x01\x3f\xfc\0\0".repeat(9),
        b"RF64\0\0\0\0WAVEds64\x10\0\0\0".repeat(3),
    ]);
    let mut readable = 0;
    for seed in 0..60_000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut file = random.choice(&originals).unwrap().clone();
        for _ in 0..random.usize(1..6) {
            let at = random.usize(..file.len().min(90));
            match random.u8(..5) {
                0 => file.truncate(at + 1),
                1 => file.extend_from_within(..),
                2 => file.iter_mut().skip(at).take(8).for_each(|byte| *byte = 0xff),
                _ => file[at] = random.choice([0, 1, 0x80, random.clone().u8(..)]).unwrap(),
            }
        }
        let source = Source::Bytes(file.into());
        let parts = layout::parts(&source, 8);
        assert!((1..=9).contains(&parts.len()), "seed {seed}");
        mp4::tracks(&mut source.view());
        matroska::not_default(&mut source.view());
        is_media(&source);
        if let Ok(Ok(mut raw)) = Wav::read(&source).map(|wav| wav.decoder()) {
            let decoded: f64 = std::iter::from_fn(|| raw.next().unwrap()).map(|block| block.seconds()).sum();
            assert!((decoded - raw.duration()).abs() < 1e-9, "seed {seed}");
            readable += 1;
        }
    }
    assert!(readable > 1000);
}
