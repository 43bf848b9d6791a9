//! Taking the terminal, and giving it back whatever happens.

use std::{
    io::{self, BufWriter, Stdout},
    mem::ManuallyDrop,
    sync::atomic::{AtomicBool, Ordering},
};

use crossterm::{
    cursor::Show,
    event::{DisableBracketedPaste, EnableBracketedPaste},
    execute,
    terminal::{EnterAlternateScreen, LeaveAlternateScreen, disable_raw_mode, enable_raw_mode},
};
use ratatui::{Terminal, backend::CrosstermBackend, style::Color};

use super::{draw, state::State};

/// What Rust exits with after a panic.
const PANICKED: i32 = 101;

static TAKEN: AtomicBool = AtomicBool::new(false);

pub struct Screen {
    /// Its own `drop` prints to stderr, which panics once the terminal has hung up.
    terminal: ManuallyDrop<Terminal<CrosstermBackend<BufWriter<Stdout>>>>,
    colour: bool,
}

impl Screen {
    pub fn take() -> io::Result<Self> {
        let terminal = Terminal::new(CrosstermBackend::new(BufWriter::with_capacity(
            1 << 16,
            io::stdout(),
        )))?;
        let colour = std::env::var_os("NO_COLOR").is_none_or(|it| it.is_empty());
        let screen = Self {
            terminal: ManuallyDrop::new(terminal),
            colour,
        };
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            restore();
            report(panic);
            // The runtime would swallow a task's panic, and leave a dashboard that drives nothing.
            std::process::exit(PANICKED);
        }));
        TAKEN.store(true, Ordering::SeqCst);
        enable_raw_mode()?;
        execute!(io::stdout(), EnterAlternateScreen)?;
        // Older Windows consoles do not have it.
        execute!(io::stdout(), EnableBracketedPaste).ok();
        Ok(screen)
    }

    pub fn draw(&mut self, state: &State) -> io::Result<()> {
        let frame = self.terminal.draw(|frame| {
            let buffer = frame.buffer_mut();
            draw::draw(state, buffer);
            if !self.colour {
                buffer
                    .content
                    .iter_mut()
                    .for_each(|cell| cell.fg = Color::Reset);
            }
        });
        frame.map(drop)
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        restore();
    }
}

fn restore() {
    if TAKEN.swap(false, Ordering::SeqCst) {
        execute!(io::stdout(), DisableBracketedPaste).ok();
        execute!(io::stdout(), LeaveAlternateScreen, Show).ok();
        disable_raw_mode().ok();
    }
}
