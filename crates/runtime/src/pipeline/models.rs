//! Fetches and converts the models that the settings name, and starts the inference thread on them.

use std::path::PathBuf;

use anyhow::Result;
use whisperq_engine::{Freshness, ModelSettings, Prepared, Stage};

use super::check;
use super::deferred::Deferred;
use super::settings::{PARAKEET, Settings, WHISPER};
use crate::runner::{Addition, LoadEngines, Runner};

/// When the default pair's Whisper, and any models after it, are fetched and loaded.
#[derive(Clone, Copy, PartialEq)]
pub enum Loading {
    AtStart,
    WhenNeeded,
}

type Models = Vec<(ModelSettings, Prepared)>;

pub(super) fn start(
    settings: &Settings,
    loading: Loading,
    check_program: PathBuf,
) -> Result<(Runner, Option<Deferred>)> {
    let mut first = settings.models();
    let defers = loading == Loading::WhenNeeded && settings.is_default_pair;
    let later = if defers { first.split_off(1) } else { Vec::new() };
    let first = prepare(first, settings, Freshness::Cached)?;
    let stage = Stage { loaded: 0, deferred: later.len() };
    let load = engines(first.clone(), stage, settings, check_program.clone());
    let own = settings.clone();
    let runner = Runner::start(
        load,
        settings.schedule.clone(),
        move |engine| own.queue_bytes(engine),
        settings.engine_hang,
    )?;
    let deferred = (!later.is_empty()).then(|| {
        let add = runner.adder();
        let settings = settings.clone();
        Deferred::new(move || {
            let stage = Stage { loaded: first.len(), deferred: 0 };
            let all = [first.clone(), prepare(later.clone(), &settings, Freshness::Cached)?].concat();
            add(Addition::Engines(engines(all, stage, &settings, check_program.clone())))
        })
    });
    Ok((runner, deferred))
}

pub fn prepare(models: Vec<ModelSettings>, settings: &Settings, freshness: Freshness) -> Result<Models> {
    let prepare = |model| Prepared::new(&model, freshness).map(|prepared| (model, prepared));
    let prepared: Result<Models> = models.into_iter().map(prepare).collect();
    prepared.map_err(|error| with_advice(error, settings))
}

fn engines(models: Models, stage: Stage, settings: &Settings, check_program: PathBuf) -> LoadEngines {
    let settings = settings.clone();
    Box::new(move || {
        whisperq_engine::load(&models, stage, &settings.engine, |engine| {
            check::command(&check_program, engine)
        })
        .map_err(|error| with_advice(error, &settings))
    })
}

fn with_advice(error: anyhow::Error, settings: &Settings) -> anyhow::Error {
    if !settings.is_default_pair {
        return error;
    }
    anyhow::anyhow!(
        "{error:#}. With model.name = \"auto\" there are two models; to run only one, set model.name to {PARAKEET} or {WHISPER}"
    )
}
