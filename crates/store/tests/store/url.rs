//! Parsing and formatting of Redis URLs.

use seawall_store::redis::Url;

#[test]
fn display_and_debug_omit_passwords() {
    for (text, expected) in [
        ("redis://host", "redis://host:6379"),
        ("rediss://me:s3%2Fcret@[::1]:7000/2", "rediss://[::1]:7000/2"),
        ("redis+cluster://:s3cret@a,b:1", "redis+cluster://a:6379,b:1"),
        ("rediss+sentinel://a/main/1?sentinel_password=s3cret", "rediss+sentinel://a:26379/main/1"),
    ] {
        let url: Url = text.parse().unwrap();
        assert_eq!([url.to_string(), format!("{url:?}")], [expected; 2]);
    }
}

#[test]
fn invalid_urls_are_rejected_without_quoting_the_input() {
    for text in [
        "http://:s3cret@a",
        "redis://:s3cret@",
        "redis://:s3cret@a,b",
        "redis://:s3cret@a:99999",
        "redis://:s3cret@[::1",
        "redis://a?password=s3cret",
        "redis+sentinel://s3cret/x@a/main",
        "redis+sentinel://:s3cret@a",
        "redis+cluster://:s3cret@a/1",
    ] {
        assert!(!text.parse::<Url>().unwrap_err().to_string().contains("s3cret"));
    }
}
