//! Atomic replacement of a set of files that are loaded together, such as a model's shards.
//!
//! Readers find the files through an entry file: a shard index, or part 1 of a split GGUF file.
//!
//! 1. All files are written to a staging directory. The old set is still current.
//! 2. The commit replaces the entry with a redirect, which is an entry that refers to the staged
//!    files. If the format has no redirects, it removes the entry, and [`read_file_set`] falls back
//!    to the staging directory. From here on, the new set is current.
//! 3. The staged files are linked to their final paths, the entry last.
//!
//! So a reader never finds an entry that leads to a mix of old and new files.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use super::{resolve_symlinks, sync_directory, write_file};
use crate::error::{Error, Result, with_file_context};

/// Reserved file names in the staging directory.
const REDIRECT_NAME: &str = "redirect";
const TEMP_LINK_NAME: &str = "link";
/// A read is repeated if a concurrent save commits during it.
const MAX_READ_ATTEMPTS: usize = 16;

/// The staging directory of the file set whose entry file is `entry`.
pub(crate) struct StagingDirectory {
    entry: PathBuf,
    path: PathBuf,
}

/// Calls `stage_files`, which must stage `entry` last, and replaces the set with those files.
/// Returns the lock that excludes concurrent saves, on systems that can lock a directory.
pub(crate) fn write_file_set(
    entry: &Path,
    stage_files: impl FnOnce(&StagingDirectory) -> Result<()>,
) -> Result<Option<File>> {
    let staging = StagingDirectory::new(&std::path::absolute(entry)?);
    let lock = File::open(staging.output_directory()).ok().filter(|file| file.lock().is_ok());
    if staging.is_committed() {
        // An earlier save was interrupted after its commit, and its files are still in use.
        staging.install_staged_files()?;
    }
    staging.remove();
    fs::create_dir(&staging.path)?;
    let result = stage_files(&staging).and_then(|()| staging.commit());
    result.inspect_err(|_| staging.remove())?;
    staging.install_staged_files().map(|()| lock)
}

/// Calls `open_files` with the current path of `entry`. The files that it opens in that path's
/// directory belong to one save.
pub(crate) fn read_file_set<T>(entry: &Path, open_files: impl Fn(&Path) -> Result<T>) -> Result<T> {
    let staged_entry = StagingDirectory::new(entry).staged_entry();
    let get_version = || {
        [entry, &staged_entry].into_iter().find_map(|path| {
            let metadata = fs::metadata(path).ok()?;
            Some((path, metadata.len(), metadata.modified().ok()))
        })
    };
    for _ in 0..MAX_READ_ATTEMPTS {
        let version = get_version();
        let result = open_files(version.map_or(entry, |(path, ..)| path));
        if get_version() == version {
            return result;
        }
    }
    let reason = format!("the files were replaced during each of {MAX_READ_ATTEMPTS} reads");
    Err(Error::from(io::Error::new(io::ErrorKind::ResourceBusy, reason)))
}

impl StagingDirectory {
    fn new(entry: &Path) -> Self {
        let mut name = OsString::from(".staging-");
        name.push(entry.file_name().unwrap_or_default());
        Self { entry: entry.to_owned(), path: entry.with_file_name(name) }
    }

    /// Returns the directory's path relative to the entry's directory.
    pub(crate) fn name(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    /// Stages the file `name`, with the permissions of the file that it replaces.
    pub(crate) fn stage_file(
        &self,
        name: &str,
        write: impl FnOnce(&mut dyn Write) -> Result<()>,
    ) -> Result<()> {
        self.stage_replacement(name, &self.entry.with_file_name(name), write)
    }

    /// Stages an entry that refers to the other files by their staged paths.
    pub(crate) fn stage_redirect(
        &self,
        write: impl FnOnce(&mut dyn Write) -> Result<()>,
    ) -> Result<()> {
        self.stage_replacement(REDIRECT_NAME, &self.entry, write)
    }

    fn stage_replacement(
        &self,
        name: &str,
        target: &Path,
        write: impl FnOnce(&mut dyn Write) -> Result<()>,
    ) -> Result<()> {
        let path = self.path.join(name);
        with_file_context(target, || {
            let old_permissions = super::get_permissions_to_keep(&resolve_symlinks(target)?)?;
            super::replace_file(&path, old_permissions, write)
        })
    }

    fn output_directory(&self) -> &Path {
        self.entry.parent().unwrap_or(&self.entry)
    }

    fn staged_entry(&self) -> PathBuf {
        self.path.join(self.entry.file_name().unwrap_or_default())
    }

    fn is_committed(&self) -> bool {
        let entry_is_redirect = || {
            fs::read(self.path.join(REDIRECT_NAME))
                .is_ok_and(|redirect| fs::read(&self.entry).is_ok_and(|entry| entry == redirect))
        };
        self.staged_entry().exists() && (!self.entry.exists() || entry_is_redirect())
    }

    fn commit(&self) -> Result<()> {
        sync_directory(self.output_directory());
        let redirect = self.path.join(REDIRECT_NAME);
        if redirect.exists() {
            self.install_staged_file(&redirect, &self.entry)?;
        } else if self.entry.exists() {
            fs::remove_file(resolve_symlinks(&self.entry)?)?;
        }
        sync_directory(self.output_directory());
        Ok(())
    }

    fn install_staged_files(&self) -> Result<()> {
        let staged_entry = self.staged_entry();
        for file in fs::read_dir(&self.path)?.collect::<io::Result<Vec<_>>>()? {
            let (path, name) = (file.path(), file.file_name());
            let is_temporary = name.to_string_lossy().starts_with(super::TEMP_FILE_PREFIX);
            let is_reserved = name == REDIRECT_NAME || name == TEMP_LINK_NAME || is_temporary;
            if path != staged_entry && !is_reserved {
                self.install_staged_file(&path, &self.entry.with_file_name(name))?;
            }
        }
        sync_directory(self.output_directory());
        self.install_staged_file(&staged_entry, &self.entry)?;
        sync_directory(self.output_directory());
        self.remove();
        Ok(())
    }

    /// Atomically gives `target` the contents of `staged`, which stays in place.
    fn install_staged_file(&self, staged: &Path, target: &Path) -> Result<()> {
        let (link, target) = (self.path.join(TEMP_LINK_NAME), resolve_symlinks(target)?);
        let _ = fs::remove_file(&link);
        // Linking fails across file systems, and on those without hard links.
        fs::hard_link(staged, &link).and_then(|()| fs::rename(&link, &target)).or_else(|_| {
            write_file(&target, |writer| Ok(io::copy(&mut File::open(staged)?, writer).map(drop)?))
        })
    }

    /// Errors are ignored: a directory without its entry is never read.
    fn remove(&self) {
        let _ = fs::remove_file(self.staged_entry());
        let _ = fs::remove_dir_all(&self.path);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Stages a data file, and an entry that holds the version and the data file's path.
    fn stage_version(staging: &StagingDirectory, version: &str, has_redirect: bool) -> Result<()> {
        staging.stage_file("data", |writer| Ok(write!(writer, "{version}")?))?;
        if has_redirect {
            staging.stage_redirect(|writer| {
                Ok(write!(writer, "{version} {}/data", staging.name())?)
            })?;
        }
        staging.stage_file("entry", |writer| Ok(write!(writer, "{version} data")?))
    }

    fn read_versions(entry: &Path) -> Result<[String; 2]> {
        let text = fs::read_to_string(entry)?;
        let (version, data_path) = text.split_once(' ').unwrap();
        Ok([version.to_owned(), fs::read_to_string(entry.with_file_name(data_path))?])
    }

    #[test]
    fn save_that_is_killed_after_any_step_leaves_one_complete_version() -> Result<()> {
        for has_redirect in [false, true] {
            for (step_count, expected) in [(1, "old"), (2, "new"), (3, "new"), (4, "new")] {
                let directory = tempfile::tempdir()?;
                let entry = directory.path().join("entry");
                write_file_set(&entry, |staging| stage_version(staging, "old", has_redirect))?;

                let staging = StagingDirectory::new(&entry);
                fs::create_dir(&staging.path)?;
                let install = |name| {
                    staging
                        .install_staged_file(&staging.path.join(name), &entry.with_file_name(name))
                };
                let steps: [&dyn Fn() -> Result<()>; 4] = [
                    &|| stage_version(&staging, "new", has_redirect),
                    &|| staging.commit(),
                    &|| install("data"),
                    &|| install("entry"),
                ];
                steps[..step_count].iter().try_for_each(|run_step| run_step())?;
                assert_eq!(read_file_set(&entry, read_versions)?, [expected; 2]);
                if has_redirect {
                    assert_eq!(read_versions(&entry)?, [expected; 2]);
                }

                // The next save recovers, even if it then fails.
                assert!(write_file_set(&entry, |_| Err(Error::truncated())).is_err());
                assert_eq!(read_versions(&entry)?, [expected; 2]);
                assert_eq!(fs::read_dir(&directory)?.count(), 2);
            }
        }
        Ok(())
    }

    #[test]
    fn read_is_repeated_if_a_save_commits_during_it() -> Result<()> {
        let directory = tempfile::tempdir()?;
        let entry = directory.path().join("entry");
        write_file_set(&entry, |staging| stage_version(staging, "old", true))?;
        let version = read_file_set(&entry, |path| {
            let [version, _] = read_versions(path)?;
            if version == "old" {
                write_file_set(&entry, |staging| stage_version(staging, "newer", true))?;
            }
            Ok(version)
        })?;
        assert_eq!(version, "newer");
        Ok(())
    }
}
