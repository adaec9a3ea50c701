//! How a worker's models, and its callers' priorities, share its time.

use std::cmp::Ordering;
use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use whisperq_protocol::Priority;

/// Only one model runs at a moment, and a step of one may take a hundred times as long as a step of another.
/// So the one that has had the least time goes next.
#[derive(Default)]
pub(super) struct Shares {
    /// By model, the seconds that it has had beyond the running model. An idle model saves nothing up.
    ahead: Vec<f64>,
    pub current: usize,
}

impl Shares {
    pub fn add_model(&mut self) {
        self.ahead.push(0.0);
    }

    /// All models, from the one that has had the least time.
    pub fn order(&self) -> Vec<usize> {
        let mut models: Vec<usize> = (0..self.ahead.len()).collect();
        models.sort_by(|a, b| self.ahead[*a].total_cmp(&self.ahead[*b]));
        models
    }

    /// A model that runs `out_of_order`, for its finals, keeps its lead.
    pub fn begin(&mut self, model: usize, out_of_order: bool) {
        let own = if out_of_order { 0.0 } else { self.ahead[model] };
        self.ahead.iter_mut().for_each(|ahead| *ahead = (*ahead - own).max(0.0));
        self.current = model;
    }

    /// The time counts `weight` times.
    pub fn spent(&mut self, busy: Duration, weight: f64) {
        self.ahead[self.current] += busy.as_secs_f64() * weight;
    }
}

/// The work that higher priorities may have for each unit of a lower one's. With two lower ones waiting, each
/// still gets a tenth.
pub(super) const HIGHER_SHARE: usize = 8;

/// The cost that one model owes to each priority below the highest. A priority that is not waiting saves nothing up.
#[derive(Default)]
pub(super) struct Credits(BTreeMap<Priority, f64>);

impl Credits {
    pub fn is_owed(&self, priority: Priority) -> bool {
        self.0.get(&priority).is_some_and(|owed| *owed > 0.0)
    }

    /// `batch` has the priorities and costs of the windows that left, and `waiting` those that stayed.
    pub fn record(&mut self, batch: &[(Priority, usize)], waiting: &BTreeSet<Priority>) {
        for own in [Priority::Normal, Priority::Low] {
            let cost = |order: Ordering| -> f64 {
                batch.iter().filter(|(other, _)| other.cmp(&own) == order).map(|(_, cost)| *cost as f64).sum()
            };
            let owed = self.0.entry(own).or_default();
            let before = *owed;
            *owed += cost(Ordering::Less) / HIGHER_SHARE as f64 - cost(Ordering::Equal);
            // Time that no higher priority wanted is not a debt.
            if waiting.first().is_none_or(|highest| *highest >= own) {
                *owed = owed.max(before.min(0.0));
            }
            if !waiting.contains(&own) {
                *owed = owed.min(0.0);
            }
        }
    }
}
