//! `whisperq keys`

use std::fs::File;
use std::io::{Read, Seek, Write, stdout};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use ring::rand::{SystemRandom, generate};
use serde_json::json;
use toml_edit::{DocumentMut, Item, RawString, Table, TableLike};
use whisperq_client::Client;
use whisperq_protocol::quoted;

use super::common::permissions::permitted;
use super::common::terminal::{report, table};
use crate::gateway::UsageStore;
use crate::settings::Settings;
use crate::settings::keys::{self, Key, Limits};

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  export WHISPERQ_GATEWAY__KEYS_FILE=keys.toml
  whisperq keys add acme --max-requests 8 --audio-seconds-per-day 36000
  whisperq keys usage")]
pub struct Arguments {
    #[command(subcommand)]
    action: Action,
    /// Print JSON
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Make a key, print it once, and add its hash to gateway.keys_file
    Add {
        name: String,
        #[command(flatten)]
        limits: Limits,
    },
    /// List the keys and their limits
    List,
    /// Remove a key. Its jobs and usage stay, and a new key of the same name has them
    Remove { name: String },
    /// Show each key's requests and audio, by day
    Usage {
        /// Only this key's
        name: Option<String>,
    },
}

pub async fn run(Arguments { action, json }: Arguments, settings: &Settings) -> Result<()> {
    let unset = "name the file of keys, as in --set gateway.keys_file=keys.toml";
    let path = settings.gateway.keys_file.as_deref().context(unset);
    let output = match action {
        Action::Add { name, limits } => {
            let secret = add(path?, &name, &limits)?;
            report("whisperq: keep this key, since the file has only its hash");
            if json { json!({"name": name, "key": secret}).to_string() } else { secret }
        }
        Action::List => listing(&keys::parse(&keys::read_text(path?)?).context(UNREADABLE)?, json),
        Action::Remove { name } => return edit(path?, false, |document| remove(document, &name)),
        Action::Usage { name } => usage(name.as_deref(), json, settings).await?,
    };
    Ok(writeln!(stdout(), "{output}")?)
}

const UNREADABLE: &str = "gateway.keys_file cannot be used";

/// Returns the key.
fn add(path: &Path, name: &str, limits: &Limits) -> Result<String> {
    let random = generate::<[u8; 24]>(&SystemRandom::new())
        .map_err(|_| anyhow!("the system gives no random numbers"))?;
    let secret = random.expose().iter().fold("wq_".to_owned(), |text, byte| format!("{text}{byte:02x}"));
    let mut entry = Table::new();
    entry["sha256"] = keys::digest(&secret).into();
    entry.extend(toml_edit::ser::to_document(limits)?.into_table());
    edit(path, true, |document| insert(document, name, entry))?;
    Ok(secret)
}

fn keys_of(document: &mut DocumentMut) -> Result<&mut dyn TableLike> {
    let mut none = Table::new();
    none.set_implicit(true);
    document.entry("keys").or_insert(Item::Table(none)).as_table_like_mut().context(UNREADABLE)
}

fn text(raw: Option<&RawString>) -> String {
    raw.and_then(RawString::as_str).unwrap_or_default().replace('\r', "")
}

/// The comments at the file's end stay where they are, before the new key.
fn insert(document: &mut DocumentMut, name: &str, mut entry: Table) -> Result<()> {
    let comments = text(Some(document.trailing()));
    if document.get("keys").is_none_or(Item::is_table) && !comments.trim().is_empty() {
        entry.decor_mut().set_prefix(format!("{}\n\n", comments.trim_end()));
        document.set_trailing("");
    }
    let earlier = keys_of(document)?.insert(name, entry.into());
    ensure!(earlier.is_none(), "there is a key named {} already; remove it first", quoted(name));
    Ok(())
}

/// The comments just above the key go with it. Those before a blank line are about something else, and stay.
fn remove(document: &mut DocumentMut, name: &str) -> Result<()> {
    let keys = keys_of(document)?;
    let removed = keys.remove(name).ok_or_else(|| anyhow!("there is no key named {}", quoted(name)))?;
    let Item::Table(removed) = removed else { return Ok(()) };
    let above = text(removed.decor().prefix());
    let Some((kept, _)) = above.rsplit_once("\n\n") else { return Ok(()) };
    let before = |rest: Option<&RawString>| format!("{kept}\n\n{}", text(rest).trim_start_matches('\n'));
    let tables = keys.iter_mut().filter_map(|(_, item)| item.as_table_mut());
    match tables.filter(|table| table.position() > removed.position()).min_by_key(|table| table.position()) {
        Some(next) => {
            let prefix = before(next.decor().prefix());
            next.decor_mut().set_prefix(prefix);
        }
        None => document.set_trailing(before(Some(document.trailing())).trim_end().to_owned() + "\n"),
    }
    Ok(())
}

/// The file is written in place, because a container that has it mounted would not see another in its place.
fn edit(path: &Path, may_create: bool, change: impl FnOnce(&mut DocumentMut) -> Result<()>) -> Result<()> {
    let cannot = || format!("cannot change {}", path.display());
    let mut file = File::options()
        .read(true)
        .write(true)
        .create(may_create)
        .truncate(false)
        .open(path)
        .with_context(cannot)?;
    let mut text = String::new();
    file.lock().and_then(|()| file.read_to_string(&mut text)).with_context(cannot)?;
    keys::parse(&text).context(UNREADABLE)?;
    let mut document: DocumentMut = text.parse()?;
    change(&mut document)?;
    let text = document.to_string();
    keys::parse(&text)?;
    let written = file.rewind().and_then(|()| file.write_all(text.as_bytes()));
    written.and_then(|()| file.set_len(text.len() as u64)).and_then(|()| file.sync_all()).with_context(cannot)
}

fn listing(keys: &[Key], json: bool) -> String {
    let fields = |key: &Key| {
        let mut fields = json!({"name": key.name});
        json!(key.limits)
            .as_object()
            .into_iter()
            .flatten()
            .for_each(|(name, value)| fields[name] = value.clone());
        fields
    };
    if json {
        return json!(Vec::from_iter(keys.iter().map(fields))).to_string();
    }
    let columns = ["name", "max_requests", "max_streams", "audio_seconds_per_day", "priority"];
    let row = |fields: serde_json::Value| {
        columns.map(|column| match &fields[column] {
            serde_json::Value::Null => "-".to_owned(),
            value => value.as_str().map_or_else(|| value.to_string(), str::to_owned),
        })
    };
    table(["NAME", "REQUESTS", "STREAMS", "AUDIO S A DAY", "PRIORITY"], keys.iter().map(fields).map(row))
}

async fn usage(name: Option<&str>, json: bool, settings: &Settings) -> Result<String> {
    let client = Client::with_settings(&settings.pool, false).await?;
    let store = UsageStore::new(client.parts().1, &settings.pool.nats.prefix);
    let reading = async {
        store
            .report(name)
            .await
            .context("cannot read the usage, which a gateway keeps if the server has JetStream")
    };
    let all = permitted(&client, |_| true, reading).await?;
    if json {
        return Ok(json!(all).to_string());
    }
    let rows = all.iter().flat_map(|usage| {
        usage.days.iter().map(|day| {
            [
                usage.key.clone(),
                day.date.clone(),
                day.count.requests.to_string(),
                format!("{:.1}", day.count.audio_seconds),
            ]
        })
    });
    Ok(table(["KEY", "DATE", "REQUESTS", "AUDIO S"], rows))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn comments_stay_with_what_they_are_about() {
        let mut document: DocumentMut =
            "# Ours\r\n\r\n# Of a\r\n[keys.a]\r\n\r\n# Of b\r\n[keys.b]\r\n# max_streams = 2\r\n"
                .parse()
                .unwrap();
        insert(&mut document, "c", Table::new()).unwrap();
        for (name, expected) in [
            ("a", "# Ours\n\n# Of b\n[keys.b]\n# max_streams = 2\n\n[keys.c]\n"),
            ("c", "# Ours\n\n# Of b\n[keys.b]\n# max_streams = 2\n"),
        ] {
            document = document.to_string().parse().unwrap();
            remove(&mut document, name).unwrap();
            assert_eq!(document.to_string(), expected);
        }
    }
}
