//! The files of a rendezvous. Each has one writer, which replaces it whole.

use std::fs::{self, File};
use std::hash::{BuildHasher, RandomState};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process;
use std::time::SystemTime;

use anyhow::{Context, Result};
use pinlane::Rank;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::control::{Gathered, Status};

/// A random number that tells one process from every other, past or present.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Nonce(u64);

impl Nonce {
    pub(super) fn new() -> Self {
        Self(RandomState::new().hash_one((process::id(), SystemTime::now())))
    }
}

/// Written by each rank but 0.
#[derive(Serialize, Deserialize)]
pub(super) struct RankFile {
    pub nonce: Nonce,
    /// The leader that has greeted this rank. The rest of the file counts only for that leader.
    pub leader: Option<Nonce>,
    /// The flags that every rank must agree on.
    pub flags: String,
    pub status: Status,
}

/// Written by rank 0.
#[derive(Serialize, Deserialize)]
pub(super) struct JobFile {
    pub nonce: Nonce,
    pub beats: u64,
    /// The writers of the rank files that have not yet answered, which may be long dead.
    pub greeted: Vec<Nonce>,
    pub gathered: Option<Gathered>,
    pub end: Option<Result<(), String>>,
}

pub(super) struct Directory(PathBuf);

impl Directory {
    pub(super) fn open(path: &Path) -> Result<Self> {
        fs::create_dir_all(path)
            .with_context(|| format!("cannot use {} as a rendezvous directory", path.display()))?;
        Ok(Self(path.to_owned()))
    }

    pub(super) fn path(&self) -> &Path {
        &self.0
    }

    /// What `writer` last wrote. A file that is missing or is not ours is no news.
    pub(super) fn read<T: DeserializeOwned>(&self, writer: Rank) -> Option<T> {
        serde_json::from_slice(&fs::read(self.file(writer, "json")).ok()?).ok()
    }

    pub(super) fn write(&self, writer: Rank, contents: &impl Serialize) -> Result<()> {
        let (draft, path) = (self.file(writer, "draft"), self.file(writer, "json"));
        let bytes = serde_json::to_vec(contents)?;
        // Never write through whatever an earlier job, or another user, left under this name.
        let _ = fs::remove_file(&draft);
        File::create_new(&draft)
            .and_then(|mut file| file.write_all(&bytes))
            .and_then(|()| fs::rename(&draft, &path))
            .with_context(|| format!("cannot write the rendezvous file {}", path.display()))
    }

    /// A file that cannot be removed is only untidy: no later job will believe it.
    pub(super) fn remove(&self, writer: Rank) {
        for extension in ["draft", "json"] {
            let _ = fs::remove_file(self.file(writer, extension));
        }
    }

    fn file(&self, writer: Rank, extension: &str) -> PathBuf {
        self.0.join(format!("pinlane-v1-rank-{writer}.{extension}"))
    }
}
