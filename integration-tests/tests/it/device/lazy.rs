//! `--advice auto` on hosts with and without swap and cgroups, on a clock that the test moves.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ebb_integration_tests::MIB;
use ebb_integration_tests::lab::{self, host};
use ebb_memory::{Advice, Backing, Discarder, GuestRam};
use vm_memory::GuestAddress;

use super::inflation::run_until;
use super::raw::*;

struct Guest {
    ram: Arc<GuestRam>,
    discarder: Discarder,
    now: Instant,
}

impl Guest {
    /// One that has used and reported 128 MiB twice, and has then written to a quarter of it again.
    fn with_lazy_memory() -> Self {
        let ram = Arc::new(GuestRam::new(options(128, Backing::Thp, Advice::Auto)).unwrap());
        let mut guest =
            Self { discarder: Discarder::new(Arc::clone(&ram)).unwrap(), ram, now: Instant::now() };
        guest.report();
        guest.use_and_report();
        assert_eq!(
            guest.ram.kernel().resident,
            0,
            "a report of untouched memory is not a first use"
        );
        guest.use_and_report();
        guest.ram.write(blocks(0..16), 2);
        guest.wait(5);
        assert_eq!(guest.ram.kernel().lazy, 96 * MIB);
        guest
    }

    fn report(&mut self) {
        self.discarder.report(&[(GuestAddress(0), 128 << 20)], self.now);
    }

    fn use_and_report(&mut self) {
        self.ram.write(blocks(0..64), 1);
        self.report();
    }

    fn wait(&mut self, seconds: u64) {
        let end = self.now + Duration::from_secs(seconds);
        run_until(&mut self.discarder, self.now, end);
        self.now = end;
    }

    #[track_caller]
    fn has_only_what_it_wrote(&self) {
        let memory = self.ram.kernel();
        assert_eq!((memory.resident, memory.huge, memory.swapped), (32 * MIB, 32 * MIB, 0));
        assert!(self.ram.holds(blocks(0..16), 2));
    }
}

#[test]
fn lazy_memory_is_dropped_by_means_that_neither_lose_a_write_nor_swap() {
    lab::inside(|| {
        // No swap and no cgroup: it is paged out.
        let mut guest = Guest::with_lazy_memory();
        guest.wait(15);
        guest.has_only_what_it_wrote();
        assert_eq!(guest.discarder.catch_up(guest.now), None, "nothing is left to poll for");

        // Swap and no cgroup: it is left to the kernel.
        host::add_swap();
        let mut guest = Guest::with_lazy_memory();
        guest.wait(15);
        let memory = guest.ram.kernel();
        assert_eq!((memory.lazy, memory.swapped), (96 * MIB, 0));
        drop(guest);

        // Swap and a cgroup: it is reclaimed, on either LRU.
        let cgroup = host::cgroup("guest");
        host::join(&cgroup);
        for mglru in ["y", "n"] {
            host::change(&format!("echo {mglru} >/sys/kernel/mm/lru_gen/enabled"));
            let mut guest = Guest::with_lazy_memory();
            guest.wait(15);
            guest.has_only_what_it_wrote();
        }

        // A host that gets tight does not wait, and frees nothing more lazily.
        let mut guest = Guest::with_lazy_memory();
        let used: u64 =
            std::fs::read_to_string(cgroup.join("memory.current")).unwrap().trim().parse().unwrap();
        std::fs::write(cgroup.join("memory.max"), (used + 8 * MIB).to_string()).unwrap();
        guest.wait(2);
        guest.has_only_what_it_wrote();
        guest.now += Duration::from_secs(2);
        guest.use_and_report();
        assert_eq!(guest.ram.kernel().resident, 0);
        assert_eq!(host::vmstat("pswpout"), 0);
    });
}
