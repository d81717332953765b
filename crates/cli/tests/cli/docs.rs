//! Runs the commands that the manual and `--help` show.
//!
//! In a `console` block a command starts with `$ ` and is followed by its output; in an `sh` block every line is one.
//! A page runs from top to bottom in a directory of its own, with copies of `samples/` and `fixtures/`. Commands that
//! call `mqsilo` are run, and so are the few that set files up for them. Each must exit with 0, or as a comment
//! `# exits 1` says, and print the lines shown, in order. Digits and spacing may differ, and `...` ends a line early.

use std::path::Path;
use std::process::Command;
use std::time::Duration;
use std::{env, fs, thread};

use rustix::process::Signal;

use crate::process::Running;
use crate::scratch::{MQSILO, Scratch, repository, tree};

const SETUP_PROGRAMS: [&str; 7] = ["tar", "cp", "mv", "rm", "mkdir", "echo", "printf"];
/// How long a `--follow` runs before it gets Ctrl-C.
const FOLLOW_FOR: Duration = Duration::from_secs(1);

struct Example {
    command: String,
    output: Vec<String>,
}

fn examples(page: &str) -> Vec<Example> {
    let mut examples = Vec::<Example>::new();
    let mut language = None;
    for line in page.replace("\\\n", " ").lines().map(str::trim) {
        match (language.as_deref(), line.strip_prefix("```"), line.strip_prefix("$ ")) {
            (None, Some(opened), _) => language = Some(opened.to_owned()),
            (Some(_), Some(_), _) => language = None,
            (Some("sh" | "console"), _, Some(command)) => examples.push(Example::new(command)),
            (Some("sh"), ..) => examples.push(Example::new(line)),
            (Some("console"), ..) => examples.last_mut().expect("output before any command").output.push(line.into()),
            _ => {}
        }
    }
    examples
}

impl Example {
    fn new(command: &str) -> Example {
        let command = match command.split_once(" -- ") {
            Some((cargo, args)) if cargo.starts_with("cargo run") && cargo.contains("mqsilo-cli") => {
                format!("mqsilo {args}")
            }
            _ => command.to_owned(),
        };
        Example { command, output: Vec::new() }
    }

    fn programs(&self) -> impl Iterator<Item = &str> {
        let stages = self.command.split(['|', '&', ';']);
        stages.filter_map(|stage| stage.split_whitespace().find(|word| !word.contains('=')))
    }

    fn calls_mqsilo(&self) -> bool {
        !self.command.starts_with('#') && self.programs().any(|program| program == "mqsilo")
    }

    fn is_setup(&self) -> bool {
        self.programs().next().is_some_and(|program| SETUP_PROGRAMS.contains(&program))
    }

    fn run(&self, scratch: &Scratch) -> Result<(), String> {
        let follows =
            self.command.split_whitespace().any(|word| matches!(word, "--follow" | "-f")) && self.calls_mqsilo();
        let path = format!("{}:{}", Path::new(MQSILO).parent().unwrap().display(), env::var("PATH").unwrap());
        let script = format!("exec 2>&1; {}{}", if follows { "exec " } else { "" }, self.command);
        let mut shell = Command::new("sh");
        let running = Running::start(
            shell.args(["-c", &script]).env("PATH", path).env("TZ", "UTC").current_dir(scratch.path("")),
        );
        if follows {
            thread::sleep(FOLLOW_FOR);
            running.signal(Signal::INT);
        }
        let finished = running.end_input();

        let expected_code = self.command.rsplit_once("# exits ").map_or(0, |(_, code)| code.parse().unwrap());
        let mut printed = finished.stdout.lines().map(shape);
        let missing = self.output.iter().find(|shown| match shape(shown).strip_suffix("...") {
            Some("") => false,
            Some(start) => !printed.any(|line| line.starts_with(start)),
            None => !printed.any(|line| line == shape(shown)),
        });
        match missing {
            _ if finished.code != Some(expected_code) => Err(format!("exits with {:?}", finished.code)),
            Some(line) => Err(format!("does not print {line:?}")),
            None => Ok(()),
        }
        .map_err(|fault| format!("`{}` {fault}:\n{:.4000}", self.command, finished.stdout))
    }
}

/// A line with each number as 0 and each run of spaces as one.
fn shape(line: &str) -> String {
    let words = line.split_whitespace().collect::<Vec<_>>().join(" ");
    let mut chars: Vec<char> = words.chars().map(|c| if c.is_ascii_digit() { '0' } else { c }).collect();
    chars.dedup_by(|next, previous| *previous == '0' && matches!(*next, '0' | ','));
    chars.into_iter().collect()
}

#[test]
fn every_command_in_the_manual_works_as_shown() {
    let pages = tree(&repository().join("docs")).into_iter().chain([repository().join("README.md")]);
    let mut faults = Vec::new();
    let mut pages_run = Vec::new();
    for page in pages.filter(|page| page.extension().is_some_and(|extension| extension == "md")) {
        let mut examples = examples(&fs::read_to_string(&page).unwrap());
        if !examples.iter().any(Example::calls_mqsilo) {
            continue;
        }
        examples.retain(|example| example.calls_mqsilo() || example.is_setup());
        examples.retain(|example| cfg!(feature = "cluster") || !example.command.contains("mqsilo cluster"));
        let scratch = Scratch::new();
        for directory in ["samples", "fixtures"] {
            scratch.copy_in(&repository().join(directory), directory);
        }
        pages_run.push(page.file_name().unwrap().to_owned());
        let fault = examples.iter().try_for_each(|example| example.run(&scratch)).err();
        faults.extend(fault.map(|fault| format!("{}: {fault}", page.file_name().unwrap().display())));
    }
    assert!(faults.is_empty(), "{}", faults.join("\n\n"));
    for page in ["README.md", "cli.md", "operators.md", "rocketmq.md"] {
        assert!(pages_run.contains(&page.into()), "no command was found in {page}");
    }
}

#[test]
fn every_help_has_examples_that_work() {
    let overview = Scratch::new().run("--help").exits(0).stdout;
    let listed = overview
        .lines()
        .skip_while(|line| *line != "Commands:")
        .skip(1)
        .map_while(|line| line.split_whitespace().next());
    for name in listed.map(|name| if name == "help" { "" } else { name }) {
        let scratch = Scratch::new();
        fs::copy(repository().join("samples/orders.jsonl"), scratch.path("orders.jsonl")).unwrap();
        scratch.run("append data orders.jsonl").exits(0);
        if matches!(name, "jobs" | "redrive") {
            let store = mqsilo::Store::open(scratch.path("data")).unwrap().into();
            let queue = mqsilo_workqueue::WorkQueue::open(&store, "orders", "mailer").unwrap();
            queue.take().unwrap().unwrap().reject("no such address").unwrap();
        }
        let help = scratch.run(&format!("{name} --help")).exits(0).stdout;
        let shown =
            help.lines().skip_while(|line| !line.starts_with("Example")).skip(1).take_while(|line| !line.is_empty());
        let examples: Vec<_> = shown.map(|line| Example::new(line.trim())).collect();
        assert!(examples.iter().any(|example| example.command.contains(&format!("mqsilo {name}"))), "{name} has none");
        examples.iter().try_for_each(|example| example.run(&scratch)).unwrap_or_else(|fault| panic!("{fault}"));
    }
}
