//! Running a program in a pseudo-terminal, and reading its screen as a person would.

use std::io::{Read, Write};
use std::num::NonZeroU16;
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

use anyhow::Result;
use portable_pty::{Child, CommandBuilder, MasterPty, PtySize, native_pty_system};

use crate::api::must;
use crate::{lock, wait_for};

const CURSOR_QUERY: &[u8] = b"\x1b[6n";

/// The program is killed when this is dropped.
pub struct Terminal {
    master: Box<dyn MasterPty + Send>,
    child: Box<dyn Child + Send + Sync>,
    keyboard: Arc<Mutex<Box<dyn Write + Send>>>,
    parser: Arc<Mutex<vt100::Parser>>,
    reader: JoinHandle<()>,
}

impl Terminal {
    /// Runs `command`'s program with its arguments, environment and working folder.
    #[track_caller]
    pub fn spawn(command: &Command, columns: u16, rows: u16) -> Self {
        must(Self::try_spawn(command, columns, rows))
    }

    fn try_spawn(command: &Command, columns: u16, rows: u16) -> Result<Self> {
        let mut builder = CommandBuilder::new(command.get_program());
        builder.args(command.get_args());
        builder.cwd(
            command
                .get_current_dir()
                .unwrap_or(&std::env::current_dir()?),
        );
        builder.env("TERM", "xterm-256color");
        builder.env_remove("NO_COLOR");
        for (name, value) in command.get_envs() {
            match value {
                Some(value) => builder.env(name, value),
                None => builder.env_remove(name),
            }
        }
        let pair = native_pty_system().openpty(PtySize {
            rows,
            cols: columns,
            ..PtySize::default()
        })?;
        let child = pair.slave.spawn_command(builder)?;
        let keyboard = Arc::new(Mutex::new(pair.master.take_writer()?));
        let parser = Arc::new(Mutex::new(vt100::Parser::new(
            rows.try_into()?,
            columns.try_into()?,
            0,
        )));

        let (mut output, screen, answers) = (
            pair.master.try_clone_reader()?,
            parser.clone(),
            keyboard.clone(),
        );
        let reader = thread::spawn(move || {
            let mut buffer = [0; 1 << 14];
            while let Ok(count @ 1..) = output.read(&mut buffer) {
                let mut parser = lock(&screen);
                parser.process(&buffer[..count]);
                // A program that asks where the cursor is waits for the answer.
                if buffer[..count]
                    .windows(CURSOR_QUERY.len())
                    .any(|bytes| bytes == CURSOR_QUERY)
                {
                    let (row, column) = parser.screen().cursor_position();
                    let _ = lock(&answers)
                        .write_all(format!("\x1b[{};{}R", row + 1, column + 1).as_bytes());
                }
            }
        });
        Ok(Self {
            master: pair.master,
            child,
            keyboard,
            parser,
            reader,
        })
    }

    /// Types `keys`. Enter is `\r`, Escape `\x1b`, Ctrl-C `\x03` and the down arrow `\x1b[B`.
    #[track_caller]
    pub fn send(&self, keys: &str) {
        must(lock(&self.keyboard).write_all(keys.as_bytes()));
    }

    /// A copy of the screen, with its colours and modes.
    pub fn screen(&self) -> vt100::Screen {
        lock(&self.parser).screen().clone()
    }

    pub fn text(&self) -> String {
        lock(&self.parser).screen().contents()
    }

    /// Waits until `text` is on the screen, and returns all that is. A failure shows the screen.
    #[track_caller]
    pub fn wait_for(&self, text: &str) -> String {
        self.wait_until(&format!("{text:?} on the screen"), |screen| {
            screen.contains(text)
        })
    }

    #[track_caller]
    pub fn wait_until(&self, what: &str, mut condition: impl FnMut(&str) -> bool) -> String {
        wait_for(what, || {
            let screen = self.text();
            if condition(&screen) {
                Ok(screen)
            } else {
                Err(format!("\n{screen}"))
            }
        })
    }

    #[track_caller]
    pub fn resize(&self, columns: u16, rows: u16) {
        let size = |cells| must(NonZeroU16::try_from(cells));
        lock(&self.parser).set_size(size(rows), size(columns));
        must(self.master.resize(PtySize {
            rows,
            cols: columns,
            ..PtySize::default()
        }));
    }

    pub fn pid(&self) -> u32 {
        self.child.process_id().expect("a child on Unix has an id")
    }

    /// Waits until the program has ended and its last output is on the screen. Returns its exit code, which is 1
    /// after a signal.
    #[track_caller]
    pub fn wait_exit(&mut self) -> u32 {
        wait_for("the program to exit", || {
            match must(self.child.try_wait()) {
                Some(status) if self.reader.is_finished() => Ok(status.exit_code()),
                _ => Err(format!("\n{}", self.text())),
            }
        })
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        if matches!(self.child.try_wait(), Ok(None)) {
            let _ = self.child.kill();
            let _ = self.child.wait();
        }
    }
}
