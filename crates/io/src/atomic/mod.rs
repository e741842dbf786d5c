//! Atomic file replacement.

mod file_set;

use std::fs::{self, File, Permissions};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

pub(crate) use self::file_set::{read_file_set, write_file_set};
use crate::error::{Error, Result, with_file_context};

/// A temporary file's name is this prefix followed by six random characters.
const TEMP_FILE_PREFIX: &str = ".saving-";
/// Limits the directory scan for stale files, so many saves to one directory take linear time.
const MAX_SCANNED_ENTRIES: usize = 10_000;
/// Matches the Linux limit.
const MAX_SYMLINK_DEPTH: usize = 40;

/// Calls `write` on a temporary file in the directory of `path`, syncs it, and renames it to
/// `path`. After any failure, `path` holds either its old or its complete new contents.
pub(crate) fn write_file(
    path: &Path,
    write: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<()> {
    with_file_context(path, || {
        let target = resolve_symlinks(path)?;
        replace_file(&target, get_permissions_to_keep(&target)?, write)
    })
}

/// Returns the permissions of the file at `target`, if it exists. Fails if it cannot be replaced.
pub(crate) fn get_permissions_to_keep(target: &Path) -> Result<Option<Permissions>> {
    match fs::metadata(target) {
        Ok(old) if old.is_file() => Ok(Some(old.permissions())),
        Ok(_) => Err(Error::unsupported("the path exists and is not a regular file")),
        Err(_) => Ok(None),
    }
}

/// Like [`write_file`], for an absolute `target` that is not a symbolic link.
pub(crate) fn replace_file(
    target: &Path,
    permissions: Option<Permissions>,
    write: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<()> {
    let directory = target.parent().unwrap_or(target);
    remove_stale_temp_files(directory);
    let mut temporary =
        tempfile::Builder::new().prefix(TEMP_FILE_PREFIX).make_in(directory, create_locked_file)?;
    if let Some(permissions) = permissions {
        temporary.as_file().set_permissions(permissions)?;
    }
    let mut writer = BufWriter::new(temporary.as_file_mut());
    write(&mut writer)?;
    writer.into_inner().map_err(|error| error.into_error())?.sync_all()?;
    temporary.persist(target).map_err(|error| error.error)?;
    sync_directory(directory);
    Ok(())
}

/// Makes the renames in `directory` durable. Errors are ignored: some systems cannot sync a
/// directory, and each file is consistent either way.
fn sync_directory(directory: &Path) {
    let _ = File::open(directory).and_then(|directory| directory.sync_all());
}

/// Returns the final target of `path`, which need not exist, so that saving preserves symlinks.
pub(crate) fn resolve_symlinks(path: &Path) -> Result<PathBuf> {
    let mut target = std::path::absolute(path)?;
    for _ in 0..MAX_SYMLINK_DEPTH {
        let Ok(next) = fs::read_link(&target) else { return Ok(target) };
        target.pop();
        target.push(next);
    }
    Err(Error::invalid(format!("symbolic link loop: more than {MAX_SYMLINK_DEPTH} links")))
}

/// Creates a file with a lock that is released when this process exits. The file gets the default
/// permissions, whereas `tempfile` would restrict them to the owner.
fn create_locked_file(path: &Path) -> io::Result<File> {
    let file = File::create_new(path)?;
    // On a file system without locks, no file is considered stale either.
    let _ = file.lock();
    // A concurrent save may have removed it before the lock. `AlreadyExists` triggers a retry.
    if path.exists() { Ok(file) } else { Err(io::ErrorKind::AlreadyExists.into()) }
}

/// Removes the unlocked temporary files that killed processes left behind. Errors are ignored,
/// since they do not affect the save.
fn remove_stale_temp_files(directory: &Path) {
    for entry in fs::read_dir(directory).into_iter().flatten().flatten().take(MAX_SCANNED_ENTRIES) {
        let name = entry.file_name();
        let suffix = name.to_str().and_then(|name| name.strip_prefix(TEMP_FILE_PREFIX));
        if suffix
            .is_some_and(|suffix| suffix.len() == 6 && suffix.chars().all(char::is_alphanumeric))
            && entry.file_type().is_ok_and(|kind| kind.is_file())
            && let Ok(file) = File::options().write(true).open(entry.path())
            && file.try_lock().is_ok()
        {
            let _ = fs::remove_file(entry.path());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::ErrorKind::StorageFull;

    use super::*;

    #[test]
    fn old_file_stays_intact_during_save_and_after_failure() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("model");
        fs::write(&path, "old").unwrap();
        let error = write_file(&path, |writer| {
            writer.write_all(&[0; 100_000])?;
            assert_eq!(fs::read(&path)?, b"old");
            Err(std::io::Error::from(StorageFull).into())
        });
        assert_eq!(error.unwrap_err().path(), Some(&*path));
        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(fs::read_dir(&directory).unwrap().count(), 1);
    }

    #[test]
    fn save_removes_only_stale_temp_files() {
        let directory = tempfile::tempdir().unwrap();
        let path = |name| directory.path().join(name);
        fs::write(path(".saving-Ab12Cd"), "killed").unwrap();
        fs::write(path(".saving-notes.txt"), "the user's").unwrap();
        // The inner save finds the outer save's temporary file, which is still in use.
        write_file(&path("outer"), |_| write_file(&path("inner"), |_| Ok(()))).unwrap();
        let mut names: Vec<_> =
            fs::read_dir(&directory).unwrap().map(|x| x.unwrap().file_name()).collect();
        names.sort();
        assert_eq!(names, [".saving-notes.txt", "inner", "outer"]);
    }

    #[cfg(unix)]
    #[test]
    fn save_follows_dangling_symlink_and_rejects_symlink_loop() {
        let directory = tempfile::tempdir().unwrap();
        let path = |name| directory.path().join(name);
        fs::create_dir(path("volume")).unwrap();
        for (link, target) in
            [("first", "volume/second"), ("volume/second", "file"), ("loop", "loop")]
        {
            std::os::unix::fs::symlink(target, path(link)).unwrap();
        }
        write_file(&path("first"), |writer| Ok(writer.write_all(b"new")?)).unwrap();
        assert_eq!(fs::read(path("volume/file")).unwrap(), b"new");
        assert!(write_file(&path("loop"), |_| Ok(())).unwrap_err().to_string().contains("loop"));
    }

    #[cfg(unix)]
    #[test]
    fn save_preserves_symlink_and_permissions() {
        use std::os::unix::fs::{PermissionsExt, symlink};

        let directory = tempfile::tempdir().unwrap();
        let (file, link) = (directory.path().join("file"), directory.path().join("link"));
        fs::write(&file, "old").unwrap();
        fs::set_permissions(&file, fs::Permissions::from_mode(0o640)).unwrap();
        symlink(&file, &link).unwrap();
        write_file(&link, |writer| Ok(writer.write_all(b"new")?)).unwrap();
        assert!(link.is_symlink());
        assert_eq!(fs::read(&file).unwrap(), b"new");
        assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o640);
    }
}
