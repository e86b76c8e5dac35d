//! The body of a response that is read from a file.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use seawall_wire::BufferedStream;

const MAX_CHUNK_BYTES: u64 = 128 * 1024;

pub(crate) struct FileBody {
    file: File,
    unsent: Range<u64>,
}

fn create_truncation_error() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "the file was truncated while it was being sent")
}

impl FileBody {
    pub(super) fn new(file: File, range: Range<usize>) -> Self {
        Self { file, unsent: range.start as u64..range.end as u64 }
    }

    pub(in crate::proxy) fn count_unsent_bytes(&self) -> u64 {
        self.unsent.end - self.unsent.start
    }

    /// Returns an empty chunk at the end.
    pub(in crate::proxy) fn read_chunk(&mut self) -> io::Result<Bytes> {
        let length = self.count_unsent_bytes().min(MAX_CHUNK_BYTES) as usize;
        let mut chunk = Vec::with_capacity(length);
        while chunk.len() < length {
            let offset = self.unsent.start + chunk.len() as u64;
            if rustix::io::pread(&self.file, rustix::buffer::spare_capacity(&mut chunk), offset)?
                == 0
            {
                return Err(create_truncation_error());
            }
        }
        chunk.truncate(length);
        self.unsent.start += length as u64;
        Ok(chunk.into())
    }

    /// Sends the rest without copying it to user space.
    pub(in crate::proxy) fn poll_send(
        &mut self,
        stream: &BufferedStream,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        while !self.unsent.is_empty() {
            match ready!(stream.poll_send_file(cx, &self.file, self.unsent.clone()))? {
                0 => return Poll::Ready(Err(create_truncation_error())),
                sent_bytes => self.unsent.start += sent_bytes as u64,
            }
        }
        Poll::Ready(Ok(()))
    }
}
