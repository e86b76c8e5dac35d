//! Fuzzes the access log parser of `seawall load --replay`.

#![no_main]

use std::sync::LazyLock;

static TEMP_DIRECTORY: LazyLock<tempfile::TempDir> = LazyLock::new(|| tempfile::tempdir().unwrap());

libfuzzer_sys::fuzz_target!(|text: &[u8]| parse_access_log(text));

fn parse_access_log(text: &[u8]) {
    std::fs::write(TEMP_DIRECTORY.path().join("log"), text).unwrap();
    let _ = seawall_lab::replay::LogReader::open(&TEMP_DIRECTORY.path().join("log"), 1.0, true);
}
