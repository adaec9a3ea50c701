use whisperq_engine::Memory;
use whisperq_settings::DEFAULTS;

use super::runtime::settings::{PARAKEET, WHISPER};
use super::*;

fn pairs(list: &[(&str, &str)]) -> Vec<(String, String)> {
    list.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
}

fn load(toml: &str, environment: &[(&str, &str)], flags: &[(&str, &str)]) -> Result<Settings> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, toml).unwrap();
    Settings::read(&Layers::new(Some(file.path()), pairs(environment), &pairs(flags))?)
}

/// Loading fails on a key that has no default.
#[test]
fn the_shipped_file_has_every_setting_with_a_comment() {
    let settings = load(DEFAULTS, &[], &[]).unwrap();
    assert!(settings.runtime.is_default_pair && settings.runtime.defaults.verbatim == Some(false));
    assert_eq!(
        (settings.runtime.engine.batch_sizes(None), settings.runtime.schedule.max_depth),
        ((16, 32), 256)
    );
    assert_eq!(settings.runtime.schedule.max_wait, Duration::from_millis(5));
    assert!(settings.runtime.defaults.return_timestamps == Some(true) && settings.http_listen.is_none());
    let lines: Vec<&str> = DEFAULTS.lines().collect();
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
        let models = load(toml, &[], &[]).unwrap().runtime.models();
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
    assert_eq!((settings.runtime.engine.max_size, settings.runtime.engine.max_inflight), (Some(6), Some(5)));
    assert_eq!(settings.runtime.schedule.max_wait, Duration::from_millis(7));
    assert_eq!(settings.runtime.engine.memory, Memory::Bytes(3 << 29));
    assert_eq!(settings.pool.nats.urls, ["nats://a", "nats://b"]);
    assert_eq!(settings.runtime.defaults.language.unwrap(), "ar");
    assert_eq!(settings.runtime.engine.fold_padding, Some(false));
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

/// No setting takes this table, so a key that accepts it is read by nothing.
#[test]
fn every_key_of_the_shipped_file_is_read_and_named_in_its_error() {
    let mut section = "";
    for line in DEFAULTS.lines().filter(|line| !line.starts_with('#')) {
        if let Some((name, _)) = line.split_once(" = ") {
            let key = format!("{section}.{name}");
            let error = load(&format!("{key} = {{ nonsense = [[]] }}"), &[], &[]).err();
            let error = error.unwrap_or_else(|| panic!("nothing reads {key}")).to_string();
            assert!(error.starts_with(&format!("the setting `{key}")), "{error}");
        } else if line.starts_with('[') {
            section = line.trim_matches(['[', ']']);
        }
    }
    assert_eq!(section, "defaults");
}

#[test]
fn messages_give_the_expected_form() {
    for (key, value, expected) in [
        ("batch.max_size", "many", r#"a whole number from 1 to 1024 or "auto", not "many""#),
        ("jobs.enabled", "maybe", r#"true, false or "auto", not "maybe""#),
        ("jobs.max_bytes", "0", r#"a size such as "10GiB", or "unlimited", not "0""#),
        ("jobs.ack_wait_s", "0.09", r#"a number of at least 0.1, not "0.09""#),
        ("log.format", "{key}", r#""text" or "json", not "{key}""#),
    ] {
        let error = load("", &[], &[(key, value)]).err().unwrap();
        assert_eq!(format!("{error:#}"), format!("the setting `{key}` must be {expected}"));
    }
}

#[test]
fn secrets_stay_out_of_messages() {
    for (toml, expected) in [
        ("nats.token = 123456", "`nats.token` must be a string in quotes"),
        ("nats.token = '123456", "is not valid TOML"),
        ("nats.password = '123456'", "needs `nats.user`"),
        ("nats.nkey_file = '123456'", "cannot find the file that `nats.nkey_file` names"),
        ("gateway.key = 123456", "`gateway.key` must be a string in quotes"),
    ] {
        let error = format!("{:#}", load(toml, &[], &[]).err().unwrap());
        assert!(error.contains(expected) && !error.contains("123456"), "{error}");
    }
}

#[test]
fn a_settings_file_may_be_a_pipe() {
    use std::io::Write;
    use std::os::fd::AsRawFd;

    let (reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(b"queue.max_depth = 7\nlimits.max_items = 256").unwrap();
    drop(writer);
    let path = format!("/dev/fd/{}", reader.as_raw_fd());
    let environment = pairs(&[("WHISPERQ_LOG__LEVEL", "debug")]);
    let layers = Layers::new(Some(path.as_ref()), environment, &pairs(&[("live.idle_s", "1")])).unwrap();
    assert_eq!(layers.changed_keys, ["log.level", "queue.max_depth"]);
    assert_eq!(Settings::read(&layers).unwrap().runtime.schedule.max_depth, 7);
}
