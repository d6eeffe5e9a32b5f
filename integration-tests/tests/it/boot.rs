//! How a guest starts and ends: API requests at any moment, kernels without ACPI, compressed
//! kernels, and what the log says about each ending.

use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;
use std::{fs, thread};

use ebb_integration_tests::api::Api;
use ebb_integration_tests::lab::{self, Kernel, Lab, Root, Shell, with_kvm, with_kvm_and};
use ebb_integration_tests::process::{Running, output_of, shell};
use ebb_integration_tests::product::{binary, ebb, guest_image, runtime_dir};
use ebb_integration_tests::{MIB, eventually, linux};
use fastrand::Rng;

use crate::bad_input::{kernel_of, refuses};

/// Runs `body` while another thread sends random API requests to the guest named `noisy`, and types
/// random keys at `console` if there is one. At least one request must be answered.
fn with_noise<T>(seed: u64, mut console: Option<fs::File>, body: impl FnOnce() -> T) -> T {
    struct SetOnDrop<'a>(&'a AtomicBool);
    impl Drop for SetOnDrop<'_> {
        fn drop(&mut self) {
            self.0.store(true, SeqCst);
        }
    }
    let api = Api::of("noisy");
    let is_done = &AtomicBool::new(false);
    let mut random = Rng::with_seed(seed);
    let noise = move || {
        let mut answered = 0;
        while !is_done.load(SeqCst) {
            let mib = random.u64(..64);
            let reply = match random.u8(..8) {
                0 | 1 => api.send("PATCH", "/balloon", &format!(r#"{{"amount_mib": {mib}}}"#)),
                2 => api.send(
                    "PUT",
                    "/ebb/v1/leases/trim",
                    &format!(r#"{{"bytes": {}, "ttl_ms": 90}}"#, mib * MIB),
                ),
                3 => api.fetch("/balloon/statistics"),
                // This does not stop the guest, because nothing in it handles the power button.
                4 => api.send("POST", "/ebb/v1/stop", "{}"),
                5 => api.send("DELETE", "/ebb/v1/lazy-memory", ""),
                6 => api.send("PATCH", "/vm", r#"{"state": "Paused"}"#).and(api.send(
                    "PATCH",
                    "/vm",
                    r#"{"state": "Resumed"}"#,
                )),
                _ => console.as_mut().and_then(|console| {
                    // The keys are control characters and bytes above 127, so the guest's shell
                    // cannot decode any line of them as a script.
                    let keys: Vec<_> = (0..random.u8(1..40))
                        .map(|_| random.u8(..32) | random.u8(..2) << 7)
                        .collect();
                    console.write_all(&keys).ok().and(None)
                }),
            };
            answered += u32::from(reply.is_some());
            // The delay grows with the number of replies, so requests are most frequent early in
            // the boot, when the kernel has no interrupt handlers yet.
            thread::sleep(Duration::from_millis(random.u64(..=u64::from(answered).clamp(1, 120))));
        }
        answered
    };
    thread::scope(|scope| {
        let noise = scope.spawn(noise);
        let stop = SetOnDrop(is_done);
        let outcome = body();
        drop(stop);
        assert!(noise.join().unwrap() > 0, "no request was answered");
        outcome
    })
}

/// Boots a guest under [`with_noise`]. Its balloon has a target before the guest runs its first
/// instruction.
fn boot_noisily(kernel: Kernel, seed: u64) -> Shell {
    fs::write("/tmp/vm.json", r#"{"balloon": {"amount_mib": 64, "deflate_on_oom": true}}"#)
        .unwrap();
    let flags = format!("--name noisy --config-file /tmp/vm.json --cpus {}", 1 + seed % 2);
    let vmm = Running::start(&mut linux::command(kernel, Path::new(linux::INITRAMFS), &flags, ""));
    let mut guest = with_noise(seed, Some(vmm.input()), || Shell::attach(vmm));
    // The shell may still be replying to the random input. End that input's last line, and skip to
    // the reply to a known command (`YWxpdmUK` is "alive\n" in base64).
    guest.vmm.send("\n");
    guest.begin("echo alive");
    guest.vmm.expect("@done 0 YWxpdmUK");
    guest
}

/// Sets the balloon's target, and waits for the guest to reach it.
fn resize_balloon(mib: u64) {
    let api = Api::of("noisy");
    api.send("PATCH", "/balloon", &format!(r#"{{"amount_mib": {mib}}}"#)).unwrap();
    eventually("the balloon", || api.status("/balloon/actual_bytes"), |&bytes| bytes == mib * MIB);
}

#[test]
fn lab_linux_takes_requests_and_console_input_at_any_moment_of_its_boot_a_driver_reload_and_its_shutdown()
 {
    lab::inside_with(linux::provide, || {
        for seed in 0..3 {
            let mut guest = boot_noisily(Kernel::Cloud, seed);
            let reload = "for n in 1 2 3; do rmmod virtio_balloon virtio_mmio; load virtio_mmio virtio_balloon; done";
            with_noise(seed + 100, None, || guest.run(reload));
            resize_balloon(100);
            let input = guest.vmm.input();
            guest.begin("sleep 1; poweroff -f");
            let ended = with_noise(seed + 200, Some(input), || guest.vmm.wait());
            assert!(
                ended.status == Some(0) && ended.stderr.contains("the guest powered off"),
                "{ended:?}"
            );
            assert!(!ended.stderr.contains("until the guest resets it"), "{ended:?}");
        }
    });
}

/// Linux 6.1 does not reset its virtio devices before a kexec, so they still point at rings in
/// memory that the second kernel reuses. That kernel has no virtio driver until the test loads one.
#[test]
fn lab_requests_during_and_after_a_kexec_leave_the_next_kernels_memory_alone() {
    let prepare = |lab: &mut Lab| {
        let mut first = linux::root_for(Kernel::Generic);
        first.add_program("/bin/kexec", Path::new(env!("CARGO_BIN_EXE_kexec")));
        first.add_kernel(Kernel::Cloud);
        first.add(
            "/second",
            Root::new(Kernel::Cloud, &[], &["virtio_mmio", "virtio_balloon"]).archive(),
        );
        lab.root.add(linux::INITRAMFS, first.archive());
        lab.root.add_kernel(Kernel::Generic);
    };
    lab::inside_with(prepare, || {
        let mut guest = boot_noisily(Kernel::Generic, 4);
        resize_balloon(100);
        guest.begin(&format!(
            "kexec {} /second '{}'",
            Kernel::Cloud.path().display(),
            lab::COMMAND_LINE
        ));
        with_noise(5, None, || {
            guest.vmm.expect("@ready");
            // Fill the guest's RAM with copies of one file, so that they lie over the old rings and
            // the pages that were in the balloon. A write or a discard by the device would change a
            // copy.
            guest.run("dd if=/dev/urandom of=/tmp/seed bs=1M count=4; for n in $(seq 85); do cp /tmp/seed /tmp/$n; done");
            let sums = guest.run("cd /tmp; md5sum seed $(seq 85) | cut -c 1-32 | uniq -c");
            assert_eq!(sums.split_whitespace().next(), Some("86"), "{sums}");
            guest.run("cd /tmp; rm $(seq 85); load virtio_mmio virtio_balloon");
        });
        resize_balloon(80);
        assert!(!guest.vmm.log().contains("until the guest resets it"), "{}", guest.vmm.log());
    });
}

#[test]
fn lab_linux_runs_without_acpi_or_with_noapic_and_shuts_down_on_ctrl_alt_del() {
    let prepare = |lab: &mut Lab| {
        lab.root.add(linux::INITRAMFS, linux::root_for(Kernel::Generic).archive());
        lab.root.add_kernel(Kernel::Generic);
    };
    lab::inside_with(prepare, || {
        let boot = |flags: &str, words| {
            let flags = format!("--name pc --cpus 2 {flags}");
            let mut command =
                linux::command(Kernel::Generic, Path::new(linux::INITRAMFS), &flags, words);
            let mut guest = Shell::attach(Running::start(&mut command));
            assert_eq!(
                guest.run(
                    "cat /sys/devices/system/cpu/online; grep -c IO-APIC.*i8042 /proc/interrupts"
                ),
                "0-1\n1\n"
            );
            // With this setting, Ctrl-Alt-Del sends init a signal instead of resetting the machine.
            // Init systems set it too.
            guest.run("echo 0 >/proc/sys/kernel/ctrl-alt-del");
            guest
        };
        let stop = |guest: Shell, timeout| {
            assert_eq!(
                output_of(&mut ebb(&format!("stop pc --timeout {timeout}"))),
                "pc has shut down\n"
            );
            let ended = guest.vmm.wait();
            assert!(ended.status == Some(0) && ended.stdout.contains("shutting down"), "{ended:?}");
            assert!(ended.stderr.contains("the guest reset the machine"), "{ended:?}");
            ended.stderr
        };
        let has_svm = |guest: &mut Shell| guest.run("grep ^flags /proc/cpuinfo").contains(" svm ");

        // A guest without ACPI must get Ctrl-Alt-Del at once. Any other guest gets it after a third
        // of the timeout, which here is longer than the test may take.
        let mut guest = boot("", "acpi=off");
        assert!(
            !has_svm(&mut guest) && guest.run("dmesg | grep SMP").contains("found SMP MP-table")
        );
        stop(guest, "1h");

        // This guest has ACPI but no driver for the power button, so it also stops on Ctrl-Alt-Del.
        let mut guest = boot("--cpu-features nested", "noapic reboot=t");
        assert!(has_svm(&mut guest) && guest.run("ls /sys/bus/virtio/devices").contains("virtio0"));
        assert!(stop(guest, "30s").contains("noapic is dropped"));

        // This guest panics, because its initrd is not an archive. It has no pvpanic driver, so it
        // resets as it would for a reboot, and only its console output shows the panic.
        let mut command = linux::command(Kernel::Generic, Path::new("/bin/load"), "", "acpi=off");
        let ended = Running::start(&mut command).wait();
        assert!(
            ended.status == Some(3) && ended.stderr.contains("crashed with a panic"),
            "{ended:?}"
        );
    });
}

#[test]
fn an_early_irq_does_not_crash_the_guest_and_each_ending_is_logged() {
    with_kvm(|| {
        // Returns the machine code for `mov dx, port; mov al, value; out dx, al`.
        let out = |port: u16, value: u8| {
            [&[0x66, 0xba][..], &port.to_le_bytes(), &[0xb0, value, 0xee]].concat()
        };
        let print = |text: &str| text.bytes().flat_map(|byte| out(0x3f8, byte)).collect::<Vec<_>>();
        // This raises the UART's interrupt, and then spins with interrupts enabled: `sti; mov ecx,
        // 1000; out 0x80, al; loop`.
        let interrupted =
            [out(0x3f9, 2), vec![0xfb, 0xb9, 0xe8, 3, 0, 0, 0xe6, 0x80, 0xe2, 0xfc]].concat();
        // Port 0x600 is ACPI's sleep register. Ports 0x64 (the i8042), 0xcf9 and 0x601 each reset
        // the machine.
        for (code, status, words) in [
            ([interrupted, out(0x600, 0x34)], 0, "INFO the guest powered off"),
            ([print("hi"), out(0x64, 0xfe)], 0, "INFO the guest reset the machine"),
            ([print("hi"), out(0xcf9, 6)], 0, "INFO the guest reset the machine"),
            (
                [Vec::new(), out(0x601, 1)],
                1,
                "reset before any console output, most likely after a panic",
            ),
            (
                [print("Kernel panic - not syncing: x"), out(0x64, 0xfe)],
                3,
                "crashed with a panic: Kernel panic - not syncing: x",
            ),
        ] {
            let kernel = kernel_of(&code.concat());
            let ended = Running::start(ebb("run --kernel").arg(kernel.path())).wait();
            assert!(
                ended.status == Some(status) && ended.stderr.contains(words),
                "{words}: {ended:?}"
            );
        }
    });
}

#[test]
fn a_kernel_may_be_compressed_and_the_kernel_and_initrd_may_be_pipes() {
    with_kvm_and(&["bash", "xz", "zstd"], || {
        let image = guest_image();
        let folder = tempfile::tempdir().unwrap();
        let image = image.path().display();
        let packed = folder.path().join("vmlinux");
        let run = "run --cmdline ebb.workload=burst,size=2M,hold=0,idle=0,rounds=1 --kernel";
        // The last two commands imitate a kernel build, which appends four bytes with the
        // uncompressed size.
        for pack in [
            "gzip",
            "xz",
            "zstd",
            "xz --check=crc32 --x86 --lzma2; printf size",
            "zstd -22 --ultra; printf size",
        ] {
            shell(&format!("({pack}) <{image} >{}", packed.display()));
            assert!(output_of(ebb(run).arg(&packed)).contains("every page intact"), "{pack}");
            let whole = fs::read(&packed).unwrap();
            fs::write(&packed, &whole[..whole.len() / 2]).unwrap();
            refuses(
                ebb(run).arg(&packed),
                1,
                &["cannot unpack it as", pack.split(' ').next().unwrap()],
            );
        }
        // Parallel compressors write several members, and pzstd a skippable frame before each.
        for (tool, between) in
            [("gzip", ""), ("xz", ""), ("zstd", "printf 'P*M\\030\\1\\0\\0\\0x';")]
        {
            let halves = format!(
                "{between} head -c 5000 {image} | {tool}; {between} tail -c +5001 {image} | {tool}"
            );
            shell(&format!("({halves}; head -c 512 /dev/zero) >{}", packed.display()));
            assert!(output_of(ebb(run).arg(&packed)).contains("every page intact"), "{tool}");
        }
        let script = format!(
            "exec {} {run} <(gzip <{image}) --initrd <(head -c 300000 /dev/zero)",
            binary().display()
        );
        let output = output_of(
            Command::new("bash").args(["-c", &script]).env("EBB_RUNTIME_DIR", runtime_dir()),
        );
        assert!(output.contains("every page intact"), "{output}");
    });
}
