//! Counts the work of all threads in one run: instructions and allocations with callgrind, and system calls with
//! strace.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use mqsilo_benches::{Request, Work};

use crate::bench::rig::Rig;

const ALLOCATORS: [&str; 4] = ["malloc", "calloc", "realloc", "posix_memalign"];

pub struct Totals {
    pub instructions: u64,
    pub allocations: u64,
    pub system_calls: u64,
}

pub fn totals(rig: &Rig, program: &Path, request: &Request) -> Result<Totals> {
    let path = rig.path("report");
    let report_path = path.to_str().context("the gate needs a path in UTF-8")?;
    let report_of = |tool: &[&str]| -> Result<String> {
        let mut command = Command::new(tool[0]);
        command.args(&tool[1..]).arg(program);
        rig.run(command, request)?;
        if matches!(request.work, Work::Append | Work::Varied) {
            fs::remove_dir_all(&request.dir)?;
        }
        Ok(fs::read_to_string(&path)?)
    };
    let output = format!("--callgrind-out-file={report_path}");
    let profile = report_of(&["valgrind", "--tool=callgrind", "--compress-strings=no", &output])?;
    // Count system calls in a separate run, because under valgrind every clock read becomes one. Exclude
    // `clock_gettime` anyway, since some virtual machines also make it a system call.
    let summary =
        report_of(&["strace", "-f", "-c", "-U", "calls,name", "-e", "trace=!clock_gettime", "-o", report_path])?;

    let allocations = allocations(&profile);
    ensure!(allocations > 0, "callgrind's profile names none of {ALLOCATORS:?}");
    Ok(Totals {
        instructions: number_in(&profile, |line| line.strip_prefix("summary:")).context("callgrind gives no sum")?,
        allocations,
        system_calls: number_in(&summary, |line| line.strip_suffix("total")).context("strace gives no sum")?,
    })
}

fn number_in<'a>(report: &'a str, pick: impl Fn(&'a str) -> Option<&'a str>) -> Option<u64> {
    report.lines().find_map(pick)?.trim().parse().ok()
}

/// Sums the calls to an allocator in a callgrind profile, which records each call site as a line `cfn=<function>`
/// followed by a line `calls=<count> <position>`.
fn allocations(profile: &str) -> u64 {
    let calls = |(callee, count): (&str, &str)| {
        callee.strip_prefix("cfn=").filter(|name| ALLOCATORS.contains(name))?;
        count.strip_prefix("calls=")?.split(' ').next()?.parse::<u64>().ok()
    };
    profile.lines().zip(profile.lines().skip(1)).filter_map(calls).sum()
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_calls_to_an_allocator_are_counted() {
        let profile = "fn=malloc\n0 9\ncfn=malloc\ncalls=3 0\n0 9\ncfn=free\ncalls=5 0\n0 9\ncfn=realloc\ncalls=4 +2\n";
        assert_eq!(super::allocations(profile), 7);
    }
}
