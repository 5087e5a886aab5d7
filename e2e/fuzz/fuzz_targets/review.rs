#![no_main]

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| hookway_injector::fuzz::review(bytes));
