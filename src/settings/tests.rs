use super::*;

fn pairs(list: &[(&str, &str)]) -> Vec<(String, String)> {
    list.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
}

fn load(toml: &str, environment: &[(&str, &str)], flags: &[(&str, &str)]) -> Result<Settings> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, toml).unwrap();
    Settings::load(Some(file.path()), pairs(environment), &pairs(flags))
}

/// Loading fails on a key that has no default and on a default that nothing reads.
#[test]
fn the_shipped_file_has_every_setting_with_a_comment() {
    let settings = load(client::DEFAULTS, &[], &[]).unwrap();
    assert!(settings.is_default_pair && settings.defaults.verbatim == Some(false));
    assert_eq!((settings.engine.batch_sizes(None), settings.schedule.max_depth), ((16, 32), 256));
    assert_eq!(settings.schedule.max_wait, Duration::from_millis(5));
    assert!(settings.defaults.return_timestamps == Some(true) && settings.http_listen.is_none());
    let lines: Vec<&str> = client::DEFAULTS.lines().collect();
    for pair in lines.windows(2).filter(|pair| pair[1].starts_with(char::is_alphabetic)) {
        assert!(pair[0].starts_with("# "), "{} has no comment", pair[1]);
    }
}

#[test]
fn auto_is_parakeet_and_whisper_before_any_others() {
    for (toml, expected) in [
        ("", &[PARAKEET, WHISPER][..]),
        ("model.also = ['a/b', 'openai/whisper-small']", &[PARAKEET, WHISPER, "a/b"]),
        ("engine.kind = 'whispercpp'", &[WHISPER]),
        ("model.name = 'a/b'", &["a/b"]),
    ] {
        let models = load(toml, &[], &[]).unwrap().models();
        assert_eq!(Vec::from_iter(models.iter().map(|model| &model.name)), expected);
    }
}

#[test]
fn later_layers_win() {
    let settings = load(
        "\u{feff}[batch]\r\nmax_size = 2\r\nmax_inflight = 3\r\nmax_wait_ms = \"7\"\r\nmemory = \"1.5 GiB\"",
        &[
            ("WHISPERQ_BATCH__MAX_SIZE", "4"),
            ("WHISPERQ_BATCH__MAX_INFLIGHT", "5"),
            ("WHISPERQ_NATS__URL", "nats://a, nats://b"),
            ("WHISPERQ_DEFAULTS__LANGUAGE", "Arabic"),
            ("WHISPERQ_ENGINE__FOLD_PADDING", "False"),
            ("WHISPERQ_PORT", "tcp://service:80"),
        ],
        &[("batch.max_size", "6")],
    )
    .unwrap();
    assert_eq!((settings.engine.max_size, settings.engine.max_inflight), (Some(6), Some(5)));
    assert_eq!(settings.schedule.max_wait, Duration::from_millis(7));
    assert_eq!(settings.engine.memory, Memory::Bytes(3 << 29));
    assert_eq!(settings.pool.nats.urls, ["nats://a", "nats://b"]);
    assert_eq!(settings.defaults.language.unwrap(), "ar");
    assert_eq!(settings.engine.fold_padding, Some(false));
}

#[test]
fn mistakes_are_named() {
    for (toml, named) in [
        ("[batch]\nmax_sise = 1", "`batch.max_sise`"),
        ("max_size = 1", "`max_size`"),
        ("batch.max_size = 0", "`batch.max_size`"),
        ("batch.max_size = 1.5", "`batch.max_size`"),
        ("batch.max_wait_ms = -1", "`batch.max_wait_ms`"),
        ("queue.max_bytes = \"lots\"", "`queue.max_bytes`"),
        ("nats.prefix = \"a.b\"", "`nats.prefix`"),
        ("engine.kind = \"fast\"", "`engine.kind`"),
        ("defaults.language = \"xx\"", "`defaults.language`"),
        ("model.revision = \"v2\"", "`model.revision` needs a `model.name`"),
        ("http.listen = 80", "`http.listen`"),
        ("\n[batch", "line 2"),
    ] {
        let error = load(toml, &[], &[]).err().unwrap().to_string();
        assert!(error.contains(named), "{error}");
    }
    let error = load("", &[("WHISPERQ_QUEUE__DEPTH", "1")], &[]).err().unwrap().to_string();
    assert!(error.contains("WHISPERQ_QUEUE__DEPTH") && error.contains("queue.max_depth"), "{error}");
}
