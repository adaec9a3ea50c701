//! A worker's policy for live streams, as state machines that are given the time.
//!
//! `Streams` decides which stream is admitted and which is evicted. `Arrivals` tells from one caller's messages
//! whether it is speaking live, and how late its finals are.

mod admission;
mod arrivals;
#[cfg(test)]
mod tests;

pub use admission::{PendingFinal, RETRY_AFTER, StreamId, Streams};
pub use arrivals::Arrivals;
