//! Opens files without leaving a root directory.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use rustix::fs::OFlags;

/// A FIFO must not block the thread.
const OPEN_FLAGS: OFlags = OFlags::NONBLOCK.union(OFlags::NOCTTY).union(OFlags::CLOEXEC);

pub(super) struct OpenFile {
    pub(super) file: File,
    pub(super) metadata: Metadata,
}

pub(super) fn is_hidden(name: &[u8]) -> bool {
    name.starts_with(b".") && name != b".well-known"
}

/// Opens `path`, which is `root` followed by plain names. A symbolic link is followed only if its
/// target is in `root` and not hidden. `root` may itself be a link that a deployment replaces.
pub(super) fn open_in_root(root: &Path, path: &Path) -> io::Result<OpenFile> {
    let file = open_without_links(path).unwrap_or_else(|| {
        let resolved = path.canonicalize()?;
        // Kubernetes mounts files as links into a directory whose name starts with two dots.
        let is_visible = |name: &[u8]| !is_hidden(name) || name.starts_with(b"..");
        let relative_path = resolved.strip_prefix(root.canonicalize()?);
        if !relative_path
            .is_ok_and(|path| path.iter().all(|name| is_visible(name.as_encoded_bytes())))
        {
            return Err(io::ErrorKind::NotFound.into());
        }
        let flags = (OPEN_FLAGS | OFlags::NOFOLLOW).bits().cast_signed();
        open_without_links(&resolved)
            .unwrap_or_else(|| File::options().read(true).custom_flags(flags).open(&resolved))
    })?;
    Ok(OpenFile { metadata: file.metadata()?, file })
}

/// Returns `None` if `path` has a symbolic link, or if the kernel cannot tell.
#[cfg(target_os = "linux")]
fn open_without_links(path: &Path) -> Option<io::Result<File>> {
    use rustix::fs::{CWD, Mode, ResolveFlags, openat2};
    use rustix::io::Errno;
    match openat2(CWD, path, OPEN_FLAGS, Mode::empty(), ResolveFlags::NO_SYMLINKS) {
        Err(Errno::LOOP | Errno::NOSYS | Errno::PERM) => None,
        result => Some(result.map(File::from).map_err(Into::into)),
    }
}

#[cfg(not(target_os = "linux"))]
fn open_without_links(_: &Path) -> Option<io::Result<File>> {
    None
}
