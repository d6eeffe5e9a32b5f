//! Bad input to `ebb run`. Each mistake must get a one-line error that names its cause and remedy.

use std::fs;
use std::net::TcpListener;
use std::process::Command;

use ebb_integration_tests::lab::{self, with_kvm};
use ebb_integration_tests::process::Running;
use ebb_integration_tests::product::{ebb, guest_image};

/// Asserts that `command` exits with `status`, and that its error is one plain line that contains
/// each of `words`.
#[track_caller]
pub fn refuses(command: &mut Command, status: i32, words: &[&str]) {
    let ended = Running::start(command.env("RUST_LOG", "error")).wait();
    assert_eq!(ended.status, Some(status), "{ended:?}");
    // clap adds a blank line, and a pointer to --help.
    let message = ended.stderr.split("\n\n").next().unwrap().trim_end();
    assert!(!message.contains('\n') && !message.contains('\x1b'), "{message:?}");
    assert!(words.iter().all(|words| message.contains(words)), "{message}");
}

#[test]
fn a_kernel_that_cannot_boot_is_explained() {
    let folder = tempfile::tempdir().unwrap();
    let linux = fs::read(lab::Kernel::Cloud.path()).unwrap();
    let built_in = fs::read(guest_image()).unwrap();
    let mut for_arm = built_in.clone();
    // The ELF header's `e_machine` is at offset 18, and 183 is `EM_AARCH64`.
    for_arm[18] = 183;
    for (contents, cause) in [
        (&b""[..], "neither ELF nor a bzImage"),
        (&[b'x'; 4096], "neither ELF nor a bzImage"),
        (&linux[..linux.len() / 2], "cut short"),
        (&built_in[..8192], "cut short"),
        (&for_arm, "another CPU"),
        (&fs::read("/bin/sh").unwrap(), "not a kernel"),
    ] {
        let path = folder.path().join("kernel");
        fs::write(&path, contents).unwrap();
        refuses(ebb("run --kernel").arg(&path), 1, &["cannot boot", cause, "; "]);
    }
    refuses(
        ebb("run --kernel").arg("no\n\x1b[31mfile"),
        1,
        &["cannot open the kernel", "No such file", "check the path"],
    );
    refuses(ebb("run --kernel").arg(folder.path()), 1, &["not a regular file"]);

    let linux = |flags: &str| {
        let mut command = ebb(&format!("run {flags}"));
        command.arg("--kernel").arg(lab::Kernel::Cloud.path());
        command
    };
    refuses(&mut linux("--memory 32M"), 1, &["32 MiB of memory is too little", "use --memory"]);
    refuses(
        &mut linux(&format!("--cmdline {}", "x".repeat(2040))),
        1,
        &["has 2040 bytes", "shorten it"],
    );
    refuses(&mut linux("--initrd /no/such/file"), 1, &["cannot open the initrd"]);
}

#[test]
fn flags_that_cannot_work_are_bad_usage() {
    for (flags, words) in [
        ("--memory 512", "needs a unit, as in 512M"),
        ("--memory 0", "more than 0"),
        ("--memory 2T", "at most 1 TiB"),
        ("--memory 256M --workload burst,size=1G", "use --memory 1046M or more"),
        ("--workload brust", "choose one of burst"),
        ("--name a/b", "cannot contain '/'"),
        ("--cpus 33", "1..=32"),
        ("--cmdline quiet", "add --kernel"),
        ("--backing memfd --advice free", "cannot free memfd memory lazily"),
        ("--backing hugetlb --advice free", "cannot free hugetlb memory lazily"),
        ("--backing hugetlb --memory 101M", "multiple of 2048 KiB"),
        ("--fault-around 16", "add --backing small"),
        ("--backing small --fault-around 513", "at most 512"),
    ] {
        refuses(&mut ebb(&format!("run {flags}")), 2, &[words]);
    }
}

#[test]
fn a_metrics_address_that_cannot_be_used_is_explained() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let flags = format!("run --metrics-addr {}", taken.local_addr().unwrap());
    refuses(&mut ebb(&flags), 1, &["already in use", "another port"]);
    refuses(&mut ebb("run --metrics-addr 9464"), 1, &["such as 127.0.0.1:9464"]);
}

/// Returns a kernel file that runs `code`. The file is the built-in guest's image, with `code`
/// written over its entry point.
pub fn kernel_of(code: &[u8]) -> tempfile::NamedTempFile {
    let file = guest_image();
    let mut image = fs::read(&file).unwrap();
    let word = |at: usize| usize::from_le_bytes(image[at..at + 8].try_into().unwrap());
    // These are the ELF header's `e_entry` and `e_phoff`, and the first segment's `p_paddr` and
    // `p_offset`.
    let entry = word(24);
    let program_header = word(32);
    let segment_address = word(program_header + 24);
    let segment_offset = word(program_header + 8);
    let start = entry - segment_address + segment_offset;
    image[start..start + code.len()].copy_from_slice(code);
    fs::write(&file, image).unwrap();
    file
}

#[test]
fn an_emulation_failure_or_a_triple_fault_is_explained() {
    with_kvm(|| {
        // `mov eax, 0xc0000000; jmp rax` jumps to an address that has no RAM.
        let jumps_out_of_ram = kernel_of(&[0xb8, 0, 0, 0, 0xc0, 0xff, 0xe0]);
        refuses(
            ebb("run --kernel").arg(jumps_out_of_ram.path()),
            1,
            &["cannot emulate", "at 0xc0000000: "],
        );
        // `mov rsp, 1 << 40; push rax` causes a page fault, and the guest has no handler for it.
        let crashing = kernel_of(&[0x48, 0xbc, 0, 0, 0, 0, 0, 1, 0, 0, 0x50]);
        refuses(ebb("run --kernel").arg(crashing.path()), 1, &["triple fault"]);
    });
}
