//! Fuzzes the config parser, as `seawall check` and `seawall explain` use it.

#![no_main]

use seawall_gateway::ConfigSource;

libfuzzer_sys::fuzz_target!(|text: &str| check_config(text));

fn check_config(text: &str) {
    // An absolute path could name a device file that never reaches EOF.
    if !text.contains("/dev") && !text.contains("/proc") {
        let source = ConfigSource::from_text(text.into());
        if let Ok(report) = seawall_gateway::lint::lint_config(&source, |_| Ok(Vec::new())) {
            for finding in report.findings.iter() {
                drop(finding.render_diagnostic(&source));
            }
            seawall_gateway::explain_request(&source, http::Request::default()).unwrap();
        }
    }
}
