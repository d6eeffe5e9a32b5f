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
    /// A guest that has used and reported 128 MiB twice, and has then written to a quarter of it
    /// again.
    fn with_lazy_memory() -> Self {
        let ram = Arc::new(GuestRam::new(options(128, Backing::Thp, Advice::Auto)).unwrap());
        let mut guest =
            Self { discarder: Discarder::new(Arc::clone(&ram)).unwrap(), ram, now: Instant::now() };
        guest.report();
        guest.use_and_report();
        assert_eq!(
            guest.ram.host_memory().resident,
            0,
            "a report of untouched memory is not a first use"
        );
        guest.use_and_report();
        guest.ram.write(blocks(0..16), 2);
        guest.wait(5);
        assert_eq!(guest.ram.host_memory().lazy, 96 * MIB);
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

    /// Writes to lazy memory while it is being dropped.
    fn race() {
        let mut raced = 0;
        // The scheduler decides whether a round has a race, so there are more rounds if none has
        // had one.
        for round in 0..80 {
            if round >= 8 && raced > 0 {
                break;
            }
            let mut guest = Self::with_lazy_memory();
            let ram = Arc::clone(&guest.ram);
            let frames = || (16..64).rev().flat_map(|block| blocks(block..block + 1).step_by(61));
            std::thread::scope(|scope| {
                scope.spawn(|| {
                    for frame in frames() {
                        ram.write([frame], 3);
                        std::thread::sleep(Duration::from_micros(50 * (round % 8)));
                    }
                });
                guest.wait(20);
            });
            assert!(ram.holds(frames(), 3) && ram.holds(blocks(0..16), 2));
            let dropped = (16..64).filter(|block| ram.read(block * BLOCK + 1) == 0).count();
            raced += usize::from((1..48).contains(&dropped));
        }
        assert!(raced > 0, "some blocks were dropped before a write, and some written first");
    }

    #[track_caller]
    fn has_only_what_it_wrote(&self) {
        let memory = self.ram.host_memory();
        assert_eq!((memory.resident, memory.huge, memory.swapped), (32 * MIB, 32 * MIB, 0));
        assert!(self.ram.holds(blocks(0..16), 2));
    }
}

#[test]
fn lab_lazy_memory_is_dropped_by_means_that_neither_lose_a_write_nor_swap() {
    lab::inside(|| {
        // Without swap or a cgroup, lazy memory is dropped with `MADV_PAGEOUT`.
        let mut guest = Guest::with_lazy_memory();
        guest.wait(15);
        guest.has_only_what_it_wrote();
        assert_eq!(guest.discarder.run_due_work(guest.now), None, "nothing is left to poll for");

        Guest::race();

        // With swap but no cgroup, lazy memory is left to the kernel.
        host::add_swap();
        let mut guest = Guest::with_lazy_memory();
        guest.wait(15);
        let memory = guest.ram.host_memory();
        assert_eq!((memory.lazy, memory.swapped), (96 * MIB, 0));
        drop(guest);

        // With swap and a cgroup, `memory.reclaim` takes lazy memory, with MGLRU and without.
        let cgroup = host::cgroup("guest");
        host::join(&cgroup);
        for mglru in ["y", "n"] {
            host::change(&format!("echo {mglru} >/sys/kernel/mm/lru_gen/enabled"));
            let mut guest = Guest::with_lazy_memory();
            guest.wait(15);
            guest.has_only_what_it_wrote();
            drop(guest);
            Guest::race();
        }

        // When the host runs short of memory, lazy blocks are dropped early, and later reports are
        // discarded at once.
        let mut guest = Guest::with_lazy_memory();
        let used: u64 =
            std::fs::read_to_string(cgroup.join("memory.current")).unwrap().trim().parse().unwrap();
        std::fs::write(cgroup.join("memory.max"), (used + 8 * MIB).to_string()).unwrap();
        guest.wait(2);
        guest.has_only_what_it_wrote();
        guest.now += Duration::from_secs(2);
        guest.use_and_report();
        assert_eq!(guest.ram.host_memory().resident, 0);
        assert_eq!(host::vmstat("pswpout"), 0);
    });
}

#[test]
fn a_lazy_block_that_the_host_has_split_gets_its_huge_page_back_at_its_next_report() {
    retry_if_huge_pages_are_lost(|| {
        let ram = Arc::new(GuestRam::new(options(128, Backing::Thp, Advice::Free)).unwrap());
        let mut guest = Guest {
            discarder: Discarder::new(Arc::clone(&ram)).unwrap(),
            ram,
            now: Instant::now(),
        };
        guest.use_and_report();
        // SAFETY: the page is mapped, and this advice only splits its huge page.
        let result =
            unsafe { libc::madvise(guest.ram.host_base() as *mut _, 4096, libc::MADV_COLD) };
        assert_eq!(result, 0);
        guest.use_and_report();
        guest.ram.write(blocks(0..1), 1);
        let memory = guest.ram.host_memory();
        check_huge(memory.huge, memory.resident);
    });
}
