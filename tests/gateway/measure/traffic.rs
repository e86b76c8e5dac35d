//! `seawall load` with scenario files and access log replay.

use std::collections::BTreeSet;
use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;

use super::{WorkingDirectory, get_counts};
use crate::support::{MockUpstream, build_response};

#[test]
fn a_scenario_mixes_reads_of_hot_keys_with_numbered_writes() {
    let upstream = MockUpstream::new(|request| {
        let is_valid = request.start_line.starts_with("GET")
            || request.get_header("id") == Some(&request.get_body_text());
        build_response(if is_valid { 200 } else { 400 }, &[], "")
    });
    let scenario = "connections = 16
        stage = [{ rate = '200/s', for = '1s' }]
        spike = [{ at = '500ms', for = '250ms', times = 5 }]
        keys = { count = 1000, zipf = 2 }
        request = [{ weight = 3, path = '/item/{key}' }, { body = '{n}', headers.id = '{n}' }]";
    let report = WorkingDirectory::with_file("s.toml", scenario)
        .run_json(&format!("load -T30 --scenario s.toml {upstream}"));
    assert_eq!([&report["planned"], &report["status"]["200"]], [400, 400]);
    let requests = upstream.get_requests();
    let count_with_prefix =
        |prefix| requests.iter().filter(|request| request.start_line.starts_with(prefix)).count();
    assert!(
        (50..150).contains(&count_with_prefix("POST / "))
            && (120..245).contains(&count_with_prefix("GET /item/1 "))
    );
    assert_eq!(
        requests
            .iter()
            .filter_map(|request| request.get_header("id"))
            .collect::<BTreeSet<_>>()
            .len(),
        count_with_prefix("POST")
    );
}

#[test]
fn clients_that_retry_amplify_the_load() {
    let upstream = MockUpstream::with_status(503);
    let directory = WorkingDirectory::with_file(
        "s.toml",
        "rate = 50\nretry = { attempts = 3, backoff = '5ms' }",
    );
    let report = directory.run_json(&format!("load -d200ms -T30 --scenario s.toml {upstream}"));
    assert_eq!(
        (get_counts(&report, ["planned", "sent"]), upstream.count_requests()),
        ([10, 30], 30)
    );
    assert_eq!(report["amplification"], 3.0);
}

const IRREGULAR_LOG: &str = r#"a - - [01/Aug/1995:00:00:02 -0400] "GET /second   HTTP/V1.0" 200 -
a - - [01/Aug/1995:00:00:01 -0400] "GET /first" 200 1
not a line

a - - [01/Aug/1995:00:00:03 -0400] "POST /write HTTP/1.1" 200 1
a - - [01/Aug/1995:04:00:04 +0000] "GET http://127.0.0.1:1/a b\x0D\xC3\xA9 HTTP/1.1" 200 1 "-" "x" outcome=shed
{"time":"2027-01-02T13:05:09.214Z","method":"GET","path":"/json?a=1","status":200}
"#;

#[test]
fn an_irregular_log_is_replayed_in_timestamp_order_without_its_writes() {
    let log = format!("{IRREGULAR_LOG}{}\n", "x".repeat(200_000));
    let mut gzip = GzEncoder::new(Vec::new(), Compression::fast());
    gzip.write_all(log.as_bytes()).unwrap();
    for bytes in [log.replace('\n', "\r\n").into_bytes(), gzip.finish().unwrap()] {
        let upstream = MockUpstream::start_echo();
        let directory = WorkingDirectory::with_file("log", bytes);
        let report =
            directory.run_json(&format!("load -c1 -T30 --replay log --speed 10 {upstream}"));
        let targets: Vec<_> =
            upstream.get_requests().iter().map(|request| request.get_target().to_owned()).collect();
        assert_eq!(targets, ["/first", "/second", "/a%20b%0D%C3%A9", "/json?a=1"]);
        let keys = ["lines", "unreadable", "writes_skipped", "out_of_order", "gaps_skipped"];
        assert_eq!(get_counts(&report["log"], keys), [7, 2, 1, 1, 1]);
        assert!(report["seconds"].as_f64() >= Some(0.3));
    }
}

#[test]
fn the_writes_flag_replays_writes_and_a_duration_truncates_the_replay() {
    let upstream = MockUpstream::start_echo();
    let directory = WorkingDirectory::with_file("log", IRREGULAR_LOG);
    let report =
        directory.run_json(&format!("load -T30 --replay log --speed max --writes {upstream}"));
    assert!(
        report["requests"] == 5
            && upstream.get_requests().iter().any(|request| request.start_line.starts_with("POST"))
    );
    let report = directory.run_json(&format!("load -T30 --replay log -d900ms {upstream}"));
    assert_eq!(get_counts(&report, ["planned", "requests"]), [1, 1]);
}
