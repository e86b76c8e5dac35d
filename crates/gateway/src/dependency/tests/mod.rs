//! Tests of dependencies against real servers on loopback.

mod databases;
mod fixtures;
mod ports;

use super::Dependency;

#[test]
fn validation_errors_omit_the_password() {
    for (settings, expected_fragment) in [
        ("", "no nodes"),
        ("nodes = ['redis://:s3cret@a', 'redis://A:6379']", "listed twice"),
        ("nodes = ['redis://a', 'mysql://me:s3cret@b']", "different kind"),
        ("nodes = 'postgres://me:s3cret@a?sslmode=maybe'", "does not accept"),
        ("nodes = 'postgres://me@a?sslpassword=s3cret'", "would ignore"),
        ("nodes = 'mysql://me:s3cret@a?ssl_mode=verify_identity'", "would ignore"),
        ("nodes = 'redis://:s3cret@a?ssl=true'", "would ignore"),
        ("nodes = 'redis://s3cret/x@a'", "percent-encoded"),
        ("nodes = 'http://me:s3cret@a'", "does not log in"),
        ("nodes = 'tcp://a'", "expected a port"),
        ("nodes = 'kafka://a'\nprimary = '127.0.0.1:1'", "brokers directly"),
    ] {
        let message = match toml::from_str(settings) {
            Ok(settings) => Dependency::build("test", &settings, None).err().unwrap().message,
            Err(error) => error.message().into(),
        };
        assert!(message.contains(expected_fragment) && !message.contains("s3cret"), "{message}");
    }
}
