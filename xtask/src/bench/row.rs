//! One row of the results: a figure of mqsilo's, what it is compared with, and how both are printed.

use std::fmt;

use super::samples::Series;

pub const TABLE_HEAD: &str = "| work | mqsilo | compared with | ratio (range) |\n|---|--:|---|---|\n";

#[derive(Clone, Copy)]
pub enum Unit {
    PerSecond,
    Seconds,
    Bytes,
    BytesPerSecond,
    Times,
    Count,
}

impl Unit {
    /// Formats `value` to three significant digits, with its unit.
    fn show(self, value: f64) -> String {
        let steps: &[(f64, &str)] = match self {
            Self::PerSecond => &[(1e6, "M/s"), (1e3, "k/s"), (1.0, "/s")],
            Self::Seconds => &[(1.0, " s"), (1e-3, " ms"), (1e-6, " µs"), (1e-9, " ns")],
            Self::Bytes => &[(1e9, " GB"), (1e6, " MB"), (1e3, " kB")],
            Self::BytesPerSecond => &[(1e9, " GB/s"), (1e6, " MB/s")],
            Self::Times => &[(1.0, "×")],
            Self::Count => &[(1e6, "M"), (1e3, "k"), (1.0, "")],
        };
        let (size, suffix) = steps.iter().find(|(size, _)| value >= *size).unwrap_or(&steps[steps.len() - 1]);
        let amount = value / size;
        let decimals = if amount > 0.0 { (2.0 - amount.log10().floor()).max(0.0) as usize } else { 0 };
        format!("{amount:.decimals$}{suffix}")
    }

    /// Formats the median of `series`, followed by its range.
    fn show_with_range(self, series: &Series) -> String {
        let [median, lowest, highest] = [series.median(), series.lowest(), series.highest()].map(|it| self.show(it));
        format!("{median} ({lowest} to {highest})")
    }
}

pub struct Row {
    work: String,
    unit: Unit,
    ours: Series,
    other: Option<Series>,
}

impl Row {
    pub fn new(work: impl Into<String>, unit: Unit, ours: Series) -> Self {
        Self { work: work.into(), unit, ours, other: None }
    }

    pub fn against(self, other: Series) -> Self {
        Self { other: Some(other), ..self }
    }
}

/// Prints the row as a line of a Markdown table. Ratios are taken within each round, and their median is shown.
impl fmt::Display for Row {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { work, unit, ours, other } = self;
        let Some(other) = other else { return writeln!(f, "| {work} | {} |  |  |", unit.show_with_range(ours)) };
        let ratio = Unit::Times.show_with_range(&ours.over(other));
        let (our_median, other_median) = (unit.show(ours.median()), unit.show(other.median()));
        writeln!(f, "| {work} | {our_median} | {}: {other_median} | {ratio} |", other.name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ratios_pair_the_values_of_one_round() {
        let series = |values: &[f64]| Series { name: "peer".into(), values: values.to_vec() };
        let row = Row::new("work", Unit::Count, series(&[10.0, 40.0, 30.0])).against(series(&[5.0, 40.0, 10.0]));
        assert_eq!(row.to_string(), "| work | 30.0 | peer: 10.0 | 2.00× (1.00× to 3.00×) |\n");
    }

    #[test]
    fn values_show_three_significant_digits() {
        assert_eq!(Unit::PerSecond.show(4_166_000.0), "4.17M/s");
        assert_eq!(Unit::Seconds.show(0.000_012_34), "12.3 µs");
        assert_eq!(Unit::Times.show(0.001_234), "0.00123×");
        assert_eq!(Unit::Bytes.show(0.0), "0 kB");
    }
}
