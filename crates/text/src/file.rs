//! Size-limited reading of text files, with byte order mark (BOM) detection.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;

/// Size limit of a config, scenario, drill or result file. It is far above the size of 10,000
/// routes, and far below that of a log file passed by mistake.
pub const MAX_DOCUMENT_BYTES: usize = 32 << 20;

/// Size limit of a list file: ten million addresses of typical length.
pub const MAX_LIST_BYTES: usize = 256 << 20;

/// Wraps `input` in a reader that strips a BOM, and transcodes to UTF-8 after a UTF-16 BOM.
pub fn create_decoder(input: impl Read) -> impl Read {
    DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(input)
}

/// Reads the file at `path` as [`read_text`] does.
pub fn read_file(path: &Path, max_bytes: usize) -> io::Result<String> {
    read_text(File::open(path)?, max_bytes)
}

/// Reads a PEM file in any form that OpenSSL accepts. Returns its text with trimmed lines, and with
/// one label for all kinds of certificate.
pub fn read_pem_file(path: &Path) -> io::Result<String> {
    let bytes = read_bytes(File::open(path)?, MAX_DOCUMENT_BYTES)?;
    // Comments may be in any encoding. The zero bytes are those of UTF-16.
    let text: String =
        bytes.into_iter().filter(|byte| (1..128).contains(byte)).map(char::from).collect();
    let text = text.replace("----------", "-----\n-----");
    let lines: Vec<_> =
        text.split(['\r', '\n']).map(str::trim).filter(|line| !line.is_empty()).collect();
    Ok(lines
        .join("\n")
        .replace(" TRUSTED CERTIFICATE-", " CERTIFICATE-")
        .replace(" X509 CERTIFICATE-", " CERTIFICATE-"))
}

/// Reads `input` through [`create_decoder`] without validating it, for formats that may contain
/// binary data. Fails if the result exceeds `max_bytes`.
pub fn read_bytes(input: impl Read, max_bytes: usize) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if create_decoder(input).take(max_bytes as u64 + 1).read_to_end(&mut bytes)? > max_bytes {
        let max_mib = max_bytes >> 20;
        return Err(io::Error::other(format!("the input is over the limit of {max_mib} MiB")));
    }
    Ok(bytes)
}

/// Like [`read_bytes`], but fails with a line number on invalid UTF-8 or a NUL byte.
pub fn read_text(input: impl Read, max_bytes: usize) -> io::Result<String> {
    let build_error = |valid_prefix: &[u8]| {
        let line_number = valid_prefix.split(|byte| *byte == b'\n').count();
        io::Error::other(format!("line {line_number} is not text in UTF-8: save it as UTF-8"))
    };
    let text = String::from_utf8(read_bytes(input, max_bytes)?)
        .map_err(|error| build_error(&error.as_bytes()[..error.utf8_error().valid_up_to()]))?;
    match text.find('\0') {
        Some(index) => Err(build_error(&text.as_bytes()[..index])),
        None => Ok(text),
    }
}

#[test]
fn encodings_with_a_bom_are_decoded_and_invalid_text_reports_its_line() {
    let decode_text = |bytes: &[u8]| read_text(bytes, 1 << 20).map_err(|error| error.to_string());
    for bytes in ["é".as_bytes(), b"\xef\xbb\xbf\xc3\xa9", b"\xff\xfe\xe9\0", b"\xfe\xff\0\xe9"] {
        assert_eq!(decode_text(bytes).unwrap(), "é");
    }
    assert!(decode_text(b"a\n\xe9").unwrap_err().starts_with("line 2 "));
    assert!(decode_text(b"a\0b\0").unwrap_err().starts_with("line 1 "));
}
