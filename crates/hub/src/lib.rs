//! Downloads files from the Hugging Face hub, verifies them, and keeps them in the cache that its other clients use.
//!
//! The `hf-hub` crate is not used, because it neither resumes a download nor expands `~`.

#![doc(hidden)]

mod blob;
mod environment;
pub mod https;
pub mod lock;
mod pinned;
mod remote;
mod snapshot;

pub use blob::{check_blob, is_blob};
pub use environment::{expanded, user_cache_dir, variable};
pub use pinned::{Host, Pinned};
pub use remote::is_id;
pub use snapshot::{Download, Freshness, fetch_file, fetch_snapshot};
