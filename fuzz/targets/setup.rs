//! See [`ebb_fuzz::setup`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| ebb_fuzz::setup(input));
