//! A quick, seeded part of each sweep of `cargo xtask crash`.

use std::process::Command;

/// Runs the sweep, which must pass, and returns what it prints.
fn output_of(arguments: &str) -> String {
    let output = Command::new(env!("CARGO_BIN_EXE_xtask")).arg("crash").args(arguments.split(' ')).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

/// Runs the sweep, which must pass, and returns the first number of its summary.
fn count_of(arguments: &str) -> usize {
    output_of(arguments).lines().last().unwrap().split(' ').find_map(|word| word.parse().ok()).unwrap()
}

#[test]
fn a_killed_writer_loses_nothing_that_it_acknowledged() {
    assert_eq!(count_of("kill --kills 20"), 20);
}

#[test]
fn a_power_cut_loses_nothing_durable() {
    assert!(count_of("power --states 100 --one-in 30") >= 100);
}

#[test]
fn the_sweep_misses_a_sync_of_the_index_that_is_taken_out() {
    assert!(count_of("teeth --site indexfile/src/flush.rs") >= 3);
}

#[test]
fn a_failed_call_is_reported_and_breaks_no_promise() {
    assert!(count_of("faults --workloads 2 --one-in 97") >= 10);
}

#[test]
fn a_message_whose_sync_cannot_be_tried_is_not_reported_as_refused() {
    // A sync opens the log's directory, to make the name of a new segment durable.
    let trace = output_of(r#"faults --seed 0 --call AppendDurable,Open,"store/commitlog""#);
    let (before_the_fault, _) = trace.split_once("fails: Open").unwrap();
    let (_, step) = before_the_fault.rsplit_once("AppendDurable").unwrap();
    assert!(step.contains(r#"of "store/commitlog/"#), "the call fails before the message is written: {step}");
}

#[test]
fn a_power_cut_while_a_full_disk_is_pruned_loses_no_end_of_a_queue() {
    // The disk fills up before a queue's entries are written, so only the pruned segment shows where that queue ends.
    let trace = output_of("faults --first-seed 1 --workloads 4 --call Write,store/consumequeue");
    let keeps_segment = |line: &str| line.contains("after Link(") && line.contains(r#"of "store/commitlog/"#);
    assert!(trace.lines().any(keeps_segment), "no prune has had to keep a segment for the ends of its queues");
}

#[test]
fn a_flipped_byte_costs_at_most_its_own_message() {
    assert!(count_of("flips --one-in 101") >= 100);
}

#[test]
fn damage_brings_no_intact_message_to_harm() {
    assert!(count_of("harm --one-in 250") >= 100);
}

#[test]
fn a_case_of_damage_can_be_run_by_its_name() {
    assert_eq!(count_of("harm --case own-new-crc-crashed,flip:15.0+empty:index/0,repair-append-open"), 1);
}

#[test]
fn no_job_is_lost_or_early_or_runs_once_it_is_acknowledged() {
    assert_eq!(count_of("jobs --kills 20 --states 250 --one-in 10"), 20);
}

#[test]
fn features_and_faults_give_right_answers_together() {
    assert_eq!(count_of("together --seeds 4"), 4);
}

#[test]
fn a_restore_to_a_time_keeps_the_messages_that_follow_a_point_made_by_a_reset_clock() {
    for seed in [812_799, 813_865, 920_336] {
        let trace = output_of(&format!("together --seed {seed}"));
        assert!(trace.contains("-29940000 minutes") && trace.contains("a restore to Time"), "seed {seed} has changed");
    }
}

#[test]
fn a_read_error_does_not_make_verify_miss_a_hole() {
    let trace = output_of("faults --seed 920105 --at 548");
    assert!(trace.contains(r#"fails: Read of "store/commitlog/00000000000000006912""#), "the seed has changed");
}

#[test]
fn a_torn_transaction_that_begins_in_a_hole_is_undone_on_a_full_disk() {
    let trace = output_of("together --seed 921952");
    assert!(trace.contains(r#"fails: Write(0..32051) of "store/commitlog/"#), "the seed has changed");
}
