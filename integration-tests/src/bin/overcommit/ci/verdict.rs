//! The targets of the `ci`, `density` and `clones` scenarios.

use ebb_integration_tests::report::Goal::AtMost;
use ebb_integration_tests::report::Section;

use super::setup::Setup;
use super::trial::*;

/// A figure that a setup has failed to give is NaN, which misses every goal.
pub fn add_targets(section: &mut Section, setups: &[Setup], takes_turns: bool, is_short: bool) {
    let cell = |row, setup: Setup| {
        section.figure(row, setup.title()).map_or(f64::NAN, |figure| figure.median)
    };
    let peers = setups.iter().filter(|setup| setup.is_tuned_peer());
    let best_peer = peers.map(|&peer| cell(EACH, peer)).reduce(f64::min);
    let mut targets = Vec::new();
    for &setup in setups.iter().filter(|setup| setup.is_ebb()) {
        let cell = |row| cell(row, setup);
        let mut add = |what: &str, measured, most| {
            targets.push((format!("{}: {what}", setup.title()), measured, AtMost(most)));
        };
        add(JOBS_FAILED, cell(JOBS_FAILED), 0.0);
        add(OOM_KILLS, cell(OOM_KILLS), 0.0);
        if takes_turns {
            continue;
        }
        // A short run counts from the moment of the park, when a guest takes back what its timers use.
        if !is_short {
            add(IDLE_FAULTS, cell(IDLE_FAULTS), 500.0);
        }
        if setup.has_service() {
            add(CHARGE_ERROR, cell(CHARGE_ERROR), 5.0);
        } else {
            add(PARK_TIME, cell(PARK_TIME), 15.0);
        }
        if setup == Setup::EbbPark && !is_short {
            for (row, most) in [(COLD_FAULTS, 1.0 / 3.0), (WOKEN_FAULTS, 0.1)] {
                add(
                    &format!("{row}, over those with fetching off"),
                    cell(row) / cell(UNFETCHED_FAULTS),
                    most,
                );
            }
        }
        if setup.has_pmem() {
            add(OWN_CACHE, cell(OWN_CACHE), 16.0);
        }
        if setup == Setup::EbbNoSwap {
            add("each guest, over a fresh one", cell(EACH) / cell(FRESH), 1.25);
            continue;
        }
        add(EACH, cell(EACH), 64.0);
        add("disk reads, over the image's cache", cell(HOST_READS) / cell(IMAGE), 1.1);
        best_peer.inspect(|peer| {
            add("each guest, over the better tuned peer's", cell(EACH) / peer, 0.5)
        });
    }
    for &setup in setups {
        if let Some(alone) =
            setup.unmanaged().filter(|alone| setups.contains(alone) && !takes_turns)
        {
            for (row, when) in [(EACH, "each guest"), (PARKED, "each guest once parked")] {
                targets.push((
                    format!("{}: {when}, over its cost alone", setup.title()),
                    cell(row, setup) / cell(EACH, alone),
                    AtMost(0.5),
                ));
            }
        }
    }
    targets.into_iter().for_each(|(what, measured, goal)| section.target(&what, measured, goal));
}
