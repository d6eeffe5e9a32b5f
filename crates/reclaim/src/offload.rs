//! Finds a guest's working set by offloading a little at a time, until pages start to come back.

use std::time::Duration;

use crate::cooldown::Cooldown;
use crate::signs::Rates;
use crate::tuning::*;
use crate::{Action, Observation, Plan, Reason, Surroundings};

#[derive(Debug, Default)]
pub(crate) struct Offload {
    cooldown: Cooldown,
    run: Option<Run>,
    stepped_at: Duration,
    /// What the guest held when its working set was last met, or 0 if it never was.
    wall: u64,
    /// Short rests that have been granted since.
    tries: u32,
    /// What keeps it from going on, once that has been said.
    obstacle: Option<Reason>,
}

/// Steps that follow each other with no back-off between.
#[derive(Debug)]
struct Run {
    held_at_start: u64,
    /// What the guest held before the last step.
    held: u64,
    step: u64,
    offloaded: u64,
    dry_steps: u32,
}

impl Offload {
    pub fn is_resting(&self, now: Duration) -> bool {
        !self.cooldown.is_over(now)
    }

    /// Whether it rests because it has met the guest's working set.
    pub fn is_at_wall(&self, now: Duration) -> bool {
        self.wall > 0 && self.is_resting(now)
    }

    pub fn is_running(&self) -> bool {
        self.run.is_some()
    }

    /// Ends a run that has met no limit, to make way for something else.
    pub fn interrupt(&mut self) {
        self.run = None;
    }

    /// Memory that is new to the kernel's lists needs a first pass again.
    fn is_first_pass(&self, held: u64, around: &Surroundings) -> bool {
        let tries = if around.has_mglru { FIRST_PASS_TRIES_WITH_MGLRU } else { FIRST_PASS_TRIES };
        held > self.wall + self.wall / 8 && self.tries < tries
    }

    pub fn back_off(&mut self, now: Duration, seen: &Observation, around: &Surroundings) {
        let Some(run) = self.run.take() else {
            // Unless the last step explains it, the guest wants back what it had done without.
            if now >= self.stepped_at + CALM && seen.swapped > DEAD_BAND {
                self.cooldown.pause(now, FIRST_COOLDOWN);
            }
            return;
        };
        let has_gained = run.held + run.held_at_start / 16 < run.held_at_start;
        if !has_gained && self.is_first_pass(run.held, around) {
            self.tries += 1;
            return self.cooldown.pause(now, CALM);
        }
        if has_gained {
            self.cooldown.forgive();
        }
        (self.wall, self.tries) = (run.held, 0);
        self.cooldown.escalate(now);
    }

    /// Says once why nothing can be offloaded, and returns whether that is so.
    pub fn is_blocked(
        &mut self,
        seen: &Observation,
        around: &Surroundings,
        plan: &mut Plan,
    ) -> bool {
        let obstacle = match around.swap.obstacle().or(seen.offload_obstacle) {
            None if seen.held < seen.floor() + LEAST_STEP => {
                Some(if seen.minimum > 0 { Reason::Minimum } else { Reason::Done })
            }
            obstacle => obstacle,
        };
        if let Some(reason) = obstacle {
            self.run = None;
            if self.obstacle != obstacle {
                plan.decide(Action::Hold, reason, seen.held);
            }
        }
        // A guest that hovers at its minimum is not reported each time that it gets there.
        if obstacle.is_some() || seen.held > seen.floor() + DEAD_BAND {
            self.obstacle = obstacle;
        }
        obstacle.is_some()
    }

    /// For a guest that is not being harmed.
    pub fn step(
        &mut self,
        now: Duration,
        seen: &Observation,
        rates: &Rates,
        around: &Surroundings,
        plan: &mut Plan,
    ) {
        if self.is_resting(now) || self.is_blocked(seen, around, plan) {
            return;
        }
        let least = LEAST_STEP.max(seen.held / LEAST_STEP_DIVISOR);
        let divisor = if around.ceiling.is_some() { TIGHT_STEP_DIVISOR } else { STEP_DIVISOR };
        let (most, is_trickling) =
            (least.max(seen.held / divisor), rates.is_above_trickle(seen.held));
        let is_first_pass = self.is_first_pass(seen.held, around);
        let step = match &mut self.run {
            None if is_trickling => return,
            None if is_first_pass => least.max(seen.held / STEP_DIVISOR),
            None => least,
            Some(_) if now < self.stepped_at + WINDOW => return,
            Some(run) if is_trickling && run.step <= least + least / 4 => {
                plan.decide(Action::Hold, Reason::Refaults, seen.held);
                return self.back_off(now, seen, around);
            }
            Some(run) if is_trickling => {
                plan.decide(Action::Slow, Reason::Refaults, least.max(run.step / 2));
                least.max(run.step / 2)
            }
            Some(run) => {
                let is_dry = seen.offloaded == run.offloaded && !around.is_dry_run;
                run.dry_steps = if is_dry { run.dry_steps + 1 } else { 0 };
                if run.dry_steps == DRY_STEPS {
                    plan.decide(Action::Hold, Reason::Done, seen.held);
                    self.run = None;
                    return self.cooldown.escalate(now);
                }
                most.min(run.step * 2)
            }
        };
        plan.offload = step.min(seen.held - seen.floor()).min(around.swap.room());
        plan.decide(Action::Offload, Reason::Idle, plan.offload);
        let (held_at_start, dry_steps) =
            self.run.as_ref().map_or((seen.held, 0), |run| (run.held_at_start, run.dry_steps));
        self.run = Some(Run {
            held_at_start,
            held: seen.held,
            step,
            offloaded: seen.offloaded,
            dry_steps,
        });
        self.stepped_at = now;
    }
}
