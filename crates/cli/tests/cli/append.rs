//! What `append` stores and what it prints.

use std::fs;

use serde_json::{Value, json};

use crate::process::keys_of;
use crate::scratch::{Scratch, TINY, lines};

fn stored(flags: &str, line: Value) -> Value {
    let scratch = Scratch::new();
    scratch.feed(&format!("append s {TINY} {flags}"), lines([line])).exits(0).quietly();
    scratch.run("dump s").exits(0).json().remove(0)
}

#[test]
fn receipts_have_their_keys_and_agree_with_the_store() {
    let scratch = Scratch::new();
    let receipts = scratch.feed("append s --json --lines -t t -q 3", "a\nb\n").exits(0).json();
    assert_eq!(
        keys_of(&receipts[0]),
        "duplicate offset_msg_id physical_offset queue_id queue_offset size store_timestamp topic"
    );
    let dump = scratch.run("dump s").json();
    for (key, value) in receipts[1].as_object().unwrap().iter().filter(|(key, _)| *key != "duplicate") {
        assert_eq!(dump[1][key], *value, "{key}");
    }
}

#[test]
fn a_message_has_its_keys() {
    assert_eq!(
        keys_of(&stored("", json!({"topic": "t", "body": ""}))),
        "body body_crc born_host born_timestamp flag keys offset_msg_id physical_offset prepared_transaction_offset \
         properties queue_id queue_offset reconsume_times size store_host store_timestamp sys_flag tag topic"
    );
}

#[test]
fn text_that_json_must_escape_comes_back_as_it_went_in() {
    let text = "\"\\\n\t\u{0}\u{1f}\u{7f}é😀";
    let message = stored("", json!({"topic": "t", "body": text, "tag": text, "properties": {text: text}}));
    assert_eq!([&message["body"], &message["tag"], &message["properties"][text]], [text; 3]);
}

#[test]
fn a_body_that_is_not_text_is_printed_as_base64() {
    let message = stored("", json!({"topic": "t", "body_base64": "/wA"}));
    assert_eq!((&message["body_base64"], message.get("body")), (&json!("/wA="), None));
}

#[test]
fn flags_fill_in_only_what_a_line_leaves_out() {
    let fields = |line| {
        let message = stored("-t t -q 5 -k a -k b --tag x", line);
        json!([message["topic"], message["queue_id"], message["keys"], message["tag"]])
    };
    assert_eq!(fields(json!({"body": "", "tag": null})), json!(["t", 5, ["a", "b"], "x"]));
    assert_eq!(
        fields(json!({"body": "", "topic": "u", "queue_id": 0, "keys": [], "tag": "y"})),
        json!(["u", 0, [], "y"])
    );
    assert_eq!(fields(json!({"body": "", "properties": {"KEYS": "c", "TAGS": "z"}})), json!(["t", 5, ["c"], "z"]));
}

#[test]
fn the_store_time_and_host_are_taken_only_with_keep_times() {
    let line = json!({"topic": "t", "body": "", "store_timestamp": 5, "store_host": "192.0.2.1:9"});
    let kept = stored("--keep-times", line.clone());
    let fresh = stored("", line.clone());
    for key in ["store_timestamp", "store_host"] {
        assert_eq!(kept[key], line[key]);
        assert_ne!(fresh[key], line[key]);
    }
}

#[test]
fn a_long_topic_needs_a_flag() {
    let line = json!({"topic": "t".repeat(128), "body": ""});
    Scratch::new().feed("append s", lines([line.clone()])).exits(2).says("127").says("--long-topics");
    assert_eq!(stored("--long-topics", line.clone())["topic"], line["topic"]);
}

#[test]
fn a_body_over_the_limit_needs_a_flag() {
    let scratch = Scratch::new();
    let body = "x".repeat((4 << 20) + 1);
    scratch.feed("append s --lines -t t", &body).exits(2).says("line 1").says("4194304");
    scratch.feed("append s --lines -t t --max-body-bytes 5MiB", &body).exits(0);
}

#[test]
fn the_whole_unit_crc_is_on_unless_turned_off() {
    let line = json!({"topic": "t", "body": ""});
    assert_eq!(keys_of(&stored("", line.clone())["properties"]), "__CRC32#");
    assert_eq!(keys_of(&stored("--no-unit-crc", line)["properties"]), "");
}

#[test]
fn a_crc_property_in_the_input_is_never_stored() {
    let copied = "4321987650";
    let line = json!({"topic": "t", "body": "", "store_host": "192.0.2.7:10911", "properties": {"__CRC32#": copied}});
    for flags in ["", "--keep-times", "--no-unit-crc", "--no-unit-crc --keep-times"] {
        let crc = &stored(flags, line.clone())["properties"]["__CRC32#"];
        assert_ne!(crc, copied);
        assert_eq!(crc.is_null(), flags.contains("--no-unit-crc"));
    }
}

#[test]
fn a_receipt_comes_while_the_input_is_still_open() {
    for flag in ["", "--sync"] {
        let scratch = Scratch::new();
        let mut append = scratch.start(&format!("append s --json --lines -t t {flag}"));
        for (number, input) in ["\n", "a\nhalf a li", "ne\n"].into_iter().enumerate() {
            append.send(input);
            assert_eq!(append.next_json()["queue_offset"], number);
        }
        assert_eq!(scratch.run("read s -t t --body-only").exits(0).stdout, "\na\nhalf a line\n");
        append.end_input().exits(0).quietly();
    }
}

#[test]
fn a_second_writer_is_refused() {
    let scratch = Scratch::new();
    let mut first = scratch.start("append s --json --lines -t t");
    first.send("a\n");
    first.next_json();
    for second in
        ["append s", "prune s --keep-for 1h", "read s -t t --group g", "export-topics s", "delete-topic s -t t"]
    {
        scratch.run(second).exits(2).says("lock");
    }
}

#[test]
fn a_size_that_differs_from_the_files_is_named_beside_theirs() {
    let scratch = Scratch::with_messages(1);
    scratch.run(&format!("append s {TINY}")).exits(0).quietly();
    scratch.run("append s --segment-bytes 64KiB").exits(0).says("--segment-bytes 65536").says("32768");
}

#[test]
fn only_append_and_bench_create_a_store() {
    let scratch = Scratch::new();
    fs::create_dir(scratch.path("empty")).unwrap();
    let before = scratch.fingerprint();
    for command in [
        "append STORE no-such-file",
        "read STORE -t t",
        "read STORE -t t --follow",
        "read STORE -t t --group g",
        "query STORE -t t -k k",
        "get STORE 0",
        "dump STORE",
        "stat STORE",
        "prune STORE --keep-for 1h",
        "prune STORE --keep-for 1h --dry-run",
        "reset-group STORE --group g -t t --to start",
        "delete-topic STORE -t t",
        "export-topics STORE",
    ] {
        for store in ["missing", "empty"] {
            let named = if command.starts_with("append") { "no-such-file" } else { store };
            scratch.run(&command.replace("STORE", store)).exits(2).says(named);
            assert!(before == scratch.fingerprint(), "{command}");
        }
    }
}

// macOS refuses such names.
#[cfg(target_os = "linux")]
#[test]
fn paths_need_not_be_utf8() {
    use std::ffi::OsStr;
    use std::os::unix::ffi::OsStrExt;

    let scratch = Scratch::new();
    let store = OsStr::from_bytes(b"s\xff");
    let file = OsStr::from_bytes(b"in\xff");
    let run = |args: &str, paths: &[&OsStr]| {
        crate::process::Running::start(scratch.command(args).args(paths)).wait().exits(0)
    };
    fs::write(scratch.path(file), format!("{}\n", "x".repeat(20_000)).repeat(3)).unwrap();
    run(&format!("append --lines -t t {TINY}"), &[store, file]);
    assert_eq!(run("dump", &[store]).json().len(), 3);
    assert_eq!(run("prune --keep-bytes 1 --json", &[store]).json()[0]["log_start"], 64 << 10);
}

#[test]
fn keep_times_takes_whatever_a_broker_stores() {
    for line in [
        json!({"topic": "%RETRY%billing+orders", "body": ""}),
        json!({"topic": format!("%LMQ%订单.{}", "t".repeat(200)), "body": ""}),
        json!({"topic": "t", "body": "", "sys_flag": 0xC0}),
        json!({"topic": "t", "body": "", "tag": "a\u{1}", "keys": ["\u{1}"], "properties": {"TAGS": "a\u{1}", "KEYS": " \u{1}"}}),
        json!({"topic": "t", "body": "", "properties": {"full": "v".repeat(32_762)}}),
        json!({"topic": "t", "body": "b".repeat((4 << 20) + 1)}),
    ] {
        let scratch = Scratch::new();
        let sizes = "--segment-bytes 8MiB --index-slots 64 --index-entries 256";
        scratch.feed(&format!("append s {sizes}"), lines([line.clone()])).exits(2);
        scratch.feed("append s --keep-times", lines([line.clone()])).exits(0).quietly();
        let mut copy = scratch.run(&format!("read s -t {} --json", line["topic"].as_str().unwrap())).json().remove(0);
        copy["properties"].as_object_mut().unwrap().remove("__CRC32#");
        assert!(line.as_object().unwrap().iter().all(|(key, value)| copy[key] == *value), "{:.200}", line.to_string());
        scratch.run("verify s").exits(0);
    }
}

#[test]
fn keep_times_drops_empty_keys_and_properties_as_a_reader_would() {
    let line = json!({"topic": "t", "body": "", "keys": ["", "k"], "properties": {"": "a", "b": "", "KEYS": ""}});
    assert_eq!(stored("--keep-times --no-unit-crc", line)["properties"], json!({"KEYS": "k"}));
}
