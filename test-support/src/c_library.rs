use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::process::Command;
use std::sync::{Mutex, PoisonError};
use std::{env, fs, process};

/// A shared library that a test compiles from C, once for each version of its source.
#[derive(Clone, Debug, Hash)]
pub struct CLibrary {
    soname: String,
    files: Vec<(String, String)>,
    flags: Vec<String>,
}

impl CLibrary {
    /// Starts a library that will be called `soname`, such as `libcuda.so.1`.
    pub fn new(soname: &str) -> Self {
        Self { soname: soname.to_owned(), files: Vec::new(), flags: Vec::new() }
    }

    /// Adds a `.c` file or a header, usually from `include_str!`.
    pub fn file(mut self, name: &str, text: &str) -> Self {
        self.files.push((name.to_owned(), text.to_owned()));
        self
    }

    /// Adds a compiler or linker flag.
    pub fn flag(mut self, flag: &str) -> Self {
        self.flags.push(flag.to_owned());
        self
    }

    /// Compiles it with `$CC` or `cc`, and returns a directory that holds no other library.
    ///
    /// # Panics
    ///
    /// If there is no compiler, or it has anything to say.
    pub fn build(&self) -> PathBuf {
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        let _turn = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);

        let mut hasher = DefaultHasher::new();
        self.hash(&mut hasher);
        let name = format!("{}-{:016x}", self.soname, hasher.finish());
        let executable = env::current_exe().expect("a test knows its own path");
        let directory = executable.with_file_name("stand-ins").join(&name);
        if directory.is_dir() {
            return directory;
        }

        // Built aside and renamed, so that another process sees all of it or nothing.
        let scratch = directory.with_file_name(format!("{name}.{}", process::id()));
        fs::create_dir_all(&scratch).expect("the build directory is writable");
        for (name, text) in &self.files {
            fs::write(scratch.join(name), text).expect("the build directory is writable");
        }
        let compiler = env::var("CC").unwrap_or_else(|_| "cc".to_owned());
        let output = Command::new(&compiler)
            .current_dir(&scratch)
            .args(["-shared", "-fPIC", "-pthread", "-g", "-Wall", "-Wextra", "-Werror"])
            .args(["-o", &self.soname, &format!("-Wl,-soname,{}", self.soname)])
            .args(self.files.iter().map(|(name, _)| name).filter(|name| name.ends_with(".c")))
            .args(&self.flags)
            .output()
            .unwrap_or_else(|error| panic!("the tests need a C compiler: {compiler}: {error}"));
        if !output.status.success() || fs::rename(&scratch, &directory).is_err() {
            fs::remove_dir_all(&scratch).expect("the scratch directory is ours");
        }
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(directory.is_dir(), "cannot compile {}:\n{errors}", self.soname);
        directory
    }
}
