//! See [`ebb_fuzz::fuse`].

#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    ebb_fuzz::fuse(input);
});
