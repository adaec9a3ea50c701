//! whisperq's settings, for its own crates. [`Layers`] merges their sources, and each crate deserializes the
//! sections that it needs into its own types, with the functions of [`parse`] and [`secret`].

mod layers;
mod limits;
pub mod parse;
pub mod secret;

pub use layers::{DEFAULTS, Layers, environment};
pub use limits::Limits;
