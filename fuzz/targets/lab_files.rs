//! Fuzzes the parsers of drills, scenarios and saved capacity results.

#![no_main]

use std::sync::LazyLock;

use seawall_lab::capacity::CapacityResult;
use seawall_lab::drill::DrillSpec;
use seawall_lab::scenario::Scenario;

static TEMP_DIRECTORY: LazyLock<tempfile::TempDir> = LazyLock::new(|| tempfile::tempdir().unwrap());

libfuzzer_sys::fuzz_target!(|text: &str| parse_file(text));

fn parse_file(text: &str) {
    // An absolute path could name a device file that never reaches EOF.
    if !text.contains("/dev") && !text.contains("/proc") {
        let path = TEMP_DIRECTORY.path().join("input.toml");
        std::fs::write(&path, text).unwrap();
        _ = DrillSpec::from_file(&path);
        _ = Scenario::from_file(&path);
        _ = CapacityResult::from_file(&path);
    }
}
