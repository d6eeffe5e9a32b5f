//! Runs each fuzz target on reproducible input: random bytes, or random mutations of the files in
//! `seeds`.

use std::path::Path;

use fastrand::Rng;

const WORDS: [&[u8]; 8] =
    [b"0", b"-1", b"18446744073709551615", b"null", b"\\u001b\\n", b"\"", b"..", &[0xff; 8]];

pub fn run_random_inputs(mut target: impl FnMut(&[u8]), count: u64) {
    for seed in 0..count {
        let mut random = Rng::with_seed(seed);
        let mut input = vec![0; random.usize(..1500)];
        random.fill(&mut input);
        target(&input);
    }
}

/// Runs `target` on `original`, and on `count` copies of it that each have a few random edits.
fn run_mutations(target: fn(&[u8]), original: &[u8], count: u64) {
    target(original);
    for seed in 0..count {
        let mut random = Rng::with_seed(seed);
        let mut input = original.to_vec();
        for _ in 0..random.u8(1..4) {
            let word = WORDS[random.usize(..WORDS.len())];
            let start = random.usize(..=input.len().min(1024));
            let end = |length: usize| input.len().min(start + length);
            match random.u8(..3) {
                0 => input.splice(start..end(1), vec![random.u8(..)]),
                1 => input.splice(start..end(word.len()), word.to_vec()),
                _ => input.splice(start..end(random.usize(..8)), word.to_vec()),
            };
        }
        target(&input);
    }
}

fn run_mutated_seeds(target: fn(&[u8]), name: &str) {
    let seeds: Vec<_> = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("seeds")
        .join(name)
        .read_dir()
        .unwrap()
        .collect();
    assert!(!seeds.is_empty());
    seeds.into_iter().for_each(|seed| {
        run_mutations(target, &std::fs::read(seed.unwrap().path()).unwrap(), 1000)
    });
}

#[test]
fn the_balloon_changes_only_pages_that_the_guest_has_freed() {
    run_random_inputs(crate::balloon, 200);
}

#[test]
fn devices_survive_any_registers_and_rings() {
    run_random_inputs(crate::devices, 1000);
}

#[test]
fn vsock_survives_any_guest_and_any_host_program() {
    run_random_inputs(crate::vsock, 300);
}

#[test]
fn fuse_requests_stay_within_their_volumes() {
    use ebb_share::protocol::Opcode;
    let mut succeeded = vec![Opcode::Forget, Opcode::BatchForget];
    run_random_inputs(|input| succeeded.extend(crate::fuse(input)), 600);
    let all = <Opcode as strum::VariantArray>::VARIANTS.iter();
    let unreached: Vec<_> = all.filter(|opcode| !succeeded.contains(opcode)).collect();
    assert!(unreached.is_empty(), "{unreached:?} never succeeded");
}

#[test]
fn the_user_mode_network_survives_any_frames_and_reaches_only_what_is_allowed() {
    run_random_inputs(crate::frames, 1000);
}

#[test]
fn mmds_survives_any_frames_and_gives_nothing_without_a_token() {
    let mut responses = 0;
    run_random_inputs(|input| responses += crate::mmds(input), 2000);
    assert!(responses > 500, "{responses}");
}

#[test]
fn a_request_before_the_boot_takes_effect_whole_or_not_at_all() {
    run_random_inputs(crate::setup, 200);
}

#[test]
fn an_archive_is_converted_whole_or_refused_in_one_line() {
    let mut accepted = 0;
    run_random_inputs(|input| accepted += u32::from(crate::archive(input)), 2000);
    assert!((100..1900).contains(&accepted), "{accepted} were accepted");
}

#[test]
fn json_is_read_or_refused_in_one_line() {
    run_mutated_seeds(crate::json, "json");
}

#[test]
fn a_state_file_is_restored_or_refused_in_one_line() {
    run_mutated_seeds(crate::snapshot, "snapshot");
}

#[test]
fn cgroup_readers_report_only_what_the_files_contain() {
    run_mutated_seeds(crate::cgroup, "cgroup");
}

#[test]
fn a_kernel_is_loaded_or_refused_in_one_line() {
    let mut bzimage = vec![0; 4096];
    // The fields are `setup_sects`, the magic with the protocol version, `loadflags`,
    // `initrd_addr_max`, and `xloadflags` with `cmdline_size`.
    let header: [(usize, &[u8]); 5] = [
        (0x1f1, &[1]),
        (0x202, b"HdrS\x0f\x02"),
        (0x211, &[1]),
        (0x22c, &[0xff; 4]),
        (0x236, &[1, 0, 0xff, 7]),
    ];
    header
        .iter()
        .for_each(|(offset, bytes)| bzimage[*offset..][..bytes.len()].copy_from_slice(bytes));
    [&bzimage, ebb_machine::BUILT_IN_GUEST]
        .iter()
        .for_each(|image| run_mutations(crate::kernel, image, 2000));
}
