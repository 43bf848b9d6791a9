//! Tests that keep the modules in layers. They read the `crate::` and `super::` paths in the
//! source.
//!
//! A name that a module re-exports counts as that module's own. So the types within `api`, and
//! within `model`, may refer to each other.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    iter::Peekable,
    path::Path,
};

use walkdir::WalkDir;

/// Each top-level module may use only those before it.
const LAYERS: [&str; 15] = [
    "text",
    "api",
    "model",
    "engine",
    "manifest",
    "cluster",
    "checks",
    "doctor",
    "preflight",
    "driver",
    "view",
    "install",
    "controller",
    "tui",
    "cli",
];

type Module = Vec<String>;

/// The code of each module, without its comments and its tests.
fn sources() -> BTreeMap<Module, String> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut sources = BTreeMap::new();
    for entry in WalkDir::new(&root).into_iter().map(Result::unwrap) {
        if entry.path().extension().is_none_or(|it| it != "rs") {
            continue;
        }
        let path = entry.path().strip_prefix(&root).unwrap().with_extension("");
        let names = path.iter().map(|name| name.to_str().unwrap().to_owned());
        let module: Module = names.filter(|name| name != "mod").collect();
        let is_skipped = |name: &String| ["lib", "main", "layers", "tests"].contains(&&**name);
        if module.iter().any(is_skipped) {
            continue;
        }
        let text = fs::read_to_string(entry.path()).unwrap();
        let lines = text.lines().take_while(|line| *line != "mod tests {");
        let code: Vec<&str> = lines.filter(|it| !it.trim().starts_with("//")).collect();
        sources.insert(module, code.join("\n"));
    }
    sources
}

/// Words, and every other character by itself.
fn tokens(code: &str) -> impl Iterator<Item = &str> {
    let is_word = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'_' || !byte.is_ascii();
    let chunks = code
        .as_bytes()
        .chunk_by(move |a, b| is_word(a) && is_word(b));
    chunks
        .map(|it| str::from_utf8(it).unwrap().trim())
        .filter(|it| !it.is_empty())
}

/// Reads the rest of a path. `a::{b, c::d}` gives two.
fn read_paths<'a>(
    tokens: &mut Peekable<impl Iterator<Item = &'a str>>,
    mut path: Module,
) -> Vec<Module> {
    match tokens.next() {
        Some("{") => {
            let mut paths = Vec::new();
            while tokens.next_if_eq(&"}").is_none() {
                paths.extend(read_paths(tokens, path.clone()));
                while tokens.next_if(|it| ![",", "}"].contains(it)).is_some() {}
                tokens.next_if_eq(&",");
            }
            return paths;
        }
        Some("crate") => path.clear(),
        Some("super") => drop(path.pop()),
        name => path.extend(name.map(str::to_owned)),
    }
    if tokens
        .next_if_eq(&":")
        .and(tokens.next_if_eq(&":"))
        .is_some()
    {
        return read_paths(tokens, path);
    }
    vec![path]
}

/// Pairs of a module and a sibling that it, or a module inside it, uses.
fn dependencies(sources: &BTreeMap<Module, String>) -> BTreeSet<(Module, Module)> {
    let mut pairs = BTreeSet::new();
    for (module, code) in sources {
        let mut tokens = tokens(code).peekable();
        while let Some(token) = tokens.peek() {
            if !["crate", "super"].contains(token) {
                tokens.next();
                continue;
            }
            for used in read_paths(&mut tokens, module.clone()) {
                let fork = module.iter().zip(&used).position(|(a, b)| a != b);
                if let Some(fork) = fork.filter(|fork| sources.contains_key(&used[..=*fork])) {
                    pairs.insert((module[..=fork].to_vec(), used[..=fork].to_vec()));
                }
            }
        }
    }
    pairs
}

/// The dependencies that are left after peeling off all that start or end a chain.
fn cycles(mut pairs: BTreeSet<(Module, Module)>) -> Vec<String> {
    loop {
        let before = pairs.clone();
        pairs.retain(|(user, used)| {
            before.iter().any(|it| it.1 == *user) && before.iter().any(|it| it.0 == *used)
        });
        if pairs == before {
            let show = |(user, used): &(Module, Module)| {
                format!("{} uses {}", user.join("::"), used.join("::"))
            };
            return pairs.iter().map(show).collect();
        }
    }
}

#[test]
fn a_module_uses_only_the_layers_below_it() {
    let layer = |name: &str| {
        let position = LAYERS.iter().position(|it| *it == name);
        position.unwrap_or_else(|| panic!("{name} needs a place in LAYERS"))
    };
    let mut upward = dependencies(&sources());
    upward.retain(|(user, used)| user.len() == 1 && layer(&user[0]) < layer(&used[0]));
    assert_eq!(upward, BTreeSet::new());
}

#[test]
fn no_modules_use_each_other_in_a_cycle() {
    assert_eq!(cycles(dependencies(&sources())), [""; 0]);
}

#[test]
fn a_cycle_is_found_however_its_paths_are_written() {
    let sources = [
        ("a", ""),
        ("a::x", "use super::{y::{self, Y as Z}, w::W};"),
        ("a::y::inner", "fn f() { super::super::z::g() }"),
        ("a::y", "pub(crate) struct Y;"),
        ("a::z", "use crate::{a::x::X, b};"),
        ("a::w", ""),
        ("b", ""),
    ];
    let module = |name: &str| name.split("::").map(str::to_owned).collect();
    let sources = sources.map(|(name, code)| (module(name), code.to_owned()));
    assert_eq!(
        cycles(dependencies(&sources.into())),
        ["a::x uses a::y", "a::y uses a::z", "a::z uses a::x"]
    );
}

/// The modules of these layers whose code has any of these words.
fn mentioning(layers: &[&str], words: &[&str]) -> Vec<String> {
    let mut found = sources();
    found.retain(|module, code| {
        layers.contains(&&*module[0]) && tokens(code).any(|token| words.contains(&token))
    });
    found.keys().map(|module| module.join("::")).collect()
}

#[test]
fn the_engine_does_no_io_and_reads_no_clock() {
    let words = [
        "async",
        "tokio",
        "fs",
        "tracing",
        "Instant",
        "SystemTime",
        "fastrand",
    ];
    assert_eq!(mentioning(&LAYERS[..4], &words), [""; 0]);
    assert_eq!(mentioning(&["engine"], &["Utc", "Local"]), [""; 0]);
}

#[test]
fn only_the_list_of_styles_asks_which_style_a_record_has() {
    assert_eq!(mentioning(&["engine"], &["Style"]), ["engine::styles"]);
}
