//! The three encoders behind one interface.

use std::cell::RefCell;
use std::io::{self, Write};

use flate2::write::GzEncoder;
use flate2::{Compress, FlushCompress, Status};
use seawall_policy::content_coding::ContentCoding;

/// Low levels, because a response is compressed while its client waits.
const GZIP_LEVEL: u32 = 3;
const BROTLI_QUALITY: u32 = 3;
const ZSTD_LEVEL: i32 = 2;

/// A small window bounds the memory of each response.
const WINDOW_BITS: u32 = 17;
const GZIP_WINDOW_BITS: u8 = 15;
const BROTLI_BUFFER_BYTES: usize = 4096;

pub(super) enum Encoder {
    Gzip(GzEncoder<Vec<u8>>),
    Brotli(Box<brotli::CompressorWriter<Vec<u8>>>),
    Zstd(zstd::Encoder<'static, Vec<u8>>),
}

/// An upper estimate of the memory that one encoder takes, with its buffers.
pub(super) fn estimate_memory_bytes(coding: ContentCoding) -> usize {
    match coding {
        ContentCoding::Gzip => 512 * 1024,
        ContentCoding::Brotli | ContentCoding::Zstd => 1024 * 1024,
    }
}

thread_local! {
    /// Resetting an encoder clears less memory than creating one does.
    static GZIP_STATE: RefCell<Compress> =
        Compress::new_gzip(flate2::Compression::new(GZIP_LEVEL), GZIP_WINDOW_BITS).into();
}

/// Compresses a whole body.
pub(super) fn compress_bytes(coding: ContentCoding, data: &[u8]) -> io::Result<Vec<u8>> {
    if coding != ContentCoding::Gzip {
        let mut encoder = Encoder::new(coding, Some(data.len() as u64))?;
        encoder.as_writer().write_all(data)?;
        return encoder.finish();
    }
    GZIP_STATE.with_borrow_mut(|state| {
        state.reset();
        // Deflate expands a byte to at most nine bits.
        let mut output = Vec::with_capacity(data.len() + data.len() / 8 + 64);
        match state.compress_vec(data, &mut output, FlushCompress::Finish)? {
            Status::StreamEnd => Ok(output),
            _ => Err(io::ErrorKind::WriteZero.into()),
        }
    })
}

impl Encoder {
    /// With the `length` of the input, zstd sizes its tables to fit.
    pub(super) fn new(coding: ContentCoding, length: Option<u64>) -> io::Result<Self> {
        Ok(match coding {
            ContentCoding::Gzip => {
                Self::Gzip(GzEncoder::new(Vec::new(), flate2::Compression::new(GZIP_LEVEL)))
            }
            ContentCoding::Brotli => Self::Brotli(Box::new(brotli::CompressorWriter::new(
                Vec::new(),
                BROTLI_BUFFER_BYTES,
                BROTLI_QUALITY,
                WINDOW_BITS,
            ))),
            ContentCoding::Zstd => {
                let mut encoder = zstd::Encoder::new(Vec::new(), ZSTD_LEVEL)?;
                encoder.window_log(WINDOW_BITS)?;
                encoder.set_pledged_src_size(length)?;
                Self::Zstd(encoder)
            }
        })
    }

    /// Its `flush` makes all input so far decodable from the output.
    pub(super) fn as_writer(&mut self) -> &mut dyn Write {
        match self {
            Self::Gzip(encoder) => encoder,
            Self::Brotli(encoder) => encoder,
            Self::Zstd(encoder) => encoder,
        }
    }

    pub(super) fn take_output(&mut self) -> Vec<u8> {
        std::mem::take(match self {
            Self::Gzip(encoder) => encoder.get_mut(),
            Self::Brotli(encoder) => encoder.get_mut(),
            Self::Zstd(encoder) => encoder.get_mut(),
        })
    }

    /// Returns the rest of the output.
    pub(super) fn finish(self) -> io::Result<Vec<u8>> {
        match self {
            Self::Gzip(encoder) => encoder.finish(),
            Self::Brotli(encoder) => Ok(encoder.into_inner()),
            Self::Zstd(encoder) => encoder.finish(),
        }
    }
}
