//! Which file each transcript goes to, and how it gets there.

use std::collections::{HashMap, HashSet};
use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use super::inputs::{Input, TRANSCRIPT_EXTENSIONS};
use super::origin::Origin;
use crate::cli::common::terminal::report;

/// Each input's path in the output folder, but for the extension. No two are the same: `a.wav` gives `a`, or
/// `a.wav` if there is an `a.mp3` too, and a second `a.wav` gives `a-2`.
pub fn stems<'a>(names: impl Iterator<Item = &'a Path> + Clone) -> Vec<PathBuf> {
    let mut namesakes: HashMap<PathBuf, HashSet<&Path>> = HashMap::new();
    for name in names.clone() {
        namesakes.entry(name.with_extension("")).or_default().insert(name);
    }
    let stem = |name: &Path| {
        let short = name.with_extension("");
        if namesakes[&short].len() > 1 { name.to_owned() } else { short }
    };
    let wanted: Vec<PathBuf> = names.map(stem).collect();
    let reserved: HashSet<&PathBuf> = wanted.iter().collect();
    let mut copies: HashMap<PathBuf, usize> = HashMap::new();
    let number = |stem: &PathBuf| {
        let copy = copies.entry(stem.clone()).or_default();
        loop {
            *copy += 1;
            let name = if *copy == 1 { stem.clone() } else { suffixed(stem, &format!("-{copy}")) };
            if *copy == 1 || !reserved.contains(&name) {
                return name;
            }
        }
    };
    wanted.iter().map(number).collect()
}

/// For a run that keeps what is in the folder. An input returns to the name under which an earlier run wrote it, and
/// passes over a name that is another recording's.
pub fn fit_to_folder(stems: &mut [PathBuf], inputs: &[Input], folder: &Path) {
    let files = |stem: &Path| TRANSCRIPT_EXTENSIONS.map(|extension| suffixed(stem, extension));
    // A name is another recording's if any of its formats is.
    let made =
        |stem: &Path, input: &Input| files(stem).iter().filter_map(|file| input.origin.made(file)).min();
    let numbered = |stem: PathBuf| (2..).map(move |copy| suffixed(&stem, &format!("-{copy}")));
    let mut taken = HashSet::new();
    let mut new = Vec::new();
    for (stem, input) in stems.iter_mut().zip(inputs) {
        let earlier =
            [folder.join(input.relative.with_extension("")), folder.join(&input.relative)].map(|name| {
                [name.clone()]
                    .into_iter()
                    .chain(numbered(name).take_while(|name| files(name).iter().any(|file| file.exists())))
            });
        let mut names = [stem.clone()].into_iter().chain(earlier.into_iter().flatten());
        match names.find(|name| made(name, input) == Some(true) && taken.insert(name.clone())) {
            Some(own) => *stem = own,
            None => new.push((stem, input)),
        }
    }
    let reserved: HashSet<PathBuf> = new.iter().map(|(stem, _)| stem.to_path_buf()).collect();
    for (stem, input) in new {
        let others = numbered(stem.clone()).filter(|name| !reserved.contains(name));
        let mut names = [stem.clone()].into_iter().chain(others);
        let free = names.find(|name| made(name, input) != Some(false) && taken.insert(name.clone()));
        let wanted = std::mem::replace(stem, free.expect("the numbers do not end"));
        if wanted != *stem {
            let [name, wanted, stem] = [&input.path, &wanted, stem].map(|path| path.display());
            report(format!("{name}: warning: {wanted}.* is of another recording, so this one's is {stem}.*"));
        }
    }
}

pub fn suffixed(path: &Path, suffix: &str) -> PathBuf {
    let mut path = path.as_os_str().to_owned();
    path.push(suffix);
    path.into()
}

/// A run that is cut short leaves no half of a file, which the next would take for finished.
pub fn write_whole(path: &Path, text: &str, origin: &Origin, overwrite: bool) -> io::Result<()> {
    // An existing link is written through, and an existing file keeps its permissions.
    let path = &path.canonicalize().unwrap_or_else(|_| path.to_owned());
    let folder = path.parent().unwrap_or(path);
    fs::create_dir_all(folder)?;
    let mut file = tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder)?;
    if let Ok(existing) = path.metadata() {
        if existing.permissions().readonly() {
            return Err(io::ErrorKind::PermissionDenied.into());
        }
        file.as_file().set_permissions(existing.permissions())?;
    }
    file.write_all(text.as_bytes())?;
    origin.note_in(file.path());
    file.as_file().sync_data()?;
    // Not every file system can refuse an existing name as it renames.
    if !overwrite && path.symlink_metadata().is_ok() {
        return Err(io::ErrorKind::AlreadyExists.into());
    }
    file.persist(path)?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn named(names: &[&str]) -> Vec<PathBuf> {
        stems(names.iter().map(Path::new))
    }

    #[test]
    fn names_stay_short_unless_they_would_collide() {
        let names = named(&["a.wav", "b.wav", "b.mp3", "c/a.wav", "a.wav", "a-2.ogg"]);
        assert_eq!(names, ["a", "b.wav", "b.mp3", "c/a", "a-3", "a-2"].map(PathBuf::from));
    }

    #[test]
    fn no_two_inputs_share_a_name() {
        for seed in 0..2000 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut name = || -> String {
                let parts =
                    (0..random.usize(0..4)).map(|_| random.choice(["-2", "-3", ".wav", ".mp3"]).unwrap());
                ["a"].into_iter().chain(parts).collect()
            };
            let names: Vec<String> = (0..12).map(|_| name()).collect();
            let stems = stems(names.iter().map(Path::new));
            assert_eq!(stems.iter().collect::<HashSet<_>>().len(), names.len(), "seed {seed}");
        }
    }
}
