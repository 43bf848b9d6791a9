//! A whole release in the dashboard, as an animation at twice its speed.

use std::{thread::sleep, time::Duration};

use sandbox::{App, Terminal, vt100::Screen};

use crate::svg::{self, DARK};

const INTERVAL: Duration = Duration::from_secs(1);
const MAX_FRAMES: usize = 300;

struct Camera<'a> {
    terminal: &'a Terminal,
    frames: Vec<Screen>,
}

impl Camera<'_> {
    fn take(&mut self, frames: usize) {
        for _ in 0..frames {
            sleep(INTERVAL);
            self.frames.push(self.terminal.screen());
        }
    }

    /// Films until the screen has `text`, and then long enough to read it.
    fn until(&mut self, text: &str) {
        while !self.terminal.text().contains(text) {
            let screen = self.terminal.text();
            assert!(self.frames.len() < MAX_FRAMES, "no {text:?} in\n{screen}");
            self.take(1);
        }
        self.take(5);
    }
}

pub fn of_release(terminal: &Terminal, web: &App) -> String {
    let frames = Vec::new();
    let mut camera = Camera { terminal, frames };
    camera.take(3);
    web.set_image("web:1.8");
    for step in [1, 3] {
        camera.until(&format!("APPROVAL  step {step} of 3"));
        terminal.send("a");
        camera.until("y approve");
        terminal.send("y");
    }
    camera.until("HEALTHY");
    svg::recording(&camera.frames, INTERVAL / 2, &DARK)
}
