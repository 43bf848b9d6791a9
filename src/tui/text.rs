//! Fitting styled text into columns. Widths are in cells, as the terminal counts them.

use ratatui::{
    style::{Style, Stylize},
    text::{Line, Span, StyledGrapheme},
};
use unicode_width::UnicodeWidthStr;

use crate::{
    driver::fleet::Key,
    text::{Place, clean, rewrite_commands},
};

/// The spaces between two columns.
const GAP: usize = 2;

fn graphemes<'a>(line: &'a Line) -> Vec<StyledGrapheme<'a>> {
    line.styled_graphemes(Style::default()).collect()
}

/// The reverse of [`graphemes`].
fn assemble(graphemes: &[StyledGrapheme]) -> Line<'static> {
    let span = |run: &[StyledGrapheme]| {
        Span::styled(
            run.iter().map(|it| it.symbol).collect::<String>(),
            run[0].style,
        )
    };
    graphemes
        .chunk_by(|a, b| a.style == b.style)
        .map(span)
        .collect()
}

/// How many of these fit in `width`.
fn fitting(graphemes: &[StyledGrapheme], width: usize) -> usize {
    let mut used = 0;
    let fits = |it: &&StyledGrapheme| {
        used += it.symbol.width();
        used <= width
    };
    graphemes.iter().take_while(fits).count()
}

/// Cuts `line` to `width`, with an ellipsis if anything is lost.
pub fn fit(line: Line<'static>, width: usize) -> Line<'static> {
    if line.width() <= width {
        return line;
    }
    let all = graphemes(&line);
    let mut cut = assemble(&all[..fitting(&all, width.saturating_sub(1))]);
    cut.extend((width > 0).then(|| "…".dim()));
    cut
}

/// Cuts the start of `text`. The names that clouds give contexts differ only at the end.
pub fn fit_end(text: &str, width: usize) -> String {
    if text.width() <= width {
        return text.to_owned();
    }
    let mut tails = text.char_indices().map(|(at, _)| &text[at..]);
    let tail = tails.find(|tail| tail.width() < width);
    format!("…{}", tail.unwrap_or_default())
}

/// `namespace/name`. If that is wider than `width`, the namespace is shortened.
pub fn key(key: &Key, width: usize) -> String {
    let name = clean(&key.name);
    format!(
        "{}/{name}",
        fit(
            clean(&key.namespace).into(),
            width.saturating_sub(name.width() + 1).max(4)
        )
    )
}

/// A message about the Rollout `name`, with the key in place of each command that has one.
pub fn with_keys(message: &str, name: &str, place: &Place) -> String {
    let rewritten = rewrite_commands(message, |arguments, is_quoted| {
        let words: Vec<&str> = arguments.split(' ').collect();
        let key = match words[..] {
            ["continue", it] if it == name => "p",
            ["wait", it] if it == name => "t",
            ["rollback", it] if it == name => "r",
            ["retry", it] if it == name => "R",
            _ if is_quoted => return format!("`kubectl rollouts {arguments}`"),
            _ => return format!("kubectl rollouts {arguments}"),
        };
        format!("the key {key}")
    });
    clean(&place.aim(&rewritten))
}

/// Wraps `line` after a space. If there is none in the second half of a row, it breaks the word.
pub fn wrap(line: &Line<'static>, width: usize) -> Vec<Line<'static>> {
    if line.width() <= width {
        return vec![line.clone()];
    }
    let all = graphemes(line);
    let mut rows = Vec::new();
    let mut rest = &all[..];
    while !rest.is_empty() {
        let room = fitting(rest, width).max(1);
        let space = rest[..room].iter().rposition(|it| it.symbol == " ");
        let end = match space {
            Some(at) if at >= room / 2 && room < rest.len() => at + 1,
            _ => room,
        };
        let (row, after) = rest.split_at(end);
        rows.push(assemble(row));
        rest = after;
    }
    rows
}

/// Lines up cells in columns. A column that is empty in every row takes no room.
pub fn table(rows: Vec<Vec<Line<'static>>>) -> Vec<Line<'static>> {
    let columns = rows.iter().map(Vec::len).max().unwrap_or(0);
    let widest = |column| {
        rows.iter()
            .filter_map(|row| row.get(column))
            .map(Line::width)
            .max()
            .unwrap_or(0)
    };
    let widths: Vec<usize> = (0..columns).map(widest).collect();
    rows.into_iter()
        .map(|row| columns_of(row, &widths))
        .collect()
}

/// One row of a table whose column widths are known. Cells beyond the last width are not cut.
pub fn columns_of(cells: Vec<Line<'static>>, widths: &[usize]) -> Line<'static> {
    let mut line = Line::default();
    // Spaces are written only when a cell follows, so that no row ends in them.
    let mut padding = 0;
    for (column, cell) in cells.into_iter().enumerate() {
        let width = widths.get(column).copied().unwrap_or(cell.width());
        let cell = fit(cell, width);
        let used = cell.width();
        if used > 0 {
            line.push_span(" ".repeat(std::mem::take(&mut padding)));
            line.extend(
                cell.spans
                    .into_iter()
                    .map(|span| span.patch_style(cell.style)),
            );
        }
        // A first column one cell wide holds a symbol for the next cell, so the gap is narrower.
        let gap = if column == 0 {
            width.min(GAP)
        } else {
            GAP * width.min(1)
        };
        padding += width.saturating_sub(used) + gap;
    }
    line
}

/// Joins the parts that are not empty with a dim dot.
pub fn dotted(parts: impl IntoIterator<Item = Line<'static>>) -> Line<'static> {
    let parts: Vec<_> = parts
        .into_iter()
        .filter(|it| it.width() > 0)
        .map(|it| it.spans)
        .collect();
    parts.join(&" · ".dim()).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wide_characters_count_double_and_are_never_split() {
        assert_eq!(fit("日本語のテキスト".into(), 6).to_string(), "日本…");
        let rows = wrap(&"日本語 ab".into(), 5);
        assert_eq!(
            rows.iter().map(Line::to_string).collect::<Vec<_>>(),
            ["日本", "語 ab"]
        );
        let rows = table(vec![
            vec!["日本".into(), "x".into()],
            vec!["a".into(), "y".into()],
        ]);
        assert_eq!(
            rows.iter().map(Line::to_string).collect::<Vec<_>>(),
            ["日本  x", "a     y"]
        );
    }
}
