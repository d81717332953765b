//! Who can talk to a node, and settings that make no sense.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;

use mqsilo::ErrorKind;
use mqsilo_cluster::{Admin, Config, Node, Setup};

use crate::rig::{PATIENCE, Rig, eventually};

#[test]
fn only_a_certificate_of_the_cluster_gets_an_answer() {
    let (rig, other) = (Rig::new(1), Rig::planned(1, |setup| setup));
    let (own, copy) = (rig.path().join("node-1"), other.path().join("node-1"));
    let answers = || Admin::open(&copy).unwrap().status().unwrap()[0].status.is_ok();
    // It knows the cluster's name and trusts its authority, so only its own certificate is wrong.
    ["node.json", "ca.pem"].iter().for_each(|name| _ = fs::copy(own.join(name), copy.join(name)).unwrap());
    assert!(!answers());

    let settings = fs::read_to_string(own.join("node.json")).unwrap();
    fs::write(copy.join("node.json"), settings.replace("\"tls\": true", "\"tls\": false")).unwrap();
    assert!(!answers());

    ["node.json", "node.pem", "node.key"]
        .iter()
        .for_each(|name| _ = fs::copy(own.join(name), copy.join(name)).unwrap());
    eventually("it answers", || answers().then_some(()));
}

#[test]
fn a_frame_past_the_limit_or_without_sense_ends_only_its_connection() {
    let mut rig = Rig::planned(1, |setup| setup.tls(false));
    rig.start_all(1);
    for bytes in [&b"\xff\xff\xff\xff"[..], b"\0\0\0\x02\xff\xff", b"GET "] {
        let mut stream = TcpStream::connect(&rig.nodes[&1].status().members[0].address).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).and_then(|()| stream.write_all(bytes)).unwrap();
        assert_eq!(stream.read(&mut [0]).unwrap(), 0);
    }
    rig.append(1, 0..1);
}

#[test]
fn plain_connections_are_for_loopback_only() {
    let dir = tempfile::tempdir().unwrap();
    assert!(Setup::new(["192.0.2.1:7400"]).tls(false).write(dir.path()).unwrap_err().to_string().contains("TLS"));
    let rig = Rig::planned(1, |setup| setup.tls(false));
    assert!(Node::start(rig.config(1).listen("192.0.2.1:7400")).unwrap_err().to_string().contains("only on loopback"));
}

#[test]
fn a_plan_that_makes_no_sense_writes_nothing() {
    let dir = tempfile::tempdir().unwrap();
    for addresses in [&[][..], &["a"], &["a:0"], &["a:70000"], &["0.0.0.0:1"], &["a b:1"], &["a:1", "a:1"]] {
        let error = Setup::new(addresses.iter().copied()).write(dir.path()).unwrap_err();
        assert_eq!((error.kind(), fs::read_dir(dir.path()).unwrap().count()), (ErrorKind::InvalidInput, 0));
    }
    Setup::new(["a:1", "[::1]:2"]).write(dir.path()).unwrap();
    assert!(Setup::new(["b:1"]).write(dir.path()).unwrap_err().to_string().contains("new or empty"));
}

#[test]
fn settings_are_read_as_editors_save_them_and_a_mistake_is_named() {
    let rig = Rig::planned(1, |setup| setup);
    let (dir, data) = (rig.path().join("node-1"), rig.data(1));
    for name in ["node.json", "ca.pem", "node.pem", "node.key"] {
        let text = fs::read_to_string(dir.join(name)).unwrap().replace('\n', "\r\n");
        fs::write(dir.join(name), format!("\u{feff}{text}\r\n\r\n")).unwrap();
    }
    assert_eq!(rig.data(1), data);
    Node::start(rig.config(1)).unwrap();

    fs::write(dir.join("node.key"), "").unwrap();
    assert!(Node::start(rig.config(1)).unwrap_err().to_string().contains("node.key"));
    fs::write(dir.join("node.json"), "{\n\"nod\": 1}").unwrap();
    let error = Config::read(&dir).unwrap_err().to_string();
    assert!(["node.json", "nod`", "line 2"].iter().all(|part| error.contains(part)), "{error}");
}

#[test]
fn idle_connections_keep_no_member_out() {
    let rig = Rig::new(1);
    let address = rig.nodes[&1].status().members[0].address.clone();
    let _idle: Vec<_> = (0..200).map(|_| TcpStream::connect(&address).unwrap()).collect();
    assert!(rig.admin().status().unwrap()[0].status.is_ok());
}

#[test]
fn no_store_is_created_in_the_directory_of_a_node_or_a_cluster() {
    let rig = Rig::planned(2, |setup| setup);
    for dir in [rig.path().to_owned(), rig.path().join("node-2")] {
        assert_eq!(mqsilo::Store::open(&dir).unwrap_err().kind(), ErrorKind::InvalidInput);
        assert!(!dir.join("commitlog").exists());
    }
    let hasty = rig.config(1).election_timeout(std::time::Duration::ZERO);
    assert!(Node::start(hasty).unwrap_err().to_string().contains("election timeout"));
}
