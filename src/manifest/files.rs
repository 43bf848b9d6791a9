//! From `-f` to text: files, folders, standard input and their encodings.

use std::{
    fs::File,
    io::{self, Read},
    path::{Path, PathBuf},
};

use encoding_rs::{UTF_8, UTF_16BE, UTF_16LE};
use walkdir::WalkDir;

use super::problem::Problem;

const MAX_MIB: usize = 16;
const MAX_BYTES: usize = MAX_MIB << 20;
const EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];

#[derive(Clone, Debug, Default, clap::Args)]
pub struct Files {
    /// A YAML or JSON file, a folder of them, or - for standard input; may be repeated
    #[arg(short, long, value_name = "FILE", value_hint = clap::ValueHint::AnyPath)]
    filename: Vec<PathBuf>,
    /// Also read the folders inside a folder
    #[arg(short = 'R', long)]
    recursive: bool,
}

/// The text of one file or of standard input, or why it cannot be read.
pub struct FileText {
    pub name: String,
    pub text: Result<String, Problem>,
}

impl FileText {
    fn at(path: &Path, text: Result<String, Problem>) -> Self {
        Self {
            name: path.display().to_string(),
            text,
        }
    }

    fn file(path: &Path) -> Self {
        let opened = File::open(path).map_err(|error| match path.to_str() {
            Some(url) if url.starts_with("http://") || url.starts_with("https://") => {
                Problem::new("URLs are not fetched").advise("Download it, or pipe it to `-f -`.")
            }
            _ => unreadable(&error),
        });
        Self::at(path, opened.and_then(read))
    }
}

impl Files {
    pub fn is_empty(&self) -> bool {
        self.filename.is_empty()
    }

    /// The flags that name these files, quoted for a shell. Standard input cannot be read twice, so
    /// it is written as the placeholder `FILE`.
    pub fn flags(&self) -> String {
        let flag = |path: &PathBuf| match path.display().to_string() {
            name if name == "-" => "-f FILE".to_owned(),
            name if name
                .chars()
                .all(|it| it.is_ascii_alphanumeric() || "/._-".contains(it)) =>
            {
                format!("-f {name}")
            }
            name => format!("-f '{}'", name.replace('\'', r"'\''")),
        };
        let recursive = self.recursive.then(|| "-R".to_owned());
        recursive
            .into_iter()
            .chain(self.filename.iter().map(flag))
            .collect::<Vec<_>>()
            .join(" ")
    }

    pub(super) fn texts(&self) -> impl Iterator<Item = FileText> {
        self.filename
            .iter()
            .flat_map(|path| -> Box<dyn Iterator<Item = FileText>> {
                if path.as_os_str() == "-" {
                    Box::new(
                        [FileText {
                            name: "<stdin>".to_owned(),
                            text: read(io::stdin()),
                        }]
                        .into_iter(),
                    )
                } else if path.is_dir() {
                    Box::new(self.folder(path))
                } else {
                    Box::new([FileText::file(path)].into_iter())
                }
            })
    }

    /// Links to files are read. Links to folders are not followed, so a loop cannot form.
    fn folder(&self, folder: &Path) -> impl Iterator<Item = FileText> {
        let depth = if self.recursive { usize::MAX } else { 1 };
        let walk = WalkDir::new(folder)
            .min_depth(1)
            .max_depth(depth)
            .sort_by_file_name();
        let wanted = |path: &Path| {
            let known = path.extension().is_some_and(|extension| {
                EXTENSIONS
                    .iter()
                    .any(|it| extension.eq_ignore_ascii_case(it))
            });
            // A named pipe would block for ever. A dangling link is kept, to be reported.
            known && (path.is_file() || !path.exists())
        };
        let mut texts = walk
            .into_iter()
            .filter_map(move |entry| match entry {
                Ok(entry) => wanted(entry.path()).then(|| FileText::file(entry.path())),
                Err(error) => {
                    let problem = error
                        .io_error()
                        .map_or(Problem::new("cannot be read"), unreadable);
                    Some(FileText::at(error.path().unwrap_or(folder), Err(problem)))
                }
            })
            .peekable();
        let empty = texts.peek().is_none().then(|| {
            let mut problem = Problem::new("the folder has no .yaml, .yml or .json file");
            if !self.recursive {
                problem = problem.advise("Add -R to read the folders inside it.");
            }
            FileText::at(folder, Err(problem))
        });
        texts.chain(empty)
    }
}

fn unreadable(error: &io::Error) -> Problem {
    match error.kind() {
        io::ErrorKind::NotFound => Problem::new("no such file or folder"),
        _ => Problem::new(format!("cannot be read: {error}")),
    }
}

/// Stops at the limit, so an endless stream is refused too.
fn read(reader: impl Read) -> Result<String, Problem> {
    let mut bytes = Vec::new();
    reader
        .take(MAX_BYTES as u64 + 1)
        .read_to_end(&mut bytes)
        .map_err(|error| unreadable(&error))?;
    if bytes.len() > MAX_BYTES {
        return Err(
            Problem::new(format!("is larger than the limit of {MAX_MIB} MiB"))
                .advise("Split it, or pass only the Rollouts."),
        );
    }
    decode(&bytes)
}

/// As in kubectl, a BOM decides the encoding and a byte that is not UTF-8 becomes U+FFFD.
fn decode(bytes: &[u8]) -> Result<String, Problem> {
    // A manifest begins with an ASCII character, so a zero byte beside it means UTF-16, even with
    // no BOM.
    let encoding = match bytes {
        [0, 1..=127, ..] => UTF_16BE,
        [1..=127, 0, ..] => UTF_16LE,
        _ => UTF_8,
    };
    let (text, ..) = encoding.decode(bytes);
    if text.contains('\0') {
        return Err(Problem::new("is not text in UTF-8 or UTF-16").advise("Save it as UTF-8."));
    }
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_encoding_gives_the_same_text() {
        for text in ["a: é\r\n", "\u{feff}a: é\r"] {
            let little: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
            let big: Vec<_> = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
            for bytes in [text.as_bytes(), &little, &big] {
                assert_eq!(decode(bytes).unwrap(), "a: é\n", "{bytes:?}");
            }
        }
    }

    #[test]
    fn an_endless_stream_is_refused_at_the_limit() {
        assert_eq!(
            read(io::repeat(b'#')).unwrap_err().what,
            "is larger than the limit of 16 MiB"
        );
    }
}
