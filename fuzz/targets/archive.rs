//! See [`ebb_fuzz::archive`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    ebb_fuzz::archive(input);
});
