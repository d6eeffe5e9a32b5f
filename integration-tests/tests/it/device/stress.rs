//! Seeded reports, inflations, deflations, resets and writes, while the host reclaims.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

use ebb_balloon::feature;
use ebb_integration_tests::MIB;
use ebb_integration_tests::lab::{self, host};
use ebb_integration_tests::product::run;
use ebb_memory::{Advice, Backing, Options};
use strum::VariantArray;

use super::raw::*;

const BLOCKS: u32 = 12;

#[derive(Clone, Copy, PartialEq)]
enum Page {
    /// Given up and not written since: it may hold anything.
    Unknown,
    Holds(u64),
    Ballooned,
}

fn stress(options: Options, seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut raw = RawDriver::linux(options);
    let mut pages = vec![Page::Unknown; (BLOCKS * BLOCK) as usize];
    let check = |raw: &RawDriver, pages: &[Page], frames: std::ops::Range<u32>, step| {
        for frame in frames {
            if let Page::Holds(value) = pages[frame as usize] {
                assert_eq!(
                    raw.read(frame),
                    value,
                    "frame {frame} at step {step} of seed {seed}, {options:?}"
                );
            }
        }
    };

    for step in 1..=600 {
        let first = random.u32(blocks(1..BLOCKS));
        let frames = match random.bool() {
            true => blocks(first / BLOCK..BLOCKS.min(first / BLOCK + random.u32(1..4))),
            false => first..(BLOCKS * BLOCK).min(first + random.u32(1..700)),
        };
        check(&raw, &pages, frames.clone(), step);
        let stride = random.choice([1, 1, 1, 2, 7]).unwrap();
        let (mut ballooned, mut owned): (Vec<_>, Vec<_>) = frames
            .clone()
            .step_by(stride)
            .partition(|&frame| pages[frame as usize] == Page::Ballooned);
        let is_all_owned = frames.clone().all(|frame| pages[frame as usize] != Page::Ballooned);
        let mut mark =
            |frames: &[u32], page| frames.iter().for_each(|&frame| pages[frame as usize] = page);
        match random.u8(..100) {
            0..30 => {
                raw.write(owned.iter().copied(), step);
                mark(&owned, Page::Holds(step));
            }
            30..55 if is_all_owned => {
                raw.report(frames.clone());
                mark(&frames.collect::<Vec<_>>(), Page::Unknown);
            }
            55..67 => {
                random.shuffle(&mut owned);
                raw.send(INFLATE, owned.iter().copied());
                mark(&owned, Page::Ballooned);
            }
            96..98 => {
                let features =
                    if random.u8(..4) == 0 { LINUX & !feature::MUST_TELL_HOST } else { LINUX };
                raw.start(features, &[0, 1, 2, 3]);
                let freed: Vec<_> = (0..)
                    .zip(&pages)
                    .filter(|(_, page)| **page == Page::Ballooned)
                    .map(|(frame, _)| frame)
                    .collect();
                raw.write(freed.iter().copied(), step);
                freed.iter().for_each(|&frame| pages[frame as usize] = Page::Holds(step));
            }
            // The sleep can outlast the grace period of partly ballooned blocks.
            98..100 => thread::sleep(Duration::from_millis(random.u64(..600))),
            _ => {
                random.shuffle(&mut ballooned);
                raw.send(DEFLATE, ballooned.iter().copied());
                raw.write(ballooned.iter().copied(), step);
                mark(&ballooned, Page::Holds(step));
            }
        }
    }
    thread::sleep(Duration::from_millis(700));
    check(&raw, &pages, blocks(0..BLOCKS), 0);
}

/// Stresses every valid combination of backing and advice at once, beside two guests on KVM.
fn stress_all() {
    host::set_huge_pages(2 * u64::from(BLOCKS));
    let cgroup = host::cgroup("stress");
    host::join(&cgroup);
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Relaxed) {
                // The write fails whenever the kernel reclaims less than was asked for.
                let _ = std::fs::write(cgroup.join("memory.reclaim"), "16M");
                thread::sleep(Duration::from_millis(100));
            }
        });
        let all = Backing::VARIANTS.iter().copied().flat_map(|backing| {
            Advice::VARIANTS
                .iter()
                .map(move |&advice| options(2 * u64::from(BLOCKS), backing, advice))
        });
        let fault_around = Options {
            fault_around: 32,
            ..options(2 * u64::from(BLOCKS), Backing::Small, Advice::Auto)
        };
        let all = all.filter(|options| options.check().is_ok()).chain([fault_around]);
        let mut threads: Vec<_> = (1..)
            .zip(all)
            .map(|(seed, options)| scope.spawn(move || stress(options, seed)))
            .collect();
        assert_eq!(threads.len(), 11);
        threads.extend(["auto", "free"].map(|advice| {
            let flags = format!(
                "--memory 128M --advice {advice} --workload burst,size=24M,hold=0.5,idle=1,rounds=5"
            );
            scope.spawn(move || drop(run(&flags).succeed()))
        }));
        let failures = threads.into_iter().filter_map(|thread| thread.join().err()).count();
        is_done.store(true, Relaxed);
        assert_eq!(failures, 0);
    });
    assert!(host::vmstat("pglazyfreed") * PAGE > 16 * MIB, "reclaim took lazily freed pages");
}

#[test]
fn lab_no_write_is_lost_without_swap() {
    lab::inside(stress_all);
}

#[test]
fn lab_no_write_is_lost_with_swap() {
    lab::inside(|| {
        host::add_swap();
        stress_all();
        assert!(host::vmstat("pswpin") * PAGE > 16 * MIB, "written pages went through swap");
    });
}

#[test]
fn no_write_is_lost_on_this_machines_kernel() {
    thread::scope(|scope| {
        for (seed, advice) in (20..).zip(Advice::VARIANTS.iter().copied()) {
            scope.spawn(move || stress(options(2 * u64::from(BLOCKS), Backing::Thp, advice), seed));
        }
    });
}
