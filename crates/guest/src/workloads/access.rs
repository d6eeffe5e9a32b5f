//! Workloads that keep their memory and use it in a pattern, for the host to find the working set in.

use ebb_guest_driver::{Order, PAGE_SIZE};
use rand::RngExt;
use rand::rngs::SmallRng;
use rand_distr::Zipf;

use crate::arena::Arena;
use crate::{Failure, Platform, Spec};

/// Sweeps the first `hot` bytes, a quarter by default, and leaves the rest alone.
pub(super) fn hot_cold<P: Platform>(
    arena: &mut Arena<'_, '_, '_, P>,
    spec: &Spec,
) -> Result<(), Failure> {
    let hot =
        spec.hot.map(|hot| u32::try_from(hot.0.div_ceil(PAGE_SIZE as u64)).unwrap_or(u32::MAX));
    let hot = hot.unwrap_or(arena.pages() / 4).min(arena.pages());
    visit(arena, spec, "hotcold", (0..hot).cycle())
}

/// Sweeps everything, so that a page is not used again until all the others have been.
pub(super) fn stream<P: Platform>(
    arena: &mut Arena<'_, '_, '_, P>,
    spec: &Spec,
) -> Result<(), Failure> {
    visit(arena, spec, "stream", (0..arena.pages()).cycle())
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
    visit(arena, spec, "zipf", picks)
}

fn visit<P: Platform>(
    arena: &mut Arena<'_, '_, '_, P>,
    spec: &Spec,
    name: &str,
    mut pages: impl Iterator<Item = u32>,
) -> Result<(), Failure> {
    arena.fill()?;
    say!(arena, "{name}: filled {}", arena.size());
    let (started, mut visits) = (arena.system.platform.now(), 0u64);
    while spec.time.is_zero() || arena.system.platform.now() - started < spec.time {
        for page in pages.by_ref().take(Order::PAGEBLOCK.pages() as usize) {
            arena.visit(page)?;
            visits += 1;
        }
        arena.system.tend();
        arena.system.sleep(spec.pause);
    }
    arena.check()?;
    say!(arena, "{name}: visited {visits} pages, every page intact");
    Ok(())
}
