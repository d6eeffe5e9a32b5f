//! See [`ebb_fuzz::cgroup`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| ebb_fuzz::cgroup(input));
