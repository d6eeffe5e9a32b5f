//! Time, from the time-stamp counter.

use core::time::Duration;

use crate::interrupts::{TIMER_CURRENT_COUNT, TIMER_INITIAL_COUNT, TIMER_TICK_NANOS, halt};

/// Calibration runs until the elapsed time is this many times the uncertainty of the readings.
const PRECISION: u64 = 200;

pub fn ticks() -> u64 {
    // SAFETY: every x86-64 CPU has the instruction, and CR4 lets ring 3 use it.
    unsafe { core::arch::x86_64::_rdtsc() }
}

pub struct Clock {
    origin: u64,
    /// Nanoseconds per tick, times 2³².
    scale: u128,
}

/// The APIC timer's count, and the ticks before and after reading it.
struct Reading {
    count: u32,
    before: u64,
    after: u64,
}

impl Reading {
    /// Takes the most precise of several readings, since the host may preempt the vCPU during any
    /// one.
    fn take() -> Self {
        let readings = (0..8).map(|_| Self {
            before: ticks(),
            count: TIMER_CURRENT_COUNT.read(),
            after: ticks(),
        });
        readings.min_by_key(Self::uncertainty).expect("there are eight")
    }

    fn uncertainty(&self) -> u64 {
        self.after - self.before
    }
}

impl Clock {
    /// Calibrates the TSC against the APIC timer, whose rate is known.
    pub fn calibrate() -> Self {
        TIMER_INITIAL_COUNT.write(u32::MAX);
        let first = Reading::take();
        let last = loop {
            let last = Reading::take();
            if last.before - first.before > PRECISION * (first.uncertainty() + last.uncertainty()) {
                break last;
            }
        };
        TIMER_INITIAL_COUNT.write(0);
        let nanos = u128::from(first.count - last.count) * u128::from(TIMER_TICK_NANOS);
        Self { origin: first.before, scale: (nanos << 32) / u128::from(last.before - first.before) }
    }

    pub fn now(&self) -> Duration {
        let nanos = (u128::from(ticks().saturating_sub(self.origin)) * self.scale) >> 32;
        Duration::from_nanos(nanos.try_into().unwrap_or(u64::MAX))
    }

    /// Arms the APIC timer for `deadline`, and halts until the next interrupt.
    pub fn wait_for_interrupt(&self, deadline: Option<Duration>) {
        // A count of 0 stops the timer.
        let count = deadline.map_or(0, |deadline| {
            let count =
                deadline.saturating_sub(self.now()).as_nanos() / u128::from(TIMER_TICK_NANOS);
            u32::try_from(count + 1).unwrap_or(u32::MAX)
        });
        TIMER_INITIAL_COUNT.write(count);
        halt();
    }
}
