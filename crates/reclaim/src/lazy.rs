//! When a guest's lazily freed memory is dropped.

use std::time::Duration;

use crate::tuning::{DEAD_BAND, LAZY_DROP_DELAY, WINDOW};
use crate::{Action, HostState, Observation, Plan, Reason};

#[derive(Debug, Default)]
pub(crate) struct LazyDrop {
    state: State,
    /// Under a tight budget, each drop is given a window to take effect before the next.
    cooldown_until: Duration,
}

#[derive(Clone, Copy, Debug, Default)]
enum State {
    /// There is too little lazily freed memory to matter.
    #[default]
    Clear,
    Waiting {
        since: Duration,
    },
}

impl LazyDrop {
    /// `quiet_since` is when the guest last grew or was harmed.
    pub fn step(
        &mut self,
        now: Duration,
        observation: &Observation,
        host: &HostState,
        quiet_since: Duration,
        plan: &mut Plan,
    ) {
        self.state = match self.state {
            _ if observation.lazy < DEAD_BAND => State::Clear,
            State::Clear => State::Waiting { since: now },
            waiting => waiting,
        };
        let State::Waiting { since } = self.state else { return };
        let (reason, due) = if host.is_tight {
            (Reason::Budget, self.cooldown_until)
        } else {
            (Reason::Idle, since.max(quiet_since) + LAZY_DROP_DELAY)
        };
        if now >= due {
            (self.state, self.cooldown_until, plan.drop_lazy) = (State::Clear, now + WINDOW, true);
            plan.decide(Action::DropLazy, reason, observation.lazy);
        }
    }
}
