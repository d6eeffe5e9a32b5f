//! Workloads that free memory, to exercise free page reporting.

use core::time::Duration;

use rand::RngExt;
use rand::rngs::SmallRng;

use crate::arena::Arena;
use crate::system::size_of_pages;
use crate::{Failure, Platform, Spec};

pub(super) fn burst<P: Platform>(
    arena: &mut Arena<'_, '_, '_, P>,
    spec: &Spec,
) -> Result<(), Failure> {
    let size = arena.size();
    arena.system.wait_between_phases(spec, Duration::ZERO);
    for round in (1..).take_while(|&round| spec.rounds == 0 || round <= spec.rounds) {
        let started = arena.system.platform.now();
        arena.fill()?;
        let millis = (arena.system.platform.now() - started).as_secs_f64() * 1e3;
        log!(arena, "burst {round}: filled {size} in {millis:.1} ms");
        arena.system.wait_between_phases(spec, spec.hold);
        arena.check()?;
        arena.free(|| true)?;
        log!(arena, "burst {round}: freed {size}, every page intact");
        arena.system.wait_between_phases(spec, spec.idle);
    }
    Ok(())
}

pub(super) fn churn<P: Platform>(
    arena: &mut Arena<'_, '_, '_, P>,
    spec: &Spec,
) -> Result<(), Failure> {
    let started = arena.system.platform.now();
    let mut now = started;
    let mut lap_started = started;
    let mut pages = 0;
    while spec.time.is_zero() || now - started < spec.time {
        arena.fill()?;
        arena.check()?;
        arena.free(|| true)?;
        now = arena.system.platform.now();
        pages += u128::from(arena.pages());
        if (now - lap_started).as_secs() >= 1 {
            log!(arena, "churn: {} pages/s", pages * 1_000_000 / (now - lap_started).as_micros());
            lap_started = now;
            pages = 0;
        }
    }
    log!(arena, "churn: stopped, having reported {} pages", arena.system.reported());
    Ok(())
}

pub(super) fn fragment<P: Platform>(
    arena: &mut Arena<'_, '_, '_, P>,
    spec: &Spec,
    random: &mut SmallRng,
) -> Result<(), Failure> {
    arena.fill()?;
    log!(arena, "fragment: filled {}", arena.size());
    arena.system.sleep(spec.hold);
    arena.check()?;

    let mut kept = 0;
    arena.free(|| {
        let keeps = random.random_ratio(spec.keep, 1_000_000);
        kept += u32::from(keeps);
        !keeps
    })?;
    log!(arena, "fragment: freed {} pages, kept {kept}", arena.slots() - kept);

    if spec.compact {
        let pages = arena.system.pages;
        let mut moved = 0;
        loop {
            let outcome = pages.compact(512, |request| arena.relocate(request));
            moved += outcome.moved;
            arena.system.poll_driver();
            if outcome.finished {
                break;
            }
        }
        log!(arena, "fragment: compacted, moving {}", size_of_pages(moved));
    }
    arena.system.sleep(spec.idle);
    arena.check()?;
    log!(arena, "fragment: every kept page intact");
    Ok(())
}
