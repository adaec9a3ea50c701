//! The runtime's metrics and spans. The program that it runs in decides where they go.

mod metrics;
pub mod trace;

pub use metrics::{METRICS, counter, gauge, histogram, label, meter};
