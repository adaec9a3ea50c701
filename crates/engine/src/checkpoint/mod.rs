//! Finds a Hugging Face checkpoint of any family, and caches its conversion.

pub mod conversion;
mod download;
pub mod folder;
pub mod foreign;

pub use conversion::Conversion;
pub use download::find;
pub use folder::model_type;
