//! Picks the family for a checkpoint. A new family is a folder that implements `PreparedModel`, and a row here.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use whisperq_hub::Freshness;

use crate::checkpoint::{self, Conversion};
use crate::common::{ModelSettings, PreparedModel, Shape};
use crate::{parakeet, whisper};

struct Family {
    name: &'static str,
    /// Whether the family reads a checkpoint with this `model_type` in its config.json.
    reads: fn(Option<&str>) -> bool,
    prepare: fn(&Conversion) -> Result<Arc<dyn PreparedModel>>,
    shapes: &'static [Shape],
}

const FAMILIES: &[Family] = &[
    Family {
        name: "Whisper",
        reads: |model_type| model_type.is_none_or(|name| name.contains("whisper")),
        prepare: |conversion| Ok(Arc::new(whisper::Model::convert(conversion)?)),
        shapes: whisper::SHAPES,
    },
    Family {
        name: "Parakeet TDT",
        reads: |model_type| model_type == Some("parakeet_tdt"),
        prepare: |conversion| Ok(Arc::new(parakeet::Model::convert(conversion)?)),
        shapes: parakeet::SHAPES,
    },
];

fn family_of(folder: &Path) -> Result<&'static Family> {
    let model_type = checkpoint::model_type(folder)?;
    FAMILIES.iter().find(|family| (family.reads)(model_type.as_deref())).with_context(|| {
        let known: Vec<_> = FAMILIES.iter().map(|family| format!("a {} model", family.name)).collect();
        format!("it is not {}: its model_type is {:?}", known.join(" or "), model_type.unwrap_or_default())
    })
}

/// A model of any family, ready for an engine to load.
#[derive(Clone)]
pub struct Prepared(pub(crate) Arc<dyn PreparedModel>);

impl Prepared {
    /// Downloads and converts as needed. A model that is a single file is in whisper.cpp's format.
    pub fn new(settings: &ModelSettings, freshness: Freshness) -> Result<Self> {
        if Path::new(&settings.name).is_file() {
            return Ok(Self(Arc::new(whisper::Model::open(&settings.name)?)));
        }
        let folder = checkpoint::find(settings, freshness, |folder| family_of(folder).map(drop))?;
        let conversion = Conversion::new(settings, folder)?;
        (conversion.read(family_of)?.prepare)(&conversion).map(Self)
    }

    /// The names that `generated` takes.
    pub fn shapes() -> impl Iterator<Item = &'static str> {
        FAMILIES.iter().flat_map(|family| family.shapes).map(|shape| shape.name)
    }

    pub fn generated(name: &str, max_layers: usize) -> Result<Self> {
        let shape = FAMILIES.iter().flat_map(|family| family.shapes).find(|shape| shape.name == name);
        (shape.with_context(|| format!("there is no shape {name:?}"))?.generate)(max_layers).map(Self)
    }

    /// The file that engines read.
    pub fn path(&self) -> &Path {
        &self.0.file().path
    }
}
