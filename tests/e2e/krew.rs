//! What `krew/package` builds, held against krew's rules.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use sandbox::run;
use serde_json::Value;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

tests![
    the_package_follows_krews_rules_and_its_binary_runs,
    each_platform_gets_its_own_archive,
    bad_arguments_leave_no_manifest,
];

const BINARY: &str = env!("CARGO_BIN_EXE_kubectl-rollouts");
const VERSION: &str = concat!("v", env!("CARGO_PKG_VERSION"));
/// Never contacted: krew is handed the archive.
const BASE_URL: &str = "https://downloads.example/a&b";

fn package(out: &Path) -> Command {
    let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/krew/package"));
    command
        .arg("--base-url")
        .arg(format!("{BASE_URL}/"))
        .arg("--out")
        .arg(out);
    command
}

fn text(value: &Value) -> &str {
    value
        .as_str()
        .unwrap_or_else(|| panic!("{value} is not text"))
}

/// Checks the manifest in `out`, and returns each platform's `os/arch`, archive and `bin`.
fn platforms(out: &Path) -> Vec<(String, PathBuf, String)> {
    let manifest: Value =
        serde_saphyr::from_str(&fs::read_to_string(out.join("rollouts.yaml")).unwrap()).unwrap();
    assert_eq!(
        manifest["apiVersion"],
        "krew.googlecontainertools.github.com/v1alpha2"
    );
    assert_eq!(manifest["kind"], "Plugin");
    assert_eq!(
        manifest["metadata"]["name"], "rollouts",
        "the name must be the file's"
    );
    assert_eq!(manifest["spec"]["version"], VERSION);
    let short = text(&manifest["spec"]["shortDescription"]);
    assert!(
        (1..=50).contains(&short.len()) && !short.contains('\n'),
        "krew's list has room for 50 characters"
    );

    let check = |platform: &Value| {
        let archive = out.join(
            text(&platform["uri"])
                .strip_prefix(&format!("{BASE_URL}/"))
                .unwrap(),
        );
        assert_eq!(
            platform["sha256"],
            format!("{:x}", Sha256::digest(fs::read(&archive).unwrap()))
        );

        let bin = text(&platform["bin"]);
        let listing = run(Command::new("tar").arg("-tvzf").arg(&archive));
        let members: Vec<_> = listing
            .lines()
            .map(|it| (&it[..4], it.rsplit(' ').next().unwrap()))
            .collect();
        assert_eq!(
            members,
            [("-rwx", bin), ("-rw-", "LICENSE")],
            "plain files only, and no links"
        );
        let files = platform["files"].as_array().unwrap();
        let installed: Vec<_> = files
            .iter()
            .map(|it| (text(&it["from"]), text(&it["to"])))
            .collect();
        assert_eq!(installed, [(bin, "."), ("LICENSE", ".")]);

        let labels = &platform["selector"]["matchLabels"];
        assert_eq!(
            labels.as_object().unwrap().len(),
            2,
            "krew selects only by os and arch"
        );
        (
            format!("{}/{}", text(&labels["os"]), text(&labels["arch"])),
            archive,
            bin.to_owned(),
        )
    };
    manifest["spec"]["platforms"]
        .as_array()
        .unwrap()
        .iter()
        .map(check)
        .collect()
}

fn the_package_follows_krews_rules_and_its_binary_runs() {
    let dir = TempDir::new().unwrap();
    let out = dir.path().join("with space");
    let arch = if env::consts::ARCH == "aarch64" {
        "arm64"
    } else {
        "amd64"
    };
    let os = if env::consts::OS == "macos" {
        "darwin"
    } else {
        env::consts::OS
    };
    run(package(&out).arg(format!("{os}/{arch}={BINARY}")));
    let [(_, archive, bin)] = &platforms(&out)[..] else {
        panic!("one binary must give one platform")
    };

    run(Command::new("tar")
        .arg("-xzf")
        .arg(archive)
        .current_dir(&dir));
    let mut binaries = vec![dir.path().join(bin)];
    let path = env::var_os("PATH").unwrap_or_default();
    if let Some(krew) = env::split_paths(&path)
        .map(|it| it.join("kubectl-krew"))
        .find(|it| it.is_file())
    {
        let root = dir.path().join("krew");
        let mut install = Command::new(krew);
        install
            .env("KREW_ROOT", &root)
            .env("KREW_NO_UPGRADE_CHECK", "1")
            .arg("install");
        run(install
            .arg("--manifest")
            .arg(out.join("rollouts.yaml"))
            .arg("--archive")
            .arg(archive));
        assert!(
            root.join("store/rollouts")
                .join(VERSION)
                .join("LICENSE")
                .is_file()
        );
        binaries.push(root.join("bin/kubectl-rollouts"));
    }
    for binary in binaries {
        let version = run(Command::new(binary)
            .arg("version")
            .env_clear()
            .current_dir(&dir));
        assert!(version.contains(VERSION), "{version}");
    }
}

fn each_platform_gets_its_own_archive() {
    let dir = TempDir::new().unwrap();
    let wanted = [
        "linux/amd64",
        "linux/arm64",
        "darwin/amd64",
        "darwin/arm64",
        "windows/amd64",
    ];
    let mut command = package(dir.path());
    for platform in wanted {
        let binary = dir.path().join(platform.replace('/', "-"));
        fs::write(&binary, platform).unwrap();
        command.arg(format!("{platform}={}", binary.display()));
    }
    run(&mut command);

    let found = platforms(dir.path());
    assert_eq!(found.iter().map(|it| &it.0).collect::<Vec<_>>(), wanted);
    for (platform, archive, bin) in found {
        assert_eq!(bin.ends_with(".exe"), platform.starts_with("windows"));
        assert_eq!(
            run(Command::new("tar").arg("-xzOf").arg(archive).arg(bin)),
            platform
        );
    }
}

fn bad_arguments_leave_no_manifest() {
    let dir = TempDir::new().unwrap();
    let linux = format!("linux/amd64={BINARY}");
    for (args, message) in [
        (
            ["linux/amd64=missing", "linux/arm64=missing"],
            "no binary at 'missing'",
        ),
        ([&linux, "macos/amd64=x"], "unknown platform"),
        ([&linux, &linux], "given twice"),
        (["--homepage", "example"], "not an http or https URL"),
    ] {
        let output = package(dir.path()).args(args).output().unwrap();
        let stderr = String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.code() == Some(2) && stderr.contains(message),
            "{args:?}: {stderr}"
        );
        assert!(!dir.path().join("rollouts.yaml").exists());
    }
}
