//! See [`ebb_fuzz::kernel`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| ebb_fuzz::kernel(input));
