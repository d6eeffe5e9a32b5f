//! Each backing's own means of giving memory back, and fault-around.

use ebb_integration_tests::lab::{self, host};
use ebb_integration_tests::product::{ebb, run};
use ebb_integration_tests::{MIB, eventually};
use ebb_memory::{Advice, Backing, Method, Options, Skip, Source};

use super::raw::*;
use crate::bad_input::refuses;

#[test]
fn lab_memfd_costs_what_is_touched_and_gives_it_back_to_the_host() {
    lab::inside(|| {
        let figures = || ["Shmem", "AnonPages"].map(|name| host::meminfo(name) / 1024);
        let [shared, private] = figures();
        let mut raw = RawDriver::linux(options(256, Backing::Memfd, Advice::Auto));
        raw.write(blocks(1..101), 1);
        let near = |mib: u64| {
            move |now: &[u64; 2]| now[0].abs_diff(shared + mib) < 4 && now[1] < private + 16
        };
        eventually("200 MiB, once", figures, near(200));

        raw.report(blocks(1..51));
        raw.send(INFLATE, blocks(51..101).step_by(2));
        eventually("50 MiB to be left", figures, near(50));
        raw.wait_for_deferred_discards();
        let totals = raw.machine.control.discards();
        assert_eq!(totals.discarded(Source::Report, Method::Remove), 100 * MIB);
        let ballooned = totals.discarded(Source::Balloon, Method::Remove);
        assert!(
            (50 * MIB..=50 * MIB + 2 * PAGE).contains(&ballooned),
            "waiting for deferred discards adds two pages: {ballooned}"
        );
    });
}

#[test]
fn lab_hugetlb_and_fault_around() {
    // Both need privileges that whoever runs the tests may not have, so they share a lab host.
    lab::counted(
        |_| {},
        || {
            hugetlb_returns_whole_pages_to_the_pool_and_a_guest_waits_for_an_empty_one();
            fault_around_follows_the_access_pattern_and_spares_what_was_given_back();
        },
    );
}

fn hugetlb_returns_whole_pages_to_the_pool_and_a_guest_waits_for_an_empty_one() {
    refuses(&mut ebb("run --backing hugetlb"), 1, &["cannot supply 256 pages", "nr_hugepages"]);
    host::set_huge_pages(32);
    let spare = || host::meminfo("HugePages_Free") - host::meminfo("HugePages_Rsvd");
    let mut raw = RawDriver::linux(options(64, Backing::Hugetlb, Advice::Auto));
    raw.write(blocks(1..32), 1);
    assert_eq!(spare(), 0);

    raw.report(BLOCK + 256..5 * BLOCK + 256);
    assert_eq!(spare(), 3);
    raw.send(INFLATE, 8 * BLOCK..10 * BLOCK + 100);
    let totals = || raw.machine.control.discards();
    eventually(
        "the parts to be counted",
        || totals().skipped(Skip::PartialHugePage),
        |&bytes| bytes == 612 * PAGE,
    );
    assert_eq!(spare(), 5);
    assert_eq!(
        [Source::Report, Source::Balloon].map(|source| totals().discarded(source, Method::Remove)),
        [6 * MIB, 4 * MIB]
    );
    assert!(raw.holds(blocks(1..2).chain(blocks(5..8)).chain(blocks(10..32)), 1));
    assert_eq!(raw.ram().residency().unwrap().resident, 54 * MIB);
    drop(raw);

    host::set_huge_pages(128);
    let mut guest =
        run("--backing hugetlb --memory 256M --workload burst,size=128M,hold=0,idle=4s,rounds=2");
    guest.expect("burst 1: freed");
    eventually("the pool to refill", spare, |&pages| pages > 120);
    host::change("echo 8 >/proc/sys/vm/nr_hugepages");
    eventually("the guest to empty the pool", spare, |&pages| pages == 0);
    std::thread::sleep(std::time::Duration::from_secs(1));
    host::set_huge_pages(128);
    assert!(guest.succeed().contains("burst 2: freed 128 MiB, every page intact"));
}

fn fault_around_follows_the_access_pattern_and_spares_what_was_given_back() {
    for backing in [Backing::Small, Backing::Memfd] {
        let mut raw = RawDriver::linux(Options {
            fault_around: 64,
            ..options(64, backing, Advice::DontNeed)
        });
        raw.write(BLOCK..BLOCK + 125, 1);
        assert_eq!(raw.present(blocks(1..2)), 4 + 8 + 16 + 32 + 64 + 64, "{backing}");
        raw.write(blocks(1..2), 1);
        assert_eq!(raw.present(blocks(2..3)), 0, "the next block may have been reported");

        raw.write(blocks(3..19).step_by(512), 1);
        assert_eq!(raw.present(blocks(3..19)), 16 * 4);

        let first = 20 * BLOCK;
        raw.send(INFLATE, [first + 2]);
        raw.write([first], 1);
        assert_eq!(raw.present(blocks(20..21)), 2, "the third page is in the balloon");
        raw.write([first + 11], 2);
        raw.write([first + 10], 3);
        assert_eq!(raw.read(first + 11), 2, "a page that exists is not filled");
    }

    let script = "mkdir -p /etc; echo 'user:x:1000:1000::/:/bin/sh' >/etc/passwd; chmod 666 /dev/kvm
            try() { su user -c 'ebb run --backing small --fault-around 8 --workload burst,size=8M,hold=0,idle=0,rounds=1'; }
            try 2>&1 || echo status $?; chmod 666 /dev/userfaultfd; try";
    let output = host::change(script);
    assert!(output.starts_with("ebb: the host does not permit fault-around"), "{output}");
    assert!(output.contains("status 1\n") && output.contains("every page intact"), "{output}");
}
