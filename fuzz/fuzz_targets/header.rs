#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    hybrid_scan_fuzz::targets::header(input);
});
