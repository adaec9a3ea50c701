//! What several commands use.

pub mod fields;
pub mod permissions;
pub mod process;
pub mod signals;
pub mod terminal;
pub mod unused;
