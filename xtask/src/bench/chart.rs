//! Draws the chart of `docs/performance.md`: a panel of bars for each headline comparison.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

use super::contender::Contender;
use super::row::Unit;
use super::samples::{Samples, Series};

const COLUMNS: usize = 2;
const MARGIN: usize = 20;
const PANEL_WIDTH: usize = 440;
const NAME_WIDTH: usize = 110;
const LONGEST_BAR: f64 = 240.0;
const LINE_HEIGHT: usize = 22;
const BAR_HEIGHT: usize = 15;
const OUR_COLOUR: &str = "#d9480f";
const OTHER_COLOUR: &str = "#adb5bd";

/// Rates that share one axis.
#[derive(Deserialize, Serialize)]
pub struct Panel {
    title: String,
    bars: Vec<Series>,
}

impl Panel {
    pub fn new<C: Copy + PartialEq + Display>(title: impl Into<String>, samples: &Samples<C>, cases: &[C]) -> Self {
        Self::of(title, cases.iter().map(|&case| samples.rate(case)).collect())
    }

    pub fn of(title: impl Into<String>, mut bars: Vec<Series>) -> Self {
        bars.sort_by(|a, b| b.median().total_cmp(&a.median()));
        Self { title: title.into(), bars }
    }

    fn height(&self) -> usize {
        (self.bars.len() + 2) * LINE_HEIGHT
    }

    fn draw(&self, left: usize, top: usize) -> String {
        let longest = self.bars.iter().map(Series::highest).fold(0.0, f64::max);
        let axis = (left + NAME_WIDTH) as f64;
        let x = |rate: f64| axis + rate / longest * LONGEST_BAR;
        let mut svg = format!("<text x='{left}' y='{top}' font-size='14' font-weight='bold'>{}</text>\n", self.title);
        for (line, bar) in (1..).zip(&self.bars) {
            let y = top + line * LINE_HEIGHT;
            let colour = if bar.name == Contender::Mqsilo.to_string() { OUR_COLOUR } else { OTHER_COLOUR };
            let (bar_top, width) = (y - BAR_HEIGHT / 2, x(bar.median()) - axis);
            let (low, high, rate) = (x(bar.lowest()), x(bar.highest()), Unit::PerSecond.show(bar.median()));
            svg += &format!("<text x='{axis}' dx='-8' y='{y}' dy='4' text-anchor='end'>{}</text>\n", bar.name);
            svg +=
                &format!("<rect x='{axis}' y='{bar_top}' width='{width:.1}' height='{BAR_HEIGHT}' fill='{colour}'/>\n");
            svg += &format!("<path d='M{low:.1} {y}H{high:.1}' stroke='#212529'/>\n");
            svg += &format!("<text x='{high:.1}' dx='6' y='{y}' dy='4'>{rate}</text>\n");
        }
        svg
    }
}

pub fn draw(panels: &[&Panel]) -> String {
    let mut body = String::new();
    let mut top = MARGIN + LINE_HEIGHT / 2;
    for row in panels.chunks(COLUMNS) {
        body.extend(row.iter().enumerate().map(|(column, panel)| panel.draw(MARGIN + column * PANEL_WIDTH, top)));
        top += row.iter().map(|panel| panel.height()).max().unwrap_or(0);
    }
    let (width, height) = (MARGIN + COLUMNS * PANEL_WIDTH, top + MARGIN);
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {width} {height}' width='{width}' height='{height}' \
         font-family='sans-serif' font-size='12' fill='#212529'>\n\
         <rect width='100%' height='100%' fill='white'/>\n{body}\
         <text x='{MARGIN}' y='{top}' fill='#6c757d'>Messages a second; longer is better. \
         A bar is the median of the rounds, and its line is their range.</text>\n</svg>\n"
    )
}
