//! See [`ebb_fuzz::devices`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| ebb_fuzz::devices(input));
