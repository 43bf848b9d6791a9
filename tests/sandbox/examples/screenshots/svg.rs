//! A terminal's screen as SVG. Lines and blocks are shapes, so that they join up in any font.

use std::{collections::BTreeMap, time::Duration};

use sandbox::vt100::{Cell, Color, Screen};

const WIDTH: f32 = 9.0;
const HEIGHT: f32 = 20.0;
const MARGIN: f32 = 16.0;
const FONTS: &str = "'DejaVu Sans Mono',Menlo,Consolas,monospace";

pub struct Theme {
    background: &'static str,
    text: &'static str,
    /// Red, green, yellow, blue, magenta and cyan.
    colours: [&'static str; 6],
}

pub const DARK: Theme = Theme {
    background: "#14171c",
    text: "#dde2ea",
    colours: [
        "#f47174", "#7ccf8a", "#ecc25f", "#72a7f2", "#cf93ec", "#5fc9d8",
    ],
};

pub const LIGHT: Theme = Theme {
    background: "#fbfbf8",
    text: "#22262c",
    colours: [
        "#c4262e", "#1c7d36", "#956500", "#1b5fc4", "#8a3fbd", "#0d7686",
    ],
};

#[derive(Clone, Copy, PartialEq)]
struct Ink {
    colour: &'static str,
    bold: bool,
    dim: bool,
    inverse: bool,
}

impl Ink {
    fn of(cell: &Cell, theme: &Theme) -> Self {
        let colour = match cell.fgcolor() {
            Color::Idx(index @ 1..=6) => theme.colours[usize::from(index) - 1],
            _ => theme.text,
        };
        Self {
            colour,
            bold: cell.bold(),
            dim: cell.dim(),
            inverse: cell.inverse(),
        }
    }
}

pub fn picture(screen: &Screen, theme: &Theme) -> String {
    document(screen, theme, &rows(screen, theme).join("\n"))
}

/// Shows the frames in turn, for ever. Each distinct row is drawn once, and hidden when it is not due.
pub fn recording(frames: &[Screen], frame_time: Duration, theme: &Theme) -> String {
    let mut due: BTreeMap<String, Vec<bool>> = BTreeMap::new();
    for (index, frame) in frames.iter().enumerate() {
        for row in rows(frame, theme) {
            due.entry(row).or_insert_with(|| vec![false; frames.len()])[index] = true;
        }
    }
    let seconds = frame_time.as_secs_f32() * frames.len() as f32;
    let mut body = String::new();
    for (row, due) in &due {
        let word = |index: usize| if due[index] { "visible" } else { "hidden" };
        let changes = (0..due.len()).filter(|it| *it == 0 || due[*it] != due[it - 1]);
        let (times, values): (Vec<String>, Vec<&str>) = changes
            .map(|it| (format!("{:.4}", it as f32 / due.len() as f32), word(it)))
            .unzip();
        // A viewer that does not animate shows the middle frame.
        body += &format!(
            "<g visibility=\"{}\"><animate attributeName=\"visibility\" calcMode=\"discrete\" \
             dur=\"{seconds}s\" repeatCount=\"indefinite\" keyTimes=\"{}\" values=\"{}\"/>{row}</g>\n",
            word(due.len() / 2),
            times.join(";"),
            values.join(";")
        );
    }
    document(&frames[0], theme, &body)
}

fn document(screen: &Screen, theme: &Theme, body: &str) -> String {
    let (rows, columns) = screen.size();
    let (width, height) = (
        f32::from(u16::from(columns)) * WIDTH + 2.0 * MARGIN,
        f32::from(u16::from(rows)) * HEIGHT + 2.0 * MARGIN,
    );
    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"{width}\" height=\"{height}\" \
         viewBox=\"0 0 {width} {height}\" font-family=\"{FONTS}\" font-size=\"15\">\n\
         <rect width=\"{width}\" height=\"{height}\" rx=\"10\" fill=\"{}\"/>\n{body}\n</svg>\n",
        theme.background
    )
}

fn rows(screen: &Screen, theme: &Theme) -> Vec<String> {
    let (rows, columns) = screen.size();
    let draw = |row: u16| {
        let cells = (0..u16::from(columns)).filter_map(|column| screen.cell(row, column));
        let cells: Vec<(&str, Ink)> = cells
            .map(|cell| (cell.contents(), Ink::of(cell, theme)))
            .collect();
        let is_word = |text: &str| text.len() == 1 && text != " ";
        let joins = |a: &(&str, Ink), b: &(&str, Ink)| {
            a.1 == b.1
                && ((is_word(a.0) && is_word(b.0)) || (a.0 == b.0 && "─░▁▂▃▄▅▆▇█".contains(a.0)))
        };
        let (mut svg, mut x, y) = (String::new(), MARGIN, MARGIN + f32::from(row) * HEIGHT);
        for run in cells.chunk_by(joins) {
            let length = run.len() as f32 * WIDTH;
            let text: String = run.iter().map(|cell| cell.0).collect();
            svg += &shape(&text, run[0].1, [x, y, length], theme);
            x += length;
        }
        svg
    };
    (0..u16::from(rows)).map(draw).collect()
}

fn shape(text: &str, ink: Ink, [x, y, length]: [f32; 3], theme: &Theme) -> String {
    let (colour, strength) = (ink.colour, if ink.dim { 0.55 } else { 1.0 });
    let block = |y: f32, width: f32, height: f32, opacity: f32| {
        format!(
            r#"<rect x="{x}" y="{y}" width="{width}" height="{height}" fill="{colour}" opacity="{opacity}"/>"#
        )
    };
    let (cx, cy, right, bottom) = (
        x + WIDTH / 2.0,
        y + HEIGHT / 2.0 + 0.5,
        x + length,
        y + HEIGHT,
    );
    let backing = if ink.inverse {
        block(y, length, HEIGHT, strength)
    } else {
        String::new()
    };
    let path = match text.chars().next() {
        None | Some(' ') => return backing,
        Some(bar @ '▁'..='█') => {
            let height = (HEIGHT - 6.0) * (u32::from(bar) - u32::from('▁') + 1) as f32 / 8.0;
            return block(bottom - 3.0 - height, length, height, strength);
        }
        Some('░') => return block(y + 3.0, length, HEIGHT - 6.0, strength / 4.0),
        Some('▌') => return block(y, WIDTH / 2.0, HEIGHT, strength),
        Some('─') => format!("M{x} {cy}H{right}"),
        Some('│') => format!("M{cx} {y}V{bottom}"),
        Some('├') => format!("M{cx} {y}V{bottom}M{cx} {cy}H{right}"),
        Some('┤') => format!("M{cx} {y}V{bottom}M{cx} {cy}H{x}"),
        Some('┬') => format!("M{x} {cy}H{right}M{cx} {cy}V{bottom}"),
        Some('┴') => format!("M{x} {cy}H{right}M{cx} {cy}V{y}"),
        Some('┼') => format!("M{x} {cy}H{right}M{cx} {y}V{bottom}"),
        Some('╭') => format!("M{right} {cy}Q{cx} {cy} {cx} {bottom}"),
        Some('╮') => format!("M{x} {cy}Q{cx} {cy} {cx} {bottom}"),
        Some('╰') => format!("M{right} {cy}Q{cx} {cy} {cx} {y}"),
        Some('╯') => format!("M{x} {cy}Q{cx} {cy} {cx} {y}"),
        Some(_) => {
            let fill = if ink.inverse {
                theme.background
            } else {
                colour
            };
            let bold = if ink.bold {
                r#" font-weight="bold""#
            } else {
                ""
            };
            let dim = if ink.dim {
                format!(r#" opacity="{strength}""#)
            } else {
                String::new()
            };
            let (text, y) = (text.replace('&', "&amp;").replace('<', "&lt;"), y + 15.0);
            return format!(
                r#"{backing}<text x="{x}" y="{y}" textLength="{length}" fill="{fill}"{bold}{dim}>{text}</text>"#
            );
        }
    };
    format!(r#"<path d="{path}" fill="none" stroke="{colour}" opacity="{strength}"/>"#)
}
