//! One unlinked temporary file, divided into blocks. All queues share it, so that it takes a single
//! file descriptor.

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::sync::Arc;

use super::BLOCK_BYTES;

/// The file does not grow into the last tenth of its disk, or into this much if that is less.
const MAX_RESERVED_DISK_BYTES: u64 = 1 << 30;

pub(super) struct Block {
    pub(super) file: Arc<File>,
    pub(super) offset: u64,
}

#[derive(Default)]
pub(super) struct BlockFile {
    file: Option<Arc<File>>,
    block_count: usize,
    /// A stack, so that the blocks in the page cache are used first.
    free_offsets: Vec<u64>,
    was_used: bool,
}

impl BlockFile {
    pub(super) fn count_used_bytes(&self) -> usize {
        (self.block_count - self.free_offsets.len()) * BLOCK_BYTES
    }

    pub(super) fn allocate_block(&mut self) -> io::Result<Block> {
        self.was_used = true;
        let file = match &self.file {
            Some(file) => file.clone(),
            None => self.file.insert(Arc::new(create_private_file()?)).clone(),
        };
        if let Some(offset) = self.free_offsets.pop() {
            return Ok(Block { file, offset });
        }
        let disk = rustix::fs::fstatvfs(&*file)?;
        let reserved_bytes = (disk.f_blocks * disk.f_frsize / 10).min(MAX_RESERVED_DISK_BYTES);
        if disk.f_bavail * disk.f_frsize < reserved_bytes {
            return Err(io::ErrorKind::StorageFull.into());
        }
        self.block_count += 1;
        Ok(Block { file, offset: ((self.block_count - 1) * BLOCK_BYTES) as u64 })
    }

    pub(super) fn free_block(&mut self, block: &Block) {
        self.free_offsets.push(block.offset);
    }

    /// Returns the file if no block has been in use since the previous call.
    pub(super) fn take_unused_file(&mut self) -> Option<Arc<File>> {
        if std::mem::take(&mut self.was_used) || self.count_used_bytes() > 0 {
            return None;
        }
        std::mem::take(self).file
    }
}

fn create_private_file() -> io::Result<File> {
    let file = tempfile::tempfile()?;
    file.set_permissions(Permissions::from_mode(0o600))?;
    Ok(file)
}
