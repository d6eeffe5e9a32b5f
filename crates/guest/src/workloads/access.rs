//! Workloads that keep their memory and access it in a pattern, to test working set detection.

use core::time::Duration;

use ebb_guest_driver::{Order, PAGE_SIZE};
use ebb_units::Size;
use rand::RngExt;
use rand::rngs::SmallRng;
use rand_distr::Zipf;

use crate::arena::Arena;
use crate::{Failure, Platform, Spec};

/// Sweeps the first `hot` bytes, a quarter by default, and leaves the rest alone. A second phase
/// sweeps the first `then` bytes.
pub(super) fn hot_cold<P: Platform>(
    arena: &mut Arena<'_, '_, '_, P>,
    spec: &Spec,
) -> Result<(), Failure> {
    let all = arena.pages();
    let pages =
        |size: Size| u32::try_from(size.0.div_ceil(PAGE_SIZE as u64)).unwrap_or(all).min(all);
    let phases = [Some(spec.hot.map_or(all / 4, pages)), spec.then.map(pages)];
    run(arena, spec, "hotcold", phases.into_iter().flatten().map(|hot| (0..hot).cycle()))
}

/// Sweeps everything, so that a page is not used again until all the others have been.
pub(super) fn stream<P: Platform>(
    arena: &mut Arena<'_, '_, '_, P>,
    spec: &Spec,
) -> Result<(), Failure> {
    run(arena, spec, "stream", [(0..arena.pages()).cycle()])
}

/// Picks page `n` with a probability in proportion to 1/nᵅ.
pub(super) fn zipf<P: Platform>(
    arena: &mut Arena<'_, '_, '_, P>,
    spec: &Spec,
    random: &mut SmallRng,
) -> Result<(), Failure> {
    let pages = arena.pages();
    let ranks = Zipf::new(f64::from(pages), spec.alpha).expect("the spec has checked alpha");
    #[expect(
        clippy::cast_possible_truncation,
        clippy::cast_sign_loss,
        reason = "a rank is from 1 to `pages`"
    )]
    let picks = core::iter::repeat_with(|| (random.sample(ranks) as u32).clamp(1, pages) - 1);
    run(arena, spec, "zipf", [picks])
}

/// Fills the arena, runs the phases, and checks every page. Each phase is an endless sequence of
/// page numbers to access.
fn run<P: Platform>(
    arena: &mut Arena<'_, '_, '_, P>,
    spec: &Spec,
    name: &str,
    phases: impl IntoIterator<Item = impl Iterator<Item = u32>>,
) -> Result<(), Failure> {
    arena.fill()?;
    log!(arena, "{name}: filled {}", arena.size());
    arena.system.wait_between_phases(spec, Duration::ZERO);
    for pages in phases {
        let visits = visit(arena, spec, pages)?;
        log!(arena, "{name}: visited {visits} pages");
    }
    arena.system.wait_between_phases(spec, Duration::ZERO);
    arena.check()?;
    log!(arena, "{name}: every page intact");
    Ok(())
}

/// Accesses pages until `time` or `laps` is reached or a cue arrives. Returns the number of
/// accesses.
fn visit<P: Platform>(
    arena: &mut Arena<'_, '_, '_, P>,
    spec: &Spec,
    mut pages: impl Iterator<Item = u32>,
) -> Result<u64, Failure> {
    let started = arena.system.platform.now();
    let mut visits = 0;
    let block = Order::PAGEBLOCK.bytes() as u64;
    let stride =
        spec.stride.map(|stride| stride.0.div_ceil(block) * u64::from(Order::PAGEBLOCK.pages()));
    while (spec.time.is_zero() || arena.system.platform.now() - started < spec.time)
        && (spec.laps == 0 || visits < u64::from(spec.laps) * u64::from(arena.pages()))
        && !(spec.cue && spec.stride.is_none() && arena.system.take_cue())
    {
        if stride.is_some_and(|stride| visits > 0 && visits % stride == 0) {
            log!(arena, "stride: visited {visits} pages");
            arena.system.wait_between_phases(spec, Duration::ZERO);
        }
        for page in pages.by_ref().take(Order::PAGEBLOCK.pages() as usize) {
            arena.visit(page)?;
            visits += 1;
        }
        arena.system.poll_driver();
        arena.system.sleep(spec.pause);
    }
    Ok(visits)
}
