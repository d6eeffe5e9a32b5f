//! See [`ebb_fuzz::json`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| ebb_fuzz::json(input));
