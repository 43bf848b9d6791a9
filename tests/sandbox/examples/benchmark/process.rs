//! What a process costs, by the kernel's account.

use std::io::Read;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

/// Killed when dropped.
pub struct Background(Child);

impl Background {
    pub fn spawn(mut command: Command) -> Result<Self> {
        Ok(Self(
            command
                .stdin(Stdio::null())
                .stdout(Stdio::null())
                .stderr(Stdio::null())
                .spawn()?,
        ))
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    /// Lets it give up its releases.
    pub fn stop(mut self) -> Result<()> {
        let pid = rustix::process::Pid::from_child(&self.0);
        rustix::process::kill_process(pid, rustix::process::Signal::TERM)?;
        Ok(self.0.wait().map(drop)?)
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}

/// Resident memory, with the pages of the binary.
pub fn mebibytes(pid: u32) -> Result<f64> {
    status(pid, "VmRSS:")
}

pub fn peak_mebibytes(pid: u32) -> Result<f64> {
    status(pid, "VmHWM:")
}

/// Runs a command, which must succeed. The kernel forgets a peak at exit, so this is the last that
/// was read, about a millisecond before.
pub fn run_for_peak_mebibytes(mut command: Command) -> Result<f64> {
    command.stdin(Stdio::null()).stdout(Stdio::null());
    let mut child = Background(command.stderr(Stdio::piped()).spawn()?);
    let mut stderr = child.0.stderr.take().context("no stderr")?;
    let reader = std::thread::spawn(move || {
        let mut text = String::new();
        stderr.read_to_string(&mut text).ok();
        text
    });
    let mut peak = None;
    while let Ok(so_far) = peak_mebibytes(child.pid()) {
        peak = Some(so_far);
        std::thread::sleep(Duration::from_millis(1));
    }
    let (exit, text) = (child.0.wait()?, reader.join().unwrap_or_default());
    ensure!(exit.success(), "{command:?} ended with {exit}:\n{text}");
    peak.context("the command ended before its memory was read")
}

fn status(pid: u32, field: &str) -> Result<f64> {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status"))?;
    let value = status
        .lines()
        .find_map(|line| line.strip_prefix(field))
        .context("the process has ended")?;
    Ok(value.trim_end_matches("kB").trim().parse::<f64>()? / 1024.0)
}

pub fn processor_time(pid: u32) -> Result<Duration> {
    let stat = std::fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let (_, fields) = stat.rsplit_once(") ").context("stat has no name")?;
    // utime and stime, in hundredths of a second: see proc_pid_stat(5).
    let ticks = fields
        .split(' ')
        .skip(11)
        .take(2)
        .map(str::parse::<u64>)
        .sum::<Result<u64, _>>()?;
    Ok(Duration::from_millis(ticks * 10))
}
