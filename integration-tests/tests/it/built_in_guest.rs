//! The built-in guest under `ebb run`. The tests check the host kernel's figures for the VMM.

use std::fs::File;
use std::os::unix::fs::FileExt;

use ebb_integration_tests::lab::{self, with_kvm};
use ebb_integration_tests::process::{Memory, Running};
use ebb_integration_tests::product::run;
use ebb_integration_tests::{GIB, MIB, eventually, number_after};
use rustix::process::Signal;

/// Waits for a line of output that contains `line`, and then calls `measure`. The VMM is stopped
/// meanwhile, so that the guest cannot move to its next phase during a slow measurement.
fn measure_at<T>(ebb: &mut Running, line: &str, measure: impl FnOnce(&Running) -> T) -> T {
    ebb.expect(line);
    ebb.signal(Signal::STOP);
    let measured = measure(ebb);
    ebb.signal(Signal::CONT);
    measured
}

#[test]
fn freed_memory_returns_to_the_host_and_comes_back_as_huge_pages() {
    with_kvm(|| {
        let mut ebb =
            run("--memory 2G --advice dontneed --workload burst,size=1G,hold=1s,idle=3s,rounds=2");
        let full = measure_at(&mut ebb, "burst 1: filled", Running::resident);
        assert!(full >= GIB, "{full}");
        ebb.expect("burst 1: freed");
        eventually("95% to return", || ebb.resident(), |&now| now <= full - GIB / 100 * 95);

        let again = measure_at(&mut ebb, "burst 2: filled", Running::memory);
        assert!(again.huge >= GIB / 100 * 95, "{again:?}");
        assert!(ebb.succeed().contains("burst 2: freed 1 GiB, every page intact"));
    });
}

#[test]
fn advice_free_shows_as_lazy_free() {
    with_kvm(|| {
        let mut ebb = run("--memory 2G --advice free --workload burst,size=1G,hold=0,idle=3s");
        ebb.expect("burst 1: freed");
        eventually("lazy memory", || ebb.memory(), |memory| memory.lazy >= GIB / 100 * 95);
    });
}

#[test]
fn without_reporting_nothing_returns() {
    with_kvm(|| {
        let mut ebb = run("--no-reporting --workload burst,size=256M,hold=0,idle=1s");
        ebb.expect("free page reporting off");
        ebb.expect("burst 2: freed");
        std::thread::sleep(std::time::Duration::from_millis(500));
        let memory = ebb.memory();
        assert!(memory.resident >= 256 * MIB && memory.lazy == 0, "{memory:?}");
    });
}

#[test]
fn lab_auto_discards_a_first_free_and_frees_a_repeated_one_lazily() {
    // `--advice auto` chooses by how much memory the host has available, so this test needs a host
    // of its own.
    lab::counted(
        |_| {},
        || {
            let mut ebb = run("--workload burst,size=256M,hold=0,idle=2s");
            ebb.expect("burst 1: freed");
            eventually("the first free to leave", || ebb.resident(), |&now| now < 32 * MIB);
            eventually("a later one to be lazy", || ebb.memory().lazy, |&lazy| lazy > 240 * MIB);
            ebb.expect("burst 4: freed 256 MiB, every page intact");
        },
    );
}

#[test]
fn ram_past_4_gib_is_used_and_returned() {
    let body = || {
        let mut ebb = run("--memory 5G --workload burst,size=3584M,hold=1s,idle=1h");
        let resident =
            measure_at(&mut ebb, "burst 1: filled", |ebb| Memory::sum(ebb.guest_ram()).resident);
        // Only 3 GiB of RAM lie below 4 GiB, so at least 512 MiB of this is above.
        assert!(resident >= 3584 * MIB, "{resident}");
        ebb.expect("every page intact");
        eventually("the memory to return", || ebb.resident(), |&now| now < 64 * MIB);
    };
    if lab::has_kvm() {
        body();
    } else {
        lab::inside_with(|lab| lab.memory_mib = 5120, body);
    }
}

#[test]
fn compaction_returns_scattered_memory_and_keeps_every_page() {
    with_kvm(|| {
        let mut ebb = run("--workload fragment,size=256M,keep=10%,hold=1s,idle=3s");
        let full = measure_at(&mut ebb, "fragment: filled", Running::resident);
        let freed = number_after::<u64>(&ebb.expect("fragment: freed"), "freed") * 4096;
        eventually("85% to return", || ebb.resident(), |&now| now <= full - freed / 100 * 85);
        assert!(ebb.succeed().contains("every kept page intact"));
    });
}

#[test]
fn every_workload_runs_on_every_private_and_shared_backing() {
    with_kvm(|| {
        for (flags, workload, last_words) in [
            (
                "--backing small --fault-around 64",
                "burst,hold=0,idle=0.2,rounds=2,shuffle=on",
                "burst 2: freed",
            ),
            ("--backing memfd --fault-around 16", "churn,time=0.3,pacing=linux", "churn: stopped"),
            ("--backing memfd", "fragment,hold=0,idle=0.2,compact=off", "every kept page intact"),
            ("--backing small", "hotcold,hot=4M,time=0.2", "every page intact"),
            ("--cpus 4", "zipf,alpha=1.3,time=0.2", "every page intact"),
            ("--memory 101M", "stream,time=0.2", "every page intact"),
        ] {
            let output = run(&format!("{flags} --workload {workload},size=32M")).succeed();
            assert!(output.contains(last_words), "{output}");
        }
    });
}

#[test]
fn a_wrong_page_ends_the_run_with_status_3() {
    with_kvm(|| {
        let mut ebb = run("--memory 64M --no-reporting --workload stream,size=32M");
        ebb.expect("stream: filled");
        let ram = ebb.guest_ram().remove(0);
        let memory = File::options().write(true).open(format!("/proc/{}/mem", ebb.pid())).unwrap();
        // Corrupt two pages, because the guest may be about to overwrite one of them.
        for offset in [24 * MIB, 25 * MIB] {
            memory.write_all_at(&[0; 8], ram.address.0 + offset).unwrap();
        }
        let ended = ebb.wait();
        assert!(ended.status == Some(3) && ended.stdout.contains("wrong page"), "{ended:?}");
    });
}

#[test]
fn a_signal_ends_the_run_with_128_plus_its_number() {
    with_kvm(|| {
        for (signal, workload, status) in
            [(Signal::INT, "burst,hold=1h", 130), (Signal::TERM, "churn,time=0", 143)]
        {
            let mut ebb = run(&format!("--workload {workload},size=8M"));
            ebb.expect("to allocate");
            ebb.signal(signal);
            assert_eq!(ebb.wait().status, Some(status));
        }
    });
}

#[test]
fn an_idle_guest_halts_and_no_thread_wakes() {
    with_kvm(|| {
        let mut ebb = run("--workload burst,size=64M,hold=0,idle=1h");
        ebb.expect("burst 1: freed");
        let activity = || {
            let process = procfs::process::Process::new(ebb.pid()).unwrap();
            let tasks = process.tasks().unwrap().map(Result::unwrap);
            let counters = tasks.map(|task| {
                (task.status().unwrap().voluntary_ctxt_switches, task.stat().unwrap().utime)
            });
            counters.collect::<Vec<_>>()
        };
        let two_seconds = || {
            let before = activity();
            std::thread::sleep(std::time::Duration::from_secs(2));
            (before, activity())
        };
        eventually("two seconds without a wake-up", two_seconds, |(before, after)| before == after);
    });
}
