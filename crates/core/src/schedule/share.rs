//! How a worker's models share its time. Only one of them runs at a moment, and a step of one may take a
//! hundred times as long as a step of another. So the one that has had the least time goes next.

use std::time::Duration;

pub(super) struct Shares {
    /// By model, the seconds by which it is ahead of the one that runs. An idle model saves nothing up.
    ahead: Vec<f64>,
    pub current: usize,
}

impl Shares {
    pub fn new(models: usize) -> Self {
        Self { ahead: vec![0.0; models], current: 0 }
    }

    /// All models, from the one whose turn it is.
    pub fn order(&self) -> Vec<usize> {
        let mut models: Vec<usize> = (0..self.ahead.len()).collect();
        models.sort_by(|a, b| self.ahead[*a].total_cmp(&self.ahead[*b]));
        models
    }

    pub fn begin(&mut self, model: usize) {
        let own = self.ahead[model];
        self.ahead.iter_mut().for_each(|ahead| *ahead = (*ahead - own).max(0.0));
        self.current = model;
    }

    /// The time counts `weight` times.
    pub fn spent(&mut self, busy: Duration, weight: f64) {
        self.ahead[self.current] += busy.as_secs_f64() * weight;
    }
}
