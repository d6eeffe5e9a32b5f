//! See [`ebb_fuzz::vsock`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| ebb_fuzz::vsock(input));
