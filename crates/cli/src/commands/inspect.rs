use std::path::PathBuf;

use mqsilo::{Field, PhysicalOffset, Timestamp, dissect};
use serde::Serialize;

use crate::help::help;
use crate::open;
use crate::output::table::Align::{Left, Right};
use crate::output::table::Table;
use crate::output::{Output, report};
use crate::status::Status;
use crate::time::LocalClock;

/// How many bytes of each field the table shows, which is enough for every number and for an IPv4 host. `--json` prints
/// all bytes.
const BYTES_SHOWN: usize = 8;

/// Show one unit field by field: position, bytes and meaning, even if it is damaged
#[derive(clap::Args)]
#[command(after_help = help!("inspect"))]
pub struct Inspect {
    /// The store's directory, its commitlog directory, or one log file
    #[arg(value_parser = crate::node_dir::store_parser())]
    store: PathBuf,
    /// The unit's physical offset, which counts from the start of the whole log
    offset: u64,
}

#[derive(Serialize)]
struct Row<'a> {
    name: &'a str,
    position: usize,
    size: usize,
    hex: String,
    value: &'a str,
    problem: Option<String>,
}

impl Inspect {
    pub fn run(self, out: &mut Output) -> anyhow::Result<Status> {
        let fields = dissect(&open::raw_log(&self.store)?.bytes_at(PhysicalOffset::new(self.offset))?);
        let rows: Vec<_> = fields.iter().map(|field| self.row(field)).collect();
        if out.wants_json() {
            rows.iter().try_for_each(|row| out.json_line(row))?;
        } else {
            table(&rows).print(out);
        }
        if rows.iter().all(|row| row.problem.is_none()) {
            return Ok(Status::Done);
        }
        out.flush()?;
        report::note(format_args!("no intact unit starts at offset {}", self.offset));
        Ok(Status::DamageFound)
    }

    fn row<'a>(&self, field: &'a Field) -> Row<'a> {
        // Check the unit's stored physical offset here, because `dissect` does not know from which offset the bytes
        // were read.
        let is_misplaced = field.name() == "physical offset" && field.value() != self.offset.to_string();
        let misplaced = is_misplaced.then(|| format!("does not match the unit's actual offset, {}", self.offset));
        Row {
            name: field.name(),
            position: field.position(),
            size: field.bytes().len(),
            hex: field.bytes().iter().flat_map(|byte| [byte >> 4, byte & 0xF]).map(hex_digit).collect(),
            value: field.value(),
            problem: field.problem().map(str::to_owned).or(misplaced),
        }
    }
}

fn hex_digit(nibble: u8) -> char {
    b"0123456789abcdef"[usize::from(nibble)].into()
}

fn table(rows: &[Row]) -> Table<5> {
    let clock = LocalClock::new();
    let mut table =
        Table::new([("POSITION", Right), ("SIZE", Right), ("FIELD", Left), ("BYTES", Left), ("MEANING", Left)]);
    for row in rows {
        let bytes = match row.hex.split_at_checked(2 * BYTES_SHOWN) {
            Some((start, rest)) if !rest.is_empty() => format!("{start}.."),
            _ => row.hex.clone(),
        };
        let mut meaning = row.value.to_owned();
        let millis = row.value.parse().ok().filter(|_| row.name.ends_with("timestamp"));
        if let Some(time) = millis.and_then(|millis| clock.date_and_time(Timestamp::from_millis(millis))) {
            meaning += &format!(" ({time})");
        }
        if let Some(problem) = &row.problem {
            meaning += &format!("  <- {problem}");
        }
        table.row([&row.position, &row.size, &row.name, &bytes, &meaning]);
    }
    table
}
