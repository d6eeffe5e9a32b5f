//! See [`ebb_fuzz::mmds`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    ebb_fuzz::mmds(input);
});
