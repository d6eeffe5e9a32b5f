//! See [`ebb_fuzz::balloon`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| ebb_fuzz::balloon(input));
