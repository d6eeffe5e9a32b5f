//! The files that come with a kernel, by their names, whether they are in a folder or in a tar
//! file.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, anyhow, ensure};
use walkdir::WalkDir;

const MAX_FILE_BYTES: u64 = 256 << 20;
/// Debian's largest kernel has about 5,000.
const MAX_FILES: usize = 100_000;

enum Location {
    Path(PathBuf),
    Member { archive: Arc<File>, offset: u64, bytes: u64 },
}

/// The files by their base names. A kernel's files have distinct names, so the folders that they
/// are in do not matter.
pub struct Files(BTreeMap<String, Location>);

fn name_of(path: &Path) -> Option<String> {
    Some(path.file_name()?.to_str()?.into())
}

impl Files {
    pub fn of_folder(folder: &Path) -> Self {
        let paths = WalkDir::new(folder).into_iter().flatten().map(walkdir::DirEntry::into_path);
        Self(paths.filter_map(|path| Some((name_of(&path)?, Location::Path(path)))).collect())
    }

    /// The regular files of an uncompressed tar file, whose position must be at its start.
    pub fn of_tar(archive: File) -> anyhow::Result<Self> {
        let archive = Arc::new(archive);
        let mut files = BTreeMap::new();
        let mut reader = tar::Archive::new(&*archive);
        for entry in reader.entries_with_seek()? {
            let entry = entry.map_err(|_| anyhow!("its tar file is damaged"))?;
            let location = Location::Member {
                archive: Arc::clone(&archive),
                offset: entry.raw_file_position(),
                bytes: entry.size(),
            };
            let name = name_of(&entry.path()?).filter(|_| entry.header().entry_type().is_file());
            files.extend(name.map(|name| (name, location)));
            ensure!(files.len() <= MAX_FILES, "it has more than {MAX_FILES} files");
        }
        Ok(Self(files))
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    pub fn read(&self, name: &str) -> anyhow::Result<Vec<u8>> {
        let location = self.0.get(name).with_context(|| format!("there is no {name:?}"))?;
        location.read().with_context(|| format!("cannot read {name:?}"))
    }
}

impl Location {
    fn read(&self) -> io::Result<Vec<u8>> {
        match self {
            Self::Path(path) => fs::read(path),
            Self::Member { bytes, .. } if *bytes > MAX_FILE_BYTES => {
                Err(io::ErrorKind::FileTooLarge.into())
            }
            Self::Member { archive, offset, bytes } => {
                let mut contents = vec![0; usize::try_from(*bytes).map_err(io::Error::other)?];
                archive.read_exact_at(&mut contents, *offset).map(|()| contents)
            }
        }
    }
}
