//! How the priorities share one limit: the queue's places, its bytes, or the temporary folder.

use whisperq_protocol::Priority;

/// Room is kept for low priority until others have been let in this many times since it last asked.
const KEPT_FOR: usize = 2000;

/// Low priority may fill three quarters. While it asks for room, the others leave it a sixth, so that a flood of them
/// does not keep it from its share of the engine.
pub struct Quota {
    limit: usize,
    /// The most that a request of low priority has lately needed, and the admissions for which that still counts.
    low_need: usize,
    kept_for: usize,
}

/// What the other requests hold.
#[derive(Clone, Copy, Default)]
pub struct Held {
    pub all: usize,
    pub low: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Excess {
    /// What would be held with the request, and the most that may be.
    pub wanted: usize,
    pub allowed: usize,
    /// The setting's value.
    pub limit: usize,
    pub part: Part,
}

/// The part of a limit that a request does not fit.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    Whole,
    /// What low priority may fill.
    Low,
    /// What is left beside the room for low priority.
    Rest,
}

impl Held {
    pub fn with(self, priority: Priority, amount: usize) -> Self {
        Self { all: self.all + amount, low: self.low + if priority == Priority::Low { amount } else { 0 } }
    }

    pub fn without(self, priority: Priority, amount: usize) -> Self {
        Self { all: self.all - amount, low: self.low - if priority == Priority::Low { amount } else { 0 } }
    }
}

impl Quota {
    pub fn new(limit: usize) -> Self {
        Self { limit, low_need: 0, kept_for: 0 }
    }

    /// A lone request is never refused.
    pub fn check(&self, priority: Priority, held: Held, need: usize) -> Result<(), Excess> {
        let fits = |held: usize, allowed: usize, part: Part| {
            let wanted = held.saturating_add(need);
            let excess = Excess { wanted, allowed, limit: self.limit, part };
            if held > 0 && wanted > allowed { Err(excess) } else { Ok(()) }
        };
        fits(held.all, self.limit, Part::Whole)?;
        if priority == Priority::Low {
            fits(held.low, (self.limit - self.limit.div_ceil(4)).max(1), Part::Low)
        } else {
            fits(held.all, self.limit - self.kept().saturating_sub(held.low), Part::Rest)
        }
    }

    /// Like `check`, for a request that will hold the room or be refused.
    pub fn admit(&mut self, priority: Priority, held: Held, need: usize) -> Result<(), Excess> {
        if priority == Priority::Low {
            self.low_need = need.max(self.low_need - self.low_need / 16);
            self.kept_for = KEPT_FOR;
        }
        self.check(priority, held, need)?;
        self.kept_for = self.kept_for.saturating_sub(1);
        Ok(())
    }

    /// Enough for two of its requests, so that one waits while the other runs.
    fn kept(&self) -> usize {
        let kept = self.limit.div_ceil(6).max(self.low_need.saturating_mul(2)).min(self.limit / 2);
        if self.kept_for > 0 { kept } else { 0 }
    }
}

impl Excess {
    /// For a message. `unit` is what the setting counts.
    pub fn describe(&self, setting: &str, unit: &str) -> String {
        let Self { wanted, allowed, limit, part } = self;
        match part {
            Part::Whole => format!("there would be {wanted} {unit} and {setting} is {limit}"),
            Part::Low => format!(
                "there would be {wanted} {unit} of low priority, which may have {allowed}: three quarters of {setting}, {limit}"
            ),
            Part::Rest => format!(
                "there would be {wanted} {unit} and {setting} is {limit}, of which {} are kept for low priority",
                limit - allowed
            ),
        }
    }
}
