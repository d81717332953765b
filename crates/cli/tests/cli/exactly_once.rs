//! `append` with dedup ids and with `--atomic`.

use serde_json::{Value, json};

use crate::scratch::{Scratch, TINY, lines};

fn numbered(count: u32) -> impl Iterator<Item = Value> {
    (0..count).map(|number| json!({"topic": "t", "body": number.to_string(), "dedup_id": format!("line {number}")}))
}

fn column(rows: &[Value], key: &str) -> Vec<Value> {
    rows.iter().map(|row| row[key].clone()).collect()
}

#[test]
fn an_import_that_is_run_again_stores_only_the_rest() {
    for flags in ["", "--atomic"] {
        let scratch = Scratch::new();
        let first = scratch.feed(&format!("append s --json {TINY} {flags}"), lines(numbered(2))).exits(0).json();
        let second = scratch.feed(&format!("append s --json {flags}"), lines(numbered(3))).exits(0).json();
        assert_eq!(column(&first, "duplicate"), [false, false]);
        assert_eq!(column(&second, "duplicate"), [true, true, false]);
        assert_eq!(column(&second[..2], "offset_msg_id"), column(&first, "offset_msg_id"));
        assert_eq!(column(&scratch.run("dump s").json(), "body"), ["0", "1", "2"]);
        let third = scratch.feed(&format!("append s {flags}"), lines(numbered(4))).exits(0);
        assert_eq!(third.stdout, "stored 1 message and skipped 3 duplicates\n");
    }
}

#[test]
fn an_id_counts_for_a_day_unless_another_window_is_given() {
    let scratch = Scratch::new();
    let two_hours_ago = jiff::Timestamp::now().as_millisecond() - 2 * 3_600_000;
    let line = json!({"topic": "t", "body": "", "dedup_id": "a", "store_timestamp": two_hours_ago});
    scratch.feed(&format!("append s {TINY} --keep-times"), lines([line.clone()])).exits(0);
    for (flags, is_duplicate) in [("", true), ("--dedup-window 3h", true), ("--dedup-window 1h", false)] {
        let receipts = scratch.feed(&format!("append s --json {flags}"), lines([line.clone()])).exits(0).json();
        assert_eq!(column(&receipts, "duplicate"), [is_duplicate], "{flags}");
    }
}

#[test]
fn atomic_input_with_a_bad_line_stores_nothing_and_names_the_line() {
    let bad_lines = [
        json!({"topic": "t"}),
        json!({"topic": "t", "body": "", "keys": ["two words"]}),
        json!({"topic": "t", "body": "", "dedup_id": ""}),
        json!({"topic": "t", "body": "", "dedup_id": "a", "properties": {"UNIQ_KEY": "b"}}),
    ];
    for bad in bad_lines {
        let scratch = Scratch::new();
        let ran = scratch.feed(&format!("append s --atomic --json {TINY}"), lines(numbered(2).chain([bad]))).exits(2);
        assert!(ran.stderr.contains("line 3") && ran.stderr.contains("stored 0 messages"), "{}", ran.stderr);
        assert_eq!((ran.stdout.as_str(), scratch.run("dump s").json().len()), ("", 0));
    }
}

#[test]
fn atomic_input_keeps_every_field() {
    let line = json!({
        "topic": "t", "queue_id": 2, "tag": "paid", "keys": ["a", "b"], "properties": {"z": "1", "y": "2"},
        "body_base64": "AP8=", "flag": 7, "sys_flag": 8, "born_timestamp": 5, "born_host": "192.0.2.1:9",
        "reconsume_times": 3, "prepared_transaction_offset": 11, "store_timestamp": 6, "store_host": "192.0.2.2:8",
    });
    let [plain, atomic] = ["", "--atomic"].map(|flags| {
        let scratch = Scratch::new();
        scratch.feed(&format!("append s --keep-times {TINY} {flags}"), lines([line.clone()])).exits(0);
        scratch.run("dump s").json()
    });
    assert_eq!(plain, atomic);
}

#[test]
fn atomic_input_past_the_limit_is_refused_at_the_line_that_passes_it() {
    let scratch = Scratch::new();
    let input = format!("{}\n", "x".repeat(1 << 20)).repeat(64);
    let ran = scratch.feed("append s --atomic --lines -t t", input).exits(2);
    assert!(ran.stderr.contains("line 64") && ran.stderr.contains("64 MiB"), "{}", ran.stderr);
    assert_eq!(scratch.run("dump s").json().len(), 0);
}
