//! Fetches and converts the models that the settings name, and starts a pipeline on them.

use anyhow::Result;
use whisperq_engine::{Freshness, ModelSettings, Prepared, Stage};
use whisperq_model::Engine;

use super::{check, voice};
use crate::pipeline::{Deferred, Pipeline, Runner};
use crate::settings::runtime::{PARAKEET, Settings, WHISPER};
use crate::telemetry::INSTANCE;

/// When the default pair's Whisper, and any models after it, are fetched and loaded.
#[derive(Clone, Copy, PartialEq)]
pub enum Loading {
    AtStart,
    WhenNeeded,
}

type Models = Vec<(ModelSettings, Prepared)>;

pub async fn load(settings: &Settings, loading: Loading) -> Result<Pipeline> {
    let settings = settings.clone();
    let load = move || {
        let voice = voice::start_loading(settings.audio.voice_model.clone());
        let mut now = settings.models();
        let later = now.split_off(if loading == Loading::WhenNeeded && settings.is_default_pair {
            1
        } else {
            now.len()
        });
        let models = prepare(now, &settings, Freshness::Cached)?;
        let load = engines(models.clone(), Stage { loaded: 0, deferred: later.len() }, &settings);
        let runner = Runner::start(load, settings.schedule.clone(), settings.engine_hang)?;
        let deferred = (!later.is_empty()).then(|| {
            let (add, settings) = (runner.adder(), settings.clone());
            Deferred::new(move || {
                let stage = Stage { loaded: models.len(), deferred: 0 };
                let all = [models, prepare(later, &settings, Freshness::Cached)?].concat();
                add(Box::new(engines(all, stage, &settings)))
            })
        });
        Pipeline::new(runner, deferred, voice()?, &settings, INSTANCE.clone())
    };
    tokio::task::spawn_blocking(load).await?
}

pub fn prepare(models: Vec<ModelSettings>, settings: &Settings, freshness: Freshness) -> Result<Models> {
    let prepare = |model| Prepared::new(&model, freshness).map(|prepared| (model, prepared));
    let prepared: Result<Models> = models.into_iter().map(prepare).collect();
    prepared.map_err(|error| with_advice(error, settings.is_default_pair))
}

fn engines(
    models: Models,
    stage: Stage,
    settings: &Settings,
) -> impl FnOnce() -> Result<Vec<Box<dyn Engine>>> + use<> {
    let (engine, is_default_pair) = (settings.engine.clone(), settings.is_default_pair);
    move || {
        whisperq_engine::load(&models, stage, &engine, check::command)
            .map_err(|error| with_advice(error, is_default_pair))
    }
}

fn with_advice(error: anyhow::Error, is_default_pair: bool) -> anyhow::Error {
    if !is_default_pair {
        return error;
    }
    anyhow::anyhow!(
        "{error:#}. With model.name = \"auto\" there are two models; to run only one, set model.name to {PARAKEET} or {WHISPER}"
    )
}
